"""Hugging Face exports give the same scores and outputs in transformers, on PyTorch."""

import json
import subprocess

import numpy as np
import pytest
import toy

from mtf_model import MtfModel

IN_TRANSFORMERS = """
import json, sys, torch, transformers
folders, inputs, targets = json.loads(sys.argv[1])

def answers(folder):
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(text, answer):
        labels = tokenizer(answer).input_ids
        if is_t5:
            ids = tokenizer(text, return_tensors="pt").input_ids
            return -model(input_ids=ids, labels=torch.tensor([labels])).loss.item() * len(labels)
        ids = torch.tensor([[tokenizer.bos_token_id, *labels]])
        return -model(input_ids=ids, labels=ids).loss.item() * len(labels)

    found = {"scores": list(map(score, inputs, targets))}
    found["unmatched"] = [*loading["missing_keys"], *loading["unexpected_keys"]]
    if is_t5:
        outputs = model.generate(**tokenizer(inputs, return_tensors="pt", padding=True))
        found["outputs"] = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    return found

print(json.dumps({name: answers(folder) for name, folder in folders.items()}))
"""
# Wrong answers have scores far from 0, which show any fault in the weights.
WRONG = toy.TARGETS[::-1]


@pytest.fixture(scope="module")
def models(trained, data, tmp_path_factory):
    made = {"t5.1.0": MtfModel(trained())}
    for name, vocabulary in (("t5.1.1", data / "words.model"), ("gpt2", "distilbert/distilgpt2")):
        options = {"gin_file": f"{name}.tiny", "vocabulary": vocabulary}
        # GPT-2's own first weights are so small that every token would score about the same.
        bindings = ["Layers.init_stddev = 0.3"] if name == "gpt2" else []
        made[name] = toy.model(tmp_path_factory.mktemp(name), data, bindings, **options)
        made[name].train("toy", 0)
    return made


@pytest.fixture(scope="module")
def theirs(torch_python, models, tmp_path_factory):
    """What transformers makes of every export, in one process since torch starts slowly."""
    root = tmp_path_factory.mktemp("exports")
    folders = {name: m.export(root / name, format="huggingface") for name, m in models.items()}
    request = json.dumps([folders, toy.INPUTS, WRONG])
    command = [torch_python, "-c", IN_TRANSFORMERS, request]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", ["t5.1.0", "t5.1.1", "gpt2"])
def test_transformers_finds_every_weight_and_scores_alike(name, theirs, models):
    assert theirs[name]["unmatched"] == []
    expected, _ = models[name].score(None if name == "gpt2" else toy.INPUTS, WRONG)
    np.testing.assert_allclose(theirs[name]["scores"], expected, 0, 1e-3)


def test_transformers_generates_the_same_texts(theirs, models):
    assert theirs["t5.1.0"]["outputs"] == models["t5.1.0"].generate(toy.INPUTS)
