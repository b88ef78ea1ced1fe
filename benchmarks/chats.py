"""LoRA on conversations and DPO on messages, as whole commands beside TRL's trainers.

Both sides have the same data, rank, epochs and rate. We measure both results, untimed.
"""

import json
import math
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

import workloads
from contenders import show
from entrants import Entrants, mtf_model
from whole_commands import output_of, timed

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, EPOCHS = 192, {"sft": 2, "dpo": 1}
# Every tenth of the other sentences, so that no few articles decide the loss.
_HELD_OUT = slice(ROWS + 10, None, 10)
_RATES = {"sft": 0.002, "dpo": 0.0002}
_BETA = 0.1
_LEAST_GAINS = {"sft": 3, "dpo": 2}
# LoRA's loss differs as much between two seeds as between the sides, so their means are compared.
_SEEDS = (0, 1, 2)


def chat_lora(entrants: Entrants, data: pathlib.Path) -> None:
    """Learns to translate NTREX's sentences in a conversation."""
    rows = [{"messages": question + answer} for question, answer, _ in _exchanges(data)]
    held_out = _written(entrants, "held-out", rows[_HELD_OUT])

    def loss(model: pathlib.Path) -> float:
        command = mtf_model("eval", "--pretrained", model, "--data", held_out, "--json")
        return json.loads(output_of(command))["loss"]

    runs = [_both_trained(entrants, "sft", rows[:ROWS], seed, loss) for seed in _SEEDS]
    _report("sft", "LoRA on conversations: TRL's SFTTrainer", runs)


def chat_dpo(entrants: Entrants, data: pathlib.Path) -> None:
    """Prefers each sentence's own translation to that of the next sentence."""
    exchanges = _exchanges(data)
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in exchanges]
    sides = [
        {"messages": question + answer}
        for question, *answers in exchanges[_HELD_OUT]
        for answer in answers
    ]
    held_out = _written(entrants, "held-out", sides)

    def margins(model: Any) -> list[float]:
        printed = output_of(mtf_model("score", "--pretrained", model, "--data", held_out))
        scores = list(map(float, printed.split()))
        return [a - b for a, b in zip(scores[::2], scores[1::2], strict=True)]

    def loss(model: pathlib.Path) -> float:
        gains = (_BETA * (new - old) for new, old in zip(margins(model), before, strict=True))
        return statistics.fmean(math.log1p(math.exp(-gain)) for gain in gains)

    before = margins(CHAT_MODEL)
    run = _both_trained(entrants, "dpo", rows[:ROWS], _SEEDS[0], loss)
    _report("dpo", "DPO on messages: TRL's DPOTrainer", [run])


def _exchanges(data: pathlib.Path) -> list[list[list[dict[str, str]]]]:
    """Returns each sentence's request, its translation, and the next sentence's translation."""
    english, german = (
        (data / f"ntrex/newstest2019.{code}.txt").read_text(encoding="utf-8").splitlines()
        for code in ("en", "de")
    )
    return [
        [
            [{"role": "user", "content": f"Translate into German: {source}"}],
            *([{"role": "assistant", "content": answer}] for answer in answers),
        ]
        for source, *answers in zip(english, german, german[1:], strict=False)
    ]


def _both_trained(
    entrants: Entrants, method: str, rows: list[Any], seed: int, loss: Callable[[Any], float]
) -> tuple[float, ...]:
    """Returns our seconds and theirs, and then our held-out loss and theirs."""
    file = _written(entrants, method, rows)
    ours, theirs = (entrants.folder / f"{method}-{seed}-{side}" for side in ("ours", "theirs"))
    precision = "bfloat16" if workloads.has_bfloat16() else "float32"
    flags = {
        "model_dir": ours,
        "pretrained": CHAT_MODEL,
        "data": file,
        "lora_rank": workloads.LORA_RANK,
        "epochs": EPOCHS[method],
        "seed": seed,
        "schedule": "cosine",
        "learning_rate": _RATES[method],
        "precision": precision,
        **({"objective": "dpo"} if method == "dpo" else {}),
    }
    # Neither side's time is to include the download.
    output_of(mtf_model("plan", "--pretrained", CHAT_MODEL, "--model_dir", ours))
    our_seconds = timed(mtf_model("train", *(f"--{name}={value}" for name, value in flags.items())))
    arguments = (method, CHAT_MODEL, precision, file, EPOCHS[method], _RATES[method], seed, theirs)
    their_seconds = timed(entrants.trl(*map(str, arguments)))
    return our_seconds, their_seconds, loss(ours), loss(theirs)


def _written(entrants: Entrants, name: str, rows: list[Any]) -> pathlib.Path:
    path = entrants.folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _report(method: str, work: str, runs: list[tuple[float, ...]]) -> None:
    ours, theirs, *losses = zip(*runs, strict=True)
    show(work, ours, theirs)
    cells = (", ".join(f"{loss:.3f}" for loss in side) for side in losses)
    print("| Held-out loss after it | {} | {} | |".format(*cells), flush=True)
    if statistics.fmean(losses[0]) > statistics.fmean(losses[1]):
        raise SystemExit("Our held-out loss is higher than TRL's.")
    if sum(theirs) < _LEAST_GAINS[method] * sum(ours):
        raise SystemExit(f"We must be {_LEAST_GAINS[method]} times as fast as TRL.")
