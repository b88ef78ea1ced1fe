"""Tokenizing many texts at once gives the ids and the warnings of tokenizing each alone."""

import numpy as np
import pytest
import seqio
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_model.tokenizers.batched import fingerprint
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import open_vocabulary

PIECES = [
    "red",
    "cat",
    " ",
    "  ",
    "\n",
    "{",
    "é",
    "ﬁ",
    "猫",
    "</s>",
    "<extra_id_0>",
    "<|endoftext|>",
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=9)


class Shouting(seqio.SentencePieceVocabulary):
    def _encode(self, text):
        return super()._encode(text.upper())


@pytest.fixture(scope="module", params=["t5", "gpt2", "bytes", "seqio", "subclass"])
def vocabularies(request, data):
    words = str(data / "words.model")
    return open_vocabulary(
        {
            "t5": "google-t5/t5-small",
            "gpt2": "distilbert/distilgpt2",
            "bytes": "bytes",
            "seqio": seqio.SentencePieceVocabulary(words, extra_ids=3),
            "subclass": Shouting(words),
        }[request.param]
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(texts=TEXTS, side=st.sampled_from(["inputs", "targets"]))
def test_a_batch_is_tokenized_as_its_texts_are_one_by_one(vocabularies, texts, side):
    together, alone = Tokenizer(vocabularies), Tokenizer(vocabularies)
    ids, lengths = together.encode_all(side, texts)
    expected = [alone.encode(**{"inputs": None, "targets": None, side: t})[side] for t in texts]
    assert lengths.tolist() == list(map(len, expected))
    assert ids.tolist() == np.concatenate(expected).tolist()
    assert together.coverage == alone.coverage


def test_a_fingerprint_tells_apart_whatever_changes_the_ids(data):
    words = str(data / "words.model")
    plain = seqio.SentencePieceVocabulary(words)
    assert fingerprint(plain) == fingerprint(open_vocabulary(words).inputs)
    assert fingerprint(plain) != fingerprint(seqio.SentencePieceVocabulary(words, extra_ids=3))
    assert fingerprint(Shouting(words)) is None
