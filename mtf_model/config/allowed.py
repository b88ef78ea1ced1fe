"""What the config of a model directory, which may come from anywhere, may import, call and bind.

Of the libraries that this package loads, only what is listed here is allowed: none of it touches a
file or the network. Whatever else is registered, the user's own imports brought in.
"""

from mtf_model.config import selectors

_LIBRARIES = ("gin", "mesh_tensorflow", "mtf_model", "seqio", "t5")

_TRANSFORMER_MODULES = (
    *("adaptive_softmax", "attention", "evolved_transformer", "fixup_layers"),
    *("funnel_transformer", "heterogeneous_moe", "learning_rate_schedules", "memory_layers", "moe"),
    *("transformer", "transformer_layers", "universal_transformer", "vocab_embeddings"),
)
# Layers, optimizers, schedules, and t5's functions from one dataset to another.
_MODULES = frozenset(
    {
        *(f"mesh_tensorflow.{name}" for name in ("layers", "optimize")),
        *(f"mesh_tensorflow.transformer.{name}" for name in _TRANSFORMER_MODULES),
        *(f"mtf_model.layers.{n}" for n in ("learning_rate_schedules", "optimize", "options")),
        "t5.data.preprocessors",
    }
)
_UTILS = selectors.RUN.rpartition(".")[0]
_FUNCTIONS = frozenset(
    {
        *("gin.constant", "gin.macro", "gin.singleton"),
        *(
            f"{_UTILS}.{name}"
            for name in ("flexible_ckpt_init_mapping", "variable_filter_max_size")
        ),
        *(f"t5.data.utils.{name}" for name in ("rate_num_examples", "rate_unsupervised")),
        selectors.TPU_MESH_SHAPE,
    }
)
# Their parameters are read for a run, but the config may not call them.
_OPTIONS = frozenset(
    {
        *selectors.OF_SETTINGS,
        *(selectors.TRAIN_DATASET, selectors.EVAL_DATASET),
        *(f"{_UTILS}.{n}" for n in ("init_checkpoint_variable_mapping", "should_load_variable")),
        f"{_UTILS}.serialize_num_microbatches",
        *(f"mesh_tensorflow.beam_search.{name}" for name in ("beam_search", "greedy_decode")),
        "mesh_tensorflow.ops.rewrite_stack_variables",
        "mesh_tensorflow.simd_mesh_impl.SimdMeshImpl",
    }
)


def may_import(module: str) -> bool:
    homes = (selector.rpartition(".")[0] for selector in _OPTIONS)
    return module in {*_MODULES, *homes, "mtf_model.layers"}


def may_call(selector: str) -> bool:
    """Whether a config may refer to the configurable with this complete selector, as `@name`."""
    if selector in (selectors.DECODE, selectors.SAMPLE):
        return False
    is_the_users = selector.partition(".")[0] not in _LIBRARIES
    return is_the_users or selector.rpartition(".")[0] in _MODULES or selector in _FUNCTIONS


def may_bind(selector: str) -> bool:
    return may_call(selector) or selector in _OPTIONS
