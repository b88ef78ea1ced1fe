"""Sets rows aside for validation by a hash of their text, so that no list of them need be kept."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mtf_model.data.files.columns import Example
from mtf_model.data.files.table import Notice
from mtf_model.errors import UsageError, is_number
from mtf_model.plan import checks
from mtf_model.system.notices import counted

Notices = list[Notice]

_HASH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Holds out each row whose hash falls in the lowest `share` of all hashes.

    Only the inputs are hashed, without their letter case and spacing, so that a question with two
    answers stays on one side. Plain text has no inputs, so there the targets are hashed. Changing
    any of this would move rows that a saved model has trained on into its validation.
    """

    share: float
    seed: int = 0

    def split(
        self,
        examples: Iterable[Example],
        held_out: bool,
        source: str,
        notices: Notices,
        left_out: Callable[[Example], None] | None = None,
    ) -> Iterator[Example]:
        """Yields the examples of one side, and then notes how many each side has.

        `left_out` is called with each example of the other side.
        """
        seeded = hashlib.blake2b(f"{self.seed}\n".encode(), digest_size=_HASH_BYTES)
        bound = int(self.share * 256**_HASH_BYTES).to_bytes(_HASH_BYTES)
        total = held = 0
        for example in examples:
            text = example.targets[0] if example.inputs is None else example.inputs
            digest = seeded.copy()
            digest.update(" ".join(text.casefold().split()).encode(errors="surrogatepass"))
            is_held = digest.digest() < bound
            total += 1
            held += is_held
            if is_held == held_out:
                yield example
            elif left_out:
                left_out(example)
        if held in (0, total):
            raise UsageError(
                f"validation_share={self.share} holds out {'all' if held else 'none'} of the "
                f"{counted(total, 'row')} of {source}, since rows with the same inputs go together "
                "and the share is only approximate. Change the share, or give more rows."
            )
        told = (
            f"Holding out {held:,} of the {total:,} rows of {source} ({held / total:.1%}) for "
            f"validation, which leaves {total - held:,} to train on."
        )
        notices.append((logging.INFO, told))


def parse_holdout(share: Any, seed: Any) -> Holdout | None:
    """Checks a user's `validation_share` and `validation_seed`."""
    if share is None:
        if seed is not None:
            raise UsageError(f"validation_seed={seed!r} needs validation_share. Give that too.")
        return None
    if not is_number(share) or not 0 < share < 1:
        raise UsageError(
            f"validation_share={share!r} must be a number above 0 and below 1. Give 0.1 to hold "
            "out a tenth of the rows."
        )
    return Holdout(float(share), 0 if seed is None else checks.seed("validation_seed", seed))
