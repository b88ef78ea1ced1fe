"""Starts other processes and waits for them, in ways that hold on a slow and busy machine."""

import contextlib
import socket
import subprocess
import tempfile
import time

# This only ends a test that hangs. Nothing that works should come near it.
PATIENCE = 600


def wait_until(condition, *processes):
    """Polls a condition. It fails at once if one of the processes ends before that holds."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for process in processes:
            assert process.poll() is None, process.output()
        assert time.monotonic() < deadline, f"Nothing happened in {PATIENCE} seconds."
        time.sleep(0.02)


class Process(subprocess.Popen):
    """A process that is killed when its block ends. It prints to a file, which cannot fill up."""

    def __init__(self, *command):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        super().__init__(list(map(str, command)), stdout=self._log, stderr=subprocess.STDOUT)

    def output(self):
        with open(self._log.name, errors="replace") as log:
            return log.read()

    def finish(self):
        """Waits for the end, and returns the exit status and all that was printed."""
        return self.wait(PATIENCE), self.output()

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)
        self._log.close()


@contextlib.contextmanager
def reserved_address():
    """Yields an address that a server can listen on, and that the kernel gives to nobody else.

    A socket that is closed first would leave its port free for the seconds that a server takes to
    start. This one stays bound, and shares the port since it never listens.
    """
    with socket.socket() as holder:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
