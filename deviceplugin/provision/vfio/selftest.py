"""Tries a device as QEMU would, and so asks the kernel what `doctor` can only infer."""

import errno
import mmap
import os
from collections.abc import Callable
from functools import partial

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.faults import Fault, FaultKind
from deviceplugin.core.offers import kinds, vfio
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Interface, Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.provision.change import change
from deviceplugin.provision.vfio import serials
from deviceplugin.provision.vfio.opening import CONFIG_REGION, OpenDevice, briefly, ioctl

# From linux/vfio.h.
_DEVICE_GET_INFO, _GET_IRQ_INFO, _SET_IRQS = 0x3B6B, 0x3B6D, 0x3B6E
_REGION_MMAP, _TRIGGER_NONE, _TRIGGER_EVENTFD = 4, 0x21, 0x24
_BARS = range(6)
_INTERRUPTS = {2: "MSI-X", 1: "MSI", 0: "INTx"}


def run(
    settings: Settings, address: str, interface: Interface | None, tell: Callable[[str], None]
) -> None:
    """Tells each step that has worked, and raises Refused with the one that has not."""
    _check(address, host := facts.look(settings))
    with change(settings, kinds.units_of([address], host.state.inventory), "selftest", {}) as host:
        device = _check(address, host)
        resource = host.state.config.resource_for(device) or Resource("")
        with briefly(), OpenDevice(settings.machine, device, host, tell) as opened:
            opened.open(interface or resource.interface)
            with opened.step("read the config space"):
                if opened.read(CONFIG_REGION, 0, 12) == b"\xff" * 12:
                    raise Refused(
                        reasons.on_hold(Fault(FaultKind.OFF_THE_BUS, "", 0).hold(address))
                    )
            if not device.parent and (serial := serials.note(settings, device, host, opened)):
                tell(f"read the serial ({serial})")
            _map_regions(opened, partial(_why_bar_is_taken, device, host))
            _arm_interrupt(opened)


def _check(address: str, host: HostFacts) -> Device:
    inventory = host.state.inventory
    if not (device := inventory.devices.get(address)):
        raise Refused(devicereasons.no_such_device(address))
    if device.usb:
        raise Refused(Reason(Cause.UNSUPPORTED, f"{address} is a USB device", "it has no test"))
    if reason := vfio.why_not_passable(device, inventory):
        raise Refused(reason)
    # A pod at the gate may be waiting for this very drive's serial.
    is_awaited = device.is_nvme and device.serial is None
    if held := list(host.why_in_use(device) if is_awaited else host.why_held(device)):
        raise Refused(*held)
    return device


def _map_regions(opened: OpenDevice, why_busy: Callable[[], Reason]) -> None:
    for bar in _BARS:
        with opened.step(f"look up BAR {bar}", quiet=True):
            flags, size, offset = opened.region(bar)
        if size and flags & _REGION_MMAP:
            with opened.step(f"map BAR {bar}", EBUSY=why_busy):
                mmap.mmap(opened.descriptor, mmap.PAGESIZE, offset=offset).close()


def _why_bar_is_taken(device: Device, host: HostFacts) -> Reason:
    if name := host.platform.framebuffers.get(device.id):
        return devicereasons.framebuffer(device.id, name)
    problem = "a driver on the host is using the device's memory"
    return Reason(Cause.IN_USE, problem, "see /proc/iomem")


def _arm_interrupt(opened: OpenDevice) -> None:
    descriptor = opened.descriptor
    for index, name in _INTERRUPTS.items():
        with opened.step(f"look up {name}", quiet=True):
            kinds = ioctl(descriptor, _DEVICE_GET_INFO, "III", 0, 0, 0)[2]
            count = index < kinds and _count_interrupts(descriptor, index)
        if count:
            with opened.step(f"set up an interrupt ({name})"):
                opened.callback(os.close, signal := os.eventfd(0))
                ioctl(descriptor, _SET_IRQS, "IIIIi", _TRIGGER_EVENTFD, index, 0, 1, signal)
                ioctl(descriptor, _SET_IRQS, "IIII", _TRIGGER_NONE, index, 0, 0)
            return


def _count_interrupts(descriptor: int, index: int) -> int:
    try:
        return ioctl(descriptor, _GET_IRQ_INFO, "III", 0, index, 0)[2]
    except OSError as error:
        if error.errno == errno.EINVAL:  # how an mdev's driver may say that it has none of a kind
            return 0
        raise
