"""Any `tokenizer.json`, such as GPT-2's byte-level BPE, as a seqio vocabulary.

Mesh TensorFlow takes id 0 for padding and id 1 for the end of a text, and in GPT-2 those are "!"
and '"'. So the end-of-text token becomes 1, and the others follow from 2, in their own order.
"""

import functools
import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from mtf_model.compat.seqio_classes import counts_as
from mtf_model.errors import UsageError
from mtf_model.plan import limits
from mtf_model.system import confinement, storage
from mtf_model.vocabulary.plain import up_to_the_end
from mtf_model.vocabulary.tokenizer_settings import TokenizerSettings

TOKENIZER_FILE = "tokenizer.json"
_OLDER_FILES = ("vocab.json", "merges.txt")
FILES = (TOKENIZER_FILE, *_OLDER_FILES)
END_OF_TEXT = "<|endoftext|>"


@counts_as("Vocabulary")
class ByteLevelVocabulary:
    """Tokenizes as a `tokenizer.json` does. `extra_ids` are a model's rows that have no token.

    Attributes:
        definition: The text of that file.
        end: The tokenizer's own id for the token that ends a text. By default, END_OF_TEXT's.
        settings: The files that came with it.
        original_ids: For each of our ids from 1, the tokenizer's own.
        our_ids: For each of the tokenizer's own ids, ours.
    """

    pad_id, eos_id, unk_id = 0, 1, None

    def __init__(
        self,
        definition: str,
        extra_ids: int = 0,
        end: int | None = None,
        settings: TokenizerSettings | None = None,
    ) -> None:
        self.definition, self.extra_ids = definition, extra_ids
        self.settings = settings or TokenizerSettings()
        self._tokenizer, tokens = _parsed(definition)
        self.vocab_size = tokens + 1 + extra_ids
        usual = self._tokenizer.token_to_id(END_OF_TEXT)
        self.end = usual if end is None else end
        if self.end is None:
            raise ValueError(
                f"it has no {END_OF_TEXT}, and no generation_config.json or tokenizer_config.json "
                "beside it names another end token"
            )
        self.has_the_usual_end = self.end == usual
        others = np.delete(np.arange(self.vocab_size - 1), self.end)
        self.original_ids = np.array([self.end, *others])
        self.our_ids = np.argsort(self.original_ids) + 1
        self._starts = self.tokens_around_a_text()[0]

    def token(self, our_id: int) -> str:
        return str(self._tokenizer.id_to_token(int(self.original_ids[our_id - 1])))

    def tokens_around_a_text(self) -> tuple[list[int], list[int]]:
        """Returns the ids that transformers would put before a text, and after it."""
        encoding = self._tokenizer.encode("a")
        ids, is_added = self.our_ids[encoding.ids].tolist(), encoding.special_tokens_mask
        first = [*is_added, 0].index(0)
        return ids[:first], ids[first + is_added.count(0) :]

    def starting_texts_with(self, ids: list[int]) -> str:
        """Returns a definition that puts these of our ids before each text, and nothing after."""
        import tokenizers

        special = [(self.token(n), int(self.original_ids[n - 1])) for n in ids]
        starts = [text for text, _ in special]
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*starts, "$A"], pair=[*starts, "$A", *starts, "$B"], special_tokens=special
        )
        return str(tokenizer.to_str())

    def encode(self, text: str) -> list[int]:
        """Returns a text's ids. A start token that opens it is left out, lest it be read twice."""
        return self._our_ids(self._tokenizer.encode(text, add_special_tokens=False))

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return list(map(self._our_ids, encodings))

    def _our_ids(self, encoding: Any) -> list[int]:
        ids: list[int] = self.our_ids[encoding.ids].tolist()
        return ids[1:] if ids[:1] == self._starts else ids

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode(self._their_ids(ids)))

    def decode_all(self, rows: list[list[int]]) -> list[str]:
        return list(self._tokenizer.decode_batch([self._their_ids(ids) for ids in rows]))

    def _their_ids(self, ids: Iterable[int]) -> list[int]:
        kept = [i - 1 for i in up_to_the_end(ids, self.eos_id) if i > 1]
        return self.original_ids[kept].tolist()

    def encode_tf(self, text: Any) -> Any:
        def encode(value: bytes) -> np.ndarray:
            return np.array(self.encode(value.decode(errors="replace")), np.int32)

        def one(value: Any) -> Any:
            return tf.ensure_shape(tf.numpy_function(encode, [value], tf.int32, False), [None])

        text = tf.convert_to_tensor(text)
        if text.shape.rank == 0:
            return one(text)
        return tf.map_fn(one, text, fn_output_signature=tf.RaggedTensorSpec([None], tf.int32, 0))

    def decode_tf(self, ids: Any) -> Any:
        ids = tf.convert_to_tensor(ids)

        def decode(rows: np.ndarray) -> np.ndarray:
            texts = [self.decode(row).encode() for row in rows.reshape(-1, rows.shape[-1])]
            return np.array(texts, object).reshape(rows.shape[:-1])

        return tf.ensure_shape(tf.numpy_function(decode, [ids], tf.string, False), ids.shape[:-1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByteLevelVocabulary):
            return False
        return (self.digest, self.extra_ids) == (other.digest, other.extra_ids)

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def digest(self) -> str:
        """A hash that is the same for tokenizers with the same tokens, however written."""
        tokens = repr(sorted(self._tokenizer.get_vocab().items()))
        return hashlib.sha256((tokens + self.numbering).encode()).hexdigest()

    @property
    def numbering(self) -> str:
        """A text that tells apart the ways in which one tokenizer's ids may be mapped to ours."""
        return "" if self.has_the_usual_end else f"/{self.end}"


def read_byte_level(
    path: str,
    rows: int | None = None,
    settings: TokenizerSettings | None = None,
    end: int | None = None,
) -> ByteLevelVocabulary:
    """Opens a `tokenizer.json`.

    Args:
        path: The file.
        rows: The tokens that a model has rows for, if it has weights already.
        settings: Those that a model directory saved. Without them, the files beside it are read.
        end: The `end` that was saved with those.
    """
    is_new = settings is None
    if settings is None:
        folder, name = os.path.split(path)
        has_them = name == TOKENIZER_FILE
        settings = TokenizerSettings.in_folder(folder or ".") if has_them else TokenizerSettings()
    try:
        definition = _definition(path)
        if is_new:
            definition = _with_added_tokens(definition, settings)
            end = _end_of(definition, settings)
        vocabulary = byte_level(definition, 0, end, settings)
    except UsageError:
        raise
    except Exception as error:  # The library raises plain Exceptions.
        raise UsageError(
            f"{path} cannot be used as a tokenizer: {error}. Give a Hugging Face model's folder or "
            "name, such as openai-community/gpt2, or a SentencePiece model."
        ) from None
    extra_ids = 0 if rows is None else rows + 1 - vocabulary.vocab_size
    if extra_ids < 0:
        raise UsageError(
            f"{path} has {vocabulary.vocab_size - 1:,} tokens, and the model only {rows:,}. Use "
            "the tokenizer that it was trained with."
        )
    return byte_level(definition, extra_ids, end, settings)


def is_in(folder: str) -> bool:
    """Whether a folder has a tokenizer, in either of the forms that Hugging Face saves."""
    return any(storage.exists(os.path.join(folder, name)) for name in FILES[:2])


@functools.lru_cache(maxsize=4)
def byte_level(
    definition: str,
    extra_ids: int,
    end: int | None = None,
    settings: TokenizerSettings | None = None,
) -> ByteLevelVocabulary:
    return ByteLevelVocabulary(definition, extra_ids, end, settings)


@functools.lru_cache(maxsize=4)
def _parsed(definition: str) -> tuple[Any, int]:
    """Returns the tokenizer, and one more than its highest id."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    if size > limits.VOCABULARY.most:
        raise ValueError(f"it has an id above the limit of {limits.VOCABULARY.most:,}")
    return tokenizer, size


def _with_added_tokens(definition: str, settings: TokenizerSettings) -> str:
    """Adds the tokens that only the files beside the tokenizer have, as transformers does."""
    import tokenizers

    known, _ = _parsed(definition)
    added = sorted(settings.added_tokens.items())
    if not (lacking := [(n, t) for n, t in added if known.token_to_id(t["content"]) is None]):
        return definition
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    for number, token in lacking:
        tokenizer.add_tokens([tokenizers.AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"its added token {token['content']!r} cannot have the id {number}")
    return str(tokenizer.to_str())


def _end_of(definition: str, settings: TokenizerSettings) -> int | None:
    """Returns the tokenizer's own end token if decoding stops at it, or else another that does."""
    tokenizer, size = _parsed(definition)
    own = tokenizer.token_to_id(settings.eos_token) if settings.eos_token else None
    stops = settings.ids("eos_token_id", size)
    return own if own in stops or not stops else stops[0]


def _definition(path: str) -> str:
    if storage.exists(path):
        return storage.read_bytes(path).decode("utf-8-sig")
    import tokenizers

    older = tokenizers.ByteLevelBPETokenizer(
        *(confinement.to_read(os.path.dirname(path), n) for n in _OLDER_FILES)
    )
    older.add_special_tokens([END_OF_TEXT])
    return str(older.to_str())
