"""What the clients of OpenAI's API rely on, with a tiny chat model that has random weights."""

import http.client
import json

import chat_models
import numpy as np
import openai
import pytest
import safetensors.numpy
import tokenizers
import toy
from serving import served
from tiny_models import changed, expected_of, tensors_in

from mtf_model import MtfModel, register_task
from mtf_model.server.protocol import Function
from mtf_model.server.tool_calls import CallFormat, CallParser, Tools

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
ORIGIN = "http://localhost:3000"
# It writes calls as Qwen's does.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
HELLO = [{"role": "user", "content": "water the leeks"}]
BEDS = {
    "type": "object",
    "properties": {"bed": {"$ref": "#/$defs/bed"}},
    "required": ["bed"],
    "additionalProperties": False,
    "$defs": {"bed": {"enum": ["leeks", "beans"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "water", "parameters": BEDS}},
    {"type": "function", "function": {"name": "rest"}},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_models.write_model(tmp_path_factory.mktemp("chat"), TEMPLATE)


@pytest.fixture(scope="module")
def model(folder):
    return MtfModel.from_pretrained(folder)


@pytest.fixture(scope="module")
def client(model):
    with served(model, slots=4, allowed_origins=[ORIGIN]) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def complete(client, prompt, extra=None, **options):
    reply = client.api.completions.create(model="any", prompt=prompt, extra_body=extra, **options)
    return reply.choices[0]


def chat(client, messages=HELLO, **options):
    return client.api.chat.completions.create(model="any", messages=messages, **options)


def test_a_prompt_may_be_the_tokenizers_own_ids(client, tokenizer):
    text = "water the leeks in spring"
    expected, ids = complete(client, text, max_tokens=6).text, tokenizer.encode(text).ids
    assert complete(client, ids, max_tokens=6).text == expected
    assert complete(client, [ids], max_tokens=6, echo=True).text == text + expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_the_evaluation_harness_asks(max_tokens, client, model, tokenizer):
    text = "water the leeks in spring"
    ids = tokenizer.encode(text).ids
    found = complete(client, [ids], max_tokens=max_tokens, echo=True, logprobs=1).logprobs
    assert len(found.tokens) == len(ids) + max_tokens
    assert "".join(found.tokens[: len(ids)]) == text
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    (expected,), _ = model.score(targets=[text], add_special_tokens=False)
    assert sum(found.token_logprobs[1 : len(ids)]) == pytest.approx(expected, abs=1e-4)
    scored = list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True))
    assert all(top[token] == log_prob for token, log_prob, top in scored[1 : len(ids)])


def test_ignore_eos_writes_every_token_that_is_asked_for(client, tokenizer):
    ending = {"max_tokens": 9, "logit_bias": {tokenizer.token_to_id("<|im_end|>"): 100}}
    assert chat(client, **ending).usage.completion_tokens == 1
    assert chat(client, **ending, extra_body={"ignore_eos": True}).usage.completion_tokens == 9


def test_the_template_gets_its_variables(client):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    plain, thoughtless = (chat(client, max_tokens=1, extra_body=each) for each in (None, off))
    assert thoughtless.usage.prompt_tokens == plain.usage.prompt_tokens + 2


def test_what_openai_allows_and_generate_does_not(client):
    greedy = chat(client, max_tokens=5).choices[0].message.content
    twice = chat(client, max_tokens=5, n=2, temperature=0).choices
    assert [each.message.content for each in twice] == [greedy] * 2
    harmless = {"metadata": {}, "parallel_tool_calls": False, "service_tier": "auto"}
    harmless |= {"modalities": ["text"], "tool_choice": "auto", "prompt_cache_key": "a"}
    narrow = chat(client, max_tokens=5, temperature=2, top_p=0, seed=-(2**62), **harmless)
    assert narrow.choices[0].message.content == greedy


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        (
            {"messages": [{"role": "user", "content": "畑a" * 2000}]},
            "messages",
            "context_length_exceeded",
        ),
        ({"max_completion_tokens": 10**5}, "max_completion_tokens", "invalid_value"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "invalid_value"),
        ({"modalities": ["audio"]}, "modalities", "unsupported_parameter"),
        ({"colour": 1}, "colour", "unknown_parameter"),
        ({"tool_choice": "required"}, "tool_choice", "invalid_value"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_names_the_clients_own_field(body, param, code, client):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, extra_body=body)
    assert (refused.value.param, refused.value.code) == (param, code)
    assert "json_schema" not in refused.value.message


def test_the_context_length_and_the_usage_of_chunks(client):
    assert client.send("/v1/models")[1]["data"][0]["max_model_len"] == 2048
    body = {"messages": HELLO, "max_tokens": 3, "stream": True}
    _, events = client.send(CHAT, {**body, "stream_options": {"include_usage": True}})
    *others, last = (json.loads(event[6:])["usage"] for event in events.split("\n\n")[:-2])
    assert (set(others), last["completion_tokens"]) == ({None}, 3)


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("http://localhost:1", None)])
def test_only_a_named_origin_passes_a_preflight(origin, allowed, client):
    connection = http.client.HTTPConnection("127.0.0.1", client.port)
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    connection.request("OPTIONS", CHAT, headers=headers)
    assert connection.getresponse().getheader("Access-Control-Allow-Origin") == allowed
    connection.close()


def test_a_named_tool_is_held_to_its_schema_and_its_result_is_read(client):
    options = {"tools": TOOLS, "max_tokens": 80}
    named = {"tool_choice": {"type": "function", "function": {"name": "water"}}, **options}
    first = chat(client, **named)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "water"
    assert json.loads(call.function.arguments) in [{"bed": "leeks"}, {"bed": "beans"}]

    with client.api.chat.completions.stream(model="any", messages=HELLO, **named) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    later = chat(client, [*HELLO, choice.message, result], tool_choice="required", **options)
    assert later.choices[0].message.tool_calls[0].function.name in ("water", "rest")
    assert later.usage.prompt_tokens > first.usage.total_tokens


WATER = '{"name": "water", "arguments": {"bed": "</tool_call>"}}'
TAGGED, UNTAGGED = CallFormat("<tool_call>", "tool_call"), CallFormat()


@pytest.mark.parametrize(
    ("form", "answer", "text", "calls"),
    [
        (TAGGED, f"Yes.\n<tool_call>\n{WATER}\n</tool_call>\n<tool_call>{WATER}", "Yes.", 2),
        (TAGGED, '<tool_call>{"name": "dig", "arguments": {}}</tool_call>', None, 0),
        (TAGGED, f"a <b> <tool_call>{WATER[:-1]}", None, 0),
        (UNTAGGED, f"{WATER}; {WATER}", "", 2),
        (CallFormat(is_a_list=True), f"[{WATER}, {WATER}] Done. ", "Done. ", 2),
    ],
)
def test_calls_are_found_wherever_a_stream_is_cut(form, answer, text, calls):
    for size in (1, 7, len(answer)):
        parser = CallParser(Tools(form, [Function(name="water")], False, True))
        pieces = [answer[start : start + size] for start in range(0, len(answer), size)]
        parts = [*(parser.add(piece, False) for piece in pieces), parser.add("", True)]
        assert "".join(piece for piece, _ in parts) == (answer if text is None else text)
        found = [(c["index"], c["function"]["arguments"]) for _, some in parts for c in some]
        assert found == [(n, '{"bed": "</tool_call>"}') for n in range(calls)]


def test_an_encoder_alone_is_served_for_its_embeddings(tmp_path):
    folder = changed("t5", tmp_path, architectures=["T5EncoderModel"], is_encoder_decoder=False)
    tensors = {n: v for n, v in tensors_in(folder).items() if not n.startswith("decoder.")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    model, texts = MtfModel.from_pretrained(folder), expected_of("t5")["inputs"]
    with served(model) as client:
        found = [
            each.embedding for each in client.api.embeddings.create(model="", input=texts).data
        ]
        with pytest.raises(openai.BadRequestError, match="encoder with no decoder"):
            complete(client, "a")
    np.testing.assert_allclose(found, model.encode(texts, pooling="mean", normalize=True), 0, 1e-5)


def test_documents_are_ranked_by_the_odds_of_true_as_the_first_token(data, tmp_path):
    words = [*toy.WORDS, "true", "false", "Query:", "Document:", "Relevant:"]
    vocabulary = toy.write_vocabulary(tmp_path / "words.model", words)
    model = toy.model(tmp_path / "model", data, vocabulary=vocabulary)
    model.train(register_task("ranked", train=[("red", "true")] * 4), 0)
    documents = ["red cat", "blue dog", "fox", "green green"]
    with served(model, slots=1) as client:
        _, reply = client.send("/v1/rerank", {"query": "red", "documents": documents, "top_n": 3})
    prompts = [f"Query: red Document: {text} Relevant:" for text in documents]
    scores, _ = model.score(prompts, ["true", "false"] * 4, add_special_tokens=False)
    odds = np.exp(np.subtract(scores[::2], scores[1::2]))
    best = np.argsort(-odds)[:3].tolist()
    assert [each["document"]["text"] for each in reply["results"]] == [documents[n] for n in best]
    found = [each["relevance_score"] for each in reply["results"]]
    np.testing.assert_allclose(found, (odds / (1 + odds))[best], 1e-4)
