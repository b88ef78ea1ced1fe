"""`model_parallelism="auto"`."""

import pytest

from mtf_model import MtfModel, UsageError

pytestmark = pytest.mark.quick


def test_auto_takes_the_least_model_parallelism_that_fits_or_names_a_larger_slice():
    def plan(topology, **options):
        sizes = ["num_layers = 2", "d_ff = 262144", "num_heads = 128"]
        options = {"model_parallelism": "auto", "batch_size": 256, **options}
        return MtfModel(
            "unused",
            gin_file="t5.1.0.11B",
            extra_gin_bindings=sizes,
            tpu_topology=topology,
            **options,
        ).plan()

    chosen = plan("v5e-8")
    parallelism = chosen["mesh_shape"]["model"]
    assert chosen["estimated_bytes_per_device"] < 0.8 * 16 * 2**30
    assert "sends the least" in chosen["reason"]
    less = plan(
        "v5e-8", model_parallelism=parallelism // 2, microbatches=256 // (16 // parallelism)
    )
    assert less["estimated_bytes_per_device"] > 0.8 * 16 * 2**30
    with pytest.raises(UsageError, match=f"smallest slice that would do is v5e-{parallelism}"):
        plan("v5e-1")
