"""GPT-2's byte-level BPE as a seqio vocabulary.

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
from mtf_model.system import confinement, storage
from mtf_model.vocabulary.plain import up_to_the_end

TOKENIZER_FILE = "tokenizer.json"
_OLDER_FILES = ("vocab.json", "merges.txt")
FILES = (TOKENIZER_FILE, *_OLDER_FILES)
END_OF_TEXT = "<|endoftext|>"


@counts_as("Vocabulary")
class ByteLevelVocabulary:
    """Tokenizes as a `tokenizer.json` does. `extra_ids` are a model's rows that have no token.

    Attributes:
        definition: The text of that file.
        original_ids: For each of our ids from 1, the tokenizer's own.
    """

    pad_id, eos_id, unk_id = 0, 1, None

    def __init__(self, definition: str, extra_ids: int = 0) -> None:
        import tokenizers

        self.definition, self.extra_ids = definition, extra_ids
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        end = self._tokenizer.token_to_id(END_OF_TEXT)
        if end is None:
            raise ValueError(f"it has no {END_OF_TEXT} token")
        self.original_ids = np.array([end, *np.delete(np.arange(self.vocab_size - 1), end)])
        self._our_ids = np.argsort(self.original_ids) + 1

    @property
    def vocab_size(self) -> int:
        return int(self._tokenizer.get_vocab_size()) + 1 + self.extra_ids

    def encode(self, text: str) -> list[int]:
        return self._our_ids[self._tokenizer.encode(text, add_special_tokens=False).ids].tolist()

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [self._our_ids[encoding.ids].tolist() for encoding in encodings]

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
        return hashlib.sha256(
            repr(sorted(self._tokenizer.get_vocab().items())).encode()
        ).hexdigest()


def read_byte_level(path: str, rows: int | None = None) -> ByteLevelVocabulary:
    """Opens a `tokenizer.json`, for a model that has `rows` tokens of its own if that is given."""
    try:
        vocabulary = byte_level(_definition(path), 0)
    except UsageError:
        raise
    except Exception as error:  # The library raises plain Exceptions.
        raise UsageError(
            f"{path} is not a GPT-2 tokenizer: {error}. Give a tokenizer.json such as "
            "openai-community/gpt2's, or a SentencePiece model."
        ) from None
    extra_ids = 0 if rows is None else rows + 1 - vocabulary.vocab_size
    if extra_ids < 0:
        raise UsageError(
            f"{path} has {vocabulary.vocab_size - 1:,} tokens, and the model only {rows:,}. Use "
            "the tokenizer that it was trained with."
        )
    return byte_level(vocabulary.definition, extra_ids)


def is_in(folder: str) -> bool:
    """Whether a folder has a tokenizer, in either of the forms that Hugging Face saves."""
    return any(storage.exists(os.path.join(folder, name)) for name in FILES[:2])


@functools.lru_cache(maxsize=4)
def byte_level(definition: str, extra_ids: int) -> ByteLevelVocabulary:
    return ByteLevelVocabulary(definition, extra_ids)


def _definition(path: str) -> str:
    if storage.exists(path):
        return storage.read_bytes(path).decode("utf-8-sig")
    import tokenizers

    older = tokenizers.ByteLevelBPETokenizer(
        *(confinement.to_read(os.path.dirname(path), n) for n in _OLDER_FILES)
    )
    older.add_special_tokens([END_OF_TEXT])
    return str(older.to_str())
