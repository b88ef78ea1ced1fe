"""Text reaches the model as it was written, and well-known layouts are read with no flag."""

import json
import pathlib

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from mtf_model.data.files.formats import open_table
from mtf_model.data.files.read_options import ReadOptions

INPUTS = pathlib.Path(__file__).parent / "inputs"
CONTEXT = "The ferry leaves at dawn from the north pier."


@pytest.fixture
def read(command):
    def rows(*arguments):
        status, out, err = command("data", *arguments)
        assert status == 0, err
        return [tuple(json.loads(line).values()) for line in out.splitlines()]

    return rows


def test_spaces_and_line_breaks_around_a_text_are_kept(read, tmp_path):
    rows = [("The ferry leaves at", " dawn"), ("def twice(n):\n", "    return 2 * n")]
    assert read(INPUTS / "completions.jsonl") == rows
    pandas.DataFrame(rows, columns=["prompt", "completion"]).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == rows
    (tmp_path / "code.txt").write_text("if n:\n\n    return n \n")
    assert read(tmp_path / "code.txt") == [("if n:",), ("    return n ",)]
    (tmp_path / "a").write_text("at\r\n")
    (tmp_path / "b").write_text(" dawn\r\n")
    assert read(f"{tmp_path}/a,{tmp_path}/b") == [("at", " dawn")]
    (tmp_path / "padded.csv").write_text("text  , label\nhello , greeting \n")
    assert read(tmp_path / "padded.csv") == [("hello", "greeting")]


@pytest.mark.parametrize("rows", [2, 30_000])
def test_records_read_the_same_in_every_json_layout(read, tmp_path, rows):
    spelt = ["1e5", "0.00000010", "1.10", "-0"]
    records = [f'{{"text": "a\tb {n}", "label": {spelt[n % 4]}, "x": NaN}}' for n in range(rows)]
    layouts = {
        "t.jsonl": "\n".join(records),
        "t.json": f"[{','.join(records)}]",
        "keyed.json": f'{{"about": {{"n": 1}}, "data": [{", ".join(records)}], "ids": [1, 2]}}',
    }
    for name, content in layouts.items():
        (tmp_path / name).write_text(content)
        assert read(tmp_path / name) == [(f"a\tb {n}", spelt[n % 4]) for n in range(rows)]


def test_nested_values_keep_their_types_and_lose_only_arrows_nulls(tmp_path):
    calls = [{"litres": 3, "hours": 0.5}, {"bed": "7"}]
    (tmp_path / "t.jsonl").write_text(json.dumps({"calls": [*calls, {"bed": None}]}))
    pyarrow.parquet.write_table(pyarrow.table({"calls": [calls]}), tmp_path / "t.parquet")
    for source, expected in (
        (f"{tmp_path}/t.jsonl", [*calls, {"bed": None}]),
        (f"{tmp_path}/t.parquet", calls),
        (pandas.read_parquet(tmp_path / "t.parquet"), calls),
    ):
        table = open_table(source, ReadOptions())
        found = table.objects(table.first, table.column("calls"))[0]
        assert found == expected
        assert type(found[0]["litres"]) is int


def test_squad_is_read_as_published_and_as_hugging_face_has_it(read):
    questions = {
        "When does the ferry leave?": "at dawn",
        "Where does it leave from?": "the north pier",
    }
    nested, flat = INPUTS / "squad-nested.json", INPUTS / "squad-unanswerable.jsonl"
    assert read(nested) == [(f"question: {q} context: {CONTEXT}", a) for q, a in questions.items()]
    template = ("--template", "{question} {context}")
    assert read(nested, *template) == [(f"{q} {CONTEXT}", a) for q, a in questions.items()]
    for flags in ((), template, (*template, "--columns", "answers.text")):
        assert [answers for _, answers in read(flat, *flags)] == [["at dawn", "dawn"], ""]


def test_an_instruction_is_followed_by_its_input(read, tmp_path):
    rows = [("Add these.", "2 and 3", "5"), ("Name a pier.", "", "North"), ("Wave.", None, "Hi")]
    expected = [("Add these.\n\n2 and 3", "5"), ("Name a pier.", "North"), ("Wave.", "Hi")]
    for names in (["instruction", "input", "output"], ["instruction", "context", "response"]):
        frame = pandas.DataFrame(rows, columns=names)
        frame.to_json(tmp_path / "t.json", orient="records")
        frame.to_csv(tmp_path / "t.csv", index=False)
        assert read(tmp_path / "t.json", tmp_path / "t.csv") == expected * 2
    sparse = [{"instruction": "Wave.", "output": "Hi"}] * 2
    sparse.append({"instruction": "Add these.", "input": "2 and 3", "output": "5"})
    (tmp_path / "t.json").write_text(json.dumps(sparse))
    assert read(tmp_path / "t.json") == [expected[2], expected[2], expected[0]]
    assert read(tmp_path / "t.csv", "--columns", "instruction,response")[0] == ("Add these.", "5")


def test_a_translation_memory_gives_pairs_and_other_xml_is_refused(read, command, tmp_path):
    pairs = [
        ("The ferry leaves at dawn.", "Die Fähre legt im Morgengrauen ab."),
        ("Bread & cheese", "Brot & Käse"),
    ]
    assert read(INPUTS / "memory.tmx") == pairs
    assert read(INPUTS / "memory.tmx", "--columns", "de,en") == [pair[::-1] for pair in pairs]

    text = (INPUTS / "memory.tmx").read_text().replace('srclang="en"', 'srclang="DE"')
    text = text.replace(
        "dawn", '<bpt i="1">&lt;b&gt;</bpt><hi>dawn</hi><ept i="1">&lt;/b&gt;</ept>'
    )
    text = text.replace("</body>", '<tu><tuv xml:lang="en"><seg>Alone</seg></tuv></tu></body>')
    (tmp_path / "t.tmx").write_text(text.replace("UTF-8", "UTF-16"), encoding="utf-16")
    assert read(tmp_path / "t.tmx") == [pair[::-1] for pair in pairs]
    assert "skipped unit 3, which has no text in de" in command("data", tmp_path / "t.tmx")[2]

    (tmp_path / "cut.tmx").write_text(text[:300])
    (tmp_path / "t.xlf").write_text('<?xml version="1.0"?>\n<xliff></xliff>')
    for name, message in (("cut.tmx", "cannot be read as TMX"), ("t.xlf", "is XML")):
        status, _, err = command("data", tmp_path / name)
        assert (status, message in err) == (2, True)


def test_many_shards_are_reported_in_two_lines_with_their_warnings(command, tmp_path):
    for n in range(30):
        (tmp_path / f"{n:02}.csv").write_text(f"text,label\nrow {n},{'' if n == 20 else 'x'}\n")
    first, warning, rest = command("data", tmp_path / "*.csv")[2].splitlines()
    assert first.startswith(f"Read {tmp_path}/00.csv as CSV")
    assert "20.csv: 1 example with empty inputs or targets" in warning
    assert rest == "Read 29 more files, with 29 rows in all."
