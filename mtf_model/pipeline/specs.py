"""Layer specs for a `PipelineModel`'s list, and the functions that a layer may call."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """The state of one forward pass. `tied` maps a tie's key to its variables, by local name."""

    mesh: Any
    variable_dtype: Any
    is_training: bool
    tied: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _SURROUNDINGS.set(self)
        try:
            yield
        finally:
            _SURROUNDINGS.reset(token)


_SURROUNDINGS: contextvars.ContextVar[Surroundings] = contextvars.ContextVar("surroundings")


def _surroundings() -> Surroundings:
    if (found := _SURROUNDINGS.get(None)) is None:
        raise UsageError(
            "A layer asked for its graph outside a PipelineModel's pass. Put LayerSpec(cls, ...) "
            "in the list in place of cls(...), so that the layer is built when its stage is."
        )
    return found


def weight(name: str, shape: Any, initializer: Any = None) -> Any:
    """Returns the current layer's weight of this name, as an `mtf.Tensor`."""
    found = _surroundings()
    return mtf.get_variable(found.mesh, name, shape, found.variable_dtype, initializer=initializer)


def is_training() -> bool:
    return _surroundings().is_training


@gin.configurable
class LayerSpec:
    """A layer that is not built yet. `cls(*args, **kwargs)` is later called with its input."""

    def __init__(self, cls: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not callable(cls):
            raise UsageError(f"LayerSpec's cls={cls!r} must be a class, not yet called.")
        self.cls, self.args, self.kwargs = cls, args, kwargs

    def __call__(self, x: Any) -> Any:
        return self.cls(*self.args, **self.kwargs)(x)


@gin.configurable
class TiedLayerSpec(LayerSpec):
    """A layer that shares some weights with every other of the same `key`.

    Args:
        key: The name of the tie.
        cls: As for `LayerSpec`, as are `args` and `kwargs`.
        forward_fn: A function of the layer and its input, to call in place of the layer itself.
        tied_weight_attr: The attribute that holds the shared weight, or the weight's own name
            within the layer, or a list of these. The layer's other weights are its own.
    """

    def __init__(
        self,
        key: str,
        cls: Callable[..., Any],
        *args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = "weight",
        **kwargs: Any,
    ) -> None:
        self.cls, self.args, self.kwargs = cls, args, kwargs
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = (
            [tied_weight_attr] if isinstance(tied_weight_attr, str) else tied_weight_attr
        )

    def __call__(self, x: Any) -> Any:
        found, scope = _surroundings(), f"{tf.get_variable_scope().name}/"
        variables = found.mesh.graph.name_to_variable
        shared = found.tied.setdefault(self.key, {})
        mesh_graph.alias_variables(found.mesh.graph, {scope + n: v for n, v in shared.items()})
        layer = self.cls(*self.args, **self.kwargs)
        result = self.forward_fn(layer, x) if self.forward_fn else layer(x)

        own = {n.removeprefix(scope): v for n, v in variables.items() if n.startswith(scope)}
        is_first = not shared
        for attribute in self.tied_weight_attr:
            held = getattr(getattr(layer, attribute, None), "operation", own.get(attribute))
            names = [name for name, variable in own.items() if variable is held]
            if not names or not (is_first or held in shared.values()):
                raise UsageError(
                    f"tied_weight_attr={attribute!r} of the tie {self.key!r} is not a weight that "
                    f"all its layers have. This {type(layer).__name__} has {list(own)}: name one."
                )
            shared.update(dict.fromkeys(names, held))
        return result


def kind_of(item: Any) -> str:
    """Returns what `partition="type:..."` matches: the name of a layer's class or function."""
    made_by = getattr(item, "cls", item)
    made_by = getattr(made_by, "func", made_by)
    return str(getattr(made_by, "__name__", type(made_by).__name__))
