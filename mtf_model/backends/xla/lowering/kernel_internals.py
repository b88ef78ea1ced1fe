"""The forward and backward halves of JAX's fused attention kernels.

JAX offers each only as one function with a custom gradient. A Mesh TensorFlow graph has its
backward pass as a separate operation, which that function could serve only by running the forward
pass again. cuDNN's function also needs cuDNN to be installed, even to lower a program.

Arrays are [batch, heads, length, channels]. A bias is [batch, heads, queries, keys], and for cuDNN
may have one head. Nothing is scaled.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

PALLAS_MULTIPLE, CUDNN_MULTIPLE = 128, 2
_LARGEST_PALLAS_BLOCK = 512
CUDNN_CALLS = [
    jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmha{bias}Softmax{direction}")
    for bias in ("", "ScaleBias")
    for direction in ("", "Backward")
]


def pallas_forward(q: Any, k: Any, v: Any, bias: Any, segments: Any, is_causal: bool) -> Any:
    """Returns the attention and each query's log-sum-exp. `segments` is two [batch, length]."""
    kernels = _pallas()
    ids, blocks = kernels.SegmentIds(*segments), _blocks(q, k)
    y, total, top = kernels._flash_attention(
        q, k, v, bias, ids, True, is_causal, 1.0, blocks, False
    )
    return y, top + jnp.log(total)


def pallas_backward(
    dy: Any, y: Any, log_sum: Any, q: Any, k: Any, v: Any, bias: Any, segments: Any, is_causal: bool
) -> Any:
    """Returns the gradients of `q`, `k`, `v` and `bias`."""
    kernels = _pallas()
    # The kernel computes exp(logits - max) / sum, so we pass the log-sum-exp as max, and 1 as sum.
    kept = (q, k, v, bias, kernels.SegmentIds(*segments), y, jnp.ones_like(log_sum), log_sum)
    return kernels._flash_attention_bwd(False, is_causal, 1.0, _blocks(q, k), False, kept, dy)[:4]


def _pallas() -> Any:
    from jax.experimental.pallas.ops.tpu import flash_attention  # It is slow to import.

    return flash_attention


def _blocks(q: Any, k: Any) -> Any:
    queries, keys = (math.gcd(x.shape[2], _LARGEST_PALLAS_BLOCK) for x in (q, k))
    of_queries = ("block_q", "block_q_major_dkv", "block_q_dkv", "block_q_dq")
    of_keys = (f"block_k{part}{end}" for part in ("", "_major") for end in ("", "_dkv", "_dq"))
    sizes = {**dict.fromkeys(of_queries, queries), **dict.fromkeys(of_keys, keys)}
    return _pallas().BlockSizes(block_b=1, **sizes)


def cudnn_forward(q: Any, k: Any, v: Any, bias: Any, is_causal: bool) -> Any:
    """Returns the attention and each query's log-sum-exp."""
    options = _cudnn_options(bias is not None, False, is_causal)
    operands = _cudnn_operands(q, k, v, bias)
    return _cudnn_primitive("fwd").bind(*operands, is_training=True, **options)


def cudnn_backward(
    dy: Any, y: Any, log_sum: Any, q: Any, k: Any, v: Any, bias: Any, is_causal: bool, learns: bool
) -> Any:
    """Returns the gradients of `q`, `k` and `v`, and with `learns` that of `bias` too."""
    options = _cudnn_options(bias is not None, learns, is_causal)
    operands = _cudnn_operands(q, k, v, bias)
    return _cudnn_primitive("bwd").bind(*operands, log_sum, y, dy, **options)


def _cudnn() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


@functools.cache
def _cudnn_primitive(direction: str) -> Any:
    """Returns a copy of JAX's cuDNN primitive that can be lowered without real devices.

    JAX's own needs devices for its custom partitioning, which we replace with `shard_map`.
    """
    primitive, prefix = core.Primitive(f"cudnn_attention_{direction}"), "_dot_product_attention"
    primitive.multiple_results = True
    primitive.def_abstract_eval(getattr(_cudnn(), f"{prefix}_{direction}_abstract"))
    lowering = getattr(_cudnn(), f"{prefix}_{direction}_cuda_lowering")
    mlir.register_lowering(primitive, lowering, platform="cuda")
    return primitive


def _cudnn_operands(q: Any, k: Any, v: Any, bias: Any) -> list[Any]:
    """The last six are the queries' and the keys' lengths, offsets and page tables."""
    unused = jnp.zeros(0, q.dtype)
    return [q, k, v, unused if bias is None else bias, *[unused] * 6]


def _cudnn_options(has_bias: bool, learns: bool, is_causal: bool) -> dict[str, Any]:
    masks = _cudnn().MaskType
    return {
        "scale": 1.0,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (has_bias, learns),
        "mask_type": masks.CAUSAL if is_causal else masks.NO_MASK,
        "layout": _cudnn().AttentionLayout.BNTH.value,
        **dict.fromkeys(("sliding_window_length", "score_mod_name", "score_mod_jaxpr")),
    }
