"""A training run, from its checks to its last checkpoint."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.spec import ModelSpec
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.history import History
from mtf_model.checkpoint.pretrained import origin_name
from mtf_model.config import selectors
from mtf_model.data.crew import Crew
from mtf_model.data.sources import open_source
from mtf_model.data.stream import Position, Stream
from mtf_model.errors import UsageError, positive_number
from mtf_model.graph.cost import seconds_at_the_peak, training_flops
from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Signature, signature_of
from mtf_model.plan import checks, limits
from mtf_model.runtime import hosts
from mtf_model.runtime.host_crew import check_same_stream, own_rows
from mtf_model.runtime.interface import Training
from mtf_model.runtime.machine import runtime_for
from mtf_model.system.notices import counted, log
from mtf_model.training.failures import explaining_failures
from mtf_model.training.frozen import Frozen, first_state
from mtf_model.training.monitor import Monitor, Profiling, RunFacts
from mtf_model.training.room import check_room
from mtf_model.training.start import Start
from mtf_model.training.supervision import supervised
from mtf_model.training.validation import Validation


@dataclasses.dataclass(frozen=True)
class RunLength:
    """A number of steps or of epochs. Steps are absolute, unless they are `extra` to a start."""

    steps: int | None
    epochs: float | None
    extra: bool

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise UsageError(
                f"Give one of steps and epochs, not steps={self.steps} and epochs={self.epochs}."
            )
        if self.epochs is None:
            limits.STEPS.whole_number("steps", self.steps, minimum=0)
        else:
            limits.EPOCHS.check("epochs", positive_number("epochs", self.epochs))

    def last_step(self, start: Start, stream: Stream, position: Position, before: int) -> int:
        """Returns the step to stop at. The run began after `before` of `position`'s examples."""
        if self.steps is None:
            assert self.epochs is not None
            # The original library kept no count of examples, so its steps stand for them.
            first = start.step if start.is_resumed and start.record else start.run_start
            return first + stream.steps_in(self.epochs, position, before)
        last = int(self.steps) + (start.run_start if self.extra else 0)
        if last < start.step and not start.is_resumed:
            raise UsageError(
                f"steps={self.steps} is before the starting checkpoint's step, {start.step}. Give "
                "the step to stop at, or use finetune, which counts extra steps."
            )
        return last


class Run:
    """One model's training in one directory, from one start."""

    def __init__(
        self,
        directory: ModelDirectory,
        spec: ModelSpec,
        start: Start,
        history: History | None = None,
    ) -> None:
        self._directory, self._spec, self._start = directory, spec, start
        self._history = history or start.history
        spec.plan.check_devices(hosts.count())
        if (earlier := start.record.get("loss_fn")) and spec.settings.loss_fn is None:
            raise UsageError(
                f"{directory.path} was trained with loss_fn={earlier}, which gin does not know and "
                "so could not save. Give it again, or to change the objective give "
                "mtf_model.graph.objectives.cross_entropy.cross_entropy."
            )
        if (earlier := start.record.get("teacher")) and spec.settings.teacher is None:
            raise UsageError(
                f"{directory.path} was trained with teacher={earlier}, which it does not keep. "
                "Give it again, or start a new model_dir with this one as the pretrained model."
            )
        self._is_surveyed = True
        given = spec.settings.seed
        self._seed = start.record.get("seed", 0) if given is None else given

    def train(self, provider: Any, split: str, length: RunLength, crew: Crew) -> None:
        stream = self._stream(provider, split, crew)
        has_trained = self._train(provider, stream, length)
        crew.close()  # Its threads use the shaper.
        if has_trained:
            if not self._is_surveyed:
                stream.shaper.report_cuts(f"what this run read of {stream.source.name}")
            log.info(f"Saved {self._directory.prefix(self._directory.nearest(-1))}")

    def _train(self, provider: Any, stream: Stream, length: RunLength) -> bool:
        """Returns False if the run had finished already."""
        spec, start = self._spec, self._start
        position = self._position(stream)
        before = self._examples_before(stream)
        last_step = length.last_step(start, stream, position, before)
        validation = self._validation(provider)
        batches = stream.batches(position)
        first_batch = next(batches)
        built = self._outline(signature_of(first_batch.features), last_step)
        state, frozen = first_state(self._directory.path, spec, start, built.variables, self._seed)
        if start.is_resumed and (
            last_step <= start.step or (validation and validation.has_stalled(start.step))
        ):
            log.info(f"{self._directory.path} is at step {start.step}, and the run is finished.")
            return False

        check_room(self._directory, spec.plan, frozen.to_be_saved(built.variables))
        runtime = runtime_for(spec.plan, spec.settings, self._directory.path)
        facts = dataclasses.replace(
            self._facts(built, frozen, last_step, examples_before=before),
            stream=stream.identity,
            epoch_size=stream.source.size,
        )
        profile = functools.partial(runtime.profiling, self._directory.path)
        profiling = profile if spec.settings.profile else None
        self._announce(built, stream, last_step)
        supervision = self._supervised(facts, validation, profiling)
        with explaining_failures(spec.plan), supervision as monitor:
            batches = itertools.chain([first_batch], batches)
            monitor.train(runtime, built, state, batches, self._seed, position, stream.batches)
        return True

    def for_own_batches(
        self, signature: Signature, last_step: int | None, stack: contextlib.ExitStack
    ) -> Training:
        """Sets up a run whose batches come from the caller's Estimator, until `stack` closes."""
        spec, start = self._spec, self._start
        built = self._outline(signature, last_step)
        state, frozen = first_state(self._directory.path, spec, start, built.variables, self._seed)
        check_room(self._directory, spec.plan, frozen.to_be_saved(built.variables))
        log.info(start.provenance)
        end = 2**31 - 1 if last_step is None else last_step
        monitor = stack.enter_context(self._supervised(self._facts(built, frozen, end), None, None))
        return Training(built, state, iter(()), start.step, end, self._seed, monitor)

    def _stream(self, provider: Any, split: str, crew: Crew) -> Stream:
        spec = self._spec
        option = functools.partial(spec.network.bindings.take, selectors.TRAIN_DATASET)
        reader = spec.task_reader()
        given = option("seed")
        seed = self._seed if given is None else checks.seed("mesh_train_dataset_fn.seed", given)
        source = open_source(provider, split, reader, seed, option("shuffle", True), crew)
        self._is_surveyed = source.survey(spec.shaper())
        members = spec.settings.ensemble_inputs
        shape = (*([members] if members else []), spec.plan.batch_size)
        rows = own_rows(spec.plan, spec.settings, shape)
        stream = Stream(source, spec.training_shaper(), shape, option("pack", True), crew, rows)
        check_same_stream(stream)
        return stream

    def _position(self, stream: Stream) -> Position:
        saved = dict(self._start.record.get("data") or {})
        if not stream.continues(saved.pop("stream", stream.identity)):
            log.info("The data, seed or lengths are not the last run's, so the data starts afresh.")
            return Position(examples=_examples_in(self._start.record, stream))
        return Position(**saved)

    def _examples_before(self, stream: Stream) -> int:
        """Counts the examples of an earlier run in this directory, if this one began at its end."""
        record, run_start = self._start.record, self._start.run_start
        if not _examples_in(record, stream):
            return 0
        if record.get("run_start") == run_start and "examples_before" in record:
            return int(record["examples_before"])
        return _examples_in(self._directory.record(run_start), stream)

    def _validation(self, provider: Any) -> Validation | None:
        settings = self._spec.settings
        if settings.validate_every:
            return Validation(
                self._spec, provider, self._directory.path, self._start.record.get("best")
            )
        if settings.patience or settings.best_metric != "loss":
            raise UsageError("patience and best_metric need validation. Give validate_every too.")
        return None

    def _outline(self, signature: Signature, last_step: int | None) -> Outline:
        return self._spec.train_outline(signature, self._start.run_start, last_step)

    def _facts(self, built: Outline, frozen: Frozen, last_step: int, **noted: int) -> RunFacts:
        start, settings = self._start, self._spec.settings
        history = dataclasses.replace(self._history, is_trained=True, has_untrained_tokens=False)
        if last_step == start.step:  # A run of no steps names its sources, and learns nothing.
            history = dataclasses.replace(start.history, sources=history.sources)
        record = {
            **start.record,
            "history": history.as_record(),
            "run_start": start.run_start,
            "origin": start.origin,
            "seed": self._seed,
            **noted,
        }
        # Only under adapters does a Hugging Face model's name go on standing for the weights.
        base = record.pop("base", start.model and start.model.base)
        if base and settings.lora_rank:
            record["base"] = base
        if settings.teacher:
            record["teacher"] = origin_name(settings.teacher)
        if loss_fn := settings.loss_fn:
            record["loss_fn"] = getattr(loss_fn, "__name__", type(loss_fn).__name__)
        flops, least = training_flops(built), seconds_at_the_peak(built, self._spec.plan)
        return RunFacts(start.step, last_step, flops, record, frozen, seconds_at_the_peak=least)

    def _supervised(
        self, facts: RunFacts, validation: Validation | None, profiling: Profiling | None
    ) -> contextlib.AbstractContextManager[Monitor]:
        directory, spec = self._directory, self._spec

        def describe() -> None:
            facts.frozen.write(spec.plan.precision.checkpoints)
            directory.describe(spec.operative_config, spec.vocabularies)

        return supervised(
            directory, self._start, spec.settings, facts, describe, validation, profiling
        )

    def _announce(self, built: Outline, stream: Stream, last_step: int) -> None:
        spec = self._spec
        spec.announce()
        for sentence in spec.configuration.unused_overrides():
            log.warning(sentence)
        if last_step == self._start.step:
            log.info(self._start.provenance)
            return
        parameters = sum(v.size for v in built.variables.values() if v.trainable)
        frozen = sum(v.size for v in built.variables.values() if v.frozen)
        beside = f", beside {frozen:,} that are frozen," if frozen else ""
        log.info(
            f"Training {parameters:,} parameters{beside} on {stream.source.name}, "
            f"{'resuming ' if self._start.is_resumed else ''}from step {self._start.step} "
            f"to {last_step}, with "
            f"{counted(spec.plan.batch_size, 'row')} a batch. "
            f"{self._start.provenance}"
        )


def _examples_in(record: Mapping[str, Any], stream: Stream) -> int:
    """Returns how many of a stream's examples a checkpoint was trained on, in whatever order."""
    saved = record.get("data") or {}
    return int(saved["examples"]) if stream.has_examples_of(str(saved.get("stream"))) else 0
