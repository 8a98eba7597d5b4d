"""The processes that use a device through its host driver. Its unbind would hang on them."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from deviceplugin.core.devices.device import Device
from deviceplugin.host.devices import hostuse, nvidia
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.files import NodeNumber, attribute, integer, matching
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import processes

# Where the kernel lists a device's nodes, and where they are under /dev.
_NODES = {
    "drm/card*": "dri",
    "drm/renderD*": "dri",
    "accel/accel*": "accel",
    "sound/card*/*C[0-9]*": "snd",
    "infiniband_verbs/uverbs*": "infiniband",
    "nvme/nvme*/ng*": "",
}
_NVIDIA_MAJOR, _NVIDIA_MINORS = 195, range(254)


class Clients:
    """It looks at the processes once, and only if some device has such a node."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def of(self, device: Device) -> tuple[str, ...]:
        """Raises TimeoutError if the device's card does not answer."""
        if not device.driver or device.vfio:
            return ()
        nodes = deadlines.DRIVERS.one(device.parent or device.id, lambda: list(self._nodes(device)))
        found = {pid: node for node, number in nodes for pid in self._openers.get(number, ())}
        return tuple(f"{p} on {found[p.pid]}" for p in processes.describe(self._machine, found))

    @cached_property
    def _openers(self) -> Mapping[NodeNumber, list[int]]:
        return processes.openers()

    def _nodes(self, device: Device) -> Iterator[tuple[str, NodeNumber]]:
        directory = self._machine.host(f"{PCI_DEVICES}/{device.id}")
        numbers = {
            str(Path("/dev", below, entry.name)): _number(entry)
            for pattern, below in _NODES.items()
            for entry in matching(directory, pattern)
        }
        disks = hostuse.made_of(self._machine, directory)[1]
        numbers |= {f"/dev/{disk.name}": -_number(disk) for disk in disks}
        if device.driver == nvidia.DRIVER and not device.parent:
            own = integer(nvidia.information(self._machine, device.id, "Device Minor"))
            minors = _NVIDIA_MINORS if own is None else [own]
            numbers |= {f"/dev/nvidia{n}": os.makedev(_NVIDIA_MAJOR, n) for n in minors}
        for node, number in numbers.items():
            if (known_by := self._machine.node_number(node, number)) is not None:
                yield node, known_by


def _number(entry: Path) -> int:
    found = re.fullmatch(r"(\d{1,9}):(\d{1,9})", attribute(f"{entry}/dev") or "")
    return os.makedev(int(found[1]), int(found[2])) if found else 0
