"""Tables that are written for a spreadsheet to open."""

import csv
import io

import pytest

from mtf_model.io.spreadsheets import as_csv

pytestmark = pytest.mark.quick


def test_formulas_become_text_and_all_else_is_kept():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1", "＝1+1"]
    harmless = ["-1.5", "+3e4", "007", 'a "b", c;=d', "two\nlines", "é", ""]
    written = as_csv([formulas, harmless, [-2.5, 3, None]])
    assert written.startswith("\ufeff")
    assert list(csv.reader(io.StringIO(written[1:], newline=""))) == [
        [f"'{formula}" for formula in formulas],
        harmless,
        ["-2.5", "3", ""],
    ]
