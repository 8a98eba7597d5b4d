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
_SETTLE_SECONDS = 3
_DEVICES_PER_DOMAIN = 128
_DEVICES_PER_ROOT_PORT = 16
_DEVICES_PER_SWITCH = 4
_CPUCLOCK_SCHED = 2
"""The kernel's number for the kind of CPU clock that the scheduler keeps, in nanoseconds."""


def _when_told(*command: str, set_up: str = "") -> tuple[str, ...]:
    """Wraps a plugin's command in a shell, so that `running` can start the clock after any set-up.

    The shell prints a line when it is ready, waits for a line, and then becomes the plugin.
    """
    return ("sh", "-ec", set_up + 'echo; read go; exec "$@" >&2', "sh", *command)


OURS = _when_told(*COMMAND, "serve")
FLOOR = _when_told(sys.executable, "-m", "bench.floor")


def peer(binary: str) -> Sequence[str]:
    """The command for another project's plugin, which sees the simulated host as the real one."""
    in_namespaces = ("unshare", "--map-root-user", "--mount", "--net")
    return (*in_namespaces, *_when_told(binary, set_up=_PEER_MOUNTS))


def populate(host: Host, size: int) -> list[str]:
    """Adds that many GPUs, and returns their addresses. Their groups are numbered from 0.

    A switch has four devices, and a root port four switches. The PCI domains alternate between
    two NUMA nodes.
    """
    addresses = []
    for number in range(size):
        domain, index = divmod(number, _DEVICES_PER_DOMAIN)
        root_port = f"{domain:04x}:00:{index // _DEVICES_PER_ROOT_PORT:02x}.0"
        switch = f"{domain:04x}:01:{index // _DEVICES_PER_SWITCH:02x}.0"
        bus = index + 2  # the root ports are on bus 0, and the switches on bus 1
        address = f"{domain:04x}:{bus:02x}:00.0"
        host.add(address, group=number, numa=domain % 2, under=[root_port, switch])
        addresses.append(address)
    return addresses


def settle() -> None:
    """Gives a plugin the time to finish the work that the last step has caused."""
    time.sleep(_SETTLE_SECONDS)


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process, from its own clock, which unlike /proc does not count in ticks."""
    clock_id = (~pid << 3) | _CPUCLOCK_SCHED  # as clock_getcpuclockid(3), which Python lacks
    return time.clock_gettime(clock_id)


class Running(Struct, frozen=True):
    """A plugin that has registered and listed its devices."""

    kubelet: Kubelet
    plugin: Plugin
    """Kubelet's connection to the plugin."""
    process: psutil.Process
    start_seconds: float
    """The time from the plugin's start until kubelet had its first list."""


@contextmanager
def running(rig: Rig, command: Sequence[str], size: int) -> Iterator[Running]:
    """Runs a plugin on the rig's host, with a kubelet and a state directory of its own.

    `command` is `OURS`, `FLOOR` or the result of `peer`. The plugin has to list `size` devices.
    """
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
            try:
                began = _tell_to_start(child)
                plugin = until(lambda: _plugin_that_has_listed(kubelet))
                listed = len(plugin.health)
                if listed != size:
                    raise RuntimeError(f"{command[-1]} listed {listed} of {size} devices")
                yield Running(
                    kubelet=kubelet,
                    plugin=plugin,
                    process=psutil.Process(child.pid),
                    start_seconds=plugin.listed_at[0] - began,
                )
            finally:
                child.kill()
                kubelet.stop()


def _tell_to_start(shell: subprocess.Popen[bytes]) -> float:
    """Has the shell of `_when_told` start its plugin, once it is ready. Returns that moment."""
    assert shell.stdin and shell.stdout
    shell.stdout.readline()
    began = time.monotonic()
    shell.stdin.write(b"\n")
    return began


def _plugin_that_has_listed(kubelet: Kubelet) -> Plugin | None:
    for plugin in kubelet.plugins.values():
        if plugin.lists:
            return plugin
    return None
