"""The flags that say how to decode. Each is a keyword of `generate`, under the same name."""

from argparse import ArgumentParser, Namespace
from typing import Any

from mtf_model.inference.controls.options import DECLARED
from mtf_model.system import storage, text

_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_TEXTS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
_FLAGS: dict[str, dict[str, Any]] = {
    "beam_size": {**_COUNT, "help": "Search with N beams"},
    "alpha": {"type": float, "help": "The exponent of the length penalty. Default: 0.6"},
    "early_stopping": {
        "action": "store_true",
        "help": "End a beam search once no live beam is among the best",
    },
    "temperature": {"type": float, "metavar": "T", "help": "Sample. At 1.0, as the model would"},
    "top_k": {"type": int, "metavar": "K", "help": "Sample among the K likeliest tokens"},
    "top_p": {"type": float, "metavar": "P", "help": "Sample within this much probability"},
    "n_best": {**_COUNT, "help": "Print the N best with scores, as JSON Lines"},
    "num_return_sequences": {**_COUNT, "help": "Print N samples or beams, as JSON Lines"},
    "logprobs": {**_COUNT, "help": "Print each token's log-probability, and N alternatives"},
    "stream": {"action": "store_true", "help": "Print each output as it is written"},
    "draft": {"metavar": "DIR", "help": "A smaller model that guesses ahead. No output changes"},
    "max_new_tokens": _COUNT,
    "min_new_tokens": _COUNT,
    "repetition_penalty": {"type": float, "metavar": "X"},
    "no_repeat_ngram_size": _COUNT,
    "stop": _TEXTS,
    "bad_words": _TEXTS,
    "prefix": {"metavar": "TEXT"},
    "choices": {"metavar": "FILE"},
    "regex": {"metavar": "PATTERN"},
    "json_schema": {"metavar": "FILE"},
}
SEARCH = ("beam_size", "alpha", "early_stopping")
SAMPLING = ("temperature", "top_k", "top_p")
# Each of these makes a result more than a text.
DETAILS = ("n_best", "num_return_sequences", "logprobs")
CONTROLS = (*DECLARED, "draft")
_OLDER_NAMES = {"top_k": ["--keep_top_k"]}
_READERS = {
    "choices": lambda path: [line for line in text.read_lines(path) if line.strip()],
    "json_schema": lambda path: "\n".join(text.read_lines(path)),
}


def add_decoding(parser: ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("decoding (greedy by default)")
    for name in names:
        flag = {**_FLAGS[name], **({"help": DECLARED[name].help} if name in DECLARED else {})}
        group.add_argument(f"--{name}", *_OLDER_NAMES.get(name, []), **flag)


def given_in(flags: Namespace) -> dict[str, Any]:
    """Returns the keywords for the flags that were given, with the contents of their files."""
    values = {name: getattr(flags, name, None) for name in _FLAGS}
    return {
        name: _READERS[name](value) if name in _READERS else value
        for name, value in values.items()
        if value is not None and value is not False
    }


def files_in(flags: Namespace) -> list[str]:
    return [storage.as_path(path) for name in _READERS if (path := getattr(flags, name))]
