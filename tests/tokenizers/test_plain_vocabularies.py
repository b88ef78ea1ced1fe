"""The vocabularies that load without seqio agree with seqio's own."""

import random

import pytest
import seqio
import toy

import mtf_model
from mtf_model.tokenizers.plain import ByteVocabulary, SentencePieceVocabulary

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("kind", ["bytes", "reversed", "ascending"])
def test_a_directorys_vocabulary_agrees_with_seqios(kind, data):
    path, reverse = data / "words.model", kind == "reversed"
    if kind == "bytes":
        ours, theirs = ByteVocabulary(5), seqio.ByteVocabulary(5)
    else:
        ours = SentencePieceVocabulary(path.read_bytes(), 5, reverse)
        theirs = seqio.SentencePieceVocabulary(str(path), 5, reverse_extra_ids=reverse)
        assert ours.sp_model == theirs.sp_model
    assert isinstance(ours, type(theirs))
    for name in ("vocab_size", "extra_ids", "pad_id", "eos_id", "unk_id", "bos_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    generator = random.Random(0)
    for _ in range(100):
        text = " ".join(generator.choices([*toy.WORDS, "日本", "<extra_id_1>", "\t", ""], k=4))
        ids = [generator.randrange(theirs.vocab_size + 4) for _ in range(6)]
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids)
    assert ours.encode_tf(text).numpy().tolist() == theirs.encode(text)


def test_a_registered_task_holds_seqios_own_vocabulary(data):
    task = mtf_model.register_task("own", train=data / "test.csv", vocabulary=data / "words.model")
    assert isinstance(task, seqio.Task)
    assert type(task.output_features["targets"].vocabulary) is seqio.SentencePieceVocabulary
    assert task.num_input_examples("train") == len(toy.TEST)
