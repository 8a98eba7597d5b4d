"""USB devices as a `Kind`, which says what each function here is for.

A USB device is a unit by itself. Unlike VFIO, the kernel lets any number of processes open it.
"""

from collections.abc import Iterable, Sequence

from deviceplugin.core import names
from deviceplugin.core.devices import devicereasons, identity, usbreasons
from deviceplugin.core.devices.device import Device, IsolationUnit, Usb
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, Interface, Resource
from deviceplugin.core.selection.selectors import matches, wants_usb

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


def why_gone_from_owner(device_id: str, resource: str, free: Sequence[str]) -> Reason:
    return usbreasons.lost_and_gone(device_id, resource, free)


def why_replugged_under_owner(now: Device, resource: str, config: Config) -> Reason:
    selected_by = config.resource_for(now)
    # A selector for the whole model would also take the like devices that nobody has chosen.
    selector = {"usbId": _usb(now).model, **place_selector(now)}
    return usbreasons.lost_and_back(
        now, resource, selected_by.name if selected_by else None, selector
    )


def why_not_passable(device: Device, inventory: Inventory) -> Reason | None:
    if device.problem:
        return devicereasons.unreadable(device, device)
    if _usb(device).is_hub:
        return usbreasons.hub(device)
    return None


def why_not_usable(device: Device, inventory: Inventory, resource: Resource) -> Reason | None:
    """A keyboard has to be named singly, since its model may also be that of the host's console.

    That is asked only of a resource that selects the device, so an owner keeps its keyboard
    whatever has been configured since.
    """
    if reason := why_not_offerable(device, inventory):
        return reason
    if _usb(device).is_keyboard and resource.selects(device):
        has_own_serial = identity.of(device, inventory).serial
        shared_serials = () if has_own_serial else (device.serial or "",)
        if not resource.singles_out(device, shared_serials):
            return usbreasons.keyboard(device, resource.name, single_selector(device, inventory))
    return None


def why_not_offerable(device: Device, inventory: Inventory) -> Reason | None:
    """Why no resource could offer the device just now, not even with its `single_selector`.

    A device that the host uses is withheld, since QEMU would take it from the host's drivers.
    """
    usb = _usb(device)
    if usb.host_use:
        return usbreasons.used_by_host(device)
    if reason := why_not_passable(device, inventory):
        return reason
    return usbreasons.unauthorized(device, usb.unauthorized) if usb.unauthorized else None


def single_selector(device: Device, inventory: Inventory) -> dict[str, str]:
    """A selector that names this very device, by the most lasting means that the device has."""
    usb = _usb(device)
    if serial := identity.of(device, inventory).serial:
        return {"usbId": usb.model, "serial": serial}
    return {"usbId": usb.model, **place_selector(device)}


def place_selector(device: Device) -> dict[str, str]:
    """The key and the value by which a selector can say where the device is plugged in."""
    place = _usb(device).place
    if names.PATH.fullmatch(place):
        return {"path": place}
    return {"usbPort": device.id}  # its controller is no PCI device


def why_selector_misses(device: Device, inventory: Inventory, config: Config) -> Reason | None:
    """Why no resource has the device, although a selector gives its `serial` or its `path`."""
    if config.resource_for(device):
        return None
    for resource in config.resources:
        for selector in resource.selectors:
            names_one_device = "serial" in selector or "path" in selector
            if names_one_device and not wants_usb(selector) and matches(selector, device):
                return usbreasons.lacks_usb_key(
                    device, resource.name, single_selector(device, inventory)
                )
    return None


def is_reset(device: Device, inventory: Inventory) -> bool:
    return True  # by QEMU, when it takes the device


def nodes_for(device: Device, inventory: Inventory, interface: Interface) -> tuple[str, ...]:
    return (_usb(device).node,)
