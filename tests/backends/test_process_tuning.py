"""That the library leaves its process alone, and that scripts and the command can tune theirs."""

import json
import os
import platform
import subprocess
import sys

import pytest

# Reports what happens to the process. `tensorflow` is a stub that writes to standard error as it
# loads, and the allocator is asked through glibc's own statistics.
PROBE = """
import ctypes, gc, json, sys
threshold = gc.get_threshold()
import mtf_model
{setup}
import libtpu, tensorflow
from mtf_model.compat.process import without_collecting
from mtf_model.compat.process import keeping_freed_memory

class Statistics(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "a b c mapped_blocks e f g h i j".split()]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Statistics
with keeping_freed_memory(True), without_collecting():
    before = libc.mallinfo().mapped_blocks
    libc.malloc(2**27)
    keeps = libc.mallinfo().mapped_blocks == before
    pauses = [not tensorflow.was_collecting, not gc.isenabled()]
assert gc.isenabled()
print(json.dumps([keeps, *pauses, gc.get_threshold() != threshold]))
"""
SETUPS = {
    "library": "",
    "command called from a script": "from mtf_model.cli import main; main(['data', 'none.csv'])",
    "script that opts in": "mtf_model.tune_process()",
    "command": "from mtf_model.cli import main; sys.argv[1:] = ['data', 'none.csv']; main()",
}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned")
@pytest.mark.parametrize(
    ("user", "is_tuned", "is_silenced"),
    [
        ("library", False, False),
        ("command called from a script", False, False),
        ("script that opts in", True, False),
        ("command", True, True),
    ],
)
def test_only_those_who_ask_get_their_process_changed(user, is_tuned, is_silenced, tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import gc, os\nwas_collecting = gc.isenabled()\nos.write(2, b'from native code')"
    )
    (tmp_path / "libtpu.py").write_text("import sys\nprint('from Python', file=sys.stderr)")
    (tmp_path / "probe.py").write_text(PROBE.format(setup=SETUPS[user]))
    environment = {**os.environ, "MTF_MODEL_VERBOSE": "0"}
    result = subprocess.run(
        [sys.executable, "probe.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [is_tuned] * 4
    for line in ("from native code", "from Python"):
        assert (line not in result.stderr) == is_silenced
