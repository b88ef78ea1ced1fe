"""The bytes that each token adds to a text."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.errors import UsageError
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.plain import ByteVocabulary
from mtf_model.tokenizers.vocabularies import is_sentencepiece

_SPACE = "\u2581"


@dataclasses.dataclass(frozen=True, eq=False)
class Spelling:
    """A vocabulary's tokens as bytes. A special token has none.

    Attributes:
        begins_with_space: Whether encoding puts a space before a text, which decoding drops.
    """

    vocabulary: Any
    tokens: tuple[bytes, ...]
    begins_with_space: bool

    def __getitem__(self, token: int) -> bytes:
        return self.tokens[token] if token < len(self.tokens) else b""

    def text(self, ids: Iterable[int]) -> str:
        """Returns the tokens' text, with none of the tidying that a tokenizer's decoder does."""
        text = b"".join(self[token] for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if self.begins_with_space else text


@dataclasses.dataclass(frozen=True)
class _Same:
    """A key that equals only keys of the same object. seqio's vocabularies have no hash."""

    identity: int
    vocabulary: Any = dataclasses.field(compare=False)


def spelling_of(vocabulary: Any, needed_by: str) -> Spelling:
    """Returns a vocabulary's token bytes. If it has none, the error names `needed_by`."""
    try:
        return _spelling_of(_Same(id(vocabulary), vocabulary))
    except ValueError as error:
        raise UsageError(
            f"{needed_by} needs each token's bytes, and {error}. Leave it out, or use a "
            "SentencePiece model, a tokenizer.json or the vocabulary 'bytes'."
        ) from None


@functools.lru_cache(maxsize=4)
def _spelling_of(key: _Same) -> Spelling:
    vocabulary = key.vocabulary
    if is_sentencepiece(vocabulary):
        tokens = _of_pieces(vocabulary.sp_model)
    elif isinstance(vocabulary, ByteLevelVocabulary):
        tokens = _of_tokenizer_file(vocabulary)
    elif isinstance(vocabulary, ByteVocabulary) or is_seqios(vocabulary, "ByteVocabulary"):
        tokens = [b""] * 3 + [bytes([byte]) for byte in range(256)]
    else:
        raise ValueError(f"a {type(vocabulary).__name__} does not give them")
    word = next((spelled.strip() for spelled in tokens if spelled.strip().isalpha()), b"a")
    first = b"".join(tokens[token] for token in vocabulary.encode(word.decode()))
    return Spelling(vocabulary, tuple(tokens), first.startswith(b" "))


def _of_pieces(model: bytes) -> list[bytes]:
    def spelled(piece: Any) -> bytes:
        if piece.type == piece.BYTE:  # Such as <0x0A>.
            return bytes([int(piece.piece[1:-1], 16)])
        is_text = piece.type in (piece.NORMAL, piece.USER_DEFINED)
        return piece.piece.replace(_SPACE, " ").encode() if is_text else b""

    return list(map(spelled, sentencepiece_model_pb2.ModelProto.FromString(model).pieces))


def _of_tokenizer_file(vocabulary: ByteLevelVocabulary) -> list[bytes]:
    decoder = json.dumps(json.loads(vocabulary.definition)["decoder"])
    if '"ByteLevel"' in decoder or '"ByteFallback"' in decoder:
        return _of_byte_tokens(vocabulary)
    # Each token is whole characters. A decoder drops the space of only the first.
    (first, *_), tokens = vocabulary.encode("a"), range(vocabulary.vocab_size)
    start = vocabulary.decode([first])
    texts = vocabulary.decode_all([[first, token] for token in tokens])
    return [text.removeprefix(start).encode() for text in texts]


def _of_byte_tokens(vocabulary: ByteLevelVocabulary) -> list[bytes]:
    import llguidance

    table = llguidance.LLTokenizer(vocabulary.definition, eos_token=vocabulary.end, slices=[])

    def spelled(token: int) -> bytes:
        is_text = token < table.vocab_size and not table.is_special_token(token)
        return table.decode_bytes([token]) if is_text else b""

    return [b"", *map(spelled, vocabulary.original_ids.tolist())]
