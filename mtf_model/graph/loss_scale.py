"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow.

The loss is multiplied by a scale before the backward pass, and the gradients are divided by it in
float32 afterwards. If a gradient overflows, the step's update is skipped and the scale is halved.
After 1,000 steps in a row without an overflow, the scale is doubled.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.graph.program import Built
from mtf_model.layers.kernels import elementwise
from mtf_model.plan.precision import Precision

_FIRST_SCALE, _LARGEST_SCALE = 2.0**15, 2.0**24
_GOOD_STEPS_TO_DOUBLE = 1000


class LossScale:
    """The scale and its count of good steps, as variables that are saved with the optimizer's."""

    def __init__(self, mesh: Any) -> None:
        self._scale, self._good_steps = (
            mtf.get_variable(
                mesh, name, [], initializer=tf.constant_initializer(first), trainable=False
            )
            for name, first in (("loss_slot_scale", _FIRST_SCALE), ("loss_slot_good_steps", 0.0))
        )

    @classmethod
    def of(cls, mesh: Any, precision: Precision) -> "LossScale | None":
        """Returns a loss scale, or None for a precision that needs none."""
        return cls(mesh) if precision.activations == "float16" else None

    def scaled(self, objective: Any) -> Any:
        return objective * self._scale

    def unscaled(self, gradients: Mapping[Any, Any]) -> dict[Any, Any]:
        return {v: g and mtf.to_float(g) / self._scale for v, g in gradients.items()}

    def guarded(self, step: Built) -> Built:
        """Returns the step with its updates skipped on an overflow, and the scale adjusted."""
        scale, norm = self._scale, step.outputs["gradient_norm"]
        is_finite = mtf.less(norm, math.inf)
        _apply_only_if(is_finite, step.updates, scale.graph)

        zero = mtf.zeros_like(scale)
        good_steps = _where(is_finite, self._good_steps + 1.0, zero)
        doubles = mtf.greater_equal(good_steps, _GOOD_STEPS_TO_DOUBLE)
        new_scale = _where(is_finite, _where(doubles, scale * 2.0, scale), scale * 0.5)
        assignments = [
            mtf.assign(scale, mtf.minimum(mtf.maximum(new_scale, 1.0), _LARGEST_SCALE)),
            mtf.assign(self._good_steps, _where(doubles, zero, good_steps)),
        ]
        # At a scale of 1, scaling is not the cause. The norm is then reported as it is, so that
        # training stops as it would in any other precision.
        is_skipped = mtf.logical_and(mtf.logical_not(is_finite), mtf.greater(scale, 1.0))
        outputs = {
            "gradient_norm": _where(is_skipped, mtf.zeros_like(norm), norm),
            "loss_scale": scale,
            "skipped": mtf.to_float(is_skipped),
        }
        return Built({**step.outputs, **outputs}, [*step.updates, *assignments])


def _apply_only_if(condition: Any, updates: Sequence[Any], graph: Any) -> None:
    """Rewires `mtf.Assign`s so that they change nothing unless a scalar condition is true."""
    for update in updates:
        graph.operations.remove(update)
        # An assignment gets the variable's old value, and an addition or subtraction gets zeros.
        no_change = [
            mtf.cast(variable.value, new.dtype)
            if update.assign_fn is mtf.assign_slice
            else mtf.zeros_like(new)
            for variable, new in zip(update.variables, update.inputs, strict=True)
        ]
        pairs = zip(update.inputs, no_change, strict=True)
        mesh_graph.rewire([update], {new: _where(condition, new, old) for new, old in pairs})
    # Operations are lowered in order, so the updates must follow their new inputs.
    graph.operations.extend(updates)


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects by a scalar condition. `mtf.where` multiplies, so it would pass on a NaN."""
    return elementwise(_select, [if_true, if_false, condition])


def _select(xp: Any, if_true: Any, if_false: Any, condition: Any) -> Any:
    return xp.where(condition, if_true, if_false)
