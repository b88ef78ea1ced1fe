"""Opens a Hugging Face model of any registered family, from safetensors or `.bin` files."""

import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some models are saved.
import numpy as np
import safetensors

from mtf_model import limits
from mtf_model.architectures import protocol
from mtf_model.architectures.protocol import Architecture, Tensors
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.precedence import SavedConfig
from mtf_model.errors import UsageError
from mtf_model.io import hub, json_files, path_guards, storage
from mtf_model.io.json_files import OBJECT, TEXT, check_fields
from mtf_model.io.messages import counted
from mtf_model.io.text import no_such_file
from mtf_model.tokenizers.vocabularies import both_sides

CONFIG = "config.json"
WEIGHTS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
_SAFETENSORS_FILES = (WEIGHTS, WEIGHTS + _INDEX, "model-*.safetensors")
_PICKLED_FILES = (_PICKLED, _PICKLED + _INDEX, "pytorch_model-*.bin")
_DTYPES = ("F16", "BF16", "F32", "F64")
# By default, Mesh TensorFlow rounds an embedding's rows up to a multiple of this.
_VOCAB_DIVISOR = 128
_ROWS_AT_ONCE = 4096


def download(name: str, refresh: bool) -> str:
    """Returns the folder of a model on the Hub. Its config is checked before its weights come.

    Without `refresh`, a model that is whole in the cache is taken from there, with no request.
    """
    folder = hub.download(name, [CONFIG], enough=[] if refresh else [CONFIG])
    vocabulary_files = read_architecture(folder, name).vocabulary_files
    files = [CONFIG, *vocabulary_files, *_SAFETENSORS_FILES]
    whole = [CONFIG, WEIGHTS, *vocabulary_files[:1]]
    folder = hub.download(name, files, enough=[] if refresh else whole)
    if _has_safetensors(folder):
        return folder
    _python_with_torch(name)
    return hub.download(name, [*files, *_PICKLED_FILES])


def open_huggingface(folder: str, name: str) -> TrainedModel:
    """Opens the model in a local folder, at step 0. `name` is what the user called it."""
    if not storage.is_local(folder):
        raise UsageError(f"{name} is a Hugging Face folder on a remote store. Copy it here first.")
    architecture = read_architecture(folder, name)
    tensors = architecture.normalize_tensors(open_tensors(folder, name))
    return from_tensors(architecture, tensors, folder, name)


def open_tensors(folder: str, name: str) -> dict[str, Any]:
    """Returns each tensor, as a slice that is read when it is indexed. `name` is for messages."""
    shards = _shards(folder, WEIGHTS)
    is_pickled = not shards
    if not (shards := shards or _shards(folder, _PICKLED)):
        raise UsageError(
            f"{name} has neither {WEIGHTS} nor {_PICKLED}. Load the model in transformers and "
            "call save_pretrained."
        )
    tensors = {}
    for shard in shards:
        path = path_guards.to_read(folder, shard)
        try:
            file = _unpickled(path, name) if is_pickled else _open(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{name}'s {shard} cannot be read: {error}. Fetch it again.") from None
        tensors.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
    return tensors


def from_tensors(
    architecture: Architecture, tensors: Tensors, folder: str, name: str
) -> TrainedModel:
    """Makes a model of a family's normalized tensors, and of the tokenizer in `folder`."""
    _check_tensors(tensors, architecture, name)
    found = architecture.read_vocabulary(folder, tensors, name)
    vocabularies = None if found is None else both_sides(found)
    vocabulary = vocabularies and vocabularies.targets
    architecture = architecture.with_vocabulary(vocabulary)
    weights = architecture.to_variables(tensors, vocabulary, name)

    gin_text = architecture.as_gin()
    rows = TrainedModel(weights, 0, None, None).embedding_rows
    if rows and (divisor := _divisor_for(rows, vocabulary)) != _VOCAB_DIVISOR:
        gin_text += f"\nUnitransformer.vocab_divisor = {divisor}\n"
    config = SavedConfig(gin_text, f"{name}'s {CONFIG}", pretrained=True)
    return TrainedModel(weights, 0, config, vocabularies)


def _divisor_for(rows: int, vocabulary: Any) -> int:
    """Returns a number to round the vocabulary's size up to a multiple of, so as to get `rows`."""
    if vocabulary is None:
        return rows if rows % _VOCAB_DIVISOR else _VOCAB_DIVISOR
    size = vocabulary.vocab_size
    # With a small divisor, added tokens add few rows.
    fitting = (n for n in (_VOCAB_DIVISOR, *range(1, rows)) if size + -size % n == rows)
    return next(fitting, rows)


def read_architecture(folder: str, name: str) -> Architecture:
    config = _read_json(folder, CONFIG, _check_config)
    family = protocol.family_of(config)
    if family is None:
        known = dict.fromkeys(kind for each in protocol.families() for kind in each.model_types)
        raise UsageError(
            f"{name} has model_type {config.get('model_type')!r}. Only {', '.join(known)} models "
            "can be imported. To add a family, see docs/guides/extend.md."
        )
    limits.check_huggingface_config(config, f"{name}'s {CONFIG}")
    return family.from_config(config, name)


def _check_config(config: Mapping[str, Any]) -> None:
    if family := protocol.family_of(config):
        check_fields(config, family.config_fields)


def _check_tensors(tensors: Tensors, architecture: Architecture, name: str) -> None:
    """Refuses a model with a tensor missing, or with one that would be dropped unexplained."""
    correspondences, copies = list(architecture.tensors()), architecture.copies()
    used = {each.theirs for each in correspondences}
    embeddings = {each.theirs for each in correspondences if each.ours.endswith("/embedding")}
    for problem, names in (
        ("lacks", used - tensors.keys()),
        ("has no place for", tensors.keys() - used - copies.keys()),
    ):
        if names:
            raise UsageError(
                f"The model that {name}'s {CONFIG} describes does not match its weights: it "
                f"{problem} {counted(len(names), 'tensor')}, such as {min(names)}. Check that "
                "the two belong together, and that the model is whole and has no other head."
            )
    for key, tensor in tensors.items():
        shape, dtype = tensor.get_shape(), tensor.get_dtype()
        if dtype not in _DTYPES or len(shape) not in ((2,) if key in embeddings else (1, 2)):
            raise UsageError(
                f"{name}'s {key} is {dtype} of shape {shape}. Only vectors and matrices of "
                f"{', '.join(_DTYPES)} can be imported. Use the model as it was before quantizing."
            )
    for copy, original in copies.items():
        if copy in tensors and not are_equal(tensors[copy], tensors[original]):
            raise UsageError(
                f"{name}'s {CONFIG} says that {copy} is {original}, but their values differ. "
                "If the model has its own output projection, set tie_word_embeddings to false."
            )


def are_equal(first: Any, second: Any) -> bool:
    """Compares two tensors without holding either whole."""
    rows = first.get_shape()[0]
    bands = (slice(n, min(n + _ROWS_AT_ONCE, rows)) for n in range(0, rows, _ROWS_AT_ONCE))
    return first.get_shape() == second.get_shape() and all(
        np.array_equal(first[band], second[band]) for band in bands
    )


def _has_safetensors(folder: str) -> bool:
    return bool(_shards(folder, WEIGHTS))


def _python_with_torch(name: str) -> str:
    """Returns the Python that reads `.bin` files, or refuses a model that has only those."""
    if python := os.environ.get("TORCH_PYTHON"):
        return python
    if not importlib.util.find_spec("torch"):
        raise UsageError(
            f"{name} has no {WEIGHTS}, and reading a {_PICKLED} needs torch. Install it, or set "
            "TORCH_PYTHON to a Python that has torch and safetensors."
        )
    return sys.executable


def _read_json(
    folder: str, name: str, check: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """Returns the object in one of the folder's files. `check` raises a ValueError for damage."""
    if not os.path.exists(path := path_guards.to_read(folder, name)):
        raise no_such_file(path)
    try:
        check(content := json_files.read_object(path))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Fetch it again.") from None
    return content


def _shards(folder: str, whole: str) -> list[str]:
    """Returns the file named `whole`, or else the shards that its index lists, if any."""
    if os.path.exists(path_guards.to_read(folder, whole)):
        return [whole]
    if not os.path.exists(path_guards.to_read(folder, whole + _INDEX)):
        return []
    return sorted(set(_read_json(folder, whole + _INDEX, _check_index)["weight_map"].values()))


def _check_index(index: Mapping[str, Any]) -> None:
    check_fields(index, {"weight_map": OBJECT}, required=True)
    check_fields(index["weight_map"], dict.fromkeys(index["weight_map"], TEXT), "the file of ")


def _open(path: str) -> Any:
    return safetensors.safe_open(path, framework="numpy")


def _unpickled(path: str, name: str) -> Any:
    """Opens a temporary copy as safetensors. It is mapped, and so outlasts its folder."""
    program = pathlib.Path(__file__).with_name("unpickle.py")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = os.path.join(folder, WEIGHTS)
        # With -P, the program's neighbours cannot stand in for the modules that torch imports.
        command = [_python_with_torch(name), "-P", str(program), path, copy]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["torch was stopped"])[-1]
            raise UsageError(f"{path} cannot be read: {cause}. Use a copy in safetensors.")
        return _open(copy)
