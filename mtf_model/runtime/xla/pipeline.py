"""Runs a pipeline on the 1F1B schedule, with a thread for each stage.

Stages send each other tensors, device to device. A tied weight has a copy in each stage that reads
it. The first such stage receives all its gradients, updates it and sends the result to the others,
so the copies stay identical.
"""

import collections
import concurrent.futures
import queue
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtf_model.errors import TrainingError
from mtf_model.graph.keeping import is_offloaded
from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch, dimensions_of
from mtf_model.graph.stages.pieces import Piece
from mtf_model.graph.stages.pipelined import MICROBATCH, NORM, UPDATE, PipelinedStep
from mtf_model.graph.weights import Weights
from mtf_model.plan.pipeline_schedule import BACKWARD, passes
from mtf_model.runtime.xla.compiling import compile_pieces
from mtf_model.runtime.xla.placement import Placement, put


class Pipeline:
    """A model's state, spread over the stages, and the compiled step that advances it."""

    def __init__(self, outline: Outline, placements: Sequence[Placement], state: Weights) -> None:
        assert isinstance(outline.program, PipelinedStep)
        self._outline, self._microbatches = outline, outline.program.microbatches
        self._stages = [_Stage(placement) for placement in placements]
        self._readers: dict[str, list[_Stage]] = collections.defaultdict(list)
        for piece, program in compile_pieces(outline, placements):
            stage = self._stages[piece.stage]
            stage.add(piece, program)
            for name in [*piece.takes, *piece.variables]:
                if stage not in self._readers[name]:
                    self._readers[name].append(stage)
        self._unread = {}
        for name, value in state.each():
            variable = outline.variables[name]
            for stage in self._readers[name]:
                stage.state[name] = put(value, stage.placement.of_variable(variable.dimensions))
            if not self._readers[name]:
                self._unread[name] = value

    def step(self, batch: Batch, step: int, seed: int) -> Mapping[str, Any]:
        """Makes one update, and returns the step's outputs."""
        with concurrent.futures.ThreadPoolExecutor(len(self._stages), "stage") as threads:
            runs = [
                threads.submit(self._run, n, batch, step, seed) for n in range(len(self._stages))
            ]
        for error in (run.exception() for run in runs):
            if error and not isinstance(error, _OtherStageFailedError):
                raise error
        return runs[-1].result()

    def weights(self, step: int) -> Weights:
        def read(name: str) -> np.ndarray:
            holders = self._readers[name]
            return np.array(holders[0].state[name]) if holders else self._unread[name]

        shapes = {name: variable.shape for name, variable in self._outline.variables.items()}
        return Weights(f"the weights at step {step}", shapes, read)

    def _run(self, number: int, batch: Batch, step: int, seed: int) -> Mapping[str, Any]:
        try:
            return self._work(number, batch, step, seed)
        except BaseException:
            for stage in self._stages:
                stage.inbox.put(None)
            raise

    def _work(self, number: int, batch: Batch, step: int, seed: int) -> Mapping[str, Any]:
        """Runs one stage's part of a step: its passes, its share of the norm, and its update."""
        stage, signature = self._stages[number], self._outline.signature
        placement = stage.placement
        features = {
            n: put(x, placement.of_feature(signature[n].dimensions)) for n, x in batch.items()
        }

        def scalar(value: int) -> jax.Array:
            return put(np.asarray(value, np.int32), placement.everywhere)

        counters, sums = (scalar(step), scalar(seed)), stage.zeros()

        def run(phase: str, microbatch: int | None = None) -> Mapping[str, Any]:
            if phase not in stage.programs:
                return {}
            piece, program = stage.programs[phase]
            taken = {name: stage.receive(name, microbatch, t) for name, t in piece.takes.items()}
            assigned = {name: stage.state[name] for name in piece.assigned}
            read = {name: stage.state[name] for name in piece.variables if name not in assigned}
            changing = (assigned, {name: sums.pop(name) for name in piece.adds})
            inputs = ({**features, MICROBATCH: scalar(microbatch or 0)}, *counters)
            with jax.profiler.TraceAnnotation(f"stage {number} {phase} {microbatch}"):
                # Waiting keeps the host from running ahead and allocating for later microbatches.
                results = jax.block_until_ready(program(changing, read, taken, *inputs))
            (assigned, added), given, outputs = results
            stage.state.update(assigned)
            sums.update(added)
            for name, value in given.items():
                self._send(name, microbatch, value, piece.gives[name])
            for name, value in assigned.items():
                for other in (reader for reader in self._readers[name] if reader is not stage):
                    other.inbox.put(((name, None), _copy(value, other.state[name].sharding)))
            return outputs

        for phase, microbatch in passes(number, len(self._stages), self._microbatches):
            run(phase, microbatch)
            if phase == BACKWARD:
                stage.forget(microbatch)
        for name, tensor in stage.summed.items():
            self._send(name, None, sums.pop(name), tensor)
        run(NORM)
        outputs = run(UPDATE)
        for name in self._copies_in(stage):
            stage.state[name] = stage.wait_for((name, None))
        stage.forget(None)
        return outputs

    def _send(self, name: str, microbatch: int | None, value: jax.Array, tensor: Any) -> None:
        for reader in self._readers[name]:
            sharding = reader.sharding_of(tensor)
            if is_offloaded(tensor):
                sharding = sharding.with_memory_kind("pinned_host")
            reader.inbox.put(((name, microbatch), _copy(value, sharding)))

    def _copies_in(self, stage: "_Stage") -> list[str]:
        """Returns the variables that a stage holds and another updates."""
        others = (other for other in self._stages if other is not stage)
        return [name for other in others for name in other.assigned if name in stage.state]


class _OtherStageFailedError(TrainingError):
    pass


class _Stage:
    """A stage's programs, its variables, and the tensors that it has been sent."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.programs: dict[str, tuple[Piece, Any]] = {}
        self.summed: dict[str, Any] = {}
        self.assigned: list[str] = []
        self.state: dict[str, jax.Array] = {}
        self.inbox: queue.SimpleQueue[tuple[Hashable, jax.Array] | None] = queue.SimpleQueue()
        self._received: dict[Any, jax.Array] = {}
        self._zeros: Any = None

    def add(self, piece: Piece, program: Any) -> None:
        self.programs[piece.phase] = (piece, program)
        self.summed.update(piece.adds)
        self.assigned += piece.assigned

    def sharding_of(self, tensor: Any) -> jax.sharding.NamedSharding:
        return self.placement.of_tensor(dimensions_of(tensor))

    def zeros(self) -> dict[str, jax.Array]:
        """Returns a zero for each of the sums that this stage adds to."""
        if self._zeros is None:
            shapes = {name: tensor.shape.to_integer_list for name, tensor in self.summed.items()}
            self._zeros = jax.jit(
                lambda: {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()},
                out_shardings={n: self.sharding_of(t) for n, t in self.summed.items()},
            )
        return dict(self._zeros()) if self.summed else {}

    def receive(self, name: str, microbatch: int | None, tensor: Any) -> jax.Array:
        return _copy(self.wait_for((name, microbatch)), self.sharding_of(tensor))

    def wait_for(self, key: Hashable) -> jax.Array:
        while key not in self._received:
            message = self.inbox.get()
            if message is None:
                raise _OtherStageFailedError
            self._received.update([message])
        return self._received[key]

    def forget(self, microbatch: int | None) -> None:
        self._received = {key: x for key, x in self._received.items() if key[1] != microbatch}


def _copy(value: jax.Array, sharding: Any) -> jax.Array:
    return value if value.sharding == sharding else jax.device_put(value, sharding, may_alias=False)
