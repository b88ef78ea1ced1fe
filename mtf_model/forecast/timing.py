"""The expected time of a step and of a run, with the assumptions behind them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.footprint import Footprint, Split
from mtf_model.assembly.step_time import SHARE_OF_THE_PEAK, StepTime, peak_of, step_time
from mtf_model.plan.plan import Plan
from mtf_model.system.figures import duration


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
