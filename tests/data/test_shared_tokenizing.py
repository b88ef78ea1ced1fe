"""Hosts share the tokenizing of a file, and each ends with what one host would have."""

import pytest
import toy
from streams import on_threads, source_of, texts

from mtf_model import UsageError, register_task
from mtf_model.data import token_cache, tokenization
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.columns import Example
from mtf_model.data.packing import FeatureConverter
from mtf_model.parallel.batch import Lengths

ROWS = [(f"question {n}", f"answer {n % 7}") for n in range(300)]


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    """The inputs that any host has tokenized. Blocks are small, and nothing is cached."""
    seen, encode = [], tokenization._encode

    def noting(vocabularies, rows):
        seen.extend(row.inputs for row in rows)
        return encode(vocabularies, rows)

    monkeypatch.setenv("MTF_MODEL_CACHE", "off")
    monkeypatch.setattr(tokenization, "_BLOCK_CHARACTERS", 1)
    monkeypatch.setattr(tokenization, "_encode", noting)
    return seen


def tasks_of(folder, rows, count=3):
    path = toy.write_csv(folder / "rows.csv", rows)
    return [register_task("rows", path) for _ in range(count)]


def opened(tasks, vocabulary="bytes"):
    return on_threads(
        len(tasks), lambda workers: source_of(tasks[workers.index], vocabulary, workers=workers)
    )


@pytest.mark.quick
@pytest.mark.parametrize("count", [2, 129, 300])
def test_each_row_is_tokenized_once_and_every_host_has_all_in_order(count, encoded, tmp_path):
    alone, *tasks = tasks_of(tmp_path, ROWS[:count], 4)
    sources = opened(tasks)
    assert sorted(encoded) == sorted(inputs for inputs, _ in ROWS[:count])
    whole = source_of(alone)
    for source in sources:
        assert source.identity == whole.identity
        assert texts(source.epoch(0)) == texts(whole.epoch(0))


def test_every_host_counts_what_the_vocabulary_lacks_in_all_shares(data, tmp_path, notices):
    alone, *tasks = tasks_of(tmp_path, [("red cat", "rot  katze"), ("red", "rot \u2603")] * 99)
    warnings = []
    for source in [source_of(alone, data / "words.model"), *opened(tasks, data / "words.model")]:
        notices.clear()
        source.survey(FeatureConverter("bitransformer", Lengths(8, 8)))
        warnings.append(list(notices))
    assert "'\u2603' (99)" in warnings[0][-1]
    assert warnings[0] == warnings[1] == warnings[2]


@pytest.mark.parametrize("why", ["one has the tokens", "one has another file", "they are many"])
def test_hosts_that_cannot_share_each_work_alone(why, encoded, tmp_path, monkeypatch):
    tasks, expected = tasks_of(tmp_path, ROWS), [ROWS] * 3
    if why == "one has the tokens":
        source_of(tasks[1])
    elif why == "one has another file":
        expected[1] = [(inputs, "other") for inputs, _ in ROWS]
        tasks[1] = register_task("rows", toy.write_csv(tmp_path / "other.csv", expected[1]))
    else:
        monkeypatch.setattr(token_cache, "_MAX_HOSTS_SHARING", 2)
    assert [sorted(texts(each.epoch(0))) for each in opened(tasks)] == list(map(sorted, expected))
    assert len(encoded) == 3 * len(ROWS)


def test_a_failure_in_one_share_stops_every_host_with_its_reason(tmp_path, monkeypatch):
    encode = tokenization._encode

    def failing(vocabularies, rows):
        if any(row.inputs == "question 127" for row in rows):
            raise MemoryError("No room")
        return encode(vocabularies, rows)

    monkeypatch.setattr(tokenization, "_encode", failing)
    errors = list(map(str, opened(tasks_of(tmp_path, ROWS))))
    assert errors == ["On host 2: No room", "On host 2: No room", "No room"]


@pytest.mark.parametrize("rows", [ROWS[:128], [*ROWS[:-1], ("question", "other")]], ids=len)
def test_a_file_that_changes_under_one_host_is_refused(rows, tmp_path, monkeypatch):
    tasks, read = tasks_of(tmp_path, ROWS), FileTask.read
    later = (Example(inputs, (targets,)) for inputs, targets in rows)
    monkeypatch.setattr(
        FileTask, "read", lambda task, *rest: later if task is tasks[1] else read(task, *rest)
    )
    for error in opened(tasks):
        assert isinstance(error, UsageError)
        assert "changed while they were reading" in str(error)
