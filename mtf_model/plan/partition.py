"""Divides a model's layers among the stages of a pipeline."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError, whole_number

Partition = str | tuple[int, ...]
_BY_KIND = ("type:", "layer:")


@dataclasses.dataclass(frozen=True)
class Layer:
    """One item of a model's list: its name, its type, and the size of each weight it reads."""

    name: str
    kind: str
    weights: Mapping[str, int]


def parameters_of(layers: Sequence[Layer]) -> int:
    """Counts the layers' weights. One that they share counts once."""
    return sum({name: size for layer in layers for name, size in layer.weights.items()}.values())


def check_partition(name: str, value: Any) -> Partition:
    """Reads a method, or the layers at which the stages after the first begin."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\s*,\s*\d+)*\s*", value):
        value = [int(part) for part in value.split(",")]
    if isinstance(value, list | tuple):
        return tuple(whole_number(f"{name}'s boundary", part, minimum=0) for part in value)
    if isinstance(value, str) and value.startswith(_BY_KIND):
        try:
            re.compile(value.partition(":")[2])
        except re.error as error:
            raise UsageError(f"{name}={value!r} holds no regular expression: {error}.") from None
    elif value not in ("uniform", "parameters"):
        raise UsageError(
            f"{name}={value!r} is unknown. Use one of: parameters, uniform, type:REGEX, "
            "layer:REGEX, or a list of the layers at which stages begin, such as [4, 9]."
        )
    return str(value)


def boundaries(
    layers: Sequence[Layer], stages: int, partition: Partition, virtual: int = 1
) -> tuple[int, ...]:
    """Returns the layers, numbered from 0, at which the virtual stages after the first begin."""
    setting = f"pipeline_stages={stages}" + (
        f" times virtual_stages={virtual}" if virtual > 1 else ""
    )
    stages *= virtual
    if stages > len(layers):
        raise UsageError(
            f"{setting} is more than the model's {len(layers)} layers, and each "
            f"stage needs one. Use at most {len(layers)}."
        )
    if isinstance(partition, tuple):
        return _explicit(partition, len(layers), stages, setting)
    if partition == "parameters":
        return _balanced(layers, stages)
    pattern = "" if partition == "uniform" else partition.partition(":")[2]
    matching = [
        n for n, layer in enumerate(layers) if re.search(pattern, layer.kind, re.IGNORECASE)
    ]
    if len(matching) < stages:
        raise UsageError(
            f"partition={partition!r} matches {len(matching) or 'none'} of the layers, and "
            f"{setting} needs one for each stage. The layers' types are: "
            f"{', '.join(dict.fromkeys(layer.kind for layer in layers))}."
        )
    each, extra = divmod(len(matching), stages)
    return tuple(matching[stage * each + min(stage, extra)] for stage in range(1, stages))


def _explicit(given: tuple[int, ...], layers: int, stages: int, setting: str) -> tuple[int, ...]:
    has_ends = len(given) == stages + 1 and (given[0], given[-1]) == (0, layers)
    inner = given[1:-1] if has_ends else given
    is_rising = all(a < b for a, b in itertools.pairwise((0, *inner, layers)))
    if len(inner) != stages - 1 or not is_rising:
        raise UsageError(
            f"partition={list(given)} does not cut {layers} layers into {setting}. "
            f"Give {stages - 1} rising numbers from 1 to {layers - 1}: the layers, counted from 0, "
            "at which the stages after the first begin."
        )
    return inner


def _balanced(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    """Makes the largest stage as small as it can be, then the next largest, and so on."""
    size = functools.cache(lambda start, end: parameters_of(layers[start:end]))

    @functools.cache
    def best(start: int, left: int) -> tuple[list[int], tuple[int, ...]]:
        if left == 1:
            return [size(start, len(layers))], ()
        return min(
            (sorted([size(start, end), *sizes], reverse=True), (end, *cuts))
            for end in range(start + 1, len(layers) - left + 2)
            for sizes, cuts in [best(end, left - 1)]
        )

    return best(0, stages)[1]
