"""A train, score or decode program as StableHLO for the CPU, CUDA and TPUs, with its variables."""

import importlib.resources
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mtf_model.backends.xla.lowering.programs import lower_inference, lower_training
from mtf_model.backends.xla.placement import Placement
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.convert import programs
from mtf_model.errors import UsageError, whole_number
from mtf_model.generate.in_graph import program_for
from mtf_model.generate.sampling_params import SamplingParams
from mtf_model.io import storage
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.decode import UserPrediction
from mtf_model.models.flops import training_flops
from mtf_model.models.program import FeatureSpec, TracedGraph, trace
from mtf_model.models.score import Score
from mtf_model.models.weights import fitted

_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}


def trace_train_step(spec: ModelSpec, first_step: int, last_step: int) -> TracedGraph:
    """Traces a training step on packed rows, for a run that goes from one step to another."""
    return spec.trace_train_step(spec.packed_signature(spec.plan.batch_size), first_step, last_step)


def trace_scoring(spec: ModelSpec) -> TracedGraph:
    network, predict_fn = spec.network, spec.settings.predict_fn
    program = UserPrediction(network, predict_fn, "scores") if predict_fn else Score(network)
    lengths = spec.converter().row_lengths(has_inputs=False)
    return trace(program, {side: _rows(spec, length) for side, length in lengths.items()})


def trace_decoding(spec: ModelSpec, params: SamplingParams) -> TracedGraph:
    length = spec.plan.lengths.inputs
    signature = {"inputs": _rows(spec, length)}
    if params.temperature:
        draws = length if spec.network.model_type == "aligned" else params.limit
        signature["draws"] = _rows(spec, draws, "float32")
        for name in ("temperature", "top_p"):
            signature[name] = FeatureSpec((("batch", spec.plan.batch_size),), "float32")
    return trace(program_for(spec, params), signature)


def _rows(spec: ModelSpec, length: int, dtype: str = "int32") -> FeatureSpec:
    return FeatureSpec((("batch", spec.plan.batch_size), ("length", length)), dtype)


def export_stablehlo(
    specs: Sequence[ModelSpec],
    trained: TrainedModel,
    record: Mapping[str, Any],
    folder: str,
    program: str,
    steps: int | None,
    params: SamplingParams,
) -> str:
    """Writes a program's folder, with the program in the shapes of each of `specs`.

    `record` is what was saved of the run beside the checkpoint.
    """
    spec = specs[0]
    if quantize := spec.settings.quantize:
        raise UsageError(f"quantize={quantize!r} cannot apply to an export. Leave it out.")
    if steps is not None:
        last_step = whole_number("steps", steps, minimum=trained.step + 1)
        traced_graphs = [trace_train_step(spec, record.get("run_start", 0), last_step)]
    elif program == "score":
        traced_graphs = list(map(trace_scoring, specs))
    else:
        traced_graphs = [trace_decoding(each, params) for each in specs]
    built, *longer = traced_graphs
    seed = record.get("seed", 0) if spec.settings.seed is None else spec.settings.seed
    weights = fitted(built.variables, trained.weights, seed)

    files: dict[str, str | bytes] = {}
    buffers = {}
    for name, platform in _PLATFORMS.items():
        placement = Placement(spec.plan.mesh, platform, spec.settings.fully_sharded)
        exported, members = _lowered(spec, built, placement)
        files[f"{name}.stablehlo"] = bytes(exported.serialize())
        for number, each in enumerate(longer, 1):
            further, _ = _lowered(specs[number], each, placement)
            files[f"{name}.{number}.stablehlo"] = bytes(further.serialize())
        (arrays, *_), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
        buffers[name] = {
            buffer: {"variables": names, "dtype": arrays[buffer].dtype.name}
            for buffer, names in members.items()
        }
    shapes = {name: built.variables[name].shape for names in members.values() for name in names}
    about = {
        "program": program,
        "step": trained.step,
        "seed": seed,
        "mesh": dict(placement.abstract_mesh.shape),
        "precision": spec.plan.precision.activations,
        "features": _features(built),
        "longer_features": list(map(_features, longer)),
        "outputs": sorted(built.built.outputs),
        "variables": shapes,
        "buffers": buffers,
    }
    if program == "decode" and params.temperature:
        about["sampling"] = {"temperature": params.temperature, "top_p": params.top_p}
    if program == "train":
        about["flops_per_step"] = training_flops(built)
    archive = io.BytesIO()
    values: dict[str, Any] = {n: _storable(value) for n, value in weights.each() if n in shapes}
    np.savez(archive, **values)
    runner = importlib.resources.files("mtf_model.convert") / "stablehlo_program.py"
    files.update(programs.in_the_models_ids(spec.vocabularies))
    files.update({"variables.npz": archive.getvalue(), "program.py": runner.read_bytes()})
    # It comes last, so that a folder which has it is whole.
    files["program.json"] = json.dumps(about, indent=2)
    for name, content in files.items():
        storage.write(os.path.join(folder, name), content)
    return folder


def _features(built: TracedGraph) -> dict[str, Any]:
    return {name: {"shape": s.shape, "dtype": s.dtype} for name, s in built.signature.items()}


def _lowered(
    spec: ModelSpec, built: TracedGraph, placement: Placement
) -> tuple[jax.export.Exported, Mapping[str, Sequence[str]]]:
    """Returns the program for one platform, and the variables in each of its buffers."""
    if built.built.updates:
        exported, stacks = lower_training(built, placement, spec.settings)
        return exported, stacks.members
    exported, forms = lower_inference(built, placement, keeps_layouts=True)
    return exported, {key: [form.variable] for key, form in forms.items()}


def _storable(value: np.ndarray) -> np.ndarray:
    """Widens bfloat16, which NumPy's files cannot hold."""
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value
