"""Each control gives transformers' tokens, as scripts/fixtures/control_references.py has them."""

import json
import re

import numpy as np
import pytest
import toy

from mtf_model import MtfModel, UsageError

CASES = json.loads((toy.FIXTURES / "controls.json").read_text(encoding="utf-8"))
T5, GPT2 = "google-t5/t5-small", "distilbert/distilgpt2"
GPT2_END = 50256


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    models = {}

    def open_model(name):
        if name not in models:
            models[name] = MtfModel(tmp_path_factory.mktemp("imported"), sequence_length=64)
            models[name].import_pretrained(name)
        return models[name]

    return open_model


def their_ids(name, tokens):
    """GPT-2's end token is 1 here, and its others are 2 higher than in transformers."""
    if name == T5:
        return [token.id for token in tokens]
    return [GPT2_END if token.id == 1 else token.id - 2 for token in tokens]


@pytest.mark.parametrize("case", CASES, ids=lambda c: "-".join([c["model"][-5:], *c["controls"]]))
def test_a_control_gives_transformers_tokens(case, opened):
    name = case["model"]
    outputs = opened(name).generate(case["prompts"], logprobs=3, **case["controls"])
    for output, expected in zip(outputs, case["outputs"], strict=True):
        assert their_ids(name, output.tokens) == expected["ids"]
        assert their_ids(name, output.tokens[0].top) == expected["first_top"]
        logprobs = [token.logprob for token in output.tokens]
        np.testing.assert_allclose(logprobs, expected["logprobs"], rtol=0, atol=1e-3)
        if pattern := case["controls"].get("regex"):
            assert re.fullmatch(pattern, output.text)


def test_samples_fit_a_json_schema(opened):
    schema = {
        "type": "object",
        "properties": {
            "pet": {"enum": ["cat", "chœur"]},
            "age": {"type": "integer", "minimum": 3, "maximum": 40},
        },
        "required": ["pet", "age"],
        "additionalProperties": False,
    }
    options = {"temperature": 2.0, "seed": 0, "num_return_sequences": 6}
    found = list(map(json.loads, opened(GPT2).generate("JSON:", json_schema=schema, **options)))
    assert all(list(each) == ["pet", "age"] and 3 <= each["age"] <= 40 for each in found)
    assert {each["pet"] for each in found} <= {"cat", "chœur"}
    assert len({each["age"] for each in found}) > 1


def test_a_stream_never_splits_a_character(opened):
    # GPT-2 has no token for either of these, and writes each in several.
    pieces = list(opened(GPT2).generate("A:", regex="[🦊🦉]{3}", stream=True))
    assert len(pieces) == 3
    assert set(pieces) <= {"🦊", "🦉"}


def test_what_t5_cannot_spell(opened):
    model = opened(T5)
    with pytest.raises(UsageError, match=r"json_schema cannot be completed .* lacks '\{'"):
        model.generate("Hello", json_schema={"type": "object"})
    assert model.generate("Hello", choices=["{a}"]) == "{a}"
    with pytest.raises(UsageError, match=r"'\{' and '\}', which are the same tokens"):
        model.generate("Hello", choices=["{", "}"])
