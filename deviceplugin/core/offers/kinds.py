"""The kinds of device, and what each has to say for its devices to be offered and granted.

There are two kinds: `vfio` for whatever is opened through an IOMMU group, and `usb`. Each is a
module that fits `Kind`. The pools, the grants and the gate know a device only through that.

A kind is more than its module here. It also needs a reader in `host/devices/`, fields in `Device`,
selector keys, and its entry for KubeVirt. CONTRIBUTING.md lists the places.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device, IsolationUnit
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import usb, vfio
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, Interface, Resource


class Kind(Protocol):
    """What differs between the kinds of device."""

    UNIT_NAME: str
    """What a sentence calls a unit, just before a device's ID."""
    GRANT_PREFIXES: tuple[str, ...]
    """How those nodes and CDI names begin that lead to one device and to no other."""
    HAS_RANDOM_ALIASES: bool
    """Whether KubeVirt's own plugin gives such devices IDs from which they cannot be told."""

    def unit_of(self, device: Device, inventory: Inventory, /) -> IsolationUnit | None:
        """The unit that goes with the device. None if nothing isolates the device."""

    def why_not_passable(self, device: Device, inventory: Inventory, /) -> Reason | None:
        """Why no resource can list the device at all, such as that it is on a host driver."""

    def why_not_usable(
        self, device: Device, inventory: Inventory, by: Resource, /
    ) -> Reason | None:
        """Why a pod of that resource could not open the device just now."""

    def is_reset(self, device: Device, inventory: Inventory, /) -> bool:
        """Whether the device is reset between two pods, so that one leaves nothing to the next."""

    def nodes_for(self, device: Device, inventory: Inventory, how: Interface, /) -> tuple[str, ...]:
        """The device nodes that a container needs to open the device. Empty if one is missing."""

    def variable_prefixes(self, device: Device, /) -> tuple[str, ...]:
        """How the names of the variables begin from which KubeVirt learns of the device."""

    def variable_item(self, device: Device, /) -> str:
        """What stands for the device in the value of those variables."""

    def cdi_name(self, device: Device, /) -> str:
        """The device's name in its resource's CDI spec."""

    def why_stale(self, device_ids: Iterable[str], nodes: Iterable[str], /) -> Reason:
        """The reason for a stored grant of these devices whose nodes no longer lead to them."""

    def why_gone_from_owner(self, device_id: str, resource: str, free: Sequence[str], /) -> Reason:
        """The reason for a pod whose device is gone. `free` has what its resource offers now."""

    def why_replugged_under_owner(self, now: Device, resource: str, config: Config, /) -> Reason:
        """The reason for a pod whose device has been away, and is what `now` shows."""

    def why_selector_misses(
        self, device: Device, inventory: Inventory, config: Config, /
    ) -> Reason | None:
        """Why no resource has the device, although a selector seems to mean it."""


KINDS: Mapping[str, Kind] = {"vfio": vfio, "usb": usb}
"""Each kind, by the name that `Device.kind` has for it."""


def of(device: Device) -> Kind:
    return KINDS[device.kind]


def of_id(device_id: str) -> Kind:
    """The kind of a device that may be gone, going by how its ID is spelled."""
    return usb if names.is_usb_port(device_id) else vfio


def unit_of(device_id: str, inventory: Inventory) -> IsolationUnit:
    """The device's unit. A device that is gone, or that nothing isolates, is a unit by itself."""
    device = inventory.devices.get(device_id)
    unit = of(device).unit_of(device, inventory) if device else None
    return unit or IsolationUnit(device_id, (device_id,))


def units_of(device_ids: Iterable[str], inventory: Inventory) -> set[IsolationUnit]:
    return {unit_of(device_id, inventory) for device_id in device_ids}
