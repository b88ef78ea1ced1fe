"""Times fine-tuning with the settings that are chosen from the data, beside a tuned recipe."""

import json
import pathlib
import signal
import subprocess
import time

from entrants import NAME, Entrants, mtf_model
from whole_commands import output_of

_EXACT_MATCH, _EPOCHS = 85.0, 0.75
# The recipe of scripts/checks/check-banking77. Its constant rate lets it stop at any step.
_RECIPE = (
    "--batch_size",
    32,
    "--sequence_length",
    "inputs=64,targets=24",
    "--learning_rate",
    0.003,
)


def defaults(entrants: Entrants, data: pathlib.Path) -> None:
    """Times our whole command, validation included, and then gives the recipe as long."""
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    ours, theirs = (entrants.folder / name for name in ("defaults", "recipe"))
    command = ("train", "--pretrained", NAME, "--data", train, "--model_dir")

    def exact_match(model_dir: pathlib.Path) -> float:
        flags = ("--model_dir", model_dir, "--data", test, "--json")
        return json.loads(output_of(mtf_model("eval", *flags)))["accuracy"]

    _ = entrants.model  # Downloads the model, before any clock starts.
    start = time.perf_counter()
    output_of(mtf_model(*command, ours, "--validation_share", 0.05, "--epochs", _EPOCHS))
    seconds = time.perf_counter() - start
    with subprocess.Popen(mtf_model(*command, theirs, *_RECIPE, "--steps", 300)) as recipe:
        time.sleep(seconds)
        recipe.send_signal(signal.SIGTERM)  # It ends the step that it is in, and saves.
    our_match, their_match = exact_match(ours), exact_match(theirs)
    work = f"Banking77's exact match after {seconds:.0f} s with the defaults: the tuned recipe"
    print(f"| {work} | {our_match:.1f}% | {their_match:.1f}% | |", flush=True)
    if not our_match >= _EXACT_MATCH > their_match:
        raise SystemExit(f"The defaults must reach {_EXACT_MATCH}%, and before the recipe does.")
