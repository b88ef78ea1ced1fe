"""Linear warm-up with cosine decay, which is AdamW's default learning rate schedule."""

import math
from typing import Any

import gin
import tensorflow.compat.v1 as tf


@gin.configurable
def warmup_cosine(
    step: Any,
    total_train_steps: int,
    offset: int = 0,
    peak_rate: float = 1e-4,
    warmup_steps: int | None = None,
    final_fraction: float = 0.1,
) -> Any:
    """Warms up linearly to `peak_rate`, then decays along a cosine to `final_fraction` of it.

    The run goes from the step `offset` to `total_train_steps`. The warm-up is by default its first
    hundredth, and at least one step.
    """
    length = total_train_steps - offset
    warmup = max(1, length // 100 if warmup_steps is None else warmup_steps)
    done = tf.cast(step - offset + 1, tf.float32)
    progress = tf.clip_by_value((done - warmup) / max(1, length - warmup), 0.0, 1.0)
    decay = final_fraction + (1 - final_fraction) * (1 + tf.cos(math.pi * progress)) / 2
    return peak_rate * tf.minimum(done / warmup, 1.0) * decay
