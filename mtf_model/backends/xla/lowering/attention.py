"""The rule for flash attention and its gradient: fused kernels, and sequence parallelism.

Outside attention, each device on the `sequence` axis has a slice of the length. Attention needs the
whole length, and treats each head apart. So an all-to-all gives each device the whole length of a
few heads, and a second one takes the results back (Jacobs et al., 2023, DeepSpeed Ulysses). The
devices get equal work even under a causal mask, and can use any kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mtf_model.backends.xla.lowering import kernel_internals
from mtf_model.backends.xla.lowering.jax_arrays import JaxArrays
from mtf_model.backends.xla.lowering.nodes import Call, Type, Value
from mtf_model.backends.xla.lowering.translation import Translation
from mtf_model.layers import flash
from mtf_model.layers.flash import FlashGradient, Tiling, toeplitz
from mtf_model.layers.hardware import PALLAS
from mtf_model.parallel.mesh import SEQUENCE, Mesh

# The bias of a masked logit. float16 can hold it. A larger one would also round away the
# log-sum-exp of a query that sees no key, whose weights could then overflow in the backward pass.
_HIDDEN = -(2.0**15)


def forward(kernel: str, tiling: Tiling, *inputs: Any) -> Sequence[Any]:
    """Runs a fused kernel, with the inputs and the results of the loop in `layers/flash.py`.

    The leading dimensions are [batch, heads]. All heads must have the same segments and priorities.
    """
    operands = _Operands(kernel, tiling, *inputs)
    if kernel == PALLAS:
        found = kernel_internals.pallas_forward(*operands.all, operands.segments, tiling.is_causal)
    else:
        found = kernel_internals.cudnn_forward(*operands.all, tiling.is_causal)
    return [x[:, :, : tiling.queries] for x in found]


def backward(kernel: str, tiling: Tiling, dy: Any, y: Any, log_sum: Any, *inputs: Any) -> list[Any]:
    """Returns the gradients of `forward`'s float inputs."""
    operands = _Operands(kernel, tiling, *inputs)
    given = (operands.padded(dy), operands.padded(y), operands.padded(log_sum), *operands.all)
    if kernel == PALLAS:
        found = kernel_internals.pallas_backward(*given, operands.segments, tiling.is_causal)
    else:
        found = kernel_internals.cudnn_backward(*given, tiling.is_causal, tiling.shape.has_bias)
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
            kernel_internals.PALLAS_MULTIPLE
            if kernel == PALLAS
            else kernel_internals.CUDNN_MULTIPLE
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


def kernel_for(tiling: Tiling, platform: str) -> str | None:
    return tiling.shape.fused_kernel(platform) if tiling.may_fuse else None


def on_one_device(kernel: str | None, tiling: Tiling, is_gradient: bool) -> Callable[..., Any]:
    """Returns a pass of the operation's own loop, or of a fused kernel."""
    if kernel:
        function = backward if is_gradient else forward
        return functools.partial(function, kernel, tiling)
    return functools.partial(flash.backward if is_gradient else flash.forward, JaxArrays, tiling)


def flash_attention(translation: Translation, operation: Any) -> Sequence[Value]:
    target, tiling = translation.target, operation.tiling
    kernel = kernel_for(tiling, target.platform) if target.fuses else None
    settings = (target.mesh, kernel, tiling, isinstance(operation, FlashGradient))
    return translation.add(_attention, settings, operation.inputs, operation.outputs)


def _attention(
    call: Call, mesh: Mesh, kernel: str | None, tiling: Tiling, is_gradient: bool, *arrays: Any
) -> Any:
    function = on_one_device(kernel, tiling, is_gradient)
    if not kernel and not mesh.splits_sequences:
        return function(*arrays)  # XLA can partition the loop by itself.
    rank = len(call.inputs[0].dims) - 2
    ways = mesh.ways("length") if mesh.splits_sequences else 1

    def is_split(of: Type) -> bool:
        """Whether the dimension after the heads is a length, which the sequence axis divides."""
        name, size = of.dims[rank]
        return ways > 1 and name != "offsets" and size % ways == 0

    def spec(of: Type) -> jax.sharding.PartitionSpec:
        leading = mesh.split_of_tensor(of.dims[:rank])
        return jax.sharding.PartitionSpec(*leading, SEQUENCE if is_split(of) else None)

    def on_slices(*slices: Any) -> list[Any]:
        exchange = _Exchange(slices[0].shape[:rank], tiling.example_rank, ways)
        results = function(*map(exchange.there, slices, map(is_split, call.inputs)))
        return list(map(exchange.back, results, map(is_split, call.outputs)))

    if mesh.size == 1:
        return on_slices(*arrays)
    ins, outs = tuple(map(spec, call.inputs)), list(map(spec, call.outputs))
    return jax.shard_map(on_slices, in_specs=ins, out_specs=outs, check_vma=False)(*arrays)


class _Exchange:
    """Trades a device's slice of the length for a share of the heads, and back.

    The leading dimensions become [batch, heads]. If the devices do not divide the heads, each head
    of each row counts as a row of its own, and those are padded until they do.
    """

    def __init__(self, leading: Sequence[int], example_rank: int, ways: int) -> None:
        self._leading, self._ways = leading, ways
        batch, heads = math.prod(leading[:example_rank]), math.prod(leading[example_rank:])
        self._rows, self._axis = ((batch * heads, 1), 0) if heads % ways else ((batch, heads), 1)

    def there(self, x: Any, is_split: bool) -> Any:
        x, axis = x.reshape(*self._rows, *x.shape[len(self._leading) :]), self._axis
        if self._ways == 1:
            return x
        paddings = [(0, -size % self._ways if n == axis else 0) for n, size in enumerate(x.shape)]
        x = JaxArrays.pad(x, paddings, 0)
        if is_split:
            return lax.all_to_all(x, SEQUENCE, axis, 2, tiled=True)
        share = x.shape[axis] // self._ways
        return lax.dynamic_slice_in_dim(x, lax.axis_index(SEQUENCE) * share, share, axis)

    def back(self, x: Any, is_split: bool) -> Any:
        if is_split:
            x = lax.all_to_all(x, SEQUENCE, 2, self._axis, tiled=True)
        elif self._ways > 1:
            x = lax.all_gather(x, SEQUENCE, axis=self._axis, tiled=True)
        return x[: self._rows[0]].reshape(*self._leading, *x.shape[2:])
