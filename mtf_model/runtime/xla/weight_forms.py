"""The forms in which inference keeps weights on the devices: narrowed, transposed or quantized."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from mtf_model.graph.program import Dimensions

LARGEST_INT8 = 127


@dataclasses.dataclass(frozen=True, order=True)
class Form:
    """An array that is derived from a variable once, and then used by every call.

    Attributes:
        dtype: In "int8", each row is divided by its scale, which maps its largest value to 127.
        is_scales: Whether this is the vector of those scales.
    """

    variable: str
    dtype: str
    transposed: bool = False
    is_scales: bool = False

    @property
    def key(self) -> str:
        key = f"{self.variable}:{self.dtype}{':T' if self.transposed else ''}"
        return f"{key}:scales" if self.is_scales else key

    @property
    def scales(self) -> "Form":
        return Form(self.variable, "float32", self.transposed, is_scales=True)

    def dimensions(self, of_variable: Dimensions) -> Dimensions:
        dimensions = of_variable[::-1] if self.transposed else of_variable
        return dimensions[:1] if self.is_scales else dimensions

    def made_from(self, value: np.ndarray) -> np.ndarray:
        value = value.T if self.transposed else value
        if self.dtype != "int8" and not self.is_scales:
            return value.astype(self.dtype, copy=False)
        value = value.astype(np.float32, copy=False)
        scales = np.abs(value).max(axis=1) / np.float32(LARGEST_INT8)
        if self.is_scales:
            return scales
        return np.rint(value / np.where(scales > 0, scales, 1)[:, np.newaxis]).astype(np.int8)


Forms = Mapping[str, Form]
