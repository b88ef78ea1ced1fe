"""Runs a script in bash, and its `mtf-model` commands in this process, to spare their start-up."""

import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

from mtf_model import cli

# Each call puts its arguments and input in a folder, names the folder on a pipe, and waits there.
_PRELUDE = r"""
set -euo pipefail
mtf-model() {
  local call status
  call=$(mktemp -d "$CALLS/XXXXXX")
  printf '%s\0' "$PWD" "$@" > "$call/arguments"
  cat > "$call/input"
  mkfifo "$call/status"
  echo "$call" >&"$REQUESTS"
  read -r status < "$call/status"
  cat "$call/output"
  return "$status"
}
"""


def run(script):
    """Returns the script's exit status. It stops at the first command that fails."""
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as calls, open(reading) as requests:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path, "CALLS": calls, "REQUESTS": str(writing)}
        options = {"stdin": subprocess.DEVNULL, "env": environment, "pass_fds": [writing]}
        with subprocess.Popen(["bash", "-c", _PRELUDE + script], **options) as bash:
            os.close(writing)
            for line in requests:
                call, status = pathlib.Path(line.rstrip("\n")), 1
                try:
                    status = _answer(call)
                finally:
                    (call / "status").write_text(f"{status}\n")
    return bash.returncode


def _answer(call):
    folder, *arguments = (call / "arguments").read_text().split("\0")[:-1]
    with (
        open(call / "input") as source,
        open(call / "output", "w") as output,
        mock.patch.multiple(sys, stdin=source, stdout=output),
        contextlib.chdir(folder),
    ):
        try:
            return cli.main(arguments)
        except SystemExit as stop:
            return stop.code or 0
