"""A preset of a published model has about as many parameters as that model's name says."""

import pytest

from mtf_model import MtfModel

# Each family's vocabulary, and its sizes in billions of parameters.
FAMILIES = {
    "llama2": (32000, (7, 13)),
    "llama3": (128256, (1, 3, 8, 70)),
    "mistral": (32000, (7,)),
    "qwen2": (151936, (0.5, 1.5, 7)),
    "qwen3": (151936, (0.6, 1.7, 4, 8)),
    "gemma3": (262144, (1, 4, 12, 27)),
    "pythia": (50304, (1, 1.4, 2.8, 6.9, 12)),
    "gpt_neox": (50432, (20,)),
    "nllb": (256206, (1.3, 3.3)),
    "madlad400": (256000, (3, 7, 10)),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "billions"), [(name, n) for name, (_, sizes) in FAMILIES.items() for n in sizes]
)
def test_a_preset_is_as_large_as_its_name(family, billions, tmp_path):
    model = MtfModel(tmp_path, gin_file=f"{family}.{billions}B")
    parameters = model.plan(vocab_size=FAMILIES[family][0])["parameters"]
    # The names are round: Llama 3.2's 1B has 1.24.
    assert parameters == pytest.approx(billions * 1e9, rel=0.25)


@pytest.mark.long
@pytest.mark.parametrize(
    ("preset", "vocab_size", "millions"),
    [
        *(("gemma2.2B", 256000, 2614), ("gemma2.9B", 256000, 9242), ("gemma2.27B", 256000, 27227)),
        *(("gemma3.270M", 262144, 268), ("pythia.70M", 50304, 70.4), ("pythia.160M", 50304, 162)),
        *(("pythia.410M", 50304, 405), ("m2m100.418M", 128112, 484), ("nllb.600M", 256206, 615)),
        *(("m2m100.1.2B", 128112, 1239), ("mbart.large", 250027, 611)),
        *(("mbart50.large", 250054, 611), ("pegasus.large", 96103, 569)),
    ],
)
def test_a_preset_has_its_models_parameters(preset, vocab_size, millions, tmp_path):
    parameters = MtfModel(tmp_path, gin_file=preset).plan(vocab_size=vocab_size)["parameters"]
    assert parameters == pytest.approx(millions * 1e6, rel=0.005)
