"""What a tenant's departure costs `serve`: one `kubectl vfio release` for all of its drives."""

from statistics import median
from typing import Any

from bench.cluster import empty_fleet, fleet_helpers, support
from bench.subjects import cpu_seconds, settle

_FEW = 24
_MANY = 240
_TURNS = 3


class _NodeWithDrives:
    """A node of the fleet that has only NVMe drives. Its tenant's namespace has the node's name."""

    def __init__(self, fleet: Any, count: int) -> None:
        self._fleet = fleet
        self._name = f"node-{count}"
        self._addresses = [fleet_helpers.address(number) for number in range(1, count + 1)]
        fleet.namespace(self._name)
        drives = support.resource("example.com/drive", {"class": "0108"})
        self._rig = fleet.node(self._name, devices=0, resources=[drives])
        # The fleet has started `serve` already. Start it anew, once all the drives are there.
        self._rig.kill()
        for group, address in enumerate(self._addresses):
            self._rig.host.add(address, "144d:a808", group=group, pci_class="010802")
        fleet.serve(self._rig)
        fleet.shows(self._name, devices=count)

    def release_seconds(self) -> float:
        """Retains the drives, and returns the CPU time that their release and its report take."""
        self._order("retain", self._name, *self._addresses, f"--for={self._name}")
        before = cpu_seconds(self._rig.process.pid)
        self._order("release", f"--retained-for={self._name}", "--keep-data")
        return cpu_seconds(self._rig.process.pid) - before

    def _order(self, *arguments: str) -> None:
        """Runs a `kubectl vfio` command, and lets `serve` finish what follows from it."""
        self._fleet.kubectl(*arguments, "-y", "--timeout=600").check_returncode()
        settle()


def measure() -> dict[str, float]:
    """Compares a release of few drives with one of many."""
    few_seconds, many_seconds = [], []
    with empty_fleet() as fleet:
        small_node = _NodeWithDrives(fleet, _FEW)
        large_node = _NodeWithDrives(fleet, _MANY)
        # The two nodes take turns, since the machine's speed drifts.
        for _ in range(_TURNS):
            few_seconds.append(small_node.release_seconds())
            many_seconds.append(large_node.release_seconds())
    return {
        f"A release of {_FEW} drives, ms": median(few_seconds) * 1000,
        f"Of {_MANY} ÷ of {_FEW}": median(many_seconds) / median(few_seconds),
    }
