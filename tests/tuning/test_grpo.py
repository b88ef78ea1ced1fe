"""GRPO, against one device and an undisturbed run. `test_against_torch.py` has its formula."""

import json
import math
import pathlib

import chat_models
import numpy as np
import pytest
import sacrebleu
import toy
from tiny_models import folder_of
from toy import long

import mtf_model
from mtf_model import MtfModel, UsageError

OPTIONS = {"batch_size": None, "group_size": 4, "prompts_per_step": 4}
SGD = {**toy.SGD, **OPTIONS, "learning_rate_schedule": 0.05, "save_checkpoints_steps": 1}
WARM = {"temperature": 2.0, "max_new_tokens": 6}


def length(prompts, outputs):
    return [len(output) for output in outputs]


def task_of(reward=length, rows=toy.TRAIN, **options):
    rows = [
        {"inputs": row[0], "targets": row[1]} if isinstance(row, tuple) else row for row in rows
    ]
    return mtf_model.register_task("rl", train=rows, objective="grpo", reward=reward, **options)


def tuned(path, source, task, steps=2, **options):
    options = {"log_every": 1, "sampling": WARM, **OPTIONS, **options}
    model = MtfModel(path, **options)
    model.finetune(task, steps, source)
    return model


def test_a_metric_as_the_reward_teaches_the_task(trained, data, tmp_path):
    start = toy.model(tmp_path / "start", data, batch_size=16)
    start.train(toy.with_metrics(data), 40)
    files = {"train": data / "train.csv", "validation": data / "test.csv"}
    task = mtf_model.register_task("rl", **files, objective="grpo", reward="chrf")
    before = start.eval(task)["reward"]
    answers = start.generate(toy.INPUTS)
    pairs = zip(answers, toy.TARGETS, strict=True)
    expected = np.mean([sacrebleu.sentence_chrf(a, [b]).score for a, b in pairs]) / 100
    assert before == pytest.approx(expected)

    model = MtfModel(tmp_path / "rl", learning_rate_schedule=0.01, prompts_per_step=16)
    result = model.finetune(task, 80, tmp_path / "start")
    assert result.best_metric == "reward"
    assert toy.logged(model.model_dir, "validation_reward")[-1] > before + 0.1
    model.report(tmp_path / "page.html")
    assert "Samples at step 120" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"mesh_shape": "batch:2,model:2", "microbatches": 4},
        long({"mesh_shape": "batch:2", "fully_sharded": True}),
        long({"mesh_shape": "sequence:2"}),
        long({"layers": {"recompute": "full"}}),
        # With this attention, each output has a copy of its prompt.
        {"layers": {"attention": "flash"}},
    ],
    ids=str,
)
def test_a_mesh_trains_as_one_device(options, trained, tmp_path):
    for name, own in (("one", {"microbatches": 1}), ("mesh", options)):
        tuned(tmp_path / name, trained(), task_of(), **SGD, **own, kl_weight=0.5)
    one, mesh = tmp_path / "one", tmp_path / "mesh"
    assert toy.logged(one, "samples") == toy.logged(mesh, "samples")
    assert toy.logged(one, "objective/kl")[1] > 1e-5
    for name in ("objective", "objective/kl", "gradient_norm"):
        np.testing.assert_allclose(toy.logged(mesh, name), toy.logged(one, name), 1e-4, 1e-6)
    toy.assert_close(toy.weights(mesh), toy.weights(one), 1e-5)


def test_a_failed_reward_names_its_row_and_the_run_resumes_exactly(trained, tmp_path):
    faults = []

    def flaky(prompts, outputs, targets):
        assert [toy.WORDS[p.split()[0]] for p in prompts] == [t.split()[0] for t in targets]
        fault = faults.pop() if faults and len(prompts) > 1 else None
        if fault == "raise" or (faults == ["armed"] and len(prompts) == 1):
            raise KeyError("no such thing")
        return [math.nan if fault == "nan" else len(output) for output in outputs]

    options = {"lora_rank": 2, "kl_weight": 0.1, "grpo_clip": 0.2, "microbatches": 4}
    whole = tuned(tmp_path / "whole", trained(), task_of(flaky), 4, **options).model_dir
    stopped = tmp_path / "stopped"
    faults[:] = ["nan", None]
    with pytest.raises(UsageError, match=r"flaky returned nan on .*row \d+, given the output"):
        tuned(stopped, trained(), task_of(flaky), 4, **options)
    assert toy.steps(stopped) == [toy.TRAINED_STEPS + 1]
    faults[:] = ["armed", "raise", None]
    with pytest.raises(UsageError, match=r"flaky fails on .*row \d+, .*KeyError: 'no such thing'"):
        tuned(stopped, trained(), task_of(flaky), 4, **options)
    assert toy.steps(stopped)[-1] == toy.TRAINED_STEPS + 2

    faults.clear()
    MtfModel(stopped, log_every=1, microbatches=4).finetune(task_of(flaky), 4, trained())
    for name in ("samples", "reward", "objective"):
        assert toy.logged(stopped, name) == toy.logged(whole, name)
    toy.assert_close(toy.tensors(stopped), toy.tensors(whole), 0)


@pytest.mark.parametrize("lora_rank", [2, long(None)])
def test_a_chat_model_is_trained_on_the_tokens_that_it_sampled(lora_rank, tmp_path):
    seen = []

    def noted(prompts, outputs, level):
        seen.extend(zip(prompts, level, strict=True))
        return length(prompts, outputs)

    asked = [[{"role": "user", "content": word}] for word in chat_models.WORDS[:4]]
    rows = [{"prompt": messages, "level": n} for n, messages in enumerate(asked)]
    chat_models.write_model(tmp_path / "chat")
    rate = {"learning_rate": 0.03, "lora_rank": lora_rank, "microbatches": 8}
    rate["sampling"] = {**WARM, "max_new_tokens": 4}
    run = tuned(tmp_path / "run", tmp_path / "chat", task_of(noted, rows), 3, **rate).model_dir
    assert all(prompt == asked[level] for prompt, level in seen)
    assert len(seen) == 3 * 16
    # The gaps of a step's 64 tokens sum to less than 1e-4, so each of them is less.
    assert 0 < 64 * max(toy.logged(run, "objective/sampler_gap")) < 1e-4


@pytest.mark.parametrize(
    "kind", ["bart", *map(long, ("nllb", "mbart", "marian", "gemma3", "gpt2"))]
)
def test_each_family_is_trained_on_the_tokens_that_it_sampled(kind, tmp_path):
    run = tuned(tmp_path, folder_of(kind), task_of(), learning_rate=0.01).model_dir
    assert all(0 < gap < 1e-5 for gap in toy.logged(run, "objective/sampler_gap"))


def test_clipping_drops_the_tokens_that_a_rounded_sampler_has_moved(tmp_path):
    def first(name, **options):
        options |= {"quantize": "int8", **SGD}
        run = tuned(tmp_path / name, folder_of("t5"), task_of(), 1, **options).model_dir
        return toy.logged(run, "objective")[0], toy.logged(run, "objective/sampler_gap")[0]

    (wide, gap), (narrow, _) = first("wide", grpo_clip=10), first("narrow", grpo_clip=1e-6)
    # Clipping takes the lesser of two gains, so it can only raise the loss.
    assert gap > 1e-4
    assert 0.1 * gap < narrow - wide < 2 * gap


def test_equal_rewards_train_on_nothing(trained, tmp_path):
    def same(prompts, outputs):
        return [1] * len(outputs)

    run = tuned(tmp_path, trained(), task_of(same), **SGD, microbatches=4).model_dir
    assert toy.logged(run, "equal_groups") == [1, 1]
    assert toy.logged(run, "gradient_norm") == [0, 0]
    toy.assert_close(toy.weights(run), toy.weights(trained()), 0)


def test_the_command_weighs_rewards_and_follows_the_controls(trained, tmp_path, command):
    (tmp_path / "prompts.txt").write_text("".join(f"{text}\n" for text in toy.INPUTS))
    (tmp_path / "choices.txt").write_text("rot\nrot hund\n")
    (tmp_path / "my_rewards.py").write_text(
        "def words(prompts, outputs, **_):\n    return [len(o.split()) for o in outputs]\n"
        "def one(prompts, outputs):\n    return [1] * len(outputs)\n"
    )
    rewards = [f"{tmp_path}/my_rewards.py:{name}" for name in ("words=2", "one=-0.5")]
    data = ("--data", tmp_path / "prompts.txt", "--objective", "grpo", "--reward", *rewards)
    run, choices = tmp_path / "run", ("--choices", tmp_path / "choices.txt")
    flags = ("--steps", 1, "--validation_share", 0.3, "--temperature", 9, *choices)
    assert command("train", "--model_dir", run, "--pretrained", trained(), *data, *flags)[0] == 0
    line = json.loads((run / "metrics.jsonl").read_text())
    assert 1 < line["reward/words"] < 2
    assert line["reward"] == pytest.approx(2 * line["reward/words"] - 0.5)
    assert line["output_length"] == pytest.approx(line["reward/words"] + 1)
    assert {output for _, output, _ in line["samples"]} <= {"rot", "rot hund"}
    status, printed, *_ = command("eval", "--model_dir", run, *data, *choices, "--json")
    assert status == 0
    assert json.loads(printed)["reward"] == line["validation_reward"]
    assert "loss" not in json.loads(printed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "estimator"}, "cannot sample from this model, since runtime='estimator'"),
        ({"batch_size": 4}, "batch_size=4 cannot apply .* Give prompts_per_step"),
        ({"lora_rank": 2, "frozen_dtype": "int8"}, "frozen_dtype='int8' cannot apply"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "lora_dropout=0.1 cannot apply"),
        ({"sampling": {"beam_size": 2}}, "sampling has beam_size=2, which cannot apply"),
        ({"sampling": {"temperature": 0}}, "outputs all the same"),
        ({"group_size": 1}, "group_size=1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_apply_is_refused(options, message, trained, tmp_path):
    with pytest.raises(UsageError, match=message):
        tuned(tmp_path / "run", trained(), task_of(), **options)
    assert not list(pathlib.Path(tmp_path).glob("run/model.ckpt*"))


def test_a_reward_and_its_data_must_fit(trained, data, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'chrf'"):
        task_of("chrff")
    with pytest.raises(UsageError, match="has only one column"):
        task_of("chrf", [{"text": "red"}])
    with pytest.raises(UsageError, match="objective='grpo' and reward go together"):
        task_of(None)
    with pytest.raises(UsageError, match=r"group_size=4 would have no effect\. Give --objective"):
        MtfModel(tmp_path, group_size=4).finetune(toy.with_metrics(data), 1, trained())
    with pytest.raises(UsageError, match="returned 1 values for 16 outputs"):
        tuned(tmp_path, trained(), task_of(lambda prompts, outputs: [0]))
