"""A server's running batch, in which no newcomer holds up the sequences that are being written."""

import collections
from collections.abc import Callable, Sequence

from mtf_model.generate.beam_search import SequenceGroup
from mtf_model.generate.buckets import StepShape
from mtf_model.generate.chunked_prefill import ChunkedPrefill, PrefixCache
from mtf_model.generate.model_runner import ModelRunner, Prefilled
from mtf_model.generate.scheduler import RunningBatch

# Between two steps, whole prompts are read up to the length of this many chunks.
_CHUNKS_OF_WHOLE_PROMPTS = 4
# A group enters only when a compiled shape would last the batch this many more KV slots. The shape
# after that is compiled from much further ahead, so that it is there in time.
_ROOM_TO_ENTER, _ROOM_TO_GO_ON = 512, 2048


class OnlineBatch(RunningBatch):
    """Prefills only a little in each step, and lets a group wait alone for what it needs compiled.

    Its runner must have a thread to compile on.
    """

    def __init__(
        self,
        runner: ModelRunner,
        saves_memory: bool,
        propose: Callable[[Sequence[SequenceGroup]], None] | None,
        cache: PrefixCache,
    ) -> None:
        super().__init__(runner, saves_memory, propose)
        self._chunked = ChunkedPrefill(runner, cache)

    def __len__(self) -> int:
        return super().__len__() + len(self._chunked.groups)

    @property
    def groups(self) -> list[SequenceGroup]:
        return [*super().groups, *self._chunked.groups]

    @property
    def may_step_alone(self) -> bool:
        return False  # A newcomer would have to wait.

    def process_outputs(self) -> list[SequenceGroup]:
        self._chunked.process_outputs()
        return super().process_outputs()

    def _drop_finished(self) -> None:
        super()._drop_finished()
        self._chunked.drop_finished()

    def _schedule_prefills(self, waiting: collections.deque[SequenceGroup], quota: int) -> None:
        whole = collections.deque[SequenceGroup]()
        tokens = _CHUNKS_OF_WHOLE_PROMPTS * self._compiled.chunk_length
        try:
            for group in list(waiting):
                if tokens <= 0 or len(self) + len(whole) >= self._within_memory(quota):
                    break
                inputs = group.request.inputs
                if self._chunked.applies_to(group):
                    is_taken = self._chunked.add(group)
                elif is_taken := self._runner.is_ready_to_prefill(len(inputs)):
                    tokens -= 0 if whole and whole[-1].request.inputs is inputs else len(inputs)
                    whole.append(group)
                self._has_room([group], _ROOM_TO_ENTER)  # Its step compiles while it is read.
                if is_taken:
                    waiting.remove(group)
            while whole:
                self._schedule_prefill(whole, len(self) + len(whole))
        finally:
            waiting.extendleft(reversed(whole))
        self._prefilled.extend(self._chunked.schedule())

    def _entering(self) -> list[tuple[SequenceGroup, Prefilled]]:
        groups, room, entering, others = self.running, self.room, [], []
        if groups:
            self._has_room(groups, _ROOM_TO_GO_ON)
        for group, prefilled in self._prefilled:
            if len(groups) < room and self._has_room([*groups, group], _ROOM_TO_ENTER):
                groups.append(group)
                entering.append((group, prefilled))
            else:
                others.append((group, prefilled))
        self._prefilled = collections.deque(entering + others)
        return entering

    def _has_room(self, groups: list[SequenceGroup], more: int) -> bool:
        """Returns whether a compiled shape has `more` KV slots for the groups, or compiles one."""
        kv_length = max(
            min(group.kv_length_needed + more, len(group.prompt) + group.limit * group.width)
            for group in groups
        )
        needed = StepShape(len(groups), self._encoder_length(groups), kv_length)
        return self._runner.is_ready_to_step(needed)
