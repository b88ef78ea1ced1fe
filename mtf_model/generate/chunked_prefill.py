"""Reads a server's long prompts a chunk at a time, and keeps their KV caches for later prompts.

A token's keys and values depend only on the tokens before it, so prompts that begin alike can share
them. The prefix cache holds only what the chunk program wrote, and never what a decoding step did,
which rounds otherwise. So a hit gives the numbers that reading the prompt again would give.
"""

import dataclasses

import numpy as np

from mtf_model.backends.xla.executor import State
from mtf_model.generate.beam_search import SequenceGroup
from mtf_model.generate.buckets import StepShape
from mtf_model.generate.model_runner import ModelRunner, Prefilled

# Each lookup compares a prompt with all of these.
_MAX_CACHED_PROMPTS = 256


@dataclasses.dataclass(eq=False)
class _Prompt:
    """`tokens` has the id that each KV slot holds, and `state` has the first `done` slots."""

    tokens: np.ndarray
    shape: StepShape
    groups: list[SequenceGroup]
    state: State = dataclasses.field(default_factory=dict)
    done: int = 0


class PrefixCache:
    """The KV caches of the most recently used prompts. Only the engine's thread changes it.

    Attributes:
        bytes: The size of all that it holds.
        hit_tokens: The tokens that it has saved from being read again.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.bytes, self.hit_tokens = max_bytes, 0, 0
        self._entries: list[tuple[np.ndarray, State]] = []

    def match(self, tokens: np.ndarray) -> tuple[int, int]:
        """Returns the length of the longest cached prefix, and the place of its entry."""
        lengths = (_shared_length(tokens, cached) for cached, _ in self._entries)
        return max(((length, place) for place, length in enumerate(lengths)), default=(0, -1))

    def take(self, tokens: np.ndarray, fewest: int) -> tuple[int, State]:
        """Returns a cached prefix's length and a state that has it, if it has `fewest` tokens."""
        length, place = self.match(tokens)
        if length < fewest:
            return 0, {}
        self._entries.append(self._entries.pop(place))
        self.hit_tokens += length
        return length, self._entries[-1][1]

    def put(self, tokens: np.ndarray, state: State) -> None:
        """Keeps a state in place of any that it continues, such as a conversation's last turn."""
        if _size(state) > self._max_bytes:
            return
        entries = [e for e in self._entries if _shared_length(tokens, e[0]) < len(e[0])]
        entries.append((tokens, state))
        total = sum(_size(each) for _, each in entries)
        while total > self._max_bytes or len(entries) > _MAX_CACHED_PROMPTS:
            total -= _size(entries.pop(0)[1])
        self._entries, self.bytes = entries, total


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)


def _size(state: State) -> int:
    return sum(array.nbytes for array in state.values())


class ChunkedPrefill:
    """Reads the long prompts of one running batch, one chunk in each of its steps."""

    def __init__(self, runner: ModelRunner, cache: PrefixCache) -> None:
        self._runner, self._cache, self._chunk = runner, cache, runner.compiled.chunk_length
        # With each prompt, the tokens that it had to read when it came.
        self._prompts: dict[_Prompt, int] = {}
        self._to_cache: _Prompt | None = None
        self._is_turn_of_the_oldest = False

    @property
    def groups(self) -> list[SequenceGroup]:
        return [group for prompt in self._prompts for group in prompt.groups]

    def applies_to(self, group: SequenceGroup) -> bool:
        return len(group.prompt) > self._runner.longest_read_whole

    def add(self, group: SequenceGroup) -> bool:
        """Takes a group, or returns False while the program for its length is being compiled."""
        for prompt in self._prompts:
            if prompt.groups[0].prompt is group.prompt:  # It is another sample of that prompt.
                prompt.groups.append(group)
                return True
        if not (shape := self._runner.ready_for_chunks(len(group.prompt))):
            return False
        # Id 0 comes before all others, and the first decoding step reads the prompt's last token.
        tokens = np.insert(group.prompt[:-1], 0, 0)
        self._prompts[_Prompt(tokens, shape, [group])] = len(tokens) - self._cache.match(tokens)[0]
        return True

    def drop_finished(self) -> None:
        for prompt in list(self._prompts):
            prompt.groups = [group for group in prompt.groups if group.sequences]
            if not prompt.groups:
                del self._prompts[prompt]

    def schedule(self) -> list[tuple[SequenceGroup, Prefilled]]:
        """Plans a chunk, and returns the groups whose prompt it completes.

        The oldest prompt takes turns with the shortest, so that neither kind can starve the other.
        """
        if not self._prompts:
            return []
        self._is_turn_of_the_oldest ^= True
        oldest, shortest = (
            next(iter(self._prompts)),
            min(self._prompts, key=self._prompts.__getitem__),
        )
        prompt = oldest if self._is_turn_of_the_oldest else shortest
        if not prompt.done:
            prompt.done, prompt.state = self._cache.take(prompt.tokens, self._chunk)
            if prompt.done < len(prompt.tokens):
                prompt.state = self._runner.begin_chunks(prompt.shape, prompt.state)
        if len(unread := prompt.tokens[prompt.done :]):
            self._runner.prefill_chunk(
                prompt.state, prompt.shape, unread[: self._chunk], prompt.done
            )
            prompt.done += self._chunk
            if len(unread) > self._chunk:
                return []
            self._to_cache = prompt
        del self._prompts[prompt]
        prefilled = self._runner.end_chunks(prompt.state, prompt.shape, len(prompt.tokens))
        return [(group, prefilled) for group in prompt.groups]

    def process_outputs(self) -> None:
        """Caches a prompt whose last chunk has just been executed."""
        if prompt := self._to_cache:
            self._cache.put(prompt.tokens, prompt.state)
            self._to_cache = None
