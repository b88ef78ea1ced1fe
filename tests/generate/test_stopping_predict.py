"""`predict` and `score` write rows as they finish, and the same call goes on after a stop."""

import contextlib
import csv
import json
import pathlib
import random
import subprocess
import sys

import bucket as buckets
import pytest
import toy
from conftest import require

from mtf_model import MtfModel, UsageError
from mtf_model.tokenizers.plain import SentencePieceVocabulary

# More rows than the first two windows hold, with some blank ones.
LINES = ["" if n % 50 == 7 else text for n, (text, _) in enumerate(toy.TRAIN * 2)]
ANSWERS = [" ".join(toy.WORDS[word] for word in line.split()) for line in LINES]


@pytest.fixture(scope="module")
def model(trained):
    return MtfModel(trained(), batch_size=16)


@pytest.fixture
def lines(tmp_path):
    return write(tmp_path / "inputs.txt", "".join(f"{line}\n" for line in LINES))


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@contextlib.contextmanager
def interrupting(method, after):
    """Acts as Ctrl-C once the vocabulary has worked on so many texts, and yields its calls."""
    original, calls = getattr(SentencePieceVocabulary, method), []

    def counting(*arguments):
        if len(calls) == after:
            raise KeyboardInterrupt
        calls.append(None)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(SentencePieceVocabulary, method, counting)
        yield calls


@pytest.mark.parametrize(
    ("name", "options"),
    [("out.txt", {"beam_size": 2}), ("out.csv", {"temperature": 3.0, "seed": 5})],
)
def test_predict_stopped_at_random_points_gives_the_undisturbed_file(
    model, lines, tmp_path, name, options
):
    with interrupting("decode", None) as all_work:
        (whole,) = map(pathlib.Path, model.predict(lines, tmp_path / "whole" / name, **options))
    out = tmp_path / f"{name}-{toy.TRAINED_STEPS}"
    progress, draw, sizes = pathlib.Path(f"{out}.progress"), random.Random(name), set()
    for _ in range(5):
        with interrupting("decode", draw.randrange(40, 90)):
            model.predict(lines, tmp_path / name, **options)
        assert whole.read_bytes().startswith(out.read_bytes())
        sizes.add(out.stat().st_size)
        # A kill may leave either file in the middle of a line.
        for path, most in ((out, 100), (progress, 20)):
            path.write_bytes(path.read_bytes()[: -draw.randrange(1, most)])
    assert len(sizes) > 1
    with interrupting("decode", None) as last_work:
        model.predict(lines, tmp_path / name, **options)
    assert out.read_bytes() == whole.read_bytes()
    assert len(last_work) < len(all_work) - 100
    assert not progress.exists()


def test_samples_with_no_seed_go_on_with_the_first_runs_draws(model, lines, tmp_path):
    with interrupting("decode", 200):
        model.predict(lines, tmp_path / "out", temperature=3.0)
    header = (tmp_path / "out-400.progress").read_text().splitlines()[0]
    model.predict(lines, tmp_path / "out", temperature=3.0)
    samples = model.generate(LINES, temperature=3.0, seed=json.loads(header)["seed"])
    expected = [line and sample for line, sample in zip(LINES, samples, strict=True)]
    assert (tmp_path / "out-400").read_text().splitlines() == expected != ANSWERS


def test_rows_of_another_run_are_never_joined(model, trained, lines, command, tmp_path):
    out = tmp_path / "out.txt"
    flags = ("--input_file", lines, "--output_file", out)
    with interrupting("decode", 200):
        assert command("predict", "--model_dir", trained(), *flags)[0] == 130
    other = write(tmp_path / "other.txt", f"cat\n{lines.read_text()}")
    before = toy.snapshot(tmp_path)
    for directory, more, difference in (
        (trained(), ("--beam_size", 2), "beam_size"),
        (trained(), ("--input_file", other), "the inputs"),
        (trained(), ("--template", "red {text}"), "the inputs"),
        (trained("lm"), (), "the weights"),
    ):
        status, _, errors = command("predict", "--model_dir", directory, *flags, *more)
        assert (status, f"differs in {difference}" in errors) == (2, True), errors
        assert toy.snapshot(tmp_path) == before
    # The batch size changes no answer, so a run that ran out of memory can go on with another.
    status, _, errors = command("predict", "--model_dir", trained(), *flags, "--batch_size", 16)
    assert (status, "Going on from an earlier run" in errors) == (0, True)
    assert out.read_text().splitlines() == [
        a and b for a, b in zip(LINES, model.generate(LINES), strict=True)
    ]

    write(tmp_path / "out.txt.progress", "Another tool's notes\n")
    status, _, errors = command("predict", "--model_dir", trained(), *flags)
    assert (status, "is not a progress file" in errors) == (2, True)


@pytest.mark.long
def test_a_killed_command_goes_on_in_another_process(trained, command, lines, tmp_path):
    out = tmp_path / "out.txt"
    write(lines, lines.read_text() * 10)
    flags = ["predict", "--model_dir", trained(), "--input_file", lines, "--temperature", "3"]
    flags += ["--seed", "1"]
    with subprocess.Popen([sys.executable, "-m", "mtf_model", *flags, "--output_file", out]) as run:
        while run.poll() is None and not (out.exists() and out.stat().st_size):
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(0.01)
        run.kill()
    status, _, errors = command(*flags, "--output_file", out)
    assert (status, "Going on from an earlier run" in errors) == (0, True)
    assert out.read_text() == command(*flags)[1]


@pytest.mark.long
def test_predict_goes_on_in_a_bucket(model, lines):
    require(buckets.can_be_built(), "The mock bucket needs g++")
    buckets.use_here()
    bucket = buckets.Bucket()
    try:
        with interrupting("decode", 200):
            model.predict(lines, f"{bucket.url}/out")
        with interrupting("decode", None) as work:
            model.predict(lines, f"{bucket.url}/out")
        assert len(work) < len(LINES) - 150
        (written,) = bucket.objects.iterdir()
        (whole,) = model.predict(lines, lines.with_name("whole"))
        assert (written.name, written.read_text()) == ("out-400", pathlib.Path(whole).read_text())
    finally:
        bucket.remove()


def test_score_goes_on_after_a_stop(model, tmp_path):
    inputs, targets = (list(side) for side in zip(*toy.TRAIN * 10, strict=True))
    whole = model.score(inputs, targets, scores_file=tmp_path / "whole")
    with interrupting("encode", 2 * 2100):
        model.score(inputs, targets, scores_file=tmp_path / "out")
    assert 0 < len((tmp_path / "out.scores").read_text().split()) < len(inputs)
    with interrupting("encode", None) as work:
        assert model.score(inputs, targets, scores_file=tmp_path / "out") == whole
    assert len(work) < len(inputs)
    for ending in ("scores", "targets", "lengths"):
        assert (tmp_path / f"out.{ending}").read_text() == (
            tmp_path / f"whole.{ending}"
        ).read_text()
    assert whole[0] == pytest.approx(model.score(inputs, targets)[0], abs=1e-5)


def test_a_bad_row_is_named_and_costs_only_itself(trained, command, tmp_path):
    good = '{"text": "red", "label": "rot"}'
    rows = [good, '{"text": null, "label": "x"}', '{"text": "cut sho', '{"label": "x"}', good]
    jsonl = write(tmp_path / "rows.jsonl", "\n".join(rows))
    table = write(tmp_path / "rows.csv", "text,label\nred,rot\na,b,c\nred,rot\n")
    for path, bad, count in ((jsonl, [2, 3, 4], 3), (table, [3], 1)):
        for name, flag, failed in (("predict", "--input_file", ""), ("score", "--data", "nan")):
            status, output, errors = command(name, "--model_dir", trained(), flag, path)
            first, *middle, last = output.splitlines()
            assert (status, middle) == (2, [failed] * count), errors
            assert first == last != failed
            assert all(f"warning: {path}, line {line}" in errors for line in bad)


def test_a_row_that_fails_in_decoding_is_named_by_its_line(trained, command, tmp_path):
    # The pattern has a dead end, since the vocabulary has no token for what follows "rot".
    path = write(tmp_path / "inputs.txt", "blue\nred\nblue\n")
    flags = ("--input_file", path, "--regex", "blau|rot ☃")
    status, output, errors = command("predict", "--model_dir", trained(), *flags)
    assert (status, output) == (2, "blau\n\nblau\n"), errors
    assert f"{path}, line 2: " in errors


def test_a_blank_line_gets_a_blank_answer(trained, command, tmp_path):
    path = write(tmp_path / "inputs.txt", "red\n\n  \nblue\n")
    flags = ("predict", "--model_dir", trained(), "--input_file", path)
    assert command(*flags)[1] == command(*flags, "--stream")[1] == "rot\n\n\nblau\n"
    assert command(*flags, "--template", "cat {text}")[1] == "katze rot\n\n\nkatze blau\n"


def test_other_columns_pass_through_as_they_are_spelt(model, tmp_path):
    row = (
        '{"text": "red", "price": 1.10, "more": [1e5, {"id": 10000000000000000000001}, "é\\ud800"]'
    )
    (path,) = model.predict(write(tmp_path / "rows.jsonl", row + "}\n"), tmp_path / "out.jsonl")
    assert pathlib.Path(path).read_text() == row + ', "prediction": "rot"}\n'


def test_no_line_break_of_an_answer_is_lost(model, notices, monkeypatch, tmp_path):
    monkeypatch.setattr(SentencePieceVocabulary, "decode", lambda *_: "a\n\nb")
    inputs = write(tmp_path / "inputs.txt", "red\n")
    (path,) = model.predict(inputs, tmp_path / "out.txt")
    assert pathlib.Path(path).read_text() == "a\\n\\nb\n"
    assert any("line breaks in 1 output are written as \\n" in line for line in notices)
    with open(*model.predict(inputs, tmp_path / "out.csv"), encoding="utf-8-sig") as file:
        assert list(csv.DictReader(file)) == [{"text": "red", "prediction": "a\n\nb"}]


@pytest.mark.parametrize(
    ("name", "row", "flags"),
    [
        ("rows.csv", "{0},{1}", None),
        ("rows.csv", "{0}, {1}", ()),
        ("rows.txt", "{1}|7|{0}", ("--delimiter", "|", "--columns", "3,1")),
        ("named.csv", "{1},{0}", ("--columns", "en,de")),
    ],
)
def test_a_file_is_read_as_training_read_it(trained, command, tmp_path, name, row, flags):
    rows = [("en", "de"), *toy.TEST] if name == "named.csv" else toy.TEST
    path = write(tmp_path / name, "".join(f"{row.format(*pair)}\n" for pair in rows))
    directory = trained()
    if flags is not None:
        directory = tmp_path / "tuned"
        training = ("--pretrained", trained(), "--data", path, "--steps", 0, *flags)
        assert command("train", "--model_dir", directory, *training)[0] == 0
    _, output, _ = command("predict", "--model_dir", directory, "--input_file", path)
    assert output.splitlines() == toy.TARGETS
    sentence = write(tmp_path / "sentence.txt", "red, cat\n")
    errors = command("predict", "--model_dir", directory, "--input_file", sentence)[2]
    assert "from each line, such as 'red, cat'" in errors
    flags = ("--data", path, "--json", "--summary_dir", tmp_path / "results")
    assert json.loads(command("eval", "--model_dir", directory, *flags)[1])["accuracy"] == 100


def test_score_takes_two_texts_but_never_a_mistyped_path(model):
    assert model.score("red cat", "rot katze") == model.score(["red cat"], ["rot katze"])
    with pytest.raises(UsageError, match="There is no file 'tragets"):
        model.score("red cat", "tragets.txt")
