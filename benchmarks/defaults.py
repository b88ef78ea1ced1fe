"""Times fine-tuning with the settings that are chosen from the data, beside a tuned recipe."""

import json
import pathlib
import time

from contenders import show
from entrants import NAME, Entrants, mtf_model
from whole_commands import output_of

_EXACT_MATCH, _EPOCHS = 85.0, 0.6
# The recipe of scripts/check-banking77. Its rate is constant, so one run gives every shorter one.
_RECIPE = (
    "--batch_size",
    32,
    "--sequence_length",
    "inputs=64,targets=24",
    "--learning_rate",
    0.003,
)
_RECIPE_STEPS, _SAVE_EVERY = 120, 20


def defaults(entrants: Entrants, data: pathlib.Path) -> None:
    """Prints a row for each of the recipe's checkpoints, back to the last that is not good enough.

    Our time is a whole command's, validation included. The recipe's ends when it saves that step.
    """
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    ours, theirs = (entrants.folder / name for name in ("defaults", "recipe"))

    def started(model_dir: pathlib.Path, *flags: object) -> float:
        start = time.time()
        source = ("--pretrained", NAME, "--data", train)
        output_of(mtf_model("train", "--model_dir", model_dir, *source, *flags))
        return start

    def exact_match(model_dir: pathlib.Path, step: int) -> float:
        flags = ("--model_dir", model_dir, "--checkpoint_step", step, "--data", test, "--json")
        return json.loads(output_of(mtf_model("eval", *flags)))["accuracy"]

    _ = entrants.model  # Downloads the model, before any clock starts.
    start = started(ours, "--validation_share", 0.05, "--epochs", _EPOCHS)
    our_seconds, our_match = time.time() - start, exact_match(ours, -1)
    if our_match < _EXACT_MATCH:
        raise SystemExit(f"The defaults reach {our_match:.1f}%, and not {_EXACT_MATCH}%.")

    start = started(theirs, *_RECIPE, "--steps", _RECIPE_STEPS, "--save_every", _SAVE_EVERY)
    for step in range(_RECIPE_STEPS, 0, -_SAVE_EVERY):
        seconds = (theirs / f"model.ckpt-{step}.index").stat().st_mtime - start
        match = exact_match(theirs, step)
        work = f"Banking77 by default, to {our_match:.1f}%: the recipe's step {step}, {match:.1f}%"
        show(work, [our_seconds], [seconds])
        if match < _EXACT_MATCH:
            return
