"""`model_parallelism="auto"`."""

import itertools

import pytest

from mtf_model import MtfModel, UsageError

pytestmark = pytest.mark.quick
ROOM = 0.8 * 16 * 2**30


def wide(topology="v5e-8", heads=128, **options):
    """Plans two blocks whose weights and their gradients are too large for one device."""
    sizes = ["num_layers = 2", "d_ff = 262144", f"num_heads = {heads}"]
    options = {"model_parallelism": "auto", "batch_size": 256, **options}
    return MtfModel(
        "unused", gin_file="t5.1.0.11B", extra_gin_bindings=sizes, tpu_topology=topology, **options
    ).plan()


def long(length, **options):
    """Plans a model with few weights and three heads, which no model axis of the slice divides."""
    sizes = ["num_layers = 4", "d_model = 1024", "d_ff = 65536", "num_heads = 3"]
    options = {"model_parallelism": "auto", "batch_size": 4, "tpu_topology": "v5e-4", **options}
    layers = {"attention": "flash", **options.pop("layers", {})}
    return MtfModel(
        "unused",
        gin_file="lm.base",
        extra_gin_bindings=sizes,
        sequence_length=length,
        layers=layers,
        **options,
    ).plan(vocab_size=1000)


def test_auto_takes_the_quickest_split_that_fits():
    chosen = wide(batch_size=32, fully_sharded=False)
    by_hand = [
        wide(batch_size=32, model_parallelism=ways, microbatches=parts)
        for ways, parts in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16, 32))
        if parts <= 4 * ways
    ]
    fitting = [plan for plan in by_hand if plan["estimated_bytes_per_device"] < ROOM]
    quickest = min(fitting, key=lambda plan: plan["estimated_step_seconds"])
    assert 1 < len(fitting) < len(by_hand)
    assert {**chosen, "reason": None} == {**quickest, "reason": None}


@pytest.mark.long
def test_auto_names_the_smallest_slice_that_fits():
    with pytest.raises(UsageError, match="smallest slice that would do is v5e-2"):
        wide("v5e-1")
    assert wide("v5e-2")["estimated_bytes_per_device"] < ROOM


def test_auto_shards_weights_that_no_model_axis_can_split_unless_it_is_told_not_to():
    chosen = wide(heads=127)
    assert (chosen["mesh_shape"], chosen["fully_sharded"]) == ({"batch": 8}, True)
    assert "fully_sharded=True" in chosen["reason"]
    assert chosen["estimated_bytes_per_device"] < ROOM
    with pytest.raises(UsageError, match="does not fit"):
        wide(heads=127, fully_sharded=False)


def test_auto_recomputes_only_when_it_must():
    assert "recompute" not in long(1024)["reason"]
    chosen = long(24576, sequence_parallelism=1)
    assert "recompute='full'" in chosen["reason"]
    by_hand = {"model_parallelism": 1, "fully_sharded": chosen["fully_sharded"]}
    same = long(24576, layers={"recompute": "full"}, **by_hand)
    assert chosen["flops_per_step"] == same["flops_per_step"]
    assert chosen["estimated_bytes_per_device"] == same["estimated_bytes_per_device"] < ROOM
    assert long(24576, **by_hand)["estimated_bytes_per_device"] > ROOM


def test_auto_splits_a_row_that_fits_no_device():
    chosen = long(65536)
    assert chosen["mesh_shape"] == {"sequence": 4}
    assert chosen["estimated_bytes_per_device"] < ROOM
    with pytest.raises(UsageError, match="does not fit"):
        long(65536, sequence_parallelism=1)
