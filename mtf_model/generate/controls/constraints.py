"""The constraints that need no grammar. Each is a value that says which tokens may come next."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from mtf_model.generate.engine import Constraint
from mtf_model.tokenizers.vocabularies import EOS_ID

Ids = tuple[int, ...]
Trie = dict[int, "Trie"]


@dataclasses.dataclass(frozen=True)
class Stops:
    """The texts that end an output.

    A special token decodes to no text. So each one that a stop text holds gets a mark, which is a
    private-use character that stands for it both in `texts` and in what `marked_text` returns.

    Attributes:
        decode: Returns the text that some ids add after other text.
    """

    texts: tuple[str, ...]
    marks: Mapping[int, str]
    decode: Callable[[Sequence[int]], str]

    def are_reached(self, ids: Ids) -> bool:
        reach = max(len(text.encode()) for text in self.texts)  # A token has at least one byte.
        tail = self.marked_text(ids[-reach:], self.decode)
        return any(text in tail for text in self.texts)

    def marked_text(self, ids: Sequence[int], decode_first: Callable[[Sequence[int]], str]) -> str:
        """Returns the ids' text with its marks. `decode_first` decodes what precedes them all."""
        places = [place for place, token in enumerate(ids) if token in self.marks]
        text = decode_first(ids[: places[0]] if places else ids)
        for start, end in itertools.pairwise([*places, len(ids)]):
            text += self.marks[ids[start]] + self.decode(ids[start + 1 : end])
        return text

    def without_marks(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self.marks.values())))


@dataclasses.dataclass(frozen=True)
class Rules:
    """transformers' rules for the next token, which follow from the tokens so far.

    Attributes:
        size: The tokens in the vocabulary.
        prefix: The tokens that an output begins with. They do not count as new.
        min_length: The fewest tokens that the decoder must have read before the end token.
        bad_words: For the tokens of each word but its last, the tokens that would complete a word.
    """

    size: int
    prefix: Ids
    min_new_tokens: int
    min_length: int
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
        if self._new_tokens < rules.min_new_tokens or len(self.history) < rules.min_length:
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
