"""An export takes what `predict` takes, and decodes as `predict` does."""

import json
import pathlib
import runpy

import numpy as np
import pytest
import tiny_models
import toy

from mtf_model import MtfModel, register_task

SEARCH = {"num_beams": 2, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_length": 4}
SHORT, LONG = "over", "the quick brown fox jumps over a dog"


def tuned(kind, folder, template=None, **fields):
    """Returns a model that has taken one negligible step, on rows far shorter than LONG."""
    source = tiny_models.changed(kind, folder, "generation_config.json", **fields)
    rows = [{"text": "red", "answer": "rot"}] * 2
    task = register_task(f"short_{kind}", train=rows, columns="text,answer", template=template)
    MtfModel(folder / "run", batch_size=2, learning_rate_schedule=1e-9).finetune(task, 1, source)
    return MtfModel(folder / "run")


def test_a_saved_model_applies_the_template_and_the_search_to_texts_of_any_length(tmp_path):
    model = tuned("t5", tmp_path, "say {text} now", **SEARCH)
    saved = toy.tf.saved_model.load(model.export(max_new_tokens=9))
    for texts in ([SHORT], [LONG, SHORT], [LONG * 9]):
        found = saved.signatures["serving_default"](inputs=toy.tf.constant(texts))["outputs"]
        assert [t.decode() for t in found.numpy()] == model.generate(texts, max_new_tokens=9)


@pytest.mark.long
def test_a_saved_model_scores_long_texts_in_a_template_of_several_columns(tmp_path):
    model = tuned("t5", tmp_path, "{text} or {answer}")
    path = model.export(eval_with_score=True, template="{first part} or {second}")
    columns = {"first part": [LONG * 2], "second": [SHORT], "targets": [LONG]}
    saved = toy.tf.saved_model.load(path)
    found = saved.signatures["serving_default"](
        **{k: toy.tf.constant(v) for k, v in columns.items()}
    )
    expected, _ = model.score([f"{LONG * 2} or {SHORT}"], [LONG], template=False)
    np.testing.assert_allclose(found["scores"], expected, 0, 1e-3)


@pytest.mark.long
@pytest.mark.parametrize("format", ["stablehlo", "saved_model_ids"])
def test_an_export_of_ids_takes_the_whole_context_and_ends_at_any_end_token(format, tmp_path):
    model = tuned("llama", tmp_path, **SEARCH)
    folder = pathlib.Path(model.export(tmp_path / "out", format=format, max_new_tokens=12))
    if format == "stablehlo":
        program = runpy.run_path(str(folder / "program.py"))["Program"](folder)
    else:
        saved = toy.tf.saved_model.load(str(folder))

        def program(features):
            return saved.signatures["serving_default"](inputs=toy.tf.constant(features["inputs"]))

    about = tiny_models.read(next(folder.rglob("vocabulary.json")))
    start = about["inputs"].get("ids_before_a_text", [])
    for texts in ([SHORT, SHORT[:2]], [SHORT, LONG]):
        ids = np.zeros((2, len(texts[0]) + len(texts[1])), np.int32)
        for row, text in zip(ids, texts, strict=True):  # Letters have the ids from 2, then space.
            letters = [28 if letter == " " else ord(letter) - 95 for letter in text]
            row[: len(start) + len(text)] = start + letters
        found = np.asarray(program({"inputs": ids})["outputs"]).tolist()
        expected = model.generate(texts, max_new_tokens=12, logprobs=0)
        for row, hypothesis in zip(found, expected, strict=True):
            assert row[: len(hypothesis.tokens)] == [token.id for token in hypothesis.tokens]


@pytest.mark.parametrize(
    ("kind", "lengths"), [("llama", {"max_new_tokens": 64}), toy.long("gpt2", {"max_length": 64})]
)
def test_a_hugging_face_export_leaves_room_for_any_prompt(kind, lengths, tmp_path):
    folder = tuned(kind, tmp_path, **SEARCH).export(tmp_path / "out", format="huggingface")
    fields = json.loads(pathlib.Path(folder, "generation_config.json").read_text())
    assert {
        name: value for name, value in fields.items() if name[:4] in ("min_", "max_")
    } == lengths
    assert fields["num_beams"] == 2


@pytest.mark.long
def test_a_model_with_no_directory_is_exported_as_a_saved_model(tmp_path):
    model = MtfModel.from_pretrained(tiny_models.folder_of("t5"), sequence_length=16)
    saved = toy.tf.saved_model.load(model.export(tmp_path))
    found = saved.signatures["serving_default"](inputs=toy.tf.constant([SHORT]))["outputs"]
    assert found.numpy()[0].decode() == model.generate(SHORT)
