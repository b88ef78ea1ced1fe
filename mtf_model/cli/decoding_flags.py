"""The flags that say how to decode. Each is a keyword of `generate`, under the same name."""

from argparse import ArgumentParser
from typing import Any

_FLAGS: dict[str, dict[str, Any]] = {
    "beam_size": {"type": int, "metavar": "N", "help": "Search with N beams"},
    "alpha": {"type": float, "help": "The exponent of the length penalty. Default: 0.6"},
    "early_stopping": {
        "action": "store_true",
        "help": "End a beam search once no live beam is among the best",
    },
    "n_best": {"type": int, "metavar": "N", "help": "Print the N best with scores, as JSON Lines"},
    "temperature": {"type": float, "metavar": "T", "help": "Sample. At 1.0, as the model would"},
    "top_k": {"type": int, "metavar": "K", "help": "Sample among the K likeliest tokens"},
    "top_p": {"type": float, "metavar": "P", "help": "Sample within this much probability"},
}
NAMES = tuple(_FLAGS)
_OLDER_NAMES = {"top_k": ["--keep_top_k"]}


def add_decoding(parser: ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("decoding (greedy by default)")
    for name in names:
        group.add_argument(f"--{name}", *_OLDER_NAMES.get(name, []), **_FLAGS[name])
