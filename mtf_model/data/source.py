"""What training asks of a task's or a mixture's examples."""

import itertools
from collections.abc import Iterator

import numpy as np

from mtf_model.data.shaping import Shaper
from mtf_model.vocabulary.tokenizing import Tokens


class Source:
    """Examples, epoch by epoch, in an order that the seed alone decides.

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
        raise NotImplementedError

    def survey(self, shaper: Shaper) -> bool:
        """Warns of what is cut or unknown, and returns whether it has looked at every example."""
        raise NotImplementedError

    def count(self) -> int:
        """Returns the examples in one pass. A source with no `size` has to read them."""
        assert self.size
        return self.size

    def endless(self, skip: int) -> Iterator[Tokens]:
        """Yields the examples of one epoch after another, after the first `skip`."""
        first, within = divmod(skip, self.size) if self.size else (0, skip)
        for number in itertools.count(first):
            yield from self.epoch(number, within if number == first else 0)


class StoredSource(Source):
    """A source whose examples are all tokenized already, so that their lengths are known."""

    size: int

    def sizes(self, number: int) -> np.ndarray:
        """Returns the lengths of an epoch's inputs, or 0, and targets, in order: [size, 2]."""
        raise NotImplementedError
