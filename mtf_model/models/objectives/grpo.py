"""Group relative policy optimization (Shao et al., 2024), with DAPO's mean over tokens."""

import dataclasses
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.models.objectives.microbatch import ForwardPass, FrozenPass, Microbatch


@dataclasses.dataclass(frozen=True)
class Grpo:
    """Makes each token of a sampled output likelier in proportion to the output's advantage.

    Three float features have a value for each of the `targets`: its `advantages`, its
    `sampled_nats` as the sampler computed them, and its `loss_weights`, which is 1 over the number
    of tokens that the step sampled.

    Attributes:
        temperature: That of the sampler. The policy is the model at this temperature.
        kl_weight: The weight of the KL divergence from the reference model.
        clip: If set, a token is weighed by its probability here over that in the sampler, and PPO's
            clipping keeps it from gaining by a ratio further than this from 1.
    """

    temperature: float
    kl_weight: float
    clip: float | None

    def __call__(self, batch: Microbatch) -> dict[str, Any]:
        # With dropout, this would not be the model that wrote the outputs.
        policy, features = batch.forward(dropout=False), batch.features
        weights, advantages = features["loss_weights"] * policy.weights, features["advantages"]
        nats = self._nats(batch, policy)
        gap = mtf.stop_gradient(features["sampled_nats"] - policy.nats) * mtf.sign(weights)
        # The ratio is 1, and its gradient is that of the token's log-probability.
        ratio = mtf.exp(mtf.stop_gradient(nats) - nats)
        gain = ratio * advantages
        if self.clip is not None:
            moved = mtf.exp(gap)
            bound = mtf.minimum(mtf.maximum(moved, 1 - self.clip), 1 + self.clip) * advantages
            ratio *= moved
            # mtf.minimum would pass a gradient to both sides of a tie.
            gain = mtf.where(mtf.less(bound, moved * advantages), bound, ratio * advantages)
        of_each_token = {"objective": -gain, "sampler_gap": mtf.abs(gap)}
        if self.kl_weight:
            # Schulman's estimate of the divergence. The ratio makes its gradient unbiased too.
            log_ratio = nats - self._nats(batch, batch.reference())
            of_each_token["kl"] = divergence = mtf.exp(log_ratio) - log_ratio - 1
            of_each_token["objective"] += divergence * ratio * self.kl_weight
        return {name: mtf.reduce_sum(x * weights) for name, x in of_each_token.items()}

    def _nats(self, batch: Microbatch, model: ForwardPass | FrozenPass) -> Any:
        if self.temperature == 1:
            return model.nats
        logits = model.logits / self.temperature
        return batch.network.cross_entropy(logits, batch.features["targets"])[0]
