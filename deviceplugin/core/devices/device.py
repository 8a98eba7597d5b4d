"""A device, its IOMMU group, and the unit that one pod owns.

PCI functions, VFs, vGPUs, mediated devices and USB devices are all a `Device`, and differ only in
its fields. `host/devices/` reads them from sysfs.
"""

from msgspec import Struct

from deviceplugin.core import names

CONTROL_NODE = "/dev/vfio/vfio"
IOMMUFD_NODE = "/dev/iommu"

# The beginnings of PCI class codes.
STORAGE_CLASSES = ("01", "0c04")  # mass storage, Fibre Channel
_NVME_CLASS = "0108"
_NETWORK_CLASS = "02"
_BRIDGE_CLASSES = ("0600", "0604", "0607", "0609")  # host, PCI, CardBus, semi-transparent PCI
_NVSWITCH_CLASS = "0680"  # a bridge of the class "other"
_NVIDIA = "10de:"

_SLOT_AND_FUNCTION = slice(-len("00.0"), None)
"""The end of a PCI address, which leaves out the domain and the bus."""


class MdevType(Struct, frozen=True):
    """A type of mediated device, as its parent lists it under `mdev_supported_types`."""

    directory: str
    name: str | None = None
    device_api: str | None = None


class Usb(Struct, frozen=True):
    """The facts that only a USB device has."""

    model: str
    """The vendor and the product, as `vvvv:pppp`."""
    bus: int
    number: int
    """The device's `devnum` on its bus. It changes with each replug, and is reused in time."""
    place: str
    """The controller's path and the ports below it, which outlast a renumbering of USB buses."""
    plug: str
    """A token that is new each time that the device is plugged in."""
    controller: str | None = None
    """The PCI address of the USB controller."""
    is_hub: bool = False
    has_storage: bool = False
    product: str | None = None
    host_use: str | None = None
    """What the host does with the device's disks or network interfaces, in words, if anything."""
    is_use_in_doubt: bool = False
    """Whether `host_use` only says what could not be checked, which counts as a use."""
    volumes: tuple[str, ...] = ()
    """The LVM volumes and RAID arrays that are active on its disks, the topmost first."""
    is_keyboard: bool = False
    """Whether the device can type on the host's console, as a security key can too."""
    unauthorized: str | None = None
    """The sysfs name of the device, or of one of its interfaces, if the kernel blocks that."""
    numbers: tuple[tuple[str, int], ...] = ()
    """The device's own node and then its host drivers' nodes, each with its device number."""

    @property
    def node(self) -> str:
        """The device's own node, under /dev/bus/usb."""
        path, _ = self.numbers[0]
        return path


class Device(Struct, frozen=True, gc=False):
    """One device, as one look has found it."""

    id: str
    """The PCI address, the UUID of a mediated device, or a USB port."""
    pci_id: str | None = None
    """The vendor and device, as `vvvv:dddd`. An mdev has its parent's ID, class and NUMA node."""
    subsystem: str | None = None
    pci_class: str = ""
    numa_node: int | None = None
    upstream: tuple[str, ...] = ()
    """The root complex, then each bridge down to the device."""
    slot: str | None = None
    """The name of the physical slot, as in /sys/bus/pci/slots."""
    serial: str | None = None
    """The NVMe, USB or PCIe serial. None while it is unknown, and empty if the device has none."""
    inode: int = 0
    """The inode of the device's directory. Sysfs reuses none, so a new one means it was away."""

    link: int | None = None
    """The inode of the `driver` link of a drive on VFIO. Each bind makes a new one."""
    resets_itself: bool = True
    """False only for a device on VFIO that has no reset of its own function."""
    driver: str | None = None
    vfio: bool = False
    """Whether that driver hands the device to VFIO."""
    group: int | None = None
    cdev: str | None = None
    """The device's node under /dev/vfio/devices, if that exists."""
    override: str | None = None
    """The device's `driver_override`. Reading it can hang, so no scan does."""

    parent: str | None = None
    """The PF of a VF, or the parent of a mediated device."""
    parent_interfaces: tuple[str, ...] = ()
    """The names of the PF's network interfaces."""
    vf_index: int | None = None
    has_vfs: bool = False
    mdev: MdevType | None = None
    has_mdev_types: bool = False
    """Whether the device's driver can make mediated devices of it."""
    vgpu_type: int | None = None
    """The number of a VF's vGPU profile. 0 if it has none yet, and None if it cannot have one."""
    vgpu_name: str | None = None

    fatal_errors: int = 0
    """The kernel's count of the device's fatal PCIe errors (AER)."""
    responds: bool | None = None
    """Whether the device answers a read of its config space. None where asking could wake it."""
    problem: str | None = None
    """Why the device could not be read. The other fields are then as last read, or incomplete."""
    unresponsive: str | None = None
    """The card whose read has missed its deadline, if that is the problem."""
    kind: str = "vfio"
    """`vfio` or `usb`. `core/offers/kinds.py` has the rules of each kind."""
    usb: Usb | None = None

    @property
    def usb_id(self) -> str | None:
        return self.usb.model if self.usb else None

    @property
    def model(self) -> str | None:
        return self.pci_id or self.usb_id

    @property
    def is_described(self) -> bool:
        """Whether the device's attributes have ever been read, and not just its sysfs links."""
        return bool(self.model or self.mdev)

    @property
    def can_be_opened(self) -> bool:
        """Whether a pod could open the device on the driver that it has."""
        return self.vfio or self.kind != "vfio"

    @property
    def is_bridge(self) -> bool:
        return self.pci_class.startswith(_BRIDGE_CLASSES)

    @property
    def is_network(self) -> bool:
        return self.pci_class.startswith(_NETWORK_CLASS) and not self.mdev

    @property
    def is_storage(self) -> bool:
        return self.usb.has_storage if self.usb else self.pci_class.startswith(STORAGE_CLASSES)

    @property
    def is_nvme(self) -> bool:
        return self.pci_class.startswith(_NVME_CLASS) and not self.mdev

    @property
    def is_nvswitch(self) -> bool:
        """Whether this is an NVSwitch. NVIDIA's old chipsets have that class too, but on bus 0."""
        is_nvidias = (self.pci_id or "").startswith(_NVIDIA)
        return is_nvidias and self.pci_class.startswith(_NVSWITCH_CLASS) and ":00:" not in self.id

    @property
    def path(self) -> str | None:
        """The device's place, such as `pci0000:00/01.1/00.0`. A mediated device has none.

        It names only slots and functions from the root down, so it outlasts a renumbering of buses.
        """
        if self.usb:
            return self.usb.place
        if self.mdev or not self.upstream:
            return None
        steps = (*self.upstream, self.parent or self.id)
        # A root complex, such as pci0000:00, keeps its whole name.
        path = "/".join(
            step if step.startswith("pci") else step[_SLOT_AND_FUNCTION] for step in steps
        )
        return f"{path}/virtfn{self.vf_index}" if self.parent else path

    @property
    def makes_vgpus(self) -> bool:
        """Whether this is a VF that serves VMs through its vendor's driver, and must stay on it."""
        return self.vgpu_type is not None or (self.has_mdev_types and self.parent is not None)

    def same_card(self, other: "Device") -> bool:
        """Whether the two are functions of one card.

        On bus 0, the functions of one slot are the chipset's, and share nothing else. The
        NVSwitches of one IOMMU group count as one card, since they only work together.
        """
        if self.id == other.id:
            return True
        if self.is_nvswitch and other.is_nvswitch:
            return self.group is not None and self.group == other.group
        slot = names.slot_of(self.id)
        is_on_bus_0 = ":00:" in slot
        return slot == names.slot_of(other.id) and not is_on_bus_0


class Group(Struct, frozen=True, gc=False):
    """An IOMMU group."""

    number: int
    members: tuple[str, ...]
    """The members' IDs, lowest first. They need not be PCI devices."""
    node: str | None = None
    """The group's node under /dev/vfio, if that exists."""

    @property
    def no_iommu(self) -> bool:
        """Whether the group is in VFIO's no-IOMMU mode, which isolates nothing."""
        # Not the group's `name`: a mediated device's group is called vfio-noiommu too.
        return self.node is not None and "noiommu" in self.node


class IsolationUnit(Struct, frozen=True, gc=False):
    """What one pod owns at a time: whoever opens one member reaches them all."""

    key: int | str
    """The number of the IOMMU group, or the ID of a device that is a unit by itself."""
    members: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    """The device nodes that open the unit."""
    control_nodes: tuple[str, ...] = ()
    """The nodes needed beside `nodes`. All units share them, and they open nothing alone."""
    inodes: tuple[int, ...] = ()
    """The members' inodes, which make the unit differ from the one that was there before a swap."""
    numbers: tuple[tuple[str, int], ...] = ()
    """The nodes that reach the unit, each with its device number, since our /dev may lack them."""
