"""The log-likelihood of each example's targets."""

import dataclasses
import functools
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.graph.network import Features, Network
from mtf_model.graph.outline import Outline, outline
from mtf_model.graph.program import Built, FeatureSpec


@dataclasses.dataclass(frozen=True)
class Score:
    """The program that returns `scores`, in nats for each row."""

    network: Network

    def build(self, features: Features) -> Built:
        features = self.network.joined(features)
        targets = features["targets"]
        logits, _ = self.network.forward(self.network.build(), features, "score")
        nats, _ = self.network.cross_entropy(logits, targets)
        return Built({"scores": -mtf.reduce_sum(nats, reduced_dim=targets.shape.dims[-1])})


def learned_positions(network: Network) -> int | None:
    """Returns the longest sequence that a model has position embeddings for, if it has any."""
    tables = [s.max_length_dim.size for s in _stacks(network) if s.max_length_dim]
    return min(tables, default=None)


@functools.lru_cache(maxsize=4)
def _stacks(network: Network) -> list[Any]:
    """Returns the model's `Unitransformer`s."""
    try:
        with network.bindings.active():
            model = network.build()
    except Exception:
        outline_of_weights(network)  # Raises the same as an error that says what to change.
        raise
    return [model.encoder, model.decoder] if hasattr(model, "encoder") else [model]


def outline_of_weights(network: Network) -> Outline:
    """Builds about the smallest graph that has every weight of a model."""
    spec = FeatureSpec((("batch", network.mesh.replicas), ("length", 2)))
    return outline(Score(network), {"inputs": spec, "targets": spec})


@dataclasses.dataclass(frozen=True)
class TokenMetrics:
    """The program behind `Estimator.evaluate`.

    It returns the `objective`, and for each target token its `nats`, whether it `counts`, and
    whether the likeliest token is `correct`.
    """

    network: Network

    def build(self, features: Features) -> Built:
        features = self.network.joined(features)
        targets = features["targets"]
        logits, objective = self.network.forward(self.network.build(), features, "eval")
        nats, counts = self.network.cross_entropy(logits, targets)
        correct = mtf.to_float(mtf.equal(mtf.argmax(logits, logits.shape.dims[-1]), targets))
        outputs = {"nats": nats, "counts": counts, "correct": correct * counts}
        return Built({"objective": mtf.to_float(objective), **outputs})
