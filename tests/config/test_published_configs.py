"""Operative configs that other projects published, unedited."""

import json
import shutil

import pytest
import toy


def parameters_of_t5(d_model, d_ff, heads, d_kv, layers, version="1.0"):
    """Counts a T5's weights. Version 1.1 gates its feed-forward layers and unties its logits."""
    inner, tables = {"1.0": (2, 1), "1.1": (3, 2)}[version]
    attention, feed_forward = 4 * d_model * heads * d_kv, inner * d_model * d_ff
    blocks = 3 * attention + 2 * feed_forward + 5 * d_model  # One of each stack, with its norms.
    return tables * 32128 * d_model + layers * blocks + 2 * (d_model + 32 * heads)


SMALL = parameters_of_t5(512, 2048, 8, 64, 6)
CONFIGS = {
    "code-completion-pretrain": SMALL,
    "code-completion-slanted": SMALL,
    "kgt5": parameters_of_t5(768, 3072, 12, 64, 12),
    "lance-pretrain": SMALL,
    "t5x-tiny": parameters_of_t5(32, 64, 2, 64, 2, "1.1"),
    "vipubmed-11b": parameters_of_t5(1024, 65536, 128, 128, 24),
    "vipubmed-base": parameters_of_t5(768, 2048, 12, 64, 12, "1.1"),
}
SHRINK = [
    *("num_layers = 1", "make_layer_stack.num_layers = 1", "Unitransformer.d_model = 16"),
    *("DenseReluDense.hidden_size = 16", "SelfAttention.num_heads = 2"),
    *("SelfAttention.key_value_size = 4", "run.init_checkpoint = None"),
]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_plans_trains_and_describes_a_pretrained_model(
    name, shared, data, tmp_path, command
):
    config = shared / "configs" / f"{name}.gin"
    status, output, errors = command("plan", "--gin_file", config, "--json")
    assert status == 0, errors
    assert json.loads(output)["parameters"] == CONFIGS[name]

    small = [
        *(f"--gin_param={binding}" for binding in SHRINK),
        "--batch_size=2",
        "--sequence_length=12",
    ]
    common = ["--data", data / "train.csv", "--vocabulary", data / "words.model", *small]
    # The oldest config is trained for real. For the rest, 0 steps build the graph and save it.
    steps = int(name == "kgt5")
    status, _, errors = command(
        "train", "--model_dir", tmp_path / "a", "--gin_file", config, "--steps", steps, *common
    )
    assert status == 0, errors
    shutil.copyfile(config, tmp_path / "a" / "operative_config.gin")
    status, _, errors = command(
        "train",
        "--model_dir",
        tmp_path / "b",
        "--pretrained",
        tmp_path / "a",
        "--steps",
        0,
        *common,
    )
    assert status == 0, errors
    toy.assert_close(toy.weights(tmp_path / "b"), toy.weights(tmp_path / "a"), 0)
