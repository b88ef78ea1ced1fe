"""A model whose lengths are split over a `sequence` axis computes what one device does."""

import math
import re

import pytest
import toy
from toy import assert_same_training, long

from mtf_model import MtfModel, UsageError

DROPOUT = ["dropout_rate = 0.1"]
FOUR, BOTH = {"mesh_shape": "sequence:4"}, {"mesh_shape": "sequence:2,model:2"}
# Each is a model's type, its bindings and its options. T5's have a relative bias.
MODELS = {
    "T5": ("bitransformer", DROPOUT, {}),
    "T5 of 12": ("bitransformer", DROPOUT, {"sequence_length": 12}),
    "LM": ("lm", DROPOUT, {}),
    # Four devices divide neither its heads, nor the heads of its three rows together.
    "rotary LM": (
        "lm",
        [*DROPOUT, "num_heads = 3"],
        {"sequence_length": 12, "batch_size": 3, "layers": {"positions": "rotary"}},
    ),
    "prefix LM": ("delimited_lm", DROPOUT, {"sequence_length": 12}),
    "deep LM": ("lm", [*DROPOUT, "num_layers = 4"], {"sequence_length": 12, "microbatches": 2}),
}
SAVING = {"recompute": "full", "chunked_logits": True, "logits_chunk": 8}


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("T5", BOTH),
        long("rotary LM", FOUR),
        long("T5 of 12", FOUR),
        long("LM", BOTH),
        long("prefix LM", FOUR),
        long("deep LM", {"mesh_shape": "batch:2,sequence:2", "fully_sharded": True}),
        long("deep LM", {"sequence_parallelism": 2, "pipeline_stages": 2}),
        long("deep LM", {**FOUR, "layers": {**SAVING, "attention": "flash", "attention_block": 5}}),
    ],
    ids=str,
)
def test_it_trains_as_one_device_does_with_dropout(name, split, five_steps):
    model_type, bindings, options = MODELS[name]
    assert_same_training(
        five_steps(model_type, bindings, **options, **split),
        five_steps(model_type, bindings, **options),
    )


@pytest.mark.parametrize("model_type", ["bitransformer", long("lm")])
def test_it_scores_and_decodes_at_lengths_that_it_does_not_divide(model_type, trained):
    whole, split = MtfModel(trained(model_type)), MtfModel(trained(model_type), **FOUR)
    assert split.generate(toy.INPUTS) == whole.generate(toy.INPUTS)
    ours, theirs = (model.score(toy.INPUTS, toy.TARGETS)[0] for model in (split, whole))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_no_device_holds_an_attention_matrix_or_whole_activations(data):
    options = {
        "model_type": "lm",
        "batch_size": 2,
        "microbatches": 1,
        "sequence_length": 1200,
        **FOUR,
    }
    plan = toy.model("unused", data, ["d_ff = 72"], **options).plan(compile=True)
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", plan.program)}
    assert max(map(math.prod, shapes)) < 1200 * 1200 / 2
    assert max(math.prod(shape) for shape in shapes if 72 in shape) == 2 * 1200 / 4 * 72
    assert plan["collectives"]["all-to-all"]["count"] >= 8
    assert plan["collectives"]["all-gather"]["bytes"] < 2 * 1200 * 32 * 4  # One hidden state.


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FOUR, "rows of 10 and 12 tokens.* Use multiples of 4"),
        ({**BOTH, "runtime": "estimator"}, "sequence axis .* needs the xla runtime"),
        ({**BOTH, "sequence_parallelism": 4}, "differs from mesh_shape's sequence:2"),
        ({"tpu_topology": "v5e-8", "sequence_parallelism": 3}, r"Use one of \[1, 2, 4, 8\]"),
    ],
)
def test_what_cannot_be_split_is_refused(options, message, data):
    with pytest.raises(UsageError, match=message):
        toy.model("unused", data, **options).plan()
