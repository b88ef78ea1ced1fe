"""Files as people save them, through `mtf-model data`."""

import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ROWS = [
    ("Où est ma carte, s'il vous plaît?", "007"),
    ('He said "stop"; I did', "NA"),
    ("two\nlines", "null"),
    ("1.50", "a b"),
]


def table(rows=ROWS, header=("inputs", "targets"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [header, *rows] if header else rows
    )
    return text.getvalue()


def records(rows=ROWS):
    return [{"inputs": inputs, "targets": targets} for inputs, targets in rows]


JSON_LINES = "".join(json.dumps(record) + "\n" for record in records())
SAME_EXAMPLES = {
    "plain.csv": table(),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "no-header.csv": table(header=None),
    "no-header.tsv": table(header=None, delimiter="\t"),
    "shouting.csv": table(header=(" INPUTS", "Targets ")),
    "other-names.csv": table(header=("text", "category")),
    "reordered.csv": table(
        [(n, b, a) for n, (a, b) in enumerate(ROWS)], ("id", "targets", "inputs")
    ),
    "label-first.csv": table([row[::-1] for row in ROWS], ("Label", "Text")),
    "index-column.csv": table(
        [(n, *row) for n, row in enumerate(ROWS)], ("", "question", "answer")
    ),
    "title.csv": "Export of 3 May,,\n\n" + table(),
    "empty-rows.csv": table([ROWS[0], (), ("", ""), *ROWS[1:], ()]),
    "trailing-commas.csv": table([(*row, "") for row in ROWS], ("inputs", "targets", "")),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "utf16-no-mark.csv": table().encode("utf-16-le"),
    "windows.csv": table().encode("cp1252"),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl": JSON_LINES.replace("\n", "\r\n\n"),
    "lines.json": JSON_LINES.replace('"1.50"', "1.50"),
    "lines.dat": JSON_LINES.encode("utf-8-sig"),
    "array.json": json.dumps(records(), indent=2),
    "pairs.json": json.dumps(ROWS),
}


def read(command, path, content, *flags):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    status, output, errors = command("data", path, *flags)
    return [json.loads(line) for line in output.splitlines()] if status == 0 else (status, errors)


@pytest.mark.parametrize("name", SAME_EXAMPLES)
def test_every_way_of_saving_gives_the_same_examples(name, command, tmp_path):
    assert read(command, tmp_path / name, SAME_EXAMPLES[name]) == records()


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello," she said', "a"), ('5" nails', "b"), ('"quoted"', "c")],
        [('"an unclosed quote', "a"), ("swallows nothing", "b"), ('up to here"', "c")],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(rows, command, tmp_path):
    content = "".join(f"{inputs}\t{targets}\n" for inputs, targets in rows)
    assert read(command, tmp_path / "stray.tsv", content) == records(rows)


def test_columns_by_name_or_number(command, tmp_path):
    content = "a,b,c\n1,2,3\n"
    assert read(command, tmp_path / "f.csv", content, "--columns", "C,a") == records([("3", "1")])
    assert read(command, tmp_path / "f.csv", content, "--columns", "b") == [{"targets": "2"}]
    assert read(command, tmp_path / "f.csv", "1,2,3\n", "--columns", "3,2") == records([("3", "2")])


def test_globs_parallel_files_and_plain_text(command, tmp_path):
    for name, content in {
        "a.en": "one, two\r\nthree\r\n",
        "a.de": "eins\ndrei",
        "b.en": "four\n",
    }.items():
        (tmp_path / name).write_text(content, newline="")
    pairs = command("data", f"{tmp_path}/a.en,{tmp_path}/a.de")[1].splitlines()
    assert list(map(json.loads, pairs)) == records([("one, two", "eins"), ("three", "drei")])
    texts = command("data", tmp_path / "*.en")[1].splitlines()
    assert [json.loads(line)["targets"] for line in texts] == ["one, two", "three", "four"]
    assert "b.en ends before line 2" in command("data", f"{tmp_path}/b.en,{tmp_path}/a.de")[2]


REFUSED = {
    "short-row.csv": (table() + "alone\n", "line 7: the row has 1 field"),
    "long-row.csv": (table() + "a,b,c\n", "line 7: the row has 3 fields"),
    "open-quote.csv": (table() + '"a,b\nc,d\n', "line 7: a quoted field does not end"),
    "three.csv": ("a,b,c\n1,2,3\n", "Say which to use with --columns"),
    "twice.csv": ("inputs,inputs,targets\n1,2,3\n", "2 columns named 'inputs'"),
    "header-only.csv": ("inputs,targets\n", "holds no examples"),
    "empty.csv": ("", "holds no examples"),
    "huge.csv": (table() + '"' + "line\n" * 300_000, "line 7: the record is over the limit"),
    "mixed.csv": (table().encode() + b"caf\xe9,x\n", "line 7: a byte is not UTF-8"),
    "workbook.csv": (b"PK\x03\x04\0\0", "Excel workbook"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-12], "cannot be read"),
    "broken.jsonl": (JSON_LINES + '{"inputs": "a" "targets"}\n' + JSON_LINES, "line 5: the record"),
    "no-key.jsonl": (
        JSON_LINES + '{"inputs": "a", "label": "b"}\n',
        "line 5 has no column 'targets'",
    ),
    "null.jsonl": (
        JSON_LINES + '{"inputs": null, "targets": "b"}\n',
        "line 5: 'inputs' is empty or null",
    ),
    "cut.json": (json.dumps(records())[:-1], "array is not closed"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_damaged_file_is_refused_with_its_line_and_cause(name, command, tmp_path):
    content, message = REFUSED[name]
    status, errors = read(command, tmp_path / name, content)
    assert status == 2
    assert name in errors
    assert message in errors


texts = st.text(st.sampled_from('ab ,;|\t\n"\\é日'), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6), st.sampled_from(",;"))
def test_whatever_the_csv_and_json_modules_write_is_read_back(command, tmp_path, rows, delimiter):
    assert read(command, tmp_path / "any.csv", table(rows, delimiter=delimiter)) == records(rows)
    assert read(command, tmp_path / "any.json", json.dumps(records(rows))) == records(rows)


@pytest.mark.parametrize("name", ["big.csv", "big.json"])
def test_files_stream(name, tmp_path):
    from mtf_model.data.files.examples import read_examples
    from mtf_model.data.files.read_options import ReadOptions

    rows = [(f"example {n} " * 50, "label") for n in range(40_000)]
    (tmp_path / name).write_text(table(rows) if name == "big.csv" else json.dumps(records(rows)))
    tracemalloc.start()
    count = sum(1 for _ in read_examples(tmp_path / name, ReadOptions()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 40_000
    assert peak < (tmp_path / name).stat().st_size / 4


@pytest.mark.parametrize(
    ("files", "flags", "count"),
    [
        ("{0}/banking77/train.csv", [], 10_003),
        ("{0}/webquestions/train.json", ["--columns", "qText,answers"], 2_834),
        ("{0}/ntrex/newstest2019.en.txt,{0}/ntrex/newstest2019.de.txt", [], 1_997),
    ],
)
def test_the_published_data_sets_are_read_whole(files, flags, count, shared, command):
    status, output, errors = command("data", files.format(shared / "data"), *flags)
    assert (status, len(output.splitlines())) == (0, count)
    assert "warning" not in errors
