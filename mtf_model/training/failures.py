"""Turns a runtime's own errors into ones that say what to do."""

import contextlib
import re
from collections.abc import Iterator

import jax
import tensorflow as tf

from mtf_model.errors import HostLostError, TrainingError, UsageError
from mtf_model.plan.plan import Plan
from mtf_model.runtime import hosts


class RunStoppedError(TrainingError):
    """Why a run stopped and what to do. What is safe is known only once its last save has ended."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}")
        self._cause, self._advice = cause, advice

    def saying(self, what_is_safe: str) -> TrainingError:
        return TrainingError(f"{self._cause} {what_is_safe} {self._advice}")


class DivergedError(RunStoppedError):
    """A value that is not finite. `sound_step` is the last whose weights gave a finite loss."""

    def __init__(self, cause: str, sound_step: int) -> None:
        advice = "Lower the learning rate, set clip_gradient_norm, or use precision='float32'."
        super().__init__(cause, advice)
        self.sound_step = sound_step


@contextlib.contextmanager
def explaining_failures(plan: Plan) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        raise _out_of_memory(plan) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if re.search("(?i)resource_exhausted|out of memory", str(error)):
            raise _out_of_memory(plan) from error
        if hosts.count() > 1 and re.search("(?i)gloo|nccl|connection|unavailable", str(error)):
            raise HostLostError from error
        raise


def _out_of_memory(plan: Plan) -> TrainingError:
    return TrainingError(
        f"The {plan.platform.upper()} ran out of memory with batch_size={plan.batch_size} and "
        f"sequence_length={plan.lengths.as_dict()}. Lower either, raise microbatches or "
        "model_parallelism, or set fully_sharded=True or precision='bfloat16'. `mtf-model plan` "
        "shows what a setting needs."
    )
