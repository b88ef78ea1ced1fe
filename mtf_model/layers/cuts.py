"""Marks where each layer begins in a graph, so that a pipeline can cut it there."""

from collections.abc import Collection
from typing import Any

import mesh_tensorflow as mtf


class LayerStart(mtf.Operation):  # type: ignore[misc]
    """The operations from here to the next of these are one layer's."""

    def __init__(self, mesh: Any, layer: str, kind: str) -> None:
        super().__init__([], mesh, name="layer_start")
        self.layer, self.kind = layer, kind

    def lower(self, lowering: Any) -> None:
        pass


class Cuts:
    """Numbers the layers of one forward pass from 0. Those at `boundaries` begin a stage."""

    def __init__(self, boundaries: Collection[int] = ()) -> None:
        self._boundaries = boundaries
        self._count = 0

    def begin_layer(self, mesh: Any, name: str, kind: str) -> None:
        LayerStart(mesh, name, kind)
        self._count += 1

    @property
    def is_last_of_its_stage(self) -> bool:
        return self._count in self._boundaries
