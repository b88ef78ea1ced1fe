"""A pipelined transformer computes what an unpipelined one does."""

import collections
import json
import shutil

import numpy as np
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import MtfModel, UsageError
from mtf_model.backends import jax_internals

BINDINGS = ["num_layers = 2", "dropout_rate = 0.1", "d_model = 32", "d_ff = 64"]
TYPE_OF = {"t5.1.0.tiny": "bitransformer", "t5.1.1.tiny": "bitransformer", "gpt2.tiny": "lm"}
TWO, FOUR = {"pipeline_stages": 2}, {"pipeline_stages": 4, "partition": "uniform"}
UNEVEN, MESH = {"pipeline_stages": 2, "partition": [3]}, {"mesh_shape": "stage:2,batch:2,model:2"}
INTERLEAVED = {**TWO, "virtual_stages": 2, "partition": "uniform"}
IN_CI = [("t5.1.0.tiny", INTERLEAVED), ("gpt2.tiny", MESH)]


def trained(five_steps, preset, **options):
    """Rows are padded unequally, and a row's microbatch is its number modulo 4."""
    rate = 0.05 if preset == "gpt2.tiny" else 0.5
    return five_steps(
        TYPE_OF[preset],
        BINDINGS,
        gin_file=preset,
        microbatches=4,
        learning_rate_schedule=rate,
        **options,
    )


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        (preset, options) if (preset, options) in IN_CI else long(preset, options)
        for preset in TYPE_OF
        for options in (TWO, FOUR, INTERLEAVED, UNEVEN, MESH, {**MESH, "fully_sharded": True})
    ],
    ids=str,
)
def test_stages_train_as_one_device_does_with_dropout(preset, options, five_steps):
    assert_same_training(trained(five_steps, preset, **options), trained(five_steps, preset))


@pytest.mark.long
@pytest.mark.parametrize("preset", ["gpt2.tiny", "t5.1.0.tiny"])
def test_recomputation_within_stages(preset, five_steps):
    layers = {
        "recompute": "full",
        "recompute_group": 2,
        "split_saved_inputs": True,
        "offload_saved_inputs": True,
    }
    pipelined = trained(
        five_steps, preset, mesh_shape="stage:2,model:2", partition=[2], layers=layers
    )
    assert_same_training(pipelined, trained(five_steps, preset))


@pytest.mark.long
def test_experts_clipping_frozen_weights_and_float16_within_stages(five_steps):
    from test_meshes import EXPERTS

    options = {
        "microbatches": 2,
        "sequence_length": 10,
        "clip_gradient_norm": 0.1,
        "variable_filter": "block_001|embedding",
    }
    runs = [five_steps("lm", [*EXPERTS, "num_layers = 2"], **options, **more) for more in (TWO, {})]
    np.testing.assert_allclose(*(toy.logged(run, "objective") for run in runs), 0, 1e-5)
    toy.assert_close(*map(toy.weights, runs), 1e-5)
    runs = [
        five_steps("lm", BINDINGS, microbatches=2, precision="float16", **more)
        for more in (INTERLEAVED, {})
    ]
    np.testing.assert_allclose(*(toy.logged(run, "loss") for run in runs), 0, 0.01)


def test_checkpoints_move_between_stage_counts_and_serve(data, tmp_path):
    """Adafactor's state, the tied embedding and the data's position all move."""
    options = {"model_type": "lm", "learning_rate_schedule": 0.01, "microbatches": 2}
    bindings = ["AdafactorOptimizer.min_dim_size_to_factor = 16"]
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    toy.model(whole, data, bindings, **options, save_checkpoints_steps=2).train("toy", 6)
    shutil.copytree(whole, moved, ignore=shutil.ignore_patterns("model.ckpt-[46]*", "checkpoint"))
    model = toy.model(moved, data, bindings, **options, pipeline_stages=2)
    model.train("toy", 4)
    served = [model.eval("toy"), MtfModel(whole).eval("toy", 4)]
    assert served[0] == pytest.approx(served[1], abs=1e-4)
    assert model.generate(toy.INPUTS) == MtfModel(whole).generate(toy.INPUTS, checkpoint_step=4)
    served = toy.tf.saved_model.load(model.export(eval_with_score=True))
    scores = served.signatures["serving_default"](targets=toy.tf.constant(toy.TARGETS[:2]))
    expected, _ = MtfModel(whole).score(targets=toy.TARGETS[:2], checkpoint_steps=4)
    np.testing.assert_allclose(scores["scores"], expected, 0, 1e-4)
    toy.model(moved, data, bindings, **options).train("toy", 6)
    np.testing.assert_allclose(*(toy.logged(run, "loss") for run in (moved, whole)), 0, 1e-5)
    toy.assert_close(toy.tensors(moved), toy.tensors(whole), 1e-4)


def lm(data, blocks, **options):
    return toy.model("unused", data, [f"num_layers = {blocks}"], model_type="lm", **options)


@pytest.mark.quick
def test_24_layers_on_4_stages(data):
    plan = lm(data, 24, pipeline_stages=4, microbatches=8, batch_size=8).plan()
    assert max(stage["parameters"] for stage in plan["stages"]) <= 0.35 * plan["parameters"]
    for stage in plan["stages"]:
        assert stage["estimated_memory"]["weights"] == 4 * stage["parameters"]
    assert [stage["live_microbatches"] for stage in plan["stages"]] == [4, 3, 2, 1]
    assert plan["idle_share"] == pytest.approx(np.mean(np.array(plan["schedule"]) == ""))
    assert "Stage 3 .  .  .  F0 B0 F1 B1" in str(plan)


@pytest.mark.quick
def test_interleaved_stages_take_turns_with_the_layers_and_idle_less(data):
    plan = lm(data, 6, microbatches=4, **INTERLEAVED).plan()
    indices = [[layer["index"] for layer in stage["layers"]] for stage in plan["stages"]]
    assert indices == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert plan["idle_share"] == pytest.approx(1 / 9)
    assert "0-1: transformer/embedding to transformer/block_000; 4-5: " in str(plan)


def test_in_inference_each_stage_holds_only_its_share_of_the_weights(copy_of_trained):
    staged = MtfModel(copy_of_trained, mesh_shape="stage:4")
    live_arrays = jax_internals.virtual_cpus(4)[0].client.live_arrays
    before = {id(array): array for array in live_arrays()}
    scores, _ = staged.score(toy.INPUTS, toy.TARGETS)
    loaded = [array for array in live_arrays() if id(array) not in before]
    held = collections.Counter()
    for shard in (shard for array in loaded for shard in array.addressable_shards):
        held[shard.device] += shard.data.size
    assert [*held.values()] == [sum(w.size for w in toy.weights(staged.model_dir).values()) / 4] * 4
    whole, _ = MtfModel(staged.model_dir).score(toy.INPUTS, toy.TARGETS)
    assert scores == pytest.approx(whole, abs=1e-4)


def planned_for_a_tpu(command, microbatches, *more):
    flags = ["--gin_file", "lm.tiny", "--vocab_size", 128, "--sequence_length", 128, "--json"]
    flags += ["--tpu_topology", "v5e-8", "--pipeline_stages", 2, "--model_parallelism", 2]
    flags += ["--microbatches", microbatches, "--batch_size", 4 * microbatches]
    return json.loads(command("plan", *flags, *more)[1])


def test_a_stage_holds_activations_only_for_its_live_microbatches(command):
    one, few, many = (planned_for_a_tpu(command, microbatches) for microbatches in (1, 4, 32))
    assert few["mesh_shape"] == {"stage": 2, "batch": 2, "model": 2}
    assert many["estimated_memory"] == few["estimated_memory"]
    first, last = (stage["estimated_memory"]["activations"] for stage in one["stages"])
    held = [stage["estimated_memory"]["activations"] for stage in few["stages"]]
    assert held == [stage["estimated_memory"]["activations"] for stage in many["stages"]]
    assert held[1] == last
    # A device has 2 rows of 128 tokens, and 1 of the 2 heads. Both stages have an attention layer,
    # whose backward pass reads its 128 by 128 weights, of two bytes or more each.
    attention = 2 * 128 * 128 * 2
    assert last > attention
    # The first stage holds what one more microbatch has saved, which is less than its whole peak.
    assert attention < held[0] - first < first


@toy.needs_libtpu
def test_a_pipeline_compiles_for_a_tpu(command):
    plan = planned_for_a_tpu(command, 4, "--compile")
    assert plan["fits"]
    assert plan["bytes_per_device"] == max(stage["bytes_per_device"] for stage in plan["stages"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("partition", "sizes"),
    [
        ("uniform", [3, 2, 2]),
        ("type:block", [3, 2, 2]),
        ("layer:Embedding|Logits|Block", [3, 2, 2]),
        ("1,2", [1, 1, 5]),
        ([0, 5, 6, 7], [5, 1, 1]),
    ],
)
def test_partitions(partition, sizes, data):
    stages = lm(data, 5, pipeline_stages=3, partition=partition).plan()["stages"]
    assert [len(stage["layers"]) for stage in stages] == sizes


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_stages": 4}, "pipeline_stages=4 is more than the model's 3 layers"),
        (
            {**TWO, "partition": "type:Conv"},
            "matches none of the layers.*Embedding, TransformerBlock, Logits",
        ),
        ({**TWO, "partition": [3]}, "Give 1 rising numbers from 1 to 2"),
        ({**TWO, "partition": "even"}, "Use one of: parameters, uniform, type:REGEX"),
        ({"partition": "uniform"}, "Give pipeline_stages too"),
        ({**TWO, "runtime": "estimator"}, "needs the xla runtime"),
        ({"virtual_stages": 2}, "Give pipeline_stages too"),
        (INTERLEAVED, "pipeline_stages=2 times virtual_stages=2 is more than the model's 3 layers"),
        ({**INTERLEAVED, "microbatches": 1}, "Give a multiple of 2 as microbatches"),
        ({**TWO, "mesh_shape": "stage:4"}, "differs from mesh_shape's stage:4"),
        ({"pipeline_stages": 3, "tpu_topology": "v5e-8"}, r"Use one of \[1, 2, 4, 8\]"),
    ],
)
def test_what_cannot_be_pipelined_is_refused(options, message, data):
    with pytest.raises(UsageError, match=message):
        lm(data, 1, **options).plan()
