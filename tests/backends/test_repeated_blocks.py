"""A train step scans over equal blocks, and gives what the blocks give when written out."""

import re

import gin
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import UsageError

DEEP = ["num_layers = 4", "dropout_rate = 0.1"]
FLASH = {"attention": "flash", "attention_block": 8}
CHUNKS = {"chunked_feed_forward": True, "feed_forward_chunk": 8}


@gin.configurable
def halved_in_the_last_block(x, layer_stack, context):
    return x * 0.5 if context.layer_index == layer_stack.num_layers - 1 else x


ODD_ONE = [
    "num_layers = 5",
    "LayerStack.sublayers_per_layer = [@transformer.sublayer_rms_norm, "
    "@transformer.sublayer_call_layer, @halved_in_the_last_block, @transformer.sublayer_residual]",
]


@pytest.mark.parametrize(
    ("model_type", "bindings", "options"),
    [
        ("lm", ODD_ONE, {"clip_gradient_norm": 1.0, "mesh_shape": "batch:2,model:2"}),
        long("bitransformer", [], {"mesh_shape": "batch:2,model:2", "fully_sharded": True}),
        long("bitransformer", [], {"microbatches": 2, "mesh_shape": "batch:2"}),
        long("lm", [], {"layers": {"recompute": "minimal_flash", **FLASH, **CHUNKS}}),
        long("lm", [], {"layers": {"recompute": "full", "recompute_group": 2}}),
        long("lm", [], {"layers": {"sparse_attention": "interspersed", "sparse_window": 4}}),
        long("lm", ["LayerStack.recompute_grads = True"], {"variable_filter": "block_00[1-3]"}),
    ],
    ids=str,
)
def test_a_scan_trains_as_the_blocks_do_written_out(model_type, bindings, options, five_steps):
    scanned, written_out = (
        five_steps(model_type, DEEP + bindings, scan_layers=scans, **options)
        for scans in (True, False)
    )
    assert_same_training(scanned, written_out)


def test_the_compiled_step_is_no_longer_for_a_deeper_model_and_its_figures_count_each_block(data):
    def compiled(depth, **options):
        bindings = [f"num_layers = {depth}"]
        model = toy.model(
            "unused", data, bindings, model_type="lm", mesh_shape="batch:2", **options
        )
        return model.plan(compile=True)

    four, twelve = compiled(4), compiled(12)
    assert twelve.program.count("\n") < 1.1 * four.program.count("\n")
    assert compiled(4, scan_layers=False).program.count(" dot(") > 2 * four.program.count(" dot(")
    # Each gradient is summed once. The embedding's two may be summed apart.
    for plan in (four, twelve):
        assert 1 <= plan["collectives"]["all-reduce"]["bytes"] / 4 / plan["parameters"] < 1.2


@pytest.mark.long
def test_a_scan_keeps_nothing_of_gelu_but_its_input(data):
    def stacks(activation):
        bindings = ["num_layers = 5", "d_ff = 72", f"DenseReluDense.activation = {activation!r}"]
        program = toy.model("unused", data, bindings, model_type="lm").plan(compile=True).program
        loops = re.findall(r"= \((.*)\) while\(", program)
        return max(len(re.findall(r"f32\[5,4,\d+,72\]", loop)) for loop in loops)

    assert stacks("gelu") == stacks("relu") == 1


@pytest.mark.parametrize("options", [{"runtime": "estimator"}, {"pipeline_stages": 2}], ids=str)
def test_a_scan_is_refused_where_it_cannot_apply(options, data):
    with pytest.raises(UsageError, match="scan_layers=True"):
        toy.model("unused", data, DEEP, scan_layers=True, **options).plan()
