"""Mixtures from a file, a list or a dict."""

import collections
import itertools
import json
import re
import shutil

import pytest
import toy
from streams import source_of, stream_of, texts

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.data.stream import Position
from mtf_model.data.tasks import find_task
from mtf_model.data.token_lengths import token_lengths
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import open_vocabulary

LARGE = [(f"large {n}", "a") for n in range(90)]
SMALL = [(f"small {n}", "b") for n in range(10)]


@pytest.fixture
def sources(tmp_path):
    return {
        "large": {"train": toy.write_csv(tmp_path / "large.csv", LARGE)},
        "small": {"train": toy.write_csv(tmp_path / "small.csv", SMALL)},
    }


def with_rates(sources, *rates):
    return {name: {**sources[name], "rate": r} for name, r in zip(sources, rates, strict=True)}


@pytest.mark.quick
def test_by_size_an_epoch_has_each_example_once_in_a_new_order(sources):
    first, second = (texts(source_of(sources).epoch(number)) for number in (0, 1))
    assert sorted(first) == sorted(second) == sorted(LARGE + SMALL)
    assert [row[1] for row in first] != [row[1] for row in second]
    assert first != texts(source_of(sources, seed=1).epoch(0))


@pytest.mark.parametrize(
    ("make", "share"),
    [
        (lambda sources: with_rates(sources, 1, 3), 0.75),
        (lambda sources: with_rates(sources, 499, 1), 0.002),
        (lambda sources: {"sources": sources, "temperature": 2}, 10**0.5 / (10**0.5 + 90**0.5)),
    ],
)
def test_each_source_gets_its_share_and_its_rows_take_turns(make, share, sources, notices):
    source = source_of(make(sources))
    counts = collections.Counter(texts(itertools.islice(source.endless(0), 1000)))
    assert sum(counts[row] for row in SMALL) == round(1000 * share)
    for rows in (LARGE, SMALL):
        assert max(counts[row] for row in rows) - min(counts[row] for row in rows) <= 1
    assert re.search(rf"small +10 +{share:.2%} +{share * 10:.2f}$", "\n".join(notices))
    lengths = token_lengths(find_task(make(sources)), "train", Tokenizer(open_vocabulary("bytes")))
    assert [(each.name, each.rows) for each in lengths] == [("large", 90), ("small", 10)]
    assert lengths[1].share == pytest.approx(share)


def test_a_mixture_goes_on_exactly_from_any_example(sources):
    source = source_of(with_rates(sources, 2, 1))
    whole = texts(itertools.islice(source.endless(0), 350))
    for skip in (1, 99, 100, 257):
        assert texts(itertools.islice(source.endless(skip), 350 - skip)) == whole[skip:]


def test_lists_and_dicts_of_tasks_mean_the_same_as_settings(sources):
    large, small = (register_task(name, **settings) for name, settings in sources.items())
    expected = source_of(with_rates(sources, 1, 3)).identity
    for given in ({"large": 1, small: 3}, [(large, 0.25), ("small", 0.75)]):
        assert source_of(given).identity == expected
    assert source_of([large, "small"]).identity == source_of(sources).identity != expected


def test_a_language_model_mixes_plain_text_with_pairs_in_rows_of_one_length(sources, tmp_path):
    (tmp_path / "text.txt").write_text("one line\nanother line\n")
    mixture = with_rates(
        {"text": {"train": tmp_path / "text.txt"}, "small": sources["small"]}, 1, 1
    )
    batches = itertools.islice(stream_of(mixture, "lm").batches(Position()), 20)
    assert {batch.features["targets"].shape for batch in batches} == {(2, 24)}


FILES = {
    "mix.toml": """
        [sources.large]
        train = "lar*.csv"
        columns = "targets,inputs"
        [sources.pairs]
        train = {inputs = "sub/a.en", targets = "sub/a.de"}
    """,
    "mix.json": """{"sources": {
        "large": {"train": ["large.csv"], "columns": ["targets", "inputs"]},
        "pairs": {"train": "sub/a.en,sub/a.de"}}}""",
}


@pytest.mark.parametrize("name", FILES)
def test_the_paths_in_a_file_are_relative_to_it(name, tmp_path):
    folder = tmp_path / "data [1], old"
    (folder / "sub").mkdir(parents=True)
    toy.write_csv(folder / "large.csv", LARGE)
    (folder / "sub" / "a.en").write_text("red\n")
    (folder / "sub" / "a.de").write_text("rot\n")
    (folder / name).write_text(FILES[name], "utf-8-sig", newline="\r\n")
    expected = [*(row[::-1] for row in LARGE), ("red", "rot")]
    assert sorted(texts(source_of(str(folder / name)).epoch(0))) == sorted(expected)


# A and B stand for the starts of two sound sources.
FAULTS = {
    '{"sources": {A, "colums": "a"}}}': "'a': The key 'colums' is unknown. Did you mean 'col",
    '{"sources": {A}}, "temprature": 2}': "'temprature' is unknown. Did you mean 'temperat",
    '{"source": {A}}}': "'source' is unknown. Did you mean 'sources'",
    '{"sources": {A}, A}}}': "The key 'a' is there twice",
    '{"sources": {A, "rate": 1}, B}}}': "'a' has a rate, and 'b' has none",
    '{"sources": {A, "rate": 1}}, "temperature": 2}': "Leave out one or the other",
    '{"sources": {A, "rate": -1}}}': "rate=-1 must be a number above 0",
    '{"sources": {A}}, "temperature": "hot"}': "temperature='hot' must be a number",
    '{"sources": {A, "metrics": 3}}}': "metrics=3 must be names",
    '{"sources": {A, "objective": "lm", "metrics": "bleu"}}}': "has only a loss",
    '{"sources": {"a": {"train": "larg.csv"}}}': "There is no file .* Did you mean 'large.csv'",
    '{"sources": {"a": {"train": 3}}}': "3 is not a path",
    '{"sources": {"a": {"columns": "a,b"}}}': "It has settings, and no data",
    '{"sources": {"unheard": 2}}': "'unheard' is not a registered task",
    '{"sources": {"../a": {"train": "large.csv"}}}': "name='../a' is not a name",
    '{"sources": {}}': "Give at least one",
    '{"sources": {\n"a"}}': "not valid JSON: .* line 2",
    '[{"inputs": "a", "targets": "b"}]': "give a file of examples with --data",
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_in_a_file_is_named(text, sources, tmp_path):
    whole = text.replace("A", '"a": {"train": "large.csv"')
    (tmp_path / "mix.json").write_text(whole.replace("B", '"b": {"train": "small.csv"'))
    with pytest.raises(UsageError, match=f"mix.json: .*{FAULTS[text]}"):
        find_task(tmp_path / "mix.json")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (LARGE * 9, "'large 0' is not a registered task.* register_task"),
        ([{"inputs": "a", "targets": "b"}], "has no name.* register_task"),
        (["toy", "toy"], "'toy': It is there twice"),
        (iter(LARGE), "A list_iterator is not a task.* register_task"),
    ],
)
def test_rows_or_repeats_in_place_of_tasks_are_refused(given, message, data):
    with pytest.raises(UsageError, match=message):
        find_task(given)


def test_the_command_trains_resumes_and_validates_each_source(command, data, untrained, tmp_path):
    shutil.copy(data / "train.csv", tmp_path)
    back = {"train": "train.csv", "columns": "targets,inputs", "metrics": ["sequence_accuracy"]}
    ahead = {"train": "train.csv", "validation": str(data / "test.csv")}
    mixture = {"sources": {"ahead": ahead, "back": {**back, "validation_share": 0.1}}}
    (tmp_path / "mix.json").write_text(json.dumps(mixture))
    flags = ["--mixture", tmp_path / "mix.json", "--model_dir", tmp_path / "run"]
    start = ["--pretrained", untrained, "--learning_rate", 0.01, "--batch_size", 16]
    status, _, errors = command("train", *flags, *start, "--epochs", 0.3)
    assert status == 0, errors
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert 0.3 <= last["epoch"] < 0.45
    assert {"validation_ahead/accuracy", "validation_back/sequence_accuracy"} <= last.keys()
    status, _, errors = command("eval", *flags, "--columns", "1,2")
    assert (status, "--columns applies to --data" in errors) == (2, True)

    for name in ("run", "whole"):
        model = MtfModel(tmp_path / name, batch_size=16, learning_rate_schedule=0.01)
        model.finetune(tmp_path / "mix.json", None, untrained, epochs=1.2)
    assert toy.steps(tmp_path / "run")[-1] == toy.steps(tmp_path / "whole")[-1]
    toy.assert_close(toy.weights(tmp_path / "run"), toy.weights(tmp_path / "whole"), 0)


def test_an_objective_mixes_with_pairs_and_a_change_to_its_text_is_noticed(data, tmp_path, notices):
    text = tmp_path / "text.txt"
    text.write_text("red cat blue dog green fox\n" * 40)
    mixture = {"text": {"train": text, "objective": "prefix_lm"}, "toy": None}
    model = toy.model(tmp_path / "run", data)
    model.train(mixture, epochs=0.05)
    assert re.search(rf"text +{40 / (40 + len(toy.TRAIN)):.2%}", "\n".join(notices))
    model.train(mixture, 0)
    assert not any("starts afresh" in line for line in notices)
    text.write_text("red dog blue cat green fox\n" * 40)
    with pytest.raises(UsageError, match="is not the data of the last run"):
        model.train(mixture, 0)
    assert any("starts afresh" in line for line in notices)
