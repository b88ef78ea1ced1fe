"""Compiles the kernels with Numba, and writes their machine code to standard output.

It runs as a process of its own, so that the user's process neither holds Numba nor has its settings
changed. Numba is told not to optimize, since that is quicker done once, for all the kernels.
"""

import gc
import importlib
import sys

from llvmlite import binding

from mtf_model.backends.xla.kernels import ffi, processor

_MODULES = ("product", "reductions", "attention", "rows")


def object_file() -> bytes:
    for name in _MODULES:
        importlib.import_module(f"{__package__}.{name}")
    whole, *others = (binding.parse_assembly(e.inspect_llvm()) for e in ffi.ENTRY_POINTS.values())
    for other in others:
        whole.link_in(other)
    names = {entry.native_name: name for name, entry in ffi.ENTRY_POINTS.items()}
    for value in (*whole.functions, *whole.global_variables):
        if value.name in names:
            value.name = f"mtf_model_{names[value.name]}"
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = binding.Target.from_default_triple().create_target_machine(
        processor.NAME, processor.FEATURES, opt=3, jit=True
    )
    builder = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=3))
    builder.getModulePassManager().run(whole, builder)
    return machine.emit_object(whole)


if __name__ == "__main__":
    gc.disable()
    sys.stdout.buffer.write(object_file())
