"""Opens a LoRA adapter in PEFT's format, together with the Hugging Face model that it adapts."""

import collections
import contextlib
import dataclasses
import glob
import itertools
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors

from mtf_model.architectures.protocol import Architecture, Correspondence, InMemory, Tensors, unfuse
from mtf_model.checkpoint import huggingface
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config import selectors
from mtf_model.errors import UsageError
from mtf_model.io import hub, json_files, path_guards, storage
from mtf_model.io.json_files import TEXT, TRUTH, Kind, check_fields
from mtf_model.io.messages import log
from mtf_model.models import adapters, lora
from mtf_model.models.weights import Weights, in_memory
from mtf_model.tokenizers import tokenizer_settings
from mtf_model.tokenizers.vocabularies import is_hub_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_ALPHA = Kind("a number above 0", lambda v: type(v) in (int, float) and 0 < v < math.inf)
_FIELDS = {
    "base_model_name_or_path": TEXT.or_null(),
    "revision": TEXT.or_null(),
    "lora_alpha": _ALPHA,
    "use_rslora": TRUTH,
    "modules_to_save": Kind(
        "a list of names", lambda v: isinstance(v, list) and all(map(TEXT.accepts, v))
    ).or_null(),
    "alpha_pattern": Kind(
        "an object of numbers",
        lambda v: isinstance(v, dict) and all(map(_ALPHA.accepts, v.values())),
    ).or_null(),
}
# Each changes what an adapter computes. So does any other field that begins with "use_". VeLoRA is
# not among them, since it changes only the backward pass.
_VARIANTS = (
    *("lora_bias", "layer_replication", "trainable_token_indices", "target_parameters"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
# The other initializations change the base model's weights, and do not save them.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_HALF = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<half>[AB])(\.weight)?")
# PEFT saves these, and no result depends on them: a module's spare names, and VeLoRA's state.
_UNREAD = re.compile(r".+\.(modules_to_save\..+|original_module\..+|lora_velora_embed)")
# What a tokenizer saves beside tokenizer_config.json. An adapter with that file replaces them all.
_WITH_A_TOKENIZER_CONFIG = re.compile(r"special_tokens_map\.json|added_tokens\.json|.*\.jinja")


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """One module's adapter. `a` is [rank, in] and `b` is [out, rank], as PEFT saves them."""

    a: np.ndarray
    b: np.ndarray
    kind: lora.Lora
    is_embedding: bool

    def update(self) -> np.ndarray:
        """Returns what it adds to the weight of a `torch.nn.Linear` or `torch.nn.Embedding`."""
        product = self.b @ self.a * np.float32(self.kind.scale)
        return product.T if self.is_embedding else product


def is_in(folder: str) -> bool:
    return storage.exists(os.path.join(folder, CONFIG))


def download(name: str, refresh: bool) -> str | None:
    """Returns the folder of an adapter on the Hub, or None if the name is that of a whole model."""
    folder = hub.download(
        name, [CONFIG, huggingface.CONFIG], [] if refresh else [huggingface.CONFIG]
    )
    return hub.download(name, [CONFIG, WEIGHTS]) if is_in(folder) else None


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
    architecture = huggingface.read_architecture(base_folder, base_name)
    if folder != name:  # It is on the Hub, and only its base says which files a tokenizer has.
        folder = hub.download(name, [CONFIG, WEIGHTS, *architecture.vocabulary_files])
    found, saved = _read_tensors(architecture, folder, name, config)
    modules = {architecture.peft_name(n): p for n, p in modules_of(architecture).items()}
    projections = {
        module: (adapter, parts)
        for module, adapter in found.items()
        if (parts := modules.get(f"{module}.weight"))
        and not adapter.is_embedding
        and parts[0].vocabulary_axis is None
    }
    table_adapters = {module: each for module, each in found.items() if module not in projections}
    tensors = huggingface.open_tensors(base_folder, base_name)
    tensors = _with_whole_modules(architecture, tensors, saved, config)
    tensors = _with_adapted_tables(architecture, tensors, table_adapters, name)
    with _tokenizer_folder(architecture, base_folder, folder) as tokenizer:
        base = _with_own_tables(architecture, tensors, tokenizer, base_name)

    kinds = {adapter.kind for adapter in found.values()}
    kept = kinds.pop() if len(kinds) == 1 and not saved and not table_adapters else None
    arrays, matrices = {}, []
    for module, (adapter, parts) in projections.items():
        if len(adapter.b) % (len(parts) * parts[0].interleaved):
            raise _mismatch(name, module)
        for part, b in zip(parts, unfuse(parts, adapter.b.T), strict=True):
            arrays[part.ours + lora.A] = adapter.a.T
            arrays[part.ours + lora.B] = b if kept else b * adapter.kind.scale
            matrices.append(part.ours)
    unmerged = adapters.laid_over(in_memory(name, arrays), base.weights)
    unmerged = adapters.with_scale(unmerged, kept.scale if kept else 1.0)
    model = dataclasses.replace(base, weights=adapters.merged(unmerged))
    if not kept:
        log.info(f"{name} has whole modules or several ranks, so it is merged into its base.")
        return model
    settings = {
        "rank": kept.rank,
        "alpha": float(kept.alpha),
        "rank_stabilized": kept.rank_stabilized,
        "targets": _targets_for(sorted(matrices), base.weights),
    }
    model = model.with_bindings({f"MtfModel.lora_{key}": value for key, value in settings.items()})
    return dataclasses.replace(model, unmerged=unmerged, base=base_name)


def _with_whole_modules(
    architecture: Architecture, base: Tensors, saved: Tensors, config: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the base's normalized tensors, replaced by any that the adapter saved whole.

    The result has every name of a tied table. PEFT gives each of `modules_to_save` a copy of its
    own, which unties it. It loads any other tensor into the base's, and so into all tied to that.
    """
    copies, own_modules = architecture.copies(), config.get("modules_to_save") or ()
    normalized = {architecture.peft_name(n): n for n in (*copies, *copies.values())}
    tensors = dict(architecture.normalize_tensors({**base, **saved}))
    shared = architecture.normalize_tensors(base)
    tables = {original: shared[original] for original in copies.values() if original in shared}
    untied = {}
    for key in filter(normalized.__contains__, saved):
        is_own = any(key.removesuffix(".weight").endswith(module) for module in own_modules)
        if is_own and not config.get("ensure_weight_tying"):
            untied[normalized[key]] = saved[key]
        else:
            tables[copies.get(normalized[key], normalized[key])] = saved[key]
    tied = {copy: tables[original] for copy, original in copies.items() if original in tables}
    return {**tensors, **tables, **tied, **untied}


def _with_adapted_tables(
    architecture: Architecture, tensors: Tensors, found: Mapping[str, _Adapter], name: str
) -> dict[str, Any]:
    """Merges the adapters of embeddings and of the output projection into their tensors."""
    normalized, merged = {architecture.peft_name(n): n for n in tensors}, dict(tensors)
    for module, adapter in found.items():
        key, update = normalized.get(f"{module}.weight"), adapter.update()
        if key is None or list(update.shape) != tensors[key].get_shape():
            raise _mismatch(name, module)
        merged[key] = InMemory(np.asarray(tensors[key][:], np.float32) + update)
    return merged


def _with_own_tables(
    architecture: Architecture, tensors: Tensors, tokenizer: str, name: str
) -> TrainedModel:
    """Makes the model. Tied embeddings that an adapter has made differ are untied."""
    copies = architecture.copies()
    plain = {key: tensor for key, tensor in tensors.items() if key not in copies}
    original = next((key for key in copies.values() if key in tensors), None)
    if original is None:
        return huggingface.from_tensors(architecture, plain, tokenizer, name)

    def table_of(module: str, default: Any) -> Any:
        return next((tensors[key] for key in copies if key.startswith(module)), default)

    decoder = table_of("decoder.", tensors[original])
    encoder, head = table_of("encoder.", decoder), table_of("lm_head.", decoder)
    model = huggingface.from_tensors(architecture, {**plain, original: decoder}, tokenizer, name)
    (ours,) = (part.ours for part in modules_of(architecture)[original])

    def differs(table: Any) -> bool:
        if table.get_shape() != decoder.get_shape():
            raise UsageError(
                f"The adapter gives {name} token tables of the shapes {table.get_shape()} and "
                f"{decoder.get_shape()}. Save it in PEFT with save_embedding_layers=True."
            )
        return table is not decoder and not huggingface.are_equal(table, decoder)

    def as_variable(table: Any) -> np.ndarray:
        vocabulary = model.vocabularies and model.vocabularies.targets
        variables = architecture.to_variables({**plain, original: table}, vocabulary, name)
        return np.asarray(variables.read(ours), np.float32)

    arrays, bindings, rest = {}, {}, model.weights
    if differs(head):
        kernel = as_variable(head).T
        # A tied table's logits may be scaled, and an untied projection's never are.
        if model.configuration().bindings.take(selectors.LAYERS, "scale_tied_logits", True):
            kernel = kernel * np.float32(len(kernel) ** -0.5)
        stack = "transformer" if architecture.network_type == "lm" else "decoder"
        arrays[f"{stack}/logits/kernel"] = np.ascontiguousarray(kernel)
        bindings["Unitransformer.shared_embedding_and_softmax_weights"] = False
    if differs(encoder):
        arrays["encoder/embedding"], arrays["decoder/embedding"] = map(
            as_variable, (encoder, decoder)
        )
        bindings["Bitransformer.shared_embedding"] = False
        rest = adapters.only(rest, ours.__ne__)
    weights = adapters.laid_over(in_memory(name, arrays), rest)
    return dataclasses.replace(model, weights=weights).with_bindings(bindings)


@contextlib.contextmanager
def _tokenizer_folder(architecture: Architecture, base: str, adapter: str) -> Iterator[str]:
    """Yields a folder of the base's tokenizer files, with the adapter's own laid over them."""

    def files_in(folder: str) -> set[str]:
        patterns = architecture.vocabulary_files
        return {file for pattern in patterns for file in glob.glob(pattern, root_dir=folder)}

    own, inherited = files_in(adapter) - {huggingface.CONFIG}, files_in(base) | {huggingface.CONFIG}
    if not own:
        yield base
        return
    if tokenizer_settings.TOKENIZER_CONFIG in own:
        inherited = {file for file in inherited if not _WITH_A_TOKENIZER_CONFIG.fullmatch(file)}
    with tempfile.TemporaryDirectory(prefix="adapter-tokenizer-") as folder:
        for file in own | inherited:
            os.makedirs(os.path.dirname(copy := os.path.join(folder, file)), exist_ok=True)
            shutil.copyfile(path_guards.to_read(adapter if file in own else base, file), copy)
        yield folder


def _mismatch(name: str, module: str) -> UsageError:
    return UsageError(
        f"{name} has an adapter for {module}, which does not fit a matrix of its base model. Check "
        "that the two belong together."
    )


def _read_config(folder: str, name: str) -> dict[str, Any]:
    try:
        check_fields(config := json_files.read_object(path_guards.to_read(folder, CONFIG)), _FIELDS)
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
    architecture: Architecture, folder: str, name: str, config: Mapping[str, Any]
) -> tuple[dict[str, _Adapter], dict[str, Any]]:
    """Returns each module's adapter, and the slices of the tensors that were saved whole."""
    halves: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    tables = set()
    try:
        file = safetensors.safe_open(path_guards.to_read(folder, WEIGHTS), framework="numpy")
        keys = itertools.filterfalse(_UNREAD.fullmatch, file.keys())
        saved = {key.removeprefix(PREFIX): file.get_slice(key) for key in keys}
        tensors = dict(architecture.normalize_adapter(saved))
        for match in filter(None, list(map(_HALF.fullmatch, tensors))):
            value = np.asarray(tensors.pop(match.string)[:], np.float32)
            halves[match["module"]][match["half"]] = value
            if match["embedding"]:
                tables.add(match["module"])
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{name}'s {WEIGHTS} cannot be read: {error}. Fetch it again, or save it with PEFT."
        ) from None
    if not halves or any(len(pair) != 2 for pair in halves.values()):
        raise UsageError(f"{name}'s {WEIGHTS} lacks a lora_A or a lora_B. Fetch it again.")
    patterns = config.get("alpha_pattern") or {}
    for key in patterns:
        if not any(_is_named(module, key) for module in halves):
            raise UsageError(
                f"{name}'s alpha_pattern has {key!r}, which is not the end of a module's name. "
                "Regular expressions are not read there, so list the modules."
            )
    found = {}
    for module, pair in halves.items():
        a, b = pair["A"], pair["B"]
        if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise _mismatch(name, module)
        alphas = (alpha for key, alpha in patterns.items() if _is_named(module, key))
        alpha = next(alphas, config.get("lora_alpha", 8))
        kind = lora.Lora(len(a), alpha, (), None, config.get("use_rslora", False))
        found[module] = _Adapter(a, b, kind, module in tables)
    return found, {key.replace(".base_layer.", "."): tensor for key, tensor in tensors.items()}


def _is_named(module: str, key: str) -> bool:
    return module == key.removeprefix("^") or module.endswith(f".{key}")


def _targets_for(adapted: Sequence[str], base: Weights) -> list[str]:
    """Returns the shortest `lora_targets` that choose these matrices, and no others."""
    matrices = sorted(name for name, shape in base.shapes.items() if lora.is_matrix(name, shape))
    for targets in ([lora.ALL], sorted(set(map(lora.short_name, adapted)))):
        if [n for n in matrices if any(lora.is_target(t, n) for t in targets)] == adapted:
            return targets
    return list(adapted)
