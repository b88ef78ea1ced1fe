"""The output projection and its softmax in chunks of positions, so whole logits never exist.

Cross-entropy needs only three numbers of each position's logits. A loop computes those, and its
gradient is a second loop that projects each chunk again.
"""

from collections.abc import Callable
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.chunks import map_chunks
from mtf_model.layers.compiler_hints import Marker


class ChunkedLogits(Marker):
    """Marks logits that a loss need not read. They are computed only if something else does.

    Attributes:
        log_sum: Each position's log-sum-exp, float32 [batch, length].
        of_target: Its target's logit.
        total: The sum of its logits, over the tokens that label smoothing spreads to.
    """

    def __init__(
        self, project: Callable[[Any], Any], hidden: Any, targets: Any, size: int, is_real: Any
    ) -> None:
        """`project` turns `hidden`, or a chunk of it, into logits. `is_real` is float32 [vocab]."""
        kinds = mtf.Dimension("statistics", 3)

        def statistics(chunk: Any, wanted: Any) -> Any:
            logits = mtf.to_float(project(chunk))
            vocab = logits.shape.dims[-1]
            is_target = mtf.one_hot(mtf.maximum(wanted, 0), vocab, dtype=tf.float32)
            sums = (mtf.reduce_sum(logits * x, reduced_dim=vocab) for x in (is_target, is_real))
            return mtf.stack([mtf.reduce_logsumexp(logits, vocab), *sums], kinds.name)

        whole = project(hidden)  # It comes first, since it makes the variables.
        found = map_chunks(statistics, hidden, targets.shape.dims[-1], size, targets)
        self.log_sum, self.of_target, self.total = (
            mtf.reshape(mtf.slice(found, n, 1, kinds.name), found.shape - kinds) for n in range(3)
        )
        super().__init__([whole])
