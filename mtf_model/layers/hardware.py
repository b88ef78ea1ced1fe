"""What a model's layers are told of the hardware, and which attention kernel follows from it."""

import dataclasses

from mtf_model.io.messages import say_once
from mtf_model.layers.options import Layers

PALLAS, CUDNN = "Pallas", "cuDNN"
# Both kernels take a bias only as a whole matrix of queries by keys. So a bias for each head is
# limited to 8 MiB a head, and a mask that all heads share to 128 MiB a row.
_MAX_BIAS_SIZE, _MAX_MASK_SIZE = 2048**2, 8192**2
# A fused kernel works on blocks of this length, so it gains nothing on a shorter one.
_SHORTEST_FUSED = 128
_MAX_DENSE_LOGITS = 1024**2
# Rows of more tokens than this are `long_rows`, unless a user gave the lengths.
LONGEST_DENSE_ROW = 2048


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    """An attention's sizes, and what it adds to its logits.

    Attributes:
        channels: The size of a head.
        has_bias: Whether there is a relative bias or a sliding window.
        has_segments: Whether packed examples or padding are masked.
        has_priorities: Whether there is an order other than the causal one, as in a prefix LM.
    """

    queries: int
    keys: int
    channels: int
    dtype: str
    has_bias: bool
    has_segments: bool
    has_priorities: bool

    def fused_kernel(self, platform: str | None) -> str | None:
        """Returns the fused kernel that supports this attention on a platform, if one does."""
        channels = self.channels
        if platform == "tpu" and self.dtype == "bfloat16":
            kernel, has_mask = PALLAS, self.has_priorities
            takes_channels = channels <= 128 or channels % 128 == 0
        elif platform == "gpu" and self.dtype in ("bfloat16", "float16"):
            kernel, has_mask = CUDNN, self.has_priorities or self.has_segments
            takes_channels = channels <= 128 and channels % 8 == 0
        else:
            return None
        # Only cuDNN can broadcast a mask over the heads.
        most = _MAX_BIAS_SIZE if self.has_bias or kernel == PALLAS else _MAX_MASK_SIZE
        is_too_large = (self.has_bias or has_mask) and self.queries * self.keys > most
        return kernel if takes_channels and not is_too_large else None


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a model runs on. It changes the computation, but not the results or the saved config.

    Attributes:
        platform: "cpu", "gpu" or "tpu" on the xla runtime. None on the estimator runtime.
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
        elif shape.queries * shape.keys > _MAX_DENSE_LOGITS:
            where = "for long sequences"
        else:
            say_once("Attention is dense for short sequences.")
            return False
        how = f"{kernel}'s fused kernel" if kernel else "flash attention in XLA's own operations"
        say_once(f"Attention is {how} {where}.")
        return True
