"""Runs training steps as one program on all of a mesh."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mtf_model.checkpoint.weights import Weights
from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch
from mtf_model.runtime import hosts
from mtf_model.runtime.xla import compiling
from mtf_model.runtime.xla.placement import Placement, put
from mtf_model.runtime.xla.stacking import Stacks


class WholeStep:
    """A model's state on the devices, and the compiled step that advances it."""

    def __init__(
        self, outline: Outline, placement: Placement, state: Weights, autostack: bool
    ) -> None:
        self._stacks = Stacks.of(outline.variables, placement.mesh, autostack)
        self._compiled = compiling.compile_training(outline, placement, self._stacks)
        shardings = self._compiled.input_shardings[0][0]
        self._buffers = {
            name: put(self._stacks.read(name, state), s) for name, s in shardings.items()
        }

    def step(self, batch: Batch, step: int, seed: int) -> Mapping[str, Any]:
        """Starts one update, and returns its outputs, which may not be ready yet."""
        inputs = compiling.placed_inputs(self._compiled, batch, step, seed)
        self._buffers, outputs = self._compiled(self._buffers, *inputs)
        return outputs

    def weights(self, step: int) -> Weights:
        members = self._stacks.members
        places = {name: (b, i) for b, names in members.items() for i, name in enumerate(names)}

        def read(name: str) -> np.ndarray:
            buffer, index = places[name]
            # A copy, since a view would keep the next step from reusing the buffer.
            value = hosts.whole(self._buffers[buffer])
            return value[index] if len(members[buffer]) > 1 else value

        shapes = {name: variable.shape for name, variable in self._stacks.variables.items()}
        return Weights(f"the weights at step {step}", shapes, read)
