"""Products in the forms that XLA's CPU kernels are quickest with."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf


def wide_product(left: Any, right: Any, flip_left: bool = False, flip_right: bool = False) -> Any:
    """Is `tf.matmul` with a 32-bit result, without which XLA widens narrow operands first."""
    wide = tf.float32 if left.dtype.is_floating else tf.int32
    return tf.raw_ops.BatchMatMulV3(x=left, y=right, Tout=wide, adj_x=flip_left, adj_y=flip_right)


def einsum(equation: str, *operands: Any) -> Any:
    """Is `tf.einsum`, and also lowers in a fiftieth of the time."""
    inputs, output = equation.split("->")
    names = inputs.split(",")
    is_plain = len(names) == 2 and set(names[0]) ^ set(names[1]) <= set(output)
    if not is_plain or operands[0].dtype not in (tf.float32, tf.bfloat16):
        return tf.einsum(equation, *operands)
    pairs = list(zip(names, operands, strict=True))
    size = {n: s for side, x in pairs for n, s in zip(side, x.shape.as_list(), strict=True)}
    # The operand that gives the output its last dimension goes on the right.
    (left, a), (right, b) = sorted(pairs, key=lambda pair: output[-1:] in pair[0])
    batch = [name for name in output if name in left and name in right]
    summed = [name for name in left if name not in output]

    def matrices(side: str, x: Any) -> tuple[Any, list[str], bool]:
        """Returns x as matrices, their other dimensions, and whether they are summed by row."""
        own = [name for name in side if name not in batch + summed]
        by_row = [name for name in side if name not in batch][-1:] == own[-1:]
        groups = [*([name] for name in batch), *((summed, own) if by_row else (own, summed))]
        x = _reordered(x, side, [name for group in groups for name in group])
        return tf.reshape(x, [math.prod(size[n] for n in group) for group in groups]), own, by_row

    (a, rows, flip_a), (b, columns, b_by_row) = matrices(left, a), matrices(right, b)
    order = [*batch, *rows, *columns]
    product = tf.reshape(wide_product(a, b, flip_a, not b_by_row), [size[name] for name in order])
    return tf.cast(_reordered(product, order, output), a.dtype)


def transposed(x: Any, axes: Sequence[int]) -> Any:
    """Is `tf.transpose`, with a result that XLA takes to be row-major.

    Otherwise all that follows inherits the permuted layout, and a product that reads it is given
    neither a narrow kernel nor one that transposes as it goes.
    """
    if list(axes) == sorted(axes):
        return x
    return tf.squeeze(tf.transpose(tf.expand_dims(x, -1), [len(axes), *axes]), 0)


def _reordered(x: Any, names: Sequence[str], wanted: Sequence[str]) -> Any:
    return transposed(x, [names.index(name) for name in wanted])
