"""`choice_columns` predicts the likeliest of each row's choices."""

import csv
import json

import numpy as np
import pytest
import toy
from tiny_models import folder_of

from mtf_model import MtfModel, UsageError, register_task

# The model translates each word, so it disagrees with the last row.
ROWS = [
    ("red", ["blau", "rot", "hund"], 1),
    ("cat dog", ["katze hund", "hund katze"], 0),
    ("blue", ["rot", "gruen", "blau"], 2),
    ("fox", ["fuchs", "hund", "rot"], 1),
]


@pytest.fixture(scope="module")
def model(trained):
    return MtfModel(trained())


def task_of(folder, name_of=lambda choices, right: right, rows=ROWS, **options):
    records = [{"question": q, "choices": c, "answer": name_of(c, right)} for q, c, right in rows]
    (path := folder / "rows.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    split = "train" if "validation_share" in options else "validation"
    return register_task("ranked", **{split: path}, **options)


def table_in(folder):
    with open(next(folder.glob("*_table.csv")), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "name_of",
    [lambda c, n: c[n], lambda c, n: n, lambda c, n: n + 1, lambda c, n: "ABC"[n]],
    ids=["text", "from 0", "from 1", "letter"],
)
def test_a_target_names_its_choice_in_any_usual_way(name_of, model, tmp_path):
    task = task_of(tmp_path, name_of)
    metrics = model.eval(task, summary_dir=tmp_path / "out", choice_columns="choices")
    table = table_in(tmp_path / "out")
    assert [row["prediction"] for row in table] == ["rot", "katze hund", "blau", "fuchs"]
    targets = [choices[right] for _, choices, right in ROWS]
    assert [row["target"] for row in table] == targets
    assert metrics["accuracy"] == metrics["accuracy_norm"] == 75
    expected, _ = model.score([question for question, *_ in ROWS], targets)
    np.testing.assert_allclose([float(row["score"]) for row in table], expected, 0, 1e-4)


def test_the_command_takes_several_columns_or_a_list_as_json(trained, tmp_path, command):
    with open(path := tmp_path / "rows.csv", "w", newline="") as file:
        rows = ((q, *[*c, ""][:3], json.dumps(c), "ABC"[n]) for q, c, n in ROWS)
        csv.writer(file).writerows([("question", "A", "B", "C", "all", "answer"), *rows])
    flags = ("--model_dir", trained(), "--data", path, "--summary_dir", tmp_path / "out", "--json")
    for columns in ("A,B,C", "all"):
        status, output, _ = command("eval", *flags, "--choice_columns", columns)
        assert (status, json.loads(output)["accuracy"]) == (0, 75)


def test_held_out_rows_keep_their_own_choices(model, tmp_path):
    rows = [(text, ["hund hund hund hund", right], 1) for text, right in toy.TRAIN[:30]]
    task = task_of(tmp_path, rows=rows, validation_share=0.4)
    model.eval(task, summary_dir=tmp_path / "out", choice_columns="choices", limit=5)
    pairs = {(row["input"], row["target"]) for row in table_in(tmp_path / "out")}
    assert len(pairs) == 5
    assert pairs <= set(toy.TRAIN)


def test_a_language_model_reads_a_space_before_a_choice(tmp_path):
    model, choices = MtfModel.from_pretrained(folder_of("gpt2")), ["t", "over a fox", "dog"]
    scores = np.array(model.score(["a lazy"], [f" {choice}" for choice in choices])[0])
    by_length = int((scores / [1, 10, 3]).argmax())
    assert by_length != scores.argmax()
    task = task_of(tmp_path, rows=[("a lazy", choices, by_length)])
    metrics = model.eval(task, choice_columns="choices")
    assert (metrics["accuracy"], metrics["accuracy_norm"]) == (0, 100)
    assert metrics["loss"] * metrics["tokens"] == pytest.approx(-scores[by_length], abs=1e-4)


def test_what_cannot_be_ranked_is_refused(model, tmp_path):
    for rows, options, message in (
        ([*ROWS, ("dog", ["hund", "rot"], 7)], {}, "Example 5 .* has the target '7'"),
        ([*ROWS, ("dog", ["hund"], 0)], {}, "from 2 to 1,000"),
        (ROWS, {"choice_columns": "options"}, "options"),
        (ROWS, {"choice_columns": 3}, "must name a column"),
        (ROWS, {"beam_size": 2}, "beam_size cannot apply"),
        (ROWS, {"eval_with_score": True}, "eval_with_score cannot apply"),
    ):
        with pytest.raises(UsageError, match=message):
            model.eval(task_of(tmp_path, rows=rows), **{"choice_columns": "choices", **options})
