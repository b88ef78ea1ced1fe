"""Rewrites the tables of settings in docs/reference.md from their declarations."""

import dataclasses
import pathlib
import re
from typing import Any

from mtf_model.config import settings
from mtf_model.config.declaration import declaration_of, default_text_of

REFERENCE = pathlib.Path(__file__).parents[2] / "docs" / "reference.md"


def row(field: dataclasses.Field[Any]) -> str:
    declared = declaration_of(field)
    meaning = declared.help
    if declared.choices:
        meaning += ". It takes " + " or ".join(f"`{choice}`" for choice in declared.choices)
    if declared.alias_of:
        meaning += f". It sets `{declared.alias_of}`"
    default = default_text_of(field) or ("Required" if field.name == "model_dir" else "None")
    return f"| `{field.name}` | {default} | {meaning} |\n"


def rewritten(page: str) -> str:
    for heading, is_keyword in (("Argument, in order", False), ("Keyword only", True)):
        rows = [row(field) for field in settings.FIELDS.values() if field.kw_only == is_keyword]
        table = re.search(rf"^\| {heading} \|.*\n\|-.*\n((\|.*\n)*)", page, re.MULTILINE)
        assert table, f"{REFERENCE} has no table headed {heading!r}."
        page = page[: table.start(1)] + "".join(rows) + page[table.end(1) :]
    return page


if __name__ == "__main__":
    REFERENCE.write_text(rewritten(REFERENCE.read_text()))
