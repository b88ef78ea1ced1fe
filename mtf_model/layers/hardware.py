"""What a model's layers are told of the hardware, and the choices that follow from it."""

import dataclasses

from mtf_model.layers.options import Layers
from mtf_model.plan.attention import AttentionShape
from mtf_model.system.notices import say_once

# A fused kernel works on blocks of this length, so it gains nothing on a shorter one.
_SHORTEST_FUSED = 128
_MOST_DENSE_LOGITS = 1024**2
# Rows of more tokens than this are `long_rows`, unless a user gave the lengths.
LONGEST_DENSE_ROW = 2048


@dataclasses.dataclass(frozen=True)
class Hardware:
    """It changes how results are computed, and never the results or the saved config.

    Attributes:
        platform: "cpu", "gpu" or "tpu" on the xla runtime. The estimator one has no fused kernels.
        splits_sequences: Whether the xla runtime splits lengths over a `sequence` axis.
        recompute: The policy that `model_parallelism="auto"` chose, if it chose one.
        long_rows: Whether the rows are too long to hold whole matrices of attention's logits.
        chunked_logits: Whether to hold the model's logits for only a few positions at a time. This
            suits only a program that reads nothing of them but the targets' cross-entropy.
    """

    platform: str | None = None
    splits_sequences: bool = False
    recompute: str | None = None
    long_rows: bool = False
    chunked_logits: bool = False

    def applied_to(self, options: Layers) -> Layers:
        if (self.splits_sequences or self.long_rows) and options.attention == "dense":
            options = dataclasses.replace(options, attention="auto")
        if self.chunked_logits and not options.gather_logits and options.float32_loss is not False:
            options = dataclasses.replace(options, chunked_logits=True)
        return dataclasses.replace(options, recompute=self.recompute or options.recompute)

    def prefers_flash(self, shape: AttentionShape) -> bool:
        """Decides `attention="auto"` for one layer, and says what it chose."""
        kernel = shape.fused_kernel(self.platform)
        if self.splits_sequences:
            where = "on the mesh's sequence axis"
        elif kernel and min(shape.queries, shape.keys) >= _SHORTEST_FUSED:
            where = f"from {_SHORTEST_FUSED} tokens"
        elif shape.queries * shape.keys > _MOST_DENSE_LOGITS:
            where = "for long sequences"
        else:
            say_once("Attention is dense for short sequences.")
            return False
        how = f"{kernel}'s fused kernel" if kernel else "flash attention in XLA's own operations"
        say_once(f"Attention is {how} {where}.")
        return True
