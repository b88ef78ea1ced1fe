"""Opens a Hugging Face T5, T5 1.1, mT5, Flan or GPT-2, from safetensors: no torch and no pickle."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some models are saved.
import numpy as np
import safetensors

from mtf_model.architectures import gpt2, t5
from mtf_model.architectures.gpt2 import Gpt2Architecture
from mtf_model.architectures.t5 import T5Architecture
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.ranking import SavedConfig
from mtf_model.errors import UsageError
from mtf_model.graph.weights import Weights
from mtf_model.plan import limits
from mtf_model.system import confinement, hub, json_files, storage
from mtf_model.system.json_files import FRACTION, OBJECT, TEXT, TRUTH, WHOLE_NUMBER, check_fields
from mtf_model.system.notices import counted
from mtf_model.system.text import no_such_file
from mtf_model.vocabulary import byte_level
from mtf_model.vocabulary.vocabularies import SENTENCEPIECE_FILE, Vocabularies, read_sentencepiece

CONFIG = "config.json"
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
FILES = (CONFIG, SENTENCEPIECE_FILE, *byte_level.FILES, _WHOLE, _INDEX, "model-*.safetensors")
_MODEL_TYPES = ("t5", "mt5", "gpt2")
_DTYPES = ("F16", "BF16", "F32", "F64")
# A T5's null stands for its default, as does GPT-2's `n_inner`. `limits` checks the sizes' values.
_T5_FIELDS = {
    **dict.fromkeys(("feed_forward_proj", "dense_act_fn"), TEXT.or_null()),
    **dict.fromkeys(("dropout_rate", "layer_norm_epsilon"), FRACTION.or_null()),
    **dict.fromkeys(("tie_word_embeddings", "scale_decoder_outputs"), TRUTH.or_null()),
}
_GPT2_FIELDS = {
    **dict.fromkeys(("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"), WHOLE_NUMBER),
    **dict.fromkeys(("resid_pdrop", "attn_pdrop", "layer_norm_epsilon"), FRACTION),
}


def download(name: str, refresh: bool) -> str:
    """Returns the folder of a model on the Hub. Its config is checked before its weights come.

    Without `refresh`, a model that is whole in the cache is taken from there unasked.
    """
    folder = hub.download(name, [CONFIG], enough=[] if refresh else [CONFIG])
    is_gpt2 = isinstance(_architecture(_read_config(folder, name), name), Gpt2Architecture)
    whole = [CONFIG, _WHOLE, byte_level.TOKENIZER_FILE if is_gpt2 else SENTENCEPIECE_FILE]
    return hub.download(name, FILES, enough=[] if refresh else whole)


def open_huggingface(folder: str, name: str) -> TrainedModel:
    """Opens the model in a local folder, at step 0. `name` is what the user called it."""
    if not storage.is_local(folder):
        raise UsageError(f"{name} is a Hugging Face folder on a remote store. Copy it here first.")
    config = _read_config(folder, name)
    architecture = _architecture(config, name)
    if isinstance(architecture, Gpt2Architecture):
        return _open_gpt2(folder, architecture, name)
    return _open_t5(folder, architecture, config, name)


def _read_config(folder: str, name: str) -> dict[str, Any]:
    config = _read_json(folder, CONFIG, _check_config)
    if config.get("model_type", "t5") not in _MODEL_TYPES:
        raise UsageError(
            f"{name} has model_type {config['model_type']!r}. Only {', '.join(_MODEL_TYPES)} "
            "models can be imported, which covers T5, T5 1.1, mT5, Flan and GPT-2."
        )
    limits.check_huggingface_config(config, f"{name}'s {CONFIG}")
    return config


def _check_config(config: Mapping[str, Any]) -> None:
    kind = config.get("model_type", "t5")
    if kind in _MODEL_TYPES:
        check_fields(config, _GPT2_FIELDS if kind == "gpt2" else _T5_FIELDS)


def _architecture(config: Mapping[str, Any], name: str) -> T5Architecture | Gpt2Architecture:
    if config.get("model_type") == "gpt2":
        return Gpt2Architecture.from_config(config, name)
    return T5Architecture.from_config(config, name)


def _open_gpt2(folder: str, architecture: Gpt2Architecture, name: str) -> TrainedModel:
    files = {
        key.removeprefix("transformer."): tensor
        for key, tensor in _open_tensors(folder, name).items()
        if not gpt2.UNUSED.search(key)
    }
    used = {theirs for theirs, _ in architecture.tensors()}
    _account_for(files, used, gpt2.WORDS, [t5.OUTPUT_PROJECTION], name)
    if not byte_level.is_in(folder):
        raise UsageError(
            f"{name} has no {byte_level.TOKENIZER_FILE}, which says how its word table is ordered. "
            "Put the model's tokenizer in its folder."
        )
    path = confinement.to_read(folder, byte_level.TOKENIZER_FILE)
    vocabulary = byte_level.read_byte_level(path, files[gpt2.WORDS].get_shape()[0])
    return TrainedModel(
        architecture.ours(files, vocabulary.original_ids, name),
        0,
        SavedConfig(architecture.as_gin(), f"{name}'s {CONFIG}", pretrained=True),
        Vocabularies(vocabulary, vocabulary),
    )


def _open_t5(
    folder: str, architecture: T5Architecture, config: Mapping[str, Any], name: str
) -> TrainedModel:
    files = _open_tensors(folder, name)
    files = {key: tensor for key, tensor in files.items() if key not in t5.UNUSED}
    copies = [*t5.EMBEDDING_COPIES, *[t5.OUTPUT_PROJECTION] * architecture.tied]
    if "shared.weight" not in files:
        # Saving keeps one name for a tensor that has several.
        for alias in filter(files.__contains__, copies):
            files["shared.weight"] = files[alias]
    if config.get("tie_word_embeddings") and "shared.weight" in files:
        # transformers 5 can share the table without T5 1.0's scaling, which is untied here.
        files.setdefault(t5.OUTPUT_PROJECTION, files["shared.weight"])
    used = {tensor.ours: tensor for tensor in architecture.tensors()}
    _account_for(files, {tensor.theirs for tensor in used.values()}, "shared.weight", copies, name)

    def read(ours: str) -> np.ndarray:
        tensor = files[used[ours].theirs][:]
        return np.ascontiguousarray(tensor.T if used[ours].transposed else tensor)

    shapes = {
        ours: tuple(files[tensor.theirs].get_shape())[:: -1 if tensor.transposed else 1]
        for ours, tensor in used.items()
    }
    gin_text = architecture.as_gin()
    rows = shapes["shared/embedding"][0]
    if rows % 128:
        gin_text += f"Unitransformer.vocab_divisor = {rows}\n"
    vocabularies = None
    if os.path.exists(path := confinement.to_read(folder, SENTENCEPIECE_FILE)):
        vocabulary = read_sentencepiece(path, rows)
        vocabularies = Vocabularies(vocabulary, vocabulary)
    config_of_model = SavedConfig(gin_text, f"{name}'s {CONFIG}", pretrained=True)
    return TrainedModel(Weights(name, shapes, read), 0, config_of_model, vocabularies)


def _open_tensors(folder: str, name: str) -> dict[str, Any]:
    """Returns each tensor, as a slice that is read when it is indexed."""
    if os.path.exists(confinement.to_read(folder, _WHOLE)):
        shards = [_WHOLE]
    elif os.path.exists(confinement.to_read(folder, _INDEX)):
        shards = sorted(set(_read_json(folder, _INDEX, _check_index)["weight_map"].values()))
    else:
        raise UsageError(
            f"{name} has no {_WHOLE}. Pickled weights such as pytorch_model.bin are not read, "
            "since they can run code. Load the model in transformers and call save_pretrained."
        )
    tensors = {}
    for shard in shards:
        try:
            file = safetensors.safe_open(confinement.to_read(folder, shard), framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{name}'s {shard} cannot be read: {error}. Fetch it again.") from None
        tensors.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
    return tensors


def _check_index(index: Mapping[str, Any]) -> None:
    check_fields(index, {"weight_map": OBJECT}, required=True)
    check_fields(index["weight_map"], dict.fromkeys(index["weight_map"], TEXT), "the file of ")


def _account_for(
    files: Mapping[str, Any], used: set[str], table: str, copies: list[str], name: str
) -> None:
    """Refuses a model with a tensor missing, or with one that would be dropped unexplained."""
    for problem, names in (
        ("lacks", used - files.keys()),
        ("has no place for", files.keys() - used - set(copies)),
    ):
        if names:
            raise UsageError(
                f"The model that {name}'s {CONFIG} describes does not match its weights: it "
                f"{problem} {counted(len(names), 'tensor')}, such as {min(names)}. Check that "
                "the two belong together, and that the model is whole and has no other head."
            )
    for key, tensor in files.items():
        shape, dtype = tensor.get_shape(), tensor.get_dtype()
        if dtype not in _DTYPES or len(shape) not in ((2,) if key == table else (1, 2)):
            raise UsageError(
                f"{name}'s {key} is {dtype} of shape {shape}. Only vectors and matrices of "
                f"{', '.join(_DTYPES)} can be imported. Use the model as it was before quantizing."
            )
    for copy in filter(files.__contains__, copies):
        if not np.array_equal(files[copy][:], files[table][:]):
            raise UsageError(
                f"{name}'s {CONFIG} says that {copy} is {table}, but their values differ. "
                "If the model has its own output projection, set tie_word_embeddings to false."
            )


def _read_json(
    folder: str, name: str, check: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    if not os.path.exists(path := confinement.to_read(folder, name)):
        raise no_such_file(path)
    try:
        check(content := json_files.read_object(path))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Fetch it again.") from None
    return content
