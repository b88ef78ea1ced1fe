"""Rows that `validation_share` holds out."""

import hashlib
import json

import pytest
import toy

from mtf_model import UsageError, register_task

ROWS = [(f"question {n}", f"answer {n % 7}") for n in range(1000)]


def sides(folder, rows, **options):
    task = register_task("held", toy.write_csv(folder / "rows.csv", rows), **options)
    return [
        [(example.inputs, *example.targets) for example in task.examples(split)]
        for split in ("train", "validation")
    ]


@pytest.mark.quick
@pytest.mark.parametrize("seed", [None, 5])
def test_the_held_out_rows_are_those_of_the_documented_hash(seed, tmp_path, notices):
    def fraction(text):
        digest = hashlib.blake2b(f"{seed or 0}\n{text}".encode(), digest_size=8)
        return int(digest.hexdigest(), 16) / 2**64

    train, held = sides(tmp_path, ROWS, validation_share=0.2, validation_seed=seed)
    assert held == [row for row in ROWS if fraction(row[0]) < 0.2]
    assert train == [row for row in ROWS if row not in held]
    assert len(held) == pytest.approx(200, abs=40)
    assert sum(f"Holding out {len(held)} of the 1,000 rows" in line for line in notices) == 1


def test_a_row_keeps_its_side_whatever_its_target_case_spacing_and_neighbours(tmp_path):
    _, held = sides(tmp_path, ROWS, validation_share=0.2)
    twins = [(inputs.upper().replace(" ", "  "), "another") for inputs, _ in ROWS]
    _, again = sides(tmp_path, [*twins, *ROWS][::-1], validation_share=0.2)
    assert set(again) == {*held, *(twins[ROWS.index(row)] for row in held)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_share": 10}, "validation_share=10 must be a number from 0 to below 1"),
        ({"validation_share": -1}, "validation_share=-1 must be"),
        ({"validation_share": "0.1"}, "validation_share='0.1' must be"),
        ({"validation_share": 1e-9}, "holds out none of the 1,000 rows"),
        ({"validation_share": 1 - 1e-9}, "holds out all of the 1,000 rows"),
        ({"validation_share": 0.1, "validation": "rows.csv"}, "no validation data"),
        ({"validation_seed": 1}, "validation_seed=1 needs validation_share"),
    ],
)
def test_a_share_that_cannot_be_held_out_is_refused(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        sides(tmp_path, ROWS, **options)


def test_eval_and_score_take_the_rows_that_train_held_out(command, data, untrained, tmp_path):
    train, held = sides(tmp_path, toy.TRAIN, validation_share=0.1)
    flags = ["--model_dir", tmp_path / "run", "--data", data / "train.csv"]
    flags += ["--validation_share", 0.1]
    status, _, errors = command("train", *flags, "--pretrained", untrained, "--steps", 1)
    assert status == 0, errors
    assert f"leaves {len(train)} to train on" in errors
    metrics = json.loads(command("eval", *flags, "--json")[1])
    assert metrics["examples"] == len(held)
    assert metrics["loss"] == pytest.approx(toy.logged(tmp_path / "run", "validation_loss")[-1])
    scores = [float(line) for line in command("score", *flags)[1].split()]
    assert -sum(scores) / metrics["tokens"] == pytest.approx(metrics["loss"], abs=1e-4)


def test_a_template_does_not_move_the_split(tmp_path):
    _, plain = sides(tmp_path, ROWS, validation_share=0.2)
    _, held = sides(tmp_path, ROWS, validation_share=0.2, template="ask: {inputs}")
    assert held == [(f"ask: {inputs}", targets) for inputs, targets in plain]


def test_a_directory_remembers_the_rows_that_it_held_out(command, data, tmp_path, notices):
    train, held = sides(tmp_path, toy.TRAIN, validation_share=0.2, validation_seed=7)
    run, file = tmp_path / "run", tmp_path / "rows.csv"
    model = toy.steady_model(run, data)
    model.train("held", 1)
    expected = model.eval(register_task("rows", validation=held, metrics=()))

    def evaluated(*flags):
        status, output, errors = command(
            "eval", "--model_dir", run, "--data", file, "--json", *flags
        )
        return json.loads(output) if status == 0 else errors

    for flags in ((), ("--validation_share", 0.2)):
        metrics = evaluated(*flags)
        assert (metrics["examples"], metrics["loss"]) == (
            len(held),
            pytest.approx(expected["loss"]),
        )
    assert evaluated("--validation_share", 0)["examples"] == len(toy.TRAIN)
    for flags in (("--validation_share", 0.3), ("--validation_share", 0.2, "--validation_seed", 0)):
        assert "validation_share=0.2 and validation_seed=7" in evaluated(*flags)
    flags = ("--input_file", file, "--validation_share", 0.2, "--output_file", tmp_path / "o.jsonl")
    assert command("predict", "--model_dir", run, *flags)[0] == 0
    answered = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert [row["inputs"] for row in answered] == [inputs for inputs, _ in held]

    # Neither leaving out the share nor swapping the columns brings a held-out row into training.
    notices.clear()
    model.train(register_task("held", file, columns="targets,inputs"), 2)
    assert any(f"leaves {len(train)} to train on" in line for line in notices)
    model.train(register_task("held", file, validation_share=0), 3)
    assert "trained on all of them" in evaluated("--validation_share", 0.2)


@pytest.mark.parametrize("second", [{}, {"validation_share": 0.2}])
def test_two_sources_on_one_file_hold_out_the_same_rows(second, data, tmp_path, notices):
    train, _ = sides(tmp_path, toy.TRAIN, validation_share=0.2)
    file = tmp_path / "rows.csv"
    sources = {
        "back": {"train": file, "columns": "targets,inputs", **second},
        "forth": {"train": file, "validation_share": 0.2},
    }
    if second:  # The first source that has a share decides.
        sources = dict(reversed(sources.items()))
    notices.clear()
    toy.steady_model(tmp_path / "run", data).train(sources, 0)
    told = [line for line in notices if line.startswith("Holding out")]
    assert [f"leaves {len(train)} to train on" in line for line in told] == [True, True]
