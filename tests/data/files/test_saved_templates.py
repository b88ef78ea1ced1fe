"""Templates that a model keeps, and `predict`'s tables.

The toy model translates word by word, so its output shows exactly what it was given.
"""

import csv
import io
import json
import pathlib
import shutil

import numpy as np
import pandas
import pytest
import toy

import mtf_model
from mtf_model import UsageError

FILE = f"model.ckpt-{toy.TRAINED_STEPS}.json"
INPUTS = pathlib.Path(__file__).parent / "inputs"
MIXED = {
    "pets": {"template": "red {pet}"},
    "pairs": {"template": "{colour} {pet}"},
    "plain": {"column": "words"},
    "corpus": {},
}


def write(path, text):
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    """The toy model, in a directory whose templates each test writes for itself."""
    return mtf_model.MtfModel(shutil.copytree(trained(), tmp_path_factory.mktemp("with") / "model"))


@pytest.fixture
def saved(model):
    """Gives the model's step templates, as docs/model-directory.md describes its record."""
    path = pathlib.Path(model.model_dir, FILE)
    before = path.read_text()

    def save(**sources):
        record = json.loads(before)
        record["history"]["sources"] = sources
        return write(path, json.dumps(record))

    yield save
    path.unlink()
    write(path, before)


@pytest.fixture
def run(model, command, monkeypatch):
    """Runs a command on the model that is loaded already, which saves compiling it again."""
    monkeypatch.setattr(mtf_model, "MtfModel", lambda **_: model)
    return lambda name, *flags: command(name, "--model_dir", model.model_dir, *flags)


def test_generate_encode_and_score_apply_the_template_once(model, saved, notices):
    states = model.encode("red cat")
    scores, _ = model.score(["red cat"], ["rot katze"])
    saved(pets={"template": "red {pet}", "target_template": "rot {tier}"})

    assert model.generate("cat") == "rot katze"
    assert model.generate({"pet": "dog", "age": 3}) == "rot hund"
    assert model.generate(["cat", {"Pet": "fox"}, "dog"]) == ["rot katze", "rot fuchs", "rot hund"]
    assert model.generate(pandas.DataFrame({"id": [1], "pet": ["fox"]})) == ["rot fuchs"]
    assert model.generate("cat", template="blue {x}") == "blau katze"
    assert model.generate("green cat", template=False) == "gruen katze"
    np.testing.assert_array_equal(model.encode("cat"), states)
    assert model.score(["cat"], ["katze"]) == (scores, ["rot katze"])
    assert model.score([{"pet": "cat"}], [{"tier": "katze"}])[0] == scores
    assert model.score(["red cat"], ["rot katze"], template=False)[0] == scores
    assert not any("had it already" in line for line in notices)
    model.generate("red cat")
    assert "which gave 'red red cat'" in notices[-1]


def test_a_mixture_chooses_by_columns_or_by_name_and_otherwise_asks(model, saved):
    saved(**MIXED)
    rows = [{"pet": "cat"}, {"colour": "blue", "pet": "dog"}, {"words": "green fox"}]
    assert model.generate(rows) == ["rot katze", "blau hund", "gruen fuchs"]
    assert model.generate("fox", template="pets") == "rot fuchs"
    assert model.generate("blue fox", template="plain") == "blau fuchs"
    for inputs, options, message in [
        ("cat", {}, r"A text alone does not say .* 'pets' \('red \{pet\}'\)"),
        ({"other": "cat"}, {}, "The columns of inputs do not say"),
        ({"pet": "cat", "words": "dog"}, {}, "do not say which"),
        ("cat", {"template": "pet"}, "Did you mean 'pets'"),
        ("cat", {"template": "pairs"}, r"Give dicts with the keys \('colour', 'pet'\)"),
        ({"pet": "cat"}, {"template": "pairs"}, r"lacks \['colour'\]"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.generate(inputs, **options)


def test_eval_and_score_read_a_file_with_the_template(model, saved, run, tmp_path):
    plain = write(tmp_path / "plain.csv", "inputs,targets\nred cat,rot katze\nred dog,rot hund\n")
    scores = run("score", "--data", plain)[1]
    saved(pets={"template": "red {pet}"})
    named = write(tmp_path / "named.csv", "de,id,pet\nrot katze,1,cat\nrot hund,2,dog\n")
    other = write(tmp_path / "other.csv", "text,label\ncat,rot katze\ndog,rot hund\n")

    def accuracy(*flags):
        status, output, errors = run("eval", "--json", "--data", *flags)
        assert errors.count("Read ") == 1
        return status or json.loads(output)["accuracy"]

    assert accuracy(named) == accuracy(other) == accuracy(plain, "--no_template") == 100
    assert accuracy(named, "--template", "blue {pet}") == 0
    assert run("score", "--data", named)[1] == scores
    assert model.eval(mtf_model.register_task("other", validation=other))["accuracy"] == 100
    saved(**MIXED)
    assert accuracy(named) == accuracy(other, "--template", "pets") == 100
    sources = {"pets": {"validation": other}, "plain": {"validation": plain}}
    metrics = model.eval(sources)
    assert metrics["pets/accuracy"] == metrics["plain/accuracy"] == 100


def test_training_saves_templates_and_passes_them_on(data, command, tmp_path):
    pets = write(tmp_path / "pets.csv", "pet,targets\ncat,rot katze\ndog,rot hund\n")

    def train(name, file, *flags):
        status, _, errors = command(
            *("train", "--model_dir", tmp_path / name, "--data", file, "--steps", 0, *flags)
        )
        assert status == 0, errors
        return errors, templates(name).get("pets", False)

    def templates(name):
        record = json.loads((tmp_path / name / "model.ckpt-0.json").read_text())
        return {key: own["template"] for key, own in record["history"]["sources"].items()}

    toy.model(tmp_path / "first", data).train(
        {
            "pets": {"train": pets, "template": "red {pet}"},
            "plain": {"train": data / "train.csv"},
        },
        0,
    )
    assert templates("first") == {"pets": "red {pet}", "plain": None}
    assert command("import", tmp_path / "first", "--model_dir", tmp_path / "copy")[0] == 0
    assert templates("copy") == templates("first")

    errors, template = train("tuned", pets, "--pretrained", tmp_path / "copy")
    assert (template, errors.count("such as 'red cat' -> 'rot katze'")) == ("red {pet}", 1)
    assert "such as 'red cat'" in train("tuned", pets)[0]
    other = write(tmp_path / "other.csv", "text,label\ncat,katze\n")
    errors, template = train("other", other, "--pretrained", tmp_path / "tuned")
    assert (template, "from here on it has none" in errors) == (False, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ('{"a": "red {pet}"}', "must be an object"),
        ('{"a": {"template": 3}}', "a.template is 3"),
        ('{"a": {"template": "red {"}}', "stray '{'"),
        (json.dumps({"a": {"template": "{x}" * 30_000}}), "above the limit"),
    ],
    ids=["empty", "flat", "number", "brace", "long"],
)
def test_a_damaged_file_is_named(content, message, model, saved):
    path = saved()
    record = json.loads(path.read_text())
    record["history"]["sources"] = json.loads(content or "null")
    write(path, content and json.dumps(record))
    with pytest.raises(UsageError, match=f"{FILE} is damaged") as refusal:
        model.generate("cat")
    assert message in str(refusal.value)
    assert model.generate("red cat", template=False) == "rot katze"


def test_the_file_is_confined_and_never_written_over(model, saved, run, tmp_path):
    path, lines = saved(pets={"template": "red {pet}"}), write(tmp_path / "in.txt", "cat\n")
    status, _, errors = run("predict", "--input_file", lines, "--output_file", path)
    assert (status, "which is the input" in errors) == (2, True)
    path.rename(tmp_path / "elsewhere.json")
    path.symlink_to(tmp_path / "elsewhere.json")
    with pytest.raises(UsageError, match="is a symbolic link"):
        model.generate("cat")


PETS = 'id,text,note\n007,red cat,=1+1\n8,"blue\ndog",-5\n'


def test_predict_keeps_a_tables_columns_beside_its_answers(model, run, tmp_path):
    pets = write(tmp_path / "pets.csv", PETS)
    assert run("predict", "--input_file", pets)[1] == "rot katze\nblau hund\n"
    assert run("predict", "--input_file", pets, "--output_file", tmp_path / "out.csv")[0] == 0
    written = (tmp_path / "out.csv").read_bytes()
    assert list(csv.reader(io.StringIO(written.decode("utf-8-sig"), newline=""))) == [
        ["id", "text", "note", "prediction"],
        ["007", "red cat", "'=1+1", "rot katze"],
        ["8", "blue\ndog", "-5", "blau hund"],
    ]
    (path,) = model.predict(pets, tmp_path / "again.csv", columns="text")
    assert pathlib.Path(path).read_bytes() == written

    rows = [{"n": 1.5, "q": {"en": "red fox"}, "prediction": None}, {"q": {"en": "red dog"}}]
    nested = write(tmp_path / "rows.json", json.dumps(rows))
    flags = ["--input_file", nested, "--columns", "q.en", "--output_file", tmp_path / "out.jsonl"]
    assert run("predict", *flags)[0] == 0
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == [
        {**rows[0], "new_prediction": "rot fuchs"},
        {**rows[1], "new_prediction": "rot hund"},
    ]


def echo(monkeypatch, spell):
    """Makes every model answer with its prompt."""

    def answers(model, windows, recipe):
        return ({place: spell(prompt) for place, prompt in each.items()} for each in windows)

    monkeypatch.setattr("mtf_model.generate.generation.generate_as_finished", answers)


def test_predict_answers_each_ticket_once(run):
    tickets = INPUTS / "tickets.csv"
    status, output, _ = run("predict", "--input_file", tickets, "--columns", "text")
    assert (status, len(output.splitlines())) == (0, 3)
    _, same, errors = run("predict", "--input_file", tickets)
    assert same == output
    assert "Inputs are from column 'text' (--columns chooses another)" in errors


@pytest.mark.parametrize(
    ("name", "content", "flags", "inputs", "notice"),
    [
        ("a.txt", "one, two\n\n three\n", [], ["one, two", "", " three"], "plain text"),
        ("a.txt", '{"a": 1}\n{"a": 2}\n', [], ['{"a": 1}', '{"a": 2}'], "plain text"),
        ("a.txt", "id,text\n1,a\n", [], ["id,text", "1,a"], "looks like a table"),
        ("a.txt", "id,text\n1,a\n", ["--columns", "text"], ["a"], "CSV"),
        ("a.csv", 'one, two\n"Hi," I said\n', [], ["one, two", '"Hi," I said'], "plain text"),
        ("a.csv", '"one, two"\n"three\nfour"\n', [], ["one, two", "three\nfour"], "no header"),
        ("a.csv", "question\none, two\nthree\n", [], ["one, two", "three"], "a header"),
        ("a.tsv", "a b\tx\nc d\ty\n", [], ["a b", "c d"], "column 1"),
        ("a.csv", "sep=,\na b,x y\nc d,z\n", [], ["a b", "c d"], "column 1"),
        ("a.tsv", "a b\tx\nc d\ty\n", ["--columns", "2"], ["x", "y"], "column 2"),
        ("a.tsv", '"text"\t"label"\n"a"\t"x"\n', [], ["a"], "column 'text'"),
        ("a.csv", "text,label\na\nb,x\nc,y\n", [], ["a", "b", "c"], "['a'] lacks some"),
        ("a.csv", "label,text\nx,a\n", ["--columns", "text,label"], ["a"], "column 'text'"),
        ("a.csv", "a,b\nx,y\n", ["--template", "{b}: {a}"], ["y: x"], "the template"),
        ("a.json", '["a", "b", "c"]', [], ["a", "b", "c"], "3 rows"),
        ("a.txt", "", [], [], "holds no inputs"),
    ],
)
def test_what_predict_gives_the_model(
    name, content, flags, inputs, notice, model, run, tmp_path, monkeypatch
):
    echo(monkeypatch, json.dumps)
    _, output, errors = run("predict", "--input_file", write(tmp_path / name, content), *flags)
    assert [line and json.loads(line) for line in output.splitlines()] == inputs
    assert notice in errors


def test_predict_applies_the_template_once(model, saved, run, tmp_path):
    saved(pets={"template": "red {pet}"})
    lines = write(tmp_path / "in.txt", "cat\ndog\n")
    table = write(tmp_path / "in.csv", "colour,pet,other\nblue,cat,fox\ngreen,dog,fox\n")

    def predict(*flags):
        return run("predict", "--input_file", *flags)[1].splitlines()

    assert predict(lines) == predict(table) == ["rot katze", "rot hund"]
    assert predict(table, "--columns", "other") == ["rot fuchs"] * 2
    assert predict(lines, "--template", "blue {x}") == ["blau katze", "blau hund"]
    assert predict(write(tmp_path / "whole.txt", "blue fox"), "--no_template") == ["blau fuchs"]
    (path,) = model.predict(lines, tmp_path / "out.txt")
    assert pathlib.Path(path).read_text() == "rot katze\nrot hund\n"
    saved(**MIXED)
    assert predict(table) == ["blau katze", "gruen hund"]
    assert predict(lines, "--template", "pets") == ["rot katze", "rot hund"]
    assert "Choose one by name" in run("predict", "--input_file", lines)[2]


def test_data_and_predict_take_the_rows_that_training_holds_out(
    model, saved, run, command, data, monkeypatch, tmp_path
):
    options = {"template": "red {inputs}", "validation_share": 0.1}
    # The model has been trained on all of train.csv, of which no row could be held out.
    rows = toy.write_csv(tmp_path / "rows.csv", toy.TRAIN[1:])
    task = mtf_model.register_task("held", train=rows, **options)
    held = [example.inputs for example in task.examples("validation")]
    flags = [rows, "--validation_share", 0.1]
    printed = command("data", *flags, "--template", "red {inputs}")[1]
    assert [json.loads(line)["inputs"] for line in printed.splitlines()] == held
    saved(held={"template": "red {inputs}"})
    echo(monkeypatch, str)
    assert run("predict", "--input_file", *flags)[1].splitlines() == held
    (path,) = model.predict(rows, tmp_path / "out", validation_share=0.1)
    assert pathlib.Path(path).read_text().splitlines() == held
