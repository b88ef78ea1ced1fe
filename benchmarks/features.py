"""Each feature, beside the fastest peer that has it. A workload is a row of a table.

In `_calls` and `_steps`, both sides are loaded and warm. `_commands` has whole commands.
"""

import csv
import json
import os
import pathlib
import shutil
import statistics
from typing import Any, NamedTuple

import workloads
from contenders import in_turns, show
from entrants import LANGUAGE_MODEL, NAME, Command, Entrants, mtf_model
from whole_commands import timed

_TURNS = 3
# Ours and theirs, for each turn.
_Seconds = tuple[list[float], list[float]]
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


def _calls(data: pathlib.Path) -> dict[str, _Row]:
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


# A training step's work, each side's workload, and the model that it trains.
_STEPS = {
    "decoder": ("GPT-2, a step of full training", "train_decoder", LANGUAGE_MODEL),
    "distillation": ("T5-Small, a step with itself as its teacher", "distil", NAME),
}


def _commands(entrants: Entrants, data: pathlib.Path, output: pathlib.Path) -> dict[str, Any]:
    """Returns each row's work, our arguments, and a function that gives the peer's command."""
    pairs = entrants.folder / "pairs.jsonl"
    rows = zip(*_calls(data)["score"].arguments, strict=True)
    pairs.write_text("".join(json.dumps({"inputs": a, "targets": b}) + "\n" for a, b in rows))
    options = ("--quantize=int8", f"--max_new_tokens={workloads.TRANSLATION_LIMIT}")
    options += ("--metrics=bleu", "--split_inputs=none", f"--summary_dir={output}")
    return {
        "eval": (
            "`eval` of 250 pairs, with loss and BLEU, int8: CTranslate2",
            ("eval", "--model_dir", entrants.model, "--data", pairs, *options),
            lambda: entrants.ctranslate2("evaluate", "int8", pairs),
        ),
        "import": (
            "`import` of bart-large-cnn: CTranslate2's converter",
            ("import", _SUMMARIZER, "--model_dir", output),
            lambda: entrants.converter(_SUMMARIZER, output),
        ),
        "export": (
            "`export` of T5-Small to Hugging Face: transformers, loading and saving",
            (
                "export",
                "--model_dir",
                entrants.model,
                "--format=huggingface",
                "--export_dir",
                output,
            ),
            lambda: entrants.transformers("copy", output),
        ),
    }


def features(entrants: Entrants, data: pathlib.Path) -> None:
    """The variable FEATURES may name some rows, with commas between them."""
    output, misses = entrants.folder / "output", []
    calls, commands = _calls(data), _commands(entrants, data, output)
    for name in os.environ.get("FEATURES", ",".join([*calls, *_STEPS, *commands])).split(","):
        if name in calls:
            work, seconds, size = _called(entrants, calls[name])
        elif name in _STEPS:
            work, seconds, size = _stepped(entrants, *_STEPS[name])
        else:
            (work, ours, theirs), size = commands[name], 1.0
            seconds = _commanded(mtf_model(*ours), theirs(), output)
        show(work, *seconds)
        ratio = statistics.median(theirs / ours for ours, theirs in zip(*seconds, strict=True))
        if not 0.85 < size < 1.15:
            misses.append(f"In {name}, our result has {size:.2f} times the size of theirs.")
        if ratio < (least := calls[name].least if name in calls else 1):
            misses.append(f"The ratio of {name} is {ratio:.2f}, and must reach {least}.")
    if misses:
        raise SystemExit(" ".join(misses))


def _called(entrants: Entrants, row: _Row) -> tuple[str, _Seconds, float]:
    """Each side reports its output's size: characters, or the sum of its numbers' magnitudes."""
    calls = [entrants.folder / f"{side}.json" for side in ("ours", "theirs")]
    for path, keywords in zip(calls, (row.ours, row.theirs), strict=True):
        path.write_text(json.dumps([row.method, row.arguments, keywords]))
    peer = entrants.transformers if row.peer == "transformers" else entrants.ctranslate2
    commands = {
        "ours": [*entrants.ours("call", row.precision, row.model), calls[0]],
        "theirs": peer("call", row.precision, calls[1], name=row.model),
    }
    ours, theirs = in_turns(commands, _TURNS).values()
    size = statistics.mean(ours.values("result")) / statistics.mean(theirs.values("result"))
    return f"{row.work}, {row.precision}: {row.peer}", (ours.seconds, theirs.seconds), size


def _stepped(entrants: Entrants, work: str, job: str, name: str) -> tuple[str, _Seconds, float]:
    """The size of a side's result is its first loss."""
    commands = {
        "ours": entrants.ours(job, "float32", None if name == NAME else entrants.language_model),
        "theirs": entrants.transformers(job, "float32", name=name),
    }
    ours, theirs = in_turns(commands, _TURNS).values()
    size = ours.replies[0]["result"] / theirs.replies[0]["result"]
    return f"{work}, float32: transformers", (ours.seconds, theirs.seconds), size


def _commanded(ours: Command, theirs: Command, output: pathlib.Path) -> _Seconds:
    """A first turn, which fills the caches, is left out."""
    seconds: _Seconds = ([], [])
    for _ in range(_TURNS):
        for command, times in zip((ours, theirs), seconds, strict=True):
            shutil.rmtree(output, ignore_errors=True)
            times.append(timed(command))
    return seconds[0][1:], seconds[1][1:]
