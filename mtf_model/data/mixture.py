"""Several tasks to train on or evaluate together, with no need of seqio."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mtf_model.errors import UsageError

# Rates are kept this far above zero, where a very low temperature would round them.
_LEAST_RATE = 1e-300


@dataclasses.dataclass(frozen=True, eq=False)
class TaskMixture:
    """Tasks that are mixed at fixed `rates`, or else by their sizes.

    Attributes:
        sources: File tasks or seqio tasks, by their names.
        rates: The fixed rate of each source, by its name. They need not add up to 1.
        temperature: Without fixed rates, a rate is the source's size to the power 1 / temperature.
        path: The file that describes the mixture, if one does.
    """

    name: str
    sources: Mapping[str, Any]
    rates: Mapping[str, float]
    temperature: float | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        if self.rates and self.temperature is not None:
            raise UsageError(
                f"temperature={self.temperature} sets every rate from the sources' sizes, and "
                f"{next(iter(self.rates))!r} has a fixed rate. Leave out one or the other."
            )
        self._check_rates([name for name, task in self.sources.items() if "train" in task.splits])

    @property
    def tasks(self) -> list[Any]:
        return list(self.sources.values())

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(split for task in self.tasks for split in task.splits))

    def rates_of(self, counters: Mapping[str, Callable[[], int]]) -> list[float]:
        """Returns the rates of some sources, given for each a function that counts its examples."""
        self._check_rates(counters)
        if self.rates:
            return [self.rates[name] for name in counters]
        sizes = [count() for count in counters.values()]
        if self.temperature in (None, 1):
            return list(map(float, sizes))
        powers = [(size / max(sizes)) ** (1 / self.temperature) for size in sizes]
        # The last digits of a power differ from one C library to another, and hosts must agree.
        return [max(float(f"{power:.10g}"), _LEAST_RATE) for power in powers]

    def _check_rates(self, names: Collection[str]) -> None:
        if self.rates and (lacking := [name for name in names if name not in self.rates]):
            raise UsageError(
                f"{next(iter(self.rates))!r} has a rate, and {lacking[0]!r} has none. Give every "
                "source that is trained on a rate, or give none to mix them by size."
            )
