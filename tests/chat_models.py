"""Tiny chat models, with a small template of each kind that published models have."""

import json
import pathlib

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["leeks", "beans", "water", "the", "in", "spring", "größer", "畑", "3.50", "it's", "🌱"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
SPECIAL = ["<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "</s>"]
_LLAMA = pathlib.Path(__file__).parent / "fixtures/decoders/llama"

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
)
_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _chatml(before_the_content, opening=_OPENING):
    turn = "<|im_start|>{{ m.role }}\n" + before_the_content + "{{ m.content }}" + _CALLS
    return _TOOLS + "{% for m in messages %}" + turn + "<|im_end|>\n{% endfor %}" + opening


_THOUGHT = "<think>{{ m.reasoning_content }}</think>"
TEMPLATES = {
    # Every prompt continues the text before it.
    "chatml": _chatml("{% if m.reasoning_content %}" + _THOUGHT + "{% endif %}"),
    # As in Qwen3's, only the last turn keeps its reasoning, and has the tags even with none.
    "thinking": _chatml(
        "{% if loop.last and m.role == 'assistant' %}" + _THOUGHT + "{% endif %}",
        _OPENING + "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    # As in Mistral v0.3's, the system message is written only in a last message of the user's.
    "moving system": (
        "{{ bos_token }}{% if tools %}[INST]{{ tools | tojson }}[/INST]{% endif %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} "
        "{{ m.reasoning_content }}{{ m.content | trim }}" + _CALLS + "</s>{% else %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}[/INST]{% endif %}{% endfor %}"
    ),
    # No token closes a turn, and a prompt's last space merges with an answer's first word.
    "plain": (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
        "{{ m.reasoning_content }}{{ m.content }}" + _CALLS + "{{ '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    ),
}


def write_tokenizer(folder, template, special, end, adds_start=False):
    """Saves a byte-level BPE with a few merges, some of them of spaces and line breaks."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    corpus = [" ".join(WORDS), "a\n\n", "user\n assistant\n  "] * 2
    tokenizer.train_from_iterator(corpus, vocab_size=330, show_progress=False)
    tokenizer.add_special_tokens(list(dict.fromkeys(["<s>", end, *special])))
    tokenizer.add_tokens([tag for tag in TAGS if tag not in special])
    if adds_start:
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, start)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": end, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def write_model(folder, template="chatml", end="<|im_end|>", adds_start=False):
    """Saves a Llama with random weights, whose decoding stops at `end`."""
    write_tokenizer(folder, TEMPLATES.get(template, template), SPECIAL, end, adds_start)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    size, generator = tokenizer.get_vocab_size(), np.random.default_rng(0)
    tensors = safetensors.numpy.load_file(_LLAMA / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = generator.normal(0, 0.5, (size, 16)).astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((_LLAMA / "config.json").read_text()) | {
        "vocab_size": size,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_theta": 50.0, "rope_type": "default"},
        "bos_token_id": tokenizer.token_to_id("<s>"),
        "eos_token_id": tokenizer.token_to_id(end),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
