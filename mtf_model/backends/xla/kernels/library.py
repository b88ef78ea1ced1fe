"""Loads the kernels' machine code, and registers the kernels with XLA."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from mtf_model.backends.xla.kernels import object_file

KERNELS = ("product", "attention", "unset", "copy_rows", "row_sums", "log_sum_exp", "top_k")
_loading, _counting = threading.Lock(), threading.Lock()
_shares: list[int] = []
_libraries: list["Library"] = []


class Library:
    """The loaded kernels.

    Attributes:
        panel: The number of a weight's columns that are packed together.
        targets: The name under which XLA knows each kernel.
    """

    def __init__(self, machine_code: bytes, key: str) -> None:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.targets = {name: f"mtf_model_{name}_{key[:12]}" for name in KERNELS}
        for name, target in self.targets.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(self._function(name, 1)))
        self.panel: int = self._function("panel_columns", 0)()
        self.pack = self._function("pack", 7)
        self.set_side_by_side = self._function("set_side_by_side", 1)
        # XLA may call a kernel until the process ends, so Python must never free the code.
        self._engine.detach()

    def _function(self, name: str, arguments: int) -> Any:
        kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)
        return kind(self._engine.get_function_address(f"mtf_model_{name}"))


def library() -> Library:
    with _loading:
        return _library(object_file.key())


def checks_to_disable() -> list[jax.export.DisabledSafetyCheck]:
    """Returns what lets `jax.export` pass calls of the kernels that have been loaded."""
    targets = (target for each in _libraries for target in each.targets.values())
    return [*map(jax.export.DisabledSafetyCheck.custom_call, targets)]


@contextlib.contextmanager
def sharing_the_cores(programs: int) -> Iterator[None]:
    """Has a kernel take only its share of the cores, while so many programs run side by side."""
    _change_shares(_shares.append, programs)
    try:
        yield
    finally:
        _change_shares(_shares.remove, programs)


def _change_shares(change: Callable[[int], None], programs: int) -> None:
    with _counting:
        change(programs)
        for each in _libraries:
            each.set_side_by_side(max([len(_shares), *_shares]))


@functools.cache
def _library(key: str) -> Library:
    _libraries.append(Library(object_file.content(), key))
    return _libraries[-1]
