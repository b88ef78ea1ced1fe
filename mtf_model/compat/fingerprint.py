"""A digest of a Mesh TensorFlow graph, from the attributes of its operations.

Whatever built the graph, a user's layer included, shows in those attributes. Only code that runs
later, as the graph is lowered, does not, so a graph that holds a user's function has no digest.
"""

import functools
import hashlib
import types
from collections.abc import Iterable
from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

# The cache's key has these packages' versions, and our own source.
_KNOWN_CODE = ("mesh_tensorflow", "tensorflow", "mtf_model")
# These were used up in building the graph, or are what `randomness` put in place of lowering.
_SPENT = frozenset({"_mesh", "_master", "_cond_fn", "_body_fn", "_grad_function", "lower"})
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, tf.DType, mtf.Shape)


class _OpaqueError(Exception):
    pass


def fingerprint(operations: Iterable[Any], tf_graph: Any, outputs: Any) -> str | None:
    """Returns a digest of the operations, the TensorFlow graph they import, and the outputs."""
    places = {operation: place for place, operation in enumerate(operations)}
    digest = hashlib.sha256(tf_graph.as_graph_def().SerializeToString(deterministic=True))
    try:
        for operation in places:
            attributes = {k: v for k, v in vars(operation).items() if k not in _SPENT}
            digest.update(_describe((type(operation), attributes), places).encode())
        digest.update(_describe(outputs, places).encode())
    except (_OpaqueError, RecursionError):
        return None
    return digest.hexdigest()


def _describe(value: Any, places: dict[Any, int]) -> str:
    describe = functools.partial(_describe, places=places)
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, mtf.Tensor):
        return f"{places.get(value.operation)}{value!r}"
    if isinstance(value, mtf.Operation):
        return f"#{places.get(value)}"
    if isinstance(value, tf.Tensor):
        return f"tf:{value.name}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(describe, value))}]"
    if isinstance(value, set | frozenset):
        return describe(sorted(map(describe, value)))
    if isinstance(value, dict):
        return describe(sorted((describe(key), describe(item)) for key, item in value.items()))
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, types.MethodType):
        return describe((value.__func__, value.__self__))

    code = value if isinstance(value, type | types.FunctionType) else type(value)
    package = code.__module__.partition(".")[0]
    if package not in _KNOWN_CODE:
        raise _OpaqueError
    name = f"{code.__module__}.{code.__qualname__}"
    if isinstance(value, types.FunctionType) and package != "tensorflow":
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return name + describe((value.__code__.co_firstlineno, enclosed, value.__defaults__))
    if value is code:
        return name
    if package == "tensorflow":
        raise _OpaqueError
    return name + describe(vars(value))
