"""The mesh that a plan takes when nobody names one, and what it counts for DPO."""

import json

import pytest
import toy

from mtf_model import MtfModel, UsageError


@pytest.mark.parametrize(
    ("heads", "topology", "mesh"),
    [(8, "v5e-8", {"model": 8}), (12, "v5e-8", {"batch": 2, "model": 4}), (12, "v5e-1", {})],
)
def test_the_originals_split_of_eight_is_halved_until_it_works(heads, topology, mesh, command):
    model = ("--gin_file", "t5.1.1.tiny", "--gin_param", f"num_heads = {heads}")
    status, output, _ = command("plan", *model, "--tpu_topology", topology, "--json")
    assert (status, json.loads(output)["mesh_shape"]) == (0, mesh)


def test_a_split_that_was_asked_for_is_not_changed(tmp_path):
    options = {"gin_file": "t5.1.1.tiny", "tpu": "name", "tpu_topology": "v5e-8"}
    options["extra_gin_bindings"] = "num_heads = 12"
    assert MtfModel(tmp_path, **options).mesh_shape.to_integer_list == [2, 4]
    with pytest.raises(UsageError, match="'heads' has size 12"):
        MtfModel(tmp_path, model_parallelism=8, **options).plan()


def test_dpo_counts_the_second_answer_and_the_reference_model(data, tmp_path):
    model = toy.model(tmp_path, data, sequence_length=256)
    plain, dpo = model.plan(), model.plan(objective="dpo")
    # Each answer has a forward and a backward pass, and the reference's forward pass besides.
    assert dpo["flops_per_step"] == pytest.approx(plain["flops_per_step"] * 2 * 4 / 3, rel=0.1)
    assert dpo["estimated_memory"]["weights"] == 2 * plain["estimated_memory"]["weights"]
    assert dpo["estimated_memory"]["activations"] > 1.5 * plain["estimated_memory"]["activations"]
