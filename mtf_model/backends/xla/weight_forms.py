"""The forms in which inference keeps weights on the devices: narrowed, packed or quantized."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mtf_model.backends.xla.kernels import calls
from mtf_model.backends.xla.placement import put
from mtf_model.models.program import Dimensions
from mtf_model.models.weights import Box, Part, Weights, box_of, whole_box

LARGEST_INT8 = 127


@dataclasses.dataclass(frozen=True, order=True)
class Form:
    """An array that is derived from a variable once, and then used by every call.

    Attributes:
        dtype: In "int8", each row is divided by its scale, which maps its largest value to 127.
        is_scales: Whether this is the vector of those scales.
        panel: If not 0, the rows and their scales are packed so many together, for our kernel.
    """

    variable: str
    dtype: str
    transposed: bool = False
    is_scales: bool = False
    panel: int = 0

    @property
    def key(self) -> str:
        key = f"{self.variable}:{self.dtype}{':T' if self.transposed else ''}"
        key = f"{key}:panels" if self.panel else key
        return f"{key}:scales" if self.is_scales else key

    @property
    def scales(self) -> "Form":
        return Form(self.variable, "float32", self.transposed, is_scales=True)

    def dimensions(self, of_variable: Dimensions) -> Dimensions:
        dimensions = of_variable[::-1] if self.transposed else of_variable
        if self.panel:
            (_, outputs), (_, inputs) = dimensions
            shape = calls.packed_shape(outputs, inputs, self.dtype, self.panel)
            return tuple(zip(("panels", "words", "panel"), shape, strict=True))
        return dimensions[:1] if self.is_scales else dimensions

    def made_from(self, value: Any) -> Any:
        """Takes a NumPy array, or for a form with no panels a JAX array too."""
        xp = jax.numpy if isinstance(value, jax.Array) else np
        value = value.T if self.transposed else value
        if self.panel:
            return calls.packed(value, self.dtype)
        if self.dtype != "int8" and not self.is_scales:
            return value.astype(self.dtype, copy=False)
        value = value.astype(np.float32, copy=False)
        scales = xp.abs(value).max(axis=1) / np.float32(LARGEST_INT8)
        if self.is_scales:
            return scales
        return xp.rint(value / xp.where(scales > 0, scales, 1)[:, np.newaxis]).astype(np.int8)


Forms = Mapping[str, Form]


def load_forms(
    weights: Weights, forms: Iterable[Form], shardings: Mapping[str, Any]
) -> Iterator[tuple[Form, jax.Array]]:
    """Yields each form on the devices. One of several hosts reads only the slices that it holds."""
    if weights.on_devices:
        for form in dict.fromkeys(forms):
            yield form, _derived(form, weights.on_devices(form.variable), shardings[form.key])
        return
    users: dict[Part, list[Form]] = collections.defaultdict(list)
    for form in dict.fromkeys(forms):
        for box in _boxes_for(form, weights.shapes[form.variable], shardings[form.key]):
            users[Part(form.variable, box)].append(form)
    lacking = collections.Counter(form for each in users.values() for form in each)
    slices: dict[Form, dict[Box, np.ndarray]] = collections.defaultdict(dict)
    for part, value in weights.parts(users):
        shape = weights.shapes[part.name]
        for form in users[part]:
            if part.box == whole_box(shape):
                yield form, put(form.made_from(value), shardings[form.key])
                continue
            slices[form][part.box] = form.made_from(value)
            if len(slices[form]) == lacking[form]:
                yield form, _joined(form, slices.pop(form), shape, shardings[form.key])


def _derived(form: Form, array: jax.Array, sharding: Any) -> jax.Array:
    """Makes a form of an array that is on the devices. Only a CPU, the host, has panels."""
    if form.panel:
        return put(form.made_from(np.asarray(array)), sharding)
    return _deriving(dataclasses.replace(form, variable=""), sharding)(array)


@functools.cache
def _deriving(form: Form, sharding: Any) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(form.made_from, out_shardings=sharding)


def _boxes_for(form: Form, shape: tuple[int, ...], sharding: Any) -> list[Box]:
    """Returns what this host needs of a variable. A row's scale depends on all of the row."""
    if sharding.is_fully_addressable or form.dtype == "int8" or form.is_scales:
        return [whole_box(shape)]
    way = -1 if form.transposed else 1
    indices = sharding.addressable_devices_indices_map(shape[::way]).values()
    return sorted({box_of(index[::way], shape) for index in indices})


def _joined(
    form: Form, slices: Mapping[Box, np.ndarray], shape: tuple[int, ...], sharding: Any
) -> jax.Array:
    way = -1 if form.transposed else 1
    return jax.make_array_from_callback(
        shape[::way], sharding, lambda index: slices[box_of(index[::way], shape)]
    )
