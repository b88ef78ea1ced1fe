"""A Hugging Face folder: config.json, model.safetensors and the SentencePiece model."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy
import seqio

from mtf_model import storage
from mtf_model.checkpoint.t5_names import T5Architecture
from mtf_model.checkpoint.weights import Weights, fitted
from mtf_model.config.bindings import MACRO, Bindings, name_of
from mtf_model.config.ranking import Request, SavedConfig, configure
from mtf_model.config.selectors import is_architecture
from mtf_model.data.vocabulary import SENTENCEPIECE_FILE, without_extra_ids
from mtf_model.errors import UsageError
from mtf_model.graph.network import Network
from mtf_model.graph.score import outline_of_weights
from mtf_model.preparation import Prepared

# These name or size things, or set first values. None changes what given weights compute.
_IMMATERIAL = ("name", "vocab_divisor", "max_length", "scale", "mode", "distribution")
# The first T5 checkpoints use Mesh TensorFlow's older names for the same norms.
_OLDER_NAMES = (("/final_layer_norm/", "/rms_norm/"), ("/layer_norm/", "/rms_norm/"))


def export_huggingface(prepared: Prepared, weights: Weights, folder: str) -> str:
    vocabulary = prepared.vocabularies.targets
    if prepared.network.model_type != "bitransformer":
        raise _not_t5(f"its model_type is {prepared.network.model_type!r}")
    if not isinstance(vocabulary, seqio.SentencePieceVocabulary):
        raise _not_t5("its vocabulary is not a SentencePiece model")
    if storage.names_in(folder):
        raise UsageError(f"export_dir={folder!r} is not empty. Choose a new folder.")

    variables = outline_of_weights(prepared.network).variables
    weights = fitted(variables, weights, seed=0)
    name_here = {_newer(name): name for name in variables}
    architecture = _architecture(
        prepared.network, {n: weights.shapes[old] for n, old in name_here.items()}
    )
    tensors = list(architecture.tensors())
    if strays := name_here.keys() ^ {tensor.ours for tensor in tensors}:
        raise _not_t5(f"it differs in the variable {min(strays)}")
    _check_options(prepared.network, architecture)

    values = {t.theirs: weights.read(name_here[t.ours]) for t in tensors}
    values.update(
        {t.theirs: np.ascontiguousarray(values[t.theirs].T) for t in tensors if t.transposed}
    )
    tokenizer = {"tokenizer_class": "T5Tokenizer", "extra_ids": vocabulary.extra_ids}
    files: dict[str, Any] = {
        "model.safetensors": safetensors.numpy.save(values, metadata={"format": "pt"}),
        SENTENCEPIECE_FILE: without_extra_ids(vocabulary).SerializeToString(),
        "tokenizer_config.json": json.dumps(tokenizer, indent=2),
        "config.json": json.dumps(architecture.as_config(), indent=2),
    }
    for name, content in files.items():
        storage.write(os.path.join(folder, name), content)
    return folder


def _newer(name: str) -> str:
    for old, new in _OLDER_NAMES:
        name = name.replace(old, new)
    return name


def _architecture(network: Network, shapes: dict[str, tuple[int, ...]]) -> T5Architecture:
    """Reads the sizes from the variables, and the rest from the layers."""
    with network.bindings.active():
        model = network.build()
    try:
        attention, feed_forward = model.encoder.layer_stack.layers[:2]
        activations = np.atleast_1d(feed_forward.activation).tolist()
        used = {parameter: value for (_, _, parameter), value in network.bindings.used().items()}
        return T5Architecture(
            vocab_size=shapes["shared/embedding"][0],
            d_model=shapes["shared/embedding"][1],
            d_ff=feed_forward.hidden_size,
            d_kv=attention.key_value_size,
            num_heads=attention.num_heads,
            encoder_layers=model.encoder.layer_stack.num_layers // 2,
            decoder_layers=model.decoder.layer_stack.num_layers // 3,
            buckets=attention.relative_attention_num_buckets,
            activation=activations[0],
            gated=len(activations) > 1,
            tied=model.decoder.shared_embedding_and_softmax_weights,
            dropout_rate=feed_forward.dropout_rate,
            epsilon=network.bindings.evaluate(used["epsilon"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _not_t5("its layers or embeddings are of other kinds") from None


def _check_options(network: Network, architecture: T5Architecture) -> None:
    """Refuses a model that has T5's variables, but that an option makes compute something else."""
    nothing = Bindings()
    config = SavedConfig(architecture.as_gin(), "T5")
    plain = configure(Request({}, nothing, nothing, nothing), config).bindings
    outline_of_weights(dataclasses.replace(network, bindings=plain))
    expected = plain.used()
    is_older = any(
        key[2] == "norm_epsilon" and value for key, value in network.bindings.used().items()
    )
    for key, value in network.bindings.used().items():
        if (
            not is_architecture(key)
            or key[2] in _IMMATERIAL
            or key[1] == MACRO
            or key not in expected
        ):
            continue
        if is_older and key[1].endswith(".LayerStack"):
            continue
        if network.bindings.evaluate(value) != plain.evaluate(expected[key]):
            raise _not_t5(f"it has {name_of(key)} = {value!r}")


def _not_t5(reason: str) -> UsageError:
    return UsageError(
        f"format='huggingface' holds only a standard T5, and this model is not one: {reason}. "
        "Export it as format='saved_model'."
    )
