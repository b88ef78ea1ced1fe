"""The gin configurables that this package treats specially, and which bindings shape a model."""

import importlib

from mtf_model.compat import t5_repairs
from mtf_model.config.bindings import MACRO
from mtf_model.config.gin_internals import Key

_UTILS = "mesh_tensorflow.transformer.utils"
_TRANSFORMER = "mesh_tensorflow.transformer.transformer"

# Importing these registers every configurable that t5's gin files name without an import.
for _module in (_UTILS, f"{_TRANSFORMER}_layers", "mtf_model.layers"):
    importlib.import_module(_module)
t5_repairs.register_on_demand()

MTF_MODEL = "t5.models.mtf_model.MtfModel"
RUN = f"{_UTILS}.run"
TPU_MESH_SHAPE = f"{_UTILS}.tpu_mesh_shape"
VARIABLE_DTYPE = f"{_UTILS}.get_variable_dtype"
MODEL_FN = f"{_UTILS}.tpu_estimator_model_fn"
# These two are registered with their class as their module.
DECODE = "Bitransformer.decode"
SAMPLE = "Unitransformer.sample_autoregressive"
TRAIN_DATASET = "t5.models.mesh_transformer.mesh_train_dataset_fn"
EVAL_DATASET = "t5.models.mesh_transformer.mesh_eval_dataset_fn"
UNITRANSFORMER = f"{_TRANSFORMER}.Unitransformer"
LAYERS = "mtf_model.layers.options.Layers"

# These hold settings, which are merged with the constructor's arguments.
OF_SETTINGS = (RUN, TPU_MESH_SHAPE, VARIABLE_DTYPE, MTF_MODEL)

_NOT_THE_MODEL = tuple(
    f"mesh_tensorflow.{module}."
    for module in ("ops", "beam_search", "transformer.utils", "transformer.dataset")
)
_TRAINING = (".optimize.", ".learning_rate_schedules.")
_TRAINING_PARAMETERS = ("dropout", "z_loss", "label_smoothing", "loss_", "recompute")
# The other `Layers` change only initial values, the objective, or how the same result is reached.
_LAYERS_OF_THE_ARCHITECTURE = (
    *("norm", "positions", "rotary", "token_type", "start_token", "mask_padded", "scale_tied"),
    *("attention_bias", "sparse", "layer_scale", "qk_norm", "sliding_window", "attend_to_start"),
    *("embedding_norm", "branch_norm", "position_offset", "shared_positions", "scale_embeddings"),
    *("logits_", "attention_cap", "query_divisor", "exact_gelu", "parallel_residual"),
)
_SIZES = ("d_model", "d_ff", "d_kv", "num_heads", "num_layers", "hidden_size", "layers")


def is_about_the_model(selector: str) -> bool:
    """Whether a configurable is part of the network, its optimizer or its schedule."""
    outside = selector in (DECODE, SAMPLE) or selector.startswith(_NOT_THE_MODEL)
    return selector.startswith(("mesh_tensorflow.", "mtf_model.layers.")) and not outside


def is_architecture(key: Key) -> bool:
    """Whether a binding decides what saved weights mean, rather than how they are trained."""
    scope, selector, parameter = key
    if selector == MACRO:
        return scope in _SIZES
    if selector == LAYERS:
        return parameter.startswith(_LAYERS_OF_THE_ARCHITECTURE)
    is_for_training = any(part in selector for part in _TRAINING) or any(
        k in parameter for k in _TRAINING_PARAMETERS
    )
    return is_about_the_model(selector) and not is_for_training


def gives_a_size(key: Key) -> bool:
    """Whether a binding sets a size, such as `d_model`, as any description of a model does."""
    scope, selector, parameter = key
    return (scope if selector == MACRO else parameter) in _SIZES
