"""Recognizes the errors with which the runtimes' libraries say that memory has run out."""

import re

import jax
import tensorflow as tf


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | tf.errors.ResourceExhaustedError):
        return True
    is_jaxs = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    return is_jaxs and bool(re.search("(?i)resource_exhausted|out of memory", str(error)))
