"""Exports a model's LoRA adapters as a folder that PEFT loads onto the base model."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from mtf_model.architectures.protocol import Architecture, fuse
from mtf_model.checkpoint import peft
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.convert.huggingface import architecture_of, tokenizer_and_generation_files
from mtf_model.errors import UsageError
from mtf_model.io import hub, storage
from mtf_model.io.messages import log
from mtf_model.loader import tuning
from mtf_model.loader.spec import ModelSpec
from mtf_model.models import adapters
from mtf_model.models.lora import A, B, Lora
from mtf_model.models.score import trace_weights
from mtf_model.models.weights import Weights, fitted


def export_peft(
    spec: ModelSpec, trained: TrainedModel, record: Mapping[str, Any], folder: str
) -> str:
    """`record` is what was saved of the run beside the checkpoint."""
    lora, unmerged = Lora.of(spec.settings), trained.unmerged
    tuning.check_same_adapters(trained, lora, may_change=False)
    if lora is None or unmerged is None:
        raise UsageError(
            f"format='peft' holds LoRA adapters, and {trained.weights.origin} has none. Export it "
            "as format='huggingface', or train with --lora_rank."
        )
    weights = fitted(trace_weights(spec.network).variables, trained.weights, seed=0)
    architecture, vocabulary = architecture_of(spec, weights.shapes), spec.vocabularies.targets
    tensors = _whole_modules(architecture, weights, vocabulary, lora) if lora.also_train else {}
    in_full, adapted = set(map(_module_of, tensors)), set(adapters.adapted_in(unmerged))
    ranks, is_conv1d = {}, False
    for theirs, parts in peft.modules_of(architecture).items():
        module, ours = _module_of(architecture.peft_name(theirs)), [p.ours for p in parts]
        if module in in_full or adapted.isdisjoint(ours):
            continue
        a, b = _fused(unmerged, ours)
        b = fuse(parts, np.split(b.T, len(parts), -1)).T
        if parts[0].tokens_axis(vocabulary) is not None:
            b = b[vocabulary.our_ids]
        tensors.update({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
        ranks[module], is_conv1d = len(a), not parts[0].transposed

    base, revision = _base_name(record), ""
    if hub.could_be_a_name(base):
        base, _, revision = base.partition("@")
    fused = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    power = 0.5 if lora.rank_stabilized else 1
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if spec.network.continues_prompts else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilized,
        "target_modules": list(ranks),
        "rank_pattern": fused,
        "alpha_pattern": {m: lora.alpha * (rank / lora.rank) ** power for m, rank in fused.items()},
        "modules_to_save": sorted(in_full) or None,
        "fan_in_fan_out": is_conv1d,
        "inference_mode": True,
    }
    named = {peft.PREFIX + n: np.ascontiguousarray(x, np.float32) for n, x in tensors.items()}
    storage.write(
        os.path.join(folder, peft.WEIGHTS), safetensors.numpy.save(named, {"format": "pt"})
    )
    for name, content in tokenizer_and_generation_files(spec, weights.shapes).items():
        storage.write(os.path.join(folder, name), content)
    # The config is written last, so that a folder which has it is whole.
    storage.write(os.path.join(folder, peft.CONFIG), json.dumps(config, indent=2))
    return folder


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _whole_modules(
    architecture: Architecture, weights: Weights, vocabulary: Any, lora: Lora
) -> dict[str, np.ndarray]:
    """Returns all the tensors of each module that has a variable which was trained in full."""
    saved_as = {architecture.canonical_name(name): name for name in weights.shapes}
    every = architecture.to_tensors(lambda name: weights.read(saved_as[name]), vocabulary)
    theirs = (c.theirs for c in architecture.tensors() if lora.trains_in_full(saved_as[c.ours]))
    modules = {_module_of(architecture.peft_name(name)) for name in theirs}
    renamed = {
        architecture.exported_name(n): architecture.peft_name(n)
        for n in peft.modules_of(architecture)
    }
    every = {renamed.get(name, name): value for name, value in every.items()}
    tensors = {name: value for name, value in every.items() if _module_of(name) in modules}
    # PEFT copies a module that it is to save, which unties it from the others that share its table.
    for names in architecture.copies().items():
        copy, original = map(architecture.peft_name, names)
        if original in tensors:
            tensors[copy] = tensors[original]
    return tensors


def _fused(weights: Weights, matrices: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns PEFT's A and B for a module whose outputs are those of the matrices, side by side.

    Each matrix has an adapter of its own, so their ranks add up, and B is block diagonal.
    """
    shapes = [weights.shapes[name] for name in matrices]
    downs, ups, start, width = [], [], 0, sum(columns for _, columns in shapes)
    for name, (_, columns) in zip(matrices, shapes, strict=True):
        if name + A in weights.shapes:
            downs.append(weights.read(name + A).T)
            ups.append(np.pad(weights.read(name + B), [(0, 0), (start, width - start - columns)]))
        start += columns
    return np.concatenate(downs), np.concatenate(ups).T


def _base_name(record: Mapping[str, Any]) -> str:
    base = str(record.get("base") or "")
    if not base:
        log.warning(
            "The adapters' base is not a model that transformers has. Export the model that the "
            "run began with, after any add_tokens or keep_layers, as format='huggingface', and "
            f"name it as base_model_name_or_path in {peft.CONFIG}."
        )
    return base
