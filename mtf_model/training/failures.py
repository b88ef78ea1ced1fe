"""Turns a runtime's own errors into ones that say what to do."""

import contextlib
import re
from collections.abc import Iterator

import jax
import tensorflow as tf

from mtf_model.errors import HostLostError, TrainingError, UsageError
from mtf_model.plan.plan import Plan
from mtf_model.runtime import hosts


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
