"""Training on conversations, with a loss on the assistant's turns alone."""

import json
import shutil

import pytest
import toy

from mtf_model import MtfModel, UsageError, register_task

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }} {{ m.content }}<end> {% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)
CONVERSATIONS = [
    [("system", "be kind"), ("user", "hi"), ("assistant", "hello"), ("user", "bye")],
    [("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four five")],
]


def rows_of(conversations):
    return [{"messages": [{"role": r, "content": c} for r, c in each]} for each in conversations]


def chat_model(folder, template=TEMPLATE):
    shutil.copytree(toy.FIXTURES / "decoders/llama", folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_the_loss_is_that_of_each_answer_given_all_before_it(command, tmp_path):
    folder, data = chat_model(tmp_path / "llama"), tmp_path / "chats.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows_of(CONVERSATIONS)))
    before = MtfModel(tmp_path / "before", sequence_length=64)
    before.import_pretrained(folder)
    prompts = ["s be kind<end> u hi<end> a ", "u one<end> a "]
    prompts.append("u one<end> a two<end> u three<end> a ")
    answers = ["hello<end>", "two<end>", "four five<end>"]
    wholes = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    scores, _ = before.score(None, wholes + prompts)
    # Each letter is a token, and so is the end of a turn.
    tokens = sum(len(answer) - len("<end>") + 1 for answer in answers)
    expected = pytest.approx((sum(scores[3:]) - sum(scores[:3])) / tokens, abs=1e-5)

    flags = ["--data", data, "--batch_size", 1, "--sequence_length", 64, "--steps", 1]
    status, _, errors = command(
        "train", "--model_dir", tmp_path / "run", "--pretrained", folder, *flags
    )
    assert status == 0, errors
    assert toy.logged(tmp_path / "run", "examples") == [2]
    assert toy.logged(tmp_path / "run", "loss") == [expected]
    result = before.eval(register_task("chats", validation=data))
    assert (result["loss"], result["tokens"]) == (expected, tokens)


def test_a_turn_that_is_written_otherwise_when_it_is_the_last_is_still_found(tmp_path):
    template = TEMPLATE.replace(
        "{{ m.content", "{{ 'hm ' if loop.last and m.role[0] == 'a' }}{{ m.content"
    )
    model = MtfModel(tmp_path / "run")
    model.import_pretrained(chat_model(tmp_path / "llama", template))
    result = model.eval(register_task("chats", validation=rows_of(CONVERSATIONS[1:])))
    assert result["tokens"] == len("hm two") + len("hm four five") + 2


def test_conversations_that_cannot_be_learned_are_refused(untrained, tmp_path):
    with pytest.raises(UsageError, match=r'row 1: .* has the role "assistant"'):
        register_task("chats", train=rows_of([[("user", "hi")]]))
    task = register_task("chats", train=rows_of(CONVERSATIONS))
    plain = chat_model(tmp_path / "plain", "")
    with pytest.raises(UsageError, match=r"language model has no chat template"):
        MtfModel(tmp_path / "run").finetune(task, 1, plain)
    forgetful = chat_model(tmp_path / "llama", "{{ messages[-1].content }}<end>")
    with pytest.raises(UsageError, match="chat template drops the turn before"):
        MtfModel(tmp_path / "run").finetune(task, 1, forgetful)
