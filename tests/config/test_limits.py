"""Every size has a limit, which is documented and is checked before anything is built."""

import json

import pytest
import toy

from mtf_model import MtfModel, UsageError, limits
from mtf_model.models import program

pytestmark = pytest.mark.quick

HUGE = 10**12


@pytest.fixture
def nothing_is_built(monkeypatch):
    monkeypatch.setattr(program, "assemble", lambda *_: pytest.fail("A graph was built."))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (
            {"mesh_shape": "batch:4096", "batch_size": 4096},
            "mesh_shape='batch:4096' comes to 4,096",
        ),
        ({"mesh_shape": "batch:512,model:512"}, "comes to 262,144"),
        ({"mesh_shape": "stage:512"}, "mesh_shape's stage=512"),
        ({"tpu": "local", "tpu_topology": f"v4-{HUGE}"}, "tpu_topology="),
        ({"tpu": "local", "tpu_topology": "4096x4096"}, "tpu_topology="),
        ({"batch_size": HUGE}, "rows in a batch"),
        ({"batch_size": ("tokens_per_replica", 12 * HUGE)}, "rows in a batch"),
        ({"batch_size": 2**16, "sequence_length": 2**16}, "tokens in a batch"),
        ({"sequence_length": {"targets": HUGE}}, r"sequence_length\['targets'\]"),
        *(
            ({name: HUGE}, f"{name}={HUGE}")
            for name in (
                *("sequence_length", "microbatches", "pipeline_stages", "hosts"),
                *("ensemble_inputs", "ensemble_parallelism", "iterations_per_loop"),
            )
        ),
        ({"layers": {"attention": "flash", "attention_block": 2**21}}, "attention_block"),
        ({"layers": {"token_types": 2**20}}, "token_types"),
        *(
            ({"extra_gin_bindings": f"{name} = {HUGE}"}, name)
            for name in (
                *("num_layers", "d_model", "d_ff", "d_kv", "num_heads"),
                *("decoder/make_layer_stack.num_layers", "Unitransformer.vocab_divisor"),
                *("Unitransformer.max_length", "Unitransformer.ensemble"),
                *("SelfAttention.relative_attention_num_buckets", "LocalSelfAttention.radius"),
            )
        ),
        ({"extra_gin_bindings": ["wide = 5000", "SelfAttention.num_heads = %wide"]}, "=5000"),
    ],
)
def test_a_size_above_its_limit_is_refused(options, named, data, tmp_path, nothing_is_built):
    with pytest.raises(UsageError, match=f"{named}.* limit of |limit of .* {named}"):
        toy.model(tmp_path / "run", data, **options).train("toy", 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("length", [{"steps": 10**18}, {"epochs": 1e9}])
def test_a_run_that_is_too_long_is_refused(length, data, tmp_path, nothing_is_built):
    with pytest.raises(UsageError, match="above the limit"):
        toy.model(tmp_path, data).train("toy", **length)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"beam_size": 10**6}),
        ({}, {"beam_size": 4, "n_best": 10**6}),
        ({}, {"temperature": 1.0, "top_k": HUGE}),
        ({"extra_gin_bindings": f"Bitransformer.decode.max_decode_length = {HUGE}"}, {}),
        ({"mesh_shape": "batch:4096", "batch_size": 4096}, {}),
    ],
)
def test_decoding_above_a_limit_is_refused(settings, options, untrained, nothing_is_built):
    with pytest.raises(UsageError, match="above the limit"):
        MtfModel(untrained, **settings).generate("red", **options)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "num_layers": HUGE},
        {"model_type": "t5", "vocab_size": HUGE},
        {"model_type": "gpt2", "n_layer": HUGE},
        {"model_type": "gpt2", "n_head": 0},
    ],
)
def test_a_hugging_face_config_is_checked_before_its_weights(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    name, value = list(config.items())[-1]
    with pytest.raises(UsageError, match=f"config.json's {name}={value} "):
        MtfModel(tmp_path / "run").import_pretrained(tmp_path)


def test_a_mesh_too_large_for_a_cpu_can_still_be_planned(data, tmp_path):
    plan = toy.model(tmp_path, data, mesh_shape="batch:4096", batch_size=4096).plan()
    assert "batch:4096" in str(plan)


def test_inference_that_runs_out_of_memory_names_the_settings(untrained):
    model = MtfModel(untrained, sequence_length=400_000)
    with pytest.raises(UsageError, match=r"ran out of memory in inference.* batch_size"):
        model.score(["red " * 399_000], ["rot"])


def test_the_reference_states_each_limit():
    text = (toy.ROOT / "docs/safety.md").read_text()
    rows = text.partition("## Limits")[2].partition("\n## ")[0].split("\n|")[3:]
    in_code = [limit.most for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [int(row.split("|")[1].replace(",", "")) for row in rows] == in_code
