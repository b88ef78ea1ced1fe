"""The parts of the benchmark that time one call many times, with the contenders alternating."""

from typing import Any

import workloads
from contenders import in_turns, show
from entrants import LANGUAGE_MODEL, Entrants

# The matrix products of one step of the training workload, as `mtf-model plan` counts them.
TRAIN_FLOPS = 200_722_612_224


def train(entrants: Entrants, turns: int) -> None:
    commands = {
        "ours": entrants.ours("train", "float32"),
        "original": entrants.original("train"),
        "transformers": entrants.transformers("train", "float32"),
        "limit": entrants.ours("products", "float32"),
    }
    ours, original, transformers, limit = in_turns(commands, turns).values()
    _check_losses(ours, transformers)
    show("Train step, float32: the original", ours.seconds, original.seconds)
    show("Train step, float32: transformers", ours.seconds, transformers.seconds)
    least = [TRAIN_FLOPS / rate for rate in limit.values("result")]
    show("Train step, float32: the limit", ours.seconds, least)
    show("Peak memory, float32: the original", _peak(ours), _peak(original), unit="GiB")
    show("A script's start to its first step: the original", [ours.start_up], [original.start_up])


def train_bfloat16(entrants: Entrants, turns: int) -> None:
    if not workloads.has_bfloat16():
        print("| Train step, bfloat16: this machine has no bfloat16 products | | | |", flush=True)
        return
    commands = {
        "ours": entrants.ours("train", "bfloat16"),
        "transformers": entrants.transformers("train", "bfloat16"),
    }
    ours, transformers = in_turns(commands, turns).values()
    _check_losses(ours, transformers)
    show("Train step, bfloat16: transformers", ours.seconds, transformers.seconds)


def decode(entrants: Entrants, turns: int) -> None:
    commands = {
        "ours": entrants.ours("decode", "float32"),
        "original": entrants.original("decode"),
        "theirs": entrants.ctranslate2("decode", "float32"),
        "our int8": entrants.ours("decode", "int8"),
        "their int8": entrants.ctranslate2("decode", "int8"),
    }
    ours, original, theirs, our_int8, their_int8 = in_turns(commands, turns).values()
    _check_outputs(ours, original, theirs)
    show("Greedy decoding, float32: the original", ours.seconds, original.seconds)
    show("Greedy decoding, float32: CTranslate2", ours.seconds, theirs.seconds)
    show("Greedy decoding, int8: CTranslate2", our_int8.seconds, their_int8.seconds)


def short(entrants: Entrants, turns: int) -> None:
    commands = {
        "ours": entrants.ours("short", "float32", entrants.model),
        "theirs": entrants.ctranslate2("short", "float32"),
        "our int8": entrants.ours("short", "int8", entrants.model),
        "their int8": entrants.ctranslate2("short", "int8"),
    }
    ours, theirs, our_int8, their_int8 = in_turns(commands, 3 * turns).values()
    _check_outputs(ours, theirs, our_int8, their_int8)
    show("One short `generate`, float32: CTranslate2", ours.seconds, theirs.seconds)
    show("One short `generate`, int8: CTranslate2", our_int8.seconds, their_int8.seconds)


def prompts(entrants: Entrants, turns: int) -> None:
    commands = {
        "ours": entrants.ours("prompts", "float32", entrants.language_model),
        "theirs": entrants.transformers("prompts", name=LANGUAGE_MODEL),
    }
    ours, theirs = in_turns(commands, turns).values()
    _check_outputs(ours, theirs)
    show("GPT-2, 16 prompts of 256 tokens and 64 more: transformers", ours.seconds, theirs.seconds)


def _peak(contender: Any) -> list[float]:
    return [contender.replies[-1]["peak"] / 2**20]


def _check_outputs(ours: Any, *others: Any) -> None:
    if any(other.values("result") != ours.values("result") for other in others):
        raise SystemExit("The contenders decoded different tokens.")


def _check_losses(ours: Any, theirs: Any) -> None:
    """Their dropout differs, so the first losses can only be near each other."""
    our, their = (contender.replies[0]["result"] for contender in (ours, theirs))
    if abs(our / their - 1) > 0.1:
        raise SystemExit(f"The first losses differ: {our} and {their}.")
