"""Refuses, before its first step, a run whose state could not be saved."""

import os
import shutil

import psutil

from mtf_model.backends import hosts
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.config.plan import Plan
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.models.program import Variables
from mtf_model.parallel.precision import BYTES


def check_room(directory: ModelDirectory, plan: Plan, variables: Variables) -> None:
    """Checks that this host's share of a checkpoint fits in its memory, and all of it on disk."""
    changing = (variable for variable in variables.values() if not variable.frozen)
    copied = sum(v.size * v.dtype.itemsize for v in changing) // hosts.count()
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if copied > memory:
        raise UsageError(
            f"A save copies {_megabytes(copied)} of the model's state to this host, which has "
            f"{_megabytes(memory)} of memory. Use a smaller model, or more or larger hosts."
        )
    if not storage.is_local(directory.path) or not hosts.is_process_0():
        return
    nearest = os.path.abspath(directory.path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    disk = shutil.disk_usage(nearest)
    needed = sum(v.size for v in variables.values()) * BYTES[plan.precision.checkpoints]
    # Some mounted drives report a size of 0.
    if disk.total and needed > disk.free:
        raise UsageError(
            f"A checkpoint takes {_megabytes(needed)}, and the disk of model_dir="
            f"{directory.path!r} has {_megabytes(disk.free)} free. Make room, or choose another."
        )


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
