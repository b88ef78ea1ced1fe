"""Lengths that were chosen for one run's data do not cut the examples of a later run."""

import shutil

import pytest
import seqio
import tensorflow as tf
import toy

from mtf_model import MtfModel

# With its end token, an input is longer than any length that the toy data would be given.
LONG = 100
T5_DEFAULT = {"inputs": 512, "targets": 512}


@pytest.fixture(scope="module")
def chosen(data, tmp_path_factory):
    """A directory whose lengths were chosen from the toy data."""
    path = tmp_path_factory.mktemp("chosen")
    toy.model(path, data, batch_size=1, sequence_length=None).train("toy", 0)
    assert max(MtfModel(path).sequence_length.values()) < LONG
    return path


@pytest.fixture
def long_task(data):
    def rows(split, shuffle_files, seed=None):
        example = {"inputs": [[3] * LONG + [1]], "targets": [[4, 1]]}
        return tf.data.Dataset.from_tensor_slices(example)

    feature = seqio.Feature(seqio.SentencePieceVocabulary(str(data / "words.model")))
    source = seqio.FunctionDataSource(rows, ["train"])
    return seqio.Task("long", source, {"inputs": feature, "targets": feature})


def test_a_seqio_task_trains_on_whole_examples(chosen, long_task, tmp_path):
    MtfModel(tmp_path, batch_size=1).finetune(long_task, 1, chosen)
    assert MtfModel(tmp_path).sequence_length == T5_DEFAULT
    (examples,), (padding,) = (toy.logged(tmp_path, name) for name in ("examples", "padding"))
    assert round((1 - padding) * 1024) == examples * (LONG + 1 + 2)


@pytest.mark.parametrize("route", ["a checkpoint", "an import", "the directory itself"])
def test_no_route_passes_chosen_lengths_on(route, chosen, long_task, tmp_path):
    run = tmp_path / "run"
    if route == "a checkpoint":
        MtfModel(run).train(long_task, 0, init_checkpoint=chosen / "model.ckpt-0")
    elif route == "an import":
        MtfModel(run).import_pretrained(chosen)
        MtfModel(run).train(long_task, 1)
    else:
        shutil.copytree(chosen, run)
        MtfModel(run).finetune(long_task, 1, run)
    assert MtfModel(run).sequence_length == T5_DEFAULT


def test_a_directory_that_starts_a_new_run_on_a_file_chooses_again(chosen, tmp_path):
    run = shutil.copytree(chosen, tmp_path / "run")
    task = toy.task(tmp_path, [("red " * LONG, "rot")] * 4)
    for steps in (1, 2):
        MtfModel(run, log_every=1).finetune(task, steps, run)
        assert MtfModel(run).sequence_length["inputs"] == 112
    assert toy.logged(run, "examples") == [1, 2]


def test_lengths_that_a_user_gave_pass_through_any_number_of_runs(untrained, long_task, tmp_path):
    MtfModel(tmp_path / "import").import_pretrained(untrained)
    MtfModel(tmp_path / "first").finetune(long_task, 0, tmp_path / "import")
    MtfModel(tmp_path / "second").finetune(long_task, 0, tmp_path / "first")
    assert MtfModel(tmp_path / "second").sequence_length == toy.LENGTHS
