"""What `scripts/launch-tpu` would run, and what it refuses."""

import shlex
import subprocess

import pytest
from google_cloud import LAUNCHER


def dry_run(*flags):
    command = [LAUNCHER, "--name", "pod", "--zone", "z", "--dry_run", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [shlex.split(line) for line in done.stdout.splitlines()]
    return done, [words[4:] for words in lines if words[0] == "gcloud"]


@pytest.mark.quick
def test_it_creates_runs_and_deletes_in_that_order():
    hostile = "d_ff = 8; echo $(id) 'x'"
    flags = ("--create", "v5e-16", "--spot", "--delete", "--", "train", "--gin_param", hostile)
    _, (create, copy, install, start, wait, delete) = dry_run(*flags)
    assert " ".join(create) == (
        "create pod --zone z --accelerator-type v5litepod-16 --version v2-alpha-tpuv5-lite --spot"
    )
    assert (copy[0], install[-1].split()[-1], wait[-1].split()[-1]) == ("scp", "install", "wait")
    assert " ".join(start[:-1]) == "ssh pod --zone z --worker all --command"
    assert shlex.split(start[-1])[1:] == [
        "start",
        "train",
        "--gin_param",
        hostile,
        "--tpu",
        "local",
    ]
    assert " ".join(delete) == "delete pod --zone z --quiet"


def test_a_command_that_needs_no_chips_runs_on_one_host():
    _, (*_, start) = dry_run("--", "export", "--model_dir", "m")
    assert start[start.index("--worker") + 1] == "0"
    assert "--tpu" not in start[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Usage"),
        (("--spot", "--", "train"), "only with --create"),
        (("--create", "tpu7x-8"), "give --version"),
    ],
)
def test_a_mistake_runs_nothing(flags, message):
    done, commands = dry_run(*flags)
    assert (done.returncode, commands) == (2, [])
    assert message in done.stderr
