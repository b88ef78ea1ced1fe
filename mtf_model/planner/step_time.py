"""Estimates the time of a step and of a run, from the devices' published rates."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_model.config.plan import Plan
from mtf_model.io.messages import duration
from mtf_model.parallel.topology import Rates
from mtf_model.planner.memory import Footprint, Split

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


def time_figures(
    figures: Mapping[str, Any], footprint: Footprint, split: Split, plan: Plan, tokens: int | None
) -> dict[str, Any]:
    """Returns the times that docs/hardware.md lists. `figures` has the rest of the plan."""
    rates = plan.rates
    assert rates is not None
    whole = step_time(footprint, split, rates)
    communication = figures["estimated_bytes_sent"] / rates.sent_bytes
    time = StepTime(whole.arithmetic / plan.stages, whole.weights / plan.stages, communication)
    idle = figures.get("idle_share", 0.0)
    time = dataclasses.replace(time, idle=time.total * idle / (1 - idle))
    speed = figures["tokens_per_step"] / time.total
    least = footprint.model_flops_per_row * plan.batch_size / rates.flops / plan.whole_mesh.size
    return {
        "estimated_step_seconds": time.total,
        "estimated_time": dataclasses.asdict(time),
        "estimated_tokens_per_second": speed,
        "estimated_mfu": least / time.total,
        **({"tokens": tokens, "estimated_seconds": tokens / speed} if tokens else {}),
        "assumptions": {
            "peak_flops": peak_of(rates, plan.precision.activations),
            "share_of_the_peak": SHARE_OF_THE_PEAK,
            "memory_bytes_per_second": rates.memory_bytes,
            "sent_bytes_per_second": rates.sent_bytes,
        },
    }


def time_rows(figures: Mapping[str, Any]) -> dict[str, str]:
    if "assumptions" not in figures:
        return {}
    parts, assumed = figures["estimated_time"], figures["assumptions"]
    bases = {
        "arithmetic": f"at {assumed['share_of_the_peak']:.0%} of a device's peak, "
        f"{assumed['peak_flops'] / 1e12:,.0f} TFLOP/s",
        "weights": f"in and out of memory at {assumed['memory_bytes_per_second'] / 1e9:,.0f} GB/s",
        "communication": f"at {assumed['sent_bytes_per_second'] / 1e9:,.0f} GB/s, with no overlap",
        "idle": "with equal stages",
    }
    rows = {
        "Step": f"about {duration(figures['estimated_step_seconds'])}, which is "
        f"{figures['estimated_tokens_per_second']:,.0f} tokens/s with no padding, and an MFU of "
        f"{figures['estimated_mfu']:.0%}",
        **{f"  {n}": f"{duration(seconds)}, {bases[n]}" for n, seconds in parts.items() if seconds},
    }
    if "tokens" in figures:
        rows["Run"] = (
            f"about {duration(figures['estimated_seconds'])} for {figures['tokens']:,} tokens"
        )
    return rows
