"""Runs `-m MODULE` or `-c CODE` as Python would on a TPU VM, with a CPU in place of its chip.

Only JAX is deceived. It sees a v4 chip on the PCI bus, and its "tpu" back end behaves as libtpu
does in two ways: one process at a time may hold it, and the hosts' process indices are not their
worker numbers.
"""

import fcntl
import glob
import os
import pathlib
import runpy
import sys

HOME = pathlib.Path.home()
clients, locks = [], []


def plug_in_a_chip():
    chip = HOME / "pci" / "0000:00:04.0"
    chip.mkdir(parents=True, exist_ok=True)
    for name, content in {"vendor": "0x1ae0", "device": "0x005e"}.items():
        if not (chip / name).exists():
            (chip / name).write_text(content)
    real_glob = glob.glob
    glob.glob = lambda pattern, **options: real_glob(
        str(pattern).replace("/sys/bus/pci/devices", str(chip.parent)), **options
    )


def claim_the_chip():
    from jax._src import distributed
    from jax._src.lib import _jax, xla_client

    locks.append(open(HOME / "chip.lock", "a"))  # noqa: SIM115
    try:
        fcntl.flock(locks[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError("ABORTED: The TPU is already in use by another process") from None
    state, pod = distributed.global_state, {}
    if state.client:
        pod = {
            "distributed_client": state.client,
            "node_id": (state.process_id + 1) % state.num_processes,
            "num_nodes": state.num_processes,
            "collectives": _jax.make_gloo_tcp_collectives(state.client, hostname="127.0.0.1"),
        }
    # As on a TPU, its programs run in the order of their calls.
    clients.append(xla_client.make_cpu_client(asynchronous=False, num_devices=1, **pod))
    (HOME / "process_index").write_text(str(clients[-1].process_index()))
    return clients[-1]


def main():
    for name in ("GCE_METADATA_IP", "GCE_METADATA_HOST"):
        assert os.environ[name].startswith("127.0.0.1:"), name
    os.environ.pop("TPU_SKIP_MDS_QUERY", None)
    os.environ.pop("JAX_PLATFORMS", None)
    os.environ["JAX_FORCE_TPU_INIT"] = "1"  # In place of libtpu.
    plug_in_a_chip()

    from jax._src import xla_bridge

    xla_bridge.register_backend_factory("tpu", claim_the_chip, priority=300)
    # Two distributed CPU clients would use the same keys of the coordinator's store.
    xla_bridge.register_backend_factory(
        "cpu", lambda: clients[-1] if clients else xla_bridge.make_cpu_client()
    )
    how, what, *sys.argv[1:] = sys.argv[1:]
    if how == "-m":
        runpy.run_module(what, run_name="__main__", alter_sys=True)
    else:
        exec(what, {})


if __name__ == "__main__":
    main()
