"""Starts and stops the parts that every run has: the lease, saver, log and monitor."""

import contextlib
from collections.abc import Callable, Iterator

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.config.settings import Settings
from mtf_model.train.metrics_log import MetricsLog
from mtf_model.train.monitor import Monitor, Profiling, RunFacts
from mtf_model.train.saver import Saver
from mtf_model.train.start import Start, holding
from mtf_model.train.validation import Validation


@contextlib.contextmanager
def supervised(
    directory: ModelDirectory,
    start: Start,
    settings: Settings,
    facts: RunFacts,
    describe: Callable[[], None],
    validation: Validation | None = None,
    profiling: Profiling | None = None,
) -> Iterator[Monitor]:
    """Yields the run's monitor, and ends once all is written. `describe` is as for `Saver`."""
    with holding(directory, start):
        metrics = MetricsLog(directory.path, start.step if start.is_resumed else -1)
        saver = Saver(directory, settings, describe, start, metrics.flush)
        monitor = Monitor(facts, settings, saver, metrics, validation, profiling)
        with monitor.watching():
            yield monitor
