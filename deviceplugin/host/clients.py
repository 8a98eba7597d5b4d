"""The processes that use a device through its host driver. Its unbind would hang on them."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from deviceplugin.core.devices import Device
from deviceplugin.host import nvidia, processes
from deviceplugin.host.files import NodeNumber, attribute, integer
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import PCI_DEVICES

# Where the kernel lists a device's nodes, and where they are under /dev.
_NODES = {
    "drm/card*": "dri",
    "drm/renderD*": "dri",
    "accel/accel*": "accel",
    "sound/card*/*C[0-9]*": "snd",
    "infiniband_verbs/uverbs*": "infiniband",
}
_NVIDIA_MAJOR, _NVIDIA_MINORS = 195, range(254)


class Clients:
    """It looks at the processes once, and only if some device has such a node."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def of(self, device: Device) -> tuple[str, ...]:
        nodes = self._nodes(device) if device.driver and not device.vfio else ()
        found = {pid: node for node, number in nodes for pid in self._openers.get(number, ())}
        return tuple(f"{p} on {found[p.pid]}" for p in processes.describe(self._machine, found))

    @cached_property
    def _openers(self) -> Mapping[NodeNumber, list[int]]:
        return processes.openers()

    def _nodes(self, device: Device) -> Iterator[tuple[str, NodeNumber]]:
        directory, numbered = Path(self._machine.host(f"{PCI_DEVICES}/{device.id}")), []
        for pattern, below in _NODES.items():
            for entry in directory.glob(pattern):
                number = re.fullmatch(r"(\d+):(\d+)", attribute(f"{entry}/dev") or "0:0")
                if number:
                    numbered.append((f"/dev/{below}/{entry.name}", int(number[1]), int(number[2])))
        if device.driver == nvidia.DRIVER and not device.parent:
            own = integer(nvidia.information(self._machine, device.id, "Device Minor"))
            minors = _NVIDIA_MINORS if own is None else [own]
            numbered += [(f"/dev/nvidia{minor}", _NVIDIA_MAJOR, minor) for minor in minors]
        for node, major, minor in numbered:
            if (known_by := self._machine.node_number(node, major, minor)) is not None:
                yield node, known_by
