"""The scheduler decides which requests run at each step, and in which running batch."""

import collections
import concurrent.futures
import itertools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from mtf_model.generate.beam_search import SequenceGroup
from mtf_model.generate.buckets import StepShape, padded
from mtf_model.generate.fair_queue import FairQueue
from mtf_model.generate.model_runner import ModelRunner, Prefilled, compiled_model_of
from mtf_model.generate.sampler import Sampler
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.program import Batch

# Up to this many sequences share a batch, since more batches would read the weights more often.
_SEQUENCES_WORTH_A_BATCH = 16
# With no number of slots given, a batch has more than a few only while its KV cache fits in this,
# or while the cache would fit in a share of an accelerator's free memory even at its longest.
_MAX_BYTES_A_DEVICE, _SHARE_OF_FREE_MEMORY = 2**29, 0.6
# The host adds a step's tokens this many steps after it has given the devices that step.
_STEPS_AHEAD = 2
# With several running batches, a thread takes up to this many steps before it hands its batch back.
_STEPS_IN_A_TURN = 16
# A new shape has room for at least this many tokens of output.
_EXPECTED_TOKENS = 64
# Live attention skips unused KV slots, which then cost so little that a shape has this many.
_EXPECTED_WITH_LIVE_ATTENTION = 256
_MAX_LOOKAHEAD = 1024
# While every request waits for a compile, the scheduler looks again this often.
_SECONDS_IDLE = 0.005
# A KV cache of this size costs too little to be worth growing by stages.
_FEW_BYTES = 2**22


class Scheduler:
    """Shares the waiting sequence groups among running batches, and gives each batch its steps.

    On one CPU device there is a running batch for each core, since a step's operations are too
    small to share among cores. Elsewhere the decisions depend only on the calls that are made, so
    several hosts that make the same calls run the same programs.
    """

    def __init__(
        self,
        model: LoadedModel,
        slots: int | None,
        new_batch: Callable[[int, int, bool], "RunningBatch"],
        has_one_batch: bool,
    ) -> None:
        """`new_batch` takes a beam size, the most slots, and whether to save memory."""
        self._model, self._slots, self._new_batch = model, slots, new_batch
        self._compiled = compiled_model_of(model)
        self._max_batches = 1 if has_one_batch else self._compiled.max_batches
        self._saves_memory = slots is None and not batching.is_batch_size_given(model.spec)
        # By beam size.
        self._waiting: dict[int, collections.deque[SequenceGroup]] = {}
        self._held_back: dict[int, FairQueue] = {}
        # By beam size and number.
        self._batches: dict[tuple[int, int], RunningBatch] = {}
        self._futures: dict[tuple[int, int], concurrent.futures.Future[None]] = {}
        # The batches whose threads take several steps, with the groups that those have finished.
        self._stepping_alone: dict[tuple[int, int], list[SequenceGroup]] = {}

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    @property
    def running(self) -> int:
        """The number of sequence groups that have a slot. Another thread may read this."""
        batches = list(self._batches.values())
        return sum(bool(group.sequences) for batch in batches for group in batch.running)

    def add(self, group: SequenceGroup, owner: Hashable | None = None) -> None:
        if owner is None:
            self._waiting.setdefault(group.width, collections.deque()).append(group)
        else:
            self._held_back.setdefault(group.width, FairQueue()).add(group, owner)

    def abort(self, group: SequenceGroup) -> None:
        """Ends a sequence group. If it is running, its batch frees its slot at the next step."""
        self._wait_for_batches_alone()
        group.sequences = []
        if group in (waiting := self._waiting.get(group.width, collections.deque())):
            waiting.remove(group)

    def step(self) -> list[SequenceGroup]:
        """Works until some batch has taken a step. Returns the groups that have new output."""
        updated: list[SequenceGroup] = []
        scheduled = []
        self._admit()
        quotas = self._quotas()
        for key, quota in quotas.items():
            if key not in self._futures:
                try:
                    self._schedule(key, quota)
                except Exception as error:
                    updated += self._abandon(key, error)
                    continue
                if self._batches[key].has_work:
                    scheduled.append(key)
                else:
                    self._drop_if_unused(key)
        if self._batches and not (scheduled or self._futures or updated):
            time.sleep(_SECONDS_IDLE)
        if not self._futures and (self._max_batches == 1 or len(scheduled) <= 1):
            for key in scheduled:
                updated += self._process_outputs(key, None)
        else:
            for key in scheduled:
                if self._batches[key].may_step_alone:
                    self._stepping_alone[key] = []
                self._futures[key] = self._compiled.threads.submit(self._execute, key, quotas[key])
            done, _ = concurrent.futures.wait(self._futures.values(), None, "FIRST_COMPLETED")
            for key in [key for key, future in self._futures.items() if future in done]:
                updated += self._process_outputs(key, self._futures.pop(key))
        return updated

    def _wait_for_batches_alone(self) -> None:
        """After this, no other thread reads or changes any sequence group."""
        concurrent.futures.wait([self._futures[key] for key in self._stepping_alone])

    def _admit(self) -> None:
        """Lets the groups that have owners wait for the slots that are, or will be, free."""
        for width, queue in self._held_back.items():
            self._wait_for_batches_alone()
            max_slots, count = self.capacity(width)
            first = batching.few_rows(self._model.spec.plan) if self._saves_memory else max_slots
            batches = (self._batches.get((width, number)) for number in range(count))
            slots = sum(batch.room if batch else min(first, max_slots) for batch in batches)
            most_each = slots
            if self._model.spec.plan.platform == "cpu":
                # A step's time grows with its rows, so one owner leaves room in a small batch.
                rows = _SEQUENCES_WORTH_A_BATCH * self._model.spec.plan.mesh.replicas
                most_each = count * max(1, rows // width - 1)
            if admitted := list(queue.admit(slots, most_each)):
                # A client's first sequence is prefilled before another client's fortieth.
                waiting = [*self._waiting.get(width, ()), *admitted]
                self._waiting[width] = collections.deque(sorted(waiting, key=queue.rank))
        self._held_back = {width: queue for width, queue in self._held_back.items() if queue}

    def _quotas(self) -> dict[tuple[int, int], int]:
        """Returns how many requests each running batch that has work should run."""
        quotas = dict.fromkeys(self._batches, 0)
        self._waiting = {width: queue for width, queue in self._waiting.items() if queue}
        for width, queue in self._waiting.items():
            held = sum(len(batch) for (each, _), batch in self._batches.items() if each == width)
            demand, (max_slots, batches) = len(queue) + held, self.capacity(width)
            wanted = math.ceil(max(demand / max_slots, demand * width / _SEQUENCES_WORTH_A_BATCH))
            batches = min(batches, wanted, demand)
            quotas.update(
                {(width, n): min(max_slots, math.ceil(demand / batches)) for n in range(batches)}
            )
        return quotas

    def capacity(self, width: int) -> tuple[int, int]:
        """Returns the most requests in a running batch, and the most batches, for a beam size."""
        batches, spec = self._max_batches, self._model.spec
        if self._slots is None:
            return batching.max_slots(spec, width), batches
        batches = max(1, min(batches, self._slots * width // _SEQUENCES_WORTH_A_BATCH, self._slots))
        return self._slots // batches + -self._slots % spec.plan.mesh.replicas, batches

    def _schedule(self, key: tuple[int, int], quota: int) -> None:
        width = key[0]
        if key not in self._batches:
            self._batches[key] = self._new_batch(width, self.capacity(width)[0], self._saves_memory)
        with explaining_memory(self._model.spec.plan, width):
            self._batches[key].schedule(self._waiting.get(width, collections.deque()), quota)

    def _execute(self, key: tuple[int, int], quota: int = 0) -> None:
        """Executes a batch's step. One that steps alone goes on until it needs more requests.

        Handing a batch from thread to thread would leave a core idle for a tenth of each step.
        """
        batch, finished = self._batches[key], self._stepping_alone.get(key)
        for steps_left in reversed(range(_STEPS_IN_A_TURN)):
            programs = min(len(self._batches), self._max_batches)
            with explaining_memory(self._model.spec.plan, key[0]):
                with self._compiled.executor.side_by_side(programs):
                    batch.execute()
                if finished is None or not steps_left:
                    return
                finished += batch.process_outputs()
                if not len(batch) or (len(batch) < quota and self._waiting.get(key[0])):
                    return
                batch.schedule(collections.deque(), quota)

    def _process_outputs(
        self, key: tuple[int, int], future: concurrent.futures.Future[None] | None
    ) -> list[SequenceGroup]:
        """Ends a batch's step, and returns the groups that have new output.

        With no `future`, the step has not been handed to a thread, and so it is executed here.
        """
        try:
            future.result() if future else self._execute(key)
        except Exception as error:
            return [*self._stepping_alone.pop(key, ()), *self._abandon(key, error)]
        updated = [*self._stepping_alone.pop(key, ()), *self._batches[key].process_outputs()]
        self._drop_if_unused(key)
        return updated

    def _drop_if_unused(self, key: tuple[int, int]) -> None:
        if not len(self._batches[key]) and not self._waiting.get(key[0]):
            self._batches.pop(key).release()

    def _abandon(self, key: tuple[int, int], error: Exception) -> list[SequenceGroup]:
        """Fails all of a batch's requests, since a failed call may have destroyed its KV cache."""
        groups = self._batches.pop(key).groups
        for group in groups:
            group.fail(error)
        return groups


class RunningBatch:
    """Sequence groups of one beam size that take their steps together, each at its own position.

    A step is `schedule`, then `execute`, which any thread may call, and then `process_outputs`.

    Where no request waits for its token, a step reads the last one's tokens on the devices, and the
    host works a few steps behind. A sequence that ends has then taken steps that nobody reads.
    """

    def __init__(
        self,
        runner: ModelRunner,
        saves_memory: bool = False,
        propose: Callable[[Sequence[SequenceGroup]], None] | None = None,
    ) -> None:
        """Makes an empty batch.

        Args:
            runner: Holds the batch's KV cache.
            saves_memory: Whether to run fewer requests when their KV cache would be large.
            propose: Gives each group the draft tokens that its next step verifies.
        """
        self._runner, self._saves_memory, self._propose = runner, saves_memory, propose
        self._compiled, self._plan = runner.compiled, runner.plan
        self._running: dict[int, SequenceGroup] = {}
        self._prefilled: collections.deque[tuple[SequenceGroup, Prefilled]] = collections.deque()
        # The steps whose tokens are still on the devices, and those that `execute` is to fetch.
        self._in_flight: collections.deque[Sampler] = collections.deque()
        self._due: list[Sampler] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._prefilled)

    @property
    def running(self) -> list[SequenceGroup]:
        return list(self._running.values())

    @property
    def groups(self) -> list[SequenceGroup]:
        """The groups that are running, and those that are prefilled and wait for a slot."""
        return [*self._running.values(), *(group for group, _ in self._prefilled)]

    @property
    def has_work(self) -> bool:
        """Whether `schedule` has left anything to execute."""
        return self._runner.has_work

    @property
    def may_step_alone(self) -> bool:
        """Whether another thread may take whole steps: nothing streams or runs a caller's code."""
        requests = (group.request for group in self.groups)
        return not any(request.streams or request.logits_processor for request in requests)

    @property
    def room(self) -> int:
        """The most groups like its own that the batch can run."""
        return self._within_memory(self._runner.max_slots)

    def schedule(self, waiting: collections.deque[SequenceGroup], quota: int) -> None:
        """Admits waiting groups until `quota` are running, and plans a step for them all."""
        self._drop_finished()
        self._schedule_prefills(waiting, quota)
        entering = self._entering()
        if not (groups := [*self._running.values(), *(group for group, _ in entering)]):
            return
        if self._propose:
            self._propose(groups)
        shape = self._fit(groups)
        empty = (slot for slot in range(shape.slots) if slot not in self._running)
        if placed := dict(zip(empty, entering, strict=False)):
            self._running.update({slot: self._prefilled.popleft()[0] for slot in placed})
            self._runner.insert(
                {slot: prefilled for slot, (_, prefilled) in placed.items()},
                {slot: len(group.request.inputs) for slot, (group, _) in placed.items()},
            )
        rows, has_beams = (shape.slots, self._runner.width), self._runner.has_beams
        features = _beam_features if has_beams else _features
        stepping = {slot: group for slot, group in self._running.items() if group.needs_a_step}
        fed = features(stepping, rows, shape.kv_length)
        if not (has_beams or self._compiled.continues_prompts):
            fed = {**fed, "kv_rows": _kv_rows(stepping, shape.slots)}
        feed = self._in_flight[-1].feeding(stepping, fed) if self._in_flight else lambda: fed
        sampler = Sampler(self._compiled, stepping, rows, has_beams)
        self._runner.step(feed, sampler.sample)
        self._in_flight.append(sampler)
        for group in stepping.values():
            group.in_flight += 1
        while len(self._in_flight) > (_STEPS_AHEAD if self._may_run_ahead() else 0):
            self._due.append(self._in_flight.popleft())

    def _may_run_ahead(self) -> bool:
        groups = self._running.values()
        return (
            self._plan.is_asynchronous
            and self._runner.width == 1
            and any(group.needs_a_step for group in groups)
            and not any(group.waits_for_its_token for group in groups)
        )

    def _entering(self) -> list[tuple[SequenceGroup, Prefilled]]:
        """Returns the first of the prefilled groups, which get slots in this step."""
        if not self._prefilled or len(self._running) == self._runner.max_slots:
            return []
        return list(itertools.islice(self._prefilled, max(0, self.room - len(self._running))))

    def _schedule_prefills(self, waiting: collections.deque[SequenceGroup], quota: int) -> None:
        while waiting and len(self) < quota and len(self) < self._within_memory(quota):
            self._schedule_prefill(waiting, quota)

    def _schedule_prefill(self, waiting: collections.deque[SequenceGroup], quota: int) -> None:
        """Plans a prefill. A batch that will stay full prefills ahead, many inputs at a time."""
        count = quota if quota == self._runner.max_slots else quota - len(self)
        inputs = [group.request.inputs for group in itertools.islice(waiting, _MAX_LOOKAHEAD)]
        # The samples of one prompt have the same array, and share a row.
        # Only those that are too many for one batch are shared out, and prefilled in each.
        runs = [list(run) for _, run in itertools.groupby(inputs, id)]
        starts = itertools.accumulate(map(len, runs), initial=0)
        runs = [run[:quota] for run, start in zip(runs, starts, strict=False) if start < count]
        lengths = (len(next(run)) for _, run in itertools.groupby(inputs, id))
        try:
            prefilled = self._runner.prefill([run[0] for run in runs], lengths)
        except Exception:
            self._prefilled.append((waiting.popleft(), (dict, 0)))  # It fails with the batch.
            raise
        for run, each in zip(runs, prefilled, strict=False):
            self._prefilled.extend((waiting.popleft(), each) for _ in run)

    def execute(self) -> None:
        self._runner.execute()
        for sampler in self._due:
            sampler.fetch()

    def process_outputs(self) -> list[SequenceGroup]:
        """Appends the sampled tokens, and returns the groups that have finished or that stream."""
        due, self._due = self._due, []
        for sampler in due:
            for slot, group in sampler.groups.items():
                group.in_flight -= 1
                if group.sequences:
                    tops = sampler.tops(slot) if group.request.log_probs else ()
                    group.advance(sampler.candidates(slot), tops)
        advanced = {group for sampler in due for group in sampler.groups.values()}
        updated = [
            group
            for group in self._running.values()
            if not group.sequences or (group.request.streams and group in advanced)
        ]
        self._drop_finished()
        return updated

    def release(self) -> None:
        self._runner.release()

    def _drop_finished(self) -> None:
        self._running = {slot: group for slot, group in self._running.items() if group.sequences}
        self._prefilled = collections.deque(pair for pair in self._prefilled if pair[0].sequences)

    def _within_memory(self, quota: int) -> int:
        if not self._saves_memory or quota <= (few := batching.few_rows(self._plan)):
            return quota
        # An aborted group stays in the batch until its next step.
        if not (groups := [group for group in self.groups if group.sequences]):
            return few
        each = StepShape(1, self._encoder_length(groups), self._expected_kv_length(groups))
        longest = each._replace(kv_length=padded(_longest_kv_length(groups)))
        fitting = self._plan.mesh.size * max(
            _MAX_BYTES_A_DEVICE / max(1, self._compiled.state_bytes(each)),
            _SHARE_OF_FREE_MEMORY
            * (self._runner.free_bytes or 0)
            / max(1, self._compiled.state_bytes(longest)),
        )
        while few < quota and 2 * few <= fitting:
            few *= 2
        return min(few, quota)

    def _fit(self, groups: list[SequenceGroup]) -> StepShape:
        kv_length = max(group.kv_length_needed for group in groups)
        needed = StepShape(len(groups), self._encoder_length(groups), kv_length)
        expected = self._expected_kv_length(groups)
        most = _longest_kv_length(groups)
        if self._compiled.read_live:
            longest_prompt = max(len(g.prompt) for g in groups)
            expected = max(expected, min(most, longest_prompt + _EXPECTED_WITH_LIVE_ATTENTION))
        if self._compiled.state_bytes(needed._replace(kv_length=most)) <= _FEW_BYTES:
            expected = most
        moved = self._runner.fit(needed, expected, list(self._running))
        self._running = dict(zip(moved, self._running.values(), strict=True))
        assert self._runner.shape is not None
        return self._runner.shape

    def _encoder_length(self, groups: list[SequenceGroup]) -> int:
        if self._compiled.continues_prompts:
            return 0
        return max(len(group.request.inputs) for group in groups)

    def _expected_kv_length(self, groups: list[SequenceGroup]) -> int:
        """Returns a length of KV cache that would last a while: twice what outputs hold now."""
        least = _EXPECTED_TOKENS * (2 if self._runner.has_beams else 1)
        return max(
            len(g.prompt)
            + min(g.limit * g.width, max(least, 2 * (g.kv_length_needed - len(g.prompt))))
            for g in groups
        )


def _longest_kv_length(groups: Sequence[SequenceGroup]) -> int:
    return max(len(group.prompt) + group.limit * group.width for group in groups)


def _features(groups: Mapping[int, SequenceGroup], rows: tuple[int, int], kv_length: int) -> Batch:
    """Returns the inputs of a step without beams. Unused rows write outside the KV cache."""
    tokens, positions = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
    for slot, group in groups.items():
        positions[slot] = kv_length
        for row, seq in enumerate(group.rows):
            tokens[slot, row], positions[slot, row] = group.last_token(seq), group.position(seq)
    return {"tokens": tokens, "positions": positions}


def _kv_rows(groups: Mapping[int, SequenceGroup], slots: int) -> np.ndarray:
    """Returns the slot whose encoder keys and values each slot reads.

    All the samples of an input read those of its first. An empty slot may read any.
    """
    kv_rows, firsts = [next(iter(groups), 0)] * slots, dict[int, int]()
    for slot, group in groups.items():
        kv_rows[slot] = firsts.setdefault(id(group.request.inputs), slot)
    return np.array(kv_rows, np.int32)


def _beam_features(
    groups: Mapping[int, SequenceGroup], rows: tuple[int, int], kv_length: int
) -> Batch:
    """Returns the inputs of a step with beams, and gives each beam its next KV slot."""
    slots, width = rows
    fed: dict[str, np.ndarray] = {n: np.zeros(rows, np.int32) for n in ("tokens", "parents")}
    fed.update(positions=np.zeros(slots, np.int32), kv_slots=np.full(rows, kv_length, np.int32))
    size = -(-kv_length // 8)
    masks = [bytes(size)] * (slots * width)
    for slot, group in groups.items():
        count, first = len(group.sequences), slot * width
        fed["positions"][slot] = group.position(group.sequences[0])
        fed["kv_slots"][slot, :count] = group.allocate_kv_slots()
        fed["tokens"][slot, :count] = [group.last_token(seq) for seq in group.sequences]
        fed["parents"][slot, :count] = [seq.parent for seq in group.sequences]
        masks[first : first + count] = [
            seq.kv_slots.to_bytes(size, "little") for seq in group.sequences
        ]
    bits = np.frombuffer(b"".join(masks), np.uint8).reshape(*rows, size)
    return {**fed, "visible": np.unpackbits(bits, -1, kv_length, "little").view(bool)}
