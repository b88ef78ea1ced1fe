"""The number formats of a run."""

import dataclasses

FORMATS = ("float32", "bfloat16")
ACTIVATION_FORMATS = (*FORMATS, "float16")
QUANTIZED_FORMATS = ("int8",)
BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclasses.dataclass(frozen=True)
class Precision:
    """The formats of activations, of weights as they are trained, and of saved weights."""

    activations: str = "float32"
    weights: str = "float32"
    checkpoints: str = "float32"


def multiplies_in_bfloat16(compute_capability: str) -> bool:
    """Whether a GPU has bfloat16 units. It is "7.5" for Colab's T4, and like "gfx90a" on AMD's.

    NVIDIA's have had them since Ampere, and AMD's since the MI100 and RDNA 3.
    """
    if compute_capability.startswith("gfx"):
        return not compute_capability.startswith(("gfx900", "gfx906", "gfx10"))
    major = compute_capability.partition(".")[0]
    return major.isdigit() and int(major) >= 8
