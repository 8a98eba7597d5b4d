"""Reads USB devices from sysfs. It never opens a node, which would wake the device."""

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device, Usb
from deviceplugin.host.devices import cards, hostuse
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.io.files import attribute, boot_id, entries, integer, matching, read_bytes
from deviceplugin.host.io.paths import USB_DEVICES
from deviceplugin.host.machine import Machine

_MAJOR, _INTERFACE, _STORAGE, _HUB = 189, 4, 0x08, 0x09
_MAX_TEXT = 126
_ROOT_HUB = re.compile(r"usb[0-9]+")


class _Described(Struct, frozen=True):
    serial: str
    product: str | None
    classes: frozenset[int]


_descriptions: dict[str, tuple[int, _Described]] = {}
"""By directory. What a device says of itself is read once for each time that it is plugged in."""


def ports(machine: Machine) -> list[str]:
    listed = filter(names.USB_PORT.fullmatch, entries(machine.host(USB_DEVICES)))
    return sorted(listed, key=names.address_order)


def read(
    machine: Machine, wanted: Iterable[str], pci: Mapping[str, Device], last: Mapping[str, Device]
) -> dict[str, Device]:
    """The devices in these ports, in the two steps of `cards`. `last` has them as last read."""

    def from_kernel(port: str) -> Device | None:
        try:
            return _from_kernel(machine, port, pci)
        except ReadFailed as error:
            return replace(last.get(port) or Device(port), problem=str(error))

    def from_device(port: str) -> Device:
        try:
            return _with_description(machine, present[port])
        except OSError as error:
            check_shortage(error)
            return replace(present[port], problem=f"its description: {error.strerror}")
        except ReadFailed as error:
            return replace(present[port], problem=str(error))

    asked = {port: port for port in wanted}
    begun = deadlines.KERNEL.each(from_kernel, asked)
    present = {port: device for port, device in begun.items() if device}
    whole = deadlines.DRIVERS.each(from_device, {p: p for p, d in present.items() if not d.problem})

    devices = {}
    for port in asked:
        if port not in begun:
            devices[port] = cards.unresponsive(last.get(port) or Device(port), port)
        elif device := whole.get(port) or present.get(port):
            is_read = port in whole or device.problem
            devices[port] = device if is_read else cards.unresponsive(device, port)
    return devices


def _from_kernel(machine: Machine, port: str, pci: Mapping[str, Device]) -> Device | None:
    directory = machine.host(f"{USB_DEVICES}/{port}")
    try:
        inode, home = os.stat(directory).st_ino, Path(directory).resolve()
    except OSError as error:
        check_failure(error)
        return None
    bus, number = (integer(attribute(f"{directory}/{name}")) for name in ("busnum", "devnum"))
    model = ":".join(attribute(f"{directory}/{name}") or "" for name in ("idVendor", "idProduct"))
    root_hub = next((each for each in home.parents if _ROOT_HUB.fullmatch(each.name)), None)
    if not (bus and number and root_hub):
        return None  # it is just being removed
    controller = next(filter(None, (pci.get(each.name) for each in root_hub.parents)), None)
    is_hub = attribute(f"{directory}/bDeviceClass") == "09"
    own_node = (
        f"/dev/bus/usb/{bus:03}/{number:03}",
        os.makedev(_MAJOR, (bus - 1) * 128 + number - 1),
    )
    usb = Usb(
        model,
        bus,
        number,
        _place(port, root_hub, controller),
        f"{zlib.crc32(boot_id(machine).encode()):08x}-{inode}",
        controller.id if controller else None,
        is_hub,
        numbers=(own_node, *([] if is_hub else _child_nodes(home))),
    )
    return Device(
        port,
        numa_node=controller.numa_node if controller else None,
        upstream=(*controller.upstream, controller.id) if controller else (),
        inode=inode,
        kind="usb",
        usb=usb,
    )


def _with_description(machine: Machine, device: Device) -> Device:
    """Adds what the device says of itself, and what the host's drivers do with it."""
    assert device.usb
    directory = machine.host(f"{USB_DEVICES}/{device.id}")
    described = _described(directory, device.inode)
    is_hub = device.usb.is_hub or _HUB in described.classes
    usb = replace(
        device.usb,
        is_hub=is_hub,
        has_storage=_STORAGE in described.classes,
        product=described.product,
        host_use=None if is_hub else hostuse.of_usb(machine, directory),
    )
    return replace(device, serial=described.serial, usb=usb)


def _place(port: str, root_hub: Path, controller: Device | None) -> str:
    """Buses get their numbers as they are found. A controller's own come in a fixed order."""
    buses = filter(_ROOT_HUB.fullmatch, entries(str(root_hub.parent)))
    rank = sum(int(name[3:]) < int(root_hub.name[3:]) for name in buses)
    above = controller.path if controller else None
    return f"{above or root_hub.parent.name}/usb{rank}-{port.partition('-')[2]}"


def _described(directory: str, inode: int) -> _Described:
    """What the device says of itself. The reads wait for its lock, but a signal ends that wait."""
    if directory not in _descriptions or _descriptions[directory][0] != inode:
        serial, product = (_text(f"{directory}/{name}") for name in ("serial", "product"))
        classes = _classes(read_bytes(f"{directory}/descriptors", 1 << 16))
        _descriptions[directory] = inode, _Described(serial or "", product, classes)
    return _descriptions[directory][1]


def _text(path: str) -> str | None:
    """Not `attribute`: a device that may not be asked does not have "none"."""
    try:
        with open(path, errors="replace", encoding="utf-8") as file:
            return names.printable(file.read(_MAX_TEXT).strip())
    except FileNotFoundError:
        return None


def _classes(descriptors: bytes) -> frozenset[int]:
    """Of the interfaces of all its configurations, since a VM can choose another."""
    found, at = set(), 0
    while at + 5 < len(descriptors) and descriptors[at]:
        if descriptors[at + 1] == _INTERFACE:
            found.add(descriptors[at + 5])
        at += descriptors[at]
    return frozenset(found)


def _child_nodes(home: Path) -> Iterator[tuple[str, int]]:
    """Those of the host's drivers, such as a serial port's or a disk's."""
    for file in sorted(matching(home, "*:*/**/dev")):
        if number := re.fullmatch(r"(\d{1,9}):(\d{1,9})", attribute(str(file)) or ""):
            sign = -1 if "block" in file.relative_to(home).parts else 1
            yield f"/dev/{file.parent.name}", sign * os.makedev(int(number[1]), int(number[2]))
