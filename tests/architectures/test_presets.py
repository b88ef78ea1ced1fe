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
