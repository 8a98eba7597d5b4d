"""Whether a selector matches a device."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device, MdevType

Selector = Mapping[str, frozenset[str]]
"""Each key's allowed values, normalised. Every key must match."""


Answer = bool | None
"""None for "cannot tell"."""


def mdev_spelling(name: str) -> str:
    return re.sub(r"\s", "_", name.strip().lower())


def wants_mdev(selector: Selector) -> bool:
    return "mdevType" in selector or any(map(names.UUID.fullmatch, selector.get("address", ())))


def wants_usb(selector: Selector) -> bool:
    return "usbId" in selector or "usbPort" in selector


def picks(selector: Selector, device: Device) -> Answer:
    # A mediated device carries its parent's IDs, so the kinds are told apart as well.
    answer = matches(selector, device)
    if answer is False or wants_usb(selector) != bool(device.usb):
        return False
    return wants_mdev(selector) == (device.mdev is not None) and answer


def matches(selector: Selector, device: Device) -> Answer:
    answer: Answer = True
    for key, allowed in selector.items():
        if allowed.isdisjoint(_SPELLINGS[key](device)) and not (
            key == "address" and has_address(allowed, device.id)
        ):
            if not is_unknown(key, allowed, device):
                return False
            answer = None
    return answer


def has_address(allowed: frozenset[str], address: str) -> bool:
    return address in allowed or any(fnmatchcase(address, glob) for glob in _globs(allowed))


def any_of(answers: Iterable[Answer]) -> Answer:
    result: Answer = False
    for answer in answers:
        if answer:
            return True
        if answer is None:
            result = None
    return result


def is_unknown(key: str, allowed: frozenset[str], device: Device) -> bool:
    """Whether the device does not show just now what the key is about, and it could be that."""
    if key == "serial" and device.serial is None:
        if device.usb:
            return True
        is_card = not (device.is_nvme or device.parent or device.is_bridge)
        return any(is_card if names.PCIE_SERIAL.fullmatch(s) else device.is_nvme for s in allowed)
    if key == "parent" and device.parent and device.is_network and not device.parent_interfaces:
        return any(":" not in name for name in allowed)
    if key == "vgpuType" and device.vgpu_type and not device.vgpu_name:
        return not all(map(str.isdigit, allowed))
    return False


@lru_cache(maxsize=1024)
def _globs(addresses: frozenset[str]) -> Collection[str]:
    return [address for address in addresses if not set(address).isdisjoint("*?[")]


def _folded(*values: object) -> list[str]:
    return [str(value).lower() for value in values if value is not None]


def mdev_spellings(kind: MdevType | None) -> list[str]:
    return [mdev_spelling(text) for text in (kind.directory, kind.name) if text] if kind else []


# For each selector key, the values by which a device answers to it.
_SPELLINGS: Mapping[str, Callable[[Device], Iterable[str | None]]] = {
    "id": lambda d: (d.pci_id,),
    "vendor": lambda d: (d.pci_id and d.pci_id[:4],),
    "device": lambda d: (d.pci_id and d.pci_id[5:],),
    "subsystem": lambda d: (d.subsystem,),
    "class": lambda d: (d.pci_class[:2], d.pci_class[:4], d.pci_class),
    "address": lambda d: (d.id,),
    "driver": lambda d: (d.driver and d.driver.lower().replace("_", "-"),),
    "numaNode": lambda d: _folded(d.numa_node),
    "parent": lambda d: _folded(d.parent, *d.parent_interfaces),
    "vfIndex": lambda d: _folded(d.vf_index),
    "path": lambda d: (d.path,),
    "slot": lambda d: _folded(d.slot),
    "serial": lambda d: _folded(d.serial),
    "usbId": lambda d: (d.usb_id,),
    "usbPort": lambda d: (d.id,),
    "mdevType": lambda d: mdev_spellings(d.mdev),
    "vgpuType": lambda d: (*_folded(d.vgpu_type), d.vgpu_name and mdev_spelling(d.vgpu_name)),
}
