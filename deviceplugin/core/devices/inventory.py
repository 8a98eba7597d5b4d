"""All the devices of a host at one moment, and how they are related."""

import re
from collections.abc import Collection, Iterable, KeysView, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import STORAGE_CLASSES, Device, Group

_GROUP_NODE = re.compile(r"/dev/vfio/(?:noiommu-)?(?P<number>[0-9]{1,9})")
_MAX_ANCESTORS = 2
"""The longest chain is that of an mdev, which is made of a VF, which is made of a PF."""


class Inventory(Struct, frozen=True, dict=True):
    """The devices and IOMMU groups that one look has found. Its indexes are built on first use."""

    devices: Mapping[str, Device]
    """Each device by its ID, lowest address first."""
    groups: Mapping[int, Group]
    other_members: Mapping[str, Device] = {}
    """Group members that are on neither the PCI nor the mdev bus."""
    has_control_node: bool = False
    """Whether /dev/vfio/vfio exists."""
    has_iommufd: bool = False
    """Whether /dev/iommu exists."""
    cpu_vendor: str | None = None
    is_vm: bool = False
    """This and `cpu_vendor` are read only on a host with no groups, to word the remedy."""
    boot_id: str = ""
    usb_controllers: Mapping[int, str] = {}
    """The PCI address of the controller of each USB bus, by the bus's number."""

    # Finding devices.

    def present(self, device_ids: Iterable[str]) -> list[Device]:
        """The devices that have these IDs, in that order. An ID that no device has is skipped."""
        return [self.devices[device_id] for device_id in device_ids if device_id in self.devices]

    @cached_property
    def by_place(self) -> Mapping[str, Device]:
        """Each device by its path, or by its ID if it has no path."""
        return {device.path or device.id: device for device in self.devices.values()}

    @cached_property
    def by_serial(self) -> Mapping[str, list[Device]]:
        """The cards and drives that show each serial."""
        found: dict[str, list[Device]] = {}
        for device in self.devices.values():
            if device.serial and not device.parent:
                found.setdefault(device.serial, []).append(device)
        return found

    def with_serial(self, serial: str | None) -> list[Device]:
        """The cards and drives that show this serial. VFs, which show their PF's, are left out."""
        return self.by_serial.get(serial, []) if serial else []

    @cached_property
    def storage(self) -> list[Device]:
        """The drives and the storage controllers."""
        # `is_storage` is slow for thousands of devices, so a cheaper test comes first.
        return [
            device
            for device in self.devices.values()
            if (device.usb or device.pci_class.startswith(STORAGE_CLASSES)) and device.is_storage
        ]

    @cached_property
    def keeping_data(self) -> list[Device]:
        """The devices in which one VM may leave something for the next, whatever is configured."""
        without_reset = [device for device in self.devices.values() if not device.resets_itself]
        return [*self.storage, *without_reset]

    @cached_property
    def unresponsive(self) -> frozenset[str]:
        """The cards of which a read has missed its deadline."""
        devices = self.devices.values()
        return frozenset(device.unresponsive for device in devices if device.unresponsive)

    def instance(self, device: Device) -> str:
        """A token that changes when the host reboots or the device is hot-swapped.

        A VF or an mdev has its parent's, so the token stays when it is only made again.
        """
        parent_or_itself = self.devices.get(device.parent or "", device)
        return f"{self.boot_id}/{parent_or_itself.inode}"

    # What is made of what.

    @cached_property
    def _children(self) -> Mapping[str, list[Device]]:
        found: dict[str, list[Device]] = {}
        for device in self.devices.values():
            if device.parent:
                found.setdefault(device.parent, []).append(device)
        return found

    @property
    def with_children(self) -> KeysView[str]:
        """The IDs of the devices that have VFs or mediated devices."""
        return self._children.keys()

    def children(self, device_id: str) -> list[Device]:
        """The VFs and mediated devices that are made of this device."""
        return self._children.get(device_id, [])

    def descendants(self, device_id: str) -> list[Device]:
        """The device's children, each followed by the mediated devices that are made of it."""
        found = []
        for child in self.children(device_id):
            found.append(child)
            found.extend(self.children(child.id))
        return found

    def parents(self, device_id: str) -> list[str]:
        """A VF's PF, or an mdev's parent and that one's PF."""
        found: list[str] = []
        device = self.devices.get(device_id)
        while device and device.parent and len(found) < _MAX_ANCESTORS:
            found.append(device.parent)
            device = self.devices.get(device.parent)
        return found

    def card_of(self, device_id: str) -> str:
        """The PCI function that a VF or an mdev is made of. Any other device is its own card."""
        parents = self.parents(device_id)
        return parents[-1] if parents else device_id

    @cached_property
    def _by_usb_node(self) -> Mapping[str, Device]:
        return {device.usb.node: device for device in self.devices.values() if device.usb}

    def behind_controller(self, device_id: str) -> list[Device]:
        """The USB devices that are plugged into this USB controller."""
        plugged_in = self._by_usb_node.values()
        return [
            device for device in plugged_in if device.usb and device.usb.controller == device_id
        ]

    def controller_of(self, device_id: str) -> str | None:
        """The controller of a USB port, even of an empty one. None for any other ID."""
        if not names.is_usb_port(device_id):
            return None
        bus, _, _ = device_id.partition("-")
        return self.usb_controllers.get(int(bus))

    # Units: what goes to a pod together.

    def group_of(self, device: Device) -> Group | None:
        return None if device.group is None else self.groups.get(device.group)

    def member_ids(self, device_id: str) -> tuple[str, ...]:
        """The IDs of all the members of the device's unit, its own included."""
        device = self.devices.get(device_id)
        group = device and self.group_of(device)
        return group.members if group else (device_id,)

    def members(self, device: Device) -> list[Device]:
        """All the members of the device's unit, itself included. One that is gone is alone."""
        if device.id not in self.devices and device.id not in self.other_members:
            return [device]
        member_ids = self.member_ids(device.id)
        return [self.devices.get(member) or self.other_members[member] for member in member_ids]

    @cached_property
    def in_shared_groups(self) -> frozenset[str]:
        """The IDs of the devices that share their IOMMU group with another."""
        shared = (group for group in self.groups.values() if len(group.members) > 1)
        return frozenset(member for group in shared for member in group.members)

    def reach(self, device_id: str) -> tuple[str, ...]:
        """What a container with this device can reach: its unit's members, and a USB device's node.

        An owner records these IDs and paths, and holds any device whose reach includes one of them.
        The node counts by itself, since the container keeps it when another device gets its number.
        """
        device = self.devices.get(device_id)
        if device and device.usb:
            return device_id, device.usb.node
        return self.member_ids(device_id)

    def members_opened_by(self, nodes: Collection[str]) -> set[str]:
        """The IDs of the members of the units that these device nodes open."""
        found: set[str] = set()
        groups: list[Group | None] = []
        for node in nodes:
            if match := _GROUP_NODE.fullmatch(node):
                groups.append(self.groups.get(int(match["number"])))
            elif node.startswith("/dev/bus/") and node in self._by_usb_node:
                found.add(self._by_usb_node[node].id)
        if any(node.startswith("/dev/vfio/devices/") for node in nodes):
            devices = self.devices.values()
            groups += [self.group_of(device) for device in devices if device.cdev in nodes]
        for group in groups:
            if group:
                found.update(group.members)
        return found

    # Altered copies.

    def without(self, device_ids: Collection[str]) -> "Inventory":
        """This host without these devices, and without the groups that are then empty."""
        devices = dict(self.devices)
        groups = dict(self.groups)
        for device_id in device_ids:
            device = devices.pop(device_id, None)
            if device is None or device.group is None or device.group not in groups:
                continue
            group = groups.pop(device.group)
            if rest := tuple(member for member in group.members if member != device.id):
                groups[group.number] = replace(group, members=rest)
        return replace(self, devices=devices, groups=groups)

    def as_last_read(self) -> "Inventory":
        """This host as if no read had failed, for a decision that the gate will make again.

        The gate is the check just before a container starts. A device that was never read, or that
        no pod could open, keeps its problem.
        """
        answering = {
            device.id: replace(device, problem=None, unresponsive=None)
            for device in self.devices.values()
            if device.problem and device.is_described and device.can_be_opened
        }
        return replace(self, devices={**self.devices, **answering})
