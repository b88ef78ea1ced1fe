"""LoRA on conversations and DPO on messages, as whole commands beside TRL's trainers.

Both sides have the same data, rank, epochs and rate. We measure both results, untimed.
"""

import json
import math
import pathlib
import statistics
from typing import Any

import workloads
from contenders import show
from entrants import Entrants, mtf_model
from whole_commands import output_of, timed

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, EPOCHS = 192, 2
# Every tenth of the other sentences, so that no few articles decide the loss.
_HELD_OUT = slice(ROWS + 10, None, 10)
_RATES = {"sft": 0.002, "dpo": 0.0002}
_BETA = 0.1


def chat_lora(entrants: Entrants, data: pathlib.Path) -> None:
    """Learns to translate NTREX's sentences in a conversation."""
    rows = [{"messages": question + answer} for question, answer, _ in _exchanges(data)]
    models = _both_trained(entrants, "sft", rows[:ROWS], "LoRA on conversations", "SFTTrainer")
    held_out = _written(entrants, "held-out", rows[_HELD_OUT])
    commands = (mtf_model("eval", "--pretrained", m, "--data", held_out, "--json") for m in models)
    _check("Held-out loss after it", *(json.loads(output_of(each))["loss"] for each in commands))


def chat_dpo(entrants: Entrants, data: pathlib.Path) -> None:
    """Prefers each sentence's own translation to that of the next sentence."""
    exchanges = _exchanges(data)
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in exchanges]
    models = _both_trained(entrants, "dpo", rows[:ROWS], "DPO on messages", "DPOTrainer")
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

    before, losses = margins(CHAT_MODEL), []
    for after in map(margins, models):
        gains = (_BETA * (new - old) for new, old in zip(after, before, strict=True))
        losses.append(statistics.fmean(math.log1p(math.exp(-gain)) for gain in gains))
    _check("Held-out DPO loss after it", *losses)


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
    entrants: Entrants, method: str, rows: list[Any], work: str, peer: str
) -> tuple[pathlib.Path, pathlib.Path]:
    file = _written(entrants, method, rows)
    ours, theirs = (entrants.folder / f"{method}-{side}" for side in ("ours", "theirs"))
    precision = "bfloat16" if workloads.has_bfloat16() else "float32"
    flags = {
        "model_dir": ours,
        "pretrained": CHAT_MODEL,
        "data": file,
        "lora_rank": workloads.LORA_RANK,
        "epochs": EPOCHS,
        "schedule": "cosine",
        "learning_rate": _RATES[method],
        "precision": precision,
        **({"objective": "dpo"} if method == "dpo" else {}),
    }
    # Neither side's time is to include the download.
    output_of(mtf_model("plan", "--pretrained", CHAT_MODEL, "--model_dir", ours))
    our_seconds = timed(mtf_model("train", *(f"--{name}={value}" for name, value in flags.items())))
    arguments = (method, CHAT_MODEL, precision, file, EPOCHS, _RATES[method], theirs)
    their_seconds = timed(entrants.trl(*map(str, arguments)))
    show(f"{work}, {len(rows)} rows, {precision}: TRL's {peer}", [our_seconds], [their_seconds])
    return ours, theirs


def _written(entrants: Entrants, name: str, rows: list[Any]) -> pathlib.Path:
    path = entrants.folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _check(work: str, ours: float, theirs: float) -> None:
    print(f"| {work} | {ours:.3f} | {theirs:.3f} | |", flush=True)
    if ours > theirs:
        raise SystemExit("Our held-out loss is higher than TRL's.")
