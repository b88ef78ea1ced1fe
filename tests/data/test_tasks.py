"""seqio tasks and mixtures, file tasks, and their metrics."""

import json
import random

import pytest
import sacrebleu
import seqio
import t5.data
import toy

import mtf_model
from mtf_model import MtfModel, UsageError
from mtf_model.data.seqio_internals import seedable_and_untrimmed


@pytest.fixture
def vocabulary(data):
    return seqio.SentencePieceVocabulary(str(data / "words.model"))


def old_style_task(name, rows, vocabulary, **options):
    def dataset_fn(split, shuffle_files=False):
        inputs, targets = (list(side) for side in zip(*rows, strict=True))
        return toy.tf.data.Dataset.from_tensor_slices({"inputs": inputs, "targets": targets})

    seqio.TaskRegistry.remove(name)
    return t5.data.TaskRegistry.add(
        name,
        dataset_fn=dataset_fn,
        splits=["train", "validation"],
        text_preprocessor=[],
        output_features=t5.data.Feature(vocabulary),
        **options,
    )


def test_a_seqio_task_evaluates_as_the_same_file_does(trained, vocabulary, tmp_path):
    def mean_score(targets, scores):
        return {"mean_score": sum(scores) / len(scores)}

    metric_fns = [t5.evaluation.metrics.accuracy, mean_score]
    old_style_task("old", toy.TEST, vocabulary, metric_fns=metric_fns)
    model = MtfModel(trained())
    from_file = model.eval("toy", summary_dir=tmp_path)
    mean = -from_file["loss"] * from_file["tokens"] / 24
    assert model.eval("old", summary_dir=tmp_path) == pytest.approx(
        {**from_file, "mean_score": mean}
    )
    assert (tmp_path / "old_targets").read_text().splitlines() == toy.TARGETS
    assert json.loads((tmp_path / "toy_400_metrics.json").read_text()) == from_file


def test_metric_objects_and_metrics_with_auxiliary_values_are_computed(
    trained, vocabulary, tmp_path
):
    def confidence(targets, predictions, aux_values):
        return {"scores": aux_values["scores"].tolist(), "texts": predictions}

    def total(targets, scores):
        return {"total": sum(scores)}

    def task_with(*metric_objs, **options):
        source = old_style_task("old", toy.TEST, vocabulary).source
        features = dict.fromkeys(("inputs", "targets"), seqio.Feature(vocabulary))
        steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos]
        return seqio.Task("objects", source, features, steps, metric_objs=metric_objs, **options)

    accuracy, metrics = t5.evaluation.metrics.accuracy, seqio.metrics
    task = task_with(
        metrics.PassthroughLegacyMetric.from_metric_fn(accuracy).empty(),
        metrics.LegacyMetric.empty(total, None),
        metric_fns=[confidence],
    )
    model = MtfModel(trained())
    found, from_file = (model.eval(each, summary_dir=tmp_path) for each in (task, "toy"))
    assert found["accuracy"] == from_file["accuracy"] > 0
    assert found["total"] == pytest.approx(-from_file["loss"] * from_file["tokens"])
    answers = model.generate(toy.INPUTS, return_scores=True)
    assert found["texts"] == [answer.text for answer in answers]
    assert found["scores"] == pytest.approx([answer.score for answer in answers], abs=1e-5)

    validated = MtfModel(tmp_path / "run", validate_every=1, best_metric="accuracy")
    validated.finetune(task, 0, trained())
    needs_more = metrics.Metric(metrics.ModelOutputType.SCORE_WITH_INTERMEDIATES)
    with pytest.raises(UsageError, match="takes SCORE_WITH_INTERMEDIATES, which no model"):
        model.eval(task_with(needs_more), summary_dir=tmp_path)


@pytest.mark.parametrize("how", ["tensorflow", "python", "its own seed"])
def test_the_seed_decides_the_order_of_files_that_a_dataset_function_shuffles(how, vocabulary):
    def dataset_fn(split, shuffle_files):
        numbers = random.sample(range(1, 50), 49) if how == "python" else range(1, 50)
        rows = toy.tf.data.Dataset.from_tensor_slices({"targets": [[n] for n in numbers]})
        return rows if how == "python" else rows.shuffle(50, seed=3 if "own" in how else None)

    def order(dataset):
        return [int(row["targets"][0]) for row in dataset]

    source = seqio.FunctionDataSource(dataset_fn, ["train"])
    task = seedable_and_untrimmed(
        seqio.Task("files", source, {"targets": seqio.Feature(vocabulary)})
    )
    state = random.getstate()
    first, again, other = (order(task.source.get_dataset("train", seed=n)) for n in (1, 1, 2))
    assert random.getstate() == state
    assert first == again != sorted(first)
    if how == "its own seed":
        assert first == other == order(dataset_fn("train", True))
    else:
        assert first != other


@toy.estimator_if_long
def test_a_mixture_is_trained_at_its_rates_and_evaluated_task_by_task(
    trained, vocabulary, runtime, tmp_path
):
    old_style_task("long", [("red " * 11, "rot " * 9)], vocabulary)
    short = toy.task(tmp_path, [("red", "rot")])
    mixture = seqio.Mixture("mix", [("long", 1), (short, 3)])
    bindings = ["mesh_train_dataset_fn.pack = False"]
    model = MtfModel(
        tmp_path / "run", runtime=runtime, batch_size=200, log_every=1, extra_gin_bindings=bindings
    )
    model.finetune(mixture, 5, trained())
    # A long example fills its row, and a short one leaves 18 of 22 places empty.
    share_of_short = sum(toy.logged(tmp_path / "run", "padding")) / 5 / (18 / 22)
    assert share_of_short == pytest.approx(0.75, abs=0.04)

    metrics = model.eval(mixture)
    assert metrics["loss"] == pytest.approx(
        (10 * metrics["long/loss"] + 2 * metrics["rows/loss"]) / 12
    )
    assert (tmp_path / "run" / "validation_eval" / "long_inputs").exists()


@pytest.mark.parametrize("kind", ["file", "seqio"])
def test_cut_examples_keep_their_end_and_are_counted(kind, trained, vocabulary, tmp_path, notices):
    rows = [("red cat dog fox", "rot katze hund fuchs"), ("red", "rot"), ("cat", "katze rot rot")]
    task = toy.task(tmp_path, rows) if kind == "file" else old_style_task("cut", rows, vocabulary)
    model = MtfModel(trained(), sequence_length=3)
    scores, _ = model.score(mixture_or_task_name=task)
    assert any("2 of 3 examples" in line and "up to 5 tokens" in line for line in notices)
    assert scores == model.score(["red cat", "red", "cat"], ["rot katze", "rot", "katze rot"])[0]

    notices.clear()
    MtfModel(tmp_path / "run", sequence_length=3).finetune(task, 0, trained())
    assert any("2 of 3 examples" in line for line in notices)


def test_named_metrics_and_several_right_answers(trained, tmp_path):
    model = MtfModel(trained())
    outputs = model.generate(toy.INPUTS[:4])
    path = tmp_path / "answers.json"
    answers = [["no", outputs[0]], [outputs[1]], ["no", "nor this"], outputs[3]]
    path.write_text(
        json.dumps([{"q": q, "a": a} for q, a in zip(toy.INPUTS, answers, strict=False)])
    )
    mtf_model.register_task("qa", validation=path, metrics=["accuracy", "squad", "bleu", "rouge"])
    metrics = model.eval("qa", summary_dir=tmp_path)
    assert (metrics["accuracy"], metrics["em"], metrics["rouge1"]) == pytest.approx((75, 75, 75))
    closest = [[outputs[0], outputs[1], "no", outputs[3]]]
    assert metrics["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(outputs, closest, tokenize="intl").score
    )
    with pytest.raises(UsageError, match="Did you mean 'bleu'"):
        mtf_model.register_task("qa", validation=path, metrics="blue")


def test_a_file_task_is_an_ordinary_seqio_task(data, vocabulary):
    mtf_model.register_task("plain", train=data / "test.csv", vocabulary=vocabulary)
    dataset = seqio.get_mixture_or_task("plain").get_dataset(toy.LENGTHS, shuffle=False)
    assert [row["targets"].tolist() for row in dataset.as_numpy_iterator()] == [
        [*vocabulary.encode(text), 1] for text in toy.TARGETS
    ]


def test_characters_that_the_vocabulary_lacks_are_named(untrained, tmp_path, notices):
    model = toy.model(tmp_path, tmp_path, vocabulary="google-t5/t5-small")
    model.train(toy.task(tmp_path, [("a {b}", "c {d}")]), 0)
    assert any("lacks 40.00%" in line and "'{' (2), '}' (2)" in line for line in notices)
