"""Products of bfloat16 on a CPU.

XLA uses the processor's own bfloat16 instructions for every layout only if the result is float32.
"""

from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.compat import xla_markers


def einsum(equation: str, *operands: Any) -> Any:
    """Is `tf.einsum`."""
    inputs, output = equation.split("->")
    names = inputs.split(",")
    is_plain = len(names) == 2 and set(names[0]) ^ set(names[1]) <= set(output)
    if not is_plain or operands[0].dtype != tf.bfloat16:
        return tf.einsum(equation, *operands)
    # The operand that gives the output its last dimension goes on the right.
    (left, a), (right, b) = sorted(
        zip(names, operands, strict=True), key=lambda x: output[-1:] in x[0]
    )
    shared = [name for name in left if name in right]
    summed, batch = (
        [name for name in shared if (name in output) == kept] for kept in (False, True)
    )
    axes = [
        [[side.index(name) for name in kind] for side in (left, right)] for kind in (summed, batch)
    ]
    product = xla_markers.float32_product(a, b, *axes)
    order = [*batch, *(name for name in left + right if name not in shared)]
    return tf.cast(tf.transpose(product, [order.index(name) for name in output]), a.dtype)
