"""Tables that other libraries write or hold, in every format, dialect and encoding."""

import collections
import csv
import datetime
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtf_model import UsageError
from mtf_model.data.files.examples import read_examples, rereadable
from mtf_model.data.files.read_options import ReadOptions

ROWS = [("Où est ma carte?", "lost"), ("two\nlines", "top_up"), ("007", "lost")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def read(source, notices=None, **options):
    examples = read_examples(source, ReadOptions(**options), [] if notices is None else notices)
    return [(example.inputs, *example.targets) for example in examples]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def delimited(names, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([names, *rows] if names else rows)
    return text.getvalue()


def arrow(records, writer):
    table, file = pyarrow.Table.from_pylist(records), io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table)
    return file.getvalue()


BINARY = {
    "parquet": pyarrow.parquet.ParquetWriter,
    "feather": pyarrow.ipc.new_file,
    "arrow": pyarrow.ipc.new_stream,
}
# Sentences written for this test, and the encodings that they are usually saved in.
LANGUAGES = {
    "cp1252": ["Où est ma carte bancaire?", "J’ai déjà payé 5 € à Noël", "Grüße aus München"],
    "cp1250": [
        "Gdzie jest moja karta płatnicza?",
        "Zgubiłem wczoraj swój telefon",
        "Proszę o pomoc",
    ],
    "cp1251": ["Где моя карта?", "Я потерял телефон", "Верните мне деньги"],
    "shift_jis": ["カードはどこですか", "電話をなくしました", "返金してください"],
    "gbk": ["我的银行卡在哪里", "我的手机丢了", "请给我退款"],
    "euc_kr": ["제 카드는 어디에 있나요", "휴대폰을 잃어버렸어요", "환불해 주세요"],
}
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
awkward = st.text(st.sampled_from("ab1 ,;|\t\n\"'\\{["), max_size=6)


@st.composite
def saved_tables(draw):
    """Returns a file's name and bytes, the settings that its reader needs, and its rows."""
    legacy = draw(st.sampled_from(list(LANGUAGES)))
    rows = [
        (f"{sentence}{draw(awkward)}".strip(), f"x{draw(awkward)}".strip())
        for sentence in LANGUAGES[legacy] * draw(st.integers(1, 3))
    ]
    names = draw(st.permutations(["text", "label", *draw(st.sampled_from([[], ["id"]]))]))
    whole = [{"text": text, "label": label, "id": n} for n, (text, label) in enumerate(rows)]
    records = [{name: record[name] for name in names} for record in whole]
    cells = [list(record.values()) for record in records]
    form = draw(st.sampled_from([*["csv", "tsv"] * 3, "jsonl", "json", "keyed", "xlsx", *BINARY]))
    options = {}
    if form in BINARY:
        return f"t.{form}", arrow(records, BINARY[form]), options, rows
    if form == "xlsx":
        return "t.xlsx", workbook(data=[names, *cells]), options, rows
    if form in ("csv", "tsv"):
        has_header = draw(st.booleans())
        text = delimited(
            names if has_header else None,
            cells if has_header else rows,
            delimiter="\t" if form == "tsv" else draw(st.sampled_from(",;|\t")),
            quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])),
            lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
        )
    elif form == "jsonl":
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    else:
        document = {"version": 1, "data": records} if form == "keyed" else records
        text = json.dumps(document, ensure_ascii=False, indent=draw(st.sampled_from([None, 2])))
    encoding = draw(st.sampled_from([*UNICODE, *[legacy] * 4]))
    if draw(st.integers(0, 4)) == 0:
        options["encoding"] = encoding
    name = f"t.{'json' if form == 'keyed' else form}"
    if draw(st.booleans()):
        return f"{name}.gz", gzip.compress(text.encode(encoding)), options, rows
    return name, text.encode(encoding), options, rows


@settings(
    max_examples=250,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(saved_tables())
def test_any_table_is_read_back_or_its_doubt_is_named(tmp_path, saved):
    name, content, options, rows = saved
    (tmp_path / name).write_bytes(content)
    notices = []
    found = read(tmp_path / name, notices, **options)
    # Only a TSV file in which every line has as many tabs can be read rightly in two ways.
    assert found == rows or any("though quotes could join" in text for _, text in notices)


Row = collections.namedtuple("Row", "label text")
SOURCES = {
    "pairs": lambda: ROWS,
    "lists": lambda: [list(row) for row in ROWS],
    "named tuples": lambda: [Row(label, text) for text, label in ROWS],
    "dicts": lambda: RECORDS,
    "columns": lambda: {"label": [r[1] for r in ROWS], "text": [r[0] for r in ROWS]},
    "array": lambda: np.array(ROWS),
    "generator": lambda: (record for record in RECORDS),
    "zip": lambda: zip(*zip(*ROWS, strict=True), strict=True),
    "function": lambda: lambda: iter(ROWS),
    "DataFrame": lambda: pandas.DataFrame(RECORDS, index=[5, 3, 9]),
    "Arrow": lambda: pyarrow.Table.from_pylist(RECORDS),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_data_in_memory_is_read_the_same_each_time(kind):
    source = rereadable(SOURCES[kind]())
    assert read(source) == read(source) == ROWS


def test_pairs_in_memory_are_never_headers_labels_first_or_paths(tmp_path):
    for rows in (
        [("text", "label"), ("a", "b")],
        [("x", f"this is text {n}") for n in range(5)],
        [("gs://no/such thing", "*"), ("1.5", "2.5")],
    ):
        assert read(rows) == rows
    (tmp_path / "a").write_text("one\n")
    (tmp_path / "b").write_text("eins\n")
    assert read([(f"{tmp_path}/a", f"{tmp_path}/b")]) == [("one", "eins")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([("lost.en", "lost.de")], "There is no file 'lost.en'"),
        ([("a b", "c"), ("d", "e", "f")], "row 2 has 3 values"),
        ([RECORDS[0], ("a", "b")], "row 2: the record is"),
        (pandas.DataFrame({"text": ["a", "b"], "label": [1, np.nan]}), "row 2: 'label' is empty"),
        (pandas.DataFrame({"text": ["a"], "label": [pandas.NA]}), "row 1: 'label' is empty"),
        ({"text": ["a", "b"], "label": ["x"]}, "all of one length"),
        ([("a b", object())], "is of the type object"),
        (set(ROWS), "has no order"),
        (iter([__file__]), "Give files in a list"),
        (iter([]), "holds no examples"),
        ([], "holds no examples"),
    ],
)
def test_unusable_data_in_memory_is_refused(source, message):
    with pytest.raises(UsageError, match=message):
        read(source)


def test_what_pandas_saves_is_read(tmp_path):
    pandas.DataFrame(ROWS, columns=["a", "b"], index=[5, 3, 9]).to_parquet(tmp_path / "df.parquet")
    pandas.DataFrame(RECORDS).to_excel(tmp_path / "df.xlsx")
    for name in ("df.parquet", "df.xlsx"):
        assert read(tmp_path / name) == ROWS


def test_typed_and_nested_values_become_text(tmp_path):
    table = pyarrow.table(
        {
            "pair": [{"en": "one", "de": ["eins", "ein"]}],
            "n": [7],
            "share": pyarrow.array([0.1], "float32"),
            "day": [datetime.date(2024, 1, 2)],
            "ok": [True],
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    options = {"template": "{pair.en} {n} {share} {day} {ok}", "columns": "pair.de"}
    assert read(tmp_path / "t.parquet", **options) == [("one 7 0.1 2024-01-02 true", "eins", "ein")]


def test_a_workbooks_table_is_found_and_its_cells_read_as_shown(tmp_path):
    rows = [[12.0, 0.1 + 0.2], [datetime.datetime(2024, 1, 2), True], ["a_x000D_\nb", "#N/A"]]
    content = workbook(notes=[["Read me"]], data=[["Export"], [], ["text", "label"], *rows])
    (tmp_path / "t.xlsx").write_bytes(content)
    notices = []
    found = read(tmp_path / "t.xlsx", notices)
    assert found == [("12", "0.3"), ("2024-01-02", "TRUE"), ("a\nb", "#N/A")]
    said = " ".join(text for _, text in notices)
    assert "only the sheet 'data' is read, and not ['notes']" in said
    assert "the cell B6 holds the error '#N/A'" in said


def test_damaged_binary_files_are_refused(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("train.csv", "a,b")
    contents = {f"t.{form}": arrow(RECORDS, writer)[:-30] for form, writer in BINARY.items()}
    contents |= {"t.xlsx": workbook(data=ROWS)[:-30], "t.zip": archive.getvalue()}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UsageError, match=f"{name} (cannot be read|is a zip archive)"):
            read(tmp_path / name)


def test_a_document_too_large_for_one_record_streams(tmp_path):
    rows = [(f"example {n} " * 20, "label") for n in range(6000)]
    document = {"data": [{"text": text, "label": label} for text, label in rows], "more": [1]}
    (tmp_path / "t.json").write_text(json.dumps(document))
    assert read(tmp_path / "t.json") == rows
