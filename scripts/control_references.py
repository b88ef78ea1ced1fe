"""Writes the tokens that transformers gives under each control of decoding, for the tests.

Usage: .venv-torch/bin/python scripts/control_references.py
"""

import json
import pathlib
from collections.abc import Callable
from typing import Any

import regex
import torch
import transformers

_OUTPUT = pathlib.Path(__file__).parents[1] / "tests/fixtures/controls.json"
_USUAL = {"max_new_tokens": 20}
_BEAMS = {"beam_size": 3, "alpha": 0.0}
_CASES: dict[str, tuple[list[str], list[dict[str, Any]]]] = {
    "google-t5/t5-small": (
        [
            "translate English to German: The house is small, the house is old, the house is mine.",
            "translate English to German: Good morning.",
        ],
        [
            {},
            {"max_new_tokens": 3},
            {"min_new_tokens": 12},
            {"repetition_penalty": 4.0},
            {"no_repeat_ngram_size": 2},
            {"stop": ["t alt", "Morg"]},
            {"bad_words": ["Haus ist", "Guten"]},
            {"prefix": "Mein Gebäude", "min_new_tokens": 6, "max_new_tokens": 9},
            {"choices": ["Das Auto", "Das Haus ist neu", "Das Haus", "Guten Abend", "Hallo"]},
            {"regex": "[A-Z][a-z]{2,4} [0-9]{2} [a-z]{3}"},
            {**_BEAMS, "no_repeat_ngram_size": 2, "max_new_tokens": 32},
            {**_BEAMS, "repetition_penalty": 4.0, "bad_words": ["Guten"], "max_new_tokens": 32},
        ],
    ),
    "distilbert/distilgpt2": (
        ["The cat sat on the mat. The cat sat on the", "Thanks for reading. Follow me on Twitter"],
        [
            {},
            {"max_new_tokens": 3},
            {"min_new_tokens": 20},
            {"repetition_penalty": 1.3},
            {"no_repeat_ngram_size": 2},
            {"stop": [". Th", "@"]},
            {"bad_words": ["mat", "The cat", "@"]},
            {"prefix": " big red", "max_new_tokens": 9},
            {"choices": [" sofa", " mat again", " today, please", " today"]},
            {"regex": " [A-Z][a-z]{2,4} [0-9]{2}é"},
        ],
    ),
}


def allowed_by_choices(tokenizer: Any, choices: list[str]) -> Callable[[list[int]], list[int]]:
    rows = [[*encode(tokenizer, choice), tokenizer.eos_token_id] for choice in choices]
    return lambda new: [row[len(new)] for row in rows if row[: len(new)] == new]


def allowed_by_regex(tokenizer: Any, pattern: str) -> Callable[[list[int]], list[int]]:
    """Tries each token against the pattern, with the regex library's partial matches."""
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    if is_sentencepiece := "▁" in pieces:
        spelled = [piece.replace("▁", " ").encode() for piece in pieces]
    else:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        spelled = [bytes(map(byte_of.get, piece)) for piece in pieces]
    whole = regex.compile((" " * is_sentencepiece + pattern).encode())
    ordinary = sorted(set(range(len(pieces))) - set(tokenizer.all_special_ids))

    def allowed(new: list[int]) -> list[int]:
        text = b"".join(spelled[token] for token in new)
        ends = [tokenizer.eos_token_id] if whole.fullmatch(text) else []
        return ends + [n for n in ordinary if whole.fullmatch(text + spelled[n], partial=True)]

    return allowed


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def generate(model: Any, tokenizer: Any, prompt: str, controls: dict[str, Any]) -> dict[str, Any]:
    options = dict(controls)
    prefix = encode(tokenizer, options.pop("prefix", ""))
    if model.config.is_encoder_decoder:
        start = [model.config.decoder_start_token_id]
        options["input_ids"] = torch.tensor([tokenizer.encode(prompt)])
        reads = "decoder_input_ids"
    else:
        start, reads = [tokenizer.bos_token_id, *encode(tokenizer, prompt)], "input_ids"
    given = {name: options.pop(name) for name in ("input_ids",) if name in options}
    if "beam_size" in options:
        # With no length penalty, its formula and Mesh TensorFlow's agree.
        options.update(num_beams=options.pop("beam_size"), length_penalty=options.pop("alpha"))
        options["early_stopping"] = "never"
    if "stop" in options:
        options.update(stop_strings=options.pop("stop"), tokenizer=tokenizer)
    if words := options.pop("bad_words", None):
        options["bad_words_ids"] = [
            encode(tokenizer, s + word) for word in words for s in ("", " ")
        ]
    for name, make in (("choices", allowed_by_choices), ("regex", allowed_by_regex)):
        if name in options:
            allowed = make(tokenizer, options.pop(name))
            options["prefix_allowed_tokens_fn"] = lambda _, ids, allowed=allowed: allowed(
                ids[len(start) :].tolist()
            )
    read = torch.tensor([start + prefix])
    options["attention_mask"] = torch.ones_like(given.get("input_ids", read))
    ids = model.generate(**given, **{reads: read}, **options)
    new = ids[0, len(start) :]
    logprobs = model(**given, **{reads: ids}).logits[0, len(start) - 1 : -1].log_softmax(-1)
    chosen = logprobs[range(len(new)), new]
    return {
        "ids": new.tolist(),
        "logprobs": [round(value, 5) for value in chosen.tolist()],
        "first_top": logprobs[0].topk(3).indices.tolist(),
    }


def main() -> None:
    lines = []
    for name, (prompts, cases) in _CASES.items():
        kind = "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_pretrained(name).eval().requires_grad_(False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        seen = []
        for case in cases:
            controls = {**_USUAL, **case}
            outputs = [generate(model, tokenizer, prompt, controls) for prompt in prompts]
            if not case.get("beam_size") and outputs in seen:
                raise SystemExit(f"{case} changes nothing for {name}, so it would test nothing.")
            seen.append(outputs)
            lines.append(
                {"model": name, "prompts": prompts, "controls": controls, "outputs": outputs}
            )
    _OUTPUT.write_text("[\n" + ",\n".join(map(json.dumps, lines)) + "\n]\n")


if __name__ == "__main__":
    main()
