"""Options that save memory change no result."""

import math
import re

import mesh_tensorflow as mtf
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import MtfModel, UsageError

BLOCKS = ["num_layers = 3", "dropout_rate = 0.1", "Layers.drop_path = 0.3"]
FLASH = {"attention": "flash", "attention_block": 8}
CHUNKS = {"chunked_feed_forward": True, "feed_forward_chunk": 8}
LOGITS = {"chunked_logits": True, "logits_chunk": 4}
SAVED = {
    "recompute": "full",
    "recompute_group": 2,
    "split_saved_inputs": True,
    "offload_saved_inputs": True,
}
SPLIT = {"mesh_shape": "batch:2,model:2"}


@pytest.mark.parametrize(
    ("model_type", "layers", "options"),
    [
        long("lm", SAVED, SPLIT),
        (
            "lm",
            {"recompute": "minimal_flash", **FLASH, **CHUNKS, **LOGITS},
            {"mesh_shape": "model:2"},
        ),
        long("bitransformer", LOGITS, {**SPLIT, "runtime": "estimator"}),
        long("lm", {"recompute": "minimal_offloaded"}, {}),
        long("lm", {"recompute": "minimal", "attention": "chunked", "attention_block": 8}, {}),
        long("lm", {"recompute": "minimal_flash"}, {}),
        long("lm", {**SAVED, "offload_saved_inputs": False}, {**SPLIT, "runtime": "estimator"}),
        ("bitransformer", SAVED, SPLIT),
        long("bitransformer", {"recompute": "minimal", **FLASH, **CHUNKS}, {}),
        long("delimited_lm", {"recompute": "full", **FLASH}, {}),
    ],
    ids=str,
)
def test_the_loss_and_gradients_stay_the_same_with_dropout(model_type, layers, options, five_steps):
    changed = five_steps(model_type, BLOCKS, layers=layers, **options)
    assert_same_training(changed, five_steps(model_type, BLOCKS))


@pytest.mark.long
def test_recomputation_within_microbatches(five_steps):
    changed = five_steps(
        "lm", BLOCKS, layers={"recompute": "minimal_offloaded", **FLASH, **CHUNKS}, microbatches=2
    )
    assert_same_training(changed, five_steps("lm", BLOCKS, microbatches=2))


@pytest.mark.parametrize(
    ("preset", "layers", "options"),
    [
        ("t5.1.1.tiny", {}, {}),
        long("t5.1.0.tiny", {"mask_padded_vocabulary": True, "logits_cap": 3}, {}),
        long("t5.1.1.tiny", {"loss": "masked_mean"}, {"microbatches": 2, "pipeline_stages": 2}),
    ],
    ids=str,
)
def test_chunked_logits_keep_label_smoothing_z_loss_and_scores(preset, layers, options, five_steps):
    bindings = ["Unitransformer.label_smoothing = 0.1", "Unitransformer.z_loss = 0.01"]
    chunked, whole = (
        five_steps("lm", bindings, gin_file=preset, layers=each or None, **options)
        for each in ({**layers, **LOGITS}, layers)
    )
    assert_same_training(chunked, whole)
    ours, theirs = (MtfModel(path).score(toy.INPUTS, toy.TARGETS)[0] for path in (chunked, whole))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_with_chunked_logits_no_whole_ones_exist(data):
    # A smaller table would be looked up by a product with one-hot rows, of the logits' size.
    options = {"model_type": "lm", "layers": LOGITS, "sequence_length": 52}
    model = toy.model("unused", data, ["Unitransformer.vocab_divisor = 384"], **options)
    program = model.plan(compile=True).program
    sizes = {math.prod(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+,384)\]", program)}
    assert 4 * 4 * 384 in sizes
    assert 4 * 52 * 384 not in sizes

    def reading_logits(batch):
        return mtf.reduce_mean(batch.forward().logits)

    with pytest.raises(UsageError, match="keeps no whole logits, and the objective reads them"):
        planned(data, LOGITS, loss_fn=reading_logits)


def planned(data, layers, length=64, compile=False, **options):
    model = toy.model(
        "unused",
        data,
        ["num_layers = 2"],
        model_type="lm",
        layers=layers,
        sequence_length=length,
        **options,
    )
    return model.plan(compile=compile)


def test_recomputation_trades_memory_for_arithmetic(data):
    kinds, chip = ("none", "minimal", "minimal_flash", "full"), {"tpu_topology": "v5e-1"}
    plans = [planned(data, {"recompute": kind}, model_parallelism=1, **chip) for kind in kinds]
    none, minimal, with_attention, full = (plan["flops_per_step"] for plan in plans)
    attention = 2 * (2 * 4 * 64 * 64 * 32)  # One product, in both layers.
    assert (minimal - none, with_attention - none) == (2 * attention, attention)
    assert full > minimal
    memory = [plan["estimated_memory"]["activations"] for plan in plans]
    assert memory[3] < memory[1] < memory[2] < memory[0]
    assert planned(data, {"recompute": "full", "recompute_group": 0})["flops_per_step"] == none


def test_sparse_attention_costs_in_proportion_to_the_length(data):
    short, long_ = (
        planned(data, {"sparse_attention": "all"}, n)["flops_per_step"] for n in (256, 1024)
    )
    assert long_ == 4 * short
    assert planned(data, {}, 1024)["flops_per_step"] > 2 * long_


@toy.needs_libtpu
def test_a_tpu_takes_every_option_and_never_forms_the_whole_matrix(data):
    layers = {
        **SAVED,
        "recompute": "minimal_offloaded",
        "recompute_group": 1,
        **CHUNKS,
        "attention": "flash",
    }
    layers.update(attention_block=128, feed_forward_chunk=128, sparse_attention="interspersed")
    slice_ = {"tpu_topology": "v5e-4", "model_parallelism": 2, "precision": "float16"}
    plan = planned(data, layers, 640, compile=True, **slice_)
    assert plan["fits"]
    assert plan["host_bytes_per_device"] > 0
    assert not re.search(r"\[[\d,]*640,[\d,]*640", plan.program)
    # A saved input waits on the host as half of the batch's rows and half of d_model.
    assert re.search(r"\[2,640,16\]\{[^}]*S\(5\)", plan.program)
