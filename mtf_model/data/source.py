"""What training asks of a task's or a mixture's examples."""

import itertools
from collections.abc import Iterator

from mtf_model.data.crew import Crew
from mtf_model.data.examples import Cursor, EndlessCursor, IteratorCursor, Landmarks
from mtf_model.data.shaping import Shaper
from mtf_model.vocabulary.tokenizing import Tokens


class Source:
    """Examples, epoch by epoch, in an order that the seed alone decides.

    A subclass defines `epoch` or `cursor`, and has the other from that.

    Attributes:
        name: For messages.
        identity: Equal for sources that give the same examples in the same order.
        contents: The start of `identity`, which does not depend on the order.
        text_digest: Tells apart the texts of pre-training tasks that share an `identity`. Older
            checkpoints do not have it.
        size: The examples in an epoch, if the source keeps epochs apart.
        has_inputs: Whether any example is known to have inputs.
    """

    name: str
    identity: str
    contents: str
    text_digest: str = ""
    size: int | None = None
    has_inputs: bool

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        """Yields an epoch's examples after the first `skip`. With no `size`, epoch 0 never ends."""
        return iter(self.cursor(number, skip, None if skip else {}, Crew()))

    def cursor(self, epoch: int, skip: int, landmarks: Landmarks | None, crew: Crew) -> Cursor:
        """Returns the place after the first `skip` examples of an epoch.

        Args:
            epoch: As for the method of that name.
            skip: The same.
            landmarks: What a cursor gave at that place, or {} at the start. With None, a seqio task
                is read in one pipeline from its start, as release 0.1.0 read it.
            crew: Shares the work.
        """
        return IteratorCursor(self.epoch(epoch, skip))

    def survey(self, shaper: Shaper) -> bool:
        """Warns of what is cut or unknown, and returns whether it has looked at every example."""
        raise NotImplementedError

    def count(self) -> int:
        """Returns the examples in one pass. A source with no `size` has to read them."""
        assert self.size
        return self.size

    def endless(
        self, skip: int, landmarks: Landmarks | None = None, crew: Crew | None = None
    ) -> Cursor:
        """Returns the place after the first `skip` examples of one epoch after another."""
        first, within = divmod(skip, self.size) if self.size else (0, skip)
        return EndlessCursor(
            self.cursor(number, within if number == first else 0, landmarks, crew or Crew())
            for number in itertools.count(first)
        )


class StoredSource(Source):
    """A source whose examples are all tokenized already, so that their lengths are known."""

    size: int
