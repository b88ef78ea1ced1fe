"""The disk cache never gives a stale or damaged program."""

import gin
import pytest
import toy

from mtf_model import MtfModel

import mesh_tensorflow as mtf  # isort: skip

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
