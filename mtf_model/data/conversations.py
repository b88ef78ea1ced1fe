"""Chat data: each row has `messages`, and the model is trained on the assistant's turns alone.

A row becomes an `Example` with no inputs, whose target is the messages as JSON. Its text is made
only when it is tokenized, since the chat template is the model's. The tokens that the model reads
but is not trained on are negative, as a language model's prompts are.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.data.files.columns import Example
from mtf_model.data.files.formats import open_table, parts_of
from mtf_model.data.files.reading import Reading
from mtf_model.data.holdout import Notices
from mtf_model.errors import UsageError
from mtf_model.system.notices import counted
from mtf_model.system.quoting import quoted
from mtf_model.vocabulary.chat import ChatTemplate, chat_template_of
from mtf_model.vocabulary.vocabularies import EOS_ID

_COLUMN = "messages"


def holds_conversations(source: Any, reading: Reading) -> bool:
    """Whether data has a column of lists of messages, and no setting asks for other columns."""
    if reading.template or reading.target_template or reading.columns not in (None, (_COLUMN,)):
        return False
    table = open_table(parts_of(source)[0], reading)
    column = table.find(_COLUMN)
    return bool(column and _as_messages(table.sample(column)[0]))


def read_conversations(source: Any, reading: Reading, notices: Notices) -> Iterator[Example]:
    for part in parts_of(source):
        table, count = open_table(part, reading), 0
        if table.first is None:
            raise UsageError(f"{table.name} holds no examples. Give it at least one row.")
        column = table.column(_COLUMN)
        for batch in table.batches:
            for index, value in enumerate(table.values(batch, column)):
                messages = _as_messages(value)
                if not any(message.get("role") == "assistant" for message in messages[1:]):
                    raise UsageError(
                        f"{table.where(batch, index)}: {_COLUMN!r} is {quoted(value)}. Give a list "
                        'of objects such as {"role": "user", "content": "Hello"}, in which at '
                        'least one after the first has the role "assistant".'
                    )
                count += 1
                yield Example(None, (json.dumps(messages, default=str),))
        told = (
            f"Read {table.name} as {table.form}: {counted(count, 'conversation')} in the column "
            f"{_COLUMN!r}. Only the assistant's turns count toward the loss."
        )
        notices.extend([(logging.INFO, told), *table.notices])


def _as_messages(value: Any) -> list[Any]:
    """Returns a list of objects, or else an empty one. Parquet gives each of them every field."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(isinstance(i, Mapping) for i in items):
        return []
    return [{key: field for key, field in item.items() if field is not None} for item in items]


def template_for(vocabulary: Any, source: str) -> ChatTemplate:
    if template := chat_template_of(vocabulary):
        return template
    raise UsageError(
        f"{source} holds conversations, and the model's tokenizer has no chat template. Start from "
        "a chat model, or put a chat_template.jinja in the pretrained model's folder."
    )


def encode_conversation(vocabulary: Any, template: ChatTemplate, as_json: str) -> np.ndarray:
    """Returns the ids up to the end of the assistant's last turn. Other turns are negative."""
    messages = json.loads(as_json)
    text = template.render(messages, add_generation_prompt=False)
    ids = list(vocabulary.encode(text))

    def tokens_in(beginning: str) -> int:
        return _in_common(list(vocabulary.encode(beginning)), ids)

    is_learned = np.zeros(len(ids), bool)
    for place in (n for n, message in enumerate(messages) if n and message["role"] == "assistant"):
        before, through = (template.render(messages[:n], False) for n in (place, place + 1))
        start = tokens_in(template.render(messages[:place], add_generation_prompt=True))
        if text.startswith(through):
            end = tokens_in(through.rstrip())
        else:  # Some templates write a turn otherwise if it is the last, as with its reasoning.
            end = ids.index(EOS_ID, start) + 1 if EOS_ID in ids[start:] else start
        if not text.startswith(before.rstrip()) or end <= start:
            raise UsageError(
                f"The assistant's turn {quoted(messages[place].get('content'))} cannot be found in "
                "its conversation's text, since the chat template rewrites or drops turns. Give "
                "one exchange a row, or another chat_template.jinja."
            )
        is_learned[start:end] = True
    signed = np.where(is_learned, ids, np.negative(ids)).astype(np.int32)
    return signed[: np.flatnonzero(is_learned)[-1] + 1]


def _in_common(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
