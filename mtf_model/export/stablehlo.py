"""A train, score or decode program as StableHLO for the CPU, CUDA and TPUs, with its variables."""

import importlib.resources
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mtf_model import storage
from mtf_model.checkpoint.weights import Weights, fitted
from mtf_model.errors import UsageError
from mtf_model.export import tokenizer_files
from mtf_model.graph.cost import training_flops
from mtf_model.graph.decode import Decode, UserPrediction
from mtf_model.graph.outline import Outline, outline
from mtf_model.graph.program import FeatureSpec, packed_signature
from mtf_model.graph.score import Score
from mtf_model.inference.decoding import Decoding
from mtf_model.preparation import Prepared
from mtf_model.runtime.xla.lowering.programs import lower_inference, lower_training
from mtf_model.runtime.xla.placement import Placement

_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}


def train_outline(prepared: Prepared, first_step: int, last_step: int) -> Outline:
    """Outlines a step on packed rows, of a run between two steps."""
    lengths = prepared.shaper().row_lengths(has_inputs=False)
    rows, members = prepared.plan.batch_size, prepared.settings.ensemble_inputs
    return prepared.train_outline(packed_signature(lengths, rows, members), first_step, last_step)


def score_outline(prepared: Prepared) -> Outline:
    network, predict_fn = prepared.network, prepared.settings.predict_fn
    program = UserPrediction(network, predict_fn, "scores") if predict_fn else Score(network)
    lengths = prepared.shaper().row_lengths(has_inputs=False)
    return outline(program, {side: _rows(prepared, length) for side, length in lengths.items()})


def decode_outline(prepared: Prepared, decoding: Decoding) -> Outline:
    network, predict_fn = prepared.network, prepared.settings.predict_fn
    length = prepared.plan.lengths.inputs
    signature = {"inputs": _rows(prepared, length)}
    if decoding.beam_size > 1:
        return outline(decoding.beam_search(network, decoding.limit), signature)
    if predict_fn:
        return outline(UserPrediction(network, predict_fn, "outputs"), signature)
    if decoding.sampler:
        draws = length if network.model_type == "aligned" else decoding.limit
        signature["draws"] = _rows(prepared, draws, "float32")
        for name in ("temperature", "top_p"):
            signature[name] = FeatureSpec((("batch", prepared.plan.batch_size),), "float32")
    return outline(Decode(network, decoding.limit, decoding.sampler), signature)


def _rows(prepared: Prepared, length: int, dtype: str = "int32") -> FeatureSpec:
    return FeatureSpec((("batch", prepared.plan.batch_size), ("length", length)), dtype)


def export_stablehlo(
    prepared: Prepared, built: Outline, weights: Weights, facts: Mapping[str, Any], folder: str
) -> str:
    """Writes a program's folder. `facts` has its name as `program`, its `step` and its `seed`."""
    if storage.names_in(folder):
        raise UsageError(f"export_dir={folder!r} is not empty. Choose a new folder.")
    weights = fitted(built.variables, weights, facts["seed"])
    files: dict[str, str | bytes] = {}
    for name, platform in _PLATFORMS.items():
        placement = Placement(prepared.plan.mesh, platform, prepared.settings.fully_sharded)
        exported, members = _lowered(prepared, built, placement)
        files[f"{name}.stablehlo"] = bytes(exported.serialize())

    (buffers, *_), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    about = {
        **facts,
        "mesh": dict(placement.abstract_mesh.shape),
        "precision": prepared.plan.precision.activations,
        "features": {n: {"shape": s.shape, "dtype": s.dtype} for n, s in built.signature.items()},
        "outputs": sorted(built.built.outputs),
        "variables": {n: built.variables[n].shape for names in members.values() for n in names},
        "buffers": {
            name: {"variables": names, "dtype": buffers[name].dtype.name}
            for name, names in members.items()
        },
    }
    if built.built.updates:
        about["flops_per_step"] = training_flops(built)
    archive = io.BytesIO()
    # NumPy's files have no bfloat16.
    np.savez(archive, **{name: _storable(weights.read(name)) for name in about["variables"]})
    runner = importlib.resources.files("mtf_model.export") / "stablehlo_program.py"
    files.update(tokenizer_files.in_the_models_ids(prepared.vocabularies))
    files.update({"variables.npz": archive.getvalue(), "program.py": runner.read_bytes()})
    # It comes last, so that a folder which has it is whole.
    files["program.json"] = json.dumps(about, indent=2)
    for name, content in files.items():
        storage.write(os.path.join(folder, name), content)
    return folder


def _lowered(
    prepared: Prepared, built: Outline, placement: Placement
) -> tuple[jax.export.Exported, Mapping[str, Sequence[str]]]:
    """Returns the program for one platform, and its buffers' variables, which are alike for all."""
    if built.built.updates:
        exported, stacks = lower_training(built, placement, prepared.settings)
        return exported, stacks.members
    exported, forms = lower_inference(built, placement, keeps_layouts=True)
    return exported, {key: [form.variable] for key, form in forms.items()}


def _storable(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value
