"""The plugins under measurement, each with a stand-in kubelet of its own, on one simulated host."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from msgspec import Struct

from deviceplugin.sim.rig import COMMAND, until
from tests.sim.host import Host
from tests.sim.kubelet import Kubelet, Plugin
from tests.sim.rig import Rig

# A peer has fixed paths. These mounts exist only in the namespaces that it gets.
_PEER_MOUNTS = """
mount --bind "$VFIO_DP_HOST_ROOT/sys" /sys
mount -t tmpfs none /var/lib
mkdir /var/lib/kubelet
mount --bind "$VFIO_DP_KUBELET_DIR" /var/lib/kubelet
mount --bind "$VFIO_DP_HOST_ROOT/dev" /dev
"""
_WHEN_TOLD = 'echo; read go; exec "$@" >&2'
"""So that the clock starts after any set-up."""

OURS = ("sh", "-ec", _WHEN_TOLD, "sh", *COMMAND, "serve")
FLOOR = ("sh", "-ec", _WHEN_TOLD, "sh", sys.executable, "-m", "bench.floor")


def peer(binary: str) -> Sequence[str]:
    return (
        "unshare",
        "--map-root-user",
        "--mount",
        "--net",
        "sh",
        "-ec",
        _PEER_MOUNTS + _WHEN_TOLD,
        "sh",
        binary,
    )


def populate(host: Host, size: int) -> list[str]:
    """Four devices to a switch, four switches to a root port, on two NUMA nodes."""
    addresses = []
    for n in range(size):
        domain, index = divmod(n, 128)
        port, switch = f"{domain:04x}:00:{index // 16:02x}.0", f"{domain:04x}:01:{index // 4:02x}.0"
        address = f"{domain:04x}:{index + 2:02x}:00.0"
        addresses.append(host.add(address, group=n, numa=domain % 2, under=[port, switch]))
    return addresses


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process, from its own clock, which unlike /proc does not count in ticks."""
    clock_id = (~pid << 3) | 2  # as clock_getcpuclockid(3) makes it, which Python lacks
    return time.clock_gettime(clock_id)


class Running(Struct, frozen=True):
    kubelet: Kubelet
    plugin: Plugin
    process: psutil.Process
    start_seconds: float


@contextmanager
def running(rig: Rig, command: Sequence[str], size: int) -> Iterator[Running]:
    with (
        tempfile.TemporaryDirectory(dir=rig.directory) as directory,
        open(f"{directory}/log", "w") as log,
    ):
        kubelet = Kubelet(Path(directory))
        kubelet.start()
        environment = rig.environment | {
            "VFIO_DP_KUBELET_DIR": directory,
            "VFIO_DP_STATE_DIR": f"{directory}/state",
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=log, bufsize=0
        ) as child:
            assert child.stdin and child.stdout
            try:
                child.stdout.readline()
                began = time.monotonic()
                child.stdin.write(b"\n")
                plugin = until(
                    lambda: next((p for p in list(kubelet.plugins.values()) if p.lists), None)
                )
                if len(plugin.health) != size:
                    raise RuntimeError(
                        f"{command[-1]} listed {len(plugin.health)} of {size} devices"
                    )
                yield Running(
                    kubelet, plugin, psutil.Process(child.pid), plugin.listed_at[0] - began
                )
            finally:
                child.kill()
                kubelet.stop()
