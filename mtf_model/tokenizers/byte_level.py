"""Any `tokenizer.json`, such as GPT-2's byte-level BPE, as a seqio vocabulary.

Mesh TensorFlow takes id 0 for padding and id 1 for the end of a text, and in GPT-2 those are "!"
and '"'. So the end-of-text token becomes 1, and the others follow from 2, in their own order. Any
sentinels come last, where span corruption looks for them.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mtf_model.compat.seqio_classes import counts_as
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.tokenizers import fairseq, tokenizer_json
from mtf_model.tokenizers.plain import SENTINEL, SPACE, up_to_the_end
from mtf_model.tokenizers.tokenizer_json import END_OF_TEXT
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings

TOKENIZER_FILE = tokenizer_json.TOKENIZER_FILE
FILES = (TOKENIZER_FILE, *tokenizer_json.OLDER_FILES)


@counts_as("Vocabulary")
class ByteLevelVocabulary:
    """Tokenizes as a `tokenizer.json` does. `extra_ids` are a model's rows that have no token.

    Attributes:
        definition: The text of that file.
        end: The tokenizer's own id for the token that ends a text. By default, END_OF_TEXT's.
        settings: The files that came with it.
        sentinels: The number of tokens such as `<extra_id_0>`.
        original_ids: For each of our ids from 1, the tokenizer's own.
        our_ids: For each of the tokenizer's own ids, ours.
    """

    pad_id, eos_id = 0, 1

    def __init__(
        self,
        definition: str,
        extra_ids: int = 0,
        end: int | None = None,
        settings: TokenizerSettings | None = None,
    ) -> None:
        self.definition, self.extra_ids = definition, extra_ids
        self.settings = settings or TokenizerSettings()
        self._tokenizer, tokens = tokenizer_json.parsed(definition)
        self.vocab_size = tokens + 1 + extra_ids
        usual = self._tokenizer.token_to_id(END_OF_TEXT)
        self.end = usual if end is None else end
        if self.end is None:
            raise ValueError(
                f"it has no {END_OF_TEXT}, and no generation_config.json or tokenizer_config.json "
                "beside it names another end token"
            )
        self.has_the_usual_end = self.end == usual

        added = self._tokenizer.get_added_tokens_decoder()
        matches = {n: SENTINEL.fullmatch(t.content.lstrip(SPACE)) for n, t in added.items()}
        numbers = {n: int(found[1]) for n, found in matches.items() if found and n != self.end}
        last = [] if self.has_the_usual_end else sorted(numbers, key=lambda n: -numbers[n])
        self.sentinels = len(last)
        others = np.delete(np.arange(self.vocab_size - 1), [self.end, *last])
        self.original_ids = np.array([self.end, *others, *last])
        self.our_ids = np.argsort(self.original_ids) + 1

        self._silent = {n for n, token in added.items() if token.special} - set(last)
        unknown = self._tokenizer.token_to_id(
            self.settings.special_tokens.get("unk_token", "<unk>")
        )
        self.unk_id = None if unknown in (None, usual, self.end) else int(self.our_ids[unknown])
        self._starts, self._ends = self.tokens_around_a_text()
        self._has_encoder = self.settings.has_encoder
        self._target_starts, marks = self._starts, fairseq.marks_of(self.settings)
        if self._starts and marks and marks.target:
            self._target_starts = self.encode_verbatim(marks.token(marks.target))

    def token(self, our_id: int) -> str:
        return str(self._tokenizer.id_to_token(int(self.original_ids[our_id - 1])))

    def tokens_around_a_text(self) -> tuple[list[int], list[int]]:
        """Returns the ids that transformers would put before a text, and after it."""
        encoding = self._tokenizer.encode("a")
        ids, is_added = self.our_ids[encoding.ids].tolist(), encoding.special_tokens_mask
        first = [*is_added, 0].index(0)
        return ids[:first], ids[first + is_added.count(0) :]

    def tokens_around(self, side: str) -> tuple[list[int], list[int]]:
        """Returns the ids that go before and after an example's "inputs" or "targets".

        An encoder-decoder's are those that its tokenizer adds, but targets always have an end.
        """
        if self._has_encoder and side == "inputs":
            return self._starts, self._ends
        return self._target_starts if self._has_encoder and self._ends else [], [self.eos_id]

    def encode(self, text: str) -> list[int]:
        """Returns a text's ids, without a leading start token, which the model adds itself."""
        return self._our_ids(self._tokenizer.encode(text, add_special_tokens=False))

    def encode_verbatim(self, text: str) -> list[int]:
        """Returns a text's ids, with any start token that it spells."""
        ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return list(self.our_ids[ids].tolist())

    def encode_without_added_tokens(self, text: str) -> list[int]:
        """Returns the ids that a text would have if the tokenizer had no added tokens."""
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        tokenize, ids = self._tokenizer.model.tokenize, []
        for word in words:
            tokens = tokenize(word)
            # A Unigram model has its special tokens among its own pieces too.
            if any(token.id in self._silent for token in tokens):
                tokens = [token for character in word for token in tokenize(character)]
            ids += [token.id for token in tokens]
        return list(self.our_ids[ids].tolist())

    def added_tokens(self) -> dict[str, tuple[int, bool]]:
        """Returns, by its text, each added token's id and whether it is special."""
        added = self._tokenizer.get_added_tokens_decoder().items()
        return {token.content: (int(self.our_ids[n]), token.special) for n, token in added}

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return list(map(self._our_ids, encodings))

    def _our_ids(self, encoding: Any) -> list[int]:
        ids: list[int] = self.our_ids[encoding.ids].tolist()
        return ids[1:] if ids[:1] == self._starts else ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text before the end token, with no special tokens but sentinels."""
        return str(self._tokenizer.decode(self._their_ids(ids), skip_special_tokens=False))

    def decode_all(self, rows: list[list[int]]) -> list[str]:
        theirs = [self._their_ids(ids) for ids in rows]
        return list(self._tokenizer.decode_batch(theirs, skip_special_tokens=False))

    def decode_verbatim(self, ids: Sequence[int]) -> str:
        """Returns the text of all the ids, special tokens included."""
        theirs = [int(self.original_ids[n - 1]) for n in ids]
        return str(self._tokenizer.decode(theirs, skip_special_tokens=False))

    def _their_ids(self, ids: Iterable[int]) -> list[int]:
        kept = [i - 1 for i in up_to_the_end(ids, self.eos_id) if 1 < i < self.vocab_size]
        return [n for n in self.original_ids[kept].tolist() if n not in self._silent]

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
    path: str, rows: int | None = None, settings: TokenizerSettings | None = None
) -> ByteLevelVocabulary:
    """Opens a `tokenizer.json` as it was published.

    Args:
        path: The file.
        rows: The tokens that a model has rows for, if it has weights already.
        settings: The files beside it, if they have been read.
    """
    folder, name = os.path.split(path)
    if settings is None and name == TOKENIZER_FILE:
        settings = TokenizerSettings.in_folder(folder or ".")
    beside = settings or TokenizerSettings()
    return from_definition(lambda: tokenizer_json.read_definition(path, beside), path, rows, beside)


def from_definition(
    read: Callable[[], str], path: str, rows: int | None, settings: TokenizerSettings
) -> ByteLevelVocabulary:
    """Opens the `tokenizer.json` text that `read` returns, with the tokens of `settings`."""
    with _blaming(path):
        definition = tokenizer_json.as_transformers_builds_it(read(), settings)
        definition = tokenizer_json.with_added_tokens(definition, settings.added_tokens)
        definition = tokenizer_json.within(definition, rows) if rows else definition
        return _sized(definition, path, rows, tokenizer_json.end_of(definition, settings), settings)


def reopen(
    path: str, rows: int, end: int | None, settings: TokenizerSettings
) -> ByteLevelVocabulary:
    """Opens the tokenizer that a model directory saved, as it was."""
    with _blaming(path):
        return _sized(storage.read_bytes(path).decode("utf-8-sig"), path, rows, end, settings)


def _sized(
    definition: str, path: str, rows: int | None, end: int | None, settings: TokenizerSettings
) -> ByteLevelVocabulary:
    _, tokens = tokenizer_json.parsed(definition)
    if rows is not None and rows < tokens:
        raise UsageError(
            f"{path} has {tokens:,} tokens, and the model only {rows:,}. Use the tokenizer that "
            "it was trained with."
        )
    return byte_level(definition, 0 if rows is None else rows - tokens, end, settings)


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The library raises plain Exceptions.
        raise UsageError(
            f"{path} cannot be used as a tokenizer: {error}. Give a Hugging Face model's folder or "
            "name, such as openai-community/gpt2, or a SentencePiece model."
        ) from None


def is_in(folder: str) -> bool:
    """Whether a folder has a tokenizer, in either of the forms that Hugging Face saves."""
    return any(storage.exists(os.path.join(folder, name)) for name in FILES[::2])


@functools.lru_cache(maxsize=4)
def byte_level(
    definition: str,
    extra_ids: int,
    end: int | None = None,
    settings: TokenizerSettings | None = None,
) -> ByteLevelVocabulary:
    return ByteLevelVocabulary(definition, extra_ids, end, settings)
