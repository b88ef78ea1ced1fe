"""Where a run starts: at its directory's last whole checkpoint, at a pretrained one, or afresh."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.backends import hosts
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.history import History, history_at
from mtf_model.checkpoint.layout import POINTER
from mtf_model.checkpoint.pretrained import open_pretrained, origin_name
from mtf_model.checkpoint.steps import DEFAULT_STEP, DamagedCheckpointError
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config import selectors
from mtf_model.config.architecture import bindings_of, differences
from mtf_model.config.bindings import Bindings
from mtf_model.config.settings import Settings
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.messages import log
from mtf_model.loader.surgery import with_chosen_layers
from mtf_model.models.program import Variables
from mtf_model.models.weights import Weights, fitted, renamed


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A pretrained model as the user named it, not yet opened."""

    source: storage.PathLike
    step: int | str = DEFAULT_STEP


@dataclasses.dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from, if it has one.

    Attributes:
        model: The weights, or None to train from scratch.
        is_resumed: Whether the weights come from the run's own directory.
        run_start: The step at which the whole run began, before any interruption.
        origin: The pretrained model that the run began with.
        record: What was saved of the run beside the checkpoint.
        damaged: Later steps whose checkpoints cannot be read.
        extends_itself: Whether the directory was given as its own pretrained model.
    """

    model: TrainedModel | None = None
    is_resumed: bool = False
    run_start: int = 0
    origin: str | None = None
    record: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    damaged: tuple[int, ...] = ()
    extends_itself: bool = False

    @property
    def step(self) -> int:
        return self.model.step if self.model else 0

    @property
    def history(self) -> History:
        return self.model.history if self.model else History()

    @property
    def is_import(self) -> bool:
        """Whether the directory holds a pretrained model that no run has trained yet."""
        return self.record.get("origin") is not None and "seed" not in self.record

    @property
    def is_first_run(self) -> bool:
        """Whether no run has saved a checkpoint in the directory yet."""
        return not self.is_resumed or self.is_import

    def seed(self, settings: Settings) -> int:
        """Returns the seed that was given, or else that of the run which is being resumed."""
        return self.record.get("seed", 0) if settings.seed is None else settings.seed

    def with_layers(self, chosen: Sequence[int] | None) -> "Start":
        """Applies `keep_layers` to a new run's pretrained model. A resumed run has them already."""
        if chosen is None or self.record.get("keep_layers") == list(chosen):
            return self
        model = with_chosen_layers(None if self.is_resumed else self.model, chosen)
        return dataclasses.replace(self, model=model, record={"keep_layers": list(chosen)})

    @property
    def provenance(self) -> str:
        """A sentence that says where the initial weights come from."""
        if self.model is None:
            return "The weights start at random."
        return f"The weights come from {self.model.weights.origin}."

    def weights(self, variables: Variables, bindings: Bindings, seed: int) -> Weights:
        """Returns each variable's initial value, or refuses weights that do not fit."""
        if self.model is None:
            return fitted(variables, None, seed)
        if not self.is_resumed:
            selected = _selected(self.model.weights, variables, bindings)
            return fitted(variables, selected, seed, partial=True)
        state, config = fitted(variables, self.model.weights, seed), self.model.config
        for (*_, name), difference in differences(bindings, bindings_of(config)) if config else ():
            if name == "start_token" and self.is_import:  # In mBART, it is the target's language.
                continue
            raise UsageError(
                f"The model does not match {state.origin}: it has {difference}. Leave that out to "
                "resume, or start a new model_dir with this one as the pretrained model."
            )
        return state


def find_start(directory: ModelDirectory, pretrained: Pretrained | None) -> Start:
    """Returns the same start on every host. Process 0 chooses it, and all verify checksums."""
    origin = origin_name(pretrained.source) if pretrained else None
    steps, named = hosts.broadcast("start", lambda: _candidates(directory))
    if not steps:
        if pretrained is None:
            return Start()
        model = _open_together(pretrained)
        return Start(model, run_start=model.step, origin=origin)

    start = _last_whole_checkpoint(directory, steps, named)
    # A resumed run does not read its pretrained model, whose folder may be gone by now.
    if pretrained is None or start.origin in (origin, os.path.realpath(pretrained.source)):
        return start
    if origin == origin_name(directory.path):
        return _extending(directory, start, pretrained.step)
    if start.record:
        began = f"from {start.origin}" if start.origin else "from scratch"
        raise UsageError(
            f"{directory.path} holds a run that began {began}, so it cannot start from "
            f"{pretrained.source}. Use a new model_dir, or leave out the pretrained model to go on."
        )
    # The original t5 wrote this directory, and kept no note of where its run began.
    began_at = _open_together(pretrained).step
    return dataclasses.replace(start, run_start=began_at, origin=origin)


def _extending(directory: ModelDirectory, start: Start, step: int | str) -> Start:
    """Returns the start of a run whose pretrained model is its own directory."""
    if step in (DEFAULT_STEP, -1):
        return dataclasses.replace(start, run_start=start.step, extends_itself=True)
    first = start.run_start if step == start.run_start else directory.nearest(step)
    if start.record and first not in (start.step, start.run_start):
        raise UsageError(
            f"pretrained_checkpoint_step={step!r} is step {first}, and {directory.path} has gone "
            f"on to step {start.step}. To train from step {first}, use a new model_dir."
        )
    return dataclasses.replace(start, run_start=first)


def _candidates(directory: ModelDirectory) -> tuple[list[int], int | None]:
    """Returns the steps that a run might resume from, latest first, and the pointer file's step."""
    steps, named = directory.steps(), directory.named_step()
    if not steps and named is not None:
        raise DamagedCheckpointError(
            f"{directory.prefix(named)}.index is missing, and there is no other checkpoint. "
            f"Restore it, or delete {directory.file(POINTER)} to start again."
        )
    return (steps[: steps.index(named) + 1] if named in steps else steps)[::-1], named


def _open_together(pretrained: Pretrained) -> TrainedModel:
    """Opens the same step on every host, even while another trainer is saving newer ones."""
    theirs = ModelDirectory(storage.as_path(pretrained.source))

    def chosen() -> int | str:
        return theirs.nearest(pretrained.step) if theirs.steps() else pretrained.step

    return open_pretrained(pretrained.source, hosts.broadcast("start", chosen))


def _last_whole_checkpoint(directory: ModelDirectory, steps: list[int], named: int | None) -> Start:
    problems: dict[int, str] = {}
    for step in steps:
        found = _verified(directory, step)
        if isinstance(found, str):
            problems[step] = found
            continue
        if named is not None and named > steps[0]:
            problems[named] = f"{directory.prefix(named)}.index is missing."
        for problem in problems.values():
            log.warning(f"{problem} Going on from step {step} instead.")
        return dataclasses.replace(found, damaged=tuple(problems))
    raise DamagedCheckpointError(problems[steps[0]])


def _verified(directory: ModelDirectory, step: int) -> Start | str:
    """Opens a step, or describes the damage that any host finds. Other errors raise on all."""
    opened = []

    def damage() -> str | None:
        prefix = directory.prefix(step)
        if not hosts.is_process_0():
            require_shared(directory, f"{prefix}.index")
        try:
            model = directory.open_prefix(prefix, verifier=(hosts.index(), hosts.count()))
            record = directory.record(step)
            model = dataclasses.replace(model, history=history_at(directory, step))
        except DamagedCheckpointError as error:
            return str(error)
        opened.append(Start(model, True, record.get("run_start", 0), record.get("origin"), record))
        return None

    return next(filter(None, hosts.all_gather("start", damage)), None) or opened[0]


def require_shared(directory: ModelDirectory, path: str) -> None:
    """Refuses a directory in which this host cannot see a file that process 0 sees."""
    if not storage.exists(path):
        raise UsageError(
            f"model_dir={directory.path!r} is not the same folder on every host: this one does not "
            "see the first host's files. Each host saves its own slices there, so use a bucket or "
            "a shared disk."
        )


def _selected(weights: Weights, variables: Variables, bindings: Bindings) -> Weights:
    """Applies Mesh TensorFlow's gin hooks, which choose and rename what a checkpoint gives."""
    pattern = bindings.take(selectors.MODEL_FN, "init_variable_filter") or ""
    with bindings.blamed_for("init_checkpoint_variable_mapping or should_load_variable"):
        wanted = filter(mtf_utils.should_load_variable, variables)
        theirs = {name: mtf_utils.init_checkpoint_variable_mapping(name) for name in wanted}
    if not pattern and theirs == {name: name for name in variables}:
        return weights
    taken = {n: s for n, s in theirs.items() if s in weights.shapes and re.search(pattern, s)}
    return renamed(weights, taken)
