"""Opens a device as QEMU would, and so asks the kernel what `doctor` can only infer."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from deviceplugin.core import names, reasons, units, vfio
from deviceplugin.core.devices import CONTROL_NODE, IOMMUFD_NODE, Device
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.resources import Interface, Resource
from deviceplugin.core.usage import Fault, FaultKind
from deviceplugin.host.paths import Paths
from deviceplugin.node import facts
from deviceplugin.node.settings import Settings
from deviceplugin.provision.change import change

# From linux/vfio.h and linux/iommufd.h.
_SET_IOMMU, _GROUP_GET_STATUS, _GROUP_SET_CONTAINER = 0x3B66, 0x3B67, 0x3B68
_GROUP_GET_DEVICE_FD, _DEVICE_GET_INFO, _GET_REGION_INFO = 0x3B6A, 0x3B6B, 0x3B6C
_GET_IRQ_INFO, _SET_IRQS, _IOMMU_MAP_DMA = 0x3B6D, 0x3B6E, 0x3B71
_BIND_IOMMUFD, _ATTACH_IOMMUFD_PT, _IOAS_ALLOC, _IOAS_MAP = 0x3B76, 0x3B77, 0x3B81, 0x3B85
_TYPE1V2_IOMMU, _GROUP_VIABLE, _REGION_MMAP, _CONFIG_REGION = 3, 1, 4, 7
_DMA_READ_WRITE, _IOAS_READ_WRITE = 3, 6
_TRIGGER_NONE, _TRIGGER_EVENTFD = 0x21, 0x24
_BARS = range(6)
_INTERRUPTS = {2: "MSI-X", 1: "MSI", 0: "INTx"}
_IOVA = 1 << 24


def run(
    settings: Settings, address: str, interface: Interface | None, tell: Callable[[str], None]
) -> None:
    """Tells each step that has worked, and raises Refused with the one that has not."""
    paths, host = settings.machine, facts.look(settings)
    _check(address, host)
    touched = units.of_all([address], host.state.inventory)
    with change(settings, touched, "selftest", {}) as host, ExitStack() as opened:
        device = _check(address, host)
        with open("/proc/self/comm", "w") as own_name:
            own_name.write(names.SELFTEST)  # so that `serve` does not withhold the device over us
        resource = host.state.config.resource_for(device) or Resource("")
        _Trial(paths, device, host, opened, tell).run(interface or resource.interface)


def _check(address: str, host: HostFacts) -> Device:
    inventory = host.state.inventory
    if not (device := inventory.devices.get(address)):
        raise Refused(reasons.no_such_device(address))
    if reason := vfio.why_not_passable(device, inventory):
        raise Refused(reason)
    if (group := inventory.group_of(device)) and group.no_iommu:
        raise Refused(reasons.unprotected(device))
    if held := list(host.why_held(device)):
        raise Refused(*held)
    return device


def _ioctl(descriptor: int, request: int, layout: str, *fields: int) -> tuple[int, ...]:
    """Each of these structures begins with its own size. Returns the other fields."""
    shape = struct.Struct("=I" + layout)
    buffer = bytearray(shape.pack(shape.size, *fields))
    fcntl.ioctl(descriptor, request, buffer)
    return shape.unpack(buffer)[1:]


def _count_interrupts(descriptor: int, index: int) -> int:
    try:
        return _ioctl(descriptor, _GET_IRQ_INFO, "III", 0, index, 0)[2]
    except OSError as error:
        if error.errno == errno.EINVAL:  # how an mdev's driver may say that it has none of a kind
            return 0
        raise


class _Trial:
    def __init__(
        self,
        paths: Paths,
        device: Device,
        host: HostFacts,
        opened: ExitStack,
        tell: Callable[[str], None],
    ) -> None:
        self._paths = paths
        self._device = device
        self._host = host
        self._opened = opened
        self._tell = tell
        self._page = mmap.mmap(-1, mmap.PAGESIZE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._page))

    def run(self, interface: Interface) -> None:
        device, group = self._device, self._host.state.inventory.group_of(self._device)
        if group and group.node and interface is not Interface.CDEV:
            descriptor = self._through_group(group.node)
        elif device.cdev and interface is not Interface.GROUP:
            descriptor = self._through_cdev(device.cdev)
        elif interface is Interface.CDEV:
            raise Refused(reasons.no_cdev(device))
        else:
            raise Refused(reasons.no_node(device, f"/dev/vfio/{device.group}"))
        with self._step("read the config space"):
            _, _, irqs = _ioctl(descriptor, _DEVICE_GET_INFO, "III", 0, 0, 0)
            offset = _ioctl(descriptor, _GET_REGION_INFO, "IIIQQ", 0, _CONFIG_REGION, 0, 0, 0)[4]
            if os.pread(descriptor, 12, offset) == b"\xff" * 12:
                raise Refused(reasons.on_hold(Fault(FaultKind.OFF_THE_BUS, "", 0).hold(device.id)))
        self._map_regions(descriptor)
        self._arm_interrupt(descriptor, irqs)

    def _through_group(self, node: str) -> int:
        container, group = self._open(CONTROL_NODE), self._open(node)
        with self._step("check that the group is viable"):
            if not _ioctl(group, _GROUP_GET_STATUS, "I", 0)[0] & _GROUP_VIABLE:
                raise Refused(self._why_blocked())
        with self._step("attach the IOMMU", EPERM=self._why_no_iommu):
            fcntl.ioctl(group, _GROUP_SET_CONTAINER, struct.pack("i", container))
            fcntl.ioctl(container, _SET_IOMMU, _TYPE1V2_IOMMU)
        with self._step("map a page for DMA", ENOMEM=_locked_memory):
            _ioctl(
                container,
                _IOMMU_MAP_DMA,
                "IQQQ",
                _DMA_READ_WRITE,
                self._address,
                _IOVA,
                mmap.PAGESIZE,
            )
        with self._step("open the device"):
            name = bytearray(self._device.id.encode() + b"\0")
            descriptor: int = fcntl.ioctl(group, _GROUP_GET_DEVICE_FD, name)
            self._opened.callback(os.close, descriptor)
        return descriptor

    def _through_cdev(self, node: str) -> int:
        iommufd, descriptor = self._open(IOMMUFD_NODE), self._open(node)
        with self._step("bind the device to iommufd", EPERM=self._why_no_iommu):
            _ioctl(descriptor, _BIND_IOMMUFD, "IiI", 0, iommufd, 0)
        with self._step("attach the IOMMU", EPERM=self._why_no_iommu):
            _, space = _ioctl(iommufd, _IOAS_ALLOC, "II", 0, 0)
            _ioctl(descriptor, _ATTACH_IOMMUFD_PT, "II", 0, space)
        with self._step("map a page for DMA", ENOMEM=_locked_memory):
            _ioctl(
                iommufd,
                _IOAS_MAP,
                "IIIQQQ",
                _IOAS_READ_WRITE,
                space,
                0,
                self._address,
                mmap.PAGESIZE,
                0,
            )
        return descriptor

    def _map_regions(self, descriptor: int) -> None:
        for bar in _BARS:
            with self._step(f"look up BAR {bar}", quiet=True):
                flags, _, _, size, offset = _ioctl(
                    descriptor, _GET_REGION_INFO, "IIIQQ", 0, bar, 0, 0, 0
                )
            if size and flags & _REGION_MMAP:
                with self._step(f"map BAR {bar}", EBUSY=self._why_bar_is_taken):
                    mmap.mmap(descriptor, mmap.PAGESIZE, offset=offset).close()

    def _arm_interrupt(self, descriptor: int, kinds: int) -> None:
        for index, name in _INTERRUPTS.items():
            with self._step(f"look up {name}", quiet=True):
                count = index < kinds and _count_interrupts(descriptor, index)
            if count:
                with self._step(f"set up an interrupt ({name})"):
                    self._opened.callback(os.close, signal := os.eventfd(0))
                    _ioctl(descriptor, _SET_IRQS, "IIIIi", _TRIGGER_EVENTFD, index, 0, 1, signal)
                    _ioctl(descriptor, _SET_IRQS, "IIII", _TRIGGER_NONE, index, 0, 0)
                return

    def _open(self, node: str) -> int:
        with self._step(f"open {node}", EPERM=_rights, EACCES=_rights):
            descriptor = os.open(self._paths.host(node), os.O_RDWR)
        self._opened.callback(os.close, descriptor)
        return descriptor

    @contextmanager
    def _step(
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
            return reasons.blocked(self._device, blockers)
        return Reason(
            Cause.BLOCKED, "a member of its group is on a host driver", "see `list --tree`"
        )

    def _why_no_iommu(self) -> Reason:
        if any(map(vfio.blocks_group, self._host.state.inventory.members(self._device))):
            return self._why_blocked()
        if self._host.details(self._device).has_rmrr and self._host.platform.remaps_interrupts:
            problem = "the firmware reserves memory for its group (RMRR)"
            return Reason(Cause.UNSUPPORTED, problem, "update the firmware, or try another slot")
        return reasons.no_interrupt_remapping()

    def _why_bar_is_taken(self) -> Reason:
        if name := self._host.platform.framebuffers.get(self._device.id):
            return reasons.framebuffer(self._device.id, name)
        return Reason(
            Cause.IN_USE, "a driver on the host is using the device's memory", "see /proc/iomem"
        )


def _rights() -> Reason:
    return Reason(Cause.UNREADABLE, "we may not", "run as root on the node, or in a privileged pod")


def _locked_memory() -> Reason:
    problem = "this process may lock no more memory"
    return Reason(Cause.UNSUPPORTED, problem, "raise `ulimit -l`, or add the capability IPC_LOCK")
