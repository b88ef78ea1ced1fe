"""Imports SmolLM2, and checks its scores, its greedy text and its export against transformers."""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

from mtf_model import MtfModel

ROOT = pathlib.Path(__file__).parents[1]
REQUEST: dict[str, Any] = {
    "texts": [
        "The capital of France is Paris.",
        "def add(a, b):\n    return a + b  # 12,345",
        "Größe, 大小 and size all mean the same thing.<|im_end|>",
    ],
    "prompts": [
        "The three primary colors are",
        "<|im_start|>user\nWhat is the capital of Japan?<|im_end|>\n<|im_start|>assistant\n",
    ],
    "steps": 24,
}
MOST_NATS_A_TOKEN = 1e-4


def in_transformers(source: str) -> dict[str, Any]:
    python = os.environ.get("TORCH_PYTHON", ROOT / ".venv-torch/bin/python")
    command = [python, ROOT / "scripts/decoder_references.py", "run", source]
    return json.loads(subprocess.check_output(command, input=json.dumps(REQUEST), text=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh_shape")
    arguments = parser.parse_args()
    expected = in_transformers(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        lengths = {"inputs": 32, "targets": REQUEST["steps"]}
        model = MtfModel(scratch, sequence_length=lengths, mesh_shape=arguments.mesh_shape)
        model.import_pretrained(arguments.model)
        scores, _ = model.score(targets=REQUEST["texts"])
        outputs = model.generate(REQUEST["prompts"])
        exported = in_transformers(model.export(f"{scratch}/export", format="huggingface"))

    errors = np.abs(np.subtract(scores, expected["scores"]))
    print(f"Scores differ by at most {errors.max():.1e} nats for a text. Outputs: {outputs}")
    checks = {
        "scores": (errors / expected["lengths"]).max() <= MOST_NATS_A_TOKEN,
        "greedy text": outputs == expected["outputs"],
        "export": exported == expected,
    }
    if failed := [name for name, has_passed in checks.items() if not has_passed]:
        sys.exit(f"These differ from transformers: {', '.join(failed)}. It gave {expected}.")
    print("The scores, the greedy text and the export match transformers.")


if __name__ == "__main__":
    main()
