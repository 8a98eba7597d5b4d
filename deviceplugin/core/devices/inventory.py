"""All the devices of a host at one moment, and how they are related."""

import re
from collections.abc import Collection, Iterable, KeysView, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import _STORAGE, Device, Group


class Inventory(Struct, frozen=True, dict=True):
    devices: Mapping[str, Device]
    """Lowest address first."""
    groups: Mapping[int, Group]
    other_members: Mapping[str, Device] = {}
    """Group members that are on neither the PCI nor the mdev bus."""
    has_control_node: bool = False
    has_iommufd: bool = False
    cpu_vendor: str | None = None
    is_vm: bool = False
    """Like `cpu_vendor`, it is read only where there are no groups."""
    boot_id: str = ""

    @cached_property
    def by_place(self) -> Mapping[str, Device]:
        return {device.path or device.id: device for device in self.devices.values()}

    @cached_property
    def by_serial(self) -> Mapping[str, list[Device]]:
        found: dict[str, list[Device]] = {}
        for device in self.devices.values():
            if device.serial and not device.parent:
                found.setdefault(device.serial, []).append(device)
        return found

    def showing(self, serial: str | None) -> list[Device]:
        """The cards and drives that show this serial. VFs, which show their PF's, are left out."""
        return self.by_serial.get(serial, []) if serial else []

    @cached_property
    def storage(self) -> list[Device]:
        # `is_storage` is slow for thousands of devices, so a cheaper test comes first.
        maybe = (d for d in self.devices.values() if d.usb or d.pci_class.startswith(_STORAGE))
        return [device for device in maybe if device.is_storage]

    @cached_property
    def keeping_data(self) -> list[Device]:
        """Those in which one VM may leave something for the next, whatever is configured."""
        return [*self.storage, *(d for d in self.devices.values() if not d.resets_itself)]

    @cached_property
    def grouped(self) -> frozenset[str]:
        """Those that share their unit."""
        return frozenset(m for g in self.groups.values() if len(g.members) > 1 for m in g.members)

    def instance(self, device: Device) -> str:
        """Changes with a reboot or a hot-swap, but not when a VF or an mdev is made again."""
        return f"{self.boot_id}/{self.devices.get(device.parent or '', device).inode}"

    @cached_property
    def _children(self) -> Mapping[str, list[Device]]:
        found: dict[str, list[Device]] = {}
        for device in self.devices.values():
            if device.parent:
                found.setdefault(device.parent, []).append(device)
        return found

    @property
    def with_children(self) -> KeysView[str]:
        return self._children.keys()

    def children(self, device_id: str) -> list[Device]:
        """The VFs and mediated devices that are made of it."""
        return self._children.get(device_id, [])

    def descendants(self, device_id: str) -> list[Device]:
        return [d for child in self.children(device_id) for d in (child, *self.children(child.id))]

    def present(self, device_ids: Iterable[str]) -> list[Device]:
        """The devices that have these IDs, in that order. An ID that no device has is skipped."""
        return [self.devices[i] for i in device_ids if i in self.devices]

    def group_of(self, device: Device) -> Group | None:
        return None if device.group is None else self.groups.get(device.group)

    def member_ids(self, device_id: str) -> tuple[str, ...]:
        """Everything that travels with this device, itself included."""
        device = self.devices.get(device_id)
        group = device and self.group_of(device)
        return group.members if group else (device_id,)

    def reach(self, device_id: str) -> tuple[str, ...]:
        """The members, and a node that a container keeps when its number passes to another."""
        usb = device.usb if (device := self.devices.get(device_id)) else None
        return (device_id, usb.node) if usb else self.member_ids(device_id)

    def behind_controller(self, device_id: str) -> list[Device]:
        return [d for d in self._by_usb_node.values() if d.usb and d.usb.controller == device_id]

    @cached_property
    def _by_usb_node(self) -> Mapping[str, Device]:
        return {device.usb.node: device for device in self.devices.values() if device.usb}

    def parents(self, device_id: str) -> list[str]:
        """A VF's PF, or an mdev's parent and that one's PF."""
        found: list[str] = []
        while (device := self.devices.get(device_id)) and device.parent and len(found) < 2:
            found.append(device_id := device.parent)
        return found

    def card_of(self, device_id: str) -> str:
        """The PCI function that it is made of, or else the device itself."""
        return (device_id, *self.parents(device_id))[-1]

    @cached_property
    def unresponsive(self) -> frozenset[str]:
        """The cards of which a read has missed its deadline."""
        return frozenset(d.unresponsive for d in self.devices.values() if d.unresponsive)

    def behind(self, nodes: Collection[str]) -> set[str]:
        """The members of the units that these nodes open."""
        numbers = (re.fullmatch(r"/dev/vfio/(?:noiommu-)?([0-9]{1,9})", node) for node in nodes)
        groups = [self.groups.get(int(number[1])) for number in numbers if number]
        if any(node.startswith("/dev/vfio/devices/") for node in nodes):
            groups += [self.group_of(d) for d in self.devices.values() if d.cdev in nodes]
        usb = filter(None, (self._by_usb_node.get(n) for n in nodes if n.startswith("/dev/bus/")))
        return {*(d.id for d in usb), *(m for group in groups if group for m in group.members)}

    def without(self, device_ids: Collection[str]) -> "Inventory":
        devices, groups = dict(self.devices), dict(self.groups)
        for device in filter(None, (devices.pop(i, None) for i in device_ids)):
            if device.group is not None and (group := groups.pop(device.group, None)):
                rest = tuple(member for member in group.members if member != device.id)
                groups.update({group.number: replace(group, members=rest)} if rest else {})
        return replace(self, devices=devices, groups=groups)

    def as_last_read(self) -> "Inventory":
        """This host as if no read had failed, for a decision that the gate will make again."""
        answering = {
            device.id: replace(device, problem=None, unresponsive=None)
            for device in self.devices.values()
            if device.problem and device.is_described and device.is_passed
        }
        return replace(self, devices={**self.devices, **answering})

    def members(self, device: Device) -> list[Device]:
        return [self.devices.get(i) or self.other_members[i] for i in self.member_ids(device.id)]
