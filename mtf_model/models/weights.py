"""A model's weights as named tensors that are read lazily and by shard, or else initialized.

`Weights` stands for a checkpoint or any other source. `fitted` matches a source to a model's
variables, and gives initial values to those that the source lacks.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat.graph_mode import eagerly
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, log
from mtf_model.models import randomness
from mtf_model.models.program import Variables, VariableSpec

# A rectangular slice of a tensor: the start and the stop in each dimension.
Box = tuple[tuple[int, int], ...]

# For each stateful random operation: the stateless one that gives the same numbers, and how far
# four values advance Philox's counter.
_STATELESS = {
    "RandomStandardNormal": ("StatelessRandomNormalV2", 1),
    "RandomUniform": ("StatelessRandomUniformV2", 1),
    "TruncatedNormal": ("StatelessTruncatedNormalV2", 256),
}
_PHILOX = 1
_ARITHMETIC = {"Add": np.add, "AddV2": np.add, "Mul": np.multiply}
_VALUES_AT_ONCE = 2**22
# These are called directly, since making a variable takes much longer than drawing a small one.
_USUAL_INITIALIZERS = (
    tf.ones_initializer,
    tf.random_normal_initializer,
    tf.truncated_normal_initializer,
    tf.variance_scaling_initializer,
)

# Returns a range of a flattened variable's initial values.
_Draw = Callable[[int, int], np.ndarray]


class Part(NamedTuple):
    """A slice of a named tensor, such as one device's shard."""

    name: str
    box: Box


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """Returns the box that an index, such as that of a device's shard, takes from a shape."""
    return tuple(each.indices(size)[:2] for each, size in zip(index, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box | None:
    """Returns the intersection of two boxes, or None if it is empty."""
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if first == second or all(start < stop for start, stop in common) else None


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Returns the index of a box in the whole tensor, or in an array that holds `within`."""
    origin = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(a - first, b - first) for (a, b), first in zip(box, origin, strict=True))


def initial_value(variable: VariableSpec, seed: int) -> np.ndarray:
    """Returns the whole value, which depends on the seed and the variable's name alone."""
    if isinstance(variable.initializer, tf.zeros_initializer):
        return np.zeros(variable.shape, variable.dtype)
    value = _initial_tensor(variable, seed)
    config = tf.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(graph=value.graph, config=config) as session:
        return np.asarray(session.run(value), variable.dtype)


def _initial_boxes(variable: VariableSpec, seed: int, boxes: Sequence[Box]) -> list[np.ndarray]:
    """Returns slices of `initial_value`, where possible without making the whole tensor.

    TensorFlow's random initializers scale and shift the output of Philox, a generator that can
    start anywhere in its sequence. So a host can draw only its own rows, and get the same values.
    """
    shape = variable.shape
    if list(boxes) == [whole_box(shape)]:
        return [initial_value(variable, seed)]
    values = [np.zeros(shape_of(box), variable.dtype) for box in boxes]
    if isinstance(variable.initializer, tf.zeros_initializer):
        return values
    draw = _as_draw(_initial_tensor(variable, seed))
    if draw is None:
        whole = initial_value(variable, seed)
        return [whole[index_of(box)].copy() for box in boxes]
    width = math.prod(shape[1:])
    rows = max(1, _VALUES_AT_ONCE // width)
    last = max(box[0][1] for box in boxes)
    for first in range(min(box[0][0] for box in boxes), last, rows):
        band = ((first, min(first + rows, last)), *whole_box(shape[1:]))
        drawn = draw(first * width, band[0][1] * width).reshape(shape_of(band))
        for box, value in zip(boxes, values, strict=True):
            if common := overlap(box, band):
                value[index_of(common, box)] = drawn[index_of(common, band)]
    return values


def _initial_tensor(variable: VariableSpec, seed: int) -> Any:
    initializer = variable.initializer
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        tf.set_random_seed(randomness.name_key(f"{seed}/{variable.name}"))
        if isinstance(initializer, _USUAL_INITIALIZERS):
            return initializer(list(variable.shape), dtype=tf.float32)
        shape = variable.shape if initializer is None or callable(initializer) else None
        return tf.get_variable("value", shape, initializer=initializer).initial_value


def _as_draw(tensor: Any) -> _Draw | None:
    """Returns a `_Draw` for a tensor of scaled and shifted random numbers, or else None."""
    operation = tensor.op
    if operation.type in _ARITHMETIC and operation.inputs[1].shape.rank == 0:
        inner, scalar = _as_draw(operation.inputs[0]), _scalar(operation.inputs[1])
        if inner is None or scalar is None:
            return None
        return lambda start, stop: _ARITHMETIC[operation.type](inner(start, stop), scalar)
    if operation.type not in _STATELESS or tensor.dtype != tf.float32:
        return None
    stateless, stride = _STATELESS[operation.type]
    seeds = [operation.get_attr(name) % 2**64 for name in ("seed", "seed2")]

    def draw(start: int, stop: int) -> np.ndarray:
        groups, extra = divmod(start, 4)
        with eagerly(), tf.device("/cpu:0"):
            return getattr(tf.raw_ops, stateless)(
                shape=[extra + stop - start],
                key=np.array(seeds[:1], np.uint64),
                counter=np.array([groups * stride, seeds[1]], np.uint64),
                alg=_PHILOX,
            ).numpy()[extra:]

    return draw


def _scalar(tensor: Any) -> Any:
    """Returns a constant's value. A uniform initializer's scale is a difference of two."""
    if tensor.op.type != "Sub":
        return tf.get_static_value(tensor)
    high, low = map(tf.get_static_value, tensor.op.inputs)
    return None if high is None or low is None else high - low


Values = Iterator[tuple[Part, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Weights:
    """Tensors under Mesh TensorFlow's variable names, which are read one at a time.

    Attributes:
        origin: Where they come from, for messages.
        shapes: The shape of each.
        read: Returns one by name.
        identity: Equal for two `Weights` only if their values are.
        read_parts: Does what `parts` does, if that can be done without reading whole tensors.
        share: Set for a state that is sharded over several hosts, where `read` is a collective.
            Given names, it returns copies of the shards that this host must save, grouped by the
            hosts that hold them. Each value is saved by exactly one host.
        on_devices: Set for a state that is being trained. Returns a tensor as an array there.
    """

    origin: str
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]
    identity: Hashable = dataclasses.field(default_factory=object)
    read_parts: Callable[[Collection[Part]], Values] | None = None
    share: Callable[[Collection[str]], list[dict[Part, np.ndarray]]] | None = None
    on_devices: Callable[[str], Any] | None = None

    def parts(self, wanted: Collection[Part]) -> Values:
        """Yields each wanted part with its value, in whichever order is cheapest."""
        if self.read_parts:
            yield from self.read_parts(wanted)
            return
        for name, parts in by_name(wanted).items():
            whole = self.read(name)
            for part in parts:
                yield part, cut(whole, part)

    def each(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields every tensor whole, in whichever order is cheapest."""
        wanted = [Part(name, whole_box(shape)) for name, shape in self.shapes.items()]
        return ((part.name, value) for part, value in self.parts(wanted))


def by_name(parts: Collection[Part]) -> dict[str, list[Part]]:
    grouped = collections.defaultdict(list)
    for part in parts:
        grouped[part.name].append(part)
    return grouped


def cut(whole: np.ndarray, part: Part) -> np.ndarray:
    """Returns a part of a tensor. It is never a view that would keep the rest in memory."""
    return whole if part.box == whole_box(whole.shape) else whole[index_of(part.box)].copy()


def in_memory(origin: str, arrays: Mapping[str, np.ndarray]) -> Weights:
    return Weights(
        origin, {name: array.shape for name, array in arrays.items()}, arrays.__getitem__
    )


def renamed(source: Weights, theirs: Mapping[str, str]) -> Weights:
    """Returns some of the tensors under new names. `theirs` maps each new name to the old one."""

    def read_parts(wanted: Collection[Part]) -> Values:
        ours = collections.defaultdict(list)
        for part in wanted:
            ours[Part(theirs[part.name], part.box)].append(part)
        return ((part, value) for found, value in source.parts(ours) for part in ours[found])

    shapes = {name: source.shapes[saved] for name, saved in theirs.items()}
    return Weights(
        source.origin, shapes, lambda name: source.read(theirs[name]), read_parts=read_parts
    )


def fitted(
    variables: Variables, source: Weights | None, seed: int, partial: bool = False
) -> Weights:
    """Returns a value for each variable, in its dtype: the source's, or else its initial one.

    Args:
        variables: What the model has.
        source: What was saved, if anything. It may lack optimizer state.
        seed: Decides the initial values.
        partial: Whether the source may also lack weights, as a pretrained model may.
    """
    saved = source.shapes if source else {}
    if source:
        _check(variables, source, partial)

    def read(name: str) -> np.ndarray:
        if source and name in saved:
            value = _resized(np.asarray(source.read(name)), variables[name].shape)
            return value.astype(variables[name].dtype, copy=False)
        return initial_value(variables[name], seed)

    def read_parts(wanted: Collection[Part]) -> Values:
        if source:
            for part, value in _padded(source, [part for part in wanted if part.name in saved]):
                yield part, value.astype(variables[part.name].dtype, copy=False)
        for name, parts in by_name([part for part in wanted if part.name not in saved]).items():
            values = _initial_boxes(variables[name], seed, [part.box for part in parts])
            yield from zip(parts, values, strict=True)

    shapes = {name: variable.shape for name, variable in variables.items()}
    if source is None:
        return Weights("the initial weights", shapes, read, read_parts=read_parts)
    return dataclasses.replace(source, shapes=shapes, read=read, read_parts=read_parts, share=None)


def _padded(source: Weights, wanted: Collection[Part]) -> Values:
    """Yields parts that may reach past a tensor's masked vocabulary rows, with zeros there."""
    inside = collections.defaultdict(list)
    for part in wanted:
        box = overlap(part.box, whole_box(source.shapes[part.name]))
        if box is None:
            yield part, np.zeros(shape_of(part.box), np.float32)
        else:
            inside[Part(part.name, box)].append(part)
    for found, value in source.parts(inside):
        for part in inside[found]:
            yield part, _resized(np.asarray(value), shape_of(part.box))


def _resized(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cuts or zero-pads a value to a shape. They differ only in masked vocabulary rows."""
    if value.shape == shape:
        return value
    kept = value[tuple(map(slice, shape))]
    return np.pad(kept, [(0, size - has) for size, has in zip(shape, kept.shape, strict=True)])


def _check(variables: Variables, source: Weights, partial: bool) -> None:
    weights = [name for name, variable in variables.items() if variable.trainable]
    reshaped = [n for n, v in variables.items() if not v.accepts(source.shapes.get(n, v.shape))]
    missing = [name for name in weights if name not in source.shapes]
    advice = (
        "Leave out the gin settings or model_type that change the architecture, or train from "
        "scratch in a new model_dir."
    )
    for name in reshaped:
        sizes = zip(variables[name].dimensions, source.shapes[name], strict=False)
        changed = [(*dimension, saved) for dimension, saved in sizes if dimension[1] != saved]
        if [dimension for dimension, _, _ in changed] == ["vocab"]:
            raise UsageError(
                f"The vocabulary is the wrong size for {source.origin}: once padded it has "
                f"{changed[0][1]:,} tokens, and {name} has {changed[0][2]:,}. Give the vocabulary "
                "that the model was trained with, and as many extra ids."
            )
    if reshaped:
        name = reshaped[0]
        model_shape = ", ".join(f"{d}={size}" for d, size in variables[name].dimensions)
        raise UsageError(
            f"The model does not match {source.origin}: {name} has shape [{model_shape}] in the "
            f"model and {list(source.shapes[name])} there "
            f"({counted(len(reshaped), 'variable')} in all). {advice}"
        )
    if missing and (not partial or len(missing) == len(weights)):
        raise UsageError(f"{source.origin} lacks {_some(missing)} that the model has. {advice}")
    if missing:
        log.warning(f"{source.origin} lacks {_some(missing)}, which will start from scratch.")

    unused = [n for n in source.shapes if n not in variables and not is_optimizer_state(n)]
    if unused and not partial:
        raise UsageError(f"{source.origin} has {_some(unused)} that the model lacks. {advice}")
    if unused:
        log.warning(f"The model has no use for {_some(unused)} of {source.origin}.")


def is_optimizer_state(name: str) -> bool:
    """Whether a saved tensor is named as Mesh TensorFlow's optimizers name their state."""
    return "_slot_" in name or name.endswith(("/adam_m", "/adam_v", "_momentum_v"))


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= 2 else [*names[:2], "..."]
    return f"{counted(len(names), 'weight')} ({', '.join(shown)})"
