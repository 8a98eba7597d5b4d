"""Opens a device as QEMU would, with memory for its DMA. Opening it resets it, as does closing.

The kernel has two ways in. The older one puts the device's IOMMU group into a container, and asks
the group for the device. The newer one opens the device's own node, its cdev, and binds that to
iommufd. Both end with a descriptor, in which each of the device's regions (its BARs and its config
space) has an offset, and with some of our memory mapped at an I/O virtual address (IOVA).

Each step has a name, so that a failure says which step has failed, and what the likely cause is.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from deviceplugin.core import names
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.selection.resources import Interface
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.machine import Machine
from deviceplugin.provision.vfio import uapi

_IOVA = 1 << 24
"""Where the device sees our memory, if it is opened through its group."""
_LEAST_MEMORY_BYTES = 32 * 1024
STAND_IN_BYTES = 1 << 20
"""A simulated device is one file: this much for its DMA, and then as much for each region."""


@contextmanager
def as_own_command() -> Iterator[None]:
    """Gives this process a name by which `serve` knows it for one of our own commands.

    `serve` then neither withholds the device, nor concludes that the host has used a drive.
    The name that follows is one of ours too, since `serve` may read it a moment late.
    """
    process_name = Path("/proc/self/comm")
    process_name.write_text(names.SELFTEST)
    try:
        yield
    finally:
        process_name.write_text(names.PROGRAM)


class OpenDevice(ExitStack):
    """A device that `open()` opens, and that the end of the `with` block closes."""

    def __init__(
        self,
        machine: Machine,
        device: Device,
        host: HostFacts,
        tell: Callable[[str], None] = lambda step: None,
    ) -> None:
        """`tell` is called with the name of each step that has worked."""
        super().__init__()
        self._machine = machine
        self._device = device
        self.address = device.id
        self.pci_id = device.pci_id
        self._host = host
        self._tell = tell
        self._stand_in = machine.simulated_registers(device.id)
        self._region_offsets: dict[int, int] = {}
        self.descriptor = -1
        # VFIO maps only whole pages, and some arm64 kernels have pages of 64 KiB.
        self.memory = mmap.mmap(-1, max(_LEAST_MEMORY_BYTES, mmap.PAGESIZE))
        """The memory that the device can read and write."""
        self.iova = _IOVA
        """The address under which the device reaches `memory`."""
        self._memory_address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def open(self, interface: Interface = Interface.AUTO) -> None:
        """Opens the device. Where both ways in are there and allowed, it takes the group."""
        device = self._device
        group = self._host.state.inventory.group_of(device)
        if group and group.no_iommu:
            raise Refused(devicereasons.unprotected(device))
        if self._stand_in:
            self.descriptor = os.open(self._stand_in, os.O_RDWR)
            self.callback(os.close, self.descriptor)
            self.memory = mmap.mmap(self.descriptor, len(self.memory))
        elif group and group.node and interface is not Interface.CDEV:
            self.descriptor = self._through_group(group.node)
        elif device.cdev and interface is not Interface.GROUP:
            self.descriptor = self._through_cdev(device.cdev)
        elif interface is Interface.CDEV:
            raise Refused(devicereasons.no_cdev(device))
        else:
            raise Refused(devicereasons.no_node(device, f"/dev/vfio/{device.group}"))

    def region(self, index: int) -> uapi.VfioRegionInfo:
        """A region's flags, its size, and its offset in the descriptor."""
        if self._stand_in:
            return uapi.VfioRegionInfo(size=STAND_IN_BYTES, offset=STAND_IN_BYTES * (index + 1))
        info = uapi.VfioRegionInfo(index=index)
        uapi.ioctl(self.descriptor, uapi.VFIO_DEVICE_GET_REGION_INFO, info)
        return info

    def read(self, region: int, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, self._start_of(region) + offset)

    def write(self, region: int, offset: int, data: bytes) -> None:
        os.pwrite(self.descriptor, data, self._start_of(region) + offset)

    def _start_of(self, region: int) -> int:
        if region not in self._region_offsets:
            self._region_offsets[region] = self.region(region).offset
        return self._region_offsets[region]

    def _through_group(self, node: str) -> int:
        """Opens the device by way of its group's node, and returns the device's descriptor."""
        container = self._open_node(CONTROL_NODE)
        group = self._open_node(node)
        with self.step("check that the group is viable"):
            status = uapi.VfioGroupStatus()
            uapi.ioctl(group, uapi.VFIO_GROUP_GET_STATUS, status)
            if not status.flags & uapi.VFIO_GROUP_FLAGS_VIABLE:
                raise Refused(self._why_blocked())
        with self.step("attach the IOMMU", {errno.EPERM: self._why_no_iommu}):
            fcntl.ioctl(group, uapi.VFIO_GROUP_SET_CONTAINER, struct.pack("i", container))
            fcntl.ioctl(container, uapi.VFIO_SET_IOMMU, uapi.VFIO_TYPE1V2_IOMMU)
        with self.step("map a page for DMA", {errno.ENOMEM: _no_lockable_memory}):
            mapping = uapi.VfioIommuType1DmaMap(
                flags=uapi.VFIO_DMA_MAP_FLAG_READ | uapi.VFIO_DMA_MAP_FLAG_WRITE,
                vaddr=self._memory_address,
                iova=_IOVA,
                size=len(self.memory),
            )
            uapi.ioctl(container, uapi.VFIO_IOMMU_MAP_DMA, mapping)
        with self.step("open the device"):
            # Python returns the ioctl's own result only if the argument is mutable.
            name = bytearray(self._device.id.encode() + b"\0")
            descriptor: int = fcntl.ioctl(group, uapi.VFIO_GROUP_GET_DEVICE_FD, name)
            self.callback(os.close, descriptor)
        return descriptor

    def _through_cdev(self, node: str) -> int:
        """Opens the device by way of its own node and iommufd, and returns its descriptor."""
        iommufd = self._open_node(IOMMUFD_NODE)
        descriptor = self._open_node(node)
        with self.step("bind the device to iommufd", {errno.EPERM: self._why_no_iommu}):
            binding = uapi.VfioDeviceBindIommufd(iommufd=iommufd)
            uapi.ioctl(descriptor, uapi.VFIO_DEVICE_BIND_IOMMUFD, binding)
        with self.step("attach the IOMMU", {errno.EPERM: self._why_no_iommu}):
            address_space = uapi.IommuIoasAlloc()
            uapi.ioctl(iommufd, uapi.IOMMU_IOAS_ALLOC, address_space)
            attachment = uapi.VfioDeviceAttachIommufdPt(pt_id=address_space.out_ioas_id)
            uapi.ioctl(descriptor, uapi.VFIO_DEVICE_ATTACH_IOMMUFD_PT, attachment)
        with self.step("map a page for DMA", {errno.ENOMEM: _no_lockable_memory}):
            mapping = uapi.IommuIoasMap(
                flags=uapi.IOMMU_IOAS_MAP_READABLE | uapi.IOMMU_IOAS_MAP_WRITEABLE,
                ioas_id=address_space.out_ioas_id,
                user_va=self._memory_address,
                length=len(self.memory),
            )
            uapi.ioctl(iommufd, uapi.IOMMU_IOAS_MAP, mapping)
            self.iova = mapping.iova
        return descriptor

    def _open_node(self, node: str) -> int:
        causes = {errno.EPERM: _no_rights, errno.EACCES: _no_rights, errno.EBUSY: _open_elsewhere}
        with self.step(f"open {node}", causes):
            descriptor = os.open(self._machine.host(node), os.O_RDWR)
        self.callback(os.close, descriptor)
        return descriptor

    @contextmanager
    def step(
        self, what: str, causes: Mapping[int, Callable[[], Reason]] = {}, *, quiet: bool = False
    ) -> Iterator[None]:
        """Turns a failure of the block into a refusal that begins "cannot `what`".

        `causes` gives the likely cause of each errno. A step that works is told, unless `quiet`.
        """
        try:
            yield
        except Refused as refusal:
            why = refusal.reasons[0]
            raise Refused(Reason(why.cause, f"cannot {what}: {why.problem}", why.remedy)) from None
        except OSError as error:
            explain = causes.get(error.errno or 0)
            why = explain() if explain else _unexplained()
            problem = f"cannot {what} ({error.strerror}): {why.problem}"
            raise Refused(Reason(why.cause, problem, why.remedy)) from error
        if not quiet:
            self._tell(what)

    def _blockers(self) -> list[Device]:
        """The members of the device's group that are on a host driver."""
        members = self._host.state.inventory.members(self._device)
        return [member for member in members if vfio.blocks_group(member)]

    def _why_blocked(self) -> Reason:
        if blockers := self._blockers():
            return devicereasons.blocked(self._device, blockers)
        problem = "a member of its group is on a host driver"
        remedy = (
            f"{run('list --all')}, and `bind` each device of group {self._device.group} that has "
            "another driver"
        )
        return Reason(Cause.BLOCKED, problem, remedy)

    def _why_no_iommu(self) -> Reason:
        """The likeliest of the three causes for which the kernel answers EPERM."""
        if self._blockers():
            return self._why_blocked()
        platform = self._host.platform
        if not (platform.remaps_interrupts or platform.allows_unsafe_interrupts):
            return devicereasons.no_interrupt_remapping()
        if self._host.details(self._device).has_rmrr:
            return devicereasons.reserved_memory(self._device)
        return _unexplained()


def _unexplained() -> Reason:
    remedy = "mend what the node's `dmesg` says of it, or else reboot the node; then try again"
    return Reason(Cause.FAULT, "the kernel gives no further reason", remedy)


def _no_rights() -> Reason:
    remedy = "run as root"
    if os.geteuid() == 0:  # so it is the container that may not
        remedy = "run it in our pod's container `prepare` (`prepare.watch: true`), or on the node"
    return Reason(Cause.UNREADABLE, "we may not", remedy)


def _open_elsewhere() -> Reason:
    remedy = (
        "stop the VM or the program that uses the device; "
        "with `handoffGuard: true`, `status` names it"
    )
    return Reason(Cause.IN_USE, "another process has it open", remedy)


def _no_lockable_memory() -> Reason:
    problem = "this process may lock no more memory"
    return Reason(Cause.UNSUPPORTED, problem, "raise `ulimit -l`, or add the capability IPC_LOCK")
