"""Builds a forward pass in which some weights are frozen: they get no gradient and no update.

There are three kinds. LoRA's base model keeps its variables' own names. A reference model is a copy
of the weights that are trained, as they were when the run began. A teacher is another model. The
layers need no change, since their calls of `mtf.get_variable` and `mtf.einsum` are intercepted.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals
from mtf_model.models.lora import A, B, Lora, is_matrix, is_of_an_adapter, is_target, short_name

# These begin the names of a reference model's variables, and of a teacher's.
REFERENCE, TEACHER = "reference/", "teacher/"
# In int8, the matrix W is the variables W + INT8, and W + INT8_SCALE with one for each output.
INT8, INT8_SCALE = "/int8", "/int8_scale"


class FrozenVariable(mtf.Variable):  # type: ignore[misc]
    """A weight that a run reads and never changes."""


@dataclasses.dataclass(frozen=True)
class Freezing:
    """A run's LoRA settings, which freeze the base model, and the dtype of all frozen matrices."""

    lora: Lora | None = None
    dtype: str | None = None

    @contextlib.contextmanager
    def applied(self, role: str = "", has_dropout: bool = False) -> Iterator[None]:
        """Applies to the forward pass that is built inside it.

        Args:
            role: `REFERENCE`, `TEACHER`, or "" for the model that is trained.
            has_dropout: Whether the adapters' inputs get their dropout.
        """
        lora = None if role == TEACHER else self.lora
        if not role and not lora:
            yield
            return
        weights = _Weights(role, lora, self.dtype, has_dropout)
        with (
            tf.variable_scope(role.rstrip("/")) if role else contextlib.nullcontext(),
            mesh_internals.wrapping("get_variable", weights.get),
            mesh_internals.wrapping("einsum", weights.multiply),
        ):
            yield
        weights.check()


class _Weights:
    """Makes the variables of one forward pass, and adds each adapter to its matrix's products."""

    def __init__(self, role: str, lora: Lora | None, dtype: str | None, has_dropout: bool) -> None:
        self._role, self._lora, self._dtype, self._has_dropout = role, lora, dtype, has_dropout
        self._shapes: dict[str, Any] = {}
        self._adapters: dict[Any, tuple[str, Any, Any]] = {}
        self._multiplied: set[str] = set()

    def get(
        self,
        get: Callable[..., Any],
        mesh: Any,
        name: str,
        shape: Any,
        dtype: Any = tf.float32,
        **options: Any,
    ) -> Any:
        """From `mesh` on, the arguments are those of `mtf.get_variable`."""
        is_trainable = options.get("trainable", True)
        if not is_trainable and not self._role:
            return get(mesh, name, shape, dtype, **options)
        if not isinstance(dtype, mtf.VariableDType):
            parts = ("master_dtype", "slice_dtype", "activation_dtype")
            dtype = mtf.VariableDType(*(options.get(part) or dtype for part in parts))
        scoped = f"{tf.get_variable_scope().name}/{name}".lstrip("/")
        own, lora = scoped.removeprefix(self._role), self._lora
        shape = self._shapes[own] = mtf.convert_to_shape(shape)

        def trained(suffix: str, shape: Any, initializer: Any) -> Any:
            if self._role:
                return self._frozen(mesh, scoped + suffix, shape, dtype, initializer)
            return get(mesh, name + suffix, shape, dtype, initializer=initializer)

        # A buffer that is never trained, such as BART's logits bias, is not part of LoRA's base.
        if not lora or not is_trainable or lora.trains_in_full(own):
            return trained("", shape, options.get("initializer"))
        # A reference model shares the base.
        value = self._frozen(mesh, own, shape, dtype, options.get("initializer"))
        if isinstance(value.operation, FrozenVariable):
            mesh_internals.alias_variables(mesh.graph, {scoped: value.operation})
        if lora.adapts(own, shape.dims):
            (inputs, outputs), rank = shape.dims, mtf.Dimension("lora_rank", lora.rank)
            first_a, first_b = lora.initializers(inputs.size)
            a = trained(A, mtf.Shape([inputs, rank]), first_a)
            b = trained(B, mtf.Shape([rank, outputs]), first_b)
            self._adapters[value] = (own, a, b)
        return value

    def multiply(self, einsum: Callable[..., Any], xs: Sequence[Any], *args: Any, **kw: Any) -> Any:
        """From `xs` on, the arguments are those of `mtf.einsum`."""
        product = einsum(xs, *args, **kw)
        for matrix in (x for x in xs if x in self._adapters):
            assert self._lora
            (name, a, b), (inputs, outputs) = self._adapters[matrix], matrix.shape.dims
            others = [x for x in xs if x is not matrix]
            if len(others) != 1 or set(product.shape) != {*others[0].shape, outputs} - {inputs}:
                raise _not_a_projection(name)
            self._multiplied.add(name)
            product += self._lora.update(others[0], a, b, product.shape, self._has_dropout)
        return product

    def check(self) -> None:
        """Refuses LoRA's settings if any part of them has had no effect."""
        if not (lora := self._lora):
            return
        for name, _, _ in self._adapters.values():
            if name not in self._multiplied:
                raise _not_a_projection(name)
        matrices = [n for n, shape in self._shapes.items() if is_matrix(n, shape.dims)]
        for target in lora.targets:
            if not any(is_target(target, name) for name in matrices):
                known = ", ".join(dict.fromkeys(map(short_name, matrices)))
                raise UsageError(
                    f"lora_targets has {target!r}, which names none of the model's matrices. "
                    + (f"Choose among: {known}." if known else "It has none of two dimensions.")
                )
        if lora.also_train and not any(map(lora.trains_in_full, self._shapes)):
            raise UsageError(
                f"lora_also_train={lora.also_train!r} matches none of the model's variables. Their "
                f"names are like {next(iter(self._shapes))!r} and {matrices[-1]!r}."
            )
        if not self._adapters:
            raise UsageError(
                f"lora_also_train={lora.also_train!r} matches all of lora_targets, so there would "
                "be no adapter. Narrow it, or leave out lora_rank."
            )

    def _frozen(self, mesh: Any, name: str, shape: Any, dtype: Any, initializer: Any) -> Any:
        read = dtype.activation_dtype
        # A weight is rounded to the activations' format when it is read, so that loses nothing.
        kept = read if read.size < dtype.slice_dtype.size else dtype.slice_dtype
        if self._dtype == "int8" and is_matrix(name, shape.dims):
            zeros = tf.zeros_initializer()
            whole = _variable(mesh, name + INT8, shape, tf.int8, read, zeros)
            scales = _variable(mesh, name + INT8_SCALE, shape[-1:], tf.float32, read, zeros)
            return whole * scales
        if self._dtype == "bfloat16" and shape.ndims > 1 and not is_of_an_adapter(name):
            kept = tf.bfloat16
        return _variable(mesh, name, shape, kept, read, initializer)


def _variable(mesh: Any, name: str, shape: Any, kept: Any, read: Any, initializer: Any) -> Any:
    """Returns the value of the frozen variable with this whole name, and makes it if it is new."""
    graph = mesh.graph
    if name not in graph.name_to_variable:
        dtype, shape = mtf.VariableDType(kept, kept, read), mtf.convert_to_shape(shape)
        scope = tf.get_variable_scope().name
        is_inside = bool(scope) and name.startswith(f"{scope}/")
        root = tf.variable_scope(graph.captured_variable_scope)
        with contextlib.nullcontext() if is_inside else root:
            local = name.removeprefix(f"{scope}/") if is_inside else name
            variable = FrozenVariable(mesh, local, shape, dtype, initializer, trainable=False)
        mesh_internals.alias_variables(graph, {name: variable})
    return graph.name_to_variable[name].value


def _not_a_projection(name: str) -> UsageError:
    return UsageError(
        f"lora_targets takes in {name}, which its layer does not use as a projection, in an "
        "mtf.einsum from its first dimension to its second. Name the other matrices."
    )
