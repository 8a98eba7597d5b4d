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
from deviceplugin.core.state.hostfacts import HostUse
from deviceplugin.host.devices import cards, hostuse
from deviceplugin.host.io.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.io.files import (
    attribute,
    boot_id,
    device_number,
    entries,
    integer,
    matching,
    read_bytes,
)
from deviceplugin.host.io.paths import PCI_DEVICES, USB_DEVICES
from deviceplugin.host.machine import Machine

_ROOT_HUB = re.compile(r"usb[0-9]+")
_CONTROLLER_PCI_CLASS = "0c03"
_INPUT_MAJOR = 13
"""The major number of the nodes in /dev/input."""

# How the kernel numbers the nodes in /dev/bus/usb.
_USB_DEVICE_MAJOR = 189
_MINORS_PER_BUS = 128

# The offsets of a descriptor's fields, and their values, as the USB specification names them.
_B_LENGTH = 0
_B_DESCRIPTOR_TYPE = 1
_B_INTERFACE_CLASS = 5
_TYPE_INTERFACE = 4
_CLASS_MASS_STORAGE = 0x08
_CLASS_HUB = 0x09

_MAX_DESCRIPTORS_BYTES = 1 << 16
_MAX_STRING_LENGTH = 126
"""The most characters that fit into a string descriptor."""


class _UsbDescription(Struct, frozen=True):
    """What a USB device says of itself."""

    inode: int
    """The inode of the device's directory, which is another each time that it is plugged in."""
    serial: str
    product: str | None
    interface_classes: frozenset[int]


_descriptions: dict[str, _UsbDescription] = {}
"""The description that was last read from each directory."""


def ports(machine: Machine) -> list[str]:
    """The ports that have a device, such as `1-2.3`, in order. A port is its device's ID."""
    listed = filter(names.USB_PORT.fullmatch, entries(machine.host(USB_DEVICES)))
    return sorted(listed, key=names.address_order)


def controllers(machine: Machine, pci: Iterable[Device]) -> dict[int, str]:
    """The address of each bus's controller, by the bus's number. An empty bus counts too."""
    found = {}
    for device in pci:
        if device.pci_class.startswith(_CONTROLLER_PCI_CLASS) and not device.problem:
            children = entries(machine.host(f"{PCI_DEVICES}/{device.id}"))
            for root_hub in filter(_ROOT_HUB.fullmatch, children):
                found[_bus_of(root_hub)] = device.id
    return found


def read(
    machine: Machine, wanted: Iterable[str], pci: Mapping[str, Device], last: Mapping[str, Device]
) -> dict[str, Device]:
    """The devices in the `wanted` ports, read in the two steps that `cards` describes.

    `pci` has the USB controllers, and `last` has the devices as they were last read.
    """

    def as_last_read(port: str) -> Device:
        return last.get(port) or Device(port)

    def from_kernel(port: str) -> Device | None:
        try:
            return _from_kernel(machine, port, pci)
        except ReadFailed as error:
            return replace(as_last_read(port), problem=str(error))

    def from_driver(device: Device, _was: Device | None) -> Device:
        try:
            return _with_description(machine, device)
        except OSError as error:
            check_shortage(error)
            return replace(device, problem=f"its description: {error.strerror}")

    return cards.read_in_two_steps(
        {port: port for port in wanted},  # each device is a card of its own
        from_kernel=from_kernel,
        from_driver=from_driver,
        without_reading=as_last_read,
        known=last,
    )


def _from_kernel(machine: Machine, port: str, pci: Mapping[str, Device]) -> Device | None:
    """What the kernel knows by itself of the device in a port. None if the port is empty."""
    directory = machine.host(f"{USB_DEVICES}/{port}")
    try:
        inode = os.stat(directory).st_ino
        real_path = Path(directory).resolve()
    except OSError as error:
        check_failure(error)
        return None
    bus = integer(attribute(f"{directory}/busnum"))
    number = integer(attribute(f"{directory}/devnum"))
    vendor = attribute(f"{directory}/idVendor") or ""
    product = attribute(f"{directory}/idProduct") or ""
    root_hub = next((above for above in real_path.parents if _ROOT_HUB.fullmatch(above.name)), None)
    if not (bus and number and root_hub):
        return None  # it is just being removed
    controller = next((pci[above.name] for above in root_hub.parents if above.name in pci), None)
    is_hub = attribute(f"{directory}/bDeviceClass") == f"{_CLASS_HUB:02x}"
    place = _place(port, root_hub, controller)
    plug = f"{zlib.crc32(boot_id(machine).encode()):08x}-{inode}"
    numbers = [_own_node(bus, number)]
    if not is_hub:
        numbers += _driver_nodes(real_path)
    return Device(
        port,
        numa_node=controller.numa_node if controller else None,
        upstream=(*controller.upstream, controller.id) if controller else (),
        inode=inode,
        kind="usb",
        usb=Usb(
            model=f"{vendor}:{product}",
            bus=bus,
            number=number,
            place=place,
            plug=plug,
            controller=controller.id if controller else None,
            is_hub=is_hub,
            unauthorized=_unauthorized(real_path),
            numbers=tuple(numbers),
        ),
    )


def _unauthorized(directory: Path) -> str | None:
    """The name of the device if the kernel blocks it, or else of its first blocked interface."""
    for file in directory / "authorized", *sorted(matching(directory, "*:*/authorized")):
        if attribute(str(file)) == "0":
            return file.parent.name
    return None


def _with_description(machine: Machine, device: Device) -> Device:
    """Adds what the device says of itself, and what the host's drivers do with it."""
    assert device.usb
    directory = machine.host(f"{USB_DEVICES}/{device.id}")
    description = _description(directory, device.inode)
    is_hub = device.usb.is_hub or _CLASS_HUB in description.interface_classes
    found = HostUse() if is_hub else hostuse.of_usb(machine, directory)
    usb = replace(
        device.usb,
        is_hub=is_hub,
        has_storage=_CLASS_MASS_STORAGE in description.interface_classes,
        product=description.product,
        host_use=next(iter(found.uses + found.doubts), None),
        volumes=found.volumes,
        is_use_in_doubt=bool(found.doubts),
    )
    if not is_hub and hostuse.is_keyboard(directory):
        usb = replace(usb, is_keyboard=True, numbers=_without_input_nodes(usb.numbers))
    return replace(device, serial=description.serial, usb=usb)


def _without_input_nodes(numbers: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """A keyboard's nodes, less those in /dev/input, whose openers are not to count as holders.

    systemd-logind listens to keyboards for the power key, and never lets go. A keyboard is offered
    only if the operator has named it, and so has said that the host can do without its keys.
    """
    return tuple(
        (node, number) for node, number in numbers if number < 0 or os.major(number) != _INPUT_MAJOR
    )


def _place(port: str, root_hub: Path, controller: Device | None) -> str:
    """Where the device is plugged in, in a form that outlasts a reboot.

    An example is `pci0000:00/14.0/usb0-2.3`. Retention records know a disk again by its place, and
    take all before the last slash for the place of its controller.

    Buses get their numbers as they are found, so the number may change. But the buses of one
    controller come in a fixed order, so the bus's rank among those stands in for its number.
    """
    own_bus = _bus_of(root_hub.name)
    root_hubs = filter(_ROOT_HUB.fullmatch, entries(str(root_hub.parent)))
    rank = sum(1 for name in root_hubs if _bus_of(name) < own_bus)
    controller_path = controller.path if controller else None
    port_chain = port.partition("-")[2]
    return f"{controller_path or root_hub.parent.name}/usb{rank}-{port_chain}"


def _bus_of(root_hub: str) -> int:
    return int(root_hub.removeprefix("usb"))


def _description(directory: str, inode: int) -> _UsbDescription:
    """What the device says of itself, which is read once for each time that it is plugged in.

    The reads wait for the device's lock. A signal ends that wait, so they need no `driverreads`.
    """
    cached = _descriptions.get(directory)
    if cached and cached.inode == inode:
        return cached
    serial = _string(f"{directory}/serial") or ""
    product = _string(f"{directory}/product")
    descriptors = read_bytes(f"{directory}/descriptors", _MAX_DESCRIPTORS_BYTES)
    description = _UsbDescription(inode, serial, product, _interface_classes(descriptors))
    _descriptions[directory] = description
    return description


def _string(path: str) -> str | None:
    """A text that the device has chosen, or None if it has none.

    `attribute` would also give None for a file that we may not read, as if the device had no such
    text. Here that is an error.
    """
    try:
        with open(path, errors="replace", encoding="utf-8") as file:
            return names.printable(file.read(_MAX_STRING_LENGTH).strip())
    except FileNotFoundError:
        return None


def _interface_classes(descriptors: bytes) -> frozenset[int]:
    """The class of each interface in any configuration, since a VM can choose another one."""
    found = set()
    offset = 0
    while offset + _B_INTERFACE_CLASS < len(descriptors):
        length = descriptors[offset + _B_LENGTH]
        if length == 0:
            break  # a faulty descriptor, which leads to no next one
        if descriptors[offset + _B_DESCRIPTOR_TYPE] == _TYPE_INTERFACE:
            found.add(descriptors[offset + _B_INTERFACE_CLASS])
        offset += length
    return frozenset(found)


def _own_node(bus: int, number: int) -> tuple[str, int]:
    """The path and the device number of the node that opens the device itself."""
    minor = (bus - 1) * _MINORS_PER_BUS + number - 1
    return f"/dev/bus/usb/{bus:03}/{number:03}", os.makedev(_USB_DEVICE_MAJOR, minor)


def _driver_nodes(directory: Path) -> Iterator[tuple[str, int]]:
    """The path and the number of each node that a host driver has made, such as a disk's."""
    for file in sorted(matching(directory, "*:*/**/dev")):  # `*:*` matches the interfaces
        number = device_number(str(file))
        if number is not None:
            is_block = "block" in file.relative_to(directory).parts
            # A block device's number is negative, as in `files.node_number`.
            yield f"/dev/{file.parent.name}", -number if is_block else number
