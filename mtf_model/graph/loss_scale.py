"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

import math
from collections.abc import Mapping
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
    """A scale that halves when a gradient overflows, and doubles after many steps with none.

    A step that overflows changes nothing else. The scale is saved with the optimizer's state.
    """

    def __init__(self, mesh: Any) -> None:
        self._scale, self._good_steps = (
            mtf.get_variable(
                mesh, name, [], initializer=tf.constant_initializer(first), trainable=False
            )
            for name, first in (("loss_slot_scale", _FIRST_SCALE), ("loss_slot_good_steps", 0.0))
        )

    @classmethod
    def of(cls, mesh: Any, precision: Precision) -> "LossScale | None":
        return cls(mesh) if precision.activations == "float16" else None

    def scaled(self, objective: Any) -> Any:
        return objective * self._scale

    def unscaled(self, gradients: Mapping[Any, Any]) -> dict[Any, Any]:
        return {v: g and mtf.to_float(g) / self._scale for v, g in gradients.items()}

    def guarded(self, step: Built) -> Built:
        """Returns a step that is skipped if its gradient's norm is not finite."""
        graph, scale, norm = self._scale.graph, self._scale, step.outputs["gradient_norm"]
        is_finite = mtf.less(norm, math.inf)
        for update in step.updates:
            graph.operations.remove(update)
            unchanged = [
                mtf.cast(variable.value, new.dtype)
                if update.assign_fn is mtf.assign_slice
                else mtf.zeros_like(new)
                for variable, new in zip(update.variables, update.inputs, strict=True)
            ]
            pairs = zip(update.inputs, unchanged, strict=True)
            mesh_graph.rewire([update], {new: _chosen(is_finite, new, old) for new, old in pairs})
        graph.operations.extend(step.updates)

        good = mtf.to_float(is_finite)
        streak = (self._good_steps + 1.0) * good
        doubles = mtf.to_float(mtf.greater_equal(streak, _GOOD_STEPS_TO_DOUBLE))
        new_scale = mtf.minimum(
            mtf.maximum(scale * (1.0 + doubles) * (1.0 + good) * 0.5, 1.0), _LARGEST_SCALE
        )
        assignments = [
            mtf.assign(scale, new_scale),
            mtf.assign(self._good_steps, streak * (1.0 - doubles)),
        ]
        # At a scale of 1 an overflow is the model's own, and is reported as in any other precision.
        is_skipped = mtf.logical_and(mtf.logical_not(is_finite), mtf.greater(scale, 1.0))
        outputs = {
            "gradient_norm": _chosen(is_skipped, mtf.zeros_like(norm), norm),
            "loss_scale": scale,
            "skipped": mtf.to_float(is_skipped),
        }
        return Built({**step.outputs, **outputs}, [*step.updates, *assignments])


def _chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects by a scalar condition. `mtf.where` multiplies, and so would pass on a NaN."""
    return elementwise(_select, [if_true, if_false, condition])


def _select(xp: Any, if_true: Any, if_false: Any, condition: Any) -> Any:
    return xp.where(condition, if_true, if_false)
