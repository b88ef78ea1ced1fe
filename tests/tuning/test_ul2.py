"""UL2's examples, put back together and measured."""

import collections
import itertools
import re

import numpy as np
import pytest
import seqio
import toy

from mtf_model import UsageError, register_task
from mtf_model.data.objectives import as_seqio_task
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.vocabularies import Vocabularies

WORDS = [f"w{n}" for n in range(50)]
MODES = ("[NLU]", "[S2S]", "[NLG]")
SENTINELS = 30


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = toy.write_vocabulary(tmp_path_factory.mktemp("ul2") / "words.model", [*WORDS, *MODES])
    return seqio.SentencePieceVocabulary(str(path), SENTINELS)


@pytest.fixture(scope="module")
def task():
    """The text counts through the words, again and again."""
    rows = [{"text": " ".join(WORDS * 4)}] * 400
    return register_task("counting", train=rows, objective="ul2")


def test_each_denoiser_hides_its_share_in_its_spans_and_no_text_is_lost(task, vocabulary):
    lengths = Lengths(256, 128)
    made = as_seqio_task(task, Vocabularies(vocabulary, vocabulary), lengths, "bitransformer")
    examples = made.get_dataset(lengths.as_dict(), "train", shuffle=False, seed=0)
    kinds, text = collections.Counter(), []
    for example in examples.as_numpy_iterator():
        assert example["inputs"][-1] == example["targets"][-1] == 1
        mode, *inputs = vocabulary.tokenizer.id_to_piece(example["inputs"][:-1].tolist())
        targets = vocabulary.tokenizer.id_to_piece(example["targets"][:-1].tolist())
        shown, hidden = (re.split(r"▁<extra_id_\d+>", "".join(side)) for side in (inputs, targets))
        assert shown[-1] == hidden[0] == ""
        assert len(shown) == len(hidden) <= SENTINELS + 1
        whole = "".join(itertools.chain(*zip(shown, hidden[1:], strict=False))).split("▁")[1:]
        text += whole
        spans, noise = len(hidden) - 1, len(targets) - len(hidden) + 1
        nearest = min((3, 8, 64), key=lambda mean: abs(np.log(noise / spans / mean)))
        kinds[mode[1:], nearest, round(noise / len(whole) * 20) / 20] += 1
    assert text == WORDS * 4 * 400
    common = {kind: count for kind, count in kinds.items() if count > 3}
    assert common.keys() == {
        *(("[NLU]", span, 0.15) for span in (3, 8)),
        ("[S2S]", 64, 0.25),
        *(("[NLG]", span, 0.5) for span in (3, 8, 64)),
        ("[NLG]", 64, 0.15),
    }
    assert min(common.values()) > kinds.total() / 14


@pytest.mark.long
def test_a_model_trains_on_it_with_nothing_cut(task, vocabulary, data, notices, tmp_path):
    toy.model(tmp_path, data, vocabulary=vocabulary).train(task, 1)
    assert toy.steps(tmp_path) == [1]
    assert not [line for line in notices if "had to be cut" in line]


def test_a_lack_of_sentinels_or_of_room_is_refused(task, vocabulary, data, untrained, tmp_path):
    with pytest.raises(UsageError, match="objective='ul2' marks spans with extra ids"):
        toy.model(tmp_path / "other", data).finetune(task, 1, untrained)
    with pytest.raises(UsageError, match="objective='ul2' has no room for text"):
        toy.model(tmp_path / "other", data, vocabulary=vocabulary, sequence_length=2).train(task, 1)
