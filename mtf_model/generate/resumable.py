"""Runs a model on the rows of a file, writes their results in order, and goes on after a stop.

`predict` and `score` both work this way. Rows finish out of order, so each result goes first to a
progress file beside the output, as one of these lines of JSON:

    {"job": {...}, "seed": 7}             What the results depend on. This is the first line.
    [[0, "rot", null], [2, null, "..."]]  The place, the result and the error of each of some rows.

The output gets a row once all the rows before it are finished. A call that finds a progress file of
the same job writes the output again from that file, and computes only the rows that it lacks. The
progress file is removed at the end.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import pickle
import re
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.appending import GrowingFile
from mtf_model.io.messages import counted, log
from mtf_model.io.progress import Progress
from mtf_model.io.storage import temporary_copy
from mtf_model.tokenizers.language_codes import languages_of

if TYPE_CHECKING:  # It loads TensorFlow, and a command reads its file before that.
    from mtf_model.loader.loaded_model import LoadedModel

PROGRESS_SUFFIX = ".progress"
# A window is the rows that are sorted by length together. A large one saves padding, and a small
# one reaches the output sooner, so each has twice the rows of the last. Long rows count as several.
FIRST_WINDOW, MAX_WINDOW, _CHARACTERS_OF_A_ROW = 128, 2048, 512
_MAX_ERRORS_SHOWN = 100
_HEADER_START = b'{"job": '
# The job has only a hash of each of these, so a message cannot show their values.
_HASHED = ("inputs", "weights", "tokenizer", "model settings")

# Takes windows of inputs by their places, and the seed. Yields results or UsageErrors by place.
Work = Callable[[Iterator[dict[int, Any]], int], Iterable[Mapping[int, Any]]]
# A path, or a function that takes texts, such as one that prints them.
Destination = str | Callable[[list[str]], None]
_Entry = tuple[int, Any, str | None]


class Row(NamedTuple):
    """One row of the input.

    Attributes:
        inputs: What the model is given, or the `UsageError` of a row that could not be read.
        record: Whatever else the output needs of the row.
        where: Names the row in a message.
    """

    inputs: Any
    record: Any = None
    where: str = ""


class Rows:
    """Any number of rows, copied to a temporary file so that no change to their source matters.

    Attributes:
        digest: A hash of their inputs.
    """

    def __init__(self, rows: Iterable[Row], first_window: int = FIRST_WINDOW) -> None:
        self.count, self._hash = 0, hashlib.sha256()
        windows = map(pickle.dumps, self._windows_of(rows, first_window))
        self._file = temporary_copy(windows, "the inputs", named=True)
        weakref.finalize(self, self._file.close)
        self.digest = self._hash.hexdigest()[:16]

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(self.windows())

    def windows(self) -> Iterator[list[Row]]:
        with open(self._file.name, "rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def _windows_of(self, rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
        window, characters = [], 0
        for row in rows:
            spelt = json.dumps(row.inputs, default=_as_plain_data)
            self._hash.update(spelt.encode())
            first = row.inputs[0] if isinstance(row.inputs, tuple) else row.inputs  # Of a pair.
            if any(languages := languages_of(first)):
                self._hash.update(json.dumps(languages).encode())
            self.count, characters = self.count + 1, characters + len(spelt)
            window.append(row)
            if len(window) == size or characters >= size * _CHARACTERS_OF_A_ROW:
                yield window
                window, characters, size = [], 0, min(2 * size, MAX_WINDOW)
        yield window


@dataclasses.dataclass(frozen=True)
class OutputFile:
    """One file of results.

    Attributes:
        text_of: Returns the text for a row and its result. A row that failed has the result None.
    """

    destination: Destination
    text_of: Callable[[Row, Any], str]
    header: str = ""


def run(
    model: "LoadedModel",
    rows: Rows,
    work: Work,
    outputs: Sequence[OutputFile],
    activity: str,
    options: Mapping[str, Any],
    seed: int = 0,
) -> int:
    """Writes each row's result to every output, and returns the number of rows that failed.

    Args:
        model: The model that `work` runs.
        rows: The input.
        work: Computes results that JSON can hold.
        outputs: The progress file goes beside the first of these, if that is a file.
        activity: What the progress bar says.
        options: All that the results depend on, besides the model and the rows.
        seed: The seed for a new job. A job that goes on keeps the seed that it began with.
    """
    from mtf_model.backends import hosts  # It loads JAX, which a command's reading does without.

    def job() -> dict[str, str]:
        given = {name: repr(value) for name, value in options.items()}
        return {**_identity_of(model), "inputs": rows.digest, **given}

    with contextlib.closing(_Writer(rows, outputs)) as writer:  # It writes only on process 0.
        seed, written, waiting = hosts.broadcast("results", lambda: writer.start(job, seed))
        done, unread, finished_before = written + len(waiting), dict[int, Any](), set(waiting)
        if done:
            log.info(
                f"Going on from an earlier run, which finished {done:,} of {rows.count:,} rows."
            )

        def windows() -> Iterator[dict[int, Any]]:
            places = itertools.count()
            for window in rows.windows():
                left: dict[int, Any] = {}
                for row, place in zip(window, places, strict=False):
                    if place >= written and place not in finished_before:
                        (unread if _is_error(row.inputs) else left)[place] = row.inputs
                if left:
                    yield left

        with Progress(activity, rows.count, "example", done) as progress:
            for finished in itertools.chain(work(windows(), seed), [{}]):
                entries: list[_Entry] = [
                    (place, None, str(result)) if _is_error(result) else (place, result, None)
                    for place, result in {**unread, **finished}.items()
                ]
                unread.clear()
                hosts.broadcast("results", lambda: writer.add(entries))  # noqa: B023
                progress.update(done := done + len(entries))
        return hosts.broadcast("results", writer.finish)


def refuse_failures(failures: int) -> None:
    """Ends a call whose other rows have all been written, if some rows have failed."""
    if failures:
        raise UsageError(
            f"{counted(failures, 'row')} failed, as the warnings say, and all the others are "
            "written. Mend those rows, and give them again."
        )


class _Writer:
    """Keeps the progress file, and gives the outputs their rows in order."""

    def __init__(self, rows: Rows, outputs: Sequence[OutputFile]) -> None:
        self._rows, self._count, self._outputs = iter(rows), rows.count, outputs
        self._written = self._failures = 0
        self._waiting: dict[int, _Entry] = {}
        self._path, self._is_finished = _progress_path(outputs[0].destination), False
        self._progress: GrowingFile | None = None
        # They are opened with the first results, so a call that fails sooner replaces no file.
        self._files: dict[str, GrowingFile] = {}

    def start(
        self, describe_job: Callable[[], dict[str, str]], seed: int
    ) -> tuple[int, int, list[int]]:
        """Returns the seed, the number of rows written, and the places of other finished rows."""
        if not self._path:
            return seed, 0, []
        job, progress = describe_job(), GrowingFile(self._path, keeps_contents=True)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(progress.close)
            if not progress.try_to_lock():
                raise UsageError(
                    f"Another process is writing {self._outputs[0].destination}. Wait for it, or "
                    "choose another output."
                )
            if header := self._header_in(progress):
                self._check_same_job(header["job"], job)
                seed = header["seed"]
                for line in progress.file:
                    self._write(self._entries_in(line))
                progress.append("\n")  # A kill may have cut the last line short.
            else:
                progress.file.truncate(0)
                progress.append(json.dumps({"job": job, "seed": seed}) + "\n")
            on_failure.pop_all()
        self._progress = progress
        return seed, self._written, list(self._waiting)

    def add(self, entries: list[_Entry]) -> None:
        if entries and self._progress:
            self._progress.append(json.dumps(entries) + "\n")
        if entries:
            self._write(entries)

    def finish(self) -> int:
        """Saves the outputs, and returns the number of rows that failed."""
        assert self._written == self._count
        self._write([])
        for file in self._files.values():
            file.save()
        self._is_finished = True
        return self._failures

    def close(self) -> None:
        """Keeps the progress file only if it has rows that a later call could go on from."""
        with contextlib.ExitStack() as files:
            for file in self._files.values():
                files.callback(file.close)
            if not self._progress or not self._path:
                return
            files.callback(self._progress.close)
            done = self._written + len(self._waiting)
            if self._is_finished or not done:
                storage.remove(self._path)
                return
            with contextlib.suppress(OSError):  # It must not hide whatever has stopped the call.
                for file in (self._progress, *self._files.values()):
                    file.save()
            log.info(f"Stopped after {done:,} of {self._count:,} rows. The same command goes on.")

    def _write(self, entries: Iterable[_Entry]) -> None:
        self._waiting.update((entry[0], entry) for entry in entries if entry[0] >= self._written)
        ready = []
        while entry := self._waiting.pop(self._written, None):
            row, (_, result, error) = next(self._rows), entry
            ready.append((row, result))
            self._written += 1
            self._failures += error is not None
            if error is not None and self._failures <= _MAX_ERRORS_SHOWN:
                log.warning(error if _is_error(row.inputs) else f"{row.where}: {error}")
        for output in self._outputs:
            texts = [output.text_of(row, result) for row, result in ready]
            if not isinstance(path := output.destination, str):
                path(texts)
                continue
            if path not in self._files:
                self._files[path] = GrowingFile(path)
                texts.insert(0, output.header)
            self._files[path].append("".join(texts))

    def _header_in(self, progress: GrowingFile) -> dict[str, Any] | None:
        """Returns a progress file's first line, or None if the file has no results."""
        progress.file.seek(0)
        line, start = progress.file.readline(), len(_HEADER_START)
        place, has_more = progress.file.tell(), progress.file.read(1)
        progress.file.seek(place)
        if not has_more and _HEADER_START.startswith(line[:start]):
            return None
        with contextlib.suppress(ValueError, LookupError, TypeError):
            header = json.loads(line)
            if isinstance(header["job"], dict) and isinstance(header["seed"], int):
                return dict(header)
        raise UsageError(
            f"{self._path} is not a progress file of this program, which needs that name. Move "
            "it, or choose another output."
        )

    def _entries_in(self, line: bytes) -> list[_Entry]:
        """Returns none for a damaged line, whose rows are then computed again."""
        try:
            entries = json.loads(line)
            return [(n, result, error) for n, result, error in entries if 0 <= n < self._count]
        except (ValueError, TypeError):
            return []

    def _check_same_job(self, earlier: Mapping[str, str], job: Mapping[str, str]) -> None:
        changes = [
            f"the {name}" if name in _HASHED else f"{name} (then {earlier.get(name)!s:.80})"
            for name in {**earlier, **job}
            if earlier.get(name) != job.get(name)
        ]
        if changes:
            raise UsageError(
                f"{self._outputs[0].destination} is the unfinished output of another run, which "
                f"differs in {', '.join(changes)}. Repeat that run to finish it, or choose another "
                f"output, or remove {self._path} to start again."
            )


def _progress_path(destination: Any) -> str | None:
    """Returns None for an output that cannot be written twice, such as a pipe."""
    if not isinstance(destination, str):
        return None
    if not storage.is_local(destination):
        return destination + PROGRESS_SUFFIX
    path = os.path.realpath(destination) if os.path.islink(destination) else destination
    is_a_file = os.path.isfile(path) or not os.path.exists(destination)
    has_room = not storage.obstacle_to_writing(os.path.dirname(path))
    return path + PROGRESS_SUFFIX if is_a_file and has_room else None


def _identity_of(model: "LoadedModel") -> dict[str, str]:
    """Describes a model in the same way in any process, on any mesh and at any batch size."""
    from mtf_model.config import selectors
    from mtf_model.tokenizers.batched import fingerprint
    from mtf_model.tokenizers.chat import chat_template_of

    spec, of_the_run = model.spec, (selectors.RUN, selectors.MTF_MODEL)
    network, settings = spec.network, spec.settings
    bindings = sorted(
        repr(binding)
        for binding in network.bindings.values.items()
        if binding[0][1] not in of_the_run
    )
    vocabularies = (spec.vocabularies.inputs, spec.vocabularies.targets)
    weights = model.weights
    parts = {
        # A checkpoint's identity is a hash of its index. A Hugging Face model's files have none.
        "weights": weights.identity
        if isinstance(weights.identity, str)
        else [zlib.crc32(weights.read(name).tobytes()) for name in sorted(weights.shapes)],
        "tokenizer": [(fingerprint(v) or type(v), chat_template_of(v)) for v in vocabularies],
        "model settings": (bindings, network.model_type, network.options, settings.predict_fn),
    }
    # A function's repr has its address, which differs from one process to the next.
    spelt = {name: re.sub(r" at 0x\w+", "", repr(part)) for name, part in parts.items()}
    return {
        **{name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in spelt.items()},
        "checkpoint_step": str(model.step),
        "sequence_length": str(spec.plan.lengths.as_dict()),
        "precision": spec.plan.precision.activations,
        "quantize": str(settings.quantize),
    }


def _is_error(value: Any) -> bool:
    return isinstance(value, UsageError)


def _as_plain_data(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return "unreadable" if _is_error(value) else repr(value)
