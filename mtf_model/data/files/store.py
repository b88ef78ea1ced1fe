"""A data file's examples, copied to a temporary file so that they can be read in any order."""

import array
import hashlib
import json
import threading
import weakref
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as quoted

from mtf_model.data.files.columns import Example
from mtf_model.io.storage import temporary_copy


class ContentDigest:
    """A hash of examples in order, whatever they came from. Checkpoints hold it, so it is fixed."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, examples: Iterable[Example]) -> bytes:
        """Takes in more examples, and returns `json.dumps([inputs, targets])` of each, joined."""
        # Written out, since a call of `json.dumps` for each row takes several times as long.
        records = "".join(
            [
                f"[{'null' if inputs is None else quoted(inputs)}, "
                f"[{quoted(targets[0]) if len(targets) == 1 else ', '.join(map(quoted, targets))}]]"
                for inputs, targets in examples
            ]
        ).encode()
        self._hash.update(records)
        return records

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


class ExampleStore:
    """Holds any number of examples, at eight bytes of memory each.

    Attributes:
        digest: Their `ContentDigest`.
    """

    def __init__(self, examples: Iterable[Example]) -> None:
        self._lock = threading.Lock()
        self._offsets = array.array("q", [0])
        digest = ContentDigest()

        def records() -> Iterator[bytes]:
            for example in examples:
                record = digest.add([example])
                self._offsets.append(self._offsets[-1] + len(record))
                yield record

        self._file = temporary_copy(records(), "the training data")
        weakref.finalize(self, self._file.close)
        self.digest = str(digest)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            inputs, targets = json.loads(self._file.read(end - start))
        return Example(inputs, tuple(targets))
