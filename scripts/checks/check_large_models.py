"""Checks that large models build and lower quickly, and that a sequence axis divides the memory.

It needs neither a TPU nor libtpu. Each model is built in a process of its own.
"""

import json
import resource
import subprocess
import sys
import time
from typing import Any

MAX_SECONDS, MAX_BYTES, MAX_SHARE = 120, 8e9, 0.35
LARGE: dict[str, dict[str, Any]] = {
    "T5-11B on v5p-128": {
        "gin_file": "t5.1.0.11B",
        "tpu_topology": "v5p-128",
        "batch_size": 2048,
        "sequence_length": {"inputs": 512, "targets": 128},
    },
    "Llama 2 7B on v6e-64": {
        "gin_file": "llama2.7B",
        "tpu_topology": "v6e-64",
        "batch_size": 256,
        "sequence_length": 4096,
        "layers": {"attention": "auto", "chunked_logits": True},
    },
}
LONG = {"gin_file": "lm.base", "batch_size": 1, "sequence_length": 16384}


def build_and_lower(name: str) -> dict[str, Any]:
    """Chooses the mesh, builds the train step, and lowers it to StableHLO for a TPU."""
    from mtf_model import MtfModel
    from mtf_model.backends.xla.lowering.programs import lower_training
    from mtf_model.backends.xla.placement import Placement
    from mtf_model.convert.stablehlo import trace_train_step

    model = MtfModel("unused", model_parallelism="auto", **LARGE[name])
    spec = model._workspace.builder.for_planning(None, None)
    placement = Placement(spec.plan.mesh, "tpu", spec.settings.fully_sharded)
    lower_training(trace_train_step(spec, 0, 1000), placement, spec.settings, fuses=True)
    ended, peak = time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"ended": ended, "bytes": peak, "plan": str(model.plan(tokens=1e11)).split("\n\n")[0]}


def share_on_a_sequence_axis() -> float:
    from mtf_model import MtfModel

    one, four = (
        MtfModel("unused", layers={"attention": "flash"}, mesh_shape=mesh, **LONG).plan(
            compile=True
        )["bytes_per_device"]
        for mesh in ("", "sequence:4")
    )
    print(f"16,384 tokens: {one / 2**20:,.0f} MiB on one CPU, {four / 2**20:,.0f} on each of four")
    return four / one


def main() -> None:
    if sys.argv[1:]:
        print(json.dumps(build_and_lower(sys.argv[1])))
        return
    misses = []
    for name in LARGE:
        began, command = time.time(), ["env", "MTF_MODEL_CACHE=off", sys.executable, __file__, name]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        seconds = found["ended"] - began
        print(f"{name}: {seconds:.0f} s and {found['bytes'] / 1e9:.1f} GB\n{found['plan']}\n")
        if seconds > MAX_SECONDS or found["bytes"] > MAX_BYTES:
            misses.append(f"{name} takes over {MAX_SECONDS} s or {MAX_BYTES / 1e9:.0f} GB.")
    if (share := share_on_a_sequence_axis()) > MAX_SHARE:
        misses.append(f"A device of sequence:4 needs {share:.2f} of one device's memory.")
    sys.exit(" ".join(misses) or 0)


if __name__ == "__main__":
    main()
