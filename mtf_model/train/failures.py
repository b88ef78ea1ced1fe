"""The errors that stop a run, and the translation of a backend's errors into advice."""

import contextlib
import re
from collections.abc import Iterator

import jax

from mtf_model.backends import hosts
from mtf_model.backends.machine import is_out_of_memory
from mtf_model.config.plan import Plan
from mtf_model.errors import HostLostError, TrainingError, UsageError


class RunStoppedError(TrainingError):
    """Why a run stopped. Which step was saved is added later, once the last save has ended."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}")
        self._cause, self._advice = cause, advice

    def saying(self, what_is_saved: str) -> TrainingError:
        return TrainingError(f"{self._cause} {what_is_saved} {self._advice}")


class DivergedError(RunStoppedError):
    """A value that is not finite. `last_good_step` is the last step that may be saved."""

    def __init__(self, cause: str, last_good_step: int) -> None:
        advice = "Lower the learning rate, set clip_gradient_norm, or use precision='float32'."
        super().__init__(cause, advice)
        self.last_good_step = last_good_step


@contextlib.contextmanager
def explaining_failures(plan: Plan) -> Iterator[None]:
    """Replaces an out-of-memory error or a failed collective with an error that says what to do."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise _out_of_memory(plan) from error
        is_network_error = re.search("(?i)gloo|nccl|connection|unavailable", str(error))
        is_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if hosts.count() > 1 and is_from_jax and is_network_error:
            raise HostLostError(str(error)) from error
        raise


def _out_of_memory(plan: Plan) -> TrainingError:
    return TrainingError(
        f"The {plan.platform.upper()} ran out of memory with batch_size={plan.batch_size} and "
        f"sequence_length={plan.lengths.as_dict()}. Lower either, raise microbatches or "
        "model_parallelism, or set fully_sharded=True or precision='bfloat16'. `mtf-model plan` "
        "shows what a setting needs."
    )
