"""A model as a list of layers: their specs, what a layer may call, and their graph."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.config.bindings import Bindings
from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Cuts
from mtf_model.layers.options import Layers
from mtf_model.layers.recomputation import Recomputation, Region
from mtf_model.models.network import Features, variable_dtype
from mtf_model.models.program import Built, Dimensions
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.precision import Precision

_FORWARD_PASS: contextvars.ContextVar["_ForwardPass"] = contextvars.ContextVar("forward_pass")


@dataclasses.dataclass(frozen=True)
class _ForwardPass:
    """The state of one forward pass. `tied` maps a tie's key to its variables, by local name."""

    mesh: Any
    variable_dtype: Any
    is_training: bool
    tied: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _FORWARD_PASS.set(self)
        try:
            yield
        finally:
            _FORWARD_PASS.reset(token)


def _forward_pass() -> _ForwardPass:
    if (current := _FORWARD_PASS.get(None)) is None:
        raise UsageError(
            "A layer asked for its graph outside a PipelineModel's pass. Put LayerSpec(cls, ...) "
            "in the list in place of cls(...), so that the layer is built when its stage is."
        )
    return current


def weight(name: str, shape: Any, initializer: Any = None) -> Any:
    """Returns the current layer's weight of this name, as an `mtf.Tensor`."""
    current = _forward_pass()
    return mtf.get_variable(
        current.mesh, name, shape, current.variable_dtype, initializer=initializer
    )


def is_training() -> bool:
    """Returns whether the current layer is being built for training, as dropout needs to know."""
    return _forward_pass().is_training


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
        current, scope = _forward_pass(), f"{tf.get_variable_scope().name}/"
        variables = current.mesh.graph.name_to_variable
        shared = current.tied.setdefault(self.key, {})
        mesh_internals.alias_variables(
            current.mesh.graph, {scope + n: v for n, v in shared.items()}
        )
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


def _kind_of(item: Any) -> str:
    """Returns what `partition="type:..."` matches: the name of a layer's class or function."""
    made_by = getattr(item, "cls", item)
    made_by = getattr(made_by, "func", made_by)
    return str(getattr(made_by, "__name__", type(made_by).__name__))


@dataclasses.dataclass(frozen=True, eq=False)
class ListNetwork:
    """A model that is a list of layers. Its `inputs` and `targets` come flattened to rows.

    Attributes:
        dimensions: For each feature, the dimensions of one example.
        options: The options for activation recomputation.
    """

    layers: Sequence[Callable[[Any], Any]]
    loss_fn: Callable[[Any, Any], Any]
    loss_mask: Callable[[Any], Any] | None
    dimensions: Mapping[str, Dimensions]
    options: Layers
    bindings: Bindings
    mesh: Mesh
    precision: Precision
    tokens_before_masked_padding = None

    def joined(self, features: Features) -> Features:
        def shaped(name: str, x: Any) -> Any:
            x = mtf.reshape(x, [x.shape.dims[0], *self.dimensions[name]])
            is_activation = name == "inputs" and x.dtype.is_floating
            return mtf.cast(x, tf.as_dtype(self.precision.activations)) if is_activation else x

        return {name: shaped(name, x) for name, x in features.items()}

    def forward(self, x: Any, is_training: bool, cuts: Cuts | None = None) -> Any:
        mesh, options = x.mesh, self.options
        region, grouped = None, 0
        with _ForwardPass(mesh, variable_dtype(self.precision), is_training).entered():
            for number, layer in enumerate(self.layers):
                name = f"layer_{number:03}"
                if cuts:
                    cuts.begin_layer(mesh, name, _kind_of(layer))
                if is_training and options.recomputes and region is None:
                    recomputation = Recomputation.of(options, self.mesh.rules)
                    region, grouped = Region(_tensors(x), recomputation), 0
                with tf.variable_scope(name):
                    x = _checked(layer(x), number, layer)
                grouped += 1
                is_cut = number == len(self.layers) - 1 or (cuts and cuts.is_last_of_its_stage)
                if region and (grouped == options.recompute_group or is_cut):
                    closed = region.close(_tensors(x))
                    x, region = tuple(closed) if isinstance(x, tuple) else closed[0], None
        # A tied layer's `forward_fn` may have no use for the layer's other weights.
        read = {tensor for op in mesh.graph.operations for tensor in op.inputs} | {*_tensors(x)}
        unread = [variable for variable in mesh.graph.all_variables if variable.value not in read]
        mesh_internals.drop_variables(mesh.graph, unread)
        return x

    def losses(
        self, features: Features, whole: Features, microbatches: int, cuts: Cuts | None = None
    ) -> dict[str, Any]:
        """Returns a microbatch's share of the mean loss, with the sum and count behind it."""
        outputs = self.forward(features["inputs"], True, cuts)
        total, count = (mtf.reduce_sum(x) for x in self.row_losses(outputs, features["targets"]))
        if self.loss_mask:
            in_batch = mtf.reduce_sum(mtf.to_float(self.loss_mask(whole["targets"])))
        else:
            in_batch = count * microbatches
        return {
            "objective": total / mtf.maximum(in_batch, 1e-9),
            "cross_entropy": total,
            "target_tokens": count,
        }

    def row_losses(self, outputs: Any, labels: Any) -> tuple[Any, Any]:
        """Returns each example's summed loss, and how many terms that has."""
        losses = self.loss_fn(outputs, labels)
        if not isinstance(losses, mtf.Tensor) or "batch" not in losses.shape.dimension_names:
            raise UsageError(
                f"loss_fn returned {losses}. Return an mtf.Tensor that still has the dimension "
                "'batch': its mean is taken for you, over the whole batch."
            )
        losses, rows = mtf.to_float(losses), [losses.shape.get_dim_by_name("batch")]
        mask = (
            mtf.to_float(self.loss_mask(labels))
            if self.loss_mask
            else mtf.ones(labels.mesh, losses.shape)
        )
        if set(mask.shape.dims) != set(losses.shape.dims):
            raise UsageError(
                f"loss_mask returned {mask.shape}, and loss_fn {losses.shape}. Make them alike."
            )
        sums = mtf.reduce_sum(losses * mask, output_shape=rows)
        return sums, mtf.reduce_sum(mask, output_shape=rows)


@dataclasses.dataclass(frozen=True)
class Apply:
    """The program that returns the last layer's outputs, or each row's loss if given `targets`."""

    network: ListNetwork

    def build(self, features: Features) -> Built:
        features = self.network.joined(features)
        outputs = self.network.forward(features["inputs"], is_training=False)
        if "targets" in features:
            losses, counts = self.network.row_losses(outputs, features["targets"])
            return Built({"losses": losses, "counts": counts})
        return Built({f"{number:03}": _rows_first(x) for number, x in enumerate(_tensors(outputs))})


def _rows_first(x: Any) -> Any:
    batch = x.shape.get_dim_by_name("batch")
    return mtf.transpose(mtf.to_float(x) if x.dtype.is_floating else x, [batch, *(x.shape - batch)])


def _tensors(x: Any) -> list[Any]:
    return list(x) if isinstance(x, tuple) else [x]


def _checked(result: Any, number: int, layer: Any) -> Any:
    if not all(isinstance(x, mtf.Tensor) for x in _tensors(result) or [None]):
        raise UsageError(
            f"Layer {number}, {_kind_of(layer)}, returned {result!r}. A layer must return an "
            "mtf.Tensor or a tuple of them."
        )
    return result
