"""Marks where each layer begins in a graph, so that it can be cut into pipeline stages there."""

from collections.abc import Collection
from typing import Any

import mesh_tensorflow as mtf


class LayerStart(mtf.Operation):  # type: ignore[misc]
    """Marks the start of a layer. All operations up to the next mark belong to that layer."""

    def __init__(self, mesh: Any, layer: str, kind: str) -> None:
        super().__init__([], mesh, name="layer_start")
        self.layer, self.kind = layer, kind

    def lower(self, lowering: Any) -> None:
        pass


class Cuts:
    """Counts the layers of a forward pass. `boundaries` has each later stage's first layer."""

    def __init__(self, boundaries: Collection[int] = ()) -> None:
        self._boundaries = boundaries
        self._count = 0

    def begin_layer(self, mesh: Any, name: str, kind: str) -> None:
        LayerStart(mesh, name, kind)
        self._count += 1

    @property
    def is_last_of_its_stage(self) -> bool:
        return self._count in self._boundaries
