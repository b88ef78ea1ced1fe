"""Activation recomputation, also called gradient checkpointing or rematerialization.

Activations are dropped after the forward pass and computed again in the backward pass.
`mtf.recompute_grad` can keep only a region's inputs, and a compiler may merge its two passes again.
Here a policy says what is kept and where, and an optimization barrier delays the recomputation
until the region's gradient arrives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.errors import UsageError, one_of
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Barrier, Marker, Resplit, ToDevice, ToHost
from mtf_model.layers.flash import FlashAttention
from mtf_model.layers.options import RECOMPUTATIONS, Layers


@dataclasses.dataclass(frozen=True)
class Recomputation:
    """What a region keeps for its backward pass.

    Attributes:
        policy: As `Layers.recompute`.
        split_as: The name of a dimension that the model axis splits. The last dimension of each
            saved input is renamed to it, so that each device keeps only a slice.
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
        """Returns whether the policy saves an operation's outputs for the backward pass."""
        if self.policy == "full":
            return False
        if isinstance(operation, FlashAttention):
            return self.policy == "minimal_flash"
        if not mesh_internals.is_matrix_product(operation) or mesh_internals.is_lookup(operation):
            return False
        left, right, output = (
            {*tensor.shape.dimension_names} - {"ensemble"}
            for tensor in (operation.inputs[0], operation.inputs[-1], *operation.outputs)
        )
        # A product with a weight has no dimension that both operands and the output share.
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
    """A span of the graph to recompute: the operations that are added from now until `close`."""

    def __init__(self, inputs: Sequence[Any], how: Recomputation) -> None:
        self._inputs, self._how = list(inputs), how
        self._graph = inputs[0].graph
        self._start = len(self._graph.operations)

    def close(self, outputs: Sequence[Any]) -> list[Any]:
        """Ends the region, and returns its outputs as tensors whose gradient recomputes it."""
        how = self._how
        body = [
            op for op in self._graph.operations[self._start :] if not isinstance(op, mtf.Variable)
        ]
        read = [t for t in mesh_internals.read_from_outside(body, outputs) if t.dtype.is_floating]
        activations = [t for t in read if not isinstance(t.operation, mtf.Variable)]
        kept = [
            t
            for op in mesh_internals.downstream(body, activations)
            if how.keeps(op)
            for t in op.outputs
        ]

        saved = {tensor: tensor for tensor in [*activations, *kept]}
        inputs = [tensor for tensor in dict.fromkeys(self._inputs) if tensor in saved]
        results = list(outputs)
        if split := [x for x in inputs if how.split_as not in (None, *x.shape.dimension_names)]:
            parts = [Resplit(x, x.shape.dims[-1], str(how.split_as)).outputs[0] for x in split]
            # Without the barrier, a compiler may delay the split and keep the whole tensor until
            # then.
            ordered = Barrier([*outputs, *parts]).outputs
            results = ordered[: len(outputs)]
            saved.update(zip(split, ordered[len(outputs) :], strict=True))
        offloaded = list(inputs) if how.offload_inputs else []
        if how.policy == "minimal_offloaded":
            offloaded += kept
        saved.update({tensor: ToHost([saved[tensor]]).outputs[0] for tensor in offloaded})
        return list(Recomputed(body, read, outputs, results, saved, offloaded).outputs)


class Recomputed(Marker):
    """An identity on a region's results, whose gradient recomputes the region.

    Its inputs are the results, then the tensors that the region reads, then the saved tensors.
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
        # If an outer region has cloned this operation, its inputs differ from `self.read`.
        count = len(self.outputs)
        read, stored = self.inputs[count:][: len(self.read)], self.inputs[count + len(self.read) :]
        arriving = list(dict.fromkeys(dy for dy in grad_ys if dy is not None))

        def backward() -> Any:
            clones, now = self.graph.clone_operations(
                self.region, dict(zip(self.read, read, strict=True))
            )
            ys = [now.get(y, y) for y in self.region_outputs]
            return now, mtf.gradients(ys, read, grad_ys, clones)

        (now, gradients), operations = mesh_internals.apart(self.graph, backward)
        # Recomputation stops at the saved tensors, so the operations behind them are dropped.
        saved = {now.get(t, t): (t, value) for t, value in zip(self.saved, stored, strict=True)}
        given = {*saved, *mesh_internals.read_from_outside(operations, arriving)}
        roots = [gradient.operation for gradient in gradients if gradient and gradient not in given]
        needed = mesh_internals.needed_for(roots, given)
        operations = [operation for operation in operations if operation in needed]
        used = list(dict.fromkeys(t for op in operations for t in op.inputs if t in saved))

        # The barrier ties the saved tensors to the gradient, so recomputation cannot start early.
        released = Barrier([*(saved[tensor][1] for tensor in used), *arriving]).outputs
        restored = dict(zip([*used, *arriving], released, strict=True))
        for tensor in used:
            if saved[tensor][0] in self.offloaded:
                restored[tensor] = ToDevice([restored[tensor]]).outputs[0]
            if restored[tensor].shape != tensor.shape:
                split, name = restored[tensor], tensor.shape.dims[-1].name
                restored[tensor] = Resplit(split, split.shape.dims[-1], name).outputs[0]
        mesh_internals.rewire(operations, restored)
        self.graph.operations.extend(operations)
        return [*[None] * count, *gradients, *[None] * len(stored)]
