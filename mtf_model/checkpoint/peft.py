"""Opens a LoRA adapter in PEFT's format, together with the Hugging Face model that it adapts."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors

from mtf_model.architectures.protocol import Architecture, Correspondence
from mtf_model.checkpoint import huggingface
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.errors import UsageError
from mtf_model.graph import adapters
from mtf_model.graph.weights import Weights, in_memory
from mtf_model.layers import lora
from mtf_model.system import confinement, hub, json_files, storage
from mtf_model.system.json_files import TEXT, TRUTH, Kind, check_fields
from mtf_model.system.notices import log
from mtf_model.vocabulary.vocabularies import is_hub_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_ALPHA = Kind("a number above 0", lambda v: type(v) in (int, float) and 0 < v < math.inf)
_FIELDS = {
    "base_model_name_or_path": TEXT.or_null(),
    "revision": TEXT.or_null(),
    "lora_alpha": _ALPHA,
    "use_rslora": TRUTH,
    "alpha_pattern": Kind(
        "an object of numbers",
        lambda v: isinstance(v, dict) and all(map(_ALPHA.accepts, v.values())),
    ).or_null(),
}
# Each changes what an adapter computes. So does any other field that begins with "use_".
_VARIANTS = (
    *("lora_bias", "layer_replication", "trainable_token_indices", "target_parameters"),
    *("alora_invocation_tokens", "arrow_config"),
)
# The other ways to start an adapter change the base model's weights, and do not save them.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_HALF = re.compile(r"(.+)\.lora_([AB])\.weight")


def is_in(folder: str) -> bool:
    return storage.exists(os.path.join(folder, CONFIG))


def download(name: str, refresh: bool) -> str | None:
    """Returns the folder of an adapter on the Hub, or None if the name is that of a whole model."""
    folder = hub.download(name, [huggingface.CONFIG], [] if refresh else [huggingface.CONFIG])
    if os.path.exists(os.path.join(folder, huggingface.CONFIG)):
        return None
    folder = hub.download(name, [CONFIG, WEIGHTS], [] if refresh else [CONFIG, WEIGHTS])
    return folder if is_in(folder) else None


def modules_of(architecture: Architecture) -> dict[str, list[Correspondence]]:
    """Returns the variables of each tensor, by the tensor's name. A fused one has several."""
    parts = collections.defaultdict(list)
    for correspondence in architecture.tensors():
        parts[correspondence.theirs].append(correspondence)
    return parts


def open_peft(folder: str, name: str, refresh: bool = False) -> TrainedModel:
    """Opens the adapted model. `name` is what the user called it.

    The adapters stay apart from the base if our LoRA settings can describe them, and are otherwise
    only merged into it.
    """
    if not storage.is_local(folder):
        raise UsageError(f"{name} is a PEFT folder on a remote store. Copy it here first.")
    config = _read_config(folder, name)
    base_name, base_folder = _find_base(config, name, refresh)
    log.info(f"{name} is an adapter for {base_name}.")
    halves, replaced = _read_tensors(folder, name)
    base = huggingface.open_huggingface(base_folder, base_name, replaced)
    architecture = huggingface.read_architecture(base_folder, base_name)
    modules = {architecture.exported_name(n): p for n, p in modules_of(architecture).items()}
    patterns = config.get("alpha_pattern") or {}
    for key in patterns:
        if not any(_is_named(module, key) for module in halves):
            raise UsageError(
                f"{name}'s alpha_pattern has {key!r}, which is not the end of a module's name. "
                "Regular expressions are not read there, so list the modules."
            )

    pairs, kinds = {}, set()
    for module, (a, b) in halves.items():
        parts = modules.get(f"{module}.weight")
        if not parts or a.ndim != 2 or b.shape[1:] != a.shape[:1] or len(b) % len(parts):
            raise UsageError(
                f"{name} has an adapter for {module}, which does not fit a matrix of {base_name}. "
                "Check that the two belong together."
            )
        alphas = (alpha for key, alpha in patterns.items() if _is_named(module, key))
        rank, alpha = len(a), next(alphas, config.get("lora_alpha", 8))
        kinds.add(kind := lora.Lora(rank, alpha, (), None, config.get("use_rslora", False)))
        for part, own in zip(parts, np.split(b, len(parts)), strict=True):
            pairs[part.ours] = (a.T, own.T, kind.scale)

    is_kept = len(kinds) == 1 and not replaced
    arrays = {}
    for matrix, (a, b, scale) in pairs.items():
        arrays.update({matrix + lora.A: a, matrix + lora.B: b if is_kept else b * scale})
    unmerged = adapters.laid_over(in_memory(name, arrays), base.weights)
    unmerged = adapters.with_scale(unmerged, kind.scale if is_kept else 1.0)
    model = dataclasses.replace(base, weights=adapters.merged(unmerged))
    if not is_kept:
        log.info(f"{name} has whole modules or several ranks, so it is merged into its base.")
        return model
    settings = {
        "rank": kind.rank,
        "alpha": float(kind.alpha),
        "rank_stabilized": kind.rank_stabilized,
        "targets": _targets_for(sorted(pairs), base.weights),
    }
    assert base.config
    lines = "".join(f"\nMtfModel.lora_{key} = {value!r}" for key, value in settings.items())
    saved = dataclasses.replace(base.config, text=f"{base.config.text}{lines}\n")
    return dataclasses.replace(model, config=saved, unmerged=unmerged, base=base_name)


def _read_config(folder: str, name: str) -> dict[str, Any]:
    try:
        check_fields(config := json_files.read_object(confinement.to_read(folder, CONFIG)), _FIELDS)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{name}'s {CONFIG} is damaged: {error}. Fetch it again.") from None
    for field, value in config.items():
        is_variant = field in _VARIANTS or (field.startswith("use_") and field != "use_rslora")
        if (
            (is_variant and value)
            or (field == "peft_type" and value != "LORA")
            or (field == "init_lora_weights" and value not in _INITIALIZATIONS)
        ):
            raise UsageError(
                f"{name} has {field}={value!r}, and only LoRA and rsLoRA are implemented. Merge it "
                "in PEFT with merge_and_unload(), and give the model that you then save."
            )
    return config


def _find_base(config: Mapping[str, Any], name: str, refresh: bool) -> tuple[str, str]:
    """Returns the base model's name and its folder."""
    base = config.get("base_model_name_or_path") or ""
    if base and storage.is_local(base) and os.path.isfile(os.path.join(base, huggingface.CONFIG)):
        return os.path.realpath(base), base
    if not hub.could_be_a_name(base) or not is_hub_name(base):
        raise UsageError(
            f"{name} adapts {base!r}, which is neither a Hugging Face folder here nor a name on "
            f"the Hub. Write one of those as base_model_name_or_path in its {CONFIG}."
        )
    base += f"@{config['revision']}" if config.get("revision") else ""
    return base, huggingface.download(base, refresh)


def _read_tensors(
    folder: str, name: str
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], dict[str, Any]]:
    """Returns each module's A and B, and the slices of the tensors that replace the base's."""
    try:
        file = safetensors.safe_open(confinement.to_read(folder, WEIGHTS), framework="numpy")
        tensors = {key.removeprefix(PREFIX): file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        halves = {
            match.groups(): np.asarray(tensors.pop(match.string)[:], np.float32)
            for match in filter(None, list(map(_HALF.fullmatch, tensors)))
        }
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{name}'s {WEIGHTS} cannot be read: {error}. Fetch it again, or save it with PEFT."
        ) from None
    modules = dict.fromkeys(module for module, _ in halves)
    if not halves or len(halves) != 2 * len(modules):
        raise UsageError(f"{name}'s {WEIGHTS} lacks a lora_A or a lora_B. Fetch it again.")
    replaced = {key.replace(".base_layer.", "."): tensor for key, tensor in tensors.items()}
    return {module: (halves[module, "A"], halves[module, "B"]) for module in modules}, replaced


def _is_named(module: str, key: str) -> bool:
    return module == key.removeprefix("^") or module.endswith(f".{key}")


def _targets_for(adapted: Sequence[str], base: Weights) -> list[str]:
    """Returns the shortest `lora_targets` that choose these matrices, and no others."""
    matrices = sorted(name for name, shape in base.shapes.items() if lora.is_matrix(name, shape))
    for targets in ([lora.ALL], sorted(set(map(lora.short_name, adapted)))):
        if [n for n in matrices if any(lora.is_target(t, n) for t in targets)] == adapted:
            return targets
    return list(adapted)
