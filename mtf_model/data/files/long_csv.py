"""Reads CSV with fields longer than `csv` allows, and leaves the user's `csv` limit as it is.

`csv.field_size_limit` is a setting of the `_csv` module, so this loads a second instance of that
module. The instance has an `Error` class of its own.
"""

import importlib.util
from typing import Any

from mtf_model.io.text import MAX_RECORD_CHARACTERS

_SPEC: Any = importlib.util.find_spec("_csv")
_CSV = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_CSV)
_CSV.field_size_limit(MAX_RECORD_CHARACTERS)

reader = _CSV.reader
Error: type[Exception] = _CSV.Error
