"""One training step: the objective, its gradients and the optimizer's updates."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.graph.loss_scale import LossScale
from mtf_model.graph.network import Features
from mtf_model.graph.program import Built, Model
from mtf_model.graph.schedule import Schedule, rule_of
from mtf_model.layers.cuts import Cuts
from mtf_model.plan.settings import Settings

# Takes the network, a microbatch's features, the whole batch's, the number of microbatches, and a
# pipeline's cuts. Returns the microbatch's share of the `objective`, and of the sums to log.
Losses = Callable[[Any, Features, Features, int, Cuts | None], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The program that trains on one batch.

    Its outputs are scalars: `objective`, `learning_rate`, `gradient_norm`, `target_tokens`, and
    `cross_entropy` summed over those tokens. In float16 there are also `loss_scale` and `skipped`.
    An objective's own metrics are named `objective/NAME`.

    Attributes:
        optimizer: Called with `learning_rate=`; returns an `mtf.optimize.Optimizer`.
        microbatches: The number of parts of the batch, for gradient accumulation.
        variable_filter: A regex or a predicate that picks the `mtf.Variable`s to train.
        clip_gradient_norm: The gradients are scaled down to at most this global norm.
    """

    network: Model
    losses: Losses
    schedule: Schedule
    optimizer: Callable[..., Any]
    microbatches: int = 1
    variable_filter: str | Callable[[Any], Any] | None = None
    clip_gradient_norm: float | None = None

    @classmethod
    def of(
        cls,
        network: Model,
        settings: Settings,
        microbatches: int,
        first_step: int,
        last_step: int | None,
        losses: Losses,
    ) -> "TrainStep":
        """Returns the program for a run over these steps, which its schedule depends on."""
        optimizer = settings.optimizer or mtf.optimize.AdafactorOptimizer
        schedule = Schedule(rule_of(settings, optimizer), first_step, last_step)
        return cls(
            network,
            losses,
            schedule,
            optimizer,
            microbatches,
            settings.variable_filter,
            settings.clip_gradient_norm,
        )

    def build(self, features: Features) -> Built:
        whole = self.network.joined(features)
        targets = whole["targets"]
        graph, scale = targets.graph, LossScale.of(targets.mesh, self.network.precision)

        def losses(microbatch: Features) -> dict[str, Any]:
            sums = self.losses(self.network, microbatch, whole, self.microbatches, None)
            return {"loss": scale.scaled(sums["objective"]) if scale else sums["objective"], **sums}

        if self.microbatches > 1:
            batch = targets.shape.get_dim_by_name("batch")
            all_gradients, sums = mtf.serialize_training_step(
                whole, losses, batch, self.microbatches
            )
            gradient_of = dict(zip(graph.trainable_variables, all_gradients, strict=True))
            gradients = {variable: gradient_of[variable] for variable in self.trained(graph)}
        else:
            sums, variables = losses(whole), self.trained(graph)
            found = mtf.gradients([sums["loss"]], [variable.value for variable in variables])
            gradients = dict(zip(variables, found, strict=True))
        del sums["loss"]
        gradients = scale.unscaled(gradients) if scale else gradients
        return self.update(gradients, squared_norm(gradients.values()), sums, scale)

    def update(
        self,
        gradients: Mapping[Any, Any],
        square: Any,
        sums: Mapping[str, Any],
        scale: LossScale | None,
    ) -> Built:
        """Returns the step, given each variable's gradient and their squared global norm."""
        # Mesh TensorFlow's SGD cannot multiply a narrower gradient by its float32 rate.
        norm, clipped = mtf.sqrt(square), [g and mtf.to_float(g) for g in gradients.values()]
        if self.clip_gradient_norm is not None:
            factor = self.clip_gradient_norm / mtf.maximum(norm, self.clip_gradient_norm)
            clipped = [g and g * factor for g in clipped]
        # On a TPU the rate must be computed outside the replicated computation.
        with mtf.utils.outside_all_rewrites():
            rate = self.schedule.rate(tf.train.get_global_step())
        updates = self.optimizer(learning_rate=rate).apply_grads(clipped, list(gradients))
        outputs = {
            **sums,
            "learning_rate": mtf.import_tf_tensor(norm.mesh, rate),
            "gradient_norm": norm,
        }
        return scale.guarded(Built(outputs, updates)) if scale else Built(outputs, updates)

    def trained(self, graph: Any) -> list[Any]:
        """Returns the variables that `variable_filter` leaves to be trained."""
        variables, rule = list(graph.trainable_variables), self.variable_filter
        if rule is None:
            return variables
        kept = [v for v in variables if (rule(v) if callable(rule) else re.search(rule, v.name))]
        if not kept:
            raise UsageError(
                f"variable_filter={rule!r} keeps none of the {len(variables)} variables, so "
                f"nothing would be trained. Their names are like {variables[-1].name!r}."
            )
        return kept


def squared_norm(gradients: Iterable[Any]) -> Any:
    return mtf.add_n(
        [mtf.reduce_sum(mtf.square(mtf.to_float(g))) for g in gradients if g is not None]
    )
