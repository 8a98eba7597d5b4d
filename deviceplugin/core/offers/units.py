"""The gate and the pools know a device only through its kind. A new kind is one more module."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from deviceplugin.core.devices.device import Device, IsolationUnit
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import usb, vfio
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Interface, Resource


class Kind(Protocol):
    GRANT_PREFIXES: tuple[str, ...]
    """Of the nodes and CDI names that a stored grant must not have from another device."""

    def variable_item(self, device: Device) -> str: ...
    def cdi_name(self, device: Device) -> str: ...
    def why_stale(self, device_ids: Iterable[str], nodes: Iterable[str]) -> Reason: ...
    def unit_of(self, device: Device, inventory: Inventory) -> IsolationUnit | None: ...
    def variable_prefixes(self, device: Device) -> tuple[str, ...]: ...
    def why_not_passable(self, device: Device, inventory: Inventory) -> Reason | None: ...
    def why_not_usable(self, device: Device, host: Inventory, by: Resource, /) -> Reason | None: ...
    def is_reset(self, device: Device, inventory: Inventory) -> bool: ...

    def nodes_for(self, device: Device, host: Inventory, how: Interface, /) -> tuple[str, ...]: ...


KINDS: Mapping[str, Kind] = {"vfio": vfio, "usb": usb}


def of(device_id: str, inventory: Inventory) -> IsolationUnit:
    """A device that is gone, or that its kind cannot isolate, stands alone."""
    device = inventory.devices.get(device_id)
    unit = device and KINDS[device.kind].unit_of(device, inventory)
    return unit or IsolationUnit(device_id, (device_id,))


def of_all(device_ids: Iterable[str], inventory: Inventory) -> set[IsolationUnit]:
    return {of(device_id, inventory) for device_id in device_ids}
