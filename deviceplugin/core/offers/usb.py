"""The kind of device that is its own isolation unit. The kernel lets any number of processes in."""

from collections.abc import Iterable

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device, IsolationUnit, Usb
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Interface, Resource

GRANT_PREFIXES: tuple[str, ...] = "/dev/bus/usb/", "usb-"


def _usb(device: Device) -> Usb:
    assert device.usb
    return device.usb


def unit_of(device: Device, inventory: Inventory) -> IsolationUnit | None:
    usb = _usb(device)
    return IsolationUnit(device.id, (device.id,), (usb.node,), (), (device.inode,), usb.numbers)


def variable_prefixes(device: Device) -> tuple[str, ...]:
    return ("USB_RESOURCE",)


def variable_item(device: Device) -> str:
    """With no leading zero, which libvirt would take for octal."""
    return f"{_usb(device).bus}:{_usb(device).number}"


def cdi_name(device: Device) -> str:
    """Another after each replug, so that the runtime cannot resolve a grant from before that."""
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
    """QEMU would take it from the host's drivers, whatever they are doing."""
    if use := _usb(device).host_use:
        problem = f"the host uses {device.id}: {use}"
        return Reason(Cause.IN_USE, problem, "it is offered once that has ended")
    return why_not_passable(device, inventory)


def is_reset(device: Device, inventory: Inventory) -> bool:
    return True  # by QEMU, when it takes the device


def nodes_for(device: Device, inventory: Inventory, interface: Interface) -> tuple[str, ...]:
    return (_usb(device).node,)
