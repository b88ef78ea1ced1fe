"""The `mtf-model` command."""

import itertools
import json
import subprocess
import sys

import pytest
import toy

from mtf_model import MtfModel

# Any connection or name lookup from Python ends the process.
OFFLINE = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("network:", arguments, file=sys.stderr)
        os._exit(99)
sys.addaudithook(refuse)
from mtf_model.cli import main
sys.exit(main())
"""


def run_offline(*arguments, **options):
    program = [sys.executable, "-c", OFFLINE, *map(str, arguments)]
    return subprocess.run(program, capture_output=True, encoding="utf-8", **options)


def test_help_and_data_load_no_large_library(data):
    for arguments in (["--help"], ["train", "--help"], ["data", data / "test.csv"]):
        program = [sys.executable, "-X", "importtime", "-m", "mtf_model", *map(str, arguments)]
        result = subprocess.run(program, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "argparse" in imported
        assert not imported & {"tensorflow", "jax", "numpy"}


@toy.estimator_if_long
def test_the_main_job_is_offline_and_free_of_log_noise(runtime, trained, data, tmp_path):
    run = tmp_path / "run"
    training = run_offline(
        *("train", "--model_dir", run, "--pretrained", trained(), "--data", data / "train.csv"),
        *("--steps", 4, "--learning_rate", 0.001, "--log_every", 2, "--runtime", runtime),
    )
    assert (training.returncode, training.stdout) == (0, "")
    starts = [line.split(" ")[0] for line in training.stderr.splitlines()]
    after_a_long_wait = ("Building", "Compiling", "Loading")
    starts = [start for start in starts if start not in after_a_long_wait]
    # A slow machine adds lines of progress.
    starts = [start for start, _ in itertools.groupby(starts)]
    assert starts == ["Read", "Chosen", "Using", "Training", "Saved"], training.stderr
    assert f"the {runtime} runtime" in training.stderr
    assert "step 404/404, loss" in training.stderr
    assert "tokens/s, 00:00 left" in training.stderr
    assert toy.logged(run, "step") == [401, 402, 404]

    lines = [toy.INPUTS[0], "", toy.INPUTS[1]]
    arguments = ("predict", "--model_dir", run, "--input_file", "-", "--runtime", runtime)
    prediction = run_offline(*arguments, input="\r\n".join(lines))
    assert prediction.returncode == 0
    assert prediction.stdout.split("\n") == [*MtfModel(run).generate(lines), ""]


def test_eval_score_predict_and_import(command, trained, data, tmp_path):
    run, model = tmp_path / "run", MtfModel(trained())
    assert command("import", trained(), "--model_dir", run)[0] == 0
    assert toy.steps(run) == [0]

    status, output, _ = command("eval", "--model_dir", run, "--data", data / "test.csv", "--json")
    assert status == 0
    assert json.loads(output) == pytest.approx(
        {**model.eval("toy", summary_dir=tmp_path), "step": 0}
    )
    assert (run / "validation_eval" / "test_0_predictions").exists()

    _, output, _ = command("score", "--model_dir", run, "--data", data / "test.csv")
    scores, _ = model.score(toy.INPUTS, toy.TARGETS)
    assert [float(line) for line in output.splitlines()] == pytest.approx(scores, abs=1e-5)

    (tmp_path / "in.txt").write_text("red cat\n")
    files = ("--input_file", tmp_path / "in.txt", "--output_file", tmp_path / "new" / "out")
    assert command("predict", "--model_dir", run, *files, "--beam_size", 3, "--n_best", 2)[:2] == (
        0,
        "",
    )
    best, second = json.loads((tmp_path / "new" / "out").read_text())
    assert best["text"] == "rot katze"
    assert best["normalized_score"] > second["normalized_score"]


MISTAKES = {
    "no file": ("train --steps 500 --data {data}/tran.csv", "Did you mean 'train.csv'"),
    "no column": ("train --steps 500 --data {train} --columns inputs,label", "no column 'label'"),
    "bad row": ("train --steps 500 --data {scratch}/ragged.csv", "ragged.csv, line 4"),
    "one column": ("train --steps 500 --data {scratch}/lines.txt", "needs inputs and targets"),
    "no task": ("train --steps 500 --task toi", "Did you mean 'toy'"),
    "no split": ("eval --task toy --split dev", "has no split 'dev'"),
    "no module": ("eval --task toy --module_import nowhere", "nowhere fails"),
    "other vocabulary": ("eval --task toy --vocabulary {scratch}/other.model", "different tokens"),
    "not a vocabulary": ("eval --task toy --vocabulary {train}", "not a SentencePiece model"),
    "other ids": ("eval --task toy --vocabulary {scratch}/ids.model", "eos_id=2"),
    "uneven batch": (
        "train --steps 500 --task toy --batch_size 3 --mesh_shape batch:2",
        "Use 2 or 4",
    ),
    "uneven heads": ("train --steps 500 --task toy --mesh_shape model:8", "any size in [1, 2, 4]"),
    "other width": ("train --steps 500 --task toy --gin_param d_model=16", "d_model=16"),
    "fewer layers": ("eval --task toy --gin_param num_layers=0", "that the model lacks"),
    "bad value": ("train --steps 500 --task toy --gin_param d_ff='x'", "cannot be built"),
    "no variables": ("train --steps 500 --task toy --variable_filter nothing", "keeps none of"),
    "no chips": (
        "train --steps 500 --task toy --tpu local --model_parallelism 1",
        "JAX finds none",
    ),
    "stray flag": ("train --steps 500 --data {train} --patience 2", "needs --validation"),
    "bad flag": ("eval --task toy --sequence_length inputs:3", "must be like 512 or inputs=64"),
    "occupied": ("import google-t5/t5-small", "holds a model already"),
    "overwrite": ("predict --input_file {train} --output_file {train}", "is the input"),
    "no best": ("predict --input_file {train} --checkpoint_step best", "validate_every"),
}


@pytest.mark.parametrize(("arguments", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_exits_with_2_and_changes_nothing(
    arguments, message, command, copy_of_trained, data, tmp_path
):
    (tmp_path / "ragged.csv").write_text("inputs,targets\nred,rot\ncat,katze\nred, cat,rot katze\n")
    (tmp_path / "lines.txt").write_text("red cat\n")
    toy.write_vocabulary(tmp_path / "other.model", ["one", "two"])
    toy.write_vocabulary(tmp_path / "ids.model", ["one", "two"], eos_id=2, unk_id=1)
    before = toy.snapshot(copy_of_trained)
    filled = arguments.format(data=data, train=data / "train.csv", scratch=tmp_path).split()
    status, output, errors = command(*filled, "--model_dir", copy_of_trained)
    assert (status, output) == (2, "")
    assert message in errors.splitlines()[-1]
    assert " a batch." not in errors  # No run was announced.
    assert toy.snapshot(copy_of_trained) == before


def test_a_long_wait_is_said_to_be_for_something(untrained, command, tmp_path, monkeypatch):
    monkeypatch.setattr("mtf_model.io.progress._SECONDS_UNSEEN", 0)
    (tmp_path / "lines.txt").write_text("red cat\n")
    _, _, errors = command(
        "predict", "--model_dir", untrained, "--input_file", tmp_path / "lines.txt"
    )
    assert "Building the model's graph." in errors
    assert "Compiling the model for this size of input." in errors


def test_mistakes_about_a_directory_do_not_create_one(command, copy_of_trained, data, tmp_path):
    new = tmp_path / "new"
    assert "does not exist" in command("eval", "--model_dir", new, "--task", "toy")[2]
    training = ("train", "--model_dir", new, "--task", "toy", "--steps", 1, "--pretrained")
    assert "Did you mean 'copy'" in command(*training, tmp_path / "cpy")[2]

    for name in ("mtf_model.json", "spiece.model"):
        (copy_of_trained / name).unlink()
    assert "does not come with its vocabulary" in command(*training, copy_of_trained)[2]
    errors = command(*training, copy_of_trained, "--vocabulary", "bytes")[2]
    assert "wrong size" in errors
    assert "it has 384 tokens, and shared/embedding has 128" in errors
    assert not new.exists()


def test_the_scan_layers_flags_reach_the_plan_and_outrank_gin(command):
    plan = ("plan", "--gin_file", "t5.1.0.tiny", "--runtime", "estimator")
    in_gin = ("--gin_param", "MtfModel.scan_layers = True")
    for flags in (["--scan_layers"], in_gin):
        assert "scan_layers=True needs the xla runtime" in command(*plan, *flags)[2]
    assert command(*plan, *in_gin, "--no_scan_layers")[0] == 0
