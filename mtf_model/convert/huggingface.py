"""A Hugging Face folder: the configs, model.safetensors and the tokenizer."""

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.numpy

from mtf_model.architectures.gpt2 import Gpt2Architecture
from mtf_model.architectures.t5 import T5Architecture
from mtf_model.assembly.spec import ModelSpec
from mtf_model.config.architecture import bindings_of, differences
from mtf_model.config.ranking import SavedConfig
from mtf_model.convert import tokenizer_files
from mtf_model.errors import UsageError
from mtf_model.graph.network import Network
from mtf_model.graph.score import outline_of_weights
from mtf_model.graph.weights import Weights, fitted
from mtf_model.plan.batch import Lengths
from mtf_model.system import storage
from mtf_model.vocabulary import byte_level
from mtf_model.vocabulary.vocabularies import is_sentencepiece, tokens_of

# The first T5 checkpoints use Mesh TensorFlow's older names for the same norms.
_OLDER_NAMES = (("/final_layer_norm/", "/rms_norm/"), ("/layer_norm/", "/rms_norm/"))
_GPT2_ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu", "swish": "silu"}


def export_huggingface(spec: ModelSpec, weights: Weights, folder: str) -> str:
    network, vocabulary = spec.network, spec.vocabularies.targets
    is_gpt2 = network.model_type == "lm" and isinstance(vocabulary, byte_level.ByteLevelVocabulary)
    if not is_gpt2 and network.model_type != "bitransformer":
        raise _not_standard(f"its model_type is {network.model_type!r}, without GPT-2's tokenizer")
    if not is_gpt2 and not is_sentencepiece(vocabulary):
        raise _not_standard("its vocabulary is not a SentencePiece model")
    if tokens_of(spec.vocabularies.inputs) != tokens_of(vocabulary):
        raise _not_standard("its inputs and targets have different vocabularies")

    weights = fitted(outline_of_weights(network).variables, weights, seed=0)
    tensors, files = (_gpt2 if is_gpt2 else _t5)(network, weights, vocabulary, spec.plan.lengths)
    files = {"model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}), **files}
    for name, content in files.items():
        text = json.dumps(content, indent=2) if isinstance(content, dict) else content
        storage.write(os.path.join(folder, name), text)
    return folder


def _t5(
    network: Network, weights: Weights, vocabulary: Any, lengths: Lengths
) -> tuple[Any, dict[str, Any]]:
    name_here = {_newer(name): name for name in weights.shapes}
    architecture = _architecture(network, {n: weights.shapes[old] for n, old in name_here.items()})
    tensors = list(architecture.tensors())
    _check(network, architecture.as_gin(), name_here.keys() ^ {tensor.ours for tensor in tensors})
    values = {t.theirs: weights.read(name_here[t.ours]) for t in tensors}
    values.update(
        {t.theirs: np.ascontiguousarray(values[t.theirs].T) for t in tensors if t.transposed}
    )
    config = architecture.as_config()
    special_ids = {name: value for name, value in config.items() if name.endswith("_token_id")}
    return values, {
        **tokenizer_files.for_transformers(vocabulary, lengths.inputs),
        # Without this, transformers stops at 20 tokens. It counts the decoder's start token too.
        "generation_config.json": {**special_ids, "max_length": lengths.targets + 1},
        "config.json": config,
    }


def _gpt2(
    network: Network, weights: Weights, vocabulary: Any, lengths: Lengths
) -> tuple[Any, dict[str, Any]]:
    with network.bindings.active():
        model = network.build()
    try:
        attention, feed_forward = model.layer_stack.layers[:2]
        architecture = Gpt2Architecture(
            vocab_size=vocabulary.vocab_size - 1,
            n_positions=model.max_length_dim.size,
            n_embd=model.model_dim.size,
            n_layer=model.layer_stack.num_layers // 2,
            n_head=attention.num_heads,
            n_inner=feed_forward.hidden_size,
            activation_function=_GPT2_ACTIVATIONS[feed_forward.activation],
            layer_norm_epsilon=network.options[0].norm_epsilon or 1e-5,
            resid_pdrop=network.bindings.take_macro("dropout_rate"),
            attn_pdrop=attention.dropout_rate,
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _not_standard("its layers or embeddings are of other kinds") from None
    expected = {name for _, names in architecture.tensors() for name in names}
    _check(network, architecture.as_gin(), weights.shapes.keys() ^ expected)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), int(vocabulary.original_ids[0]))
    return architecture.theirs(weights.read, vocabulary.original_ids), {
        byte_level.TOKENIZER_FILE: vocabulary.definition,
        "tokenizer_config.json": {"model_max_length": architecture.n_positions},
        "generation_config.json": {
            **ends,
            "pad_token_id": ends["eos_token_id"],
            "max_length": min(architecture.n_positions, lengths.inputs + lengths.targets),
        },
        "config.json": {**architecture.as_config(), **ends},
    }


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
            tied="decoder/logits/kernel" not in shapes,
            dropout_rate=feed_forward.dropout_rate,
            epsilon=network.bindings.evaluate(used["epsilon"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _not_standard("its layers or embeddings are of other kinds") from None


def _check(network: Network, standard: str, strays: Iterable[str]) -> None:
    """Refuses a model with other variables, or with an option that makes it compute otherwise."""
    if strays:
        raise _not_standard(f"it differs in the variable {min(strays)}")
    plain = bindings_of(SavedConfig(standard, "the standard model"))
    outline_of_weights(dataclasses.replace(network, bindings=plain))
    is_older = any(
        key[1].endswith(".LayerStack") and key[2] == "norm_epsilon" and value
        for key, value in network.bindings.used().items()
    )
    for key, difference in differences(network.bindings, plain):
        if not (is_older and key[1].endswith(".LayerStack")):
            raise _not_standard(f"it has {difference}")


def _not_standard(reason: str) -> UsageError:
    return UsageError(
        "format='huggingface' holds only a standard T5 or GPT-2, and this model is not one: "
        f"{reason}. Export it as format='saved_model' or 'saved_model_ids'."
    )
