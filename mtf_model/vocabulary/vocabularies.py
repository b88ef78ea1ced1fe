"""Vocabularies: opening one, comparing two, and checking one against saved weights."""

import dataclasses
import functools
import hashlib
import os
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.compat import default_vocabulary
from mtf_model.compat.seqio_classes import is_seqios, seqio_class
from mtf_model.errors import UsageError
from mtf_model.system import confinement, hub, storage
from mtf_model.system.text import no_such_file
from mtf_model.vocabulary import byte_level, tokenizer_settings
from mtf_model.vocabulary.plain import ByteVocabulary, SentencePieceVocabulary

EOS_ID = 1
SENTENCEPIECE_FILE = "spiece.model"
T5_EXTRA_IDS = 100
# Mesh TensorFlow rounds the rows of an embedding table up to a multiple of this, by default.
_VOCAB_DIVISOR = 128


@dataclasses.dataclass(frozen=True)
class Vocabularies:
    """A vocabulary for each side, with the methods of seqio's. They are usually the same one.

    Attributes:
        files: The paths by which a user named them, which no output may replace.
    """

    inputs: Any
    targets: Any
    files: tuple[str, ...] = dataclasses.field(default=(), compare=False, kw_only=True)

    def same_tokens_as(self, other: "Vocabularies") -> bool:
        """Whether the two agree on what each id means, extra ids aside."""
        pairs = ((self.inputs, other.inputs), (self.targets, other.targets))
        return all(ours is theirs or tokens_of(ours) == tokens_of(theirs) for ours, theirs in pairs)


def open_vocabulary(vocabulary: Any, rows: int | None = None) -> Vocabularies:
    """Opens what a user gave as a vocabulary.

    Args:
        vocabulary: A `seqio.Vocabulary`; a SentencePiece file; a folder or Hub model that has
            one; "bytes"; or a pair of these, for inputs and targets.
        rows: The rows of the model's embedding table, if it has weights already.
    """
    if isinstance(vocabulary, Vocabularies):
        return vocabulary
    if isinstance(vocabulary, tuple | list) and len(vocabulary) == 2:
        inputs, targets = (_open_one(side, rows) for side in vocabulary)
    else:
        inputs = targets = _open_one(vocabulary, rows)
    return Vocabularies(inputs, targets, files=tuple(files_named_by(vocabulary)))


def files_named_by(vocabulary: Any) -> list[str]:
    """Returns the paths that `open_vocabulary` might read for what a user gave."""
    if isinstance(vocabulary, tuple | list):
        return [path for side in vocabulary for path in files_named_by(side)]
    if type(vocabulary) is seqio_class("SentencePieceVocabulary"):
        vocabulary = vocabulary.sentencepiece_model_file
    if not isinstance(vocabulary, str | os.PathLike):
        return []
    path = storage.as_path(vocabulary)
    names = (SENTENCEPIECE_FILE, *byte_level.FILES, *tokenizer_settings.NAMES)
    return [path, *(os.path.join(path, name) for name in names)]


def _open_one(vocabulary: Any, rows: int | None) -> Any:
    if isinstance(vocabulary, str | os.PathLike):
        vocabulary = _from_name(storage.as_path(vocabulary), rows)
    elif not all(hasattr(vocabulary, name) for name in ("vocab_size", "encode", "decode")):
        raise UsageError(
            f"vocabulary={vocabulary!r} must be a seqio.Vocabulary, the path of a SentencePiece "
            "model, or 'bytes'."
        )
    eos_id, unk_id = getattr(vocabulary, "eos_id", None), getattr(vocabulary, "unk_id", None)
    if eos_id not in (EOS_ID, None) or unk_id == 0:
        raise UsageError(
            f"The vocabulary has eos_id={eos_id} and unk_id={unk_id}, but Mesh TensorFlow takes "
            "id 0 for padding and id 1 for the end of a sequence. Train it with pad_id=0, "
            "eos_id=1, unk_id=2 and bos_id=-1, as `mtf-model vocabulary` does."
        )
    return vocabulary


def _from_name(name: str, rows: int | None) -> Any:
    path = _file_in(name) if storage.is_directory(name) else name
    if name == default_vocabulary.CLOUD_PATH:
        import seqio

        return seqio.SentencePieceVocabulary(name, T5_EXTRA_IDS)
    if not storage.exists(name):
        if name == "bytes":
            return ByteVocabulary()
        if not is_hub_name(name) or name.endswith((".model", ".spm", ".vocab", ".json")):
            raise no_such_file(path)
        files = [SENTENCEPIECE_FILE, *byte_level.FILES, *tokenizer_settings.PATTERNS]
        path = _file_in(hub.download(name, files, enough=[SENTENCEPIECE_FILE]))
    if path.endswith(".json"):
        return _read_tokenizer(path)
    if not storage.exists(path):
        raise UsageError(
            f"{name} has neither {SENTENCEPIECE_FILE} nor {byte_level.TOKENIZER_FILE}. Name a "
            "model that has one, or a file."
        )
    return read_sentencepiece(path, rows)


def _read_tokenizer(path: str) -> Any:
    vocabulary = byte_level.read_byte_level(path)
    is_t5s = vocabulary.end == EOS_ID and vocabulary.tokens_around_a_text() == ([], [EOS_ID])
    if is_t5s and not vocabulary.has_the_usual_end:
        raise UsageError(
            f"{path} is a T5's tokenizer, whose ids would be renumbered here, and then not match "
            f"that model's. Give its {SENTENCEPIECE_FILE}."
        )
    return vocabulary


def _file_in(folder: str) -> str:
    path = confinement.to_read(folder, SENTENCEPIECE_FILE)
    is_byte_level = not storage.exists(path) and byte_level.is_in(folder)
    return confinement.to_read(folder, byte_level.TOKENIZER_FILE) if is_byte_level else path


def is_hub_name(name: str) -> bool:
    """Whether a path that does not exist is a Hub model's name, rather than a mistyped path."""
    folder = os.path.dirname(name)
    return hub.could_be_a_name(name) and not (folder and storage.is_directory(folder))


def read_sentencepiece(path: str, rows: int | None) -> Any:
    """Opens a SentencePiece file, with T5's extra ids if the table's rows call for them."""
    model = storage.read_bytes(path)
    try:
        size = len(sentencepiece_model_pb2.ModelProto.FromString(model).pieces)
        needs_extra_ids = rows is not None and _padded(size) != rows == _padded(size + T5_EXTRA_IDS)
        return sentencepiece(model, T5_EXTRA_IDS if needs_extra_ids else 0)
    except Exception:  # Protobuf and SentencePiece each raise their own errors.
        raise UsageError(
            f"The vocabulary {path} is not a SentencePiece model. Give the binary .model file, and "
            "not the .vocab file."
        ) from None


@functools.lru_cache(maxsize=16)
def sentencepiece(model: bytes, extra_ids: int, reverse_extra_ids: bool = True) -> Any:
    """Returns the vocabulary for a serialized model."""
    vocabulary = SentencePieceVocabulary(model, extra_ids, reverse_extra_ids)
    default_vocabulary.offer(model)
    return vocabulary


def without_extra_ids(vocabulary: Any) -> Any:
    """Returns a SentencePiece vocabulary's `ModelProto`, as it was before extra ids were added."""
    model = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.sp_model)
    del model.pieces[len(model.pieces) - vocabulary.extra_ids :]
    return model


def is_sentencepiece(vocabulary: Any) -> bool:
    return isinstance(vocabulary, SentencePieceVocabulary) or is_seqios(
        vocabulary, "SentencePieceVocabulary"
    )


def tokens_of(vocabulary: Any) -> str:
    """Returns a short text that is the same for vocabularies with the same tokens."""
    if is_sentencepiece(vocabulary):
        return _digest_of_pieces(vocabulary.sp_model, vocabulary.extra_ids)
    if isinstance(vocabulary, byte_level.ByteLevelVocabulary):
        return vocabulary.digest
    size = vocabulary.vocab_size - getattr(vocabulary, "extra_ids", 0)
    return f"{type(vocabulary).__name__} of {size}"


@functools.lru_cache(maxsize=16)
def _digest_of_pieces(model: bytes, extra_ids: int) -> str:
    pieces = [piece.piece for piece in sentencepiece_model_pb2.ModelProto.FromString(model).pieces]
    return hashlib.sha256("\n".join(pieces[: len(pieces) - extra_ids]).encode()).hexdigest()


def _padded(size: int) -> int:
    return size + -size % _VOCAB_DIVISOR
