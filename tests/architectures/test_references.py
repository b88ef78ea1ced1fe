"""Results against those recorded from transformers and from the original library."""

import json

import numpy as np
import pytest
from toy import FIXTURES, long

from mtf_model import MtfModel


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def imported(request, shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    MtfModel(directory).import_pretrained(request.param)
    reference = shared / "reference" / f"{request.param.partition('/')[2]}.jsonl"
    return directory, [json.loads(line) for line in lines(reference)]


@pytest.mark.parametrize(
    ("imported", "runtime"),
    [
        ("google-t5/t5-small", "xla"),
        long("google-t5/t5-small", "estimator"),
        ("google/flan-t5-small", "xla"),
        long("google/flan-t5-small", "estimator"),
    ],
    indirect=["imported"],
    scope="module",
)
def test_hub_models_match_transformers(imported, runtime):
    directory, rows = imported
    inputs, targets, greedy, scores = zip(*(row.values() for row in rows), strict=True)
    model = MtfModel(directory, runtime=runtime, batch_size=len(rows), sequence_length=96)
    assert model.generate(inputs, unknown_mark=" ⁇ ") == list(greedy)
    np.testing.assert_allclose(model.score(inputs, targets)[0], scores, rtol=0, atol=0.01)


def assert_same_as_the_original(folder, step, runtime, tmp_path, **options):
    model = MtfModel(folder / "model", runtime=runtime, vocabulary=folder / "spiece.model")
    for recorded, beam_size in (("greedy.txt", 1), ("beam4.txt", 4)):
        model.predict(folder / "inputs.txt", tmp_path / "out", beam_size=beam_size, **options)
        assert lines(tmp_path / f"out-{step}") == lines(folder / recorded)
    scores, _ = model.score(folder / "inputs.txt", folder / "targets.txt")
    np.testing.assert_allclose(scores, np.loadtxt(folder / "scores.txt"), rtol=0, atol=0.001)


def test_a_tiny_model_that_the_original_trained(runtime, tmp_path):
    """scripts/fixtures/original_references.py had t5 0.9.4 write the fixture."""
    folder = FIXTURES / "original"
    assert lines(folder / "greedy.txt") != lines(folder / "beam4.txt")
    # The original cuts an output that does not end at the length of the inputs.
    assert_same_as_the_original(folder, 100, runtime, tmp_path, max_new_tokens=32)


def test_the_originals_encoder_decoder(shared, runtime, tmp_path):
    assert_same_as_the_original(shared / "reference" / "mtf-bitransformer", 800, runtime, tmp_path)


def test_the_originals_language_model(shared, runtime, command):
    folder = shared / "reference" / "mtf-lm"
    status, output, _ = command(
        *("score", "--model_dir", folder / "model", "--vocabulary", folder / "spiece.model"),
        *("--data", folder / "targets.txt", "--runtime", runtime),
    )
    assert status == 0
    scores = [float(line) for line in output.splitlines()]
    np.testing.assert_allclose(scores, np.loadtxt(folder / "scores.txt"), rtol=0, atol=0.001)
