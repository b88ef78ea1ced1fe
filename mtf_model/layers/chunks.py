"""Applies a position-wise function to a sequence in chunks, so that activations need less memory.

The forward pass is a loop over the chunks. `mtf.while_loop` has no gradient, so the loop is an
operation of ours. Its backward pass is a second loop, which recomputes each chunk's activations and
then backpropagates through them. Only one chunk's activations exist at any time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Marker


def map_chunks(function: Callable[..., Any], x: Any, dim: Any, size: int, *ids: Any) -> Any:
    """Returns `function(x, *ids)`, computed on `size` positions of the dimension `dim` at a time.

    `function` must treat each position independently and in the same way, as a feed-forward layer
    does. Whatever it builds without reading its argument, such as variables or a dropout mask that
    is shared along `dim`, is built once, outside the loop. `ids` are integer tensors with `dim`.
    """
    graph, part = x.graph, mtf.Dimension(dim.name, min(size, dim.size))
    chunks = mtf.Dimension("chunks", -(-dim.size // part.size))
    whole = mtf.Dimension(dim.name, chunks.size * part.size)

    def in_chunks(tensor: Any) -> Any:
        """Pads [..., dim, ...] to a whole number of chunks, as [chunks, ..., part, ...].

        A chunk's positions are evenly spaced, so that a sequence axis splits each chunk alike.
        """
        padded = mtf.pad(tensor, [0, whole.size - dim.size], dim.name)
        split = mtf.replace_dimensions(padded, whole, [part, chunks])
        return mtf.transpose(split, [chunks, *(split.shape - chunks)])

    splits = [in_chunks(tensor) for tensor in (x, *ids)]

    # The function is built once, on a placeholder. Its operations that depend on the chunk form
    # the loop's body, and the other tensors that they read become inputs of the loop.
    chunk = [_placeholder(split, without=chunks) for split in splits]
    result, operations = mesh_internals.apart(graph, lambda: function(*chunk))
    body = mesh_internals.downstream(operations, chunk)
    graph.operations.extend(operation for operation in operations if operation not in body)
    shared = [tensor for tensor in mesh_internals.read_from_outside(body) if tensor not in chunk]
    stand_ins = [_placeholder(tensor) for tensor in shared]
    mesh_internals.rewire(body, dict(zip(shared, stand_ins, strict=True)))

    (output,) = _Loop([*splits, *shared], [*chunk, *stand_ins], body, [result], chunks).outputs
    output = mtf.transpose(output, mtf.replace_dimensions(result.shape, part, [part, chunks]))
    return mtf.slice(mtf.replace_dimensions(output, [part, chunks], whole), 0, dim.size, dim.name)


def _placeholder(like: Any, without: Any = None) -> Any:
    """Returns a tensor outside the graph, for a loop to feed. It lacks the dimension `without`."""
    shape = like.shape - without if without else like.shape
    return mesh_internals.apart(like.graph, lambda: mtf.zeros(like.mesh, shape, like.dtype))[0]


class _Loop(mesh_internals.FixedLoop):
    """The loop over chunks, with its gradient and its lowering to TensorFlow."""

    def __init__(
        self,
        inputs: list[Any],
        placeholders: Sequence[Any],
        body: Sequence[Any],
        results: Sequence[Any],
        chunks: Any,
    ) -> None:
        stacked, *summed = results
        types = [(mtf.Shape([chunks, *stacked.shape]), stacked.dtype)]
        super().__init__(inputs, types + [(x.shape, x.dtype) for x in summed], "chunks")
        self.placeholders, self.body, self.results = placeholders, body, results
        self.chunks, self.repeats = chunks, chunks.size

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        """Adds a second loop, whose body is a copy of this one's followed by its gradient."""
        (dy,) = grad_ys
        dy_chunk = _placeholder(dy, without=self.chunks)

        def backward() -> Any:
            clones, clone_of = self.graph.clone_operations(self.body, {})
            return mtf.gradients([clone_of[self.results[0]]], self.placeholders, [dy_chunk], clones)

        gradients, body = mesh_internals.apart(self.graph, backward)
        found = [gradient for gradient in gradients if gradient is not None]
        needed = mesh_internals.needed_for([gradient.operation for gradient in found])
        body = [operation for operation in body if operation in needed]
        loop = _Loop([*self.inputs, dy], [*self.placeholders, dy_chunk], body, found, self.chunks)
        outputs = iter(loop.outputs)
        return [gradient and next(outputs) for gradient in gradients]

    def lower(self, lowering: Any) -> None:
        """Lowers to a `tf.while_loop` that carries the stacked result and the float32 sums."""
        mesh = lowering.mesh_impl(self)
        values = [lowering.tensors[tensor].to_laid_out_tensor() for tensor in self.inputs]

        def step(index: Any, stacked: list[Any], *sums: list[Any]) -> list[Any]:
            for placeholder, tensor, value in zip(
                self.placeholders, self.inputs, values, strict=True
            ):
                if self.chunks in tensor.shape.dims:
                    value = mesh.slicewise(tf.gather, value, index)
                lowering.tensors[placeholder] = value
            for operation in self.body:
                operation.lower(lowering)
            first, *others = (lowering.tensors[result] for result in self.results)
            updated = [mesh.slicewise(_stored, mesh.LaidOutTensor(stacked), index, first)]
            for total, part in zip(sums, others, strict=True):
                updated.append(mesh.slicewise(_summed, mesh.LaidOutTensor(total), part))
            return [index + 1, *(value.tensor_list for value in updated)]

        dtypes = [self.outputs[0].dtype, *[tf.float32] * (len(self.outputs) - 1)]
        zeros = [
            mesh.slicewise(tf.zeros, tuple(mesh.slice_shape(output.shape)), dtype).tensor_list
            for output, dtype in zip(self.outputs, dtypes, strict=True)
        ]
        _, *finals = tf.while_loop(
            lambda index, *_: index < self.chunks.size,
            step,
            [0, *zeros],
            parallel_iterations=1,
            back_prop=False,
        )
        for output, final in zip(self.outputs, finals, strict=True):
            value = mesh.slicewise(tf.cast, mesh.LaidOutTensor(final), output.dtype)
            lowering.set_tensor_lowering(output, value)


def _stored(stacked: Any, index: Any, chunk: Any) -> Any:
    return tf.tensor_scatter_nd_update(stacked, [[index]], chunk[None])


def _summed(total: Any, part: Any) -> Any:
    return total + tf.cast(part, tf.float32)


class ChunkedLogits(Marker):
    """Chunked cross-entropy: the whole logits are computed only if more than the loss reads them.

    Cross-entropy needs only three numbers from each position's logits. A loop over chunks computes
    those, and its gradient is a second loop that projects each chunk again.

    Attributes:
        log_sum: Each position's log-sum-exp, float32 [batch, length].
        of_target: Its target's logit.
        total: The sum of its logits, over the tokens that label smoothing spreads to.
    """

    def __init__(
        self, project: Callable[[Any], Any], hidden: Any, targets: Any, size: int, is_real: Any
    ) -> None:
        """`project` turns `hidden`, or a chunk of it, into logits. `is_real` is float32 [vocab]."""
        kinds = mtf.Dimension("statistics", 3)

        def statistics(chunk: Any, wanted: Any) -> Any:
            logits = mtf.to_float(project(chunk))
            vocab = logits.shape.dims[-1]
            is_target = mtf.one_hot(mtf.maximum(wanted, 0), vocab, dtype=tf.float32)
            sums = (mtf.reduce_sum(logits * x, reduced_dim=vocab) for x in (is_target, is_real))
            return mtf.stack([mtf.reduce_logsumexp(logits, vocab), *sums], kinds.name)

        whole = project(hidden)  # It comes first, since it makes the variables.
        found = map_chunks(statistics, hidden, targets.shape.dims[-1], size, targets)
        self.log_sum, self.of_target, self.total = (
            mtf.reshape(mtf.slice(found, n, 1, kinds.name), found.shape - kinds) for n in range(3)
        )
        super().__init__([whole])
