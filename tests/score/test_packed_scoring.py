"""Scoring packs examples into rows, and no score shows it."""

import gin
import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy
from toy import long

from mtf_model import MtfModel
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.score import scorer

ROOMY = {"sequence_length": 32, "batch_size": 4}


@pytest.fixture
def batches(monkeypatch):
    """The batches that inference has run."""
    seen, run_all = [], LoadedModel.run_all

    def noting(self, jobs, **options):
        jobs = list(jobs)
        seen.extend(job.batch for job in jobs)
        return run_all(self, jobs, **options)

    monkeypatch.setattr(LoadedModel, "run_all", noting)
    return seen


def one_to_a_row(model, monkeypatch, inputs=toy.INPUTS, targets=toy.TARGETS):
    with monkeypatch.context() as patch:
        patch.setattr(scorer, "keeps_examples_apart", lambda network: False)
        return model.score(inputs, targets)[0]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bitransformer", {"mesh_shape": "batch:2,model:2"}),
        ("lm", {"runtime": "estimator"}),
        ("delimited_lm", {}),
        ("aligned", {}),
        long("bitransformer", {"runtime": "estimator", "mesh_shape": "batch:2,model:2"}),
        long("delimited_lm", {"mesh_shape": "batch:2,model:2"}),
    ],
)
def test_a_packed_example_scores_as_it_does_alone(
    model_type, options, trained, batches, monkeypatch
):
    # Wrong targets have scores that are far from 0, and of other lengths than their inputs.
    targets = [*toy.TARGETS[1:], ""]
    packed = MtfModel(trained(model_type), **ROOMY, **options).score(toy.INPUTS, targets)[0]
    assert batches[0]["targets_segmentation"].max() > 4
    alone = one_to_a_row(MtfModel(trained(model_type)), monkeypatch, targets=targets)
    np.testing.assert_allclose(packed, alone, 0, 1e-4)


@gin.configurable
def sublayer_of_a_user(x, layer_stack, context):
    return x + mtf.shift(x, 1, context.length_dim, wrap=False)


SINUSOIDS = ["Unitransformer.sinusoid_positional_embedding = True"]
EXPERTS = [
    "import mesh_tensorflow.transformer.moe",
    "make_layer_stack.layers = [@SelfAttention, @MoE1D]",
    "MoE1D.num_experts = 4",
    "MoE1D.hidden_size = 16",
]


@pytest.mark.parametrize(
    ("bindings", "layers", "packs"),
    [
        ([], {"positions": "learned", "token_types": 2, "attention_bias": True}, True),
        long([], {"positions": "rotary", "sparse_attention": "all", "sparse_window": 2}, True),
        long([], {"attention": "flash", "attention_block": 16, "start_token": 1}, True),
        long(SINUSOIDS, {}, True),
        long(EXPERTS, {}, False),
        (["LayerStack.sublayers_initial = [@sublayer_of_a_user]"], {}, False),
    ],
)
def test_only_layers_that_keep_examples_apart_are_packed(
    bindings, layers, packs, data, tmp_path, batches, monkeypatch
):
    model = toy.model(tmp_path, data, bindings, model_type="lm", layers=layers, **ROOMY)
    model.train("toy", 0)
    scores = model.score(toy.INPUTS, toy.TARGETS)[0]
    assert ("targets_segmentation" in batches[0]) == packs
    np.testing.assert_allclose(scores, one_to_a_row(model, monkeypatch), 0, 1e-4)


def test_a_prompt_gives_way_where_the_positions_run_out(data, tmp_path):
    options = {"model_type": "lm", "layers": {"positions": "learned"}, "sequence_length": 8}
    model = toy.model(tmp_path, data, ["Unitransformer.max_length = 8"], **options)
    model.train(toy.task(tmp_path, toy.TEST), 0)
    (whole, last_four), _ = model.score(["cat " * 2 + "red " * 4, "red " * 4], ["rot " * 4] * 2)
    assert whole == pytest.approx(last_four, abs=1e-5)


@pytest.mark.parametrize(
    ("inputs", "targets"), [(2.6, 2.0), long(3.4, 3.5), long(4.5, 0.5), (1.0, 3.5)]
)
def test_rows_are_nearly_full_in_few_shapes(inputs, targets, untrained, monkeypatch):
    """The arguments are the means of log-normal lengths. Each token costs 1 nat."""
    shapes = []

    def run_all(self, jobs):
        for job in jobs:
            shapes.append((*job.batch["inputs"].shape, job.batch["targets"].shape[1]))
            segments = job.batch["targets_segmentation"]
            yield {"nats": np.ones(segments.shape), "segments": segments}

    monkeypatch.setattr(LoadedModel, "run_all", run_all)
    words = np.random.default_rng(0).lognormal([inputs, targets], 0.45, (2000, 2)).astype(int)
    words[7] = 500, 500
    model = MtfModel(untrained, sequence_length=512, batch_size=16, mesh_shape="batch:2")
    scores, _ = model.score(["red " * n for n, _ in words], ["rot " * n for _, n in words])
    sizes = np.minimum(words + 1, 512)
    assert scores == (-sizes[:, 1]).tolist()
    assert sum(rows * (left + right) for rows, left, right in shapes) < 1.3 * sizes.sum()
    assert len(set(shapes)) <= 4
    assert all(rows % 2 == 0 and rows <= 16 for rows, _, _ in shapes)
