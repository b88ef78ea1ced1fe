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
