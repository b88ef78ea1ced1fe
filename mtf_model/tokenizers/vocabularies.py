"""Vocabularies: opening one, comparing two, and checking one against saved weights."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.compat import t5_repairs
from mtf_model.compat.seqio_classes import is_seqios, seqio_class
from mtf_model.errors import UsageError
from mtf_model.io import hub, path_guards, storage
from mtf_model.io.text import no_such_file
from mtf_model.tokenizers import (
    byte_level,
    fairseq,
    marian,
    pegasus,
    t5_tokenizers,
    tokenizer_settings,
)
from mtf_model.tokenizers.language_codes import NO_LANGUAGES, LanguagePair
from mtf_model.tokenizers.plain import SENTINEL, ByteVocabulary, SentencePieceVocabulary
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings

EOS_ID = 1
SENTENCEPIECE_FILE = "spiece.model"
T5_EXTRA_IDS = 100
_BYT5_EXTRA_IDS = 125
# The files of every kind of tokenizer that `read_folder` opens.
FILES = (
    *(SENTENCEPIECE_FILE, fairseq.MODEL_FILE),
    *(*byte_level.FILES, *marian.FILES, *tokenizer_settings.PATTERNS),
)
# Mesh TensorFlow rounds the rows of an embedding table up to a multiple of this, by default.
_VOCAB_DIVISOR = 128


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    """What a model's tokens depend on, besides its vocabulary.

    Attributes:
        is_lm: Whether it is a plain language model, which reads a prompt with no end token.
        reads_start_token: Whether its decoder reads a start token unasked, before every example.
        end_tokens: The tokens at which its decoding stops, besides `EOS_ID`.
        is_chat_tuned: Whether a run here has trained it, or is about to, on conversations.
        is_verbatim: Whether it was last trained on pairs with its chat template turned off.
        start_token: The token that its decoder starts from.
        first_token: The token that its outputs are forced to begin with, if any.
        languages: Those of a text that names none, as in an export.
    """

    is_lm: bool = False
    reads_start_token: bool = True
    end_tokens: tuple[int, ...] = ()
    is_chat_tuned: bool = False
    is_verbatim: bool = False
    start_token: int = 0
    first_token: int | None = None
    languages: LanguagePair = NO_LANGUAGES


@dataclasses.dataclass(frozen=True)
class Vocabularies:
    """A vocabulary for each side, with the methods of seqio's. They are usually the same one.

    Attributes:
        files: The paths by which a user named them, which no output may replace.
        model: The traits of the model that reads their tokens. A `ModelSpec` fills them in.
    """

    inputs: Any
    targets: Any
    files: tuple[str, ...] = dataclasses.field(default=(), compare=False, kw_only=True)
    model: ModelTraits = dataclasses.field(default=ModelTraits(), compare=False, kw_only=True)

    @property
    def is_shared(self) -> bool:
        """Whether one file serves both sides. Marian's have the same tokens, but cut text apart."""
        sides = (self.inputs, self.targets)
        kind = byte_level.ByteLevelVocabulary
        one, other = ((tokens_of(v), isinstance(v, kind) and v.definition) for v in sides)
        return one == other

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
        first, second = (_open_one(side, rows) for side in vocabulary)
    else:
        first = second = _open_one(vocabulary, rows)
    inputs, targets = first.inputs, second.targets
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
    return [path, *(os.path.join(path, name) for name in FILES if "*" not in name)]


def both_sides(vocabulary: Any) -> Vocabularies:
    is_pair = isinstance(vocabulary, Vocabularies)
    return vocabulary if is_pair else Vocabularies(vocabulary, vocabulary)


def _open_one(vocabulary: Any, rows: int | None) -> Vocabularies:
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
    return both_sides(vocabulary)


def _from_name(name: str, rows: int | None) -> Any:
    if name == t5_repairs.CLOUD_PATH:
        import seqio

        return seqio.SentencePieceVocabulary(name, T5_EXTRA_IDS)
    path = name
    if not storage.exists(name):
        if name == "bytes":
            return ByteVocabulary()
        if not is_hub_name(name) or name.endswith((".model", ".spm", ".vocab", ".json")):
            raise no_such_file(path)
        path = hub.download(name, FILES, enough=[SENTENCEPIECE_FILE])
    if not storage.is_directory(path):
        if not path.endswith(".json"):
            return read_sentencepiece(path, rows)
        plain = _as_sentencepiece(t5_tokenizers.read_if_there(path), TokenizerSettings(), rows)
        return plain or byte_level.read_byte_level(path)
    # A model directory has as many rows as suit its mesh, so a tokenizer.json is not told them.
    settings = TokenizerSettings.in_folder(path).without_search()
    found = read_folder(path, rows, settings, is_the_models=False)
    if found is None:
        raise UsageError(
            f"{name} has neither {SENTENCEPIECE_FILE} nor {byte_level.TOKENIZER_FILE}. Name a "
            "model that has one, or a file."
        )
    return found


def read_folder(
    folder: str, rows: int | None, settings: TokenizerSettings, is_the_models: bool = True
) -> Any:
    """Returns the vocabulary in a Hugging Face folder, `Vocabularies` if it has two, or None.

    Args:
        folder: The folder.
        rows: The rows of the model's embedding table, if it has weights already.
        settings: The folder's.
        is_the_models: Whether those weights are the folder's own.
    """
    own_rows = rows if is_the_models else None
    if marian.is_in(folder):
        return Vocabularies(*marian.read_sides(folder, own_rows, settings))
    if own := read_by_class(folder, own_rows, settings):
        return own
    kept = settings.about_decoding() if is_the_models else TokenizerSettings()
    if settings.tokenizer_class == "ByT5Tokenizer":
        return _bytes(folder, rows, settings).with_settings(kept)

    pieces, path = (
        path_guards.to_read(folder, name)
        for name in (SENTENCEPIECE_FILE, byte_level.TOKENIZER_FILE)
    )
    has_pieces, has_t5s_ids = storage.exists(pieces), t5_tokenizers.has_t5s_ids(settings)
    definition = t5_tokenizers.read_if_there(path) if has_t5s_ids else {}
    if not has_pieces:
        if plain := _as_sentencepiece(definition, settings, rows):
            return plain.with_settings(kept)
        is_there = byte_level.is_in(folder)
        return byte_level.read_byte_level(path, own_rows, settings) if is_there else None

    extra_ids = settings.fields_of(TOKENIZER_CONFIG).get("extra_ids")
    plain = read_sentencepiece(pieces, rows, extra_ids)
    proto = sentencepiece_model_pb2.ModelProto.FromString(plain.sp_model)
    has_added = t5_tokenizers.lacks_any(proto, t5_tokenizers.added_texts(definition, settings))
    if has_t5s_ids and not has_added:
        return plain.with_settings(kept)
    if storage.exists(path):
        return byte_level.read_byte_level(path, own_rows, settings)
    whole = read_sentencepiece(pieces, rows or sys.maxsize, extra_ids)
    proto = sentencepiece_model_pb2.ModelProto.FromString(whole.sp_model)
    read = functools.partial(t5_tokenizers.as_definition, whole, proto)
    return byte_level.from_definition(read, pieces, own_rows, settings)


def read_by_class(
    folder: str, rows: int | None, settings: TokenizerSettings
) -> byte_level.ByteLevelVocabulary | None:
    """Returns a folder's vocabulary if its class in transformers decides more than its files do."""
    for kind in (fairseq, pegasus):
        if kind.is_in(folder, settings):
            read = functools.partial(kind.read_definition, folder, settings)
            return byte_level.from_definition(read, folder, rows, settings)
    return None


def _as_sentencepiece(
    definition: dict[str, Any], settings: TokenizerSettings, rows: int | None
) -> Any:
    """Returns a parsed `tokenizer.json` as a SentencePiece vocabulary, if it is a plain T5's."""
    added = t5_tokenizers.added_texts(definition, settings)
    if not (found := t5_tokenizers.as_sentencepiece(definition, added)):
        return None
    model, extra_ids = found
    size = len(definition["model"]["vocab"])
    with contextlib.suppress(RuntimeError):  # SentencePiece refuses an empty or a repeated piece.
        return sentencepiece(model, extra_ids if rows is None or size <= rows else 0)
    return None


def _bytes(folder: str, rows: int | None, settings: TokenizerSettings) -> ByteVocabulary:
    added = t5_tokenizers.added_texts({}, settings) - {"<pad>", "</s>", "<unk>"}
    if others := sorted(text for text in added if not SENTINEL.fullmatch(text)):
        raise UsageError(
            f"{folder} adds the token {others[0]!r} to ByT5's bytes, which is not implemented. "
            "Choose a model without added tokens."
        )
    spare = _BYT5_EXTRA_IDS if rows is None else rows - ByteVocabulary().vocab_size
    return ByteVocabulary(min(max(spare, 0), _BYT5_EXTRA_IDS))


def is_hub_name(name: str) -> bool:
    """Whether a path that does not exist is a Hub model's name, rather than a mistyped path."""
    folder = os.path.dirname(name)
    return hub.could_be_a_name(name) and not (folder and storage.is_directory(folder))


def read_sentencepiece(path: str, rows: int | None, extra_ids: int | None = None) -> Any:
    """Opens a SentencePiece file, with extra ids if the table's rows call for them.

    `extra_ids` is their number, if a tokenizer's config gives it. Otherwise it is T5's.
    """
    model = storage.read_bytes(path)
    try:
        pieces = sentencepiece_model_pb2.ModelProto.FromString(model).pieces
        if extra_ids is None:
            extra_ids = 0 if rows == _padded(len(pieces)) else T5_EXTRA_IDS
        has_room = rows is not None and rows >= len(pieces) + extra_ids
        has_its_own = has_room and any(piece.piece.endswith("<extra_id_0>") for piece in pieces)
        return sentencepiece(model, extra_ids if has_room and not has_its_own else 0)
    except Exception:  # Protobuf and SentencePiece each raise their own errors.
        raise UsageError(
            f"The vocabulary {path} is not a SentencePiece model. Give the binary .model file, and "
            "not the .vocab file."
        ) from None


@functools.lru_cache(maxsize=16)
def sentencepiece(model: bytes, extra_ids: int, reverse_extra_ids: bool = True) -> Any:
    """Returns the vocabulary for a serialized model."""
    vocabulary = SentencePieceVocabulary(model, extra_ids, reverse_extra_ids)
    t5_repairs.offer(model)
    return vocabulary


def without_extra_ids(vocabulary: Any) -> Any:
    """Returns a SentencePiece vocabulary's `ModelProto`, as it was before extra ids were added."""
    model = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.sp_model)
    del model.pieces[len(model.pieces) - vocabulary.extra_ids :]
    return model


def with_pieces(vocabulary: Any, model: Any) -> Any:
    """Returns the vocabulary of a `ModelProto`, with the extra ids of another vocabulary."""
    last = vocabulary.tokenizer.id_to_piece(vocabulary.vocab_size - 1)
    reverse = vocabulary.extra_ids < 2 or last.endswith("<extra_id_0>")
    return sentencepiece(model.SerializeToString(), vocabulary.extra_ids, reverse)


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
