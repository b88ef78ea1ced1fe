"""Programs lower for TPUs and for CUDA. That needs neither the devices nor their libraries."""

import collections
import re

import pytest
import toy

from mtf_model import UsageError
from mtf_model.backends.xla.lowering import programs
from mtf_model.backends.xla.placement import Placement
from mtf_model.convert import stablehlo
from mtf_model.generate.decoding import choose_decoding
from mtf_model.models.stages import pieces_of

pytestmark = pytest.mark.parametrize(("platform", "name"), [("tpu", "tpu"), ("gpu", "cuda")])
SLICE = {"tpu_topology": "v5e-8", "model_parallelism": 2, "batch_size": 8}


def prepared_on(platform, data, bindings=(), **options):
    model = toy.model("unused", data, bindings, **{**SLICE, **options})
    spec = model._workspace.builder.for_planning(None, None)
    return spec, Placement(spec.plan.mesh, platform, spec.settings.fully_sharded)


def train_step(platform, data, bindings=(), fuses=False, **options):
    spec, placement = prepared_on(platform, data, bindings, **options)
    built = stablehlo.trace_train_step(spec, 0, 100)
    return programs.lower_training(built, placement, spec.settings, fuses)[0]


def precisions(exported):
    """Returns the operands' dtype and the precision of each kind of matrix product."""
    products = re.findall(
        r"dot_general .*?(HIGHEST|) ?\]? : \(tensor<[\dx]*(\w+)>", exported.mlir_module()
    )
    return {(dtype, precision) for precision, dtype in products}


def test_training_scoring_and_decoding_lower_for_a_mesh(platform, name, data):
    spec, placement = prepared_on(platform, data)
    traced_graphs = [
        stablehlo.trace_scoring(spec),
        stablehlo.trace_decoding(spec, choose_decoding(spec, beam_size=4)),
        stablehlo.trace_decoding(spec, choose_decoding(spec, temperature=1.0, top_p=0.9)),
    ]
    lowered = [programs.lower_inference(built, placement)[0] for built in traced_graphs]
    lowered += [programs.lower_inference(traced_graphs[0], placement, "int8")[0]]
    lowered += [train_step(platform, data, ["num_layers = 4"], fully_sharded=True)]
    for exported in lowered:
        assert (exported.platforms, exported.nr_devices) == ((name,), 8)
    assert ("i8", "") in precisions(lowered[3])
    assert lowered[-1].mlir_module().count("stablehlo.while") == 4  # Each stack, there and back.


def test_only_true_float32_products_ask_for_the_highest_precision(platform, name, data):
    assert precisions(train_step(platform, data, precision="float32")) == {("f32", "HIGHEST")}
    narrow = train_step(platform, data, precision="bfloat16")
    assert "HIGHEST" not in narrow.mlir_module()
    # Queries and keys are multiplied as they are, to float32 logits.
    assert re.search(
        r"dot_general .*bf16>, tensor<\w+bf16>\) -> tensor<\w+f32>", narrow.mlir_module()
    )
    assert narrow.platforms == (name,)


def test_every_memory_option_lowers(platform, name, data):
    layers = {
        **{"recompute": "minimal_offloaded", "split_saved_inputs": True},
        **{"offload_saved_inputs": True, "attention": "flash", "attention_block": 4},
        **{"chunked_feed_forward": True, "feed_forward_chunk": 4, "norm": "fused_layer"},
    }
    options = {"model_type": "lm", "layers": layers, "precision": "float16", "microbatches": 2}
    exported = train_step(platform, data, **options)
    assert exported.platforms == (name,)
    for mark in ("pinned_host", "optimization_barrier", "sharding_constraint"):
        assert mark in exported.mlir_module()
    with pytest.raises(UsageError, match="scan_layers=True cannot apply with activations that"):
        train_step(platform, data, scan_layers=True, **options)


def test_attention_lowers_to_the_platforms_fused_kernels(platform, name, data):
    options = {"layers": {"attention": "flash"}, "precision": "bfloat16", "sequence_parallelism": 2}
    exported = train_step(platform, data, fuses=True, sequence_length=256, **options)
    calls = re.findall(r"custom_call @\"?(tpu_custom_call|__cudnn[\w$]+)", exported.mlir_module())
    # There are three attentions. Pallas has one kernel for the forward pass and two for the other.
    expected = {
        "tpu": {"tpu_custom_call": 9},
        "cuda": {"__cudnn$fmhaScaleBiasSoftmax": 3, "__cudnn$fmhaScaleBiasSoftmaxBackward": 3},
    }
    assert collections.Counter(calls) == expected[name]
    assert "stablehlo.all_to_all" in exported.mlir_module()
    assert "stablehlo.while" not in exported.mlir_module()


def test_the_pieces_of_a_pipeline_lower(platform, name, data):
    options = {"model_type": "lm", "pipeline_stages": 2, "microbatches": 2}
    spec, placement = prepared_on(platform, data, ["num_layers = 2"], **options)
    built = stablehlo.trace_train_step(spec, 0, 100)
    lowered = [programs.lower_piece(built, piece, placement) for piece in pieces_of(built.built, 2)]
    assert {(*each.platforms, each.nr_devices) for each in lowered} == {(name, 4)}
