"""Topologies, meshes and batch sizes, against Mesh TensorFlow and the published tables."""

import ast
import importlib.metadata
import inspect
import math

import mesh_tensorflow as mtf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model import MtfModel, UsageError

pytestmark = pytest.mark.quick

METHODS = ["sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica"]
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def on_tpu(topology, model_parallelism=1, **options):
    return MtfModel(
        "unused", "my-tpu", tpu_topology=topology, model_parallelism=model_parallelism, **options
    )


def test_the_constructor_keeps_the_originals_order_and_defaults():
    parameters = inspect.signature(MtfModel).parameters.values()
    positional = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
    # Importing the original's module gives our class, so its signature is read from its source.
    source = importlib.metadata.distribution("t5").locate_file("t5/models/mtf_model.py").read_text()
    theirs = next(
        n.args for n in ast.walk(ast.parse(source)) if getattr(n, "name", 0) == "__init__"
    )
    names = [argument.arg for argument in theirs.args[1:]]
    # The original has no default for its first two arguments. Here `tpu` may be left out.
    defaults = [inspect.Parameter.empty, None, *map(ast.literal_eval, theirs.defaults)]
    assert list(positional.items()) == list(zip(names, defaults, strict=True))
    model = MtfModel("unused", "my-tpu")
    assert model.mesh_shape == mtf_utils.tpu_mesh_shape("v2-8", 8)
    assert (model.batch_size, model.sequence_length) == (1, {"inputs": 512, "targets": 512})


@seeded
@given(st.sampled_from(["v2", "v3"]), st.integers(3, 9), st.integers(0, 3), st.integers(0, 2))
def test_meshes_match_mesh_tensorflow(generation, log_cores, log_model, log_ensemble):
    topology, model = f"{generation}-{2**log_cores}", 2**log_model
    ensemble = 2 ** min(log_ensemble, log_cores - log_model)
    ours = on_tpu(topology, model, ensemble_parallelism=ensemble).mesh_shape
    assert ours == mtf_utils.tpu_mesh_shape(topology, model, ensemble)


@seeded
@given(
    st.sampled_from(METHODS),
    st.integers(1, 9),
    st.integers(1, 600),
    st.integers(1, 600),
    st.integers(0, 3),
)
def test_batch_sizes_match_mesh_tensorflow(method, multiple, inputs, targets, log_model):
    lengths = {"inputs": inputs, "targets": targets}
    value = 8 * multiple * (max(inputs, targets) if "tokens" in method else 1)
    model = on_tpu("v3-8", 2**log_model, sequence_length=lengths, batch_size=(method, value))
    theirs = mtf_utils.compute_batch_size(
        lengths, model.mesh_shape, model.layout_rules, (method, value)
    )
    assert model.batch_size == theirs


def test_assigning_a_batch_size_works_it_out_again():
    model = on_tpu("v3-8", 2, sequence_length={"inputs": 64, "targets": 128}, batch_size=8)
    model.batch_size = ("tokens_per_replica", 1024)
    assert model.batch_size == 1024 // 128 * 4
    with pytest.raises(UsageError, match=r"batch_size=6 gives 6 rows.*4 replicas.*Use 4 or 8"):
        model.batch_size = 6
    assert model.batch_size == 32


@pytest.mark.parametrize(
    ("topology", "devices"),
    {
        **{"v2-8": 8, "v2-32": 32, "v3-8": 8, "v3-32": 32, "v4-8": 4, "v4-16": 8},
        **{"v5e-1": 1, "v5e-8": 8, "v5litepod-4": 4, "v5p-8": 4, "v5p-16": 8},
        **{"v6e-1": 1, "v6e-4": 4, "v6e-8": 8, "tpu7x-8": 8, "tpu7x-16": 16},
        **{"1x1": 2, "2x2": 8, "4x4": 32, "4x4x4_twisted": 128, "v2:2x2": 8, "v3:4x4": 32},
        **{"v4:2x2x1": 4, "v5e:1x1": 1, "v5e:2x4": 8, "v5p:2x2x2": 8, "v6e:2x2": 4},
        **{"tpu7x:2x2x1": 8, "tpu7x:2x2x2": 16, "tpu8t-8": 8, "tpu8i:2x2x1": 8},
    }.items(),
)
def test_device_counts(topology, devices):
    assert math.prod(on_tpu(topology).mesh_shape.to_integer_list) == devices


def test_a_hierarchical_tiling_matches_mesh_tensorflow():
    tiling = [("batch", None), ("model", [2, 1, 2])]
    assert on_tpu("v3-32", tiling).mesh_shape == mtf_utils.tpu_mesh_shape("v3-32", tiling)


def test_mesh_shape_outranks_the_topology_and_no_tpu_means_one_device():
    shape = mtf.convert_to_shape("model:2,batch:4")
    assert on_tpu("v3-8", 8, mesh_shape="model:2,batch:4").mesh_shape == shape
    rules = mtf.convert_to_layout_rules("batch:batch,heads:model")
    assert MtfModel("unused", mesh_shape=shape, layout_rules=rules).batch_size == 4
    assert MtfModel("unused", None, tpu_topology="v3-8", model_parallelism=2).mesh_shape.size == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tpu": "t", "model_parallelism": 3}, r"model_parallelism=3 must divide.*\[1, 2, 4, 8\]"),
        (
            {"tpu": "t", "runtime": "xla", "model_parallelism": 4, "pipeline_stages": 4},
            r"the 2 devices of each of the pipeline_stages=4 of tpu_topology='v2-8'.*\[1, 2\]",
        ),
        ({"tpu": "t", "tpu_topology": "v9-8"}, r"'v9-8' is not a TPU slice.*v5e"),
        ({"tpu": "t", "tpu_topology": "v4:2x2"}, r"has 2 axes, but a v4 grid has 3"),
        ({"tpu": "t", "model_parallelism": 4, "ensemble_parallelism": 4}, r"Use one of \[1, 2\]"),
        ({"batch_size": ("tokens_per_batch", 1000)}, r"multiple of.*512\. Use 512 or 1024"),
        ({"batch_size": ("token_per_batch", 1024)}, r"Did you mean 'tokens_per_batch'"),
        ({"batch_size": 0}, r"batch_size=0 must be a whole number, 1 or more"),
        ({"batch_size": 6, "microbatches": 4}, r"microbatches=4 must divide.*\[1, 2, 3, 6\]"),
        ({"sequence_length": {"input": 8}}, r"Did you mean 'inputs'"),
        ({"mesh_shape": "batch=2"}, r"must be a list of pairs"),
        ({"mesh_shape": "data:2"}, r"No layout rule names the mesh axis 'data'"),
        ({"mesh_devices": ["cpu:0", "cpu:1"]}, r"lists 2 devices, but the mesh.*'batch:2'"),
        ({"model_type": "t5"}, r"Use one of: bitransformer, lm, delimited_lm, aligned"),
        ({"learning_rate_schedule": -0.1}, r"-0\.1 must be a number that is not negative"),
        ({"variable_filter": "("}, r"must be a regular expression"),
        ({"precision": "float8"}, r"Use one of: float32, bfloat16"),
        ({"fully_sharded": True, "runtime": "estimator"}, r"needs the xla runtime"),
    ],
)
def test_a_bad_setting_is_refused_by_the_constructor(options, message):
    with pytest.raises(UsageError, match=message):
        MtfModel("unused", **options)
