"""The disk cache never gives a stale or damaged program."""

import gin
import jax
import mesh_tensorflow as mtf
import pytest
import toy

from mtf_model import MtfModel

FACTOR = [1.0]


@gin.configurable
def scaled_by_a_global(x, layer_stack, context):
    return x * FACTOR[0]


@gin.configurable
def scaled_as_it_is_lowered(x, layer_stack, context):
    return mtf.cwise(lambda values: values * FACTOR[0], [x])


@pytest.mark.parametrize("sublayer", ["scaled_by_a_global", "scaled_as_it_is_lowered"])
def test_a_change_in_a_users_layer_is_seen(sublayer, trained):
    def score(factor):
        FACTOR[0] = factor
        binding = f"LayerStack.sublayers_initial = [@{sublayer}]"
        return MtfModel(trained("lm"), extra_gin_bindings=binding).score(["red"], ["rot"])[0][0]

    assert score(1.0) > score(-1.0) + 1


@pytest.mark.quick
def test_a_program_is_traced_once_and_again_if_its_file_is_damaged(
    untrained, tmp_path, monkeypatch
):
    monkeypatch.setenv("MTF_MODEL_CACHE", str(tmp_path))
    expected = MtfModel(untrained).score(toy.INPUTS, toy.TARGETS)
    (stored,) = (tmp_path / "lowered").iterdir()
    inode = stored.stat().st_ino
    assert MtfModel(untrained).score(toy.INPUTS, toy.TARGETS) == expected
    assert stored.stat().st_ino == inode

    stored.write_bytes(stored.read_bytes()[:100])
    assert MtfModel(untrained).score(toy.INPUTS, toy.TARGETS) == expected
    assert stored.stat().st_size > 100


def test_the_layout_rules_are_part_of_the_key(data, tmp_path, monkeypatch):
    """No weight or input has the dimension `whole_vocab`, so only the rules tell these apart."""
    monkeypatch.setenv("MTF_MODEL_CACHE", str(tmp_path))
    options = {"model_type": "lm", "mesh_shape": "model:2", "layers": {"gather_logits": True}}
    for rules in ("vocab:model", "vocab:model,whole_vocab:model", "vocab:model"):
        plan = toy.model("unused", data, layout_rules=rules, **options).plan(compile=True)
        assert ("all-gather" in plan["collectives"]) == (rules == "vocab:model")
    assert len(list((tmp_path / "lowered").iterdir())) == 2


def test_an_executable_is_compiled_once_and_again_if_its_file_is_damaged(
    untrained, tmp_path, monkeypatch
):
    monkeypatch.setenv("MTF_MODEL_CACHE", str(tmp_path))
    options = dict(jax.config.values)

    def scores():
        return MtfModel(untrained).score(["red"], ["rot"])

    expected = scores()
    (stored,) = (tmp_path / "executables").iterdir()
    inode, content = stored.stat().st_ino, stored.read_bytes()
    assert scores() == expected
    assert [path.stat().st_ino for path in stored.parent.iterdir()] == [inode]

    stored.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert scores() == expected
    assert stored.stat().st_ino != inode
    assert jax.config.values == options

    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    scores()
    assert len(list(stored.parent.iterdir())) == 2
