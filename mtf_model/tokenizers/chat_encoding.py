"""Turns conversations into token ids, for training, DPO, scoring, generation and the server alike.

Each answer is learned after exactly the tokens that the model would be prompted with for it, and
through the token that ends its turn. So the template writes every answer's prompt separately.
Answers share one training sequence for as long as each prompt continues the text before it. Where a
template rewrites earlier turns, as Qwen3's and Mistral's do, the next answer starts a new sequence.

A message that spells a control token must stay text. Before the template runs, such a spelling is
replaced with an escape, and the escape is later tokenized as ordinary characters.
"""

import bisect
import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.chat import (
    REASONING_FIELDS,
    ChatTemplate,
    Conversation,
    Message,
    chat_template_of,
    functions_in,
    reasoning_of,
    shared_length,
)
from mtf_model.tokenizers.coverage import Coverage
from mtf_model.tokenizers.vocabularies import EOS_ID, ModelTraits, Vocabularies

# Unicode reserves these noncharacters for a program's own use. An escape is a token's spelling
# between _OPEN and _CLOSE, with a _GAP inside so that no search finds it. _MARK marks a place.
_OPEN, _GAP, _CLOSE, _MARK = _RESERVED = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_ESCAPE = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]+){_CLOSE}")
_TAGS_AND_WORDS = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)
_THINK_TAGS = re.compile("</?think>")
_FIELDS_THAT_NEED_NO_READER = {"role", "content", "weight", "tool_calls", "tool_call_id"}
_PROBE = Conversation.of_texts("question", "answer" + _MARK)


@dataclasses.dataclass
class _Sequence:
    """A training sequence being built: its text, and its ids, negative where they have no loss."""

    text: str
    ids: list[int]
    can_go_on: bool = True


class ChatEncoder:
    """Encodes conversations for one model that has a chat template. Any thread may call it.

    Attributes:
        end_of_turn: The token with which the template closes an answer, if it has one.
        is_chat_model: Whether a bare text is a user's message to this model. That is so if it was
            tuned on conversations here, or if its decoding stops at the end of a turn, unless it
            has since been trained on pairs without its template.
        start_ids: What a plain text needs before it, if the model reads no start token unasked.
    """

    def __init__(
        self, vocabulary: ByteLevelVocabulary, template: ChatTemplate, model: ModelTraits
    ) -> None:
        self._vocabulary, self._template, self._model = vocabulary, template, model
        self._encode_short = functools.lru_cache(64)(vocabulary.encode_verbatim)
        added = {t: found for t, found in vocabulary.added_tokens().items() if not t.isspace()}
        special = {text for text, (_, is_special) in added.items() if is_special}
        controls = special | set(filter(template.mentions, added))
        stops = {text for text, (n, _) in added.items() if n in (EOS_ID, *model.end_tokens)}
        try:
            sample = template.render(_PROBE, add_generation_prompt=False)
        except UsageError:  # A real conversation will show the user what is wrong.
            sample = ""
        closing = sample.partition(_MARK)[2]
        found = _any_of(stops).search(closing) or _any_of(controls).search(closing)
        self.end_of_turn = added[found[0]][0] if found else None
        stops_after_a_turn = bool(found and found[0] in stops)
        self.is_chat_model = (model.is_chat_tuned or stops_after_a_turn) and not model.is_verbatim
        ends = stops | {found[0]} if found else stops
        self._end_of_answer = _any_of(ends)
        self._anchors = [text for text in controls | ends if text in sample]
        # An assistant writes tags such as <think> itself, so in its turns they are tokens.
        self._typed_by_others = _any_of({*controls, *ends, *_RESERVED})
        self._typed_by_assistant = _any_of({*special, *ends, *_RESERVED})

        starts, _ = vocabulary.tokens_around_a_text()
        self.omits_start_token = bool(starts and sample) and self._encode(sample)[:1] != starts
        self._start_read_unasked = starts if model.is_lm and model.reads_start_token else []
        needs_start = self.omits_start_token and model.is_lm and not model.reads_start_token
        self.start_ids = starts if needs_start else []
        self._has_encoder = vocabulary.settings.has_encoder

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids after which the model writes the next answer, as an example's inputs."""
        return self._as_inputs(self._encode_prompt(self._prompt_text(self._escaped(conversation))))

    def pair(
        self, conversation: Conversation, max_tokens: int | None, coverage: Coverage
    ) -> tuple[list[int], list[int]]:
        """Returns the first answer's prompt, within the limit, and the ids of the rest."""
        first, *others = conversation.answers
        whole = self._for_training(conversation, coverage)
        turns = history = whole.with_messages(whole.messages[: first + 1])
        if max_tokens:
            turns = recent_turns(history, functools.partial(self._prompt_fits, max_tokens))
            coverage.shortened += turns is not history
        inputs, targets = self._split(self._first_sequence(turns, coverage).ids)
        if not others:
            return inputs, targets
        ids, *more = self.sequences(conversation, None, Coverage())
        if more or not self._model.is_lm:
            raise several_turns_error(conversation)
        return inputs, self._split(ids)[1]

    def sequences(
        self, conversation: Conversation, max_tokens: int | None, coverage: Coverage
    ) -> Iterator[list[int]]:
        """Yields a language model's training sequences, in which the ids only read are negative.

        Every answer is in exactly one. Where the limit is reached, the next sequence starts without
        the oldest turns. It is above the limit only if a single exchange is.
        """
        whole, places = self._for_training(conversation, coverage), conversation.answers
        kept, seen, is_shortened = list[Message](), 0, False
        current: _Sequence | None = None
        for place in places:
            kept, seen = kept + whole.messages[seen : place + 1], place + 1
            turns, is_last = whole.with_messages(kept), place == places[-1]
            prompt, answer = self._texts(turns, coverage if is_last else None)
            if current and self._extend(current, prompt, answer, max_tokens):
                continue
            if current:
                yield current.ids
            current = self._begin(prompt, answer)
            if max_tokens and (is_shortened or len(current.ids) > max_tokens):
                # Leaving room for the answers to come saves a whole sequence for each of them.
                room = max_tokens if is_last else max_tokens // 2
                history = whole.with_messages(whole.messages[:seen])
                turns = recent_turns(history, functools.partial(self._fits, room))
                kept, current = turns.messages, self._first_sequence(turns)
                is_shortened |= turns is not history
        if current:
            yield current.ids
        coverage.shortened += is_shortened

    def _fits(self, max_tokens: int, turns: Conversation) -> bool:
        return len(self._first_sequence(turns).ids) <= max_tokens

    def _prompt_fits(self, max_tokens: int, turns: Conversation) -> bool:
        text = self._prompt_text(turns.with_messages(turns.messages[:-1]))
        return len(self._as_inputs(self._encode_prompt(text))) - self._model.is_lm <= max_tokens

    def _first_sequence(self, turns: Conversation, coverage: Coverage | None = None) -> _Sequence:
        return self._begin(*self._texts(turns, coverage))

    def _split(self, ids: list[int]) -> tuple[list[int], list[int]]:
        start = next(place for place, token in enumerate(ids) if token > 0)
        return self._as_inputs([-token for token in ids[:start]]), ids[start:]

    def _as_inputs(self, prompt: list[int]) -> list[int]:
        """Appends `EOS_ID`, which the feature converter removes again for a language model."""
        return prompt if prompt and self._has_encoder else [*prompt, EOS_ID]

    # From messages to text.

    def _escaped(self, conversation: Conversation) -> Conversation:
        def escaped(message: Message) -> Message:
            is_assistants = message["role"] == "assistant"
            typed = self._typed_by_assistant if is_assistants else self._typed_by_others
            message = _escape(typed, message)
            if reasoning := reasoning_of(message):
                return dict.fromkeys(REASONING_FIELDS, reasoning) | message
            return message

        others = [conversation.tools, conversation.variables]
        try:
            messages = list(map(escaped, conversation.messages))
            return Conversation(messages, *_escape(self._typed_by_others, others))
        except RecursionError:
            raise UsageError("A message or a tool is nested too deeply. Flatten it.") from None

    def _for_training(self, conversation: Conversation, coverage: Coverage) -> Conversation:
        """Returns the conversation escaped, and notes the fields that the template never reads."""
        fields = collections.Counter(field for each in conversation.messages for field in each)
        for field in fields.keys() - {*_FIELDS_THAT_NEED_NO_READER, *REASONING_FIELDS}:
            if not re.search(rf"[.'\"]{re.escape(str(field))}\b", self._template.source):
                coverage.unread[f"the field {quoted(field)}"] += fields[field]
        return self._escaped(conversation)

    def _prompt_text(self, turns: Conversation) -> str:
        text = self._template.render(turns, add_generation_prompt=True)
        for function in functions_in(turns.tools):
            if str(function.get("name", "")) not in text:
                raise UsageError(
                    "The model's chat template leaves out the tools, such as "
                    f"{quoted(function['name'])}. Use a model whose template has tools, or "
                    "describe them in a system message."
                )
        return text

    def _texts(self, turns: Conversation, coverage: Coverage | None) -> tuple[str, str]:
        """Returns the prompt for the last message, and that answer through the end of its turn."""
        *before, message = turns.messages
        prompt = self._prompt_text(turns.with_messages(before))
        whole = self._template.render(turns, add_generation_prompt=False)
        answer = whole[len(prompt) :] if whole.startswith(prompt) else self._realigned(turns)
        end = self._end_of_answer.search(answer)
        answer = answer[: end.end()] if end else answer.rstrip()
        if "</think>" in message["content"] and _dropped(message, answer) == "text":
            answer = _with_reasoning_restored(prompt, message["content"], answer)
        if dropped := _dropped(message, answer):
            shown = _unescaped(message["content"]) or message.get("tool_calls")
            raise UsageError(
                f"The model's chat template drops the {dropped} of the answer {quoted(shown)}, so "
                "the answer cannot be learned as it is written. Take that out of the data, or use "
                "a model or a chat_template.jinja that writes it."
            )
        for each in before if coverage else ():
            word = re.search(r"\w+", each["content"], re.ASCII)
            if coverage and each["role"] != "assistant" and word and word[0] not in prompt:
                coverage.unread[f"turns of the role {quoted(each['role'])}"] += 1
        return prompt, answer

    def _realigned(self, turns: Conversation) -> str:
        """Returns the last turn's text, where the whole text does not start with its prompt.

        The template may write the earlier turns differently once an answer follows, or end a prompt
        with something that it does not write in an answer, such as an opening <think>. So both
        texts are compared only from the end of the message before the answer.
        """
        *before, last, message = turns.messages
        before.append({**last, "content": last["content"] + _MARK})
        prompt = self._template.render(turns.with_messages(before), True)
        whole = self._template.render(turns.with_messages([*before, message]), False)
        if _MARK not in prompt or _MARK not in whole:
            raise UsageError(
                f"The model's chat template drops the turn before the answer "
                f"{quoted(_unescaped(message['content']))}, so that answer cannot be learned. Use "
                "a model or a chat_template.jinja that writes turns of the role "
                f"{quoted(last['role'])}."
            )
        opening, turn = (_TAGS_AND_WORDS.findall(t.rpartition(_MARK)[2]) for t in (prompt, whole))
        shared = shared_length(opening, turn)
        if "".join(opening[shared:]).strip() and reasoning_of(message):
            raise UsageError(
                "The model's chat template leaves no place for the reasoning of the answer "
                f"{quoted(_unescaped(message['content']))} after its prompt. Give the row "
                '"chat_template_kwargs": {"enable_thinking": true} if the template has that '
                "switch, or put the reasoning in the content between <think> and </think>."
            )
        return "".join(turn[shared:])

    # From text to tokens.

    def _begin(self, prompt: str, answer: str) -> _Sequence:
        sequence = _Sequence(prompt, [-token for token in self._encode_prompt(prompt)])
        self._add_answer(sequence, answer)
        return sequence

    def _extend(
        self, sequence: _Sequence, prompt: str, answer: str, max_tokens: int | None
    ) -> bool:
        """Adds an answer if its prompt continues the sequence's tokens and there is room."""
        if not sequence.can_go_on or not prompt.startswith(sequence.text):
            return False
        between = self._after(sequence.text, prompt[len(sequence.text) :])
        if between is None:
            return False
        more = _Sequence(prompt, [-token for token in between])
        self._add_answer(more, answer)
        if max_tokens and len(sequence.ids) + len(more.ids) > max_tokens:
            return False
        sequence.text, sequence.can_go_on = more.text, more.can_go_on
        sequence.ids += more.ids
        return True

    def _add_answer(self, sequence: _Sequence, answer: str) -> None:
        ids = self._after(sequence.text, answer)
        is_ended = bool(self._end_of_answer.search(answer))
        # A later prompt would have the tokens of the joined text, and no end token of ours.
        sequence.can_go_on = ids is not None and is_ended
        sequence.ids += self._encode(answer, is_a_start=False) if ids is None else ids
        sequence.ids += [] if is_ended else [EOS_ID]
        sequence.text += answer

    def _after(self, text: str, more: str) -> list[int] | None:
        """Returns the ids that `more` adds to a text's, or None if it would change the last ones.

        A tokenizer cuts a text at each added token first, so only what follows the last one counts.
        """
        tail = text[max([0, *map(text.rfind, self._anchors)]) :]
        before, joined = self._encode(tail), self._encode(tail + more)
        return joined[len(before) :] if joined[: len(before)] == before else None

    def _encode_prompt(self, text: str) -> list[int]:
        ids = self._encode(text)
        return ids[1:] if ids[:1] == self._start_read_unasked else ids

    def _encode(self, text: str, is_a_start: bool = True) -> list[int]:
        """Returns the ids of a rendered text, with its escapes as ordinary characters."""
        vocabulary, ids = self._vocabulary, []
        for place, piece in enumerate(_ESCAPE.split(text)):
            if place % 2:
                ids += _within_a_text(vocabulary.encode_without_added_tokens, _unescaped(piece))
            elif piece:
                encode = self._encode_short if len(piece) < 64 else vocabulary.encode_verbatim
                try:
                    ids += (
                        encode(piece) if is_a_start and not place else _within_a_text(encode, piece)
                    )
                except (TypeError, UnicodeError):
                    raise UsageError(
                        f"A message in {quoted(text[-100:])} has half of a surrogate pair. Mend "
                        "that \\u escape."
                    ) from None
        return ids


def chat_encoder(vocabularies: Vocabularies) -> ChatEncoder | None:
    """Returns the encoder of a model's conversations, or None if it has no chat template."""
    vocabulary = vocabularies.targets
    if not isinstance(vocabulary, ByteLevelVocabulary) or not chat_template_of(vocabulary):
        return None
    return _encoder(vocabulary, vocabularies.model, vocabulary.definition, vocabulary.settings)


@functools.lru_cache(maxsize=8)
def _encoder(vocabulary: ByteLevelVocabulary, model: ModelTraits, *_: Any) -> ChatEncoder:
    """Caches encoders. The extra arguments distinguish vocabularies that have the same tokens."""
    template = chat_template_of(vocabulary)
    assert template
    return ChatEncoder(vocabulary, template, model)


def omits_start_token(vocabulary: Any) -> bool:
    """Whether a tokenizer starts each text with a token that its chat template does not write."""
    encoder = chat_encoder(Vocabularies(vocabulary, vocabulary))
    return bool(encoder and encoder.omits_start_token)


def recent_turns(history: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Returns a conversation itself if it fits, and else without its oldest exchanges.

    The opening system messages stay, and so does the last exchange, even if it does not fit.
    """
    messages = history.messages
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return history
    system = [each for each in messages[: starts[0]] if each["role"] in ("system", "developer")]

    def last(exchanges: int) -> Conversation:
        is_whole = exchanges == len(starts)
        return (
            history if is_whole else history.with_messages(system + messages[starts[-exchanges] :])
        )

    # Doubling first keeps a long conversation from being tokenized whole for each of its answers.
    most = 2
    while fits(last(most := min(most, len(starts)))):
        if most == len(starts):
            return history
        most *= 4
    return last(1 + bisect.bisect_left(range(2, most), True, key=lambda n: not fits(last(n))))


def several_turns_error(conversation: Conversation) -> UsageError:
    return UsageError(
        f"The answer that ends {quoted(str(conversation))} has several turns of the assistant's, "
        "which this model cannot read as one sequence. Give pairs that differ only in their last "
        "turn."
    )


def _dropped(message: Message, answer: str) -> str | None:
    """Names a part of an assistant's message that its rendered text lacks."""
    parts = {
        "tool calls": [function["name"] for function in functions_in(message.get("tool_calls"))],
        "reasoning": [reasoning_of(message)],
        "text": _THINK_TAGS.split(message["content"]),
    }
    for name, texts in parts.items():
        for text in map(str.strip, texts):
            # A template may quote the text, or change its line breaks.
            if text not in answer and not all(word in answer for word in re.findall(r"\w+", text)):
                return name
    calls = collections.Counter(parts["tool calls"])
    return "tool calls" if any(answer.count(name) < n for name, n in calls.items()) else None


def _with_reasoning_restored(prompt: str, content: str, answer: str) -> str:
    """Puts back the <think> block that DeepSeek-R1's template takes out of every answer."""
    reasoning, _, reply = content.rpartition("</think>")
    opened = prompt[prompt.rfind("<think>") :]
    if opened.strip() == "<think>":
        reasoning = (
            reasoning.lstrip().removeprefix("<think>").removeprefix(opened[len("<think>") :])
        )
    elif prompt.rstrip().endswith("</think>"):
        return answer
    space = reply[: len(reply) - len(reply.lstrip())]
    return f"{reasoning}</think>{space}{answer.lstrip().removeprefix('</think>').lstrip()}"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _escape(tokens: re.Pattern[str], value: Any) -> Any:
    """Returns a copy of a JSON value, with an escape for each token that its texts spell."""
    if isinstance(value, str):
        return tokens.sub(_escape_of, value)
    if isinstance(value, Mapping):
        return {_escape(tokens, key): _escape(tokens, inner) for key, inner in value.items()}
    return [_escape(tokens, item) for item in value] if isinstance(value, list | tuple) else value


def _escape_of(found: re.Match[str]) -> str:
    """A typed noncharacter could forge an escape, so it becomes the replacement character."""
    text = found[0]
    return "\ufffd" if text in _RESERVED else f"{_OPEN}{text[:-1]}{_GAP}{text[-1]}{_CLOSE}"


def _unescaped(text: str) -> str:
    return text.translate(dict.fromkeys(map(ord, _RESERVED)))


def _within_a_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encodes a text without the space that some tokenizers put before a first word."""
    line_break, ids = encode("\n"), encode("\n" + text)
    return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(text)
