"""Compiles train steps of several models and meshes, and checks `plan`'s memory against them.

With libtpu it compiles for TPUs, in bfloat16. Without, it compiles for virtual CPU devices, in
float32 and with models that a CPU's compiler can take.
"""

import importlib.util
import sys
from typing import Any

from mtf_model import MtfModel

TOLERANCE = 0.15
T5 = {"batch_size": 128, "sequence_length": {"inputs": 512, "targets": 128}}
SMALL, LM = {**T5, "batch_size": 16}, {"batch_size": 8, "sequence_length": 1024}
ON_TPUS: dict[str, dict[str, Any]] = {
    "t5.1.0.base": {**T5, "tpu_topology": "v5e-8", "model_parallelism": 1},
    "t5.1.0.3B": {**T5, "tpu_topology": "v5p-8", "model_parallelism": 4},
}
ON_CPUS: dict[str, dict[str, Any]] = {
    "t5.1.0.small": {**SMALL, "microbatches": 1},
    "t5.1.1.small": {**SMALL, "microbatches": 2, "layers": {"recompute": "minimal"}},
    "t5.1.0.base": {**SMALL, "microbatches": 1, "mesh_shape": "batch:2,model:2"},
    "t5.1.1.base": {**SMALL, "microbatches": 1, "mesh_shape": "batch:4", "fully_sharded": True},
    "lm.base": {**LM, "microbatches": 1, "layers": {"attention": "flash", "chunked_logits": True}},
    "gpt2.small": {**LM, "microbatches": 1, "mesh_shape": "sequence:4"},
}


def main() -> None:
    runs, worst = ON_TPUS if importlib.util.find_spec("libtpu") else ON_CPUS, 0.0
    print("| Model | Devices | Estimate, MiB | The compiler's | Error |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or runs:
        plan = MtfModel("unused", gin_file=name, **runs[name]).plan(compile=True)
        estimated, compiled = plan["estimated_bytes_per_device"], plan["bytes_per_device"]
        error = estimated / compiled - 1
        worst = max(worst, abs(error))
        devices = f"{plan['tpu_topology'] or 'CPU'} {plan['mesh_shape']}"
        sizes = f"{estimated / 2**20:,.0f} | {compiled / 2**20:,.0f}"
        print(f"| {name} | {devices} | {sizes} | {error:+.0%} |", flush=True)
    if worst > TOLERANCE:
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
