"""Whose lease keeps a trainer out of a directory, and when it lapses."""

import json
import os
import socket
import sys
import types

import psutil
import pytest
import toy
from processes import Process, wait_until

from mtf_model import UsageError
from mtf_model.train import lease

NOW = 1_000_000.0


@pytest.fixture
def clock(monkeypatch):
    """The time that leases see. It stands still until a test sets it."""
    clock = types.SimpleNamespace(now=NOW, time=lambda: clock.now)
    monkeypatch.setattr(lease, "time", clock)
    return clock


def leave_lease(folder, **fields):
    """Writes a lease as docs/model-directory.md describes it, by default of this process."""
    here = {"host": socket.gethostname(), "pid": os.getpid()}
    holder = {**here, "born": psutil.Process().create_time(), "heartbeat": NOW, **fields}
    (folder / "trainer-0123456789ab.lease").write_text(json.dumps(holder))


def assert_refused(folder, data, holder):
    before = toy.snapshot(folder)
    with pytest.raises(UsageError, match=f"Another trainer is using {folder}: process {holder}"):
        toy.steady_model(folder, data).train("toy", 0)
    assert toy.snapshot(folder) == before


def assert_taken_over(folder, data):
    toy.steady_model(folder, data).train("toy", 0)
    assert toy.steps(folder) == [0]
    assert not list(folder.glob("*.lease"))


@pytest.mark.quick
def test_a_lease_from_another_machine_lapses_after_90_seconds(clock, data, tmp_path):
    leave_lease(tmp_path, host="elsewhere", pid=7)
    clock.now = NOW + 89
    assert_refused(tmp_path, data, "7 on elsewhere")
    clock.now = NOW + 91
    assert_taken_over(tmp_path, data)


def test_on_this_machine_a_lease_lasts_as_long_as_its_process(clock, data, tmp_path):
    with Process(sys.executable, "-c", "import threading; threading.Event().wait()") as holder:
        born = psutil.Process(holder.pid).create_time()
        leave_lease(tmp_path, pid=holder.pid, born=born, heartbeat=NOW - 3600)
        assert_refused(tmp_path, data, holder.pid)
    leave_lease(tmp_path, pid=holder.pid, born=born)
    assert_taken_over(tmp_path, data)


def test_a_process_id_that_has_been_reused_holds_no_lease(clock, data, tmp_path):
    leave_lease(tmp_path, born=psutil.Process().create_time() - 60)
    assert_taken_over(tmp_path, data)


def test_a_trainer_renews_its_lease_while_a_step_waits(clock, data, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_BEATS", 0.01)
    beats = []

    def wait_for_a_beat(record):
        (path,) = tmp_path.glob("trainer-*.lease")
        clock.now += 100
        wait_until(lambda: json.loads(path.read_text())["heartbeat"] == clock.now)
        beats.append(clock.now - NOW)

    toy.steady_model(tmp_path, data, callbacks=[wait_for_a_beat]).train("toy", 2)
    assert beats == [100, 200]


def test_a_lease_that_cannot_be_read_is_not_taken_for_a_dead_one(clock, tmp_path, monkeypatch):
    def unavailable(path):
        raise OSError("503 Service Unavailable")

    leave_lease(tmp_path)
    monkeypatch.setattr(lease.storage, "read_bytes", unavailable)
    with pytest.raises(UsageError, match=r"another trainer may be using .*: 503"):
        lease.refuse_if_held(str(tmp_path))
