"""One call of each feature, beside the fastest peer that has it. A workload is a row of `_table`.

Both sides are loaded and warm. Each is given its call as a JSON file.
"""

import csv
import json
import os
import pathlib
import statistics
from typing import Any, NamedTuple

import workloads
from contenders import in_turns, show
from entrants import LANGUAGE_MODEL, NAME, Entrants

_TURNS = 3
_SUMMARIZER, _DRAFT = "facebook/bart-large-cnn", "distilbert/distilgpt2"


class _Row(NamedTuple):
    """`ours` and `theirs` are each side's keywords. `least` is the ratio that it must reach."""

    work: str
    model: str
    precision: str
    method: str
    arguments: list[list[str]]
    ours: dict[str, Any]
    peer: str
    theirs: dict[str, Any]
    least: float = 1.0


def _table(data: pathlib.Path) -> dict[str, _Row]:
    english, german = (
        (data / f"ntrex/newstest2019.{code}.txt").read_text(encoding="utf-8").splitlines()
        for code in ("en", "de")
    )
    with open(data / "banking77/test.csv", newline="", encoding="utf-8") as file:
        requests, intents = zip(*list(csv.reader(file))[1:], strict=True)
    lines = [workloads.TRANSLATION_PREFIX + line for line in english]
    articles = [" ".join(" ".join(english[first:]).split()[:550]) for first in range(0, 400, 100)]
    most, beams = workloads.TRANSLATION_LIMIT, workloads.BEAMS
    ours, theirs = {"max_new_tokens": most}, {"max_decoding_length": most, "beam_size": 1}
    exactly = {"min_new_tokens": 32, "max_new_tokens": 32}
    labels = sorted({intent.replace("_", " ") for intent in intents})
    return {
        "beams": _Row(
            *("T5-Small, 200 lines with beam 4", NAME, "int8", "generate", [lines[1::10]]),
            ours | {"beam_size": beams, "alpha": workloads.ALPHA, "early_stopping": True},
            "CTranslate2",
            theirs | {"beam_size": beams, "length_penalty": workloads.ALPHA},
            least=1.5,
        ),
        "score": _Row(
            *("T5-Small, `score` of 250 pairs", NAME, "float32", "score"),
            *([lines[2::8], german[2::8]], {}, "CTranslate2", {}),
            least=1.4,
        ),
        "summaries": _Row(
            *("bart-large-cnn, 4 articles with beam 4", _SUMMARIZER, "int8", "generate"),
            *([articles], {}, "CTranslate2"),
            {"beam_size": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
            | {"min_decoding_length": 55, "max_decoding_length": 141},
            least=1.4,
        ),
        "top_p": _Row(
            *("T5-Small, 200 lines sampled with top-p", NAME, "int8", "generate", [lines[3::10]]),
            ours | {"temperature": 1.0, "top_p": 0.9},
            "CTranslate2",
            theirs | {"sampling_topk": 0, "sampling_topp": 0.9},
            least=2.0,
        ),
        "long_prompts": _Row(
            *("GPT-2, 32 tokens after each of those articles", LANGUAGE_MODEL, "int8", "generate"),
            *([articles], exactly, "CTranslate2", {"min_length": 32, "max_length": 32}),
        ),
        "encode": _Row(
            *("T5-Small, `encode` of 400 lines", NAME, "float32", "encode", [english[::5]]),
            *({"pooling": "mean"}, "transformers", {}),
        ),
        "choices": _Row(
            *("T5-Small, 154 requests with 77 `choices`", NAME, "float32", "generate"),
            *([list(requests[::20])], {"choices": labels}, "transformers", {"choices": labels}),
        ),
        "draft": _Row(
            *("GPT-2, 32 tokens with DistilGPT2 as its draft", LANGUAGE_MODEL, "float32"),
            *("generate", [english[1:2]], exactly | {"draft": _DRAFT}),
            *("transformers", exactly | {"assistant_model": _DRAFT}),
        ),
        "bfloat16": _Row(
            *("T5-Small, 64 lines greedily", NAME, "bfloat16", "generate", [lines[4::31][:64]]),
            *(ours, "transformers", ours),
        ),
    }


def features(entrants: Entrants, data: pathlib.Path) -> None:
    """The variable FEATURES may name some rows, with commas between them."""
    table, misses = _table(data), []
    for name in os.environ.get("FEATURES", ",".join(table)).split(","):
        row = table[name]
        calls = [entrants.folder / f"{side}.json" for side in ("ours", "theirs")]
        for path, keywords in zip(calls, (row.ours, row.theirs), strict=True):
            path.write_text(json.dumps([row.method, row.arguments, keywords]))
        if row.peer == "transformers":
            peer = entrants.transformers("call", row.precision, calls[1], name=row.model)
        else:
            peer = entrants.ctranslate2("call", row.precision, calls[1], name=row.model)
        commands = {"ours": [*entrants.ours("call", row.precision, row.model), calls[0]]}
        ours, theirs = in_turns(commands | {"theirs": peer}, _TURNS).values()
        show(f"{row.work}, {row.precision}: {row.peer}", ours.seconds, theirs.seconds)
        # Each side reports its output's size: characters, or the sum of its numbers' magnitudes.
        size = statistics.mean(ours.values("result")) / statistics.mean(theirs.values("result"))
        ratio = statistics.median(b / a for a, b in zip(ours.seconds, theirs.seconds, strict=True))
        if not 0.85 < size < 1.15:
            misses.append(f"In {name}, our output has {size:.2f} times the size of theirs.")
        if ratio < row.least:
            misses.append(f"The ratio of {name} is {ratio:.2f}, and must reach {row.least}.")
    if misses:
        raise SystemExit(" ".join(misses))
