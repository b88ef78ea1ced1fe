"""Which fused kernel, if any, computes an attention of a given shape on a given platform."""

import dataclasses

PALLAS, CUDNN = "Pallas", "cuDNN"
# Both kernels take a bias only as a whole matrix of queries by keys. One that differs between heads
# is kept to 8 MiB a head, and a mask that all heads share to 128 MiB a row.
_MOST_OF_A_BIAS, _MOST_OF_A_MASK = 2048**2, 8192**2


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
        """Returns the kernel that JAX has for it on "tpu" or "gpu". The limits are the kernels'."""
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
        most = _MOST_OF_A_BIAS if self.has_bias or kernel == PALLAS else _MOST_OF_A_MASK
        is_too_large = (self.has_bias or has_mask) and self.queries * self.keys > most
        return kernel if takes_channels and not is_too_large else None
