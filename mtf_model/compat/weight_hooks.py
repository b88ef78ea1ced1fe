"""Hooks into the functions through which any Mesh TensorFlow layer makes and uses its weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat.replacing import replaced


@contextlib.contextmanager
def wrapping(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends layers' calls of `mtf.<name>` through `wrapper(function, *its_arguments)`.

    Layers find the function in `mtf` or in `mtf.layers.mtf`, so both are patched. Calls within
    `mtf.ops`, as from `mtf.gather` and from gradients, are left alone.
    """
    wrapped = functools.partial(wrapper, getattr(mtf, name))
    with replaced(mtf, name, wrapped), replaced(mtf.layers.mtf, name, wrapped):
        yield
