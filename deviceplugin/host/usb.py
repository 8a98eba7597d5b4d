"""Reads USB devices from sysfs. It never opens a node, which would wake the device."""

import os
import re
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices import Device, Usb
from deviceplugin.host import hostuse
from deviceplugin.host.files import (
    Shortage,
    attribute,
    boot_id,
    check_shortage,
    entries,
    integer,
    matching,
    read_bytes,
)
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import USB_DEVICES

_MAJOR, _INTERFACE, _STORAGE, _HUB = 189, 4, 0x08, 0x09
_LOCK_SECONDS = 0.25
_MAX_TEXT = 126
_ROOT_HUB = re.compile(r"usb[0-9]+")


class _Described(Struct, frozen=True):
    serial: str
    product: str | None
    classes: frozenset[int]


_readers: dict[str, tuple[int, threading.Thread, list[_Described]]] = {}
"""By directory. What a device says of itself is read once for each time that it is plugged in."""


def read_all(machine: Machine, pci: Mapping[str, Device]) -> dict[str, Device]:
    ports = sorted(
        filter(names.USB_PORT.fullmatch, entries(machine.host(USB_DEVICES))),
        key=names.address_order,
    )
    return {port: device for port in ports if (device := read(machine, port, pci))}


def read(machine: Machine, port: str, pci: Mapping[str, Device]) -> Device | None:
    directory = machine.host(f"{USB_DEVICES}/{port}")
    try:
        inode, home = os.stat(directory).st_ino, Path(directory).resolve()
    except OSError as error:
        check_shortage(error)
        return None
    bus, number = (integer(attribute(f"{directory}/{name}")) for name in ("busnum", "devnum"))
    model = ":".join(attribute(f"{directory}/{name}") or "" for name in ("idVendor", "idProduct"))
    root_hub = next((each for each in home.parents if _ROOT_HUB.fullmatch(each.name)), None)
    if not (bus and number and root_hub):
        return None  # it is just being removed
    controller = next(filter(None, (pci.get(each.name) for each in root_hub.parents)), None)
    described = _described(directory, inode)
    classes = described.classes if described else frozenset()
    is_hub = _HUB in classes or attribute(f"{directory}/bDeviceClass") == "09"
    usb = Usb(
        model,
        bus,
        number,
        _place(port, root_hub, controller),
        f"{zlib.crc32(boot_id(machine).encode()):08x}-{inode}",
        controller.id if controller else None,
        is_hub,
        _STORAGE in classes,
        described.product if described else None,
        None if is_hub else hostuse.of_usb(machine, directory),
        (
            (
                f"/dev/bus/usb/{bus:03}/{number:03}",
                os.makedev(_MAJOR, (bus - 1) * 128 + number - 1),
            ),
            *([] if is_hub else _child_nodes(home)),
        ),
    )
    return Device(
        port,
        numa_node=controller.numa_node if controller else None,
        upstream=(*controller.upstream, controller.id) if controller else (),
        serial=described.serial if described else None,
        inode=inode,
        problem=None if described else "it does not answer just now, as during a reset",
        kind="usb",
        usb=usb,
    )


def _place(port: str, root_hub: Path, controller: Device | None) -> str:
    """Buses get their numbers as they are found. A controller's own come in a fixed order."""
    buses = filter(_ROOT_HUB.fullmatch, entries(str(root_hub.parent)))
    rank = sum(int(name[3:]) < int(root_hub.name[3:]) for name in buses)
    above = controller.path if controller else None
    return f"{above or root_hub.parent.name}/usb{rank}-{port.partition('-')[2]}"


def _described(directory: str, inode: int) -> _Described | None:
    """These reads take the device's lock, so each has a thread that we can leave behind."""

    def work() -> None:
        with suppress(OSError, Shortage):
            serial, product = (_text(f"{directory}/{name}") for name in ("serial", "product"))
            result.append(
                _Described(
                    serial or "", product, _classes(read_bytes(f"{directory}/descriptors", 1 << 16))
                )
            )

    known = _readers.get(directory)
    if not known or known[0] != inode or not (known[2] or known[1].is_alive()):
        result: list[_Described] = []
        known = _readers[directory] = inode, threading.Thread(target=work, daemon=True), result
        known[1].start()
        known[1].join(_LOCK_SECONDS)
    return next(iter(known[2]), None)


def _text(path: str) -> str | None:
    """Not `attribute`: to wait is what this thread is for, and an error is not "none"."""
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
