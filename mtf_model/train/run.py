"""A training run, from its checks to its last checkpoint."""

import contextlib
import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

from mtf_model import limits
from mtf_model.backends import hosts
from mtf_model.backends.interface import Training
from mtf_model.backends.machine import check_same_stream, own_rows, runtime_for
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.config import selectors
from mtf_model.data.file_task import FileTask
from mtf_model.data.prefetch import InputWorkers
from mtf_model.data.sources import open_source
from mtf_model.data.stream import Stream, TrainingBatch
from mtf_model.data.tasks import subtasks
from mtf_model.errors import UsageError, positive_number
from mtf_model.io.messages import counted, log
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.flops import seconds_at_the_peak, training_flops
from mtf_model.models.program import Signature, TracedGraph, signature_of
from mtf_model.train.failures import explaining_failures
from mtf_model.train.frozen import Frozen, first_state
from mtf_model.train.monitor import Monitor, Profiling, RunFacts
from mtf_model.train.result import TrainResult
from mtf_model.train.resuming import (
    DataPlace,
    identify_dataset,
    objective_record,
    place_in_data,
    refuse_untrained_data,
)
from mtf_model.train.room import check_room
from mtf_model.train.start import Start
from mtf_model.train.supervision import supervised
from mtf_model.train.validation import Validation, validation_for

# A seqio task may be endless, so only its start is searched for a token to learn.
_EXAMPLES_SEARCHED = 10_000
_MAX_SUMMARY = 1000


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

    def last_step(self, start: Start, stream: Stream, place: DataPlace) -> int:
        """Returns the step to stop at."""
        if self.steps is None:
            assert self.epochs is not None
            # The original library kept no count of examples, so its steps stand for them.
            first = start.step if start.is_resumed and start.record else start.run_start
            return first + stream.steps_in(self.epochs, place.position, place.examples_before)
        last = int(self.steps) + (start.run_start if self.extra else 0)
        if last < start.step and not start.is_resumed:
            raise UsageError(
                f"steps={self.steps} is before the starting checkpoint's step, {start.step}. Give "
                "the step to stop at, or use finetune, which counts extra steps."
            )
        return last


class Run:
    """One model's training in one directory, from one start."""

    def __init__(self, directory: ModelDirectory, spec: ModelSpec, start: Start) -> None:
        self._directory, self._spec, self._start = directory, spec, start
        spec.plan.check_devices(hosts.count())
        self._objective = objective_record(directory.path, start, spec)
        self._is_surveyed = True
        given = spec.settings.seed
        self._seed = start.record.get("seed", 0) if given is None else given

    def train(
        self, provider: Any, split: str, length: RunLength, workers: InputWorkers
    ) -> TrainResult:
        """Checks all that can be known to fail, and then trains up to the run's last step."""
        spec, path = self._spec, self._directory.path
        stream = self._stream(provider, split, workers)
        dataset = identify_dataset(provider, split, spec.task_reader())
        place = place_in_data(self._directory, self._start, stream, dataset, bool(length.epochs))
        start = self._start = dataclasses.replace(self._start, run_start=place.run_start)
        last_step = length.last_step(start, stream, place)
        validation = validation_for(spec, provider, split, path, start, place.has_changed)
        batches = stream.batches(place.position)
        first_batch = next(batches)
        built = self._trace(signature_of(first_batch.features), last_step)
        state, frozen = first_state(path, spec, start, built.variables, self._seed)
        if self._is_finished(last_step, stream, place, validation):
            return TrainResult.of_record(start.step, start.record)

        _check_something_to_learn(spec, stream, first_batch)
        check_room(self._directory, spec.plan, frozen.to_be_saved(built.variables))
        runtime = runtime_for(spec.plan, spec.settings, path)
        noted = {**place.record, "summary": _summary(spec, provider, split)}
        facts = self._facts(built, frozen, last_step, noted)
        facts = dataclasses.replace(facts, stream=stream.identity, epoch_size=stream.source.size)
        profiling = functools.partial(runtime.profiling, path) if spec.settings.profile else None
        self._announce(built, stream, last_step)
        supervision = self._supervised(facts, validation, profiling)
        with explaining_failures(spec.plan), supervision as monitor:
            batches = itertools.chain([first_batch], batches)
            monitor.train(
                runtime, built, state, batches, self._seed, place.position, stream.batches
            )
        workers.close()  # Its threads use the feature converter.
        if not self._is_surveyed:
            stream.converter.report_cuts(f"what this run read of {stream.source.name}")
        log.info(f"Saved {self._directory.prefix(monitor.result.step)}")
        return monitor.result

    def _is_finished(
        self, last_step: int, stream: Stream, place: DataPlace, validation: Validation | None
    ) -> bool:
        """Whether the directory already holds the end of this run."""
        start, path = self._start, self._directory.path
        notice = f"{path} is at step {start.step}, and the run is finished."
        if start.is_resumed and last_step <= start.step:
            if place.is_unseen:
                refuse_untrained_data(path, start, stream)
        elif validation and validation.has_stalled:
            notice += " It stopped early: to go on, raise patience or leave it out."
        else:
            return False
        log.info(notice)
        return True

    def for_own_batches(
        self, signature: Signature, last_step: int | None, stack: contextlib.ExitStack
    ) -> Training:
        """Sets up a run whose batches come from the caller's Estimator, until `stack` closes."""
        spec, start = self._spec, self._start
        built = self._trace(signature, last_step)
        state, frozen = first_state(self._directory.path, spec, start, built.variables, self._seed)
        check_room(self._directory, spec.plan, frozen.to_be_saved(built.variables))
        log.info(start.provenance)
        end = 2**31 - 1 if last_step is None else last_step
        facts = self._facts(built, frozen, end, {})
        monitor = stack.enter_context(self._supervised(facts, None, None))
        return Training(built, state, iter(()), start.step, end, self._seed, monitor)

    def _stream(self, provider: Any, split: str, workers: InputWorkers) -> Stream:
        spec = self._spec
        option = functools.partial(spec.network.bindings.take, selectors.TRAIN_DATASET)
        reader = spec.task_reader()
        given = option("seed")
        seed = self._seed if given is None else limits.seed("mesh_train_dataset_fn.seed", given)
        source = open_source(provider, split, reader, seed, option("shuffle", True), workers)
        self._is_surveyed = source.survey(spec.converter())
        members = spec.settings.ensemble_inputs
        shape = (*([members] if members else []), spec.plan.batch_size)
        rows = own_rows(spec.plan, spec.settings, shape)
        stream = Stream(
            source, spec.training_converter(), shape, option("pack", True), workers, rows
        )
        check_same_stream(stream)
        return stream

    def _trace(self, signature: Signature, last_step: int | None) -> TracedGraph:
        return self._spec.trace_train_step(signature, self._start.run_start, last_step)

    def _facts(
        self, built: TracedGraph, frozen: Frozen, last_step: int, noted: Mapping[str, Any]
    ) -> RunFacts:
        start, settings = self._start, self._spec.settings
        history = dataclasses.replace(
            self._spec.history, is_trained=True, has_untrained_tokens=False
        )
        if last_step == start.step:  # A run of no steps names its sources, and learns nothing.
            history = dataclasses.replace(start.history, sources=history.sources)
        record = {
            **start.record,
            "history": history.as_record(),
            "run_start": start.run_start,
            "origin": start.origin,
            "seed": self._seed,
            **start.noted,
            **self._objective,
            **noted,
        }
        # LoRA leaves the Hugging Face model's weights as they are, so their name still applies.
        base = record.pop("base", start.model and start.model.base)
        if base and settings.lora_rank:
            record["base"] = base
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

    def _announce(self, built: TracedGraph, stream: Stream, last_step: int) -> None:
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


def _summary(spec: ModelSpec, provider: Any, split: str) -> dict[str, str]:
    """Returns what the report says of a run, beyond what its config holds."""
    sources = [
        task.describe(split) if isinstance(task, FileTask) else f"the task {task.name!r}"
        for task in subtasks(provider)
        if split in task.splits
    ]
    optimizer = getattr(spec.settings.optimizer, "__name__", "Adafactor")
    return {"Data": textwrap.shorten("; ".join(sources), _MAX_SUMMARY), "Optimizer": optimizer}


def _check_something_to_learn(spec: ModelSpec, stream: Stream, first: TrainingBatch) -> None:
    """Refuses data in which no token counts toward the loss. Only positive ids do."""
    if (first.features["targets"] > 0).any():
        return
    source, converter = stream.source, spec.training_converter()
    examples = itertools.islice(source.epoch(0), source.size or _EXAMPLES_SEARCHED)
    if not any((converter.shape(example)["targets"] > 0).any() for example in examples):
        which = "" if source.size else f"the first {_EXAMPLES_SEARCHED:,} examples of "
        raise UsageError(
            f"No token in {which}{source.name} counts toward the loss, so training would learn "
            f"nothing. Check that the targets are not empty, and that sequence_length="
            f"{spec.plan.lengths.as_dict()} leaves room for them."
        )
