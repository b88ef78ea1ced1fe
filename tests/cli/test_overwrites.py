"""That no command or method writes over a file that it reads."""

import os
import shutil
import sys

import pytest
import seqio
import toy

import mtf_model
from mtf_model import MtfModel, UsageError

pytestmark = pytest.mark.quick


@pytest.fixture
def files(copy_of_trained, data, tmp_path, monkeypatch):
    """A working folder with a model in `copy`, and inputs of each kind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a.en").write_text("red cat\n")
    (tmp_path / "a.de").write_text("rot katze\n")
    (tmp_path / "outer.gin").write_text("include 'inner.gin'\n")
    (tmp_path / "inner.gin").write_text("dropout_rate = 0.0\n")
    (tmp_path / "own_tasks.py").write_text("NAME = 'mine'\n")
    toy.write_csv(tmp_path / "v1.csv", toy.TEST)
    shutil.copy(data / "words.model", tmp_path)
    os.symlink("a.en", "soft.txt")
    os.symlink("copy/metrics.jsonl", "plot.svg")
    os.link("a.en", "hard.txt")
    mtf_model.register_task("local", validation="v1.csv")
    return tmp_path


COMMANDS = {
    "parallel files": "score --data a.en,a.de --output_file a.de",
    "a glob": "score --data v1*.csv --output_file v1.csv",
    "a task's file": "score --task local --output_file v1.csv",
    "a symbolic link": "score --data a.en,a.de --output_file soft.txt",
    "a hard link": "score --data a.en,a.de --output_file hard.txt",
    "a home folder": "predict --input_file ~/a.en --output_file a.en",
    "a checkpoint": "predict --input_file a.en --output_file copy/model.ckpt-400.index",
    "the config": "predict --input_file a.en --output_file copy/operative_config.gin",
    "an included file": "predict --input_file a.en --gin_file outer.gin --output_file inner.gin",
    "a vocabulary": "predict --input_file a.en --vocabulary words.model --output_file words.model",
    "a module": "predict --input_file a.en --module_import own_tasks.py --output_file own_tasks.py",
    "standard input": "predict --input_file - --output_file a.en",
    "the log": "report --output_file plot.svg",
}


@pytest.mark.parametrize("arguments", COMMANDS.values(), ids=COMMANDS)
def test_a_command_does_not_write_over_an_input(arguments, command, files, monkeypatch):
    monkeypatch.setenv("HOME", str(files))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = toy.snapshot(files)
    with open("a.en") as source:
        monkeypatch.setattr(sys, "stdin", source)
        status, _, errors = command(*arguments.split(), "--model_dir", "copy")
    assert status == 2
    assert f"{arguments.split()[-1]} written, which is the input" in errors
    assert toy.snapshot(files) == before


def text_line_task(path, vocabulary):
    features = {"targets": seqio.Feature(seqio.SentencePieceVocabulary(vocabulary))}
    return seqio.Task("lines", seqio.TextLineDataSource({"validation": path}), features)


METHODS = {
    "out-400": lambda model: model.predict("out-400", "out"),
    "dev.targets": lambda model: model.score("a.en", "dev.targets", scores_file="dev"),
    "all-400.scores": lambda model: model.score(
        "all-400.scores", "a.de", scores_file="all", checkpoint_steps="all"
    ),
    "seqio.targets": lambda model: model.score(
        mixture_or_task_name=text_line_task("seqio.tar*", "words.model"), scores_file="seqio"
    ),
    "pair_targets": lambda model: model.eval(
        mtf_model.register_task("pair", validation=("a.en", "pair_targets")), summary_dir="."
    ),
    "copy/metrics.jsonl": lambda model: model.train(
        mtf_model.register_task("log", train=("a.en", "copy/metrics.jsonl")), 401
    ),
}


@pytest.mark.parametrize(("name", "call"), METHODS.items(), ids=METHODS)
def test_a_method_does_not_write_over_an_input(name, call, files):
    (files / name).write_text("  rot katze\n")
    before = toy.snapshot(files)
    with pytest.raises(UsageError, match=f"{name} written, which is the input"):
        call(MtfModel("copy"))
    assert toy.snapshot(files) == before


def test_an_earlier_output_is_replaced(command, files):
    (files / "out.txt").write_text("old\n")
    arguments = ("--model_dir", "copy", "--input_file", "a.en", "--output_file", "out.txt")
    assert command("predict", *arguments)[0] == 0
    assert (files / "out.txt").read_text() == "rot katze\n"


def test_a_vocabulary_in_a_new_model_dir_is_kept(command, files):
    (files / "new").mkdir()
    theirs = toy.write_vocabulary(files / "new" / "spiece.model", ["one", "two"]).read_bytes()
    status, _, errors = command("import", "copy", "--model_dir", "new")
    assert (status, (files / "new" / "spiece.model").read_bytes()) == (2, theirs)
    assert "new/spiece.model is not this model's vocabulary" in errors

    shutil.copy("words.model", "new/spiece.model")
    assert command("import", "copy", "--model_dir", "new")[0] == 0
