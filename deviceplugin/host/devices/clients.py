"""Finds the processes that use a device through its host driver. An unbind would hang on them."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from deviceplugin.core.devices.device import Device
from deviceplugin.host.devices import hostuse, nvidia
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.files import NodeNumber, attribute, device_number, integer, matching
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import processes

# Where sysfs lists a device's nodes, and the directory under /dev that has those nodes.
_NODES = {
    "drm/card*": "dri",
    "drm/renderD*": "dri",
    "accel/accel*": "accel",
    "sound/card*/*C[0-9]*": "snd",
    "infiniband_verbs/uverbs*": "infiniband",
    "infiniband_mad/*": "infiniband",  # which a subnet manager has open
    "nvme/nvme*/ng*": "",
}
_NVIDIA_MAJOR = 195
_NVIDIA_CARD_MINORS = range(254)
_NVSWITCH_DRIVER = "nvidia-nvswitch"
_NVSWITCH_MINORS = range(64)


class Clients:
    """Finds the processes that have a node of a device's host driver open.

    The processes are read once for all devices, and only if some device has such a node.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def of(self, device: Device) -> tuple[str, ...]:
        """A phrase for each client of the device, which names the process and the node.

        Raises TimeoutError if the device's card does not answer.
        """
        if not device.driver or device.vfio:
            return ()
        card = device.parent or device.id
        nodes = deadlines.DRIVERS.one(card, lambda: list(self._nodes(device)))
        node_by_pid = {pid: node for node, number in nodes for pid in self._openers.get(number, ())}
        clients = processes.describe(self._machine, node_by_pid)
        return tuple(f"{process} on {node_by_pid[process.pid]}" for process in clients)

    @cached_property
    def _openers(self) -> Mapping[NodeNumber, list[int]]:
        return processes.openers()

    def _nodes(self, device: Device) -> Iterator[tuple[str, NodeNumber]]:
        """The path and the number of each node that the host driver has made for the device."""
        directory = self._machine.host(f"{PCI_DEVICES}/{device.id}")
        numbers = {
            str(Path("/dev", subdirectory, entry.name)): _number(entry)
            for pattern, subdirectory in _NODES.items()
            for entry in matching(directory, pattern)
        }
        _, disks = hostuse.nics_and_disks(self._machine, directory)
        # A block device's number is negative, as in `files.node_number`.
        numbers |= {f"/dev/{disk.name}": -_number(disk) for disk in disks}
        if device.driver == nvidia.DRIVER and not device.parent:
            numbers |= self._nvidia_nodes(device)
        if device.driver == _NVSWITCH_DRIVER:
            numbers |= self._nvswitch_nodes()
        for node, number in numbers.items():
            known_by = self._machine.node_number(node, number)
            if known_by is not None:
                yield node, known_by

    def _nvidia_nodes(self, card: Device) -> dict[str, int]:
        """The card's /dev/nvidiaN with its number, or every card's if the driver does not say N."""
        own = integer(nvidia.information(self._machine, card.id, "Device Minor"))
        minors = _NVIDIA_CARD_MINORS if own is None else [own]
        return {f"/dev/nvidia{minor}": os.makedev(_NVIDIA_MAJOR, minor) for minor in minors}

    def _nvswitch_nodes(self) -> dict[str, int]:
        """Every /dev/nvidia-nvswitchN with its number, since sysfs does not say which is whose.

        Fabric Manager opens them all anyway. The driver gets its major number when it is loaded.
        """
        majors = attribute(self._machine.proc("devices")) or ""
        listed = re.search(rf"^ *(\d+) {_NVSWITCH_DRIVER}$", majors, re.MULTILINE)
        if not listed:
            return {}
        major = int(listed[1])
        return {f"/dev/nvidia-nvswitch{n}": os.makedev(major, n) for n in _NVSWITCH_MINORS}


def _number(entry: Path) -> int:
    return device_number(f"{entry}/dev") or 0
