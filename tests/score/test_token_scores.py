"""`score` gives each token's log-probability, and can leave out the start and end tokens."""

import json

import numpy as np
import pytest
import toy
from tiny_models import SPLIT, cases, expected_of, folder_of, named, read

from mtf_model import MtfModel, UsageError


def numbers_in(tokens):
    return [[t.logprob, *(each.logprob for each in t.top)] for t in tokens]


@pytest.mark.parametrize(
    "options", [{}, toy.long(SPLIT), toy.long({"runtime": "estimator"})], ids=named
)
def test_tokens_and_their_alternatives_are_those_of_decoding(options, trained):
    decoded = MtfModel(trained()).generate(toy.INPUTS, logprobs=2)
    model, texts = MtfModel(trained(), **options), [each.text for each in decoded]
    scores, _, tokens = model.score(toy.INPUTS, texts, logprobs=2)
    np.testing.assert_allclose(scores, [each.score for each in decoded], 0, 1e-4)
    for ours, output in zip(tokens, decoded, strict=True):
        assert [(t.id, t.text, t.top[1].id) for t in ours] == [
            (t.id, t.text, t.top[1].id) for t in output.tokens
        ]
        np.testing.assert_allclose(numbers_in(ours), numbers_in(output.tokens), 0, 1e-4)

    bare, _, fewer = model.score(toy.INPUTS, texts, logprobs=2, add_special_tokens=False)
    assert [[t.id for t in row] for row in fewer] == [[t.id for t in row[:-1]] for row in tokens]
    np.testing.assert_allclose(bare, np.subtract(scores, [r[-1].logprob for r in tokens]), 0, 1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    cases(["gpt2", "llama", "qwen2"], [("gpt2", {})], [{}, SPLIT, {"runtime": "estimator"}]),
    ids=named,
)
def test_without_special_tokens_a_language_model_reads_only_the_text(kind, options):
    expected = expected_of(kind)
    model = MtfModel.from_pretrained(folder_of(kind), **options)
    start = "" if kind == "qwen2" else read(folder_of(kind) / "tokenizer_config.json")["bos_token"]
    spelt = [start + text for text in expected["texts"]]
    scores, _, tokens = model.score(targets=spelt, add_special_tokens=False, logprobs=0)
    np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)
    assert list(map(len, tokens)) == expected["lengths"]

    # A token is a character, and the first is only read.
    *_, (whole, one, none) = model.score(
        targets=["abcd", "a", ""], add_special_tokens=False, logprobs=0
    )
    assert ("".join(token.text for token in whole), one, none) == ("bcd", (), ())
    (after_a_prompt,), _ = model.score(["ab"], ["cd"], add_special_tokens=False)
    assert after_a_prompt == pytest.approx(whole[1].logprob + whole[2].logprob, abs=1e-4)


def test_windows_with_no_start_token_score_each_token_but_the_first():
    model = MtfModel.from_pretrained(folder_of("gpt2"), sequence_length=4)
    texts = ["abcdefghi", "abcde", "cdefg", "efghi"]
    *_, (long, first, second, third) = model.score(
        targets=texts, add_special_tokens=False, logprobs=0
    )
    expected = [*first, *second[-2:], *third[-2:]]
    assert [token.text for token in long] == list("bcdefghi")
    np.testing.assert_allclose(numbers_in(long), numbers_in(expected), 0, 1e-5)


def test_the_command_and_the_files_have_the_tokens(trained, data, command, tmp_path):
    model = MtfModel(trained())
    options = {"logprobs": 2, "add_special_tokens": False}
    scores, _, tokens = model.score(toy.INPUTS, toy.TARGETS, scores_file=tmp_path / "o", **options)
    assert tokens == model.score(toy.INPUTS, toy.TARGETS, **options)[2]
    flags = ("--logprobs", 2, "--no_special_tokens")
    status, out, _ = command("score", "--model_dir", trained(), "--data", data / "test.csv", *flags)
    assert (status, out) == (0, (tmp_path / "o.tokens").read_text())
    lines = list(map(json.loads, out.splitlines()))
    assert [line["score"] for line in lines] == scores
    assert ["".join(t["text"] for t in line["tokens"]).strip() for line in lines] == toy.TARGETS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mixture_or_task_name": "toy", "add_special_tokens": False}, "applies to texts"),
        ({"inputs": ["red"], "targets": ["rot"], "logprobs": -1}, "logprobs=-1 must be"),
        ({"inputs": ["red"], "targets": ["rot"], "add_special_tokens": "no"}, "True or False"),
        (
            {
                "inputs": [[{"role": "user", "content": "red"}]],
                "targets": ["rot"],
                "add_special_tokens": False,
            },
            "cannot apply to messages",
        ),
    ],
)
def test_what_cannot_apply_is_refused(arguments, message, trained):
    with pytest.raises(UsageError, match=message):
        MtfModel(trained()).score(**arguments)
