"""GPT-2: its import, tokenizer, optimizer and export."""

import json
import shutil

import gin
import huggingface_hub
import mesh_tensorflow as mtf
import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
import toy

from mtf_model import MtfModel, UsageError, cli
from mtf_model.layers import AdamW
from mtf_model.pipeline import PipelineModel, weight

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distilgpt2")
    assert cli.main(["import", NAME, "--model_dir", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(NAME, "tokenizer.json"))


@pytest.fixture(scope="module")
def reference(shared):
    return [json.loads(line) for line in (shared / "reference/distilgpt2.jsonl").open()]


@pytest.mark.parametrize("mesh", [None, toy.long("model:2")])
@pytest.mark.parametrize("longest", [20, toy.long(64)])
def test_distilgpt2_gives_the_recorded_outputs(mesh, longest, imported, reference, tokenizer):
    reference = [row for row in reference if len(row["ids"]) <= longest]
    assert len(reference) >= (16 if longest == 64 else 3)
    model = MtfModel(imported, mesh_shape=mesh, sequence_length=longest)
    # A token's log-probability is the difference between the scores of two prefixes.
    prefixes = [row["ids"][1:end] for row in reference for end in range(2, len(row["ids"]) + 1)]
    texts = tokenizer.decode_batch(prefixes)
    assert [encoded.ids for encoded in tokenizer.encode_batch(texts)] == prefixes
    scores = iter(model.score(targets=texts)[0])
    for row in reference:
        log_probs = np.diff([0, *(next(scores) for _ in row["log_probs"])])
        np.testing.assert_allclose(log_probs, row["log_probs"], 0, 0.001)
    model.sequence_length = {"inputs": longest, "targets": 12}
    outputs = model.generate([row["text"] for row in reference])
    assert outputs == tokenizer.decode_batch([row["greedy_ids"] for row in reference])


@pytest.mark.long
def test_export_gives_back_every_tensor(imported, tmp_path):
    folder = MtfModel(imported).export(tmp_path / "out", format="huggingface")
    original = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    )
    exported = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    toy.assert_close(
        exported, {k: v for k, v in original.items() if not k.endswith(".attn.bias")}, 0
    )
    with pytest.raises(UsageError, match=r"it has Layers\.sparse_attention = 'all'"):
        MtfModel(imported, layers={"sparse_attention": "all"}).export(
            tmp_path / "no", format="huggingface"
        )
    with pytest.raises(UsageError, match="tokenizer runs only in Python"):
        MtfModel(imported).export(tmp_path / "no")


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    """A Hugging Face folder of an untrained GPT-2 whose tokens are bytes. "!" is its id 0."""
    folder = tmp_path_factory.mktemp("tiny")
    small = tokenizers.ByteLevelBPETokenizer()
    small.train_from_iterator([], vocab_size=256, show_progress=False)
    small.add_special_tokens(["<|endoftext|>"])
    assert small.encode("!").ids == [0]
    small.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text("!a!!b!\n" * 8)
    flags = ["--gin_file", "gpt2.tiny", "--gin_param", "num_layers = 1", "--vocabulary", folder]
    for command in (
        ["train", "--data", folder / "text.txt", "--steps", 0, *flags],
        ["export", "--format", "huggingface", "--export_dir", folder / "hub"],
    ):
        assert cli.main([*map(str, command), "--model_dir", str(folder / "scratch")]) == 0
    return folder


def test_the_commands_train_and_run_it_with_id_0_as_a_token(tiny_folder, command, tmp_path):
    text, run = tiny_folder / "text.txt", ["--model_dir", tmp_path / "run"]
    assert command("import", tiny_folder / "hub", *run)[0] == 0
    before = float(command("score", *run, "--data", text)[1].split()[0])
    assert before == pytest.approx(-6 * np.log(257), abs=1)
    flags = [
        "--sequence_length",
        16,
        "--batch_size",
        4,
        "--gin_param",
        "warmup_cosine.peak_rate = 0.02",
    ]
    assert command("train", *run, "--data", text, "--steps", 100, "--log_every", 1, *flags)[0] == 0
    (tmp_path / "prompts.txt").write_text("!a\n")
    assert command("predict", *run, "--input_file", tmp_path / "prompts.txt")[1] == "!!b!\n"
    schedule = optax.cosine_decay_schedule(0.02, 99, alpha=0.1)
    np.testing.assert_allclose(
        toy.logged(tmp_path / "run", "learning_rate"), schedule(np.arange(100)), 1e-5
    )


def test_a_folder_that_does_not_match_its_config_is_refused(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder / "hub", tmp_path / "hub")
    config = json.loads((folder / "config.json").read_text())
    for change, message in (
        ({"n_layer": 2}, "lacks 12 tensors, such as h.1"),
        ({"scale_attn_weights": False}, "has scale_attn_weights=False"),
    ):
        (folder / "config.json").write_text(json.dumps({**config, **change}))
        with pytest.raises(UsageError, match=message):
            MtfModel(tmp_path / "run").import_pretrained(folder)


def test_adamw_with_warm_up_is_optaxs(tmp_path):
    def cubes(x):
        return x * mtf.reduce_sum(
            sum(weight(n, "w:3") * mtf.square(weight(n, "w:3")) for n in ("kernel", "bias"))
        )

    gin.parse_config(
        [
            "warmup_cosine.warmup_steps = 3",
            "warmup_cosine.peak_rate = 0.1",
            "AdamW.weight_decay = 0.5",
        ]
    )
    model = PipelineModel(tmp_path, [cubes], lambda y, _: y, (), optimizer=AdamW)
    for steps in (0, 8):
        model.train(np.ones(4), np.ones(4), steps)
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 3, 8, 0.01)
    expected = toy.weights(tmp_path, 0)
    decays = {name: name.endswith("kernel") for name in expected}
    optimizer = optax.adamw(lambda count: schedule(count + 1), weight_decay=0.5, mask=decays)
    state = optimizer.init(expected)
    for _ in range(8):
        updates, state = optimizer.update(
            {n: 3 * w**2 for n, w in expected.items()}, state, expected
        )
        expected = optax.apply_updates(expected, updates)
    toy.assert_close(toy.weights(tmp_path), {n: np.array(w) for n, w in expected.items()}, 1e-5)
