"""`model_parallelism="auto"`: the split that fits a TPU with the least communication."""

import dataclasses
from collections.abc import Iterator

from mtf_model.assembly.footprint import Footprint, Split
from mtf_model.errors import UsageError
from mtf_model.plan.batch import compute_batch_size
from mtf_model.plan.mesh import Mesh, axes_for, divisors
from mtf_model.plan.settings import Settings
from mtf_model.plan.topology import Topology, slice_of
from mtf_model.system.figures import gibibytes

# The estimate may be a quarter short, and the runtime keeps some memory for itself.
USABLE_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Choice:
    model_parallelism: int
    microbatches: int
    reason: str


def choose(footprint: Footprint, settings: Settings, topology: Topology) -> Choice:
    if topology.generation is None:
        raise UsageError(
            f"model_parallelism='auto' needs to know each device's memory, which "
            f"tpu_topology={topology.name!r} does not say. Name the slice, as in 'v5e-8'."
        )
    splits = list(_splits(footprint, settings, topology))
    fitting = [split for split in splits if fits(footprint, split, topology)]
    if not fitting:
        raise _nothing_fits(footprint, settings, topology, splits)

    best = min(fitting, key=lambda split: (footprint.communication(split), split.microbatches))
    parallelism = dict(best.mesh.axes).get("model", 1)
    too_large = sorted({str(s.mesh) for s in splits} - {str(s.mesh) for s in fitting})
    reason = (
        f"Of the meshes that fit, {best.mesh} sends the least: "
        f"{gibibytes(footprint.communication(best))} from each device in a step. "
        f"{'These do not fit: ' + '; '.join(too_large) + '. ' if too_large else ''}"
        f"With microbatches={best.microbatches} it needs about "
        f"{gibibytes(footprint.memory(best).total)} of each device's "
        f"{gibibytes(topology.generation.bytes_per_device)}."
    )
    return Choice(parallelism, best.microbatches, reason)


def fits(footprint: Footprint, split: Split, topology: Topology) -> bool:
    assert topology.generation is not None
    return footprint.memory(split).total <= USABLE_SHARE * topology.generation.bytes_per_device


def _splits(footprint: Footprint, settings: Settings, topology: Topology) -> Iterator[Split]:
    """Yields every split in which the model and the batch divide evenly."""
    for parallelism in divisors(topology.devices):
        try:
            mesh = Mesh(
                axes_for(topology, parallelism, settings.ensemble_parallelism),
                settings.layout_rules,
            )
            mesh.check_splits(footprint.sizes)
            rows = compute_batch_size(
                settings.batch_size or mesh.replicas, settings.sequence_length, mesh
            )
        except UsageError:
            continue
        for microbatches in divisors(rows // mesh.replicas):
            if settings.microbatches in (None, microbatches):
                yield Split(mesh, rows, microbatches, settings.fully_sharded)


def _nothing_fits(
    footprint: Footprint, settings: Settings, topology: Topology, splits: list[Split]
) -> UsageError:
    generation = topology.generation
    assert generation is not None
    if not splits:
        return UsageError(
            f"No mesh of the {topology.devices} devices of {topology.name} divides both the model "
            f"and batch_size={settings.batch_size}. Use a multiple of {topology.devices} rows."
        )
    least = min(footprint.memory(split).total for split in splits)
    advice = "No larger slice of it would do: shorten the sequences, or set fully_sharded=True."
    chips = 2 * topology.chips
    while chips <= generation.max_chips:
        larger = slice_of(generation, chips)
        if any(fits(footprint, split, larger) for split in _splits(footprint, settings, larger)):
            advice = f"The smallest slice that would do is {larger.name}."
            break
        chips *= 2
    return UsageError(
        f"The model does not fit tpu_topology={topology.name!r} however it is split: a device "
        f"needs at least {gibibytes(least)}, and may use {USABLE_SHARE:.0%} of its "
        f"{gibibytes(generation.bytes_per_device)}. {advice}"
    )
