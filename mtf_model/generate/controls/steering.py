"""Turns the controls of a call into a constraint for each prompt, in one model's tokens."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.generate.controls.constraints import Chosen, Ids, Opened, Ruled, Rules, Stops
from mtf_model.generate.decoding import Decoding
from mtf_model.generate.engine import Constraint
from mtf_model.generate.sampling_params import PATTERNS
from mtf_model.io.messages import quoted
from mtf_model.loader.spec import ModelSpec
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.token_bytes import Spelling, spelling_of
from mtf_model.tokenizers.tokenizing import Tokenizer, tokens_around
from mtf_model.tokenizers.vocabularies import EOS_ID, is_sentencepiece

_RULES = (
    *("prefix", "min_new_tokens", "min_length", "no_repeat_ngram_size"),
    *("bad_words", "bad_words_ids", "stop"),
)
# The start of a plane that Unicode leaves for private use.
_FIRST_MARK = 0x100000


class Steering:
    """A call's controls, applied to a model.

    Attributes:
        controls: The call's options that change something.
        stops: The texts that end an output, if there are any.
        opening: The ids that come before any text, such as BART's `<s>`.
        prefix: The ids that each output begins with.
        new_tokens: The most tokens to write after those.
        needed: The tokens that an output must have room for, or else it would break a control.
    """

    def __init__(self, spec: ModelSpec, decoding: Decoding) -> None:
        self.controls = controls = {name: value for name, value in decoding.params.items() if value}
        self._output_rules = decoding.rules
        self._continues_prompts = spec.network.continues_prompts
        self._vocabulary = spec.vocabularies.targets
        self.tokenizer = Tokenizer(spec.vocabularies)
        options = spec.network.options[-1]
        self._start = [options.start_token] if options.attend_to_start else []
        self._end_ids = {EOS_ID, *options.end_tokens}
        starts, _ = tokens_around(spec.vocabularies, "targets")
        self.opening = (
            (options.forced_first_token, *starts[1:])
            if options.forced_first_token
            else tuple(starts)
        )
        self._choices = self._choices_by_ids(controls.get("choices", ()))
        self._spelling: Spelling | None = None
        self._pattern = self._start_of_pattern()
        for token in reversed(self.opening):
            size = self._vocabulary.vocab_size
            self._pattern = self._pattern and Opened(token, size, self._pattern)
        has_rules = any(name in controls for name in _RULES)
        self._rules = self._make_rules() if has_rules else None
        self.prefix = self._rules.prefix if self._rules else ()
        self.stops = self._rules.stops if self._rules else None
        fewest, self.new_tokens = self._new_tokens(decoding.limit)
        self.needed = len(self.prefix) + fewest

    def constraint(self, prompt: np.ndarray) -> Constraint | None:
        if not self._rules:
            return self._pattern
        read = prompt.tolist() if self._continues_prompts else []
        return Ruled(self._rules, (*self._start, *read))

    def text(self, ids: Sequence[int], joins: bool = False) -> Any:
        """Returns an output's text. A choice is as it was given, whatever its tokens lose.

        With `joins`, the output continues its prompt's text, and so keeps its first space.
        """
        if not self._pattern:
            return self._after_other_text(ids) if joins else self.tokenizer.decode(ids)
        written = [token for token in ids[len(self.opening) :] if token not in self._end_ids]
        if self._spelling:
            return self._spelling.text(written)
        return self._choices.get(tuple(written)) or self.tokenizer.decode(written)

    def _after_other_text(self, ids: Sequence[int]) -> Any:
        """Returns the text that ids add to a text. Many decoders drop a text's first space."""
        word, text = self._a_word
        if not word:
            return self.tokenizer.decode(ids)
        return self.tokenizer.decode([*word, *ids]).removeprefix(text)

    @functools.cached_property
    def _a_word(self) -> tuple[list[int], str]:
        """The ids and text of any word, if the vocabulary's decoder may drop a first space."""
        vocabulary = self._vocabulary
        if not is_sentencepiece(vocabulary) and not isinstance(vocabulary, ByteLevelVocabulary):
            return [], ""
        ids = list(vocabulary.encode("a"))
        return ids, self.tokenizer.decode(ids)

    @property
    def has_a_pattern(self) -> bool:
        return any(name in self.controls for name in PATTERNS)

    def ids(self, name: str, text: str) -> Ids:
        """Returns the tokens of a text that an output may hold. `name` is where it was given."""
        ids = self.tokenizer.encode(None, text, end_targets=False)["targets"].tolist()
        if not ids or self._end_ids.intersection(ids):
            fault = "a token that ends a sequence" if ids else "no tokens"
            raise UsageError(f"{name} has {quoted(text)}, which has {fault}. Change or remove it.")
        return tuple(ids)

    def _choices_by_ids(self, choices: Sequence[str]) -> dict[Ids, str]:
        found: dict[Ids, str] = {}
        for choice in choices:
            if (other := found.setdefault(self.ids("choices", choice), choice)) != choice:
                raise UsageError(
                    f"choices has {quoted(other)} and {quoted(choice)}, which are the same tokens "
                    "to this model. Remove one, or spell them apart."
                )
        return found

    def _start_of_pattern(self) -> Constraint | None:
        if self._choices:
            return Chosen.among(self._choices, self._vocabulary.vocab_size)
        for name in ("regex", "json_schema"):
            if name in self.controls:
                from mtf_model.generate.controls.grammar import matched  # Few calls need it.

                self._spelling = spelling_of(self._vocabulary, name)
                return matched(name, self.controls[name], self._spelling)
        return None

    def _make_rules(self) -> Rules:
        controls, bad_words = self.controls, collections.defaultdict(list)
        for word in controls.get("bad_words", ()):
            # A byte-level tokenizer has other tokens for a word that follows a space.
            for *start, last in {self.ids("bad_words", text) for text in (word, f" {word}")}:
                bad_words[tuple(start)].append(last)
        for *start, last in controls.get("bad_words_ids", ()):
            bad_words[tuple(start)].append(last)
        prefix, rules = controls.get("prefix"), self._output_rules
        return Rules(
            size=self._vocabulary.vocab_size,
            prefix=(*self.opening, *self.ids("prefix", prefix)) if prefix else (),
            min_new_tokens=rules.min_new_tokens,
            min_length=len(self._start) + rules.min_length,
            no_repeat_ngram_size=rules.no_repeat_ngram_size,
            bad_words=dict(bad_words),
            bad_word_lengths=frozenset(map(len, bad_words)),
            stops=self._stops(controls["stop"]) if "stop" in controls else None,
        )

    def _stops(self, texts: tuple[str, ...]) -> Stops:
        marks: dict[int, str] = {}
        marked = []
        for text in texts:
            ids = self.tokenizer.encode(None, text, False)["targets"].tolist()
            for token in ids if isinstance(self._vocabulary, ByteLevelVocabulary) else ():
                if not self._after_other_text([token]):
                    mark = marks.setdefault(token, chr(_FIRST_MARK + len(marks)))
                    text = text.replace(self._vocabulary.token(token), mark)
            marked.append(text)
        # A model may also spell a special token's text with ordinary tokens.
        return Stops(tuple(dict.fromkeys((*texts, *marked))), marks, self._after_other_text)

    def _new_tokens(self, usual_limit: int) -> tuple[int, int]:
        """Returns the fewest tokens that the controls need room for, and the most to write."""
        fewest = self._output_rules.min_new_tokens
        needs = {f"min_new_tokens={fewest}": fewest}
        for ids, choice in self._choices.items():
            needs[f"The choice {quoted(choice)}, with its end,"] = len(self.opening) + len(ids) + 1
        what, needed = max(needs.items(), key=lambda need: need[1])
        most = self.controls.get("max_new_tokens", max(usual_limit, needed))
        if needed > most:
            raise UsageError(
                f"{what} needs {needed} tokens, and max_new_tokens={most}. Raise that."
            )
        return needed, most
