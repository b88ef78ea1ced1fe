"""One training step: the objective, its gradients and the optimizer's updates."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import transformer_hooks
from mtf_model.errors import UsageError
from mtf_model.graph.network import Features, Network, decoder_of
from mtf_model.graph.program import Built
from mtf_model.graph.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The program that trains on one batch.

    Its outputs are scalars: `objective`, `learning_rate`, `gradient_norm`, `target_tokens`, and
    `cross_entropy` summed over those tokens.

    Attributes:
        optimizer: Called with `learning_rate=`; returns an `mtf.optimize.Optimizer`.
        variable_filter: A regex or a predicate that picks the `mtf.Variable`s to train.
        clip_gradient_norm: The gradients are scaled down to at most this global norm.
    """

    network: Network
    schedule: Schedule
    optimizer: Callable[..., Any]
    microbatches: int = 1
    variable_filter: str | Callable[[Any], Any] | None = None
    clip_gradient_norm: float | None = None

    def build(self, features: Features) -> Built:
        model = self.network.build()
        features = self.network.joined(features)
        targets = features["targets"]
        graph, mesh = targets.graph, targets.mesh

        if self.microbatches > 1:
            all_gradients, sums = mtf.serialize_training_step(
                features,
                lambda microbatch: self._losses(model, microbatch),
                targets.shape.get_dim_by_name("batch"),
                self.microbatches,
            )
            gradient_of = dict(zip(graph.trainable_variables, all_gradients, strict=True))
            variables = self._trained(graph)
            gradients = [gradient_of[variable] for variable in variables]
        else:
            sums = self._losses(model, features)
            variables = self._trained(graph)
            gradients = mtf.gradients([sums["loss"]], [variable.value for variable in variables])

        gradients, norm = self._clipped(gradients)
        # On a TPU the rate must be computed outside the replicated computation.
        with mtf.utils.outside_all_rewrites():
            rate = self.schedule.rate(tf.train.get_global_step())
        updates = self.optimizer(learning_rate=rate).apply_grads(gradients, variables)
        outputs = {
            "objective": mtf.to_float(sums["loss"]),
            "cross_entropy": sums["cross_entropy"],
            "target_tokens": sums["target_tokens"],
            "learning_rate": mtf.import_tf_tensor(mesh, rate),
            "gradient_norm": norm,
        }
        return Built(outputs, updates)

    def _losses(self, model: Any, features: Features) -> dict[str, Any]:
        sums: dict[str, Any] = {}

        def measure(logits: Any, targets: Any) -> None:
            nats, counts = self.network.cross_entropy(logits, targets)
            sums.update(cross_entropy=mtf.reduce_sum(nats), target_tokens=mtf.reduce_sum(counts))

        with transformer_hooks.watching_loss(decoder_of(model), measure):
            _, objective = self.network.forward(model, features, "train", self.microbatches)
        return {"loss": objective, **sums}

    def _trained(self, graph: Any) -> list[Any]:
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

    def _clipped(self, gradients: Sequence[Any]) -> tuple[list[Any], Any]:
        """Returns the gradients after clipping, and their global norm before it."""
        squares = [mtf.reduce_sum(mtf.square(mtf.to_float(g))) for g in gradients if g is not None]
        norm = mtf.sqrt(mtf.add_n(squares))
        if self.clip_gradient_norm is None:
            return list(gradients), norm
        scale = self.clip_gradient_norm / mtf.maximum(norm, self.clip_gradient_norm)
        return [None if g is None else g * mtf.cast(scale, g.dtype) for g in gradients], norm
