"""The decoder-only families, each with two end tokens, against what transformers recorded.

scripts/fixtures/decoder_references.py made the tiny models and their results.
"""

import pathlib
import re

import numpy as np
import pytest
import safetensors.numpy
import toy
from tiny_models import (
    ESTIMATOR,
    FLASH,
    SAVING,
    SPLIT,
    cases,
    changed,
    expected_of,
    importer,
    in_transformers,
    named,
    read,
    tensors_in,
)

from mtf_model import MtfModel, UsageError, register_task

FOLDERS = toy.FIXTURES / "decoders"
LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
FAMILIES = (*LLAMAS, "gpt2", "gpt_neox", "gemma2", "gemma3")
LENGTHS = {"inputs": 16, "targets": 10}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    return importer(tmp_path_factory)


@pytest.mark.parametrize(
    ("kind", "options"),
    cases(
        FAMILIES,
        [("llama", SPLIT), ("mistral", {}), ("qwen2", {}), ("qwen3", SPLIT)]
        + [(kind, {}) for kind in ("gpt2", "gpt_neox", "gemma2", "gemma3")],
        [{}, SPLIT, ESTIMATOR, {**ESTIMATOR, **SPLIT}, FLASH],
    )
    + cases(["gemma3_vision"], [], [{}]),
    ids=named,
)
def test_scores_and_greedy_text_are_transformers(kind, options, imported, tmp_path):
    expected = expected_of(kind)
    model = MtfModel(imported(kind), sequence_length=32, **options)
    scores, _ = model.score(targets=expected["texts"], scores_file=tmp_path / "out")
    np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)
    assert list(map(int, (tmp_path / "out.lengths").read_text().split())) == expected["lengths"]
    model.sequence_length = LENGTHS
    found = model.generate(expected["prompts"], return_scores=True)
    assert [each.text for each in found] == expected["outputs"]
    np.testing.assert_allclose([each.score for each in found], expected["output_scores"], 0, 1e-4)


@pytest.mark.parametrize(
    ("kind", "options"), cases(FAMILIES, [("qwen2", {})], [{}, SPLIT, ESTIMATOR]), ids=named
)
def test_beams_have_the_scores_of_their_texts(kind, options, imported):
    prompts = expected_of(kind)["prompts"]
    model = MtfModel(imported(kind), sequence_length=LENGTHS, **options)
    found = [each for row in model.generate(prompts, beam_size=3, n_best=2) for each in row]
    scores, _ = model.score(prompts, [each.text for each in found])
    np.testing.assert_allclose([each.score for each in found], scores, 0, 1e-4)


def test_a_beam_finishes_at_a_second_end_token_on_both_runtimes(imported):
    prompts = expected_of("mistral")["prompts"]
    models = [MtfModel(imported("mistral"), sequence_length=LENGTHS, **o) for o in ({}, ESTIMATOR)]
    engines, graphs = (
        [each for row in model.generate(prompts, beam_size=3, n_best=3) for each in row]
        for model in models
    )
    assert [each.text for each in graphs] == [each.text for each in engines]
    for name in ("score", "normalized_score"):
        ours, expected = ([getattr(each, name) for each in found] for found in (graphs, engines))
        np.testing.assert_allclose(ours, expected, 0, 1e-4)


def test_nothing_follows_an_end_token_when_most_tokens_are_one(imported, runtime):
    layers = {"end_tokens": list(range(2, 22))}  # A token is a character, and these are a to t.
    model = MtfModel(imported("mistral"), sequence_length=LENGTHS, layers=layers, runtime=runtime)
    # With this length penalty, a beam that went on would win.
    prompts = expected_of("mistral")["prompts"]
    found = model.generate(prompts, beam_size=2, alpha=4.0, return_scores=True)
    ended = [each for each in found if re.search("[a-t]", each.text)]
    assert ended
    for each in ended:
        assert re.fullmatch("[^a-t]*[a-t]", each.text)
        assert each.normalized_score == pytest.approx(each.score / ((5 + len(each.text)) / 6) ** 4)


@pytest.mark.parametrize(
    ("kind", "options"), cases(FAMILIES, [("mistral", {})], [{}, SPLIT]), ids=named
)
def test_sampling_from_the_likeliest_token_is_greedy(kind, options, imported):
    expected = expected_of(kind)
    model = MtfModel(imported(kind), sequence_length=LENGTHS, **options)
    assert model.generate(expected["prompts"], temperature=2.0, top_k=1) == expected["outputs"]


@pytest.mark.parametrize(
    ("kind", "options"),
    cases(
        FAMILIES,
        [("llama", SPLIT), ("qwen2", FLASH)],
        [{}, SPLIT, ESTIMATOR, FLASH, SAVING, {"microbatches": 2}, {"pipeline_stages": 2}],
    ),
    ids=named,
)
def test_an_sgd_step_on_packed_rows_is_transformers(kind, options, tmp_path):
    expected = expected_of(kind)
    (tmp_path / "train.txt").write_text("\n".join(expected["training"]))
    task = register_task("texts", train=tmp_path / "train.txt").name
    settings = {**toy.SGD, "learning_rate_schedule": expected["rate"], "batch_size": 2, **options}
    settings["extra_gin_bindings"] = "dropout_rate = 0.0"
    model = MtfModel(tmp_path / "run", sequence_length=22, **settings)
    model.finetune(task, 1, FOLDERS / kind)
    folder = MtfModel(tmp_path / "run").export(tmp_path / "out", format="huggingface")
    toy.assert_close(
        safetensors.numpy.load_file(f"{folder}/model.safetensors"),
        safetensors.numpy.load_file(FOLDERS / kind / "stepped.safetensors"),
        1e-4,
    )


@pytest.mark.parametrize("kind", FAMILIES)
def test_export_gives_back_each_tensor_and_file(kind, imported, tmp_path):
    ours = pathlib.Path(MtfModel(imported(kind)).export(tmp_path / "out", format="huggingface"))
    theirs = FOLDERS / kind
    toy.assert_close(
        *(safetensors.numpy.load_file(each / "model.safetensors") for each in (ours, theirs)), 0
    )
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (ours / name).read_text() == (theirs / name).read_text()
    assert read(ours / "tokenizer_config.json") == read(theirs / "tokenizer_config.json")
    generation, original = (read(each / "generation_config.json") for each in (ours, theirs))
    ends = sorted(original.pop("eos_token_id"))
    assert original.items() <= generation.items()
    config = read(ours / "config.json")
    assert sorted(generation["eos_token_id"]) == sorted(config["eos_token_id"]) == ends
    assert config["model_type"] == read(theirs / "config.json")["model_type"]


@pytest.mark.long
@pytest.mark.parametrize("kind", [*FAMILIES, "gemma3_vision"])
def test_transformers_reads_an_export_as_it_did_the_original(
    kind, imported, torch_python, tmp_path
):
    expected = expected_of(kind)
    folder = MtfModel(imported(kind)).export(tmp_path / "out", format="huggingface")
    found = in_transformers(torch_python, folder, kind)
    assert found["outputs"] == expected["outputs"]
    np.testing.assert_allclose(found["scores"], expected["scores"], 0, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("preset", ["llama.tiny", "gemma2.2B", "gemma3.4B", "pythia.70M"])
def test_a_preset_exports_a_tokenizer_that_adds_its_start_token(preset, torch_python, tmp_path):
    expected = expected_of("qwen3")
    (tmp_path / "train.txt").write_text("\n".join(expected["training"]))
    sizes = ["d_model = 64", "d_ff = 8", "d_kv = 8", "num_heads = 8", "num_layers = 2"]
    options = {"gin_file": preset, "extra_gin_bindings": [] if "tiny" in preset else sizes}
    model = MtfModel(tmp_path / "run", vocabulary=FOLDERS / "qwen3", sequence_length=32, **options)
    model.train(register_task("texts", train=tmp_path / "train.txt").name, 5)
    found = in_transformers(torch_python, model.export(format="huggingface"), "qwen3")
    np.testing.assert_allclose(model.score(targets=expected["texts"])[0], found["scores"], 0, 1e-4)


def test_a_pattern_of_windows_leaves_its_last_block_without_one(imported):
    layers = {"sliding_window_blocks": [], "sliding_window_pattern": 2}
    model, expected = MtfModel(imported("gemma3"), layers=layers), expected_of("gemma3")
    scores, _ = model.score(targets=expected["texts"])
    np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)


def test_rope_is_read_as_transformers_4_saved_it(imported, tmp_path):
    rope = read(FOLDERS / "llama/config.json")["rope_parameters"]
    older = {"rope_theta": rope.pop("rope_theta"), "rope_parameters": None}
    folder = changed(
        "llama", tmp_path, **older, rope_scaling={"type": rope.pop("rope_type"), **rope}
    )
    MtfModel(tmp_path / "run").import_pretrained(folder)
    configs = [each / "operative_config.gin" for each in (tmp_path / "run", imported("llama"))]
    assert configs[0].read_text() == configs[1].read_text()


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        (
            "gemma3",
            {
                **{"rope_theta": 200, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
                **{"rope_local_base_freq": 20.0, "sliding_window_pattern": 2, "layer_types": None},
            },
        ),
    ],
)
def test_the_fields_of_published_configs_mean_the_same(kind, older, imported, tmp_path):
    MtfModel(tmp_path / "run").import_pretrained(
        changed(kind, tmp_path, **older, rope_parameters=None)
    )
    configs = [each / "operative_config.gin" for each in (tmp_path / "run", imported(kind))]
    assert configs[0].read_text() == configs[1].read_text()


def test_a_gemma_3_with_a_vision_tower_is_exported_as_its_language_model(tmp_path):
    model = MtfModel.from_pretrained(FOLDERS / "gemma3_vision")
    ours = model.export(tmp_path / "out", format="huggingface")
    toy.assert_close(tensors_in(ours), tensors_in(FOLDERS / "gemma3"), 0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "has hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "has mscale"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor=None"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "has quantization_config="),
        ("llama", {"sliding_window": 4}, "has sliding_window=4, which is not implemented"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads=3, which must divide"),
        ("llama", {"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ("llama", {"mlp_bias": False}, "has no place for 6 tensors"),
        ("mistral", {"is_causal": False}, "has is_causal=False"),
        ("qwen2", {"layer_types": ["linear_attention", "full_attention"]}, "has layer_types"),
        ("qwen3", {"tie_word_embeddings": True}, "their values differ"),
        ("gpt_neox", {"num_attention_heads": 3}, "heads=3, which must divide hidden_size=16"),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.4}, "an even number of a head's 8"),
        ("gpt_neox", {"hidden_act": "mish"}, "has hidden_act='mish'"),
        ("gemma2", {"attention_bias": True}, "has attention_bias=True"),
        ("gemma3", {"use_bidirectional_attention": True}, "has use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"full_attention": 3}}, "damaged: full_attention is 3"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused(kind, fields, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path / "run").import_pretrained(changed(kind, tmp_path, **fields))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"sparse_attention": "all"}, "sparse_attention='all' cannot apply with attend_to_start"),
        ({"sliding_window_blocks": [2]}, "needs a block 2, counted from 0"),
        ({"rotary_fraction": 0}, "rotary_fraction=0 must be a number above 0, and at most 1"),
        ({"rotary_fraction": 0.4}, "d_kv is 8, of which a fraction of 0.4 is 3"),
        ({"parallel_residual": True}, r"Qwen2.*, it has Layers\.parallel_residual = True"),
        ({"end_tokens": [33]}, "must be below the vocabulary's size, 33"),
        ({"rotary_scaling": {"rope_type": "longrope"}}, "rope_type='longrope' is unknown"),
        ({"scale_tied_logits": True}, r"for Qwen2, it has Layers\.scale_tied_logits = True"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(layers, message, imported, tmp_path):
    with pytest.raises(UsageError, match=message):
        MtfModel(imported("qwen2"), layers=layers).export(tmp_path / "out", format="huggingface")
