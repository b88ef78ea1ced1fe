"""Flash attention's two passes on one device, through Pallas's kernel or cuDNN's.

Both functions take and return what those of `layers/flash.py` do, with [batch, heads] as the
leading dimensions. The segments and the priorities must be the same for all heads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mtf_model.compat import attention_kernels
from mtf_model.layers.flash import Tiling, toeplitz
from mtf_model.plan.attention import PALLAS
from mtf_model.runtime.xla.lowering.jax_arrays import JaxArrays

# float16 can hold this. A larger one would also round away the log-sum-exp of a query that sees no
# key, and its weights in the backward pass could then overflow.
_HIDDEN = -(2.0**15)


def forward(kernel: str, tiling: Tiling, *inputs: Any) -> Sequence[Any]:
    operands = _Operands(kernel, tiling, *inputs)
    if kernel == PALLAS:
        found = attention_kernels.pallas_forward(*operands.all, operands.segments, tiling.is_causal)
    else:
        found = attention_kernels.cudnn_forward(*operands.all, tiling.is_causal)
    return [x[:, :, : tiling.queries] for x in found]


def backward(kernel: str, tiling: Tiling, dy: Any, y: Any, log_sum: Any, *inputs: Any) -> list[Any]:
    operands = _Operands(kernel, tiling, *inputs)
    given = (operands.padded(dy), operands.padded(y), operands.padded(log_sum), *operands.all)
    if kernel == PALLAS:
        found = attention_kernels.pallas_backward(*given, operands.segments, tiling.is_causal)
    else:
        found = attention_kernels.cudnn_backward(*given, tiling.is_causal, tiling.shape.has_bias)
    lengths = (tiling.queries, tiling.keys, tiling.keys)
    gradients = [x[:, :, :length] for x, length in zip(found, lengths, strict=False)]
    if tiling.shape.has_bias:
        _, pull_back = jax.vjp(operands.matrix_of, inputs[-1])
        gradients += pull_back(found[3].astype(jnp.float32))
    return gradients


class _Operands:
    """A kernel's operands, padded to the lengths that it takes.

    Attributes:
        all: The queries, the keys, the values, and a matrix to add to the logits or else None.
        segments: The queries' and the keys', [batch, length]. Keys that only pad have -1.
    """

    def __init__(self, kernel: str, tiling: Tiling, q: Any, k: Any, v: Any, *rest: Any) -> None:
        self._tiling, shape = tiling, tiling.shape
        self._multiple = (
            attention_kernels.PALLAS_MULTIPLE
            if kernel == PALLAS
            else attention_kernels.CUDNN_MULTIPLE
        )
        segment, key_segment, read, write = (
            self.padded(mark[:, :1], filler)
            for mark, filler in zip(rest, (0, -1, 0, 0), strict=False)
        )
        self.segments = (segment[:, 0], key_segment[:, 0])
        masks = [read[..., None] >= write[:, :, None]] if shape.has_priorities else []
        if kernel != PALLAS and (shape.has_segments or shape.keys % self._multiple):
            masks.append(segment[..., None] == key_segment[:, :, None])

        matrix = jnp.maximum(self.matrix_of(rest[4]), _HIDDEN) if shape.has_bias else None
        for mask in masks:
            matrix = jnp.where(mask, 0.0 if matrix is None else matrix, _HIDDEN)
        if matrix is not None:
            heads = q.shape[1] if kernel == PALLAS else matrix.shape[1]
            matrix = jnp.broadcast_to(matrix.astype(q.dtype), (len(q), heads, *matrix.shape[2:]))
        self.all = (self.padded(q), self.padded(k), self.padded(v), matrix)

    def padded(self, x: Any, filler: int = 0, axis: int = 2) -> Any:
        paddings = [
            (0, -size % self._multiple if n == axis else 0) for n, size in enumerate(x.shape)
        ]
        return JaxArrays.pad(x, paddings, filler)

    def matrix_of(self, strips: Any) -> Any:
        """Returns a bias as [batch, heads, queries, keys], padded."""
        by_distance = strips.reshape(*strips.shape[:2], -1)[..., self._tiling.places_of_distances()]
        matrix = toeplitz(JaxArrays, by_distance, self._tiling.queries)
        return self.padded(self.padded(matrix), axis=3)
