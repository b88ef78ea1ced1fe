"""The flags and gin files of `t5_mesh_transformer`, which `mtf-model` takes too."""

import numpy as np
import pytest
import t5.data
import toy

from mtf_model import MtfModel


def gin_flags(*files, **bindings):
    params = [
        f"--gin_param={name.replace('__', '.')} = {value!r}" for name, value in bindings.items()
    ]
    return [*(f"--gin_file={file}" for file in files), *params]


def test_the_gin_command_trains_from_a_tsv_file_then_infers_and_scores(command, trained, tmp_path):
    run, rows = tmp_path / "run", tmp_path / "rows.tsv"
    rows.write_text("".join(f"{inputs}\t{targets}\n" for inputs, targets in toy.TRAIN))
    status, _, errors = command(
        f"--model_dir={run}",
        "--gin_param=utils.run.train_dataset_fn = @t5.models.mesh_transformer.tsv_dataset_fn",
        *gin_flags(
            "learning_rate_schedules/constant_0_001.gin",
            tsv_dataset_fn__filename=str(rows),
            utils__run__init_checkpoint=f"{trained()}/model.ckpt-400",
            utils__run__train_steps=402,
            utils__run__sequence_length=toy.LENGTHS,
            utils__run__batch_size=("tokens_per_batch", 48),
            utils__run__perplexity_eval_steps=5,
        ),
    )
    assert status == 0, errors
    assert [line for line in errors.splitlines() if "not used" in line] == [
        "warning: The gin binding run.perplexity_eval_steps was not used."
    ]
    assert toy.logged(run, "learning_rate") == pytest.approx([0.001] * 2)
    assert (run / "commands" / "command").exists()

    for name, lines in (("in", toy.INPUTS), ("wanted", toy.TARGETS)):
        (tmp_path / name).write_text("\n".join(lines))
    paths = {"input_filename": f"{tmp_path}/in", "output_filename": f"{tmp_path}/out"}
    assert (
        command(f"--model_dir={run}", *gin_flags("infer.gin", "beam_search.gin", **paths))[0] == 0
    )
    model = MtfModel(run)
    assert (tmp_path / "out-402").read_text().splitlines() == model.generate(
        toy.INPUTS, beam_size=4
    )
    assert (
        command(
            f"--model_dir={run}",
            *gin_flags("infer.gin", "sample_decode.gin", MtfModel__seed=1, **paths),
        )[0]
        == 0
    )
    assert (tmp_path / "out-402").read_text().splitlines() == model.generate(
        toy.INPUTS, temperature=1.0, seed=1
    )

    paths = {
        f"{name}_filename": f"{tmp_path}/{file}"
        for name, file in (("inputs", "in"), ("targets", "wanted"), ("scores", "s"))
    }
    assert command(f"--model_dir={run}", *gin_flags("score_from_file.gin", **paths))[0] == 0
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "s.scores"), model.score(toy.INPUTS, toy.TARGETS)[0], 0, 1e-5
    )


def test_the_gin_command_and_the_model_api_evaluate_alike(command, copy_of_trained):
    where = f"--model_dir={copy_of_trained}"
    task = {
        "MIXTURE_NAME": "toy",
        "utils__run__dataset_split": "validation",
        "utils__run__batch_size": 24,
    }
    metrics = MtfModel(copy_of_trained, batch_size=24).eval("toy")
    accuracy, loss = (f"{name} {metrics[name]:.5g}" for name in ("accuracy", "loss"))
    assert f"{accuracy}, {loss}" in command(where, *gin_flags("dataset.gin", "eval.gin", **task))[1]
    assert (
        f"step 400, {loss}"
        in command(where, *gin_flags("dataset.gin", "perplexity_eval.gin", **task))[1]
    )
    api = ("--use_model_api", "--mode=eval", "--mixture_or_task=toy", "--batch_size=24")
    assert (
        f"{accuracy}, {loss}"
        in command(where, *api, "--checkpoint_mode=specific", "--checkpoint_steps=400")[1]
    )
    assert "--mode needs --use_model_api" in command(where, "--mode=eval")[2]


def test_the_model_api_fine_tunes_with_an_objective_from_gin(command, untrained, data, tmp_path):
    def texts(split, shuffle_files):
        return toy.tf.data.Dataset.from_tensor_slices({"targets": [" ".join(toy.INPUTS)]})

    t5.data.TaskRegistry.add(
        "unlabelled",
        dataset_fn=texts,
        splits=["train"],
        text_preprocessor=[],
        token_preprocessor=t5.data.preprocessors.unsupervised,
        sentencepiece_model_path=data / "words.model",
    )
    flags = (
        "--use_model_api=true",
        "--mode=finetune",
        "--mixture_or_task=unlabelled",
        "--train_steps=1",
    )
    lengths = ("--input_sequence_length=12", "--target_sequence_length=10", "--batch_size=4")
    objective = gin_flags("objectives/span_3_15_u_u.gin", inputs_length=12)
    status, _, errors = command(
        f"--model_dir={tmp_path}",
        f"--pretrained_model_dir={untrained}",
        *flags,
        *lengths,
        *objective,
    )
    assert status == 0, errors
    assert toy.steps(tmp_path) == [1]
