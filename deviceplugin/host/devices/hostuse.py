"""What the host itself does with a device. What cannot be checked counts as a use.

Mounts and routes are read through PID 1, so that from a pod they are the host's and not our own.
"""

import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from deviceplugin.core.devices.device import Device
from deviceplugin.core.state.hostfacts import HostUse
from deviceplugin.host.io.files import attribute, entries, link_name, matching, readable, walk
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine

_IFF_UP, _KEY_A = 0x1, 30
_STARTING = {"new", "connecting", "resetting"}
_NEEDS_HOST_PID = "the pod needs `hostPID: true` to see the host's processes"


def uses(machine: Machine, device: Device) -> HostUse:
    if device.vfio or device.is_bridge or device.driver in (None, "pci-stub"):
        return HostUse()
    directory = machine.host(f"{PCI_DEVICES}/{device.id}")
    nics, disks = made_of(machine, directory)
    found, doubts = [use for nic in nics for use in _nic_uses(nic)], []
    if device.pci_class.startswith("02") and not nics:
        doubts.append("its interfaces cannot be seen; they may be in another network namespace")
    if device.pci_class.startswith(("01", "03", "12")) and not machine.sees_processes():
        doubts.append(f"the programs that use it cannot be checked ({_NEEDS_HOST_PID})")
    states = matching(directory, "nvme/nvme*/state")
    if _STARTING.intersection(attribute(str(file)) for file in states):
        doubts.append("its driver is still starting it, so its disks do not show yet")
    try:
        found += [use for nic in nics for use in _routes(machine, nic.name)]
        found += [use for disk in disks for use in disk_uses(machine, disk)]
    except OSError as error:
        doubts.append(f"its mounts and routes cannot be checked ({error})")
    return HostUse(tuple(map(readable, found)), doubts=tuple(map(readable, doubts)))


def of_usb(machine: Machine, directory: str) -> str | None:
    """The first use, or what keeps us from telling."""
    for keys in matching(directory, "*:*/**/input*/capabilities/key"):
        lowest = (attribute(str(keys)) or "0").split()[-1]
        if re.fullmatch("[0-9a-f]+", lowest) and int(lowest, 16) >> _KEY_A & 1:
            return "it is a keyboard"
    nics, disks = made_of(machine, f"{directory}/")
    found = chain(
        *map(_nic_uses, nics),
        *(_routes(machine, nic.name) for nic in nics),
        *(disk_uses(machine, disk) for disk in disks),
    )
    try:
        return next(map(readable, found), None)
    except OSError as error:
        return f"its mounts and routes cannot be checked ({error})"


def made_of(machine: Machine, home: str) -> tuple[list[Path], list[Path]]:
    """Its interfaces, and its disks with their partitions."""
    nics, disks = [], []
    # A driver may put them several levels down, as virtio, USB and SCSI do.
    for directory, children, files in walk(home):
        path = Path(directory)
        if path.name == "net":
            nics += [path / child for child in children]
        elif shared := re.fullmatch(r"(nvme\d+)c\d+(n\d+)", path.name):
            # With NVMe multipath, the disk that gets mounted hangs off the subsystem.
            head = Path(machine.host(f"/sys/class/block/{shared[1]}{shared[2]}"))
            disks += [head, *matching(head, f"{head.name}p*")]
        elif "holders" in children or ("dev" in files and "size" in files):
            disks.append(path)
    return nics, disks


def is_up(nic: Path | str) -> bool:
    flags, state = attribute(f"{nic}/flags") or "", attribute(f"{nic}/operstate")
    if re.fullmatch(r"0x[0-9a-f]+", flags):
        return bool(int(flags, 16) & _IFF_UP) or state == "up"
    return state != "down"


def _nic_uses(nic: Path) -> Iterator[str]:
    if is_up(nic):
        yield f"the interface {nic.name} is up"
    if master := link_name(f"{nic}/master"):
        yield f"the interface {nic.name} is part of {master}"


def _routes(machine: Machine, interface: str) -> Iterator[str]:
    ipv6 = (
        _table(machine, "1/net/ipv6_route")
        if os.path.exists(_proc(machine, "1/net/ipv6_route"))
        else []
    )
    carriers = {row[0] for row in _table(machine, "1/net/route")} | {row[-1] for row in ipv6}
    if interface in carriers:
        yield f"the interface {interface} carries routes"


def disk_uses(machine: Machine, disk: Path, *, may_open: bool = True) -> Iterator[str]:
    node, number = f"/dev/{disk.name}", attribute(f"{disk}/dev")
    # By name too, since btrfs mounts under numbers of its own.
    mounts = [
        row[4] for row in _table(machine, "1/mountinfo") if number in row[2:3] or node in row[6:]
    ]
    if mounts:
        yield f"{node} is mounted at {mounts[0]}"
    elif any(row[0] == node for row in _table(machine, "swaps")):
        yield f"{node} is swap"
    elif holders := entries(f"{disk}/holders"):
        yield f"{node} is part of {', '.join(sorted(holders))} (LVM, RAID or the like)"
    elif may_open and machine.is_claimed(node):
        yield f"{node} is mounted in another namespace, or claimed as a whole (as by ZFS)"


def _proc(machine: Machine, name: str) -> str:
    return (
        machine.host(f"/proc/{name}") if os.path.isdir(machine.host("/proc/1")) else f"/proc/{name}"
    )


def _table(machine: Machine, name: str) -> list[list[str]]:
    if not machine.sees_processes():
        raise OSError(_NEEDS_HOST_PID)
    with open(_proc(machine, name), errors="replace") as table:
        return [row for line in table if (row := line.split())]
