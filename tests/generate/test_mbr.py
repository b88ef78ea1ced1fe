"""MBR's choice, against a formula applied to the same samples."""

import random
import statistics

import pytest
import sacrebleu
import toy

from mtf_model import MtfModel, UsageError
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
