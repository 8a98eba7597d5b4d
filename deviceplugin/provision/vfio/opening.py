"""Opens a device as QEMU would, with memory for its DMA. Opening it resets it, as does closing."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from deviceplugin.core import names
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Interface
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.machine import Machine

# From linux/vfio.h and linux/iommufd.h.
_SET_IOMMU, _GROUP_GET_STATUS, _GROUP_SET_CONTAINER = 0x3B66, 0x3B67, 0x3B68
_GROUP_GET_DEVICE_FD, _GET_REGION_INFO, _IOMMU_MAP_DMA = 0x3B6A, 0x3B6C, 0x3B71
_BIND_IOMMUFD, _ATTACH_IOMMUFD_PT, _IOAS_ALLOC, _IOAS_MAP = 0x3B76, 0x3B77, 0x3B81, 0x3B85
_TYPE1V2_IOMMU, _GROUP_VIABLE, _DMA_READ_WRITE, _IOAS_READ_WRITE = 3, 1, 3, 6
CONFIG_REGION = 7
_IOVA, _MEMORY_BYTES = 1 << 24, 32 << 10
STAND_IN_BYTES = 1 << 20
"""A simulated device is one file: this much for its DMA, and then as much for each region."""


def ioctl(descriptor: int, request: int, layout: str, *fields: int) -> tuple[int, ...]:
    """Each of these structures begins with its own size. Returns the other fields."""
    shape = struct.Struct("=I" + layout)
    buffer = bytearray(shape.pack(shape.size, *fields))
    fcntl.ioctl(descriptor, request, buffer)
    return shape.unpack(buffer)[1:]


@contextmanager
def briefly() -> Iterator[None]:
    """Names this process so that `serve` neither withholds a device over it, nor takes it for the
    host's use of a drive. The name stays one of ours, since `serve` may read it a moment late."""
    own = Path("/proc/self/comm")
    own.write_text(names.SELFTEST)
    try:
        yield
    finally:
        own.write_text(names.PROGRAM)


class OpenDevice(ExitStack):
    def __init__(
        self,
        machine: Machine,
        device: Device,
        host: HostFacts,
        tell: Callable[[str], None] = lambda step: None,
    ) -> None:
        super().__init__()
        self._machine, self._device, self._host, self._tell = machine, device, host, tell
        self._stand_in = machine.stand_in(device.id)
        self._offsets: dict[int, int] = {}
        self.descriptor, self.iova = -1, _IOVA
        self.memory = mmap.mmap(-1, _MEMORY_BYTES)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def open(self, interface: Interface = Interface.AUTO) -> None:
        device, group = self._device, self._host.state.inventory.group_of(self._device)
        if group and group.no_iommu:
            raise Refused(devicereasons.unprotected(device))
        if self._stand_in:
            self.descriptor = os.open(self._stand_in, os.O_RDWR)
            self.callback(os.close, self.descriptor)
            self.memory = mmap.mmap(self.descriptor, _MEMORY_BYTES)
        elif group and group.node and interface is not Interface.CDEV:
            self.descriptor = self._through_group(group.node)
        elif device.cdev and interface is not Interface.GROUP:
            self.descriptor = self._through_cdev(device.cdev)
        elif interface is Interface.CDEV:
            raise Refused(devicereasons.no_cdev(device))
        else:
            raise Refused(devicereasons.no_node(device, f"/dev/vfio/{device.group}"))

    def region(self, index: int) -> tuple[int, int, int]:
        """Its flags, its size, and its offset in the descriptor."""
        if self._stand_in:
            return 0, STAND_IN_BYTES, STAND_IN_BYTES * (index + 1)
        flags, _, _, size, at = ioctl(self.descriptor, _GET_REGION_INFO, "IIIQQ", 0, index, 0, 0, 0)
        return flags, size, at

    def read(self, region: int, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, self._start(region) + offset)

    def write(self, region: int, offset: int, data: bytes) -> None:
        os.pwrite(self.descriptor, data, self._start(region) + offset)

    def _start(self, region: int) -> int:
        if region not in self._offsets:
            self._offsets[region] = self.region(region)[2]
        return self._offsets[region]

    def _through_group(self, node: str) -> int:
        container, group = self._open(CONTROL_NODE), self._open(node)
        with self.step("check that the group is viable"):
            if not ioctl(group, _GROUP_GET_STATUS, "I", 0)[0] & _GROUP_VIABLE:
                raise Refused(self._why_blocked())
        with self.step("attach the IOMMU", EPERM=self._why_no_iommu):
            fcntl.ioctl(group, _GROUP_SET_CONTAINER, struct.pack("i", container))
            fcntl.ioctl(container, _SET_IOMMU, _TYPE1V2_IOMMU)
        with self.step("map a page for DMA", ENOMEM=_locked_memory):
            ioctl(
                container,
                _IOMMU_MAP_DMA,
                "IQQQ",
                _DMA_READ_WRITE,
                self._address,
                _IOVA,
                len(self.memory),
            )
        with self.step("open the device"):
            name = bytearray(self._device.id.encode() + b"\0")
            descriptor: int = fcntl.ioctl(group, _GROUP_GET_DEVICE_FD, name)
            self.callback(os.close, descriptor)
        return descriptor

    def _through_cdev(self, node: str) -> int:
        iommufd, descriptor = self._open(IOMMUFD_NODE), self._open(node)
        with self.step("bind the device to iommufd", EPERM=self._why_no_iommu):
            ioctl(descriptor, _BIND_IOMMUFD, "IiI", 0, iommufd, 0)
        with self.step("attach the IOMMU", EPERM=self._why_no_iommu):
            _, space = ioctl(iommufd, _IOAS_ALLOC, "II", 0, 0)
            ioctl(descriptor, _ATTACH_IOMMUFD_PT, "II", 0, space)
        with self.step("map a page for DMA", ENOMEM=_locked_memory):
            *_, self.iova = ioctl(
                iommufd,
                _IOAS_MAP,
                "IIIQQQ",
                _IOAS_READ_WRITE,
                space,
                0,
                self._address,
                len(self.memory),
                0,
            )
        return descriptor

    def _open(self, node: str) -> int:
        with self.step(f"open {node}", EPERM=_rights, EACCES=_rights):
            descriptor = os.open(self._machine.host(node), os.O_RDWR)
        self.callback(os.close, descriptor)
        return descriptor

    @contextmanager
    def step(
        self, what: str, quiet: bool = False, **explain: Callable[[], Reason]
    ) -> Iterator[None]:
        """`explain` has the likely cause of each error, by that error's name."""
        try:
            yield
        except Refused as refusal:
            why = refusal.reasons[0]
            raise Refused(Reason(why.cause, f"cannot {what}: {why.problem}", why.remedy)) from None
        except OSError as error:
            why = Reason(Cause.FAULT, "the kernel gives no further reason", "see `dmesg`")
            why = explain.get(errno.errorcode.get(error.errno or 0, ""), lambda: why)()
            problem = f"cannot {what} ({error.strerror}): {why.problem}"
            raise Refused(Reason(why.cause, problem, why.remedy)) from error
        if not quiet:
            self._tell(what)

    def _why_blocked(self) -> Reason:
        members = self._host.state.inventory.members(self._device)
        if blockers := list(filter(vfio.blocks_group, members)):
            return devicereasons.blocked(self._device, blockers)
        return Reason(
            Cause.BLOCKED, "a member of its group is on a host driver", "see `list --tree`"
        )

    def _why_no_iommu(self) -> Reason:
        if any(map(vfio.blocks_group, self._host.state.inventory.members(self._device))):
            return self._why_blocked()
        if self._host.details(self._device).has_rmrr and self._host.platform.remaps_interrupts:
            problem = "the firmware reserves memory for its group (RMRR)"
            return Reason(Cause.UNSUPPORTED, problem, "update the firmware, or try another slot")
        return devicereasons.no_interrupt_remapping()


def _rights() -> Reason:
    remedy = "run as root" if os.geteuid() else "run it on the node, or in a privileged pod"
    return Reason(Cause.UNREADABLE, "we may not", remedy)


def _locked_memory() -> Reason:
    problem = "this process may lock no more memory"
    return Reason(Cause.UNSUPPORTED, problem, "raise `ulimit -l`, or add the capability IPC_LOCK")
