"""What a person types first: a model by its name, and another library's word for a setting."""

import io
import shutil
import sys
import traceback
import types

import gin
import numpy as np
import pytest
import tiny_models
import toy

from mtf_model import MtfModel, UsageError, register_task


@pytest.fixture
def gpt2(tmp_path, monkeypatch):
    """A Hugging Face folder in an otherwise empty current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(tiny_models.folder_of("gpt2"), tmp_path / "gpt2")


@pytest.mark.quick
def test_from_pretrained_gives_transformers_results_and_writes_nothing(gpt2, tmp_path):
    expected, before = tiny_models.expected_of("gpt2"), toy.snapshot(tmp_path)
    model = MtfModel.from_pretrained(gpt2)
    np.testing.assert_allclose(model.score(None, expected["texts"])[0], expected["scores"], 0, 1e-4)
    outputs = model.generate(expected["prompts"], max_new_tokens=expected["steps"])
    assert outputs == expected["outputs"]
    assert model.eval(register_task("lines", validation=[{"text": "a lazy dog"}]))["loss"] > 0
    assert toy.snapshot(tmp_path) == before


def test_the_commands_take_pretrained_in_place_of_a_directory(gpt2, command, tmp_path):
    expected = tiny_models.expected_of("gpt2")
    (tmp_path / "prompts.txt").write_text(expected["prompts"][1] + "\n")
    (tmp_path / "texts.txt").write_text(expected["texts"][0] + "\n")
    before, model = toy.snapshot(tmp_path), ("--pretrained", gpt2)
    steps = ("--max_new_tokens", expected["steps"])
    output = command("predict", *model, "--input_file", "prompts.txt", *steps)[1]
    assert output == expected["outputs"][1] + "\n"
    score = float(command("score", *model, "--data", "texts.txt")[1])
    assert score == pytest.approx(expected["scores"][0], abs=1e-4)
    assert "loss" in command("eval", *model, "--data", "texts.txt")[1]
    onto = ("--output_file", gpt2 / "config.json")
    assert command("predict", *model, "--input_file", "prompts.txt", *onto)[0] == 2
    assert toy.snapshot(tmp_path) == before


def test_a_model_with_no_folder_says_how_to_train_and_export_it(gpt2, data, tmp_path):
    model = MtfModel.from_pretrained("gpt2", seed=3)
    assert repr(model) == "MtfModel.from_pretrained('gpt2', seed=3)"
    with pytest.raises(UsageError, match=r"MtfModel\(FOLDER\).finetune\(task, pretrained='gpt2'"):
        model.train("toy", 1)
    with pytest.raises(UsageError, match="Give export_dir"):
        model.export(format="huggingface")
    exported = model.export(tmp_path / "again", format="huggingface")
    toy.assert_close(tiny_models.tensors_in(exported), tiny_models.tensors_in(gpt2), 0)


def test_finetune_takes_the_commands_name_for_its_start(untrained, data, tmp_path):
    model = toy.model(tmp_path, data)
    model.finetune("toy", 0, pretrained=untrained)
    toy.assert_close(toy.weights(tmp_path), toy.weights(untrained), 0)
    with pytest.raises(UsageError, match="are two names for one setting"):
        model.finetune("toy", 0, untrained, pretrained=untrained)


def test_a_field_that_transformers_ignores_does_not_stop_an_import(tmp_path):
    folder = tiny_models.changed("llama", tmp_path, max_sequence_length=2048)
    expected = tiny_models.expected_of("llama")
    scores, _ = MtfModel.from_pretrained(folder).score(None, expected["texts"])
    np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)


def test_a_draft_does_not_stop_the_model_from_following_gin(trained):
    model = MtfModel(trained())
    model.generate("red cat", draft=trained())
    gin.bind_parameter("MtfModel.batch_size", 7)
    assert model.batch_size == 7


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: MtfModel("run", lr=0.1), "Did you mean 'learning_rate'"),
        (lambda: MtfModel("run").generate("a", num_beams=4), "Did you mean 'beam_size'"),
        (lambda: MtfModel("run").train("toy", num_train_epochs=1), "Did you mean 'epochs'"),
        (lambda: MtfModel("run").finetune("toy", 1, lr=0.1), r"MtfModel\(..., learning_rate=...\)"),
        (lambda: MtfModel("run").train("toy", 1, batch_size=2), r"MtfModel\(..., batch_size=...\)"),
    ],
)
def test_another_librarys_keyword_gets_ours(call, hint):
    with pytest.raises(TypeError, match=hint):
        call()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["predict", "--num_beams", "4"], "Did you mean --beam_size?"),
        (["predict", "--scan_layers"], "--scan_layers is not one of its flags."),
        (["train", "--lr=0.1"], "Did you mean --learning_rate?"),
        (["train", "--model-dir", "run"], "Did you mean --model_dir?"),
    ],
)
def test_another_librarys_flag_gets_ours(arguments, hint, command):
    status, _, errors = command(*arguments)
    assert (status, errors.count("\n")) == (2, 1)
    assert hint in errors


def test_a_usage_errors_traceback_ends_at_the_users_line(tmp_path, monkeypatch):
    def frames():
        with pytest.raises(UsageError, match="does not exist") as caught:
            MtfModel(tmp_path / "absent").generate("a")
        return "".join(traceback.format_exception(caught.value)).count('  File "')

    assert frames() == 2
    monkeypatch.setenv("MTF_MODEL_VERBOSE", "1")
    assert frames() > 4


def test_a_notebook_gets_no_cursor_codes(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr("mtf_model.io.progress._SECONDS_UNSEEN", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    toy.model(tmp_path, data, validate_every=1).train("toy", 2)
    assert "\r" in sys.stderr.getvalue()
    assert "\x1b" not in sys.stderr.getvalue()
