"""LoRA's step beside PEFT's, and what LoRA, distillation and DPO reach on Banking77."""

import csv
import json
import pathlib
import random
from typing import Any

import workloads
from contenders import in_turns, show
from entrants import NAME, Entrants, mtf_model
from whole_commands import output_of

_LEAST_EXACT_MATCH, _MAX_SAVED_BYTES = 80.0, 10**7
_NO_DROPOUT = ("--gin_param", "dropout_rate = 0.0")
_LORA = ("--lora_rank", 6, "--epochs", 3, "--keep_checkpoint_max", 1)
_STUDENT = ("--keep_layers", "0,2,5", "--steps", 60)
_DPO = ("--objective", "dpo", "--lora_rank", 4, "--learning_rate", 0.001, "--steps", 30)
_HELD_OUT_PAIRS = 500
_SHORT_EVALUATION = ("--limit", 770, "--sequence_length", "inputs=112,targets=24")


def lora_step(entrants: Entrants, turns: int) -> None:
    for precision in ("float32", "bfloat16") if workloads.has_bfloat16() else ("float32",):
        commands = {
            "ours": entrants.ours("train_lora", precision),
            "theirs": entrants.transformers("train_lora", precision),
        }
        ours, theirs = in_turns(commands, turns).values()
        first, other = (each.replies[0]["result"] for each in (ours, theirs))
        if abs(first / other - 1) > 0.1:
            raise SystemExit(f"Our first loss is {first}, and PEFT's is {other}.")
        show(f"LoRA step, {precision}: PEFT", ours.seconds, theirs.seconds)


def lora(entrants: Entrants, data: pathlib.Path) -> None:
    """Prints the exact match, and the size of a checkpoint with its optimizer's state."""
    folder = _adapted(entrants, data)
    match = _evaluated(folder, data / "banking77/test.csv")["accuracy"]
    saved = sum(file.stat().st_size for file in folder.glob("model.ckpt-*"))
    print(f"| LoRA on Banking77 | {match:.1f}%, in saves of {saved / 1e6:.1f} MB | | |", flush=True)
    if match < _LEAST_EXACT_MATCH or saved > _MAX_SAVED_BYTES:
        raise SystemExit(f"LoRA must reach {_LEAST_EXACT_MATCH}% in {_MAX_SAVED_BYTES:,} bytes.")


def distillation(entrants: Entrants, data: pathlib.Path) -> None:
    """Trains three of T5-Small's six blocks, with the adapted model as a teacher and with none."""
    results = []
    for name, flags in (("taught", ("--teacher", _adapted(entrants, data))), ("alone", ())):
        folder = _trained(entrants, name, data / "banking77/train.csv", *_STUDENT, *flags)
        results.append(_evaluated(folder, data / "banking77/test.csv", *_SHORT_EVALUATION))
    taught, alone = (f"{each['accuracy']:.1f}%, loss {each['loss']:.3f}" for each in results)
    print(f"| A student with a teacher: alone | {taught} | {alone} | |", flush=True)


def dpo(entrants: Entrants, data: pathlib.Path) -> None:
    """Prefers each request's intent to another, and reports on pairs from the test set."""
    train, test = (entrants.folder / f"{name}-pairs.jsonl" for name in ("train", "test"))
    _write_pairs(data / "banking77/train.csv", train, None)
    _write_pairs(data / "banking77/test.csv", test, _HELD_OUT_PAIRS)
    after, before = (
        _evaluated(folder, test, "--objective", "dpo", *_SHORT_EVALUATION)["preference_accuracy"]
        for folder in (_trained(entrants, "dpo", train, *_DPO), entrants.model)
    )
    print(f"| Preference accuracy after DPO: before | {after:.1f}% | {before:.1f}% | |", flush=True)
    if after <= before:
        raise SystemExit("DPO has not raised the held-out preference accuracy.")


def _write_pairs(source: pathlib.Path, path: pathlib.Path, count: int | None) -> None:
    with open(source, newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    generator, intents = random.Random(0), sorted({intent for _, intent in rows})
    with open(path, "w", encoding="utf-8") as file:
        for text, intent in generator.sample(rows, count or len(rows)):
            wrong = generator.choice([other for other in intents if other != intent])
            print(json.dumps({"prompt": text, "chosen": intent, "rejected": wrong}), file=file)


def _adapted(entrants: Entrants, data: pathlib.Path) -> pathlib.Path:
    return _trained(entrants, "lora", data / "banking77/train.csv", *_LORA)


def _trained(entrants: Entrants, name: str, file: pathlib.Path, *flags: Any) -> pathlib.Path:
    """Returns a run's directory. A run that is finished is not done again."""
    precision = "bfloat16" if workloads.has_bfloat16() else "float32"
    source = ("--pretrained", NAME, "--data", file, "--precision", precision)
    output_of(
        mtf_model("train", "--model_dir", entrants.folder / name, *source, *_NO_DROPOUT, *flags)
    )
    return entrants.folder / name


def _evaluated(folder: pathlib.Path, file: pathlib.Path, *flags: Any) -> dict[str, Any]:
    command = mtf_model("eval", "--model_dir", folder, "--data", file, "--json", *flags)
    return json.loads(output_of(command))
