"""GRPO: its step beside TRL's, and what a reward alone teaches, measured on held-out rows."""

import csv
import json
import pathlib
import re
import statistics
from typing import Any

import workloads
from chats import CHAT_MODEL
from contenders import in_turns, show
from entrants import NAME, Entrants, mtf_model
from whole_commands import output_of

_LEAST_SPEEDUP, _LEAST_POINTS, _LEAST_SHARE_IN_FORMAT = 3.0, 5.0, 0.8
_SEEDS = (0, 1)
_REQUEST = "Reply in one short sentence."
_PRECISION = "bfloat16" if workloads.has_bfloat16() else "float32"


def grpo_step(entrants: Entrants, turns: int) -> None:
    """Times a step of SmolLM2 with LoRA: its sampling, its rewards and its update."""
    commands = {
        "ours": entrants.ours("grpo", _PRECISION, CHAT_MODEL),
        "theirs": entrants.trl("grpo", CHAT_MODEL, _PRECISION, entrants.folder / "grpo"),
    }
    ours, theirs = in_turns(commands, max(1, turns // 2)).values()
    for result in ours.values("result") + theirs.values("result"):
        if result != [workloads.GRPO_TOKENS, 0]:
            raise SystemExit(f"A step's mean length and share of equal groups were {result}.")
    show(f"GRPO step, {_PRECISION}: TRL's GRPOTrainer", ours.seconds, theirs.seconds)
    ratios = (their / our for our, their in zip(ours.seconds, theirs.seconds, strict=True))
    if statistics.median(ratios) < _LEAST_SPEEDUP:
        raise SystemExit(f"A step must be {_LEAST_SPEEDUP} times as fast as TRL's.")


def grpo_intents(entrants: Entrants, data: pathlib.Path) -> None:
    """Tunes T5-Small briefly on Banking77, and then rewards exact matches."""
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    start = _trained(entrants, "brief", NAME, "--data", train, "--steps", 20)
    rewarded = ("--objective", "grpo", "--reward", "accuracy")
    flags = ("--steps", 60, "--prompts_per_step", 16)
    gains = _gains(entrants, "Banking77's exact match", start, train, test, rewarded, flags)
    if min(after - before for before, after in gains) < _LEAST_POINTS / 100:
        raise SystemExit(f"Each seed must gain {_LEAST_POINTS} points.")


def one_sentence(prompts: list[Any], outputs: list[str]) -> list[bool]:
    """The format: one sentence of at most twelve words, on one line, that ends in a full stop."""
    return [bool(re.fullmatch(r"([^\s.!?]+ ){2,11}[^\s.!?]+\.", output)) for output in outputs]


def grpo_format(entrants: Entrants, data: pathlib.Path) -> None:
    """Has SmolLM2 answer Banking77's requests in a format that it is asked for but seldom uses."""
    files = [entrants.folder / f"requests-{name}.jsonl" for name in ("train", "test")]
    for name, path, stride in zip(("train", "test"), files, (1, 24), strict=True):
        with open(data / f"banking77/{name}.csv", newline="", encoding="utf-8") as file:
            texts = [f"{text}\n\n{_REQUEST}" for text, _ in list(csv.reader(file))[1::stride]]
        path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    rewarded = ("--objective", "grpo", "--reward", f"{__file__}:one_sentence")
    rewarded += ("--max_new_tokens", "24")
    flags = ("--steps", 20, "--lora_rank", workloads.LORA_RANK)
    gains = _gains(entrants, "Answers in the format", CHAT_MODEL, *files, rewarded, flags)
    if min(after for _, after in gains) < _LEAST_SHARE_IN_FORMAT:
        raise SystemExit(f"With each seed, {_LEAST_SHARE_IN_FORMAT:.0%} must be in the format.")


def grpo_chrf(entrants: Entrants, data: pathlib.Path) -> None:
    """Rewards T5-Small's chrF on NTREX's first 1,500 lines, and measures it on the rest."""
    english, german = (
        (data / f"ntrex/newstest2019.{code}.txt").read_text(encoding="utf-8").splitlines()
        for code in ("en", "de")
    )
    rows = [json.dumps({"en": a, "de": b}) + "\n" for a, b in zip(english, german, strict=True)]
    files = [entrants.folder / f"ntrex-{name}.jsonl" for name in ("train", "test")]
    for path, part in zip(files, (rows[:1500], rows[1500:]), strict=True):
        path.write_text("".join(part))
    rewarded = ("--objective", "grpo", "--reward", "chrf")
    rewarded += ("--source_language", "en", "--target_language", "de")
    _gains(entrants, "NTREX's mean sentence chrF", NAME, *files, rewarded, ("--steps", 20))


def _gains(
    entrants: Entrants,
    work: str,
    start: Any,
    train: pathlib.Path,
    test: pathlib.Path,
    rewarded: tuple[Any, ...],
    flags: tuple[Any, ...],
) -> list[tuple[float, float]]:
    """Returns the reward of greedy outputs on `test` before and after training, for each seed."""

    def reward(model: Any) -> float:
        command = mtf_model("eval", "--pretrained", model, "--data", test, *rewarded, "--json")
        return float(json.loads(output_of(command))["reward"])

    before, gains = reward(start), []
    for seed in _SEEDS:
        given = ("--data", train, *rewarded, *flags, "--seed", seed)
        after = reward(_trained(entrants, f"{train.stem}-{seed}", start, *given))
        print(
            f"| {work} after GRPO, seed {seed}: before | {after:.1%} | {before:.1%} | |", flush=True
        )
        gains.append((before, after))
    return gains


def _trained(entrants: Entrants, name: str, start: Any, *flags: Any) -> pathlib.Path:
    folder = entrants.folder / name
    source = ("--pretrained", start, "--precision", _PRECISION)
    output_of(mtf_model("train", "--model_dir", folder, *source, *flags))
    return folder
