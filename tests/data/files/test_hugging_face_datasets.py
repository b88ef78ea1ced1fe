"""Data that the `datasets` library holds or saves. The reader itself never imports it."""

import pytest

from mtf_model import UsageError
from mtf_model.data.files.examples import read_examples
from mtf_model.data.files.read_options import ReadOptions

datasets = pytest.importorskip("datasets")

ROWS = [("Où est ma carte?", "lost"), ("two\nlines", "top_up"), ("007", "lost")]


def read(source):
    return [(each.inputs, *each.targets) for each in read_examples(source, ReadOptions(), [])]


@pytest.fixture(scope="module")
def dataset():
    classes = datasets.ClassLabel(names=["top_up", "lost"])
    features = datasets.Features({"text": datasets.Value("string"), "label": classes})
    columns = {"text": [text for text, _ in ROWS], "label": [1, 0, 1]}
    return datasets.Dataset.from_dict(columns, features=features)


def test_each_kind_of_dataset_gives_its_rows_with_the_names_of_classes(dataset):
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()):
        assert read(source) == read(source) == ROWS
    assert read(dataset.select([2, 0])) == [ROWS[2], ROWS[0]]


def test_what_it_saves_is_read(dataset, tmp_path):
    dataset.to_parquet(tmp_path / "hub.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "hub.parquet") == read(tmp_path / "saved/*.arrow") == ROWS


def test_several_splits_at_once_are_refused(dataset):
    with pytest.raises(UsageError, match=r"Give one, as in data\['train'\]"):
        read(datasets.DatasetDict(train=dataset))
