"""Chat templates, against transformers' `apply_chat_template`."""

import json
import random
import shutil

import chat_models
import chat_oracle
import pytest
import toy
import transformers

from mtf_model import MtfModel, UsageError
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.tokenizers.chat import ChatTemplate, Conversation, chat_template_of
from mtf_model.tokenizers.tokenizer_settings import generation_config_of
from mtf_model.tokenizers.vocabularies import open_vocabulary

pytestmark = pytest.mark.quick

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role not in ['user', 'assistant'] %}{{ raise_exception('No such role') }}
    {% endif %}
    {% generation %}{{ message.role }} {{ message['content'] | tojson }}{% endgeneration %}
{{ eos_token }}{% endfor %}
{% if add_generation_prompt and tools is none %}assistant{% endif %}"""
MESSAGES = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "is <b> größer"},
    {"role": "assistant", "content": "yes"},
]


@pytest.mark.parametrize("place", ["file", "field", "list"])
def test_an_imported_template_gives_transformers_text_and_ids(place, tmp_path):
    folder = shutil.copytree(toy.FIXTURES / "decoders/llama", tmp_path / "theirs")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if place != "file":
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        config = json.loads((folder / "tokenizer_config.json").read_text())
        config["chat_template"] = TEMPLATE if place == "field" else named
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    MtfModel(tmp_path / "run").import_pretrained(folder)
    vocabulary = ModelDirectory(tmp_path / "run").open(0).vocabularies.targets
    assert generation_config_of(vocabulary)["bos_token_id"] == 27

    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for prompts in (False, True):
        text = chat_template_of(vocabulary).render(Conversation.of(MESSAGES), prompts)
        options = {"add_generation_prompt": prompts, "return_dict": False}
        assert text == theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
        # The model itself reads the start token first.
        ids = [
            theirs.bos_token_id,
            *(vocabulary.original_ids[n - 1] for n in vocabulary.encode(text)),
        ]
        assert ids == theirs.apply_chat_template(MESSAGES, **options)


def test_a_vocabulary_with_no_template_has_none(data):
    for given in ("bytes", data / "words.model"):
        assert chat_template_of(open_vocabulary(given).targets) is None


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": text} for text in ("a", "b")]
    template = ChatTemplate("{{ messages[0].content }}")
    assert template.render(Conversation.of([{"role": "user", "content": parts}]), False) == "ab"


@pytest.mark.parametrize(
    ("source", "messages", "problem"),
    [
        (TEMPLATE, [], "one or more messages"),
        (TEMPLATE, "hello", "must be a list"),
        (TEMPLATE, [{"content": "a"}], r"messages\[0\] is .* with a role"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image"}]}], r"content of messages\[0\]"),
        (TEMPLATE, [{"role": "user", "content": "a", "weight": 0.5}], r"weight of messages\[0\]"),
        (TEMPLATE, [{"role": "assistant", "tool_calls": [{}]}], r"tool_calls of messages\[0\]"),
        (TEMPLATE, MESSAGES * 2000, "above the limit of 4,096"),
        (TEMPLATE, [{"role": "judge", "content": "a"}], "refuses these messages: No such role"),
        ("{% for %}", MESSAGES, "template failed: Expected an expression"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, "template failed: .* unsafe"),
        ("{{ messages.clear() }}", MESSAGES, "template failed: .* unsafe"),
        ("{{ 'a' * 100000000000 }}", MESSAGES, "above the limit of 67,108,864 characters"),
    ],
)
def test_bad_messages_and_templates_are_refused(source, messages, problem):
    with pytest.raises(UsageError, match=problem):
        ChatTemplate(source).render(Conversation.of(messages), True)


@pytest.mark.parametrize("kind", chat_models.TEMPLATES)
def test_each_answer_is_learned_after_the_prompt_that_transformers_gives(kind, tmp_path):
    template, special = chat_models.TEMPLATES[kind], chat_models.SPECIAL
    oracle = chat_oracle.Oracle(chat_models.write_tokenizer(tmp_path, template, special, "</s>"))
    generator, counts = random.Random(0), set()
    for _ in range(60):
        features = [name for name in chat_oracle.FEATURES if generator.random() < 0.5]
        counts.add(oracle.check(*chat_oracle.conversation(generator, features, special)))
    # Answers share a sequence wherever they can.
    assert max(counts) > 2 if kind != "chatml" else max(counts) <= 3
    assert oracle.check(chat_oracle.conversation(random.Random(0), [], [])[0], None) == (
        1 if kind in ("chatml", "moving system") else 2
    )
