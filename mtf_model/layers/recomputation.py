"""Drops activations after the forward pass, and computes them again in the backward pass.

`mtf.recompute_grad` keeps nothing but inputs, and a compiler may undo it. Here a policy says what
is kept and where, and a barrier holds the second pass back until its gradient arrives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat import mesh_graph
from mtf_model.errors import UsageError, one_of
from mtf_model.layers.compiler_hints import Barrier, Marker, Resplit, ToDevice, ToHost
from mtf_model.layers.flash import FlashAttention
from mtf_model.layers.options import RECOMPUTATIONS, Layers


@dataclasses.dataclass(frozen=True)
class Recomputation:
    """What a region keeps for its backward pass.

    Attributes:
        policy: As `Layers.recompute`.
        split_as: A dimension that the model axis splits. Saved inputs' last one takes its name.
        offload_inputs: Whether saved inputs wait in host memory.
    """

    policy: str = "full"
    split_as: str | None = None
    offload_inputs: bool = False

    def __post_init__(self) -> None:
        one_of("recompute", self.policy, RECOMPUTATIONS)

    @classmethod
    def of(cls, options: Layers, layout_rules: Sequence[tuple[str, str]]) -> "Recomputation":
        names = [name for name, axis in layout_rules if axis == "model"]
        if options.split_saved_inputs and not names:
            raise UsageError(
                "split_saved_inputs=True splits over the mesh axis 'model', which no layout rule "
                "names. Add a rule such as 'd_ff:model', or leave the option out."
            )
        split_as = min(names) if options.split_saved_inputs else None
        return cls(options.recompute, split_as, options.offload_saved_inputs)

    def keeps(self, operation: Any) -> bool:
        if self.policy == "full":
            return False
        if isinstance(operation, FlashAttention):
            return self.policy == "minimal_flash"
        if not mesh_graph.is_matrix_product(operation) or mesh_graph.is_lookup(operation):
            return False
        left, right, output = (
            {*tensor.shape.dimension_names} - {"ensemble"}
            for tensor in (operation.inputs[0], operation.inputs[-1], *operation.outputs)
        )
        mixes_values = "memory_length" in left & right - output
        return not (left & right & output) or (self.policy == "minimal_flash" and mixes_values)


def recompute(function: Callable[..., Any], inputs: Sequence[Any], policy: str = "full") -> Any:
    """Returns `function(*inputs)`, a tensor or a tuple, and keeps only what `policy` says."""
    if policy == "none":
        return function(*inputs)
    region = Region(inputs, Recomputation(policy))
    result = function(*inputs)
    return tuple(region.close(result)) if isinstance(result, tuple) else region.close([result])[0]


class Region:
    """The operations that are added to a graph from now until `close`."""

    def __init__(self, inputs: Sequence[Any], how: Recomputation) -> None:
        self._inputs, self._how = list(inputs), how
        self._graph = inputs[0].graph
        self._start = len(self._graph.operations)

    def close(self, outputs: Sequence[Any]) -> list[Any]:
        """Returns the outputs, as tensors whose gradients run the region again."""
        how = self._how
        body = [
            op for op in self._graph.operations[self._start :] if not isinstance(op, mtf.Variable)
        ]
        read = [t for t in mesh_graph.read_from_outside(body, outputs) if t.dtype.is_floating]
        activations = [t for t in read if not isinstance(t.operation, mtf.Variable)]
        kept = [
            t
            for op in mesh_graph.downstream(body, activations)
            if how.keeps(op)
            for t in op.outputs
        ]

        saved = {tensor: tensor for tensor in [*activations, *kept]}
        inputs = [tensor for tensor in dict.fromkeys(self._inputs) if tensor in saved]
        results = list(outputs)
        if split := [x for x in inputs if how.split_as not in (None, *x.shape.dimension_names)]:
            parts = [Resplit(x, x.shape.dims[-1], str(how.split_as)).outputs[0] for x in split]
            # Otherwise a compiler may put off the split, and hold the whole until then.
            ordered = Barrier([*outputs, *parts]).outputs
            results = ordered[: len(outputs)]
            saved.update(zip(split, ordered[len(outputs) :], strict=True))
        offloaded = inputs * how.offload_inputs + kept * (how.policy == "minimal_offloaded")
        saved.update({tensor: ToHost([saved[tensor]]).outputs[0] for tensor in offloaded})
        return list(Recomputed(body, read, outputs, results, saved, offloaded).outputs)


class Recomputed(Marker):
    """Passes on a region's results. Gradients go through it, and not through the region.

    Its inputs are the results, the tensors that the region reads, and what is saved.
    """

    def __init__(
        self,
        region: list[Any],
        read: list[Any],
        outputs: Sequence[Any],
        results: list[Any],
        saved: dict[Any, Any],
        offloaded: list[Any],
    ) -> None:
        super().__init__(results)
        self.add_inputs([*read, *saved.values()])
        self.region, self.read, self.region_outputs = region, read, list(outputs)
        self.saved, self.offloaded = list(saved), offloaded

    def lower(self, lowering: Any) -> None:
        for output, result in zip(self.outputs, self.inputs, strict=False):
            lowering.set_tensor_lowering(output, lowering.tensors[result])

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        # A clone of this operation, in an outer region, has other inputs than were first read.
        count = len(self.outputs)
        read, stored = self.inputs[count:][: len(self.read)], self.inputs[count + len(self.read) :]
        arriving = list(dict.fromkeys(dy for dy in grad_ys if dy is not None))

        def backward() -> Any:
            clones, now = self.graph.clone_operations(
                self.region, dict(zip(self.read, read, strict=True))
            )
            ys = [now.get(y, y) for y in self.region_outputs]
            return now, mtf.gradients(ys, read, grad_ys, clones)

        (now, gradients), operations = mesh_graph.apart(self.graph, backward)
        saved = {now.get(t, t): (t, value) for t, value in zip(self.saved, stored, strict=True)}
        given = {*saved, *mesh_graph.read_from_outside(operations, arriving)}
        roots = [gradient.operation for gradient in gradients if gradient and gradient not in given]
        needed = mesh_graph.needed_for(roots, given)
        operations = [operation for operation in operations if operation in needed]
        used = list(dict.fromkeys(t for op in operations for t in op.inputs if t in saved))

        released = Barrier([*(saved[tensor][1] for tensor in used), *arriving]).outputs
        restored = dict(zip([*used, *arriving], released, strict=True))
        for tensor in used:
            if saved[tensor][0] in self.offloaded:
                restored[tensor] = ToDevice([restored[tensor]]).outputs[0]
            if restored[tensor].shape != tensor.shape:
                split, name = restored[tensor], tensor.shape.dims[-1].name
                restored[tensor] = Resplit(split, split.shape.dims[-1], name).outputs[0]
        mesh_graph.rewire(operations, restored)
        self.graph.operations.extend(operations)
        return [*[None] * count, *gradients, *[None] * len(stored)]
