"""Examples that share a prompt score as each does alone."""

import numpy as np
import pytest
from tiny_models import SPLIT, expected_of, folder_of, named
from toy import long

from mtf_model import MtfModel
from mtf_model.score.scorer import Scorer

PROMPTS = ["the quick brown", "a", "lazy dog over my fox"]
CONTINUATIONS = [" fox jumps", "t", "tt", " over a lazy dog", "o"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("t5", {}),
        *(long(kind, {}) for kind in ("llama", "mistral", "qwen3", "bart", "marian", "t5gemma")),
        *(long(kind, {}) for kind in ("gemma3", "gpt_neox", "nllb")),
        *(long(kind, SPLIT) for kind in ("gpt2", "t5")),
        long("gpt2", {"mesh_shape": "batch:2"}),
        long("t5", {"runtime": "estimator"}),
        long("llama", {"layers": {"attention": "flash", "attention_block": 4}}),
    ],
    ids=named,
)
def test_a_continuation_scores_as_it_does_alone(kind, settings):
    model = MtfModel.from_pretrained(folder_of(kind), **settings)
    scorer = Scorer(model._workspace.loader.one(-1))
    examples = [scorer.encode(prompt, text) for text in CONTINUATIONS for prompt in PROMPTS]
    scores, counts, is_greedy = zip(*scorer.likelihoods(examples), strict=True)
    alone = scorer.token_scores(examples, top=1)
    np.testing.assert_allclose(scores, [sum(each.log_probs) for each in alone], 0, 1e-4)
    assert list(counts) == [len(each.ids) for each in alone]
    assert list(is_greedy) == [each.ids == [top[0][0] for top in each.top] for each in alone]


def test_a_table_of_positions_can_do_without_the_start_token():
    texts, folder = expected_of("gpt2")["texts"][:3], folder_of("gpt2")
    expected, _ = MtfModel.from_pretrained(folder).score(None, texts, add_special_tokens=False)
    hidden = MtfModel.from_pretrained(folder, layers={"attend_to_start": False})
    np.testing.assert_allclose(hidden.score(None, texts)[0], expected, 0, 1e-4)
    scorer = Scorer(hidden._workspace.loader.one(-1), add_special_tokens=False)
    found = scorer.likelihoods([scorer.encode(None, text) for text in texts])
    np.testing.assert_allclose([each.score for each in found], expected, 0, 1e-4)
