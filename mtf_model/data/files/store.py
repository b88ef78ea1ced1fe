"""A data file's examples, copied to a temporary file so that they can be read in any order."""

import array
import hashlib
import json
import threading
import weakref
from collections.abc import Iterable, Iterator

from mtf_model.data.files.columns import Example
from mtf_model.system.temporary import temporary_copy


class ExampleStore:
    """Holds any number of examples, at eight bytes of memory each.

    Attributes:
        digest: The same for the same examples in the same order, whatever file they came from.
    """

    def __init__(self, examples: Iterable[Example]) -> None:
        self._lock = threading.Lock()
        self._offsets = array.array("q", [0])
        digest = hashlib.sha256()

        def records() -> Iterator[bytes]:
            for example in examples:
                record = json.dumps([example.inputs, example.targets]).encode()
                digest.update(record)
                self._offsets.append(self._offsets[-1] + len(record))
                yield record

        self._file = temporary_copy(records(), "the training data")
        weakref.finalize(self, self._file.close)
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            inputs, targets = json.loads(self._file.read(end - start))
        return Example(inputs, tuple(targets))
