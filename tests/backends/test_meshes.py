"""Every way of splitting a model computes what one device does."""

import re

import numpy as np
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import MtfModel, UsageError

DROPOUT = ["dropout_rate = 0.1"]
EXPERTS = [
    "import mesh_tensorflow.transformer.moe",
    "make_layer_stack.layers = [@SelfAttention, @MoE1D]",
    "decoder/make_layer_stack.layers = [@SelfAttention, @EncDecAttention, @MoE1D]",
    "MoE1D.num_experts = 4",
    "MoE1D.hidden_size = 16",
    "MoE1D.group_size = 10",
    "MoE1D.second_policy_train = 'all'",
]
MESHES = {
    "batch": {"mesh_shape": "batch:4"},
    "model": {"mesh_shape": "model:4", "autostack": False},
    "both": {"mesh_shape": "batch:2,model:2"},
    "fully sharded": {"mesh_shape": "batch:2,model:2", "fully_sharded": True},
}


@pytest.mark.parametrize(
    ("model_type", "mesh"),
    [
        *(("bitransformer", mesh) for mesh in ("both", "fully sharded")),
        ("lm", "batch"),
        *(long("lm", mesh) for mesh in ("model", "both", "fully sharded")),
        *(long("bitransformer", mesh) for mesh in ("batch", "model")),
    ],
)
def test_meshes_train_as_one_device_does_with_dropout(model_type, mesh, five_steps):
    assert_same_training(
        five_steps(model_type, DROPOUT, **MESHES[mesh]), five_steps(model_type, DROPOUT)
    )


OWN_LAYOUT = {"mesh_shape": "rows:2,columns:2", "layout_rules": "d_model:rows,d_ff:columns"}


def test_layout_rules_of_ones_own_split_what_they_name_and_nothing_else(data):
    plan = toy.model("unused", data, model_type="lm", **OWN_LAYOUT).plan(compile=True)
    splits = {name.partition("layer_")[2]: w["split"] for name, w in plan["weights"].items()}
    assert splits["001/DenseReluDense/wi/kernel"] == {"d_model": ["rows"], "d_ff": ["columns"]}
    assert splits["000/SelfAttention/q"] == {"d_model": ["rows"]}
    # A device has half of d_model=32 and of d_ff=64, and all 128 rows of the embedding.
    parameters = set(re.findall(r"f32\[([\d,]+)\]\S* parameter\(", plan.program))
    assert {"16,32", "128,16"} <= parameters
    assert not {"32,64", "128,32", "64,16"} & parameters


@pytest.mark.quick
@toy.estimator_if_long
def test_layout_rules_of_ones_own_train_as_one_device_does(runtime, five_steps):
    split = five_steps("lm", DROPOUT, runtime=runtime, **OWN_LAYOUT)
    assert_same_training(split, five_steps("lm", DROPOUT))


def test_layout_rules_that_split_a_tensor_twice_over_one_axis_are_refused(data, tmp_path):
    layout = {"mesh_shape": "model:2", "layout_rules": "d_model:model,d_ff:model"}
    model = toy.model(tmp_path, data, **layout)
    for call in (model.plan, lambda: model.train("toy", 1)):
        with pytest.raises(UsageError, match=r"two dimensions of a tensor, .*d_ff=64.* one axis"):
            call()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        long("bitransformer", {"mesh_shape": "batch:2,model:2", "runtime": "estimator"}),
        ("lm", {"mesh_shape": "model:4", "mesh_devices": [f"cpu:{n}" for n in range(4)]}),
        long("lm", {"mesh_shape": "batch:4", "runtime": "estimator", "autostack": False}),
    ],
    ids=["both", "model on named devices", "batch"],
)
def test_the_estimator_splits_alike(model_type, options, five_steps):
    assert_same_training(
        five_steps(model_type, DROPOUT, **options), five_steps(model_type, DROPOUT)
    )


@pytest.mark.parametrize(
    ("model_type", "runtime"), [("bitransformer", "xla"), long("lm", "xla"), ("lm", "estimator")]
)
def test_microbatches(model_type, runtime, five_steps):
    split = five_steps(model_type, [], microbatches=2, mesh_shape="batch:2", runtime=runtime)
    assert_same_training(split, five_steps(model_type, []))


@pytest.mark.parametrize(
    ("model_type", "runtime"),
    [long("bitransformer", "xla"), ("lm", "xla"), long("lm", "estimator")],
)
def test_experts(model_type, runtime, five_steps):
    split = five_steps(
        model_type, EXPERTS, mesh_shape="batch:2", runtime=runtime, sequence_length=10
    )
    assert_same_training(split, five_steps(model_type, EXPERTS, sequence_length=10))


@toy.estimator_if_long
def test_ensembles(five_steps, runtime):
    bindings, members = ["Unitransformer.ensemble = 2"], {"ensemble_inputs": 2}
    whole = five_steps("lm", bindings, **members)
    assert_same_training(
        five_steps("lm", bindings, mesh_shape="ensemble:2", runtime=runtime, **members), whole
    )
    alone = toy.logged(five_steps("lm", []), "examples")
    assert toy.logged(whole, "examples")[1] == alone[3]  # Each member has batches of its own.


@toy.estimator_if_long
def test_decoding_and_scoring_on_a_mesh(trained, runtime):
    split = MtfModel(trained(), mesh_shape="batch:2,model:2", runtime=runtime, batch_size=24)
    whole = MtfModel(trained(), batch_size=24)
    for options in ({}, {"beam_size": 4}, {"temperature": 2.0, "top_k": 5, "seed": 3}):
        assert split.generate(toy.INPUTS, **options) == whole.generate(toy.INPUTS, **options)
    np.testing.assert_allclose(
        *(m.score(toy.INPUTS, toy.TARGETS)[0] for m in (split, whole)), 0, 1e-5
    )


def test_adafactors_state_moves_between_meshes_with_the_data_position(data, tmp_path):
    # These sizes are large enough for Adafactor to factor its state.
    bindings = [*DROPOUT, "AdafactorOptimizer.min_dim_size_to_factor = 16"]
    options = {"model_type": "lm", "learning_rate_schedule": 0.01}
    toy.model(tmp_path / "whole", data, bindings, **options).train("toy", 6)
    for last, mesh in (
        (3, {"mesh_shape": "batch:2", "fully_sharded": True}),
        (6, {"mesh_shape": "model:2"}),
    ):
        toy.model(tmp_path / "moved", data, bindings, **options, **mesh).train("toy", last)
    np.testing.assert_allclose(
        *(toy.logged(tmp_path / run, "loss") for run in ("moved", "whole")), 0, 1e-5
    )
    toy.assert_close(toy.weights(tmp_path / "moved"), toy.weights(tmp_path / "whole"), 1e-4)
