"""Tasks whose rows come from Python, and not from files."""

import itertools

import pandas
import pyarrow
import pytest
import toy
from streams import source_of, texts

from mtf_model import UsageError, register_task
from mtf_model.data.tasks import find_task

ROWS = toy.TRAIN
RECORDS = [{"english": a, "german": b} for a, b in ROWS]
FORMS = {
    "pairs": lambda: ROWS,
    "dicts": lambda: RECORDS,
    "generator": lambda: (row for row in ROWS),
    "function": lambda: lambda: iter(RECORDS),
    "DataFrame": lambda: pandas.DataFrame(RECORDS),
    "Arrow": lambda: pyarrow.Table.from_pylist(RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_train_as_the_same_file_does_and_can_resume_its_run(form, data):
    ours = source_of(register_task("rows", FORMS[form](), validation_share=0.1))
    theirs = source_of(register_task("file", data / "train.csv", validation_share=0.1))
    assert (ours.identity, ours.name) == (theirs.identity, "the train data of 'rows'")
    two_epochs = [texts(itertools.islice(each.endless(7), 400)) for each in (ours, theirs)]
    assert two_epochs[0] == two_epochs[1]


def test_templates_and_held_out_rows_apply_to_rows_in_a_mixture():
    settings = {"train": iter(RECORDS), "template": "de: {english}", "validation_share": 0.2}
    mixture = find_task({"de": {**settings, "target_template": "{german}!"}})
    trained = texts(source_of(mixture).epoch(0))
    held = [(e.inputs, *e.targets) for e in mixture.sources["de"].examples("validation")]
    assert sorted(trained + held) == sorted((f"de: {a}", f"{b}!") for a, b in ROWS)


def test_a_generator_serves_two_splits_and_is_then_used_up():
    rows = (row for row in ROWS)
    task = register_task("rows", rows, rows)
    assert task.num_input_examples("train") == task.num_input_examples("validation") == len(ROWS)
    with pytest.raises(UsageError, match="The train rows of 'rows' come from a generator that"):
        register_task("rows", rows)


def test_validation_columns_are_matched_to_the_training_ones_by_name():
    task = register_task("rows", RECORDS, [{"german": "rot", "english": "red"}])
    assert list(task.examples("validation")) == [("red", ("rot",))]


def test_resuming_says_when_the_rows_have_changed(data, tmp_path, notices):
    def resume(rows, steps=1):
        notices.clear()
        toy.model(tmp_path, data).train(rows, steps)
        return any("the data starts afresh" in line for line in notices)

    rows = list(ROWS)
    task = register_task("rows", rows)
    assert not resume(task)
    assert not resume(register_task("rows", iter(ROWS)))
    rows[100] = ("red", "blau")
    assert resume(task, 2)
