"""Checks published models' scores, greedy text and exports against transformers."""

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
from mtf_model.io import hub

ROOT = pathlib.Path(__file__).parents[2]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn")
STEPS, LONGEST = 24, 64
FOR_A_DECODER: dict[str, Any] = {
    "texts": [
        "The capital of France is Paris.",
        "def add(a, b):\n    return a + b  # 12,345",
        "Größe, 大小 and size all mean the same thing.<|im_end|>",
    ],
    "prompts": [
        "The three primary colors are",
        "<|im_start|>user\nWhat is the capital of Japan?<|im_end|>\n<|im_start|>assistant\n",
    ],
}
WITH_AN_ENCODER: dict[str, Any] = {
    "inputs": [
        "The town council voted on Tuesday to close the old bridge for repairs. Work will take six "
        "months and cost $4.5 million, and buses will use the ring road in the meantime.",
        "Heavy snow shut schools in Zürich for a second day, as trains ran late across the region.",
    ],
    "targets": ["The bridge will close for six months.", "Snow closes schools in Zürich."],
}
MAX_NATS_A_TOKEN = 1e-4


def in_transformers(source: str, request: dict[str, Any]) -> dict[str, Any]:
    python = os.environ.get("TORCH_PYTHON", ROOT / ".venv-torch/bin/python")
    script = "encoder_decoder_references.py" if "inputs" in request else "decoder_references.py"
    command = [python, ROOT / "scripts/fixtures" / script, "run", source]
    text = json.dumps({**request, "steps": STEPS})
    return json.loads(subprocess.check_output(command, input=text, text=True))


def differences(name: str, mesh_shape: str | None) -> list[str]:
    """Prints what one model gives, and returns the checks that it fails."""
    folder = name if os.path.isdir(name) else hub.download(name, ["config.json"])
    has_encoder = json.loads(pathlib.Path(folder, "config.json").read_text()).get(
        "is_encoder_decoder"
    )
    request = WITH_AN_ENCODER if has_encoder else FOR_A_DECODER
    expected = in_transformers(name, request)
    with tempfile.TemporaryDirectory() as scratch:
        lengths = {"inputs": LONGEST, "targets": STEPS}
        model = MtfModel(scratch, sequence_length=lengths, mesh_shape=mesh_shape)
        model.import_pretrained(name)
        scores, _ = model.score(request.get("inputs"), request.get("targets") or request["texts"])
        # The reference continues a prompt as it stands, with no chat template.
        outputs = model.generate(request.get("inputs") or request["prompts"], template=False)
        export = model.export(f"{scratch}/export", format="huggingface")
        model.close()
        exported = in_transformers(export, request)

    errors = np.abs(np.subtract(scores, expected["scores"]))
    print(f"{name}: a text's score differs by at most {errors.max():.1e} nats. Outputs: {outputs}")
    checks = {
        "scores": (errors / expected["lengths"]).max() <= MAX_NATS_A_TOKEN,
        f"greedy text, where transformers has {expected['outputs']}": outputs
        == expected["outputs"],
        "export": exported == expected,
    }
    return [f"{name}'s {check}" for check, has_passed in checks.items() if not has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub names or folders")
    parser.add_argument("--mesh_shape")
    arguments = parser.parse_args()
    if failed := [d for name in arguments.models for d in differences(name, arguments.mesh_shape)]:
        sys.exit(f"These differ from transformers: {'; '.join(failed)}.")
    print("The scores, the greedy text and the exports match transformers.")


if __name__ == "__main__":
    main()
