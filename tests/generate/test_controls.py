"""The controls of decoding on the toy task: in each method and command, and what they refuse."""

import json
import re

import numpy as np
import pytest
import tiny_models
import toy

from mtf_model import MtfModel, UsageError

LABELS = ["rot", "rot hund", "blau katze fuchs", "gruen"]


@pytest.fixture(scope="module")
def model(trained):
    return MtfModel(trained())


@pytest.mark.quick
def test_an_output_is_always_one_of_the_choices(model):
    outputs = model.generate([*toy.INPUTS, "red", "red dog"], choices=LABELS)
    assert set(outputs) <= set(LABELS)
    assert outputs[-2:] == ["rot", "rot hund"]


def test_beams_rank_the_choices_as_score_does(model):
    ranked = model.generate("red cat", choices=LABELS, beam_size=6, n_best=6, alpha=0)
    scores, _ = model.score(["red cat"], LABELS)
    assert [each.text for each in ranked] == [LABELS[n] for n in np.argsort(scores)[::-1]]
    np.testing.assert_allclose([each.score for each in ranked], sorted(scores)[::-1], atol=1e-4)


def test_a_choice_longer_than_the_targets_length_is_whole(model):
    choice = " ".join(["rot"] * (toy.LENGTHS["targets"] + 3))
    assert model.generate("red", choices=[choice]) == choice


def test_several_samples_begin_with_the_usual_one(model):
    options = {"temperature": 3.0, "seed": 5}
    several = model.generate(toy.INPUTS[:3], num_return_sequences=4, **options)
    assert [samples[0] for samples in several] == model.generate(toy.INPUTS[:3], **options)
    assert all(len(samples) == 4 and len(set(samples)) > 1 for samples in several)


def test_openais_penalties_and_biases_follow_their_formula(model):
    fox = model.generate("fox", logprobs=0).tokens[0].id
    bias = {1: -100, fox: 1.5}
    options = {"frequency_penalty": 1.5, "presence_penalty": 2, "logit_bias": bias}
    tokens = model.generate("red red red", logprobs=20, **options).tokens
    ids = [token.id for token in tokens]
    for place, token in enumerate(tokens):
        counts = {each.id: ids[:place].count(each.id) for each in token.top}
        logits = {
            t.id: t.logprob + bias.get(t.id, 0) - 1.5 * counts[t.id] - 2 * bool(counts[t.id])
            for t in token.top
        }
        assert token.id == max(logits, key=logits.get)
    unpenalized = model.generate("red red red", logprobs=0, logit_bias=bias).tokens
    assert ids != [token.id for token in unpenalized]
    beams = model.generate("red", logit_bias={fox: 100}, beam_size=2, min_new_tokens=2)
    assert beams.startswith("fuchs fuchs")


def test_a_stop_may_end_a_match_early(model):
    assert model.generate("red", regex="hund katze rot", stop="katze") == "hund katze"


def test_sampling_holds_at_the_ends_of_its_ranges(model):
    for options in ({"temperature": 1e-300}, {"temperature": 9.0, "top_p": 1e-300}):
        assert model.generate(toy.INPUTS[:3], **options) == toy.TARGETS[:3]
    hottest = model.generate(toy.INPUTS, temperature=1e300, seed=0, choices=LABELS)
    assert set(hottest) == set(LABELS)


def test_streams_that_are_read_in_turns_give_the_usual_texts(model):
    options = {"temperature": 3.0, "seed": 5, "min_new_tokens": 4}
    streams = model.generate(toy.INPUTS[:2], stream=True, **options)
    firsts = [next(stream) for stream in streams]
    rests = ["".join(stream) for stream in streams]
    assert all(rests)
    assert list(map(str.__add__, firsts, rests)) == model.generate(toy.INPUTS[:2], **options)


def test_logprobs_add_up_to_the_score(model):
    output = model.generate("red cat", logprobs=2, prefix="blau")
    assert "".join(token.text for token in output.tokens) == f" {output.text}"
    assert [token.text for token in output.tokens[0].top[:1]] == [" rot"]
    (score,), _ = model.score(["red cat"], [output.text])
    assert sum(token.logprob for token in output.tokens) == pytest.approx(score, abs=1e-4)
    assert output.score == pytest.approx(score, abs=1e-4)


def test_only_an_unasked_limit_is_warned_of(model, notices):
    assert model.generate("red cat dog", max_new_tokens=2) == "rot katze"
    assert not any("hit the limit" in line for line in notices)
    model.generate("red cat dog", regex="rot( rot){5}", max_new_tokens=2)
    assert any("hit the limit of 2 tokens" in line for line in notices)


def test_a_draft_changes_no_output(model, untrained):
    options = {"temperature": 2.0, "seed": 1, "min_new_tokens": 3}
    expected = model.generate(toy.INPUTS[:2], **options)
    for draft in (untrained, model):
        assert model.generate(toy.INPUTS[:2], draft=draft, **options) == expected


@pytest.mark.parametrize(
    "kind",
    [
        "bart",
        *map(toy.long, ("byt5", "codet5", "madlad", "marian", "t5_added", "t5gemma", "umt5")),
        *map(toy.long, ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3", "gpt_neox")),
        *map(toy.long, ("nllb", "mbart50", "pegasus")),
    ],
)
def test_patterns_allow_for_a_models_own_start_and_end_tokens(kind, tmp_path):
    model = MtfModel(tmp_path, sequence_length=24)
    model.import_pretrained(tiny_models.folder_of(kind))
    options = {"temperature": 5.0, "seed": 0, "num_return_sequences": 6}
    assert set(model.generate("the", choices=["the cat", "a"], **options)) <= {"the cat", "a"}
    for output in model.generate("the", regex="t[aeh]{2}", **options):
        assert re.fullmatch("t[aeh]{2}", output)
    assert model.generate("the", prefix="the cat", max_new_tokens=2).startswith("the cat")


def test_eval_and_predict_take_controls(model, tmp_path):
    firsts = sum(" " not in target for target in toy.TARGETS) / len(toy.TARGETS)
    metrics = model.eval("toy", summary_dir=tmp_path, max_new_tokens=1)
    assert metrics["accuracy"] == pytest.approx(100 * firsts)
    (tmp_path / "in.txt").write_text("red cat dog\n")
    options = {"beam_size": 2, "num_return_sequences": 2, "choices": LABELS[:2]}
    (path,) = model.predict(tmp_path / "in.txt", tmp_path / "out", **options)
    with open(path) as file:
        assert sorted(json.load(file)) == LABELS[:2]
    with pytest.raises(UsageError, match=r"prefix cannot apply, since .* is only scored"):
        model.eval("toy", summary_dir=tmp_path, eval_with_score=True, prefix="rot")


def test_the_commands_take_controls(trained, data, command, tmp_path):
    inputs, labels = tmp_path / "in.txt", tmp_path / "labels.txt"
    inputs.write_text("red cat dog\nblue\n")
    labels.write_bytes("\ufeffhund\r\n\r\n".encode())
    predict = ("predict", "--model_dir", trained(), "--input_file", inputs)
    assert command(*predict, "--choices", labels)[:2] == (0, "hund\nhund\n")
    assert command(*predict, "--stop", "x", "katze", "--stream")[:2] == (0, "rot katze\nblau\n")
    _, output, _ = command(*predict, "--logprobs", 0, "--max_new_tokens", 1)
    assert [json.loads(line)["tokens"][0]["text"] for line in output.splitlines()] == [
        " rot",
        " blau",
    ]
    status, _, errors = command(*predict, "--choices", labels, "--output_file", labels)
    assert (status, labels.read_bytes()[3:7]) == (2, b"hund"), errors
    evaluate = ("eval", "--model_dir", trained(), "--data", data / "test.csv", "--json")
    _, output, _ = command(*evaluate, "--summary_dir", tmp_path, "--bad_words", *toy.WORDS.values())
    assert json.loads(output)["accuracy"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens=0 must be a whole number, 1 or more"),
        ({"max_new_tokens": 2**21}, "above the limit"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens=5 needs 5 tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty=0 must be a number above 0"),
        ({"repetition_penalty": 1e30}, "must be from 0.01 to 100"),
        ({"stop": ["a", ""]}, "stop has '', and needs a text"),
        ({"logit_bias": {"rot": 1}}, "must map the tokenizer's ids to numbers"),
        ({"logit_bias": {10**6: 1}}, "logit_bias has the id 1000000"),
        ({"presence_penalty": 3}, "presence_penalty=3 must be a number from -2 to 2"),
        ({"stop": 3}, "stop=3 must be a list of texts"),
        ({"stop": list(map(str, range(65)))}, "stop comes to 65"),
        ({"prefix": "\ud800"}, "half of a surrogate pair"),
        ({"bad_words": [" "]}, "which has no tokens"),
        ({"choices": "rot"}, "choices='rot' must be a list"),
        ({"choices": []}, "at least one text"),
        ({"choices": LABELS, "max_new_tokens": 3}, "'blau katze fuchs', with its end, needs 4"),
        ({"choices": LABELS, "stop": "rot"}, "choices says what the whole output is, so stop"),
        ({"regex": "(rot"}, "regex cannot be used: .*unclosed group"),
        ({"regex": "rot z"}, "regex cannot be completed after 'rot'"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "[1]"}, "must be a JSON object"),
        ({"json_schema": {"type": "nothing"}}, "json_schema cannot be used"),
        ({"num_return_sequences": 2, "temperature": 0}, "Give a temperature"),
        ({"num_return_sequences": 2, "n_best": 2, "beam_size": 2}, "both count the outputs"),
        ({"beam_size": 2, "alpha": 1e300}, "alpha=1e.300 is above the limit of 32"),
        ({"draft": 3}, "draft=3 must be a folder, a Hub name or an MtfModel"),
        ({"logprobs": 21}, "logprobs=21 is above the limit of 20"),
        ({"stream": True, "beam_size": 2}, "stream cannot apply with beam_size=2"),
        ({"stream": True, "logprobs": 1}, "so logprobs, .* cannot apply"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(UsageError, match=message):
        model.generate("red", **options)


def test_a_misspelled_control_is_named(model):
    with pytest.raises(TypeError, match=r"'max_tokens' is not a keyword.*'max_new_tokens'"):
        model.generate("red", max_tokens=3)


def test_the_estimator_has_a_limit_and_refuses_the_rest(trained):
    model = MtfModel(trained(), runtime="estimator")
    assert model.generate("red cat dog", max_new_tokens=2) == "rot katze"
    with pytest.raises(UsageError, match=r"choices cannot apply, since .*estimator"):
        model.generate("red", choices=LABELS)
