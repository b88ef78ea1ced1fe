"""The lengths, batch size and learning rate that a new run takes from its data."""

import json
import re

import numpy as np
import pytest
import seqio
import tensorflow as tf
import toy
from tiny_models import folder_of

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.io.messages import say_once
from mtf_model.layers import AdamW

UNSET = {"batch_size": None, "sequence_length": None}


def words(count):
    return " ".join(["red"] * count)


def chosen(notices):
    return [line for line in notices if line.startswith("Chosen for this data")]


def test_a_new_run_fits_its_data_and_keeps_that_when_it_resumes(untrained, data, tmp_path, notices):
    # With their ends, inputs have 8 tokens and targets 4, but for one long input and an outlier.
    rows = [(words(7), words(3))] * 2046 + [(words(59), words(3)), (words(400), words(3))]
    task, run = toy.task(tmp_path, rows), tmp_path / "run"
    MtfModel(run, log_every=1).finetune(task, 4, untrained)
    model = MtfModel(run, log_every=1)
    assert (model.sequence_length, model.batch_size) == ({"inputs": 64, "targets": 32}, 8)
    assert chosen(notices) == [
        "Chosen for this data: sequence_length inputs=64,targets=32; batch_size 8; a learning rate "
        "of 0.01 that falls to 0 over the second half of the run. A step has about 63 examples, "
        "and 0.049% of the examples are cut."
    ]
    assert toy.logged(run, "learning_rate") == pytest.approx([0.01, 0.01, 0.01, 0.005])
    assert toy.logged(run, "examples")[-1] == pytest.approx(4 * 64, abs=16)

    notices.clear()
    (states,) = model.encode([words(100)])
    assert len(states) == 101
    assert len(MtfModel(run, sequence_length=20).encode(words(100))) == 20

    model.finetune(task, 4, untrained)
    assert (chosen(notices), model.sequence_length["inputs"], model.batch_size) == ([], 64, 8)


@pytest.mark.parametrize(
    ("options", "bindings", "lengths", "rows"),
    [
        ({"sequence_length": 24}, [], (24, 24), 1),
        ({"batch_size": 5}, [], (16, 16), 5),
        ({"batch_size": ("tokens_per_batch", 1536)}, [], (16, 16), 96),
        ({"microbatches": 3, "mesh_shape": "batch:2"}, [], (16, 16), 6),
        ({}, ["utils.run.sequence_length = 40", "utils.run.batch_size = 3"], (40, 40), 3),
    ],
)
def test_what_is_given_is_kept(options, bindings, lengths, rows, data, tmp_path):
    toy.model(tmp_path, data, bindings, **{**UNSET, **options}).train("toy", 0)
    saved = MtfModel(tmp_path)
    assert (tuple(saved.sequence_length.values()), saved.batch_size) == (lengths, rows)


@pytest.mark.parametrize(
    ("options", "is_chosen"),
    [
        ({}, True),
        ({"optimizer": "adafactor"}, True),
        toy.long({"optimizer": "adamw"}, False),
        ({"learning_rate": 0.1}, False),
        toy.long({"extra_gin_bindings": "learning_rate_schedule_noam.multiplier = 2"}, False),
    ],
)
def test_only_adafactors_own_schedule_is_replaced(options, is_chosen, untrained, tmp_path, notices):
    MtfModel(tmp_path).import_pretrained(untrained)
    MtfModel(tmp_path, **options).train("toy", 1)
    assert ("a learning rate of" in "".join(chosen(notices))) == is_chosen


def test_an_optimizer_by_name_is_that_class(data, tmp_path):
    toy.model(tmp_path / "class", data, optimizer=AdamW).train("toy", 1)
    toy.model(tmp_path / "name", data, optimizer="adamw").train("toy", 0)
    toy.model(tmp_path / "name", data).train("toy", 1)
    toy.assert_close(toy.tensors(tmp_path / "name"), toy.tensors(tmp_path / "class"), 0)
    with pytest.raises(UsageError, match=r"'adam' is unknown. Use one of: adafactor, adamw, muon"):
        MtfModel(tmp_path, optimizer="adam")


def test_lengths_that_are_given_later_apply_to_inference_too(data, tmp_path):
    toy.model(tmp_path, data, **UNSET).train("toy", 0)
    assert len(MtfModel(tmp_path).encode(words(100))) == 101
    toy.model(tmp_path, data).train("toy", 1)
    assert len(MtfModel(tmp_path).encode(words(100))) == toy.LENGTHS["inputs"]


FAMILIES = ["t5", "umt5", "byt5", "bart", "marian", "t5gemma"]
FAMILIES += ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt_neox"]
FAMILIES += ["m2m100", "nllb", "mbart", "mbart50", "pegasus"]
PAIRS = [{"prompt": "the fox", "chosen": "jumps over", "rejected": "a lazy dog"}] * 4
# What multiplies the size of the weights, by whether a run has adapters and whether it is DPO.
FACTORS = {(True, False): 0.01, (True, True): 0.003, (False, False): 0.001, (False, True): 0.0001}


def size_of_the_first_block(folder):
    found = toy.weights(folder).items()
    in_it = [x for name, x in found if re.search(r"block_000/.*/([qkvo]|kernel)$", name)]
    return np.median([toy.rms(matrix[:64]) for matrix in in_it])


def rate_cases():
    in_ci = [("llama", True, False), ("gpt2", True, True)]
    cases = [(kind, *method) for kind in FAMILIES for method in FACTORS]
    return [case if case in in_ci else toy.long(*case) for case in cases]


def tuned(kind, has_adapters, is_dpo, steps, folder):
    """Imports a family's tiny model and trains it. Returns the rate that the docs' rule gives."""
    MtfModel(folder / "base").import_pretrained(folder_of(kind))
    rows = PAIRS if is_dpo else [("the fox", "jumps over")] * 4
    task = register_task("rates", train=rows, objective="dpo" if is_dpo else None)
    model = MtfModel(folder / "run", lora_rank=2 if has_adapters else None, log_every=1)
    model.finetune(task, steps, folder / "base")
    if "t5" in kind and kind != "t5gemma" and not has_adapters:  # These train with Adafactor.
        return 0.001 if is_dpo else 0.01
    return float(f"{FACTORS[has_adapters, is_dpo] * size_of_the_first_block(folder / 'base'):.1g}")


def printed_rate(notices):
    return float(re.search(r"(?:peak|rate) of ([\d.e-]*\d)", chosen(notices)[0])[1])


@pytest.mark.parametrize(("kind", "has_adapters", "is_dpo"), rate_cases())
def test_a_run_uses_the_rate_that_it_prints(kind, has_adapters, is_dpo, tmp_path, notices):
    documented = tuned(kind, has_adapters, is_dpo, 2, tmp_path)
    assert printed_rate(notices) == documented
    assert max(toy.logged(tmp_path / "run", "learning_rate")) == pytest.approx(documented)


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "llama"])
def test_every_familys_adapters_get_the_documented_rate(kind, tmp_path, notices):
    documented = tuned(kind, True, False, 0, tmp_path)
    assert printed_rate(notices) == documented
    config = (tmp_path / "run/operative_config.gin").read_text()
    assert f"run.learning_rate_schedule = {documented}\n" in config


def test_a_seqio_task_gets_the_rate_and_keeps_the_originals_sizes(
    untrained, data, tmp_path, notices
):
    def rows(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"inputs": [[3, 1]], "targets": [[4, 1]]})

    feature = seqio.Feature(seqio.SentencePieceVocabulary(str(data / "words.model")))
    source = seqio.FunctionDataSource(rows, ["train"])
    task = seqio.Task("ids", source, {"inputs": feature, "targets": feature})
    MtfModel(tmp_path, lora_rank=2).finetune(task, 0, untrained)
    peak = f"{size_of_the_first_block(untrained) / 100:.1g}"
    assert chosen(notices) == [f"Chosen for this data: a cosine schedule with a peak of {peak}."]


@pytest.mark.parametrize(("objective", "examples"), [(None, 16), ("dpo", 8)])
def test_a_small_file_gets_enough_steps_an_epoch(objective, examples, data, tmp_path, notices):
    row = {"prompt": words(15), "chosen": words(15), "rejected": "the " + words(14)}
    rows = [row if objective else (row["prompt"], row["chosen"])] * 512
    task = register_task("small", train=rows, objective=objective)
    toy.model(tmp_path, data, **UNSET).train(task, 0)
    assert f"A step has about {examples} examples" in chosen(notices)[0]


def test_lengths_come_from_the_data_up_to_the_models_own(data, tmp_path, notices):
    rows = [(words(700), words(3))] * 4
    toy.model(tmp_path / "relative", data, **UNSET).train(toy.task(tmp_path, rows), 0)
    assert MtfModel(tmp_path / "relative").sequence_length["inputs"] == 704
    bindings, options = ["Unitransformer.max_length = 600"], {"layers": {"positions": "learned"}}
    toy.model(tmp_path / "table", data, bindings, **options, **UNSET).train("rows", 0)
    assert MtfModel(tmp_path / "table").sequence_length["inputs"] == 600
    assert chosen(notices)[1].endswith(" and 100% of the examples are cut.")


def test_no_preference_is_cut_as_an_outlier(data, tmp_path, notices):
    short = {"prompt": "red", "chosen": "rot", "rejected": "blau"}
    rows = [short] * 200 + [{**short, "prompt": words(600)}]
    toy.model(tmp_path, data, **UNSET).train(register_task("p", train=rows, objective="dpo"), 0)
    assert MtfModel(tmp_path).sequence_length["inputs"] == 608


def test_a_few_dozen_examples_get_small_steps(data, tmp_path, notices):
    rows = [(words(15), words(15))] * 36
    toy.model(tmp_path / "run", data, **UNSET).train(toy.task(tmp_path, rows), 0)
    assert "A step has about 4 examples" in chosen(notices)[0]


@pytest.mark.parametrize("vocabulary", ["words.model", "bytes"])
def test_span_corruption_gets_its_sizes_and_sentinels(vocabulary, data, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{words(80)}\n" for _ in range(128)))
    task = register_task("spans", train=tmp_path / "text.txt", objective="span_corruption")
    named = data / vocabulary if vocabulary != "bytes" else vocabulary
    for steps in (0, 1) if vocabulary == "bytes" else (0,):
        toy.model(tmp_path / "run", data, vocabulary=named, **UNSET).train(task, steps)
    saved = MtfModel(tmp_path / "run")
    # These are the lengths of T5's own pre-training.
    assert (saved.sequence_length, saved.batch_size) == ({"inputs": 512, "targets": 114}, 16)
    manifest = json.loads((tmp_path / "run/mtf_model.json").read_text())
    assert manifest["vocabulary"]["targets"]["extra_ids"] == 100


@pytest.mark.long
def test_long_rows_that_were_chosen_train_with_flash_attention(data, tmp_path, notices):
    say_once.cache_clear()
    task = toy.task(tmp_path, [(words(2100), words(3))] * 2)
    toy.model(tmp_path / "chosen", data, batch_size=1, sequence_length=None).train(task, 1)
    assert any("flash attention" in line for line in notices)
    lengths = MtfModel(tmp_path / "chosen").sequence_length
    toy.model(tmp_path / "given", data, batch_size=1, sequence_length=lengths).train(task, 1)
    chosen_run, given_run = (toy.logged(tmp_path / run, "loss") for run in ("chosen", "given"))
    assert chosen_run == pytest.approx(given_run, abs=1e-5)
