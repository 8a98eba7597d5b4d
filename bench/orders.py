"""What a tenant's departure costs `serve`: one `kubectl vfio release` for all of its drives."""

import time
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from statistics import median
from typing import Any

from bench.subjects import cpu_seconds

# The tests' own harness, which has no type annotations.
_fleet: Any = import_module("tests.fleet")
_support: Any = import_module("tests.support")
_plane: Any = import_module("tests.controlplane")

_FEW, _MANY = 24, 240
_TURNS = 3
_SETTLE_SECONDS = 3


def measure() -> dict[str, float]:
    """The two nodes take turns, since the machine's speed drifts."""
    with closing(_plane.ControlPlane()) as plane:
        _fleet.install(plane)
        with _fleet.Fleet(plane) as fleet:
            nodes = [_node_with_drives(fleet, count) for count in (_FEW, _MANY)]
            turns = [[_release(fleet, *node) for node in nodes] for _ in range(_TURNS)]
    few, many = (median(seconds) for seconds in zip(*turns, strict=True))
    return {f"A release of {_FEW} drives, ms": few * 1000, f"Of {_MANY} ÷ of {_FEW}": many / few}


def _node_with_drives(fleet: Any, count: int) -> tuple[Any, list[str]]:
    name = f"node-{count}"
    fleet.namespace(name)
    rig = fleet.node(name, 0, [_support.resource("example.com/drive", {"class": "0108"})])
    addresses = [_fleet.address(number) for number in range(1, count + 1)]
    rig.kill()
    for group, address in enumerate(addresses):
        rig.host.add(address, "144d:a808", group=group, pci_class="010802")
    fleet.serve(rig)
    fleet.shows(name, devices=count)
    return rig, addresses


def _release(fleet: Any, rig: Any, addresses: Sequence[str]) -> float:
    """Retains the drives, and returns the CPU time that their release and its report take."""
    name = rig.node_name
    fleet.kubectl(
        "retain", name, *addresses, f"--for={name}", "-y", "--timeout=600"
    ).check_returncode()
    time.sleep(_SETTLE_SECONDS)
    before = cpu_seconds(rig.process.pid)
    release = "release", f"--retained-for={name}", "--keep-data", "-y", "--timeout=600"
    fleet.kubectl(*release).check_returncode()
    time.sleep(_SETTLE_SECONDS)
    return cpu_seconds(rig.process.pid) - before
