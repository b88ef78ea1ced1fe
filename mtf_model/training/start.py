"""Where a run starts: at its directory's last whole checkpoint, at a pretrained one, or afresh."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.assembly.loader import INFERENCE_LENGTHS
from mtf_model.checkpoint.bundle import DamagedCheckpointError
from mtf_model.checkpoint.directory import POINTER, ModelDirectory
from mtf_model.checkpoint.pretrained import open_pretrained, origin_name
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config import selectors
from mtf_model.config.architecture import bindings_of, differences
from mtf_model.config.bindings import Bindings
from mtf_model.errors import UsageError
from mtf_model.graph.outline import Variables
from mtf_model.graph.weights import Weights, fitted
from mtf_model.plan.batch import Lengths
from mtf_model.runtime import hosts
from mtf_model.system import storage
from mtf_model.system.notices import log
from mtf_model.training import lease


@dataclasses.dataclass(frozen=True)
class Pretrained:
    source: storage.PathLike
    step: int | str = -1


@dataclasses.dataclass(frozen=True)
class Start:
    """The state that training picks up.

    Attributes:
        model: The weights, or None to train from scratch.
        is_resumed: Whether they are the directory's own.
        run_start: The step at which the whole run began, before any interruption.
        origin: The pretrained model that the run began with.
        record: What was saved of the run beside the checkpoint.
        damaged: Later steps whose checkpoints cannot be read.
    """

    model: TrainedModel | None = None
    is_resumed: bool = False
    run_start: int = 0
    origin: str | None = None
    record: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    damaged: tuple[int, ...] = ()

    @property
    def step(self) -> int:
        return self.model.step if self.model else 0

    @property
    def is_import(self) -> bool:
        """Whether the directory holds a pretrained model that no run has trained yet."""
        return self.record.get("origin") is not None and "seed" not in self.record

    def with_inference_lengths(self, lengths: Lengths | None) -> "Start":
        """Returns a start whose checkpoints record these lengths for inference, or none."""
        record = {name: value for name, value in self.record.items() if name != INFERENCE_LENGTHS}
        if lengths:
            record[INFERENCE_LENGTHS] = lengths.as_dict()
        return dataclasses.replace(self, record=record)

    @property
    def provenance(self) -> str:
        """A sentence that says where the first weights come from."""
        if self.model is None:
            return "The weights start at random."
        return f"The weights come from {self.model.weights.origin}."

    def state(self, variables: Variables, bindings: Bindings, seed: int) -> Weights:
        """Returns each variable's first value, or refuses weights that do not fit."""
        if self.model is None:
            return fitted(variables, None, seed)
        if not self.is_resumed:
            selected = _selected(self.model.weights, variables, bindings)
            return fitted(variables, selected, seed, partial=True)
        state, config = fitted(variables, self.model.weights, seed), self.model.config
        for _, difference in differences(bindings, bindings_of(config)) if config else ():
            raise UsageError(
                f"The model does not match {state.origin}: it has {difference}. Leave that out to "
                "resume, or start a new model_dir with this one as the pretrained model."
            )
        return state


def find_start(directory: ModelDirectory, pretrained: Pretrained | None) -> Start:
    origin = origin_name(pretrained.source) if pretrained else None
    if not directory.steps():
        if (named := directory.named_step()) is not None:
            raise DamagedCheckpointError(
                f"{directory.prefix(named)}.index is missing, and there is no other checkpoint. "
                f"Restore it, or delete {directory.file(POINTER)} to start again."
            )
        if pretrained is None:
            return Start()
        model = open_pretrained(pretrained.source, pretrained.step)
        return Start(model, run_start=model.step, origin=origin)

    start = _last_whole_checkpoint(directory)
    if pretrained is None or origin == start.origin:
        return start
    if origin == origin_name(directory.path):
        return dataclasses.replace(start, run_start=directory.nearest(pretrained.step))
    if start.record:
        began = f"from {start.origin}" if start.origin else "from scratch"
        raise UsageError(
            f"{directory.path} holds a run that began {began}, so it cannot start from "
            f"{pretrained.source}. Use a new model_dir, or leave out the pretrained model to go on."
        )
    # The original library wrote this directory, and kept no note of where its run began.
    began_at = open_pretrained(pretrained.source, pretrained.step).step
    return dataclasses.replace(start, run_start=began_at, origin=origin)


def _last_whole_checkpoint(directory: ModelDirectory) -> Start:
    latest = directory.nearest(-1)
    problems: dict[int, DamagedCheckpointError] = {}
    for step in reversed([saved for saved in directory.steps() if saved <= latest]):
        try:
            model, record = directory.open(step), directory.record(step)
            for name in model.weights.shapes:
                model.weights.read(name)  # Tests its checksum.
        except DamagedCheckpointError as error:
            problems[step] = error
            continue
        named = directory.named_step()
        if named is not None and named > latest:
            problems[named] = DamagedCheckpointError(f"{directory.prefix(named)}.index is missing.")
        for problem in problems.values():
            log.warning(f"{problem} Going on from step {step} instead.")
        return Start(
            model, True, record.get("run_start", 0), record.get("origin"), record, tuple(problems)
        )
    raise problems[latest]


def _selected(weights: Weights, variables: Variables, bindings: Bindings) -> Weights:
    """Applies Mesh TensorFlow's gin hooks, which choose and rename what a checkpoint gives."""
    pattern = bindings.take(selectors.MODEL_FN, "init_variable_filter") or ""
    with bindings.blamed_for("init_checkpoint_variable_mapping or should_load_variable"):
        wanted = filter(mtf_utils.should_load_variable, variables)
        theirs = {name: mtf_utils.init_checkpoint_variable_mapping(name) for name in wanted}
    if not pattern and theirs == {name: name for name in variables}:
        return weights
    shapes = {
        name: weights.shapes[saved]
        for name, saved in theirs.items()
        if saved in weights.shapes and re.search(pattern, saved)
    }
    return Weights(weights.origin, shapes, lambda name: weights.read(theirs[name]))


@contextlib.contextmanager
def holding(directory: ModelDirectory, start: Start) -> Iterator[None]:
    """Makes this run the directory's one trainer, and clears what the last one left unfinished."""
    hosts.wait_for_all()  # Every host has now read what it needs of the directory.
    if not hosts.is_chief():
        yield
        hosts.wait_for_all()
        return
    with lease.holding(directory.path):
        expected = {start.step, *start.damaged} if start.is_resumed else {None}
        if directory.latest_step() not in expected:
            raise UsageError(f"Another trainer has just saved to {directory.path}. Run again.")
        directory.tidy(start.step if start.is_resumed else -1, start.damaged)
        yield
    hosts.wait_for_all()
