"""Attention a block at a time, with an online softmax (Dao et al., 2022), forward and backward.

Only one block of logits exists at once. The backward pass forms each again from the queries, the
keys and each query's log-sum-exp.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat.mesh_graph import FusedProducts
from mtf_model.layers.visibility import Visibility

_HIDDEN = -1e9


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    length: Any,
    memory_length: Any,
    channels: Any,
    visibility: Visibility,
    block: int = 256,
    whole_keys: bool = False,
) -> Any:
    """Returns `softmax(q k + bias) v`, in the shape of `q`. Any scaling belongs in `q`.

    Args:
        q: [..., length, ..., channels].
        k: [..., memory_length, ..., channels]. It may lack other dimensions of `q`.
        v: The same.
        length: The queries' dimension.
        memory_length: The keys' dimension.
        channels: The dimension that queries and keys are multiplied over.
        visibility: The masks and the bias.
        block: The queries, and the keys, that are taken at once.
        whole_keys: Whether each block of queries takes all keys at once: chunked attention.
    """
    rows = (q.shape - length - channels).dims
    query_block = min(block, length.size)
    keys_at_once = memory_length.size if whole_keys else min(block, memory_length.size)
    tiling = _Tiling(
        query_block,
        _blocks_in(keys_at_once, query_block) * query_block,
        length.size,
        memory_length.size,
        visibility.is_causal,
    )
    zero = mtf.zeros(q.mesh, [], tf.int32)
    marks = [*(visibility.segments or (zero, zero)), *(visibility.priorities or (zero, zero))]
    inputs = [
        mtf.broadcast(q, [*rows, length, channels]),
        *(mtf.broadcast(x, [*rows, memory_length, channels]) for x in (k, v)),
        *(
            mtf.broadcast(m, [*rows, d])
            for m, d in zip(marks, [length, memory_length] * 2, strict=True)
        ),
    ]
    if visibility.bias:
        distances = tiling.distances(q.mesh)
        bias = mtf.to_float(visibility.bias(distances))
        inputs.append(mtf.broadcast(bias, [*rows, *distances.shape]))
    return mtf.transpose(FlashAttention(inputs, tiling).outputs[0], q.shape)


class FlashAttention(FusedProducts):
    """Its outputs are the attention's, and each query's log-sum-exp."""

    def __init__(self, inputs: list[Any], tiling: "_Tiling") -> None:
        q = inputs[0]
        shapes, dtypes = [q.shape, mtf.Shape(q.shape.dims[:-1])], [q.dtype, tf.float32]
        splittable, flops = q.shape.dims[:-2], 4 * q.size * tiling.keys
        super().__init__(
            tiling.forward, inputs, shapes, dtypes, splittable, name="flash", flops=flops
        )
        self.tiling = tiling

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        floats = [x for x in self.inputs if x.dtype.is_floating]
        backward = FusedProducts(
            self.tiling.backward,
            [grad_ys[0], *self.outputs, *self.inputs],
            [x.shape for x in floats],
            [x.dtype for x in floats],
            floats[0].shape.dims[:-2],
            name="flash_gradient",
            flops=self.flops * 5 // 2,
        )
        gradients = iter(backward.outputs)
        return [next(gradients) if x.dtype.is_floating else None for x in self.inputs]


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """The loops over blocks, on one device's slices. `key_block` is a multiple of `query_block`."""

    query_block: int
    key_block: int
    queries: int
    keys: int
    is_causal: bool

    @property
    def query_blocks(self) -> int:
        return _blocks_in(self.queries, self.query_block)

    @property
    def key_blocks(self) -> int:
        return _blocks_in(self.keys, self.key_block)

    def distances(self, mesh: Any) -> Any:
        """Returns the distance along each diagonal of a block, for each offset between blocks."""
        offsets = mtf.Dimension("offsets", self._offset(0, self.key_blocks - 1) + 1)
        diagonals = mtf.Dimension("diagonals", self.query_block + self.key_block - 1)
        offset = (mtf.range(mesh, offsets, tf.int32) - self.query_blocks + 1) * self.query_block
        diagonal = mtf.range(mesh, diagonals, tf.int32) - self.query_block + 1
        return mtf.add(offset, diagonal, output_shape=[offsets, diagonals])

    def forward(self, *inputs: Any) -> tuple[Any, Any]:
        q, _, v, logits_of = self._blocked(*inputs)

        def query_step(i: Any, outputs: Any, log_sums: Any) -> tuple[Any, Any]:
            def key_step(j: Any, top: Any, total: Any, mixed: Any) -> tuple[Any, Any, Any]:
                logits = logits_of(i, j)
                new_top = tf.maximum(top, tf.reduce_max(logits, -1, keepdims=True))
                weights, fading = tf.exp(logits - new_top), tf.exp(top - new_top)
                added = _product(tf.cast(weights, v.dtype), tf.gather(v, j))
                new_total = total * fading + tf.reduce_sum(weights, -1, keepdims=True)
                return new_top, new_total, mixed * fading + added

            nothing = tf.zeros([*q.shape[1:-1], 1])
            start = (nothing + 2 * _HIDDEN, nothing, tf.zeros(q.shape[1:]))
            top, total, mixed = _loop(self._key_blocks_for(i), key_step, start)
            return _added(outputs, i, mixed / total), _added(log_sums, i, top + tf.log(total))

        start = (tf.zeros_like(q), tf.zeros([*q.shape[:-1], 1]))
        outputs, log_sums = _loop(self.query_blocks, query_step, start)
        return _joined(outputs, self.queries), _joined(log_sums, self.queries)[..., 0]

    def backward(self, dy: Any, y: Any, log_sum: Any, *inputs: Any) -> tuple[Any, ...]:
        q, k, v, logits_of = self._blocked(*inputs)
        strips = [_to_front(bias, -2) for bias in inputs[7:]]
        expected = tf.reduce_sum(tf.cast(dy, tf.float32) * tf.cast(y, tf.float32), -1)
        dy, expected, log_sum = (
            _split(x, self.query_block) for x in (dy, expected[..., None], log_sum[..., None])
        )

        def query_step(i: Any, dq: Any, *others: Any) -> tuple[Any, ...]:
            q_i, dy_i = tf.gather(q, i), tf.gather(dy, i)

            def key_step(j: Any, dq_i: Any, dk: Any, dv: Any, *dbias: Any) -> tuple[Any, ...]:
                weights = tf.exp(tf.minimum(logits_of(i, j) - tf.gather(log_sum, i), 0.0))
                dweights = _product(dy_i, tf.gather(v, j), transpose_b=True)
                dlogits = weights * (dweights - tf.gather(expected, i))
                narrow = tf.cast(dlogits, q.dtype)
                return (
                    dq_i + _product(narrow, tf.gather(k, j)),
                    _added(dk, j, _product(narrow, q_i, transpose_a=True)),
                    _added(dv, j, _product(tf.cast(weights, v.dtype), dy_i, transpose_a=True)),
                    *(_added(d, self._offset(i, j), _diagonal_sums(dlogits)) for d in dbias),
                )

            dq_i, *rest = _loop(self._key_blocks_for(i), key_step, (tf.zeros(q_i.shape), *others))
            return _added(dq, i, dq_i), *rest

        start = (tf.zeros_like(q), *(tf.zeros(x.shape) for x in (k, v, *strips)))
        dq, dk, dv, *dbias = _loop(self.query_blocks, query_step, start)
        return (
            _joined(dq, self.queries),
            *(tf.cast(_joined(d, self.keys), v.dtype) for d in (dk, dv)),
            *(_from_front(d, -2) for d in dbias),
        )

    def _blocked(self, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, Any, Any, Any]:
        """Returns q, k and v with blocks as their first axis, and the logits of two blocks."""
        sizes = [self.query_block, self.key_block] * 2
        # Keys that only fill the last block are in no query's segment.
        segment, key_segment, read, write = (
            _split(mark[..., None], size, filler)
            for mark, size, filler in zip(rest, sizes, (0, -1, 0, 0), strict=False)
        )
        q, k, v = _split(q, sizes[0]), _split(k, sizes[1]), _split(v, sizes[1])
        strips = [_to_front(bias, -2) for bias in rest[4:]]

        def logits_of(i: Any, j: Any) -> Any:
            wide = (tf.cast(tf.gather(x, n), tf.float32) for x, n in ((q, i), (k, j)))
            logits = tf.matmul(*wide, transpose_b=True)
            for strip in strips:
                logits += _toeplitz(tf.gather(strip, self._offset(i, j)), self.query_block)
            keys = [tf.linalg.matrix_transpose(tf.gather(m, j)) for m in (key_segment, write)]
            visible = tf.equal(tf.gather(segment, i), keys[0]) & (tf.gather(read, i) >= keys[1])
            return tf.where_v2(visible, logits, _HIDDEN)

        return q, k, v, logits_of

    def _offset(self, i: Any, j: Any) -> Any:
        return j * (self.key_block // self.query_block) - i + self.query_blocks - 1

    def _key_blocks_for(self, i: Any) -> Any:
        return i * self.query_block // self.key_block + 1 if self.is_causal else self.key_blocks


def _blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def _loop(count: Any, step: Callable[..., tuple[Any, ...]], state: tuple[Any, ...]) -> Any:
    return tf.while_loop(
        lambda n, *_: n < count,
        lambda n, *carried: (n + 1, *step(n, *carried)),
        (0, *state),
        parallel_iterations=1,
        back_prop=False,
    )[1:]


def _product(a: Any, b: Any, **transposes: bool) -> Any:
    return tf.cast(tf.matmul(a, b, **transposes), tf.float32)


def _added(blocks: Any, index: Any, block: Any) -> Any:
    return tf.tensor_scatter_nd_add(blocks, [[index]], tf.cast(block, blocks.dtype)[None])


def _to_front(x: Any, axis: int) -> Any:
    order = list(range(x.shape.rank))
    return tf.transpose(x, [order.pop(axis), *order])


def _from_front(x: Any, axis: int) -> Any:
    order = list(range(1, x.shape.rank))
    order.insert(x.shape.rank + axis, 0)
    return tf.transpose(x, order)


def _padded(x: Any, axis: int, before: int, after: int, filler: int = 0) -> Any:
    paddings = [[0, 0]] * x.shape.rank
    paddings[axis] = [before, after]
    return tf.pad(x, paddings, constant_values=filler)


def _split(x: Any, block: int, filler: int = 0) -> Any:
    """Turns [..., length, channels] into [blocks, ..., block, channels]."""
    *rows, length, channels = x.shape.as_list()
    filled = _padded(x, -2, 0, -length % block, filler)
    return _to_front(tf.reshape(filled, [*rows, _blocks_in(length, block), block, channels]), -3)


def _joined(blocks: Any, length: int) -> Any:
    count, *rows, block, channels = blocks.shape.as_list()
    in_order = _from_front(blocks, -3)
    return tf.reshape(in_order, [*rows, count * block, channels])[..., :length, :]


def _toeplitz(diagonals: Any, height: int) -> Any:
    """Returns the matrix whose [r, c] is `diagonals[c - r + height - 1]`, with no gather.

    Rows that are laid end to end and read back one place shorter each begin one place later.
    """
    *rows, width = diagonals.shape.as_list()
    repeated = tf.broadcast_to(
        _padded(diagonals, -1, 0, 1)[..., None, :], [*rows, height, width + 1]
    )
    flat = tf.reshape(repeated, [*rows, height * (width + 1)])[..., : height * width]
    return tf.reshape(flat, [*rows, height, width])[..., height - 1 :]


def _diagonal_sums(matrix: Any) -> Any:
    """Is the transpose of `_toeplitz`."""
    *rows, height, columns = matrix.shape.as_list()
    width = height + columns - 1
    flat = tf.reshape(_padded(matrix, -1, height - 1, 0), [*rows, height * width])
    aligned = tf.reshape(_padded(flat, -1, 0, height), [*rows, height, width + 1])
    return tf.reduce_sum(aligned, -2)[..., :width]
