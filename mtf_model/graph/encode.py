"""The program that returns an encoder's hidden states."""

import dataclasses
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat import transformer_hooks
from mtf_model.graph.network import Features, Network
from mtf_model.graph.program import Built


@dataclasses.dataclass(frozen=True)
class Encode:
    """The program that returns `hidden`, float32 [batch, length, d_model], for `inputs`.

    The decoder is built too, so that the checkpoint is checked whole, but nothing of it runs.
    """

    network: Network

    def build(self, features: Features) -> Built:
        model, outputs = self.network.build(), {}

        def remember(context: Any, result: Any) -> Any:
            hidden = mtf.to_float(context.layer_outputs[-1])
            rows = context.batch_dims
            outputs["hidden"] = mtf.transpose(hidden, [*rows, *(hidden.shape - rows)])
            return result

        with transformer_hooks.editing_logits(getattr(model, "encoder", model), remember):
            self.network.forward(
                model, dict.fromkeys(("inputs", "targets"), features["inputs"]), "score"
            )
        return Built(outputs)
