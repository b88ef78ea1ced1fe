"""The disk cache never gives a stale or damaged program."""

import subprocess
import sys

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


def test_a_compiled_program_that_was_cut_short_is_replaced(untrained, tmp_path, monkeypatch):
    monkeypatch.setenv("MTF_MODEL_CACHE", str(tmp_path))
    script = f"""
import jax, mtf_model, pathlib, warnings
warnings.filterwarnings("error", ".*compilation cache")
jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "compiled")!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def scores():
    jax.clear_caches()
    return mtf_model.MtfModel({str(untrained)!r}).score(["red"], ["rot"])

expected = scores()
entries = list(pathlib.Path(jax.config.jax_compilation_cache_dir).glob("*-cache"))
for entry in entries:
    entry.write_bytes(entry.read_bytes()[:100])
assert scores() == expected
assert entries and all(entry.stat().st_size > 100 for entry in entries)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
