"""Shares a server's slots among its clients' requests, each of which may have many sequences."""

import collections
from collections.abc import Hashable, Iterator

from mtf_model.generate.beam_search import SequenceGroup

# An owner takes a slot only while it holds fewer than this many times the free slots, as a port
# takes buffers in a switch (Choudhury and Hahne's dynamic threshold). One owner alone then gets
# three quarters of the slots, two get three sevenths each, and the next finds some free.
_HELD_FOR_EACH_FREE = 3


class FairQueue:
    """Holds back the sequence groups of one beam size, until it is their owner's turn."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, collections.deque[SequenceGroup]] = {}
        self._admitted: dict[SequenceGroup, tuple[Hashable, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting or self._admitted)

    def add(self, group: SequenceGroup, owner: Hashable) -> None:
        self._waiting.setdefault(owner, collections.deque()).append(group)

    def rank(self, group: SequenceGroup) -> int:
        """Returns the slots that a group's owner already held when the group was admitted."""
        return self._admitted[group][1] if group in self._admitted else 0

    def admit(self, slots: int, most_each: int) -> Iterator[SequenceGroup]:
        """Yields the groups that may now run, out of `slots` in all. The least served go first.

        No owner holds more than `most_each`.
        """
        self._admitted = {group: o for group, o in self._admitted.items() if group.sequences}
        held = collections.Counter(owner for owner, _ in self._admitted.values())
        while self._waiting:
            owner = min(self._waiting, key=held.__getitem__)
            queue = self._waiting[owner]
            is_aborted = not queue[0].sequences
            free = slots - len(self._admitted)
            if not is_aborted and held[owner] >= min(most_each, _HELD_FOR_EACH_FREE * free):
                return
            group = queue.popleft()
            del self._waiting[owner]
            if queue:  # Among equals, this owner now comes last.
                self._waiting[owner] = queue
            if not is_aborted:
                self._admitted[group] = (owner, held[owner])
                held[owner] += 1
                yield group
