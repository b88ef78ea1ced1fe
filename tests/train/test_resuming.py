"""The same call resumes a run. A changed one does what it says, or is refused."""

import contextlib
import json
import math
import shutil
import sys

import pytest
import seqio
import toy
from processes import Process, reserved_address, wait_until

from mtf_model import MtfModel, UsageError, register_task

WRONG = [(text, "rot") for text, _ in toy.TRAIN]


def rows_task(folder, rows, file="rows.csv", **options):
    return register_task("rows", train=toy.write_csv(folder / file, rows), metrics=(), **options)


@pytest.fixture
def model(data, tmp_path):
    """Opens the directory `run` with any further settings."""
    return lambda **options: toy.steady_model(tmp_path / "run", data, **options)


def test_a_directory_that_is_its_own_pretrained_model_adds_its_steps_once(model, tmp_path):
    model().train("toy", 2)
    for steps, reached in ((2, 4), (2, 4), (3, 5)):
        model().finetune("toy", steps, tmp_path / "run")
        assert toy.steps(tmp_path / "run")[-1] == reached
    model().finetune(rows_task(tmp_path, WRONG), 1, tmp_path / "run")
    assert toy.steps(tmp_path / "run")[-1] == 6
    with pytest.raises(UsageError, match="has gone on to step 6"):
        model().finetune("rows", 9, tmp_path / "run", 2)


def test_epochs_that_were_made_of_a_file_still_count_once_a_row_is_added(model, tmp_path):
    model().train(rows_task(tmp_path, toy.TRAIN[:40]), epochs=2)
    before = toy.steps(tmp_path / "run")[-1]
    longer = rows_task(tmp_path, toy.TRAIN[:41])
    with pytest.raises(UsageError, match="It has 41 examples, and that had 40"):
        model().train(longer, epochs=2)
    model().train(longer, epochs=3)
    assert 3 <= toy.logged(tmp_path / "run", "epoch")[-1] < 3.5
    assert toy.steps(tmp_path / "run")[-1] - before < before


def test_new_data_is_never_called_finished_untrained(model, tmp_path):
    model().train("toy", 2)
    with pytest.raises(UsageError, match="nothing would be trained"):
        model().train(rows_task(tmp_path, WRONG), 2)
    for _ in range(2):  # A program with two stages can be run again from its top.
        model().train("toy", 2)
        model().train("rows", 4)
    assert toy.steps(tmp_path / "run") == [2, 4]


def test_a_seqio_task_is_known_by_its_records(model, data):
    def task(targets):
        def rows(split, shuffle_files):
            return toy.tf.data.Dataset.from_tensor_slices(
                {"inputs": toy.INPUTS, "targets": targets}
            )

        feature = seqio.Feature(seqio.SentencePieceVocabulary(str(data / "words.model")))
        steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos]
        features = dict.fromkeys(("inputs", "targets"), feature)
        return seqio.Task("one_name", seqio.FunctionDataSource(rows, ["train"]), features, steps)

    for _ in range(2):
        model().train(task(toy.TARGETS), 1)
    with pytest.raises(UsageError, match="is not the data of the last run"):
        model().train(task([*toy.TARGETS[:-1], "rot rot rot"]), 1)


def test_resuming_needs_no_pretrained_folder(model, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained("lm"), "base")
    model().finetune("toy", 1, "base")
    shutil.rmtree("base")
    model().finetune("toy", 2, "base")
    assert toy.steps(tmp_path / "run")[-1] == toy.TRAINED_STEPS + 2


def test_a_teacher_is_known_by_its_weights(model, trained, data, tmp_path):
    teacher = shutil.copytree(trained("lm"), tmp_path / "teacher")
    toy.steady_model(tmp_path / "other", data).train("toy", 0)
    model(teacher=teacher).train("toy", 0)
    with pytest.raises(UsageError, match=f"teacher={teacher}, which differs from teacher=.*other"):
        model(teacher=tmp_path / "other").train("toy", 1)
    shutil.move(teacher, tmp_path / "moved")
    shutil.move(tmp_path / "other", teacher)
    with pytest.raises(UsageError, match="has other weights now"):
        model(teacher=teacher).train("toy", 1)
    model(teacher=tmp_path / "moved").train("toy", 0)


def test_a_directory_remembers_its_gradient_clipping(data, tmp_path):
    options = {**toy.SGD, "model_type": "lm"}
    toy.model(tmp_path, data, clip_gradient_norm=0.01, **options).train("toy", 0)
    toy.model(tmp_path, data, **options).train("toy", 1)
    before, after = toy.weights(tmp_path, 0), toy.weights(tmp_path, 1)
    moved = math.sqrt(sum(((after[name] - before[name]) ** 2).sum() for name in before))
    assert moved == pytest.approx(0.5 * 0.01, rel=1e-3)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "metrics.jsonl.1", "checkpoint", "operative_config.gin"]
)
def test_another_tools_file_is_never_replaced(name, command, data, untrained, tmp_path):
    (tmp_path / name).write_text('{"step": 1, "loss": 0.5}\n' if "metrics" in name else "# Mine\n")
    before = toy.snapshot(tmp_path)
    flags = ("--pretrained", untrained, "--data", data / "train.csv", "--steps", 1)
    for arguments in (("train", *flags), ("import", untrained)):
        status, _, errors = command(*arguments, "--model_dir", tmp_path)
        assert (status, f"would replace: {name}." in errors) == (2, True), errors
    assert toy.snapshot(tmp_path) == before


def test_a_run_that_was_killed_before_its_first_save_starts_again(model, trained, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(trained("lm") / "metrics.jsonl", tmp_path / "run")
    model(log_every=10).train("toy", 3)
    assert toy.logged(tmp_path / "run", "step") == [1, 3]


def test_a_swapped_vocabulary_is_noticed(copy_of_trained):
    words = [*toy.WORDS, *toy.WORDS.values()]
    toy.write_vocabulary(copy_of_trained / "spiece.model", [word[::-1] for word in words])
    with pytest.raises(UsageError, match=r"spiece\.model is not the vocabulary"):
        MtfModel(copy_of_trained).generate("red")


def test_each_step_keeps_its_template(model, tmp_path):
    for step, template in ((1, "red {inputs}"), (2, "{inputs} blue")):
        model().train(rows_task(tmp_path, toy.TRAIN[:40], template=template), step)
    run = model()
    for step, text in ((1, "red cat"), (2, "cat blue")):
        expected, _ = run.score([text], ["katze"], checkpoint_steps=step, template=False)
        assert run.score(["cat"], ["katze"], checkpoint_steps=step)[0] == expected


def test_a_save_by_the_clock_lasts_until_the_next_save(model, tmp_path):
    run, options = tmp_path / "run", {"save_every": 3, "keep_checkpoint_max": 2}
    model(**options).train("toy", 3)

    def wait_for_step_4(line):
        if line["step"] == 5:
            wait_until(lambda: toy.steps(run) == [3, 4])

    model(save_checkpoints_secs=1e-9, callbacks=[wait_for_step_4], **options).train("toy", 6)
    assert toy.steps(run) == [3, 6]


def test_a_run_with_nothing_to_learn_is_refused(tmp_path):
    def prompts_alone(split, shuffle_files):
        return toy.tf.data.Dataset.from_tensor_slices({"targets": [[-2, -3]] * 50})

    features = {"targets": seqio.Feature(seqio.PassThroughVocabulary(8), add_eos=False)}
    task = seqio.Task("prompts", seqio.FunctionDataSource(prompts_alone, ["train"]), features)
    options = {"gin_file": "lm.tiny", "extra_gin_bindings": toy.ONE_LAYER, "sequence_length": 8}
    with pytest.raises(UsageError, match="counts toward the loss"):
        MtfModel(tmp_path / "run", **options).train(task, 1)
    assert not (tmp_path / "run").exists()


def test_python_validates_when_it_is_given_the_data_and_returns_the_figures(model, data, tmp_path):
    task = toy.with_metrics(data)
    result = model(validate_every=None, save_every=2).train(task, 3)
    losses = toy.logged(tmp_path / "run", "validation_loss")
    assert [loss is not None for loss in losses] == [False, True, True]
    assert (result.step, result.loss) == (3, toy.logged(tmp_path / "run", "loss")[-1])
    assert (result.best_step, result.best_metric, result.best_value) == (3, "loss", losses[-1])
    assert model(validate_every=None).train(task, 3) == result


def test_the_direction_of_ones_own_metric_is_measured_or_asked_for(model, data, tmp_path):
    def mine(targets, scores):
        return {"surprise": -sum(scores), "constant": 1}

    task = toy.with_metrics(data, [mine])
    with pytest.raises(UsageError, match="Give greater_is_better"):
        model(validate_every=1, best_metric="constant").train(task, 3)
    model(validate_every=1, best_metric="surprise").train(task, 3)
    values = toy.logged(tmp_path / "run", "validation_surprise")
    record = json.loads((tmp_path / "run/model.ckpt-3.json").read_text())
    assert record["best"]["value"] == min(values) < max(values)


def test_a_best_step_belongs_to_its_data(model, trained, data, tmp_path, notices):
    """Training on wrong answers is bad for the right ones, and good for the wrong ones."""
    run, start = tmp_path / "run", toy.TRAINED_STEPS
    right = data / "test.csv"
    wrong = toy.write_csv(tmp_path / "wrong.csv", WRONG[:24])

    def train(rows, validation, steps, **options):
        options = {"validate_every": 1, "patience": 2, "keep_checkpoint_max": 1, **options}
        task = rows_task(tmp_path, rows, validation=validation)
        model(**options).finetune(task, steps, trained("lm"))
        return [step - start for step in toy.steps(run)]

    assert train(WRONG, right, 9) == [1, 3]
    assert train(WRONG, right, 9) == [1, 3]
    assert train(WRONG, wrong, 5) == [1, 5]
    assert train(WRONG[1:], right, 9) == [1, 5, 7]  # New data gets its own patience.
    assert train(WRONG[1:], right, 8, patience=None) == [1, 5, 8]
    assert model().eval(toy.with_metrics(data), limit=1)["step"] == start + 8
    assert any(f"Step {start + 1} validated best" in line for line in notices)


def test_cached_tokens_do_not_outlive_their_file(data, tmp_path, monkeypatch):
    monkeypatch.setenv("MTF_MODEL_CACHE", str(tmp_path / "cache"))
    entries = []
    for name in ("private", "other", "third"):
        task = rows_task(tmp_path, toy.TEST, f"{name}.csv")
        toy.steady_model(tmp_path / name, data).train(task, 0)
        entries.append(set((tmp_path / "cache/tokens").iterdir()))
        (tmp_path / "private.csv").unlink(missing_ok=True)
    assert [len(each) for each in entries] == [1, 1, 2]
    assert entries[0].isdisjoint(entries[1])


@pytest.mark.long
def test_hosts_save_together_when_the_clock_of_one_asks(model, data, tmp_path):
    run = tmp_path / "run"
    model().train("toy", 0)
    train = [sys.executable, "-m", "mtf_model", "train", "--model_dir", run, "--steps", 10**6]
    train += ["--data", data / "train.csv", "--mesh_shape", "batch:2", "--hosts", 2]
    with reserved_address() as address, contextlib.ExitStack() as stack:
        for index, seconds in enumerate((600, 0.01)):
            own = ("--host_index", index, "--save_checkpoints_secs", seconds)
            stack.enter_context(Process(*train, "--coordinator", address, *own))
        wait_until(lambda: any(step % 5000 for step in toy.steps(run)))
    saved = toy.steps(run)[-1]
    assert model().train("toy", saved + 1).step == saved + 1
