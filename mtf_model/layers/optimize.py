"""AdamW (Loshchilov and Hutter, 2019). Mesh TensorFlow's own Adam has no bias correction."""

import math
import re
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.kernels import elementwise
from mtf_model.layers.learning_rate_schedules import warmup_cosine


@gin.configurable
class AdamW(mtf.optimize.Optimizer):  # type: ignore[misc]
    """Adam with decoupled weight decay, which skips the variables that `no_decay` matches."""

    # The noam schedule suits only an optimizer that scales its steps by the weights.
    default_schedule = staticmethod(warmup_cosine)

    def __init__(
        self,
        learning_rate: Any,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        no_decay: str = "(bias|scale)$",
    ) -> None:
        self._rate, self._weight_decay, self._no_decay = learning_rate, weight_decay, no_decay
        self._betas, self._epsilon = (beta1, beta2), epsilon

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        if grad is None:
            return []

        def slot(name: str, shape: Any) -> Any:
            zeros = tf.zeros_initializer()
            return mtf.get_variable(
                var.mesh, f"{var.name}_slot_{name}", shape, initializer=zeros, trainable=False
            )

        # The updates are counted here, since a pretrained model brings a step but no moments.
        count = slot("adam_steps", mtf.Shape([]))
        steps = count + 1.0
        assignments, unbiased = [mtf.assign(count, steps)], []
        grad = mtf.to_float(grad)
        for name, beta, value in zip(
            ("adam_m", "adam_v"), self._betas, (grad, mtf.square(grad)), strict=True
        ):
            moment = slot(name, var.shape)
            new = moment * beta + value * (1 - beta)
            assignments.append(mtf.assign(moment, new))
            unbiased.append(new / elementwise(_bias_correction, [steps], beta) if beta else new)
        update = unbiased[0] / (mtf.sqrt(unbiased[1]) + self._epsilon)
        if self._weight_decay and not re.search(self._no_decay, var.name):
            update += mtf.to_float(var.value) * self._weight_decay
        return [*assignments, mtf.assign_sub(var, update * self._rate)]


def _bias_correction(xp: Any, beta: float, steps: Any) -> Any:
    """Returns `1 - beta ** steps`, through `expm1`, which is accurate when beta is near 1."""
    return -xp.expm1(steps * math.log(beta))
