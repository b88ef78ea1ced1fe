"""Reads conversations and preferences, in the layouts that public data sets have.

Each row becomes one `Example` that holds its messages as JSON, in OpenAI's form. A conversation has
no inputs, and a preference has its prompt as the inputs and one answer as the target. The text that
a model reads is made only when the row is tokenized, since the chat template is the model's.
"""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from mtf_model.data.files.columns import Example, PromptRow
from mtf_model.data.files.formats import open_table, parts_of
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.table import Batch, Column, Records, Table
from mtf_model.data.holdout import Notices
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, quoted
from mtf_model.tokenizers.chat import Conversation, Message, plain_turn, shared_length

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", *_MESSAGES)
# Columns that may stand beside the messages, in any layout.
_EXTRAS = ("system", "tools", "chat_template_kwargs")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Where a shared prompt ends in two whole texts: after Anthropic's cue, or else after a whole word.
_ENDS_OF_A_PROMPT = (re.compile(r".*\n\nAssistant:", re.S), re.compile(r".*\S(?=\s)", re.S))

_Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which columns hold a row's turns.

    Attributes:
        prompt: The turns before the answer. In a layout with no `answer`, the whole conversation.
        answer: A completion, or one side of a preference.
        other_answer: The other side of a preference.
        has_messages: False for a preference of two whole texts, which start with their prompt.
    """

    prompt: str | None
    answer: str | None = None
    other_answer: str | None = None
    has_messages: bool = True

    def swapped(self) -> "Layout":
        return dataclasses.replace(self, answer=self.other_answer, other_answer=self.answer)

    @property
    def names(self) -> list[str]:
        return [name for name in (self.prompt, self.answer, self.other_answer) if name]


def find_layout(source: Any, options: ReadOptions, has_pairs: bool = False) -> Layout | None:
    """Returns how some data holds conversations or preferences, or None for plain columns."""
    if options.template or options.target_template:
        return None
    # A damaged row is reported by whoever goes on to read the rows.
    table = open_table(parts_of(source)[0], options, on_damage=lambda line, error: None)
    if has_pairs:
        return _layout_of_preferences(table, options)
    if options.keeps_rows:
        return _layout_of_prompts(table, options)
    layout = _layout_of_conversations(table, options)
    # Some sets of preferences also have the chosen conversation whole, to be learned as it is.
    if not layout and not options.columns and _has_both_answers(table):
        raise UsageError(
            f"{table.name} holds preferences. Give --objective dpo to learn from both answers (in "
            "Python, objective='dpo'), or name the columns to learn from with --columns."
        )
    return layout


def _has_both_answers(table: Table) -> bool:
    return table.has_all(["chosen", "rejected"])


def holds_preferences(source: Any, options: ReadOptions) -> bool:
    """Whether data has a chosen and a rejected answer, and no setting asks for other columns."""
    if options.columns or options.target_template:
        return False
    return _has_both_answers(open_table(parts_of(source)[0], options))


def _layout_of_conversations(table: Table, options: ReadOptions) -> Layout | None:
    usual = [*([name] for name in _MESSAGES), ["prompt", "completion"]]
    for names in [list(options.columns)] if options.columns else usual:
        if table.has_all(names) and any(_has_messages(table, name) for name in names):
            return Layout(names[0], names[1] if len(names) == 2 else None)
    return None


def _layout_of_prompts(table: Table, options: ReadOptions) -> Layout | None:
    prompt, *answer = options.columns or [_column_of_prompts(table, options)]
    if not prompt or not _has_messages(table, prompt):
        return None
    usual = "completion" if table.find("completion") and not options.lacks_targets else None
    return Layout(prompt, answer[0] if answer else usual)


def _column_of_prompts(table: Table, options: ReadOptions) -> str | None:
    names = options.columns[:1] if options.columns else filter(table.find, _PROMPTS)
    return next((each for each in names if _has_messages(table, each)), None)


def _layout_of_preferences(table: Table, options: ReadOptions) -> Layout | None:
    *given, chosen = options.columns or ["chosen"]
    if not table.has_all([*given, chosen, "rejected"]):
        return None
    prompt = next(iter(given or filter(table.find, _PROMPTS)), None)
    if any(_has_messages(table, name) for name in (prompt, chosen) if name):
        return Layout(prompt, chosen, "rejected")
    if prompt or not table.first:
        return None
    sides = (table.objects(table.first, table.column(name))[0] for name in (chosen, "rejected"))
    starts_alike = bool(_shared_prompt(*map(str, sides)))
    # With other columns, the prompt is more likely to be in one of those, under its own name.
    is_implicit = starts_alike and (len(table.columns) == 2 or bool(options.columns))
    return Layout(None, chosen, "rejected", has_messages=False) if is_implicit else None


def _has_messages(table: Table, name: str) -> bool:
    column = table.column(name)
    values = table.objects(table.first, column) if table.first else []
    value = _parsed(
        next((each for each in values if isinstance(each, list | dict | str) and each), None)
    )
    first = _parsed(value[0]) if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def read_conversations(
    source: Any, options: ReadOptions, layout: Layout, notices: Notices
) -> Generator[Example, None, None]:
    """Yields an example for each row that has an answer to learn."""
    for part in parts_of(source):
        table = open_table(part, options)
        if table.first is None:
            raise UsageError(f"{table.name} holds no examples. Give it at least one row.")
        own = layout
        if not table.has_all(layout.names) and not layout.other_answer:
            own = _layout_of_conversations(table, options) or layout
        count, idle, unused = 0, list[str](), dict[str, None]()
        for batch in table.batches:
            for index, row in enumerate(_rows(table, batch, own, unused)):
                with _blaming(table, batch, index):
                    example = _preference(row, own) if own.other_answer else _example(row, own)
                if example:
                    count += 1
                    yield example
                else:
                    idle.append(table.where(batch, index) if not idle else "")
        notices.extend([*_summary(table, own, count, idle, list(unused)), *table.notices])


def prompts_in(table: Table, options: ReadOptions) -> Callable[[Batch], list[Conversation]] | None:
    """Returns a function from a batch to its prompts, or None if a table has no conversations.

    A conversation that ends with the assistant's turn is given without that turn.
    """
    name = _column_of_prompts(table, options)
    if options.template or not name:
        return None

    def prompts(batch: Batch) -> list[Conversation]:
        found = []
        for index, row in enumerate(_rows(table, batch, Layout(name), {})):
            with _blaming(table, batch, index):
                found.append(_without_its_answer(_conversation(row, _messages(row, name)))[0])
        return found

    return prompts


def _without_its_answer(whole: Conversation) -> tuple[Conversation, list[Message]]:
    """Returns a conversation up to any last turn of the assistant's, and that turn."""
    count = len(whole.messages)
    count -= count > 1 and whole.messages[-1]["role"] == "assistant"
    return whole.with_messages(whole.messages[:count]), whole.messages[count:]


def read_prompts(
    source: Any, options: ReadOptions, layout: Layout, notices: Notices
) -> Generator[PromptRow, None, None]:
    """Yields each row's conversation as a prompt for a reward, with its answer as the target."""
    for part in parts_of(source):
        table, count = open_table(part, options), 0
        for batch in table.batches:
            found = []
            for index, row in enumerate(_rows(table, batch, layout, {})):
                with _blaming(table, batch, index):
                    found.append(_prompt_and_answer(row, layout, options))
            examples = [Example(_as_json(p), (json.dumps(a, default=str),)) for p, a in found]
            for each, (prompt, answer) in zip(
                table.prompt_rows(batch, examples), found, strict=True
            ):
                each.prompt, each.answers = prompt.messages, [plain_turn(answer[-1])]
                yield each
            count += len(found)
        told = f"Read {table.name} as {table.form}: {counted(count, 'prompt')} in {layout.names}."
        notices.extend([(logging.INFO, told), *table.notices])


def _prompt_and_answer(
    row: _Row, layout: Layout, options: ReadOptions
) -> tuple[Conversation, list[Message]]:
    assert layout.prompt
    prompt, answer = _without_its_answer(_conversation(row, _messages(row, layout.prompt)))
    if options.lacks_targets:
        return prompt, [{"role": "assistant", "content": ""}]
    if not (answer := _messages(row, layout.answer, "assistant") if layout.answer else answer):
        raise UsageError(
            "the conversation does not end with the assistant's answer, and a metric needs one to "
            "compare with. Name its column, as in --columns prompt,answer, or give a function as "
            "the reward."
        )
    return prompt, answer


def as_conversation(given: Any) -> Conversation | None:
    """Returns the `Conversation` of a list of messages or of a dict with `messages`, or None."""
    if isinstance(given, Conversation):
        return given
    if isinstance(given, Mapping) and isinstance(given.get("messages"), list | tuple):
        if unknown := given.keys() - {"messages", *_EXTRAS}:
            raise UsageError(
                f"An input has messages and the keys {quoted(sorted(map(str, unknown)))}, which "
                f"nothing would read. Beside messages, give only {list(_EXTRAS)}."
            )
        return _conversation(given, _messages(given, "messages"))
    first = given[0] if isinstance(given, list | tuple) and given else None
    if isinstance(first, Mapping) and first.get("role") in _ROLES:
        return Conversation.of(given)
    return None


def prompt_in(example: Example) -> Conversation:
    """Returns the conversation in an example's inputs, or in its targets if it has no inputs."""
    fields = json.loads(example.inputs or example.targets[0])
    return Conversation(fields) if isinstance(fields, list) else Conversation(**fields)


def conversation_of(example: Example) -> Conversation:
    """Returns the conversation in an example that `read_conversations` made."""
    whole = prompt_in(example)
    if example.inputs is None:
        return whole
    return whole.with_messages(whole.only_read().messages + json.loads(example.targets[0]))


def exchanges_in(example: Example) -> Iterator[Example]:
    """Yields the text of each answer in such an example, and of the message before that answer."""
    conversation = conversation_of(example)
    for place in conversation.answers:
        question, answer = map(plain_turn, conversation.messages[place - 1 : place + 1])
        yield Example(question, (answer,))


def _rows(table: Table, batch: Batch, layout: Layout, unused: dict[str, None]) -> Iterator[_Row]:
    """Yields each row's values, and adds the names of its other fields to `unused`."""
    columns: dict[str, Column] = {name: table.column(name) for name in layout.names}
    extras = _EXTRAS if layout.has_messages else ()
    columns |= {name: column for name in extras if (column := table.find(name))}
    used = {table.names[column.place] for column in columns.values()} | set(extras)
    values = {name: table.objects(batch, column) for name, column in columns.items()}
    # A field that few rows have is no column of the table.
    records = batch.rows if isinstance(table, Records) else [()] * len(batch.numbers)
    unused.update(dict.fromkeys(c.name for c in table.columns if c.name not in used))
    for index, record in enumerate(records):
        unused.update(dict.fromkeys(str(name) for name in record if name not in used))
        row = {name: column[index] for name, column in values.items()}
        for name in (name for name in extras if name in record and name not in row):
            alone = Records(table.name, table.form, [name], [])
            row[name] = alone.objects(Batch([batch.numbers[index]], [record]), Column(name, 0))[0]
        yield row


@contextlib.contextmanager
def _blaming(table: Table, batch: Batch, index: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{table.where(batch, index)}: {error}") from None


def _example(row: _Row, layout: Layout) -> Example | None:
    assert layout.prompt
    messages = _messages(row, layout.prompt, "user" if layout.answer else None)
    if layout.answer:
        answer = _messages(row, layout.answer, "assistant")
        answer = answer[len(messages) :] if answer[: len(messages)] == messages else answer
        messages = Conversation.of(messages).only_read().messages + answer
    conversation = _conversation(row, messages)
    return Example(None, (_as_json(conversation),)) if conversation.answers else None


def _preference(row: _Row, layout: Layout) -> Example:
    names = layout.names[-2:]
    if not layout.has_messages:
        texts = [row[name] for name in names]
        if not all(isinstance(text, str) for text in texts) or not (text := _shared_prompt(*texts)):
            raise UsageError(
                f"there is no column 'prompt', and {quoted(sorted(names))} do not start with the "
                "same words. Give each row a prompt, or two whole texts that start with it."
            )
        return Example(text, (texts[0][len(text) :],))

    own, other = (_messages(row, name, "assistant") for name in names)
    prompt: list[Message] = []
    if own[0].get("role") == "assistant" and layout.prompt:
        prompt = _messages(row, layout.prompt, "user")
    elif layout.prompt and isinstance(_parsed(row[layout.prompt]), list):
        # The sides may repeat only the prompt's last turns, as they do without its system message.
        given = _messages(row, layout.prompt)
        prompt = given[: given.index(own[0])] if own[0] in given else given
    shared = shared_length(own[:-1], other[:-1])
    prompt, answer = prompt + own[:shared], own[shared:]
    if not prompt or answer[0].get("role") != "assistant" or not answer[0].get("weight", 1):
        raise UsageError(
            f"{quoted(sorted(names))} must be two answers of the assistant's to one prompt. Give "
            "the prompt in a column 'prompt', or as the same first turns of both."
        )
    whole = _conversation(row, prompt + answer)
    before = whole.with_messages(whole.messages[: -len(answer)])
    return Example(_as_json(before), (json.dumps(whole.messages[-len(answer) :], default=str),))


def _shared_prompt(first: str, second: str) -> str:
    shared = first[: shared_length(first, second)]
    found = next(filter(None, (pattern.match(shared) for pattern in _ENDS_OF_A_PROMPT)), None)
    return found[0] if found else ""


def _messages(row: _Row, name: str, role_of_a_text: str | None = None) -> list[Message]:
    """Returns a column's messages. It may hold a list, one message, or a text of a known role."""
    value = _parsed(row[name])
    items = [*map(_parsed, value)] if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(i, Mapping) and {"role", "from"} & i.keys() for i in items):
        return list(map(_from_sharegpt, items))
    if role_of_a_text and type(row[name]) in (str, int, float):
        return [{"role": role_of_a_text, "content": str(row[name])}]
    raise UsageError(
        f"{name!r} is {quoted(row[name])}. Give a list of objects such as "
        '{"role": "user", "content": "Hello"}.'
    )


def _from_sharegpt(message: Mapping[str, Any]) -> Message:
    """Returns a ShareGPT turn in OpenAI's form, and any other as it is."""
    given = {field: value for field, value in message.items() if value is not None}
    if "role" in given or not isinstance(given.get("from"), str):
        return given
    role, value = given.pop("from"), given.pop("value", None)
    if role == "function_call":
        calls = _parsed(value)
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "content": "", "tool_calls": calls, **given}
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": value, **given}


def _conversation(row: _Row, messages: list[Message]) -> Conversation:
    if (system := row.get("system")) and isinstance(system, str):
        opening = {"role": "system", "content": system}
        messages = messages if messages[0] == opening else [opening, *messages]
    tools = _parsed(row.get("tools"))
    tools = list(map(_parsed, tools)) if isinstance(tools, list) else tools
    given = [tools, _parsed(row.get("chat_template_kwargs"))]
    try:
        json.dumps([messages, given], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UsageError("a message has half of a surrogate pair. Mend that \\u escape.") from None
    # pandas has NaN for a missing value.
    return Conversation.of(messages, *(None if isinstance(v, float) else v for v in given))


def _parsed(value: Any) -> Any:
    """Returns the list or object that a text holds as JSON, as a CSV cell may, or the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_json(conversation: Conversation) -> str:
    """Saved runs know their data and their held-out rows by this text, so its form is fixed."""
    is_plain = not conversation.tools and not conversation.variables
    return json.dumps(conversation.messages if is_plain else vars(conversation), default=str)


def _summary(
    table: Table, layout: Layout, count: int, idle: list[str], unused: list[str]
) -> Notices:
    """Returns the lines to log. `idle` has an item for each row with nothing to learn.

    The first item says where that row is.
    """
    lack = 'message after the first has the role "assistant" and a weight above 0'
    if not count:
        raise UsageError(
            f"{idle[0]}: no {lack}, and the same holds for every row, so there is nothing to "
            "learn. Give conversations with their answers."
        )
    kind = "preference" if layout.other_answer else "conversation"
    told = f"Read {table.name} as {table.form}: {counted(count, kind)} in {sorted(layout.names)}."
    if not layout.other_answer:
        told += " Only the assistant's turns count toward the loss."
    if unused:
        told += f" These fields are not used: {quoted(unused)}."
    notices = [(logging.INFO, told)]
    if idle:
        left_out = f"{counted(len(idle), 'row')} with nothing to learn"
        notices.append((logging.WARNING, f"Leaving out {left_out}, such as {idle[0]}: no {lack}."))
    return notices
