"""MBR's choice, against a formula applied to the same samples."""

import functools
import random
import statistics
import types

import jax
import numpy as np
import pytest
import sacrebleu
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.backends.xla.sampling_kernels import SamplingKernels
from mtf_model.generate.mbr import best_sample
from mtf_model.generate.model_runner import ModelRunner

SAMPLING = {"temperature": 4.0, "top_k": 6, "seed": 3}


@pytest.fixture(scope="module")
def model(trained):
    return MtfModel(trained())


def chrf(hypothesis, reference):
    return sacrebleu.sentence_chrf(hypothesis, [reference]).score


def best_of(texts, utility):
    """Returns the texts whose mean utility against each other sample is the highest."""
    means = [
        statistics.mean(utility(text, other) for other in texts[:n] + texts[n + 1 :])
        for n, text in enumerate(texts)
    ]
    return {text for text, mean in zip(texts, means, strict=True) if mean > max(means) - 1e-4}


def test_any_samples_give_sacrebleus_choice():
    words = ["ein", "Haus", "Häuser", "ist", "groß", ".", "家"]
    for seed in range(100):
        draw = random.Random(seed)
        texts = [" ".join(draw.choices(words, k=draw.randrange(5))) for _ in range(5)]
        texts = draw.choices(texts, k=7)
        assert texts[best_sample(texts)] in best_of(texts, chrf)


def test_long_samples_with_many_shared_ngrams_give_sacrebleus_choice():
    draw = random.Random(0)
    whole = "".join(draw.choices("abcdefghij😀 ", k=12_000))
    texts = [whole[start : start + 11_000] for start in (0, 900, 500, 30)]
    assert {texts[best_sample(texts)]} == best_of(texts, chrf)


@pytest.mark.quick
def test_the_choice_among_a_models_samples(model):
    samples = model.generate(toy.INPUTS, num_return_sequences=8, **SAMPLING)
    chosen = model.generate(toy.INPUTS, mbr=8, **SAMPLING)
    assert all(text in best_of(own, chrf) for text, own in zip(chosen, samples, strict=True))
    assert chosen != [own[0] for own in samples]

    def longer(hypotheses, references):
        return [len(a) - len(b) for a, b in zip(hypotheses, references, strict=True)]

    chosen = model.generate(toy.INPUTS, mbr=8, mbr_utility=longer, **SAMPLING)
    assert chosen == [max(own, key=len) for own in samples]


def test_samples_share_one_pass_of_the_encoder(model, monkeypatch):
    encoded, prefill = [], ModelRunner.prefill

    def counting(self, inputs, later):
        encoded.extend(rows := prefill(self, inputs, later))
        return rows

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    model.generate(toy.INPUTS, mbr=12, **SAMPLING)
    assert len(encoded) == len(toy.INPUTS)


def test_each_sentence_of_a_document_has_its_own_choice(model):
    found = model.generate("red cat\n\nblue dog", mbr=8, split_inputs="sentences")
    assert found == "rot katze\n\nblau hund"


def test_the_command_takes_a_function_from_a_file(model, trained, tmp_path, command):
    (tmp_path / "own.py").write_text("def short(texts, _):\n    return [-len(t) for t in texts]")
    (tmp_path / "in.txt").write_text("red cat dog\n")
    flags = [f"--{name}={value}" for name, value in SAMPLING.items()]
    flags += ["--model_dir", trained(), "--input_file", tmp_path / "in.txt", "--mbr", 8]
    _, output, _ = command("predict", *flags, "--mbr_utility", f"{tmp_path}/own.py:short")
    samples = model.generate("red cat dog", num_return_sequences=8, **SAMPLING)
    assert output == f"{min(samples, key=len)}\n"
    status, _, error = command("predict", *flags, "--mbr_utility", "short")
    assert status == 2
    assert "names no function" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mbr": 1}, "mbr=1"),
        ({"mbr": 4, "beam_size": 2}, "searches and mbr=4 samples"),
        ({"mbr": 4, "temperature": 0}, "needs samples that differ"),
        ({"mbr": 4, "num_return_sequences": 2}, "chooses one output"),
        ({"mbr_utility": max}, "applies only with mbr"),
        ({"mbr": 4, "mbr_utility": "chrf"}, "must be a function"),
        ({"mbr": 8, "mbr_utility": lambda *_: 1.0, **SAMPLING}, "a finite number for each pair"),
    ],
)
def test_refusals(options, message, model):
    with pytest.raises(UsageError, match=message):
        model.generate("red cat dog", **options)


@pytest.mark.parametrize(
    "filters", [(10, 1.0, 0.0), (20, 0.7, 0.05), (0, 1.0, 0.1)], ids=["top_k", "all", "min_p"]
)
def test_sampling_from_a_short_list_draws_what_the_whole_vocabulary_would(filters):
    draw, rows = np.random.default_rng(0), (64, 1)
    logits = 5 * draw.normal(size=(*rows, 128 * 192)).astype(np.float32)
    logits[0] = 0.0  # These rows have more tokens to choose among than any short list.
    logits[1, 0, ::300] = 40.0
    logits[2, 0, 3:] = -np.inf
    draws, (top_k, top_p, min_p) = draw.random(rows, np.float32), filters

    expected = []
    for (row,), (uniform,) in zip(logits.astype(float), draws, strict=True):
        weights = np.exp((row - row.max()) / 0.9)
        weights[weights < np.sort(weights)[-top_k]] = 0
        falling = np.sort(weights)[::-1]
        if top_p < 1:
            weights[weights < falling[np.argmax(falling.cumsum() >= top_p * falling.sum())]] = 0
        weights[weights < min_p] = 0
        expected.append([np.searchsorted(weights.cumsum(), uniform * weights.sum())])

    device = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    kernels = SamplingKernels(types.SimpleNamespace(everywhere=device, is_one_cpu=True))
    options = map(
        functools.partial(np.full, rows),
        (np.float32(0.9), np.int32(top_k), np.float32(top_p), np.float32(min_p), True),
    )
    assert kernels.sampled(jax.numpy.asarray(logits), draws, *options).tolist() == expected
