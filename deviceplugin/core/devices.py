"""What the host has. PCI functions, VFs, vGPUs and mediated devices differ only in these fields."""

import re
from collections.abc import Collection, KeysView, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names

CONTROL_NODE = "/dev/vfio/vfio"
IOMMUFD_NODE = "/dev/iommu"
_STORAGE = "01", "0c04"


class MdevType(Struct, frozen=True):
    directory: str
    name: str | None = None
    device_api: str | None = None


class Usb(Struct, frozen=True):
    model: str
    """`vvvv:pppp`."""
    bus: int
    number: int
    """Another after each replug, and in time another device's."""
    place: str
    plug: str
    """Tells this time that it is plugged in from any other."""
    controller: str | None = None
    is_hub: bool = False
    has_storage: bool = False
    product: str | None = None
    host_use: str | None = None
    numbers: tuple[tuple[str, int], ...] = ()
    """Its own node and then those of its host drivers, each with its device number."""

    @property
    def node(self) -> str:
        return self.numbers[0][0]


class Device(Struct, frozen=True, gc=False):
    id: str
    """The PCI address, the UUID of a mediated device, or a USB port."""
    pci_id: str | None = None
    """`vvvv:dddd`. A mediated device has its parent's, as it has its class and NUMA node."""
    subsystem: str | None = None
    pci_class: str = ""
    numa_node: int | None = None
    upstream: tuple[str, ...] = ()
    """The root complex, then each bridge down to the device."""
    slot: str | None = None
    serial: str | None = None
    """An NVMe drive's own, or else PCIe's. None while it is unknown, and empty if it has none."""
    inode: int = 0
    """Of its directory. Sysfs reuses none, so another one means that it has been away."""

    link: int | None = None
    """The inode of a drive's `driver` link, which is another after each bind."""
    resets_itself: bool = True
    """False only for one on VFIO that has no reset of its own function."""
    driver: str | None = None
    vfio: bool = False
    """Whether that driver hands the device to VFIO."""
    group: int | None = None
    cdev: str | None = None
    """Its node under /dev/vfio/devices, if that exists."""
    override: str | None = None
    """`driver_override`. Reading it can hang, so no scan does."""

    parent: str | None = None
    """The PF of a VF, or the parent of a mediated device."""
    parent_interfaces: tuple[str, ...] = ()
    vf_index: int | None = None
    has_vfs: bool = False
    mdev: MdevType | None = None
    has_mdev_types: bool = False
    """Whether its driver can make mediated devices of it."""
    vgpu_type: int | None = None
    vgpu_name: str | None = None

    fatal_errors: int = 0
    responds: bool | None = None
    """None where asking could wake the device."""
    problem: str | None = None
    """Why it could not be read. The other fields are then as last read, or else incomplete."""
    unresponsive: str | None = None
    """The card whose read has missed its deadline, if that is the problem."""
    kind: str = "vfio"
    usb: Usb | None = None

    @property
    def usb_id(self) -> str | None:
        return self.usb.model if self.usb else None

    @property
    def model(self) -> str | None:
        return self.pci_id or self.usb_id

    @property
    def is_described(self) -> bool:
        """Whether more than its links has ever been read."""
        return bool(self.model or self.mdev)

    @property
    def is_passed(self) -> bool:
        """Whether a pod could open it on the driver that it has."""
        return self.vfio or self.kind != "vfio"

    @property
    def is_bridge(self) -> bool:
        return self.pci_class.startswith(("0600", "0604", "0607", "0609"))

    @property
    def is_network(self) -> bool:
        return self.pci_class.startswith("02") and not self.mdev

    @property
    def is_storage(self) -> bool:
        return self.usb.has_storage if self.usb else self.pci_class.startswith(_STORAGE)

    @property
    def is_nvme(self) -> bool:
        return self.pci_class.startswith("0108") and not self.mdev

    @property
    def path(self) -> str | None:
        """Its place: slots and functions from the root, which outlast a renumbering of buses."""
        if self.usb:
            return self.usb.place
        if self.mdev or not self.upstream:
            return None
        steps = (*self.upstream, self.parent or self.id)
        own = "/".join(step if step.startswith("pci") else step[-4:] for step in steps)
        return f"{own}/virtfn{self.vf_index}" if self.parent else own

    @property
    def makes_vgpus(self) -> bool:
        """A VF that serves VMs through its vendor's driver, and so has to stay on it."""
        return self.vgpu_type is not None or (self.has_mdev_types and self.parent is not None)

    def same_card(self, other: "Device") -> bool:
        """On bus 0, the functions of one slot are the chipset's, and share nothing else."""
        slot = names.slot_of(self.id)
        return self.id == other.id or (slot == names.slot_of(other.id) and ":00:" not in slot)


class Group(Struct, frozen=True, gc=False):
    number: int
    members: tuple[str, ...]
    """Lowest first. They need not be PCI devices."""
    node: str | None = None
    """Its node under /dev/vfio, if that exists."""

    @property
    def no_iommu(self) -> bool:
        # Not the group's `name`: a mediated device's group is called vfio-noiommu too.
        return self.node is not None and "noiommu" in self.node


class IsolationUnit(Struct, frozen=True, gc=False):
    """What one pod owns at a time: whoever opens one member reaches them all."""

    key: int | str
    members: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    control_nodes: tuple[str, ...] = ()
    """Needed beside those, and shared by all units. They open nothing alone."""
    inodes: tuple[int, ...] = ()
    """The members', so that it differs from the unit that was there before a swap."""
    numbers: tuple[tuple[str, int], ...] = ()
    """Nodes that reach it and that we need not have, each with its device number."""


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
