"""Whether a selector matches a device: yes, no, or "cannot tell".

The third answer is for a fact that the device does not show just now, such as the serial of a drive
on VFIO. It must not be taken for a no, since the selector may be in an `exclude`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device, MdevType

Selector = Mapping[str, frozenset[str]]
"""Each key's allowed values, normalised. Every key must match, by any one of its values."""

Answer = bool | None
"""Yes, no, or None for "cannot tell"."""

# The halves of a PCI ID, `vvvv:dddd`.
VENDOR_PART = slice(0, 4)
DEVICE_PART = slice(5, None)


def mdev_spelling(name: str) -> str:
    """The name of an mdev type or a vGPU profile, as it is compared: `GRID T4` is `grid_t4`."""
    return re.sub(r"\s", "_", name.strip().lower())


def wants_mdev(selector: Selector) -> bool:
    """Whether the selector is for mediated devices: it names a type, or a UUID as an address."""
    return "mdevType" in selector or any(map(names.UUID.fullmatch, selector.get("address", ())))


def wants_usb(selector: Selector) -> bool:
    return "usbId" in selector or "usbPort" in selector


def picks(selector: Selector, device: Device) -> Answer:
    """Whether the selector matches the device, and is for that kind of device.

    A mediated device carries its parent's IDs, so a selector for the parent matches it too.
    """
    answer = matches(selector, device)
    if answer is False:
        return False
    if wants_usb(selector) != bool(device.usb) or wants_mdev(selector) != bool(device.mdev):
        return False
    return answer


def matches(selector: Selector, device: Device) -> Answer:
    """Whether every key of the selector fits the device, whatever kind of device that is."""
    answer: Answer = True
    for key, allowed in selector.items():
        if not allowed.isdisjoint(_SPELLINGS[key](device)):
            continue
        if key == "address" and has_address(allowed, device.id):  # by a glob
            continue
        if not is_unknown(key, allowed, device):
            return False
        answer = None
    return answer


def has_address(allowed: frozenset[str], address: str) -> bool:
    """Whether the address is among the allowed ones, or matches a glob among them."""
    return address in allowed or any(fnmatchcase(address, glob) for glob in _globs(allowed))


def any_of(answers: Iterable[Answer]) -> Answer:
    """Yes if any answer is yes, or else "cannot tell" if any is that, or else no."""
    result: Answer = False
    for answer in answers:
        if answer:
            return True
        if answer is None:
            result = None
    return result


def is_unknown(key: str, allowed: frozenset[str], device: Device) -> bool:
    """Whether the device hides its value for this key just now, and it may be an allowed one."""
    if key == "serial" and device.serial is None:
        return _could_have_serial(device, allowed)
    if key == "parent" and device.parent and device.is_network and not device.parent_interfaces:
        # The PF's address is always known. A name with no colon is that of an interface.
        return any(":" not in name for name in allowed)
    if key == "vgpuType" and device.vgpu_type and not device.vgpu_name:
        # The profile's number is known, and only its name is not.
        return not all(profile.isdigit() for profile in allowed)
    return False


def _could_have_serial(device: Device, serials: frozenset[str]) -> bool:
    """Whether one of the serials has the form that this kind of device shows."""
    if device.usb:
        return True
    if device.is_nvme:
        return any(not names.PCIE_SERIAL.fullmatch(serial) for serial in serials)
    if device.parent or device.is_bridge:
        return False
    return any(names.PCIE_SERIAL.fullmatch(serial) for serial in serials)


@lru_cache(maxsize=1024)
def _globs(addresses: frozenset[str]) -> Collection[str]:
    """The addresses that have a wildcard."""
    return [address for address in addresses if not set(address).isdisjoint("*?[")]


def _lowered(*values: object) -> list[str]:
    """The values that are known, as lower-case text."""
    return [str(value).lower() for value in values if value is not None]


def mdev_spellings(kind: MdevType | None) -> list[str]:
    """The names by which a selector can mean this type: its directory's, and its own."""
    if kind is None:
        return []
    return [mdev_spelling(text) for text in (kind.directory, kind.name) if text]


# For each selector key, the values by which a device answers to it.
_SPELLINGS: Mapping[str, Callable[[Device], Iterable[str | None]]] = {
    "id": lambda d: (d.pci_id,),
    "vendor": lambda d: (d.pci_id and d.pci_id[VENDOR_PART],),
    "device": lambda d: (d.pci_id and d.pci_id[DEVICE_PART],),
    "subsystem": lambda d: (d.subsystem,),
    # The base class alone, with the subclass, and with the programming interface too.
    "class": lambda d: (d.pci_class[:2], d.pci_class[:4], d.pci_class),
    "address": lambda d: (d.id,),
    "driver": lambda d: (d.driver and d.driver.lower().replace("_", "-"),),
    "numaNode": lambda d: _lowered(d.numa_node),
    "parent": lambda d: _lowered(d.parent, *d.parent_interfaces),
    "vfIndex": lambda d: _lowered(d.vf_index),
    "path": lambda d: (d.path,),
    "slot": lambda d: _lowered(d.slot),
    "serial": lambda d: _lowered(d.serial),
    "usbId": lambda d: (d.usb_id,),
    "usbPort": lambda d: (d.id,),
    "mdevType": lambda d: mdev_spellings(d.mdev),
    "vgpuType": lambda d: (*_lowered(d.vgpu_type), d.vgpu_name and mdev_spelling(d.vgpu_name)),
}
