"""The harness's model `mtf` gives what transformers recorded for the same tiny models."""

import json

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from tiny_models import expected_of, folder_of
from toy import long

from mtf_model import MtfModel, UsageError
from mtf_model.harness import HarnessModel


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, n) for n, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def gpt2():
    # These are what the harness's command passes when it is given neither.
    unasked = {"batch_size": 1, "device": "cuda:0"}
    return get_model("mtf").create_from_arg_string(f"pretrained={folder_of('gpt2')}", unasked)


def test_a_text_alone_follows_the_start_token(gpt2):
    expected = expected_of("gpt2")
    rolling = gpt2.loglikelihood_rolling(requests(*zip(expected["texts"], strict=True)))
    found = gpt2.loglikelihood(requests(*(("", text) for text in expected["texts"])))
    for scores in (rolling, [score for score, _ in found]):
        np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)


def test_a_context_is_read_as_it_is_in_scoring_and_in_generating(gpt2):
    prompts = expected_of("gpt2")["prompts"]
    texts = gpt2.generate_until(requests(*((p, {"until": [], "max_gen_toks": 3}) for p in prompts)))
    pairs = [(prompt, text) for prompt, text in zip(prompts, texts, strict=True) if text]
    found = gpt2.loglikelihood(requests(*pairs, *((prompt, "zz") for prompt, _ in pairs)))
    assert [is_greedy for _, is_greedy in found] == [True] * len(pairs) + [False] * len(pairs)
    model = MtfModel.from_pretrained(folder_of("gpt2"))
    expected, _ = model.score(*map(list, zip(*pairs, strict=True)), add_special_tokens=False)
    np.testing.assert_allclose([score for score, _ in found[: len(pairs)]], expected, 0, 1e-4)
    prompt, text = pairs[0]
    options = {"until": [text[-1]], "max_gen_toks": 3}
    assert gpt2.generate_until(requests((prompt, options))) == [text.partition(text[-1])[0]]


@pytest.mark.parametrize("settings", [{}, long({"mesh_shape": "model:2"})])
def test_an_encoder_decoder_scores_no_end_token(settings):
    expected, model = expected_of("t5"), MtfModel.from_pretrained(folder_of("t5"), **settings)
    inputs, targets, ours = expected["inputs"][:3], expected["targets"][:3], HarnessModel(model)
    *_, tokens = model.score(inputs, targets, logprobs=0)
    found = ours.loglikelihood(requests(*zip(inputs, targets, strict=True)))
    whole = [score + each[-1].logprob for (score, _), each in zip(found, tokens, strict=True)]
    np.testing.assert_allclose(whole, expected["scores"][:3], 0, 1e-4)
    options = {"until": ["\n", "</s>"], "max_gen_toks": expected["steps"], "do_sample": False}
    texts = ours.generate_until(requests(*((text, options) for text in inputs)))
    assert texts == expected["outputs"][:3]


def test_a_last_message_may_be_left_open(gpt2):
    turns = [{"role": "user", "content": "a lazy"}, {"role": "assistant", "content": "dog is"}]
    prompt = gpt2.apply_chat_template(turns[:1])
    assert "a lazy" in prompt
    opened = gpt2.apply_chat_template(turns, add_generation_prompt=False)
    assert opened.removeprefix(prompt).lstrip() == "dog is"


def test_what_cannot_apply_is_refused(gpt2):
    for call, message in (
        (HarnessModel, "pretrained=FOLDER_OR_NAME"),
        (lambda: HarnessModel(folder_of("gpt2"), max_length=10**5), "above the model's context"),
        (lambda: HarnessModel(folder_of("gpt2"), device="mps"), "device='mps' cannot apply"),
        (lambda: HarnessModel(folder_of("gpt2"), dtype="float16"), "dtype"),
        (lambda: HarnessModel(folder_of("t5")).chat_template(True), "has no chat template"),
        (lambda: gpt2.generate_until(requests(("a", {"max_gen_toks": 10**4}))), "no room"),
        (lambda: gpt2.generate_until(requests(("a", {"max_gen_toks": 2, "eta": 1}))), "eta"),
    ):
        with pytest.raises((UsageError, TypeError), match=message):
            call()


@pytest.mark.long
def test_the_command_runs_a_task_of_local_files(tmp_path, command, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    expected = expected_of("gpt2")
    (data := tmp_path / "texts.jsonl").write_text(
        "".join(f"{json.dumps({'text': text})}\n" for text in expected["texts"])
    )
    task = {
        **{"task": "texts", "dataset_path": "json", "test_split": "test"},
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        **{"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    }
    (tmp_path / "texts.yaml").write_text(json.dumps(task))
    flags = ("--tasks", tmp_path / "texts.yaml", "--output_path", tmp_path / "out")
    status, output, _ = command(
        "harness", "--model_args", f"pretrained={folder_of('gpt2')}", *flags
    )
    assert (status, "Metric" in output) == (0, True)
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]
    bits = -sum(expected["scores"]) / len("".join(expected["texts"])) / np.log(2)
    assert results["texts"]["bits_per_byte,none"] == pytest.approx(bits, abs=1e-4)
