"""What the host itself does with a device. What cannot be checked counts as a use.

Mounts and routes are read through PID 1, so that from a pod they are the host's and not our own.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from deviceplugin.core.devices.device import Device
from deviceplugin.core.state.hostfacts import HostUse
from deviceplugin.host.io.files import attribute, entries, link_name, matching, valid_unicode, walk
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine

_IFF_UP = 0x1
_KEY_A = 30
"""The code of the key A. An input device that has this key counts as a keyboard."""
_NVME_STARTING_STATES = {"new", "connecting", "resetting"}
_VOLUME = re.compile(r"dm-\d+|md\d+")
_NEEDS_HOST_PID = "the pod needs `hostPID: true` to see the host's processes"

_NETWORK_CLASS = "02"
_CLASSES_OPENED_BY_PROGRAMS = ("01", "03", "12")
"""The PCI classes of storage controllers, displays and accelerators."""

# The columns of tables in /proc.
_MOUNTINFO_MAJOR_MINOR = 2
_MOUNTINFO_MOUNT_POINT = 4
_MOUNTINFO_OPTIONAL_FIELDS = 6  # their number varies, and the mount's source comes after them
_SWAPS_FILENAME = 0
_ROUTE_INTERFACE = 0
_IPV6_ROUTE_INTERFACE = -1


def uses(machine: Machine, device: Device) -> HostUse:
    """What the host does with a PCI function, and what of that could not be checked."""
    if device.vfio or device.is_bridge or device.driver in (None, "pci-stub"):
        return HostUse()
    directory = machine.host(f"{PCI_DEVICES}/{device.id}")
    nics, disks = nics_and_disks(machine, directory)
    found = [use for nic in nics for use in _nic_uses(nic)]
    doubts = []
    if device.pci_class.startswith(_NETWORK_CLASS) and not nics:
        doubts.append("its interfaces cannot be seen; they may be in another network namespace")
    is_opened = device.pci_class.startswith(_CLASSES_OPENED_BY_PROGRAMS) or device.is_nvswitch
    if is_opened and not machine.sees_processes():
        doubts.append(f"the programs that use it cannot be checked ({_NEEDS_HOST_PID})")
    state_files = matching(directory, "nvme/nvme*/state")
    if _NVME_STARTING_STATES.intersection(attribute(str(file)) for file in state_files):
        doubts.append("its driver is still starting it, so its disks do not show yet")
    try:
        found += [use for nic in nics for use in _route_uses(machine, nic.name)]
        found += [use for disk in disks for use in disk_uses(machine, disk)]
    except OSError as error:
        doubts.append(f"its mounts and routes cannot be checked ({error})")
    return HostUse(
        uses=tuple(map(valid_unicode, found)),
        doubts=tuple(map(valid_unicode, doubts)),
        volumes=_volumes_on(disks),
    )


def of_usb(machine: Machine, directory: str) -> HostUse:
    """The first use of a USB device's disks or interfaces, or what keeps us from telling."""
    nics, disks = nics_and_disks(machine, f"{directory}/")
    try:
        use = next(_uses_in_turn(machine, nics, disks), None)
    except OSError as error:
        return HostUse(doubts=(f"its mounts and routes cannot be checked ({error})",))
    return HostUse(uses=(valid_unicode(use),), volumes=_volumes_on(disks)) if use else HostUse()


def _volumes_on(disks: Iterable[Path]) -> tuple[str, ...]:
    """The kernel's names of the LVM volumes and RAID arrays on these disks, the topmost first."""
    found: list[str] = []
    for disk in disks:
        for name in sorted(entries(f"{disk}/holders")):
            if _VOLUME.fullmatch(name):
                found += (*_volumes_on([disk / "holders" / name]), name)
    return tuple(dict.fromkeys(found))


def is_keyboard(usb_directory: str) -> bool:
    """Whether one of the host's drivers takes letters from this USB device."""
    for file in matching(usb_directory, "*:*/**/input*/capabilities/key"):
        # The file is a bitmap of key codes, in hexadecimal words with the lowest last.
        lowest_word = (attribute(str(file)) or "0").split()[-1]
        if re.fullmatch("[0-9a-f]+", lowest_word) and int(lowest_word, 16) & (1 << _KEY_A):
            return True
    return False


def _uses_in_turn(machine: Machine, nics: list[Path], disks: list[Path]) -> Iterator[str]:
    """The uses of these interfaces and disks. Each is looked for only when it is asked for."""
    for nic in nics:
        yield from _nic_uses(nic)
    for nic in nics:
        yield from _route_uses(machine, nic.name)
    for disk in disks:
        yield from disk_uses(machine, disk)


def nics_and_disks(machine: Machine, device_directory: str) -> tuple[list[Path], list[Path]]:
    """The sysfs directories of a device's network interfaces, and of its disks and partitions."""
    nics, disks = [], []
    # A driver may put them several levels down, as virtio, USB and SCSI do.
    for directory, children, files in walk(device_directory):
        path = Path(directory)
        if path.name == "net":
            nics += [path / child for child in children]
        elif hidden := re.fullmatch(r"(?P<subsystem>nvme\d+)c\d+(?P<namespace>n\d+)", path.name):
            # With NVMe multipath, the disk that gets mounted hangs off the subsystem.
            name = hidden["subsystem"] + hidden["namespace"]
            disk = Path(machine.host(f"/sys/class/block/{name}"))
            disks += [disk, *matching(disk, f"{name}p*")]
        elif "holders" in children or ("dev" in files and "size" in files):
            disks.append(path)
    return nics, disks


def is_up(nic: Path | str) -> bool:
    """Whether the network interface in this directory is up. In doubt, it counts as up."""
    flags = attribute(f"{nic}/flags") or ""
    state = attribute(f"{nic}/operstate")
    if re.fullmatch(r"0x[0-9a-f]+", flags):
        return bool(int(flags, 16) & _IFF_UP) or state == "up"
    return state != "down"


def _nic_uses(nic: Path) -> Iterator[str]:
    if is_up(nic):
        yield f"the interface {nic.name} is up"
    if master := link_name(f"{nic}/master"):
        yield f"the interface {nic.name} is part of {master}"


def _route_uses(machine: Machine, interface: str) -> Iterator[str]:
    carriers: set[str] = set()
    if os.path.exists(_proc(machine, "1/net/ipv6_route")):  # a host may have no IPv6
        carriers |= {row[_IPV6_ROUTE_INTERFACE] for row in _table(machine, "1/net/ipv6_route")}
    carriers |= {row[_ROUTE_INTERFACE] for row in _table(machine, "1/net/route")}
    if interface in carriers:
        yield f"the interface {interface} carries routes"


def disk_uses(machine: Machine, disk: Path, *, may_open: bool = True) -> Iterator[str]:
    """The first use that the host makes of a disk or a partition, if there is any.

    `may_open` allows the last check, which opens the disk. Raises OSError if the host's mounts
    cannot be read.
    """
    node = f"/dev/{disk.name}"
    if mount_point := _mount_point(machine, node, attribute(f"{disk}/dev")):
        yield f"{node} is mounted at {mount_point}"
    elif any(row[_SWAPS_FILENAME] == node for row in _table(machine, "swaps")):
        yield f"{node} is swap"
    elif holders := entries(f"{disk}/holders"):
        yield f"{node} is part of {', '.join(sorted(holders))} (LVM, RAID or the like)"
    elif may_open and machine.is_claimed(node):
        yield f"{node} is mounted in another namespace, or claimed as a whole (as by ZFS)"


def _mount_point(machine: Machine, node: str, major_minor: str | None) -> str | None:
    """The first place where the host has mounted this disk."""
    for row in _table(machine, "1/mountinfo"):
        if len(row) <= _MOUNTINFO_MOUNT_POINT:
            continue
        # The node's name counts too, since btrfs mounts under numbers of its own.
        if row[_MOUNTINFO_MAJOR_MINOR] == major_minor or node in row[_MOUNTINFO_OPTIONAL_FIELDS:]:
            return row[_MOUNTINFO_MOUNT_POINT]
    return None


def _proc(machine: Machine, name: str) -> str:
    """The path of a file in the /proc under the host's root, or in our own if there is none."""
    if os.path.isdir(machine.host("/proc/1")):
        return machine.host(f"/proc/{name}")
    return f"/proc/{name}"


def _table(machine: Machine, name: str) -> list[list[str]]:
    """The words of each line of a file in /proc. Raises OSError if PID 1 is not the host's."""
    if not machine.sees_processes():
        raise OSError(_NEEDS_HOST_PID)
    with open(_proc(machine, name), errors="replace") as table:
        return [row for line in table if (row := line.split())]
