"""The vocabularies of a model directory, which encode and decode without loading seqio.

Each gives the same ids and text as seqio's class of the same name. For all else, such as tokenizing
inside a TensorFlow graph, it makes an instance of that class and passes the request on.
"""

import copy
import functools
import re
from collections.abc import Iterable
from typing import Any, Self

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from mtf_model.compat.seqio_classes import counts_as
from mtf_model.io import storage
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SENTINEL = re.compile(r"<extra_id_(\d{1,9})>")


class _PlainVocabulary:
    pad_id = 0
    settings = TokenizerSettings()

    def with_settings(self, settings: TokenizerSettings) -> Self:
        """Returns a copy that keeps the files that came with its model."""
        if settings == self.settings:
            return self
        other = copy.copy(self)
        other.settings = settings
        return other

    @functools.cached_property
    def as_seqio(self) -> Any:
        import seqio

        return self._make_seqios(seqio)

    def _make_seqios(self, seqio: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "as_seqio":
            raise AttributeError(name)
        return getattr(self.as_seqio, name)


@counts_as("SentencePieceVocabulary")
class SentencePieceVocabulary(_PlainVocabulary):
    """A serialized SentencePiece model, with `extra_ids` sentinels after its own pieces."""

    def __init__(self, model: bytes, extra_ids: int, reverse_extra_ids: bool) -> None:
        self._model, self._reverse_extra_ids = model, reverse_extra_ids
        self.extra_ids = extra_ids
        extended = sentencepiece_model_pb2.ModelProto.FromString(model)
        add_extra_ids(extended, extra_ids, reverse_extra_ids)
        self.sp_model: bytes = extended.SerializeToString()
        self.tokenizer = sentencepiece.SentencePieceProcessor()
        self.tokenizer.LoadFromSerializedProto(self.sp_model)
        self.vocab_size: int = self.tokenizer.GetPieceSize()
        self.eos_id: int = self.tokenizer.eos_id()
        self.unk_id: int = self.tokenizer.unk_id()

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.EncodeAsIds(text))

    def decode(self, ids: Iterable[int]) -> str:
        # An embedding table is padded, so a model can write ids that have no piece.
        known = [i if i < self.vocab_size else self.unk_id for i in up_to_the_end(ids, self.eos_id)]
        return str(self.tokenizer.DecodeIds(known))

    def _make_seqios(self, seqio: Any) -> Any:
        # seqio caches models by path, so a file that was replaced would keep its old tokens.
        return seqio.SentencePieceVocabulary(
            storage.in_memory(self._model),
            self.extra_ids,
            reverse_extra_ids=self._reverse_extra_ids,
        )


@counts_as("ByteVocabulary")
class ByteVocabulary(_PlainVocabulary):
    """Each byte of UTF-8 is a token, after the three special ones."""

    eos_id, unk_id = 1, 2
    _BYTES = range(3, 3 + 256)

    def __init__(self, extra_ids: int = 0) -> None:
        self.extra_ids = extra_ids
        self.vocab_size = self._BYTES.stop + extra_ids

    def encode(self, text: str) -> list[int]:
        return [self._BYTES[byte] for byte in text.encode()]

    def decode(self, ids: Iterable[int]) -> str:
        kept = [i - self._BYTES.start for i in up_to_the_end(ids, self.eos_id) if i in self._BYTES]
        return bytes(kept).decode(errors="ignore")

    def _make_seqios(self, seqio: Any) -> Any:
        return seqio.ByteVocabulary(self.extra_ids)


def for_seqio(vocabulary: Any) -> Any:
    """Returns the vocabulary to put in a seqio task: seqio's own, where it has one."""
    return vocabulary.as_seqio if isinstance(vocabulary, _PlainVocabulary) else vocabulary


def add_extra_ids(model: Any, count: int, reverse: bool = True) -> None:
    """Adds sentinels to a `ModelProto` as seqio does. By default the last id is the first."""
    for number in reversed(range(count)) if reverse else range(count):
        model.pieces.add(
            piece=f"▁<extra_id_{number}>", score=0.0, type=model.SentencePiece.USER_DEFINED
        )


def with_sentinels_apart(vocabulary: Any, text: str) -> str:
    """Puts a space before each sentinel that lacks one, since SentencePiece finds no others."""

    def apart(found: re.Match[str]) -> str:
        pieces = vocabulary.tokenizer
        is_joined = text[found.start() - 1 : found.start()] not in ("", " ")
        is_known = not pieces.IsUnknown(pieces.PieceToId(SPACE + found[0]))
        return f" {found[0]}" if is_joined and is_known else found[0]

    return SENTINEL.sub(apart, text) if "<extra_id_" in text else text


def up_to_the_end(ids: Iterable[int], eos_id: int) -> list[int]:
    """Returns the ids as far as the first end-of-sequence token, that one included."""
    kept = [int(i) for i in ids]
    return kept[: kept.index(eos_id) + 1] if eos_id in kept else kept
