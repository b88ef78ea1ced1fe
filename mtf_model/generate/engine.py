"""The engine decodes with continuous batching: a finished request leaves its slot to the next."""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from mtf_model.backends import hosts
from mtf_model.config import selectors
from mtf_model.errors import UsageError
from mtf_model.generate import speculative
from mtf_model.generate.beam_search import SequenceGroup
from mtf_model.generate.buckets import Background, PrefillShape, StepShape
from mtf_model.generate.chunked_prefill import PrefixCache
from mtf_model.generate.decoding import choose_decoding
from mtf_model.generate.model_runner import ModelRunner, compiled_model_of
from mtf_model.generate.online_batch import OnlineBatch
from mtf_model.generate.outputs import Output, RequestOutput
from mtf_model.generate.request import Request, RequestError
from mtf_model.generate.sampling_params import MAX_LOG_PROBS
from mtf_model.generate.scheduler import RunningBatch, Scheduler
from mtf_model.loader import batching
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.decoding.beam import check_beams

__all__ = ["Engine", "OnlineEngine", "Output", "as_finished", "why_no_engine"]

# With fewer requests waiting, slots might stand empty before the next window is read.
_FEW_WAITING = 256
_BEAM_SEARCH = "mesh_tensorflow.beam_search.beam_search"
# The arguments of Mesh TensorFlow's loops that the engine lacks, with the values that it assumes.
_ASSUMED = {
    (selectors.SAMPLE, "stop_at_token"): 1,
    (selectors.SAMPLE, "bos_id"): 0,
    (_BEAM_SEARCH, "eos_id"): 1,
    (_BEAM_SEARCH, "num_prefilter"): None,
}
_USUAL_LENGTH = 64
# Longer shapes are compiled when a request needs them, so a large context costs nothing until then.
_LONGEST_WARMED = 512
# A busy server prefills most inputs one at a time, as they come, and pays for all their padding.
_LENGTHS_OF_LONE_INPUTS = (32, 48, 96, 128)

_Key = TypeVar("_Key")


class Engine:
    """Decodes requests as they come. One thread drives it, and logits processors run only there."""

    def __init__(
        self,
        model: LoadedModel,
        slots: int | None = None,
        draft: LoadedModel | None = None,
        is_repeatable: bool = False,
    ) -> None:
        """Makes an engine. Its compiled programs are kept with the model, for later engines.

        Args:
            model: One for which `why_no_engine` gives None.
            slots: The most requests of one beam size that run at once. With None, the scheduler
                chooses.
            draft: A smaller model, for speculative decoding.
            is_repeatable: Whether the same requests must give the same bits, whatever has been
                compiled before and however threads are timed.
        """
        if reason := why_no_engine(model):
            raise UsageError(f"Continuous batching cannot be used, since {reason}.")
        if draft and (reason := why_no_engine(draft)):
            raise UsageError(f"draft cannot apply, since for that model {reason}. Leave it out.")
        self._model, self._compiled = model, compiled_model_of(model)
        self._draft = draft = draft and speculative.checked(model, draft)
        self._background: Background | None = None
        self._is_repeatable = is_repeatable
        self._scheduler = Scheduler(
            model, slots, self._new_batch, has_one_batch=bool(draft) or is_repeatable
        )
        self._request_ids = itertools.count()
        self._unfinished: dict[int, SequenceGroup] = {}
        self._finished_without_a_step: list[SequenceGroup] = []

    @property
    def is_idle(self) -> bool:
        return not self._unfinished and not self._scheduler.has_batches

    @property
    def running(self) -> int:
        """The number of requests that have a slot. Another thread may read this, and `waiting`."""
        return self._scheduler.running

    @property
    def waiting(self) -> int:
        return len(self._unfinished) - self.running

    def add_request(self, request: Request, owner: Hashable | None = None) -> int:
        """Queues a request and returns its id, or refuses the request.

        Owners, such as a server's clients, get fair shares of the slots. Requests with no owner
        run in the order in which they came.
        """
        self._check(request)
        compiled, limit = self._compiled, request.params.limit
        prompt = request.inputs if compiled.continues_prompts else request.inputs[:0]
        if compiled.positions is not None:
            limit = min(limit, compiled.positions - len(prompt))
        if self._draft:
            speculative.check_request(self._draft, request, len(prompt) + limit)
        group = SequenceGroup(next(self._request_ids), request, prompt, limit, compiled.end_ids)
        self._unfinished[group.request_id] = group
        group.begin()
        if group.sequences:
            self._scheduler.add(group, owner)
        else:
            self._finished_without_a_step.append(group)
        return group.request_id

    def abort_request(self, request_id: int) -> None:
        """Drops a request, which then gets no more outputs. A finished request is ignored."""
        if group := self._unfinished.pop(request_id, None):
            self._scheduler.abort(group)

    def step(self) -> list[RequestOutput]:
        """Takes a step or a few. Returns an output for each request that finished or streams."""
        groups, self._finished_without_a_step = self._finished_without_a_step, []
        groups += self._scheduler.step()
        updates = [each.request_output() for each in groups if each.request_id in self._unfinished]
        for update in updates:
            if update.is_final:
                del self._unfinished[update.request_id]
        return updates

    def _new_batch(self, width: int, max_slots: int, saves_memory: bool) -> RunningBatch:
        return RunningBatch(self._runner(width, max_slots), saves_memory, self._proposer(max_slots))

    def _runner(self, width: int, max_slots: int) -> ModelRunner:
        rows = 1 + speculative.NUM_DRAFT_TOKENS if self._draft else width
        return ModelRunner(
            self._model, max_slots, rows, width > 1, self._background, self._is_repeatable
        )

    def _proposer(self, max_slots: int) -> Callable[[Sequence[SequenceGroup]], None] | None:
        return speculative.Proposer(self._draft, max_slots).propose if self._draft else None

    def _check(self, request: Request) -> None:
        spec, beams, wanted = self._model.spec, request.params.beam_size, request.log_probs
        if beams > 1:
            check_beams(spec.network, beams, self._compiled.reads_ahead)
        if beams > 1 and request.streams:
            raise UsageError(
                f"beam_size={beams} cannot stream, since the best beam is known only at the end. "
                "Use beam_size=1."
            )
        if wanted is not None and not 0 <= wanted <= MAX_LOG_PROBS:
            raise UsageError(f"log_probs={wanted!r} must be from 0 to {MAX_LOG_PROBS}.")
        if len(request.inputs) > spec.plan.lengths.inputs:
            raise RequestError(
                f"An input has {len(request.inputs):,} tokens, and the most is "
                f"{spec.plan.lengths.inputs:,}. Shorten it, or raise sequence_length's inputs."
            )


class OnlineEngine(Engine):
    """A server's engine, whose batches are `OnlineBatch`es. Call `warm_up` before any request."""

    def __init__(
        self,
        model: LoadedModel,
        slots: int | None,
        draft: LoadedModel | None,
        prefix_cache_bytes: int,
    ) -> None:
        super().__init__(model, slots, draft)
        self.prefix_cache = PrefixCache(prefix_cache_bytes)
        self._background = self._compiler = concurrent.futures.ThreadPoolExecutor(1, "compiler")

    def close(self) -> None:
        """Waits for any compile that has begun, and drops those that have not."""
        self._compiler.shutdown(cancel_futures=True)

    def warm_up(self, beam_size: int) -> None:
        """Compiles what requests of usual lengths need, with this beam size and with none."""
        for width in sorted({1, beam_size}):
            params = choose_decoding(
                self._model.spec, beam_size=width, temperature=0, max_new_tokens=1
            )
            # A forced end would leave no step to take.
            rules = dataclasses.replace(params.rules, forces_end=False)
            request = Request(np.ones(1, np.int32), dataclasses.replace(params, rules=rules))
            self._check(request)
            runner = self._runner(width, self._scheduler.capacity(width)[0])
            _compile_usual_shapes(runner)
            for count in _warm_up_batch_sizes(runner):
                for _ in range(count):
                    self.add_request(request)
                while not self.is_idle:
                    for update in self.step():
                        if update.error:
                            raise update.error

    def _new_batch(self, width: int, max_slots: int, saves_memory: bool) -> RunningBatch:
        runner, propose = self._runner(width, max_slots), self._proposer(max_slots)
        return OnlineBatch(runner, saves_memory, propose, self.prefix_cache)


def as_finished(
    model: LoadedModel,
    windows: Iterable[Mapping[_Key, Request]],
    draft: LoadedModel | None = None,
    is_repeatable: bool = False,
) -> Iterator[dict[_Key, list[Output] | RequestError]]:
    """Yields the outputs of the requests that each step finishes, under the requests' keys.

    A window is a group of requests. The next one is read only when few requests still wait, so the
    windows need not fit in memory together. A request's own failure takes the place of its outputs,
    and any other failure is raised.
    """
    engine, keys = Engine(model, None, draft, is_repeatable), dict[int, _Key]()
    unread = iter(windows)
    while True:
        done: dict[_Key, list[Output] | RequestError] = {}
        window = next(unread, None) if engine.waiting < _FEW_WAITING else {}
        if window:
            hosts.check_same_batch({str(key): each.inputs for key, each in window.items()})
            # With the longest first, neighbours have like lengths, and a lack of memory shows soon.
            for key, request in sorted(window.items(), key=lambda pair: -len(pair[1].inputs)):
                try:
                    keys[engine.add_request(request)] = key
                except RequestError as error:
                    done[key] = error
        elif window is None and engine.is_idle:
            return
        for update in engine.step():
            if isinstance(update.error, RequestError):
                done[keys.pop(update.request_id)] = update.error
            elif update.error:
                raise update.error
            elif update.is_final:
                done[keys.pop(update.request_id)] = update.outputs
        if done:
            yield done


def why_no_engine(model: LoadedModel) -> str | None:
    """Returns what keeps the engine from driving a model, as a clause, or None."""
    spec, network = model.spec, model.spec.network
    if spec.plan.runtime != "xla":
        return f"runtime={spec.plan.runtime!r} decodes inside its graph"
    if spec.settings.predict_fn:
        return "predict_fn does the decoding"
    if network.model_type != "bitransformer" and not network.continues_prompts:
        return f"model_type={network.model_type!r} is decoded inside its graph"
    for (selector, name), assumed in _ASSUMED.items():
        if (value := network.bindings.take(selector, name, assumed)) != assumed:
            return f"{selector}.{name} = {value!r} needs Mesh TensorFlow's own loop"
    return compiled_model_of(model).obstacle


def _compile_usual_shapes(runner: ModelRunner) -> None:
    """Compiles shapes for short and for long sequences, in a few sizes of batch."""
    compiled, counts = runner.compiled, _warm_up_batch_sizes(runner)
    for count in counts:
        _compile(runner, count, _USUAL_LENGTH, _USUAL_LENGTH)
    inputs, targets = (min(n, _LONGEST_WARMED) for n in runner.plan.lengths.as_dict().values())
    # With live attention, the longest shape is as quick as any for short sequences too.
    for count in counts if compiled.read_live else dict.fromkeys((1, runner.max_slots)):
        _compile(runner, count, inputs, targets)
    with compiled.lock:
        for length in _LENGTHS_OF_LONE_INPUTS:
            length = min(length, runner.longest_prefill)
            compiled.prefills.get(PrefillShape(runner.plan.mesh.replicas, length))
        if compiled.reads_in_chunks and inputs > runner.longest_read_whole:
            compiled.chunks.get(runner.chunks_shape(inputs))


def _warm_up_batch_sizes(runner: ModelRunner) -> list[int]:
    return sorted(
        {min(runner.max_slots, n) for n in (1, 4, batching.few_rows(runner.plan))}
        | {runner.max_slots}
    )


def _compile(runner: ModelRunner, count: int, inputs: int, targets: int) -> None:
    compiled, width, has_beams = runner.compiled, runner.width, runner.has_beams
    length = min(inputs + compiled.prefill_margin, runner.longest_read_whole)
    kv_length = targets * (1 + has_beams) + inputs * compiled.continues_prompts
    shape, _ = runner.step_shapes(StepShape(count, inputs, kv_length), kv_length)
    with compiled.lock:
        compiled.prefills.get(PrefillShape(min(shape.slots, runner.prefill_rows(length)), length))
        compiled.steps(width, has_beams).get(shape)
    compiled.warm_up_sampler(width, has_beams, shape)
