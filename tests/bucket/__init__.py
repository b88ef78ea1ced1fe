"""A store with the rules of Cloud Storage, on local disk, that several processes can share.

It is a TensorFlow file system plugin, `plugin.cc`, so TensorFlow's own code meets the rules too.
They follow Cloud Storage's "Quotas & limits" and TensorFlow's client, `gcs_file_system.cc`:

- Every request takes `latency` seconds.
- An object appears whole, when its file is flushed or closed. Each flush uploads all of it again.
- An object takes one write a second. A sooner one is logged as "throttled" and waits a second, as
  the client does after the 429.
- A rename is a copy and then a removal.
- A read of up to 64 MiB that is outside the open file's last download fetches 64 MiB from there.
  GCS_READ_CACHE_BLOCK_SIZE_MB changes that size.
- An append, or a folder's rename, is logged as "refused" and fails. The client would imitate them,
  by uploading everything again and by moving the objects one by one.
- An injected error is one that has outlasted the client's own ten attempts.
"""

import collections
import functools
import hashlib
import importlib.util
import os
import pathlib
import shutil
import subprocess
import tempfile
import uuid

_HERE = pathlib.Path(__file__).parent
# The client's status for each HTTP error, as `TF_Code` numbers them.
_CODES = {403: 7, 503: 10}

Request = collections.namedtuple("Request", "process thread kind bytes name")


class Bucket:
    """A new, empty bucket. This process and any that it starts with `environment()` can use it.

    Attributes:
        url: Such as "bucket://b1234".
        objects: The local folder that holds the objects, to look at without making requests.
    """

    def __init__(self, latency=0.0, failure_rate=0.0):
        name = f"b{uuid.uuid4().hex[:8]}"
        self.url, self._home = f"bucket://{name}", pathlib.Path(_root().name) / name
        self.objects = self._home / "objects"
        for folder in ("objects", "uploads", "faults"):
            (self._home / folder).mkdir(parents=True)
        (self._home / "requests").touch()
        self.set_rules(latency, failure_rate)

    def set_rules(self, latency=0.0, failure_rate=0.0):
        """`failure_rate` is the chance that any request gets a 503."""
        (self._home / "new rules").write_text(f"{latency} {failure_rate}")
        os.replace(self._home / "new rules", self._home / "rules")

    def fail(self, kind, pattern="$", times=1, status=503):
        """Fails the next requests of a kind whose object's name, followed by "$", has a pattern.

        The kinds are read, write, copy, delete, stat and list. `times=None` lasts until `mend`.
        """
        for _ in range(times or 1):
            fault = f"{kind} {_CODES[status]} {int(times is None)} {pattern} {uuid.uuid4().hex}"
            (self._home / "faults" / fault).touch()

    def mend(self):
        """Takes back the faults that are left, and returns their number."""
        faults = list((self._home / "faults").iterdir())
        for fault in faults:
            fault.unlink()
        return len(faults)

    def take_requests(self):
        """Returns the requests of all processes since the last call."""
        log = self._home / "requests"
        lines = [line.split("\t") for line in log.read_text().splitlines()]
        log.write_text("")
        return [Request(int(p), int(t), kind, int(n), name) for p, t, kind, n, name in lines]

    def remove(self):
        shutil.rmtree(self._home)


def environment():
    """Returns the variables with which a new Python process can use the buckets."""
    path = [str(_HERE / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "MOCK_BUCKETS": _root().name,
        "MOCK_BUCKETS_PLUGIN": str(_plugin()),
        "PYTHONPATH": os.pathsep.join(path),
    }


@functools.cache
def use_here():
    """Lets this process's own TensorFlow open the buckets."""
    import tensorflow as tf

    os.environ["MOCK_BUCKETS"] = _root().name
    tf.experimental.register_filesystem_plugin(str(_plugin()))


def can_be_built():
    return shutil.which("g++") is not None


@functools.cache
def _root():
    return tempfile.TemporaryDirectory(prefix="buckets-")


@functools.cache
def _plugin():
    """Compiles the plugin, once for each version of it and of TensorFlow."""
    tensorflow = pathlib.Path(importlib.util.find_spec("tensorflow").origin).parent
    library, source = tensorflow / "libtensorflow_framework.so.2", _HERE / "plugin.cc"
    version = source.read_bytes() + f"{library} {library.stat().st_size}".encode()
    built = _HERE / "__pycache__" / f"plugin-{hashlib.sha256(version).hexdigest()[:16]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-shared", "-fPIC", f"-I{tensorflow / 'include'}"]
        subprocess.run(["g++", *flags, source, library, "-o", partial], check=True)
        os.replace(partial, built)
    return built
