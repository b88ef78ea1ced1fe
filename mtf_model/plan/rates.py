"""The published peak rates of accelerators.

The TPUs' are from the Cloud TPU documentation, JAX's `tpu_info` and "How to Scale Your Model"
(Austin et al., 2025), and v2's links from Jouppi et al., 2020. The GPUs' are from NVIDIA's data
sheets, without sparsity.
"""

import dataclasses
import re

_TERA, _GIGA = 1e12, 1e9
# A TPU makes a full-precision float32 product of six in bfloat16.
_PASSES_OF_FLOAT32 = 6


@dataclasses.dataclass(frozen=True)
class Rates:
    """What one device does in a second.

    Attributes:
        flops: Of matrix products in 16 bits.
        memory_bytes: Read from or written to its own memory.
        sent_bytes: Sent to its neighbours in a ring.
    """

    flops: float
    float32_flops: float
    memory_bytes: float
    sent_bytes: float

    @classmethod
    def of_tpu(cls, tera_flops: float, memory: float, link: float, devices: int) -> "Rates":
        """Takes a chip's rates, with bytes in GB/s. A ring uses two of its links, one each way."""
        flops = tera_flops * _TERA / devices
        per_device = (memory * _GIGA / devices, 2 * link * _GIGA / devices)
        return cls(flops, flops / _PASSES_OF_FLOAT32, *per_device)


# TFLOP/s in 16 bits and in float32, and GB/s of memory and of NVLink or PCIe, by the first match.
_GPUS = {
    r"\bB200": (2250, 75, 8000, 900),
    r"\bH200 NVL": (835, 60, 4800, 450),
    r"\bH200": (989, 67, 4800, 450),
    r"\bH100 NVL": (835, 60, 3900, 300),
    r"\bH100 PCIe": (756, 51, 2000, 64),
    r"\bH100": (989, 67, 3350, 450),
    r"\bA100.*80GB": (312, 19.5, 2039, 300),
    r"\bA100": (312, 19.5, 1555, 300),
    r"\bL4\b": (121, 30, 300, 32),
    r"\bT4\b": (65, 8.1, 320, 16),
}


def rates_of_gpu(kind: str) -> Rates | None:
    """Returns the rates of a GPU with a name such as "NVIDIA H100 80GB HBM3", if they are known."""
    for pattern, (flops, float32, memory, link) in _GPUS.items():
        if re.search(pattern, kind):
            return Rates(flops * _TERA, float32 * _TERA, memory * _GIGA, link * _GIGA)
    return None
