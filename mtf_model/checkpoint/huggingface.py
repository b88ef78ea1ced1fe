"""Opens a Hugging Face model of any registered family."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mtf_model.architectures import registry
from mtf_model.architectures.protocol import Architecture, Tensors
from mtf_model.checkpoint import tensor_files
from mtf_model.checkpoint.tensor_files import WEIGHTS as WEIGHTS
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.ranking import SavedConfig
from mtf_model.errors import UsageError
from mtf_model.plan import limits
from mtf_model.system import hub, storage
from mtf_model.system.json_files import check_fields
from mtf_model.system.notices import counted
from mtf_model.vocabulary.vocabularies import both_sides

CONFIG = "config.json"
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
    files = [CONFIG, *vocabulary_files, *tensor_files.SAFETENSORS_FILES]
    whole = [CONFIG, WEIGHTS, *vocabulary_files[:1]]
    folder = hub.download(name, files, enough=[] if refresh else whole)
    if tensor_files.has_safetensors(folder):
        return folder
    tensor_files.python_with_torch(name)
    return hub.download(name, [*files, *tensor_files.PICKLED_FILES])


def open_huggingface(folder: str, name: str) -> TrainedModel:
    """Opens the model in a local folder, at step 0. `name` is what the user called it."""
    if not storage.is_local(folder):
        raise UsageError(f"{name} is a Hugging Face folder on a remote store. Copy it here first.")
    architecture = read_architecture(folder, name)
    tensors = architecture.normalize_tensors(tensor_files.open_tensors(folder, name))
    return from_tensors(architecture, tensors, folder, name)


def from_tensors(
    architecture: Architecture, tensors: Tensors, folder: str, name: str
) -> TrainedModel:
    """Makes a model of a family's normalized tensors, and of the tokenizer in `folder`."""
    _account_for(tensors, architecture, name)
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
    # With a small one, added tokens add few rows.
    fitting = (n for n in (_VOCAB_DIVISOR, *range(1, rows)) if size + -size % n == rows)
    return next(fitting, rows)


def read_architecture(folder: str, name: str) -> Architecture:
    config = tensor_files.read_json(folder, CONFIG, _check_config)
    family = registry.family_of(config)
    if family is None:
        known = dict.fromkeys(kind for each in registry.families() for kind in each.model_types)
        raise UsageError(
            f"{name} has model_type {config.get('model_type')!r}. Only {', '.join(known)} models "
            "can be imported. To add a family, see docs/guides/extend.md."
        )
    limits.check_huggingface_config(config, f"{name}'s {CONFIG}")
    return family.from_config(config, name)


def _check_config(config: Mapping[str, Any]) -> None:
    if family := registry.family_of(config):
        check_fields(config, family.config_fields)


def _account_for(tensors: Tensors, architecture: Architecture, name: str) -> None:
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
