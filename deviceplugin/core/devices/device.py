"""What the host has. PCI functions, VFs, vGPUs and mediated devices differ only in these fields."""

from msgspec import Struct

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
