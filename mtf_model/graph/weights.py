"""Named tensors that are read lazily, and how saved ones are matched to a model's variables."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.graph.initial_values import initial_boxes, initial_value
from mtf_model.graph.outline import Variables
from mtf_model.graph.parts import Part, index_of, overlap, shape_of, whole_box
from mtf_model.system.notices import counted, log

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
        share: For a state that is spread over several hosts, where `read` needs them all. Given
            names, it returns copies of the parts that this host is to save, in groups of which
            each is held by the same hosts. Together the hosts' shares have every value once.
    """

    origin: str
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]
    identity: Hashable = dataclasses.field(default_factory=object)
    read_parts: Callable[[Collection[Part]], Values] | None = None
    share: Callable[[Collection[str]], list[dict[Part, np.ndarray]]] | None = None

    def parts(self, wanted: Collection[Part]) -> Values:
        """Yields each of some distinct parts with its value, in whichever order is cheapest."""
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
    """Returns some of the tensors under other names. `theirs` maps those to the source's."""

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
            values = initial_boxes(variables[name], seed, [part.box for part in parts])
            yield from zip(parts, values, strict=True)

    shapes = {name: variable.shape for name, variable in variables.items()}
    if source is None:
        return Weights("the initial weights", shapes, read, read_parts=read_parts)
    return Weights(source.origin, shapes, read, source.identity, read_parts)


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
