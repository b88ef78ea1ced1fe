"""A model with weights, and the compiled programs that outlast each call on it."""

import collections
import dataclasses
import threading
from collections.abc import Hashable, Mapping

import numpy as np

from mtf_model.checkpoint.weights import Weights, fitted
from mtf_model.graph.outline import Variables, outline
from mtf_model.graph.program import Batch, Program, signature_of
from mtf_model.notices import log
from mtf_model.preparation import Prepared
from mtf_model.runtime.interface import Runner, Runtime
from mtf_model.runtime.machine import runtime_for


class Runners:
    """Compiles each program once, and keeps those used most recently."""

    def __init__(self, model_dir: str, announce: bool = True) -> None:
        self._model_dir = model_dir
        self._announce = announce
        self._lock = threading.RLock()
        self._runtime: tuple[Hashable, Runtime] | None = None
        self._runners: collections.OrderedDict[object, tuple[Variables, Runner]]
        self._runners = collections.OrderedDict()

    def run(
        self,
        prepared: Prepared,
        weights: Weights,
        program: Program,
        batch: Batch,
        step: int,
        seed: int,
    ) -> Mapping[str, np.ndarray]:
        signature = signature_of(batch)
        key = (program, tuple(signature.items()))
        with self._lock:
            runtime = self._runtime_for(prepared)
            if key not in self._runners:
                built = outline(program, signature)
                fitted(built.variables, weights, seed)  # Refuses a mismatch before compiling.
                if self._announce and not self._runners:
                    prepared.announce()
                    for sentence in prepared.configuration.unused_overrides():
                        log.warning(sentence)
                while len(self._runners) >= runtime.max_runners:
                    self._runners.popitem(last=False)[1][1].close()
                self._runners[key] = (built.variables, runtime.compile(built))
            self._runners.move_to_end(key)
            variables, runner = self._runners[key]
            return runner(fitted(variables, weights, seed), batch, step, seed)

    def close(self) -> None:
        """Frees the devices of all programs and weights."""
        with self._lock:
            while self._runners:
                self._runners.popitem()[1][1].close()
            self._runtime = None

    def _runtime_for(self, prepared: Prepared) -> Runtime:
        plan, settings = prepared.plan, prepared.settings
        hardware = (
            plan.runtime,
            plan.whole_mesh,
            settings.tpu,
            settings.mesh_devices,
            settings.fully_sharded,
            settings.quantize,
        )
        if self._runtime is None or self._runtime[0] != hardware:
            self.close()
            self._runtime = (hardware, runtime_for(plan, settings, self._model_dir))
        return self._runtime[1]


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A prepared model with the weights of one step."""

    prepared: Prepared
    weights: Weights
    step: int
    runners: Runners

    def run(
        self, program: Program, batch: Batch, number: int = 0, seed: int = 0
    ) -> Mapping[str, np.ndarray]:
        """Runs a batch. Its `number` and the `seed` key any random numbers in the program."""
        return self.runners.run(self.prepared, self.weights, program, batch, number, seed)
