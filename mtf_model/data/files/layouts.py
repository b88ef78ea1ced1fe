"""The layouts of well-known data sets, whose inputs are made from more than one column."""

from collections.abc import Iterable, Iterator
from typing import Any

from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Column, Table
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError

# The wording that T5 was trained on for SQuAD.
_QUESTION = Template.parse("question: {question} context: {context}")
_ANSWERS = ("answers.text", "answers", "answer")
# Alpaca's names come first, and then Dolly's.
MATERIAL, _RESPONSES = ("input", "context"), ("output", "response")


def inputs_of(table: Table) -> Side | None:
    """Returns the inputs of a table with SQuAD's, Alpaca's or Dolly's columns, and else None."""
    if not table.has_names or table.find("inputs"):
        return None
    if table.has_all(_QUESTION.names):
        return Side.of_template(table, _QUESTION, "template")
    instruction, material = table.find("instruction"), _first_of(table, MATERIAL)
    return Side((instruction, material)) if instruction and material else None


def targets_of(table: Table) -> Column | None:
    """Returns the targets' column of a table that `inputs_of` knows, if it has one."""
    if not (inputs := inputs_of(table)):
        return None
    return _first_of(table, _ANSWERS if inputs.template else _RESPONSES)


def _first_of(table: Table, names: Iterable[str]) -> Column | None:
    return next(filter(None, map(table.find, names)), None)


def is_squad_article(record: Any) -> bool:
    paragraphs = record.get("paragraphs") if isinstance(record, dict) else None
    first = paragraphs[0] if isinstance(paragraphs, list) and paragraphs else None
    return isinstance(first, dict) and "qas" in first


def squad_questions(articles: Iterable[tuple[int, Any]], path: str) -> Iterator[dict[str, Any]]:
    """Yields a row for each question of SQuAD's own files, as Hugging Face's copy has them."""
    for number, (_, article) in enumerate(articles, 1):
        try:
            rows = [
                {
                    **_without(article, "paragraphs"),
                    **_without(paragraph, "qas"),
                    "context": paragraph["context"],
                    **question,
                    "answers": {
                        key: [answer.get(key) for answer in question.get("answers", ())]
                        for key in ("text", "answer_start")
                    },
                }
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
        except (LookupError, TypeError, AttributeError):
            raise UsageError(
                f"{path}, article {number}: it lacks SQuAD's layout, in which 'paragraphs', 'qas' "
                "and 'answers' are lists of objects, and a paragraph has a 'context'. Mend it."
            ) from None
        yield from rows


def _without(record: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name != key}
