"""Direct preference optimization (Rafailov et al., 2023)."""

import dataclasses
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.models.network import Features
from mtf_model.models.objectives.microbatch import Microbatch


@dataclasses.dataclass(frozen=True)
class Dpo:
    """The mean over pairs of -log sigmoid(the chosen answer's reward - the rejected one's).

    A reward is `beta` times the answer's log-likelihood, less that under the reference model. The
    chosen answers are the feature `targets`, and the others are `rejected`, in the same order.
    """

    beta: float

    def __call__(self, batch: Microbatch) -> dict[str, Any]:
        def with_rejected(features: Features) -> Features:
            names = [name for name in features if name.startswith("rejected")]
            renamed = {name.replace("rejected", "targets"): features[name] for name in names}
            return batch.network.joined({**features, **renamed})

        chosen, rejected = (self._rewards(batch, edit) for edit in (dict, with_rejected))
        margin = chosen - rejected
        is_pair = mtf.to_float(mtf.greater(_by_example(batch.features, 1.0), 0.0))
        pairs = mtf.reduce_sum(mtf.to_float(mtf.greater(_by_example(batch.whole, 1.0), 0.0)))
        of_each_pair = {
            "objective": _softplus(-margin),
            "reward_margin": margin,
            "reward_accuracy": mtf.to_float(mtf.greater(margin, 0.0)),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return {name: mtf.reduce_sum(x * is_pair) / pairs for name, x in of_each_pair.items()}

    def _rewards(self, batch: Microbatch, edit: Any) -> Any:
        # With dropout, the model would differ from its reference by chance.
        policy, reference = batch.forward(edit, dropout=False), batch.reference(edit)
        return _by_example(edit(batch.features), reference.nats - policy.nats) * self.beta


def _by_example(features: Features, values: Any) -> Any:
    """Sums a value for each target token over each example of a row, into [batch, example]."""
    targets = features["targets"]
    length = targets.shape.dims[-1]
    segments = features.get("targets_segmentation")
    if segments is None:
        segments = mtf.minimum(mtf.abs(targets), 1)
    # Padding is segment 0, whose one-hot vector is then all zeros.
    members = mtf.one_hot(segments - 1, mtf.Dimension("example", length.size), dtype=tf.float32)
    return mtf.reduce_sum(members * values, reduced_dim=length)


def _softplus(x: Any) -> Any:
    """Returns log(1 + exp(x)). The usual form with `abs` has no gradient at 0, where DPO starts."""
    top = mtf.stop_gradient(mtf.maximum(x, 0.0))
    return top + mtf.log(mtf.exp(-top) + mtf.exp(x - top))
