"""A corpus's documents as one stream of token ids, which is tokenized as it is read."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtf_model.data.corpus.blocks import Block, Documents, Ids, Part
from mtf_model.data.corpus.corpus import Corpus
from mtf_model.data.corpus.shards import Shard
from mtf_model.data.holdout import Holdout
from mtf_model.errors import UsageError
from mtf_model.tokenizers.batched import encode_joined
from mtf_model.tokenizers.token_ids import our_ids
from mtf_model.tokenizers.vocabularies import EOS_ID

# A block's texts are tokenized in groups of about this size. Changing it changes saved positions.
_GROUP_BYTES = 2**16
_EMPTY_EPOCHS_OF_A_LANE = 32
_SHORTEST_PACKED_ROW, _ROWS_COMPARED = 128, 256
_NOTHING = Ids(np.zeros(0, np.int32), np.zeros(0, np.int64))


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns a split's documents into our ids, and leaves out those of the other split.

    Attributes:
        ends_documents: Whether an end-of-sequence token follows each document, or none is left.
        is_held_out: Whether to keep the documents that `holdout` takes, or the others.
    """

    vocabulary: Any
    ends_documents: bool
    holdout: Holdout | None = None
    is_held_out: bool = False
    _is_packed_by_name: dict[str, bool] = dataclasses.field(default_factory=dict, compare=False)

    def __call__(self, documents: Documents, shard: Shard) -> Ids:
        if isinstance(documents, list):
            texts = [text for text in documents if self._keeps(text)]
            found = Ids(*encode_joined(self.vocabulary, texts)) if texts else _NOTHING
            has_ends = False
        else:
            found = Ids(our_ids(self.vocabulary, shard.name, documents.ids), documents.lengths)
            # Id 0 only pads. Rows that were packed already have their own ends.
            is_kept = found.ids > (0 if self.ends_documents else EOS_ID)
            has_ends = self.ends_documents and (EOS_ID in found.ids or self._is_packed(shard))
            if self.holdout and self.holdout.share:
                rows = np.split(found.ids, np.cumsum(found.lengths)[:-1])
                keys = (row[row > EOS_ID].astype("<i4").tobytes().hex() for row in rows)
                is_kept &= np.repeat(list(map(self._keeps, keys)), found.lengths)
            found = _only(found, is_kept)
        ids, lengths = found.ids, found.lengths[found.lengths > 0]
        if self.ends_documents and not has_ends:
            return Ids(np.insert(ids, np.cumsum(lengths), EOS_ID), lengths + 1)
        return Ids(ids, lengths)

    def _is_packed(self, shard: Shard) -> bool:
        """Whether a shard's first rows all have one length, but for a shorter last one.

        Packed rows of books may have no end-of-sequence token to tell them by.
        """
        if shard.name not in self._is_packed_by_name:
            block = next(shard.blocks(Part()))
            rows, sizes = block.read(np.arange(len(block.sizes))[:_ROWS_COMPARED]), np.zeros(0)
            if isinstance(rows, Ids):
                sizes = _only(rows, our_ids(self.vocabulary, shard.name, rows.ids) > 0).lengths
            longest = (sizes := sizes[sizes > 0]).max(initial=_SHORTEST_PACKED_ROW)
            is_full = sizes == longest
            self._is_packed_by_name[shard.name] = bool(is_full.sum() > 1 and is_full[:-1].all())
        return self._is_packed_by_name[shard.name]

    def _keeps(self, key: str) -> bool:
        holdout = self.holdout
        return not (holdout and holdout.share) or holdout.holds_out(key) == self.is_held_out


def _only(documents: Ids, is_kept: np.ndarray) -> Ids:
    dropped = np.searchsorted(np.flatnonzero(~is_kept), np.cumsum(documents.lengths))
    return Ids(documents.ids[is_kept], documents.lengths - np.diff(dropped, prepend=0))


def groups_of(block: Block, order: np.ndarray) -> list[np.ndarray]:
    """Cuts some places of a block's documents into runs that are worth one call of a tokenizer."""
    numbers = np.cumsum(block.sizes[order]) // _GROUP_BYTES
    return np.split(order, np.flatnonzero(np.diff(numbers)) + 1) if len(order) else []


class TokenStream:
    """One lane's tokens.

    Args:
        lane: Its number, and the number of lanes.
        seed: Shuffles the shards of each epoch, and the documents of each block. None does not.
        state: What `state` gave: the epoch, the shard's place in it, the block's start, the group,
            and the tokens that were taken of that.
        is_endless: False ends it after one epoch.
    """

    def __init__(
        self,
        corpus: Corpus,
        encode: Encoder,
        lane: tuple[int, int] = (0, 1),
        seed: int | None = None,
        state: Sequence[int] = (0, 0, 0, 0, 0),
        is_endless: bool = False,
    ) -> None:
        self._corpus, self._encode, self._lane, self._seed = corpus, encode, lane, seed
        *place, self._taken = state
        self._place = tuple(place)
        self._groups = self._groups_from(self._place, is_endless)
        self._ids, self._ends = _NOTHING

    def state(self) -> list[int]:
        return [*self._place, self._taken]

    def take(self, count: int) -> np.ndarray:
        """Returns the next tokens, across the ends of documents. Only the last call gets fewer."""
        runs = [_NOTHING.ids]
        while count and self._has_more():
            runs.append(self._ids[self._taken : self._taken + count])
            self._taken, count = self._taken + len(runs[-1]), count - len(runs[-1])
        return np.concatenate(runs)

    def take_of_a_document(self, most: int) -> np.ndarray:
        if not self._has_more():
            return _NOTHING.ids
        end = int(self._ends[np.searchsorted(self._ends, self._taken, "right")])
        return self.take(min(most, end - self._taken))

    def _has_more(self) -> bool:
        while self._taken >= len(self._ids):
            if (group := next(self._groups, None)) is None:
                return False
            place, (self._ids, lengths) = group
            self._taken = self._taken if place == self._place else 0
            self._place, self._ends = place, np.cumsum(lengths)
        return True

    def _groups_from(
        self, saved: tuple[int, ...], is_endless: bool
    ) -> Iterator[tuple[tuple[int, ...], Ids]]:
        (index, count), corpus, fruitful = self._lane, self._corpus, saved[0]
        for epoch in itertools.count(saved[0]) if is_endless else [0]:
            # A lane takes each span in turn, so one that has little text is not read more often.
            order = self._order(len(corpus.shards), epoch)
            for number, shard, part in corpus.span((index + epoch) % count, count, order):
                if (epoch, number) < saved[:2]:
                    continue
                start = saved[2] if (epoch, number) == saved[:2] else 0
                for block in shard.blocks(part._replace(start=start)):
                    places = self._order(len(block.sizes), epoch, number, block.start)
                    for group, each in enumerate(groups_of(block, places)):
                        if (place := (epoch, number, block.start, group)) >= saved:
                            found = self._encode(block.read(each), shard)
                            fruitful = epoch if len(found.ids) else fruitful
                            yield place, found
            if epoch > fruitful + _EMPTY_EPOCHS_OF_A_LANE * count:
                raise UsageError(
                    f"{corpus.name} gives no tokens to train on. Check its text, and any "
                    "validation_share."
                )

    def _order(self, count: int, *place: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        return np.random.default_rng([self._seed, len(place), *place]).permutation(count)
