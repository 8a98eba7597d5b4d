"""USB devices as a `Kind`, which says what each function here is for.

A USB device is a unit by itself. Unlike VFIO, the kernel lets any number of processes open it.
"""

from collections.abc import Iterable

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device, IsolationUnit, Usb
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Interface, Resource

UNIT_NAME = "the USB device"
GRANT_PREFIXES: tuple[str, ...] = "/dev/bus/usb/", "usb-"
HAS_RANDOM_ALIASES = True


def _usb(device: Device) -> Usb:
    assert device.usb
    return device.usb


def unit_of(device: Device, inventory: Inventory) -> IsolationUnit | None:
    usb = _usb(device)
    return IsolationUnit(
        device.id, (device.id,), nodes=(usb.node,), inodes=(device.inode,), numbers=usb.numbers
    )


def variable_prefixes(device: Device) -> tuple[str, ...]:
    return ("USB_RESOURCE",)


def variable_item(device: Device) -> str:
    """The bus and the device's number, with no leading zero: libvirt would take that for octal."""
    return f"{_usb(device).bus}:{_usb(device).number}"


def cdi_name(device: Device) -> str:
    """A name that changes with each replug, so that a grant from before it resolves to nothing."""
    return f"usb-{device.id}-{_usb(device).plug}"


def why_stale(device_ids: Iterable[str], nodes: Iterable[str]) -> Reason:
    return devicereasons.replugged(", ".join(device_ids))


def why_not_passable(device: Device, inventory: Inventory) -> Reason | None:
    if device.problem:
        return devicereasons.unreadable(device, device)
    if _usb(device).is_hub:
        return Reason(Cause.UNSUPPORTED, f"{device.id} is a USB hub", "pass the devices behind it")
    return None


def why_not_usable(device: Device, inventory: Inventory, resource: Resource) -> Reason | None:
    """A device that the host uses is withheld, since QEMU would take it from the host's drivers."""
    if use := _usb(device).host_use:
        problem = f"the host uses {device.id}: {use}"
        return Reason(Cause.IN_USE, problem, "it is offered once that has ended")
    return why_not_passable(device, inventory)


def is_reset(device: Device, inventory: Inventory) -> bool:
    return True  # by QEMU, when it takes the device


def nodes_for(device: Device, inventory: Inventory, interface: Interface) -> tuple[str, ...]:
    return (_usb(device).node,)
