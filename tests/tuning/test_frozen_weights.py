"""What runs with frozen weights save, how they resume, and what they refuse."""

import itertools
import json
import re
import shutil

import chat_models
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import toy
from tiny_models import folder_of

from mtf_model import MtfModel, TrainingError, UsageError, register_task

SIZES = {"batch_size": 4, "sequence_length": toy.LENGTHS, "log_every": 1}
LORA = {"lora_rank": 2, "lora_targets": "q,v,wi", "lora_dropout": 0.1, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def preferences():
    """Prefers a phrase's translation with its words reversed to the right one."""

    def rows(pairs):
        every = [(text, " ".join(right.split()[::-1]), right) for text, right in pairs]
        names = ("prompt", "chosen", "rejected")
        return [dict(zip(names, row, strict=True)) for row in every if row[1] != row[2]]

    splits = {"train": rows(toy.TRAIN), "validation": rows(toy.TEST)}
    return register_task("reversals", **splits, objective="dpo", metrics=())


@pytest.fixture(scope="module")
def adapted(trained, tmp_path_factory):
    """Four steps of LoRA, validated and saved at every second one. Do not train in it."""
    path = tmp_path_factory.mktemp("adapted")
    MtfModel(path, save_every=2, validate_every=2, **SIZES, **LORA).finetune("toy", 4, trained())
    return path


def frozen_in(directory):
    reader = tf.compat.v1.train.NewCheckpointReader(f"{directory}/frozen.ckpt")
    names = reader.get_variable_to_shape_map().keys() - {"global_step"}
    return {name: reader.get_tensor(name) for name in names}


def test_the_base_is_saved_once_and_checkpoints_hold_only_adapters(adapted, trained):
    toy.assert_close(frozen_in(adapted), {**toy.weights(trained()), "lora_scale": np.array(2.0)}, 0)
    saved = toy.tensors(adapted).keys() - {"global_step"}
    assert all("/lora_" in name for name in saved)
    # Three attention layers with two targets, and two feed-forward layers with one.
    assert len(toy.weights(adapted)) == 2 * (3 * 2 + 2)
    assert any(name.endswith("/lora_b_slot_adam_m") for name in saved)


def test_inference_and_validation_see_the_base_plus_the_adapters(adapted, trained, tmp_path):
    expected, saved = toy.weights(trained()), toy.weights(adapted)
    for name in [name for name in expected if f"{name}/lora_a" in saved]:
        assert saved[f"{name}/lora_b"].any()
        expected[name] = expected[name] + 2 * saved[f"{name}/lora_a"] @ saved[f"{name}/lora_b"]
    merged = MtfModel(tmp_path, lora_rank=0)
    merged.import_pretrained(adapted)
    toy.assert_close(toy.weights(tmp_path), expected, 1e-6)
    result = MtfModel(adapted).eval("toy", summary_dir=tmp_path / "eval")
    assert result["loss"] == pytest.approx(toy.logged(adapted, "validation_loss")[-1], abs=1e-6)
    assert result["loss"] == pytest.approx(merged.eval("toy")["loss"], abs=1e-6)


def test_lora_resumes_bit_for_bit_without_its_pretrained_model(adapted, tmp_path):
    copy = shutil.copytree(adapted, tmp_path / "copy")
    for path in copy.glob(f"model.ckpt-{toy.TRAINED_STEPS + 4}.*"):
        path.unlink()
    MtfModel(copy, log_every=1).train("toy", toy.TRAINED_STEPS + 4)
    toy.assert_close(toy.tensors(copy), toy.tensors(adapted), 0)
    assert toy.logged(copy, "loss") == toy.logged(adapted, "loss")


@pytest.mark.long
@pytest.mark.parametrize("method", ["dpo", "teacher", "dpo with lora", "lora in int8"])
def test_a_run_resumes_bit_for_bit(method, trained, untrained, preferences, tmp_path):
    task, options = {
        "dpo": (preferences, {"dpo_beta": 0.5}),
        "teacher": ("toy", {"teacher": untrained}),
        "dpo with lora": (preferences, {"lora_rank": 2}),
        "lora in int8": ("toy", {"lora_rank": 2, "frozen_dtype": "int8"}),
    }[method]
    for name, stops in (("whole", [4]), ("resumed", [2, 4])):
        for steps in stops:
            model = MtfModel(tmp_path / name, learning_rate=0.01, **SIZES, **options)
            model.finetune(task, steps, trained())
    toy.assert_close(toy.tensors(tmp_path / "resumed"), toy.tensors(tmp_path / "whole"), 0)


def test_dpo_on_all_weights_validates_as_its_checkpoint_evaluates(trained, preferences, tmp_path):
    model = MtfModel(tmp_path, validate_every=2, learning_rate=0.01, **SIZES)
    model.finetune(preferences, 2, trained())
    result = MtfModel(tmp_path).eval(preferences)
    for name in ("loss", "preference_accuracy"):
        assert toy.logged(tmp_path, f"validation_{name}")[-1] == pytest.approx(result[name], 1e-5)


FAMILIES = {folder.name: folder for folder in sorted(toy.FIXTURES.glob("*decoders/*"))}
COPIES = itertools.product(FAMILIES, ("teacher", "dpo", "dpo with lora"))
IN_CI = {("marian", "teacher"), ("bart", "dpo with lora")}


@pytest.mark.parametrize(
    ("family", "method"), [case if case in IN_CI else toy.long(*case) for case in COPIES]
)
def test_a_frozen_copy_computes_what_its_model_does(family, method, data, preferences, tmp_path):
    """BART's bias on the logits, which is never trained, is part of the copy too."""
    task, options, difference = {
        "teacher": ("toy", {"teacher": FAMILIES[family]}, "teacher_divergence"),
        "dpo": (preferences, {}, "reward_margin"),
        "dpo with lora": (preferences, {"lora_rank": 2}, "reward_margin"),
    }[method]
    sizes = {**SIZES, "sequence_length": 32, "extra_gin_bindings": ["dropout_rate = 0.0"]}
    MtfModel(tmp_path, **sizes, **options).finetune(task, 1, FAMILIES[family])
    assert toy.logged(tmp_path, f"objective/{difference}") == pytest.approx([0], abs=1e-5)
    assert not [name for name in toy.tensors(tmp_path) if name.startswith(("teach", "reference"))]


def test_dpo_on_adapters_shares_the_base_and_raises_preference_accuracy(
    adapted, preferences, tmp_path
):
    before = MtfModel(adapted).eval(preferences, summary_dir=tmp_path / "eval")
    options = {"validate_every": 160, "best_metric": "preference_accuracy", "dpo_beta": 0.05}
    options |= {"learning_rate": 0.01, "schedule": "cosine"}  # A higher, constant rate is erratic.
    MtfModel(tmp_path / "dpo", **SIZES, **options).finetune(preferences, 160, adapted)
    assert toy.logged(tmp_path / "dpo", "objective")[0] == pytest.approx(np.log(2), abs=1e-5)
    copies = {n: x for n, x in frozen_in(tmp_path / "dpo").items() if n.startswith("reference/")}
    toy.assert_close(copies, {f"reference/{n}": x for n, x in toy.weights(adapted).items()}, 0)
    after = toy.logged(tmp_path / "dpo", "validation_preference_accuracy")[-1]
    assert before["preference_accuracy"] < 25
    assert after > 50


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_language_models_margin_is_that_of_its_answers_alone(family, tmp_path):
    rows = [("one two", "three", "four five"), ("a", "b c d", "e"), ("red", "cat", "dog")]
    columns = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    sizes = {"batch_size": 2, "sequence_length": 12, "log_every": 1, "save_every": 1}
    model = MtfModel(tmp_path, lora_rank=2, learning_rate=0.02, dpo_beta=0.5, **sizes)
    task = register_task("pairs", train=columns, objective="dpo")
    for steps in (0, 2):
        model.finetune(task, steps, toy.FIXTURES / "decoders" / family)
    likelihoods = []
    for side in (1, 2):
        answers = register_task("answers", validation=[(r[0], r[side]) for r in rows], metrics=())
        before, after = model.eval(answers, [0, 1])
        likelihoods.append((before["loss"] - after["loss"]) * after["tokens"] / len(rows))
    expected = 0.5 * (likelihoods[0] - likelihoods[1])
    assert toy.logged(tmp_path, "examples") == [3, 6]
    assert toy.logged(tmp_path, "objective/reward_margin") == pytest.approx([0, expected], abs=1e-5)
    assert expected > 0.01


@pytest.mark.parametrize(
    ("dtype", "runtime"),
    [("int8", "estimator"), toy.long("int8", "xla"), toy.long("bfloat16", "xla")],
)
def test_a_narrow_base_computes_with_its_rounded_matrices(dtype, runtime, untrained, tmp_path):
    folder = MtfModel(untrained).export(tmp_path / "rounded", format="huggingface")
    tensors = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    for name, value in tensors.items():
        if value.ndim == 2 and dtype == "bfloat16":
            tensors[name] = value.astype("bfloat16").astype(np.float32)
        elif value.ndim == 2 and ".block." in name and "bias" not in name:
            scales = np.abs(value).max(1, keepdims=True) / 127
            tensors[name] = np.rint(value / scales) * scales
    safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
    options = {**SIZES, **toy.SGD, "lora_rank": 2, "lora_targets": "q", "runtime": runtime}
    MtfModel(tmp_path / "plain", **options).finetune("toy", 1, folder)
    narrow = MtfModel(tmp_path / "narrow", frozen_dtype=dtype, **options)
    narrow.finetune("toy", 1, untrained)
    toy.assert_close(toy.weights(tmp_path / "narrow"), toy.weights(tmp_path / "plain"), 1e-5)
    assert (
        frozen_in(tmp_path / "narrow")["shared/embedding"] == tensors["shared.weight"]
    ).all() == (dtype == "int8")


def test_the_plan_counts_no_gradients_or_optimizer_state_for_the_base(tmp_path):
    def memory(**options):
        model = MtfModel(tmp_path, gin_file="t5.1.0.tiny", optimizer="adamw", **options)
        return model.plan(vocab_size=128)["estimated_memory"]

    whole, lora = memory(), memory(lora_rank=1, lora_targets="q", frozen_dtype="int8")
    assert lora["optimizer"] < whole["optimizer"] / 50
    assert lora["gradients"] < whole["gradients"] / 50
    assert lora["weights"] < whole["weights"] / 2


def test_a_student_starts_from_chosen_blocks(data, tmp_path):
    toy.model(tmp_path / "deep", data, ["num_layers = 3"]).train("toy", 0)
    student = MtfModel(tmp_path / "student", keep_layers="2,1", **SIZES)
    for _ in range(2):
        student.finetune("toy", 0, tmp_path / "deep")
    deep, shallow = toy.weights(tmp_path / "deep"), toy.weights(tmp_path / "student")
    assert shallow.keys() == {name for name in deep if "block_002" not in name}
    for name, value in shallow.items():
        source = name if "relative_attention" in name else name.replace("block_000", "block_002")
        np.testing.assert_array_equal(value, deep[source], name)
    with pytest.raises(UsageError, match=r"keep_layers=\[3\] counts blocks from 0.* has 3"):
        MtfModel(tmp_path / "other", keep_layers=[3]).finetune("toy", 0, tmp_path / "deep")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 4}, "lora_alpha=4.0 would have no effect. Give lora_rank"),
        ({"dpo_beta": 1}, "dpo_beta=1.0 would have no effect"),
        ({"teacher_weight": 1}, "teacher_weight=1.0 would have no effect. Give a teacher"),
        ({"frozen_dtype": "int8"}, "frozen_dtype='int8' would have no effect"),
        ({"lora_rank": 2**13}, "lora_rank=8192 is above the limit"),
        ({"lora_rank": 2, "lora_targets": "q_proj"}, "'q_proj'.* Choose among: q, k, v, o, wi, wo"),
        ({"lora_rank": 2, "lora_also_train": "head"}, "lora_also_train='head' matches none"),
        ({"teacher": toy.FIXTURES / "decoders/llama"}, "has another vocabulary than the student"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options, message, untrained, tmp_path):
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path / "run", **SIZES, **options).finetune("toy", 1, untrained)
    assert not (tmp_path / "run").exists()


def test_merging_forgets_the_adapters_settings_and_new_ones_get_a_schedule(
    adapted, notices, tmp_path
):
    MtfModel(tmp_path / "merged", lora_rank=0).import_pretrained(adapted)
    assert "lora" not in (tmp_path / "merged/operative_config.gin").read_text()
    MtfModel(tmp_path / "again", lora_rank=1).finetune("toy", 0, tmp_path / "merged")
    merged = toy.weights(tmp_path / "merged")
    sizes = [toy.rms(x) for name, x in merged.items() if re.search(r"/([qkvo]|kernel)$", name)]
    chosen = f"a cosine schedule with a peak of {np.median(sizes) / 100:.1g}."
    assert any(chosen in line for line in notices)
    assert len(toy.weights(tmp_path / "again")) == 2 * (3 * 4 + 2 * 2)


def test_adapters_go_on_with_added_tokens_whose_rows_are_trained(adapted, tmp_path):
    task = register_task("braces", train=[("red cat", "{ red")])
    model = MtfModel(tmp_path, add_tokens=["{"], **SIZES)
    model.finetune(task, 0, adapted)
    first = toy.weights(tmp_path)
    before, after = frozen_in(adapted)["shared/embedding"], first.pop("shared/embedding")
    toy.assert_close(first, toy.weights(adapted), 0)
    new = 3 + 2 * len(toy.WORDS)
    np.testing.assert_allclose(after[new], before[1:new].mean(0), 1e-5)
    model.finetune(task, 2, adapted)
    assert np.abs(toy.weights(tmp_path)["shared/embedding"][new] - after[new]).min() > 0


@pytest.mark.long
def test_a_step_that_diverges_is_recovered_beside_its_base(trained, tmp_path):
    def rate(step):
        return tf.where(step < toy.TRAINED_STEPS + 3, 0.02, float("inf"))

    options = {**SIZES, **LORA, "learning_rate": None, "learning_rate_schedule": rate}
    MtfModel(tmp_path / "whole", **options).finetune("toy", 3, trained())
    with pytest.raises(TrainingError):
        MtfModel(tmp_path / "run", save_every=2, **options).finetune("toy", 6, trained())
    toy.assert_close(toy.tensors(tmp_path / "run"), toy.tensors(tmp_path / "whole"), 0)


def test_a_pipeline_refuses_a_second_model(untrained, preferences, tmp_path):
    for task, options in (("toy", {"teacher": untrained}), (preferences, {})):
        with pytest.raises(
            UsageError, match="needs a forward pass of its own, and pipeline_stages"
        ):
            MtfModel(tmp_path, pipeline_stages=2, **SIZES, **options).finetune(task, 1, untrained)


def test_a_directory_keeps_its_method(adapted, copy_of_trained, preferences, tmp_path):
    copy = shutil.copytree(adapted, tmp_path / "adapted")
    before = toy.snapshot(tmp_path)
    for path, task, options, message in (
        (copy, "toy", {"lora_alpha": 1}, "have lora_alpha=4.0, and this run has 1.0"),
        (copy, "toy", {"lora_rank": 0}, "have lora_rank=2, and this run has None"),
        (copy, preferences, {"lora_dropout": 0}, "began without a reference model"),
        (copy_of_trained, "toy", {"lora_rank": 2}, "began without .* frozen"),
    ):
        with pytest.raises(UsageError, match=message):
            MtfModel(path, **options).train(task, 500)
    assert toy.snapshot(tmp_path) == before
    (copy / "frozen.ckpt.index").unlink()
    with pytest.raises(UsageError, match=r"holds LoRA adapters, and their base model.* is missing"):
        MtfModel(copy).generate("red")


def test_lora_can_begin_in_an_imported_directory(untrained, tmp_path):
    folder = MtfModel(untrained).export(tmp_path / "base", format="huggingface")
    MtfModel(tmp_path / "run").import_pretrained(folder)
    model = MtfModel(tmp_path / "run", **SIZES, **LORA)
    model.train("toy", 1)
    config = json.loads(
        (tmp_path / model.export(format="peft") / "adapter_config.json").read_text()
    )
    assert config["base_model_name_or_path"] == folder
    with pytest.raises(UsageError, match=r"holds LoRA adapters, and .*ckpt-0 has none"):
        model.export(format="peft", checkpoint_step=0)

    for field, value, message in (
        ("use_dora", True, "has use_dora=True, and only LoRA"),
        ("init_lora_weights", "pissa", "has init_lora_weights='pissa'"),
        ("lora_alpha", "8", "is damaged: lora_alpha is '8'"),
        ("base_model_name_or_path", "/no/such/model", "neither a Hugging Face folder"),
        ("base_model_name_or_path", str(toy.FIXTURES / "decoders/llama"), "does not fit a matrix"),
    ):
        (tmp_path / "run/peft-1/adapter_config.json").write_text(
            json.dumps({**config, field: value})
        )
        with pytest.raises(UsageError, match=message):
            MtfModel(tmp_path / "again").import_pretrained(tmp_path / "run/peft-1")


def test_an_adapter_that_taught_a_base_model_to_chat_is_exported_with_its_end_of_turn(tmp_path):
    base = chat_models.write_model(tmp_path / "base", end="</s>")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "in spring"}]
    options = {"learning_rate": 0.03, "batch_size": 1, "sequence_length": 32}
    tuned = MtfModel(tmp_path / "run", lora_rank=8, lora_also_train="logits", **options)
    tuned.finetune(register_task("chats", train=[{"messages": turns}]), 60, base)
    adapter = MtfModel.from_pretrained(tuned.export(format="peft"))
    assert adapter.generate("a", max_new_tokens=12) == "in spring"


@pytest.mark.parametrize("kind", ["llama", *map(toy.long, ("gpt2", "bart", "t5"))])
def test_new_adapters_are_uniform_within_pefts_bound(kind, tmp_path):
    task = register_task("pairs", train=toy.TEST)
    MtfModel(tmp_path, lora_rank=32).finetune(task, 0, folder_of(kind))
    firsts = [x for name, x in toy.weights(tmp_path).items() if name.endswith("/lora_a")]
    assert firsts
    for matrix in firsts:
        assert 0.9 < np.abs(matrix).max() * len(matrix) ** 0.5 <= 1
