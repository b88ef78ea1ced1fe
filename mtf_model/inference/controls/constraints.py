"""The constraints that need no grammar. Each is a value that says which tokens may come next."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from mtf_model.inference.engine import Constraint
from mtf_model.vocabulary.vocabularies import EOS_ID

Ids = tuple[int, ...]
Trie = dict[int, "Trie"]


@dataclasses.dataclass(frozen=True)
class Stops:
    """Texts that end an output, and special tokens that do, since those decode to no text."""

    texts: tuple[str, ...]
    tokens: frozenset[int]
    decode: Callable[[Sequence[int]], str]

    def are_reached(self, ids: Ids) -> bool:
        # A token has at least one byte, and decoding may drop the first token's space.
        reach = max(len(text.encode()) for text in self.texts) + 1
        tail = self.decode(ids[-reach:])
        return ids[-1] in self.tokens or any(text in tail for text in self.texts)


@dataclasses.dataclass(frozen=True)
class Rules:
    """transformers' rules for the next token, which follow from the tokens so far.

    Attributes:
        size: The tokens in the vocabulary.
        prefix: The tokens that an output begins with. They do not count as new.
        bad_words: For the tokens of each word but its last, the tokens that would complete a word.
    """

    size: int
    prefix: Ids
    min_new_tokens: int
    no_repeat_ngram_size: int
    bad_words: Mapping[Ids, Sequence[int]]
    bad_word_lengths: frozenset[int]
    stops: Stops | None


@dataclasses.dataclass(frozen=True)
class Ruled:
    """An output under `Rules`. `history` is what the decoder has read, and ends with the output."""

    rules: Rules
    history: Ids
    written: int = 0

    def allowed(self) -> np.ndarray | None:
        rules = self.rules
        if self.written < len(rules.prefix):
            return _only([rules.prefix[self.written]], rules.size)
        barred = [*self._repeats(), *self._ends_of_bad_words()]
        if self._new_tokens < rules.min_new_tokens:
            barred.append(EOS_ID)
        return ~_only(barred, rules.size) if barred else None

    def after(self, token: int) -> "Ruled":
        return Ruled(self.rules, (*self.history, token), self.written + 1)

    @property
    def is_finished(self) -> bool:
        stops, new = self.rules.stops, self._new_tokens
        return stops is not None and new > 0 and stops.are_reached(self.history[-new:])

    @property
    def _new_tokens(self) -> int:
        return self.written - len(self.rules.prefix)

    def _repeats(self) -> list[int]:
        size = self.rules.no_repeat_ngram_size
        if not 0 < size <= len(self.history):
            return []
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(self.history), size)
        begins_alike = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
        return list(ngrams[begins_alike, -1])

    def _ends_of_bad_words(self) -> list[int]:
        count, rules = len(self.history), self.rules
        tails = (self.history[count - n :] for n in rules.bad_word_lengths if n <= count)
        return [token for tail in tails for token in rules.bad_words.get(tail, ())]


@dataclasses.dataclass(frozen=True)
class Chosen:
    """An output that is one of a list. `rest` is the trie of the ways in which it can go on."""

    rest: Trie
    size: int
    is_finished = False

    @classmethod
    def among(cls, choices: Iterable[Ids], size: int) -> "Chosen":
        root: Trie = {}
        for ids in choices:
            node = root
            for token in (*ids, EOS_ID):
                node = node.setdefault(token, {})
        return cls(root, size)

    def allowed(self) -> np.ndarray:
        return _only(list(self.rest), self.size)

    def after(self, token: int) -> "Chosen":
        return Chosen(self.rest[token], self.size)


@dataclasses.dataclass(frozen=True)
class Opened:
    """An output that has the token that opens each of a model's texts, and then keeps to `rest`."""

    token: int
    size: int
    rest: Constraint
    is_finished = False

    def allowed(self) -> np.ndarray:
        return _only([self.token], self.size)

    def after(self, token: int) -> Constraint:
        return self.rest


def _only(tokens: Sequence[int], size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    # An embedding table is padded, so a model can write ids that the vocabulary lacks.
    mask[[token for token in tokens if token < size]] = True
    return mask
