"""The run in `fixtures/format-3` and `fixtures/format-1-lora`, and the program that made both.

It tunes a tiny GPT-2, whose vocabulary is a tokenizer.json, with LoRA, a template and held-out
rows. Release 19add67 made the second directory, and stamped it format 1. The expected figures are
those of the same run, uninterrupted.
"""

import json
import pathlib
import shutil
import sys
import tempfile

import toy

from mtf_model import MtfModel, register_task

SAVED, FURTHER = 2, 2
TEMPLATE = "say {inputs}"


def task(folder, **options):
    rows = toy.write_csv(pathlib.Path(folder, "rows.csv"), toy.TRAIN[:60])
    return register_task("rows", rows, metrics=(), validation_share=0.2, **options)


def figures(model, folder, step):
    """Returns what a directory gives when it is told neither its template nor its settings."""
    metrics = model.eval(task(folder), step, summary_dir=pathlib.Path(folder, "results"))
    scores, _ = model.score(toy.INPUTS[:4], toy.TARGETS[:4], checkpoint_steps=step)
    return {"held_out": [metrics["examples"], metrics["loss"]], "scores": scores}


def write(fixture):
    with tempfile.TemporaryDirectory() as folder:
        left_out = shutil.ignore_patterns("chat_template.jinja", "stepped*")
        base = shutil.copytree(toy.FIXTURES / "decoders/gpt2", f"{folder}/gpt2", ignore=left_out)
        run = f"{folder}/run"
        sizes = {"batch_size": 4, "sequence_length": 24, "lora_rank": 2, "learning_rate": 0.03}
        model = MtfModel(run, log_every=1, save_every=SAVED, validate_every=SAVED, **sizes)
        model.finetune(task(folder, template=TEMPLATE), SAVED + FURTHER, base)
        expected = {**figures(model, folder, SAVED), "losses": toy.logged(run, "loss")[SAVED:]}
        left_out = (f"*ckpt-{SAVED + FURTHER}.*", "checkpoint", "events*", "metrics*")
        shutil.copytree(run, fixture / "model", ignore=shutil.ignore_patterns(*left_out))
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
