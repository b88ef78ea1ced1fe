"""Fine-tunes T5-Small to turn spoken-style requests into commands, on data generated here."""

import argparse
import csv
import itertools
import pathlib
import random
import sys

from mtf_model import DownloadError, MtfModel, register_task

ROOMS = ["kitchen", "bedroom", "garage", "office", "hall", "attic", "cellar", "porch", "nursery"]
DEVICES = ["light", "fan", "heater", "radio", "alarm", "camera"]
PHRASES = {
    "on": [
        "Please turn on the {device} in the {room}.",
        "Could you start the {room} {device}?",
        "I would like the {device} running in the {room}.",
        "In the {room}, switch the {device} on.",
    ],
    "off": [
        "Please turn off the {device} in the {room}.",
        "Could you stop the {room} {device}?",
        "I no longer need the {device} in the {room}.",
        "In the {room}, shut the {device} down.",
    ],
    "status": [
        "Is the {device} in the {room} on?",
        "Tell me how the {room} {device} is doing.",
        "Did I leave the {device} running in the {room}?",
    ],
}
HELD_OUT = 64


def write_task(folder: pathlib.Path) -> list[tuple[str, str]]:
    """Writes train.csv and test.csv, which share no request, and returns the test rows."""
    rows = [
        (phrase.format(room=room, device=device), f"{room}.{device}: {action}")
        for room, device, action in itertools.product(ROOMS, DEVICES, PHRASES)
        for phrase in PHRASES[action]
    ]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("test.csv", rows[:HELD_OUT]), ("train.csv", rows[HELD_OUT:])):
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("request", "command"), *part])
    return rows[:HELD_OUT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=pathlib.Path, default=pathlib.Path("runs/quickstart"))
    parser.add_argument("--pretrained", default="google-t5/t5-small")
    flags = parser.parse_args()

    shown = write_task(flags.folder)[:5]
    requests = [request for request, _ in shown]
    register_task(
        "commands",
        train=flags.folder / "train.csv",
        validation=flags.folder / "test.csv",
        columns=("request", "command"),
    )

    try:
        model = MtfModel(
            flags.folder / "t5",
            batch_size=16,
            sequence_length={"inputs": 32, "targets": 20},
            learning_rate_schedule=0.003,
        )
        model.finetune("commands", 0, flags.pretrained)  # Step 0 is the model as it came.
        model.finetune("commands", 60, flags.pretrained)
    except DownloadError as error:
        print(f"{error}\nTraining a tiny model from scratch instead.", file=sys.stderr)
        model = MtfModel(
            flags.folder / "tiny",
            gin_file="t5.1.1.tiny",
            vocabulary="bytes",
            batch_size=16,
            sequence_length={"inputs": 64, "targets": 24},
            learning_rate_schedule=0.02,
        )
        model.train("commands", 0)
        model.train("commands", 2000)

    before = model.generate(requests, checkpoint_step=0)
    after = model.generate(requests)
    metrics = model.eval("commands")
    for (request, command), old, new in zip(shown, before, after, strict=True):
        print(f"\n{request}\n  wanted: {command}\n  before: {old}\n  after:  {new}")
    print(f"\nExact match on {HELD_OUT} unseen requests: {metrics['accuracy']:.1f}%")
    print(
        f"Try your own:  .venv/bin/mtf-model predict --model_dir {model.model_dir} --input_file -"
    )


if __name__ == "__main__":
    main()
