"""`eval`'s signatures, intervals and paired tests are SacreBLEU's."""

import json
import random

import numpy as np
import pytest
import sacrebleu
import toy
from sacrebleu.significance import PairedTest

from mtf_model import MtfModel, UsageError
from mtf_model.evaluate import evaluation
from mtf_model.evaluate.significance import with_significance

METRICS = {"bleu": lambda: sacrebleu.BLEU(tokenize="intl"), "chrf": sacrebleu.CHRF}


def result_of(task, targets, predictions):
    records = [{"answers": [target]} for target in targets]
    examples = evaluation.TaskExamples(task, "rows", records, targets, targets)
    metrics = {k: v for m in task.metrics for k, v in m(targets, predictions).items()}
    ones = [1] * len(targets)
    return evaluation.TaskResult(examples, metrics, predictions, predictions, ones, ones, True)


def test_the_figures_are_sacrebleus(data):
    chooser, words = random.Random(0), list(toy.WORDS)
    targets = [" ".join(chooser.choices(words, k=chooser.randint(5, 9))) for _ in range(61)]
    ours, theirs = (
        [" ".join(w if chooser.random() > p else "odd" for w in t.split()) for t in targets]
        for p in (0.1, 0.14)
    )
    task = toy.with_metrics(data, "bleu,chrf,accuracy")
    result, baseline = (result_of(task, targets, said) for said in (ours, theirs))
    alone, paired = (with_significance(result, each).metrics for each in (None, baseline))
    for name, make in METRICS.items():
        score = (metric := make()).corpus_score(ours, [targets], n_bootstrap=1000)
        assert alone[f"{name}_signature"] == str(metric.get_signature())
        assert alone[f"{name}_ci"] == pytest.approx(score._ci, abs=1e-4)
        test = PairedTest([("a", theirs), ("b", ours)], {name: make()}, [targets], "bs")
        first, second = test()[1][score.name]
        assert 0.005 < second.p_value < 0.5
        assert paired[f"{name}_p_value"] == pytest.approx(second.p_value)
        assert paired[f"{name}_baseline"] == pytest.approx(first.score)
    share = paired["accuracy"] / 100
    by_formula = 196 * np.sqrt(share * (1 - share) / len(targets))
    assert paired["accuracy_ci"] == pytest.approx(by_formula, rel=0.15)


def test_eval_compares_with_another_step_or_model(trained, untrained, data, tmp_path, command):
    flags = ("--model_dir", trained(), "--data", data / "test.csv", "--summary_dir", tmp_path)
    flags += ("--metrics", "accuracy,chrf,rouge", "--json")
    same, other = (
        json.loads(command("eval", *flags, "--baseline", baseline)[1])
        for baseline in (toy.TRAINED_STEPS, untrained)
    )
    assert other["chrf_signature"].startswith("nrefs:1|bs:1000|seed:12345|case:mixed|")
    for name in ("accuracy", "chrf", "rouge1", "loss"):
        assert (same[f"{name}_baseline"], same[f"{name}_p_value"]) == (same[name], 1)
        assert other[f"{name}_p_value"] == 1 / 1001
    assert (other["accuracy_baseline"], other["accuracy"]) == (0, same["accuracy"])
    with pytest.raises(UsageError, match=r"baseline=1\.5 must be a step"):
        MtfModel(trained()).eval("toy", summary_dir=tmp_path, baseline=1.5)
