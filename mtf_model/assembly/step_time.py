"""Estimates a training step's time from its footprint and the devices' published rates."""

import dataclasses

from mtf_model.assembly.footprint import Footprint, Split
from mtf_model.plan.rates import Rates

# This is an assumption and not a measurement. The best published runs of large transformers reach
# about this share of the peak, with all their other work on the device counted against it.
SHARE_OF_THE_PEAK = 0.6
# A microbatch reads the weights in both passes, and reads and writes the sums of their gradients.
_PASSES_OVER_WEIGHTS = 4


@dataclasses.dataclass(frozen=True)
class StepTime:
    """Seconds on each device. No part is taken to overlap another."""

    arithmetic: float
    weights: float
    communication: float
    idle: float = 0.0

    @property
    def total(self) -> float:
        return sum(dataclasses.astuple(self))


def step_time(footprint: Footprint, split: Split, rates: Rates) -> StepTime:
    flops = footprint.flops_per_row * split.batch_size / split.mesh.size
    moved = _PASSES_OVER_WEIGHTS * split.microbatches * footprint.working_weights(split)
    return StepTime(
        flops / (SHARE_OF_THE_PEAK * peak_of(rates, footprint.precision.activations)),
        moved / rates.memory_bytes,
        footprint.communication(split) / rates.sent_bytes,
    )


def peak_of(rates: Rates, dtype: str) -> float:
    return rates.float32_flops if dtype == "float32" else rates.flops
