"""What `kubectl vfio release --erase --wait` costs, on drives that take no time to erase."""

import time
from importlib import import_module
from typing import Any

from bench.cluster import empty_fleet, fleet_helpers, support
from bench.subjects import cpu_seconds
from deviceplugin.sim.rig import until

_COUNTS = 6, 24
_nvme: Any = import_module("tests.nvme")  # as in `cluster.py`, so that mypy leaves it alone


def _erase_all(fleet: Any, count: int) -> dict[str, float]:
    """Erases the new drives of a node that has this many."""
    name = f"node-{count}"
    pool = support.resource("example.com/drive", {"class": "0108"}, reclaimPolicy="erase")
    rig = fleet.node(name, devices=0, resources=[pool])
    for number in range(1, count + 1):
        drive = _nvme.Drive(f"S{number}")
        _nvme.plug(rig.host, fleet_helpers.address(number), drive, group=number)
        fleet.callback(drive.close)
    prepare = fleet.enter_context(support.watching(rig))

    def has_read_all_serials() -> bool:
        return sum(bool(device["serial"]) for device in fleet.devices("--node", name)) == count

    until(has_read_all_serials, seconds=120, pause=1)
    began, cpu_before = time.monotonic(), cpu_seconds(prepare.pid)
    fleet.kubectl("release", name, "--unknown", "--erase", "--wait", "-y").check_returncode()
    return {
        f"An erase of {count} drives, to the last receipt, s": time.monotonic() - began,
        f"The CPU time of `prepare` for those {count}, s": cpu_seconds(prepare.pid) - cpu_before,
    }


def measure() -> dict[str, float]:
    """Times the command on a small node and on a large one."""
    figures: dict[str, float] = {}
    with empty_fleet() as fleet:
        for count in _COUNTS:
            figures |= _erase_all(fleet, count)
    return figures
