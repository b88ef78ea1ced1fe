"""Opens a Hugging Face folder's weights, whole or in shards, as safetensors or as `.bin` files."""

import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some models are saved.
import safetensors

from mtf_model.errors import UsageError
from mtf_model.system import confinement, json_files
from mtf_model.system.json_files import OBJECT, TEXT, check_fields
from mtf_model.system.text import no_such_file

WEIGHTS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
SAFETENSORS_FILES = (WEIGHTS, WEIGHTS + _INDEX, "model-*.safetensors")
PICKLED_FILES = (_PICKLED, _PICKLED + _INDEX, "pytorch_model-*.bin")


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
        path = confinement.to_read(folder, shard)
        try:
            file = _unpickled(path, name) if is_pickled else _open(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{name}'s {shard} cannot be read: {error}. Fetch it again.") from None
        tensors.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
    return tensors


def has_safetensors(folder: str) -> bool:
    return bool(_shards(folder, WEIGHTS))


def python_with_torch(name: str) -> str:
    """Returns the Python that reads `.bin` files, or refuses a model that has only those."""
    if python := os.environ.get("TORCH_PYTHON"):
        return python
    if not importlib.util.find_spec("torch"):
        raise UsageError(
            f"{name} has no {WEIGHTS}, and reading a {_PICKLED} needs torch. Install it, or set "
            "TORCH_PYTHON to a Python that has torch and safetensors."
        )
    return sys.executable


def read_json(folder: str, name: str, check: Callable[[Mapping[str, Any]], None]) -> dict[str, Any]:
    """Returns the object in one of the folder's files. `check` raises a ValueError for damage."""
    if not os.path.exists(path := confinement.to_read(folder, name)):
        raise no_such_file(path)
    try:
        check(content := json_files.read_object(path))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Fetch it again.") from None
    return content


def _shards(folder: str, whole: str) -> list[str]:
    """Returns the files that stand for the one named `whole`, or none if it is not there."""
    if os.path.exists(confinement.to_read(folder, whole)):
        return [whole]
    if not os.path.exists(confinement.to_read(folder, whole + _INDEX)):
        return []
    return sorted(set(read_json(folder, whole + _INDEX, _check_index)["weight_map"].values()))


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
        command = [python_with_torch(name), "-P", str(program), path, copy]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["torch was stopped"])[-1]
            raise UsageError(f"{path} cannot be read: {cause}. Use a copy in safetensors.")
        return _open(copy)
