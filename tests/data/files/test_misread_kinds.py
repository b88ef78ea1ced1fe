"""Files that look like something else: each is read rightly, or refused, and the doubt is named."""

import io
import json
import os
import pathlib
import sys

import pytest

from mtf_model import UsageError
from mtf_model.data.files.examples import read_examples
from mtf_model.data.files.read_options import ReadOptions

pytestmark = pytest.mark.quick

INPUTS = pathlib.Path(__file__).parent / "inputs"
INTENTS = [
    ("Where is my card?", "card_arrival"),
    ("I lost my phone today", "lost_phone"),
    ("How do I top up, please?", "top_up"),
    ("The ATM kept my card", "atm"),
    ("Can I get a refund", "refund"),
]
ENGLISH = ["Good morning", "Thank you", "See you", "Good night", "How are you", "Until tomorrow"]
GERMAN = ["Guten Morgen", "Danke sehr", "Bis bald", "Gute Nacht", "Wie geht es", "Bis morgen"]


def lines_of(name):
    return [tuple(line.split("\t")) for line in (INPUTS / name).read_text().splitlines()]


def read(command, *arguments):
    """Returns the examples as pairs or as texts, or None if they are refused, and the messages."""
    status, output, errors = command("data", *arguments)
    rows = [tuple(json.loads(line).values()) for line in output.splitlines()]
    assert status in (0, 2)
    return None if status else [row if len(row) > 1 else row[0] for row in rows], errors


SAMPLES = {
    "parts-*.csv": (list(zip(ENGLISH, GERMAN, strict=True)), "['german', 'english']"),
    "label-first.csv": (INTENTS, "Inputs are from column 'tweet'"),
    "id-first.csv": (None, "Say which to use with --columns"),
    "greetings.tsv": (lines_of("greetings.tsv"), "['Hello', 'Hallo'], is read as an example"),
    "plurals.tsv": (lines_of("plurals.tsv"), "7 rows"),
    "table.txt": (INTENTS, "as CSV"),
    "semicolons.csv": (
        [("Hallo, wie geht es", "gruss"), ("Ja, bitte", "ja"), ("Nein, danke", "nein")],
        "Give --delimiter",
    ),
    "stray-quote.csv": (
        [
            ("Where is my card,card\nI lost my phone,phone\nMy screen is 5", "screen"),
            ("How to top up", "top"),
        ],
        "lines 2 to 4 are read as one row",
    ),
    "one-column.csv": (["Hello, how are you", "Fine, thanks", "Well, good"], "one column"),
    "missing.jsonl": (None, "line 2: 'targets' is empty or null"),
    "pairs.json": (INTENTS, "with a header"),
    "nested.jsonl": (None, "['translation.en', 'translation.de']"),
    "nested.jsonl --columns translation.en,translation.de": (INTENTS, "5 rows"),
    "windows-1251.csv": ([("Где моя карта?", "карта"), ("Я потерял телефон", "телефон")], "cp1251"),
    "shift-jis.csv": ([("カードはどこですか", "カード"), ("電話をなくしました", "電話")], "cp932"),
    "pointer.csv": (None, "Git LFS"),
}


@pytest.mark.parametrize("case", SAMPLES)
def test_each_sample_is_read_as_its_author_meant(case, command):
    name, *flags = case.split()
    rows, errors = read(command, INPUTS / name, *flags)
    assert rows == SAMPLES[case][0]
    assert SAMPLES[case][1] in errors


A, B, C, D = "where is my card", "I lost my phone", "how to top up", "it kept my card"
PAIRS = [(A, "x"), (B, "y")]
# A file's name and any flags; its text; its examples, or None; and a part of the messages.
KINDS = [
    # Which column is which.
    ("a.csv", f"target_text,input_text\nx,{A}\ny,{B}", PAIRS, ""),
    ("a.csv", f"Output,Phrase\nx,{A}\ny,{B}", PAIRS, ""),
    ("a.csv", f"category,blurb\nx,{A}\ny,{B}", PAIRS, "--columns 1,2 for the other way"),
    ("a.csv", f"intent,snippet\n{A},x\n{B},y", PAIRS, "--columns 2,1 for the other way"),
    ("a.csv", f"title,body\n{A},x\n{B},y", PAIRS, "--columns 2,1 for the other way"),
    ("a.csv", f"qId,qText,user,label_id\n1,{A},u,x\n2,{B},v,y", PAIRS, ""),
    ("a.csv", f"id,text,targets\n1,{A},x\n2,{B},y", PAIRS, ""),
    ("a.tsv", f"x\t{A}\ny\t{B}\nx\t{C}\nx\t{D}", [*PAIRS, (C, "x"), (D, "x")], "column 2 is taken"),
    ("a.csv", f"question,passage,answer\n{A},{B},x", None, "--columns"),
    ("a.csv", f"text,id\n{A},1\n{B},2", None, "'id' seems only to number"),
    ("a.tsv", f"1\t{A}\n2\t{B}\n3\t{C}", None, "seems only to number"),
    ("a.tsv", "1\tone\n2\ttwo\n3\tsix", [("1", "one"), ("2", "two"), ("3", "six")], ""),
    # Which row is the header.
    ("a.csv", f"Export,\ntext,label\n{A},x\n{B},y", PAIRS, "skipped row 1, ['Export']"),
    ("a.csv", f"By,Ann\ntext,label\n{A},x\n{B},y", PAIRS, "skipped row 1, ['By', 'Ann']"),
    ("a.csv", f"text,label\n{A},x\nTEXT,LABEL\n{B},y", PAIRS, "line 3: skipped ['TEXT', 'LABEL']"),
    ("a.csv", f"Frage,Art\n{A},x\n{B},y\n{C},z", [*PAIRS, (C, "z")], "is read as the header"),
    ("a.tsv", "label\tlabels\ncat\tcats", [("cat", "cats")], "['label', 'labels'] is read as the"),
    ("a.tsv --no_header", "label\tlabels\nox\toxen", [("label", "labels"), ("ox", "oxen")], ""),
    ("a.tsv --header", "one\tmany\nox\toxen", [("ox", "oxen")], ""),
    ("a.csv", "col1,col2\ncat,Katze", [("cat", "Katze")], "is read as the header"),
    (
        "a.csv",
        "Wort,Sinn\n" + "Good day,Guten Tag\n" * 8,
        [("Good day", "Guten Tag")] * 8,
        "header",
    ),
    ("a.csv", "english,german\ncat,Katze", [("cat", "Katze")], "is read as the header"),
    ("a.json --no_header", '[["text", "label"], ["a", "b"]]', [("text", "label"), ("a", "b")], ""),
    # Delimiters and quotes.
    ("a.csv", "tea;1,5\nrum;2,25", [("tea", "1,5"), ("rum", "2,25")], "could be split at ','"),
    ("a.csv --delimiter ,", "a, b;c\nd, e;f", [("a", "b;c"), ("d", "e;f")], ""),
    ("a.dat --delimiter ^", f"{A}^x\n{B}^y", PAIRS, ""),
    ("a.csv", "Hi, you\nWell, good", [("Hi", "you"), ("Well", "good")], "may be punctuation"),
    ("a.csv", 'text\n"a, b"\nc, d, e\nf', ["a, b", "c, d, e", "f"], ""),
    ("a.txt", f"{A},x\n{B},y", [f"{A},x", f"{B},y"], "looks like a table split at ','"),
    ("a.txt", "Hi, you\nWell, good", ["Hi, you", "Well, good"], ""),
    ("a.csv", f'text,label\n"Hi,\n{A}",x', [(f"Hi,\n{A}", "x")], ""),
    ("a.tsv", '"a\tx\nb"\ty', [('"a', "x"), ('b"', "y")], "though quotes could join"),
    ("a.csv", f'text,label\n"Hi, {A}\n",x', [(f"Hi, {A}", "x")], ""),
    ("a.csv", "<!DOCTYPE html>\n<html>,", None, "a web page"),
    # JSON.
    ("a.json", json.dumps({"n": 2, "data": [{"q": A, "a": "x"}, {"q": B, "a": "y"}]}), PAIRS, ""),
    ("a.json", '{"train": [["a", "b"]], "test": [["c", "d"]]}', None, "--columns train.a"),
    (
        "a.json --columns test.q,test.a",
        '{"train": [{"q": "a", "a": "b"}], "test": [{"q": "c", "a": 1.50}]}',
        [("c", "1.50")],
        "",
    ),
    ("a.json", '{"data": [{"q": "a\\ud800 b", "a": "b"}]}', None, "half of a surrogate pair"),
    ("a.json", '{"inputs": "a", "targets": "b", "notes": [{"n": 1}]}', [("a", "b")], ""),
    ("a.json", '{"text": ["a", "b"], "label": ["x", "y"]}', None, "whole columns"),
    ("a.json", '[{"inputs": "a\tb", "targets": 1e5, "n": NaN},]', [("a\tb", "1e5")], ""),
    ("a.json", '["a", "b", "c"]', ["a", "b", "c"], ""),
    ("a.jsonl --columns q,a.text", '{"q": "a", "a": [{"text": "x"}]}', [("a", "x")], ""),
    ("a.jsonl --columns q,a.b", '{"q": "a", "a": {"b": "x"}}\n{"q": "b", "a": 1}', None, "line 2"),
    ("a.jsonl", '{"label": "x"}\n' + '{"text": "a", "label": "x"}\n' * 2, None, "line 1 has no"),
    ("a.jsonl", '{"a": "1", "b": "2"}\n' * 9000 + '{"a": "1", "b": null}\n', None, "line 9001:"),
    ("a.jsonl --delimiter ;", '["a", "b"]', [("a", "b")], "delimiter=';' does not apply"),
    # Templates.
    ("a.csv --template {b}:{a}{{}}", "a,b,label\n1,2,x", [("2:1{}", "x")], "the template"),
    ("a.csv --template q:{text} --columns text,b", "a,text,b\n1,2,x", [("q:2", "x")], ""),
    ("a.csv --target_template {b}/{a}", "text,a,b\nq,1,2", [("q", "2/1")], ""),
    ("a.csv --target_template {b}/{a}", "id,a,b\n0,1,2", ["2/1"], ""),
    ("a.txt --target_template <{line}>", "a, b\nc", ["<a, b>", "<c>"], ""),
    ("a.tsv --template {2}+{1} --columns 3", "1\t2\tx", [("2+1", "x")], ""),
    (
        "a.jsonl --template {words} --target_template {n}:{ok}",
        '{"words": ["a", "b"], "n": 1, "ok": ["x", "y"]}',
        [("a, b", ["1:x", "1:y"])],
        "",
    ),
    ("a.csv --template q:{txet}", "text,label\na,x", None, "no column 'txet'. Did you mean 'text'"),
    ("a.csv --template {text.__class__}", "text,label\na,x", None, "no column 'text.__class__'"),
    ("a.csv --template {text[0]}", "text,label\na,x", None, "no column 'text[0]'"),
    ("a.csv --template {text!r:>9}", "text,label\na,x", None, "no column 'text!r:>9'"),
    ("a.csv --template {text", "text,label\na,x", None, "stray '{'"),
    ("a.csv --target_template {label}}", "text,label\na,x", None, "stray '}'"),
    ("a.csv --template q:{}", "text,label\na,x", None, "stray '{}'"),
    ("a.csv --template text", "text,label\na,x", None, "uses no column"),
    ("a.csv --template {a}", "a,b,c\n1,2,3", None, "does not leave just one for the targets"),
    ("a.csv --template {a} --columns b,c", "a,b,c\n1,2,3", None, "which template does not use"),
    # Settings that cannot be used.
    ("a.csv --encoding klingon", "a,b", None, "not a text encoding"),
    ("a.csv --encoding ascii", "é,b", None, "is not valid ascii text"),
    ("a.csv --delimiter ;;", "a,b", None, "must be one character"),
    ("a.parquet", "a,b", None, "is not a .parquet file"),
]


@pytest.mark.parametrize(
    ("case", "content", "examples", "message"), KINDS, ids=lambda value: str(value)[:32]
)
def test_each_kind_of_file(case, content, examples, message, command, tmp_path):
    name, *flags = case.split()
    (tmp_path / name).write_text(content)
    rows, errors = read(command, tmp_path / name, *flags)
    assert rows == examples, errors
    assert message in errors if message else "warning" not in errors


def test_the_summary_is_one_line_with_all_that_was_decided(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("a.csv").write_bytes(f"id;text;label\n1;{A};x\n2;{B};y".encode("utf-16"))
    assert command("data", "a.csv")[2] == (
        "Read a.csv as CSV split at ';' in utf-16, with a header: 2 rows of ['id', 'text', "
        f"'label']. Inputs are from column 'text' and targets from column 'label', such as '{A}' "
        "-> 'x'.\n"
    )


def test_later_files_and_splits_follow_the_first(command, tmp_path):
    files = {
        "1.csv": f"label,text\nx,{A}\n",
        "2.csv": f"y,{B}\n",
        "3.jsonl": '{"en": "cat", "de": "Katze"}',
        "4.csv": "de,en\nHund,dog\n",
        "5.jsonl": '{"de": "Hund", "fr": "chien"}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    one, two, three, four, five = (tmp_path / name for name in files)
    assert read(command, one, two)[0] == PAIRS
    assert read(command, three, four)[0] == [("cat", "Katze"), ("dog", "Hund")]
    assert "both inputs and targets" in read(command, three, five)[1]
    assert list(read_examples(four, ReadOptions(), like=three)) == [("dog", ("Hund",))]


def test_two_text_files_with_a_space_between_them_get_a_hint(command, tmp_path):
    (tmp_path / "a.en").write_text("one\ntwo\n")
    (tmp_path / "a.de").write_text("eins\nzwei\n")
    rows, errors = read(command, tmp_path / "a.en", tmp_path / "a.de")
    assert rows == ["one", "two", "eins", "zwei"]
    assert f"join them with a comma: {tmp_path}/a.en,{tmp_path}/a.de." in errors


def test_a_pipe_can_be_read_twice(monkeypatch):
    content = b"inputs,targets\na,b\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    source, sink = os.pipe()
    os.write(sink, content)
    os.close(sink)
    for path in ["-", f"/dev/fd/{source}"] * 2:
        assert list(read_examples(path, ReadOptions())) == [("a", ("b",))]
    os.close(source)


def test_errors_name_the_line_far_into_a_file_with_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + '"a\nb",x\nc,y\n' * 9000 + "alone\n")
    with pytest.raises(UsageError, match=r"line 27002: the row has 1 field.* \['alone'\]"):
        list(read_examples(tmp_path / "a.csv", ReadOptions()))
