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
from deviceplugin.provision.vfio import serials, uapi
from deviceplugin.provision.vfio.opening import OpenDevice, as_own_command

_BARS = range(uapi.VFIO_PCI_BAR0_REGION_INDEX, uapi.VFIO_PCI_BAR5_REGION_INDEX + 1)
_INTERRUPT_KINDS = {
    uapi.VFIO_PCI_MSIX_IRQ_INDEX: "MSI-X",
    uapi.VFIO_PCI_MSI_IRQ_INDEX: "MSI",
    uapi.VFIO_PCI_INTX_IRQ_INDEX: "INTx",
}
"""The kinds of interrupt, in the order in which they are tried."""
_NO_ANSWER = b"\xff" * 12
"""How the config space begins, from the vendor to the class, if the device is off the bus."""


def run(
    settings: Settings, address: str, interface: Interface | None, tell: Callable[[str], None]
) -> None:
    """Tells each step that has worked, and raises Refused with the one that has not."""
    before = facts.look(settings)
    _testable_device(address, before)
    units = kinds.units_of([address], before.state.inventory)
    with change(settings, units, by="selftest", takes={}) as host:
        device = _testable_device(address, host)
        resource = host.state.config.resource_for(device) or Resource("")
        with as_own_command(), OpenDevice(settings.machine, device, host, tell) as opened:
            opened.open(interface or resource.interface)
            _read_config_space(opened, address)
            if not device.parent:
                serial = serials.read_and_note(settings, device, host, opened)
                if serial:
                    tell(f"read the serial ({serial})")
            _map_bars(opened, partial(_why_bar_is_taken, device, host))
            _set_up_interrupt(opened)


def _testable_device(address: str, host: HostFacts) -> Device:
    """The device at that address. Raises Refused if it cannot be tested, or somebody has it."""
    inventory = host.state.inventory
    if not (device := inventory.devices.get(address)):
        raise Refused(host.why_missing(address))
    if device.usb:
        problem = f"{address} is a USB device, and only VFIO devices have a test"
        remedy = f"{reasons.run('doctor')}, which checks it without opening it"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    if reason := vfio.why_not_passable(device, inventory):
        raise Refused(reason)
    # A pod at the gate may be waiting for this very drive's serial, so it is no obstacle.
    is_awaited = device.is_nvme and device.serial is None
    obstacles = list(host.why_held_past_gate(device) if is_awaited else host.why_held(device))
    if obstacles:
        raise Refused(*obstacles)
    return device


def _read_config_space(opened: OpenDevice, address: str) -> None:
    with opened.step("read the config space"):
        if opened.read(uapi.VFIO_PCI_CONFIG_REGION_INDEX, 0, len(_NO_ANSWER)) == _NO_ANSWER:
            fault = Fault(FaultKind.OFF_THE_BUS, boot_id="", seen_at=0)
            raise Refused(reasons.on_hold(fault.hold(address)))


def _map_bars(opened: OpenDevice, why_busy: Callable[[], Reason]) -> None:
    """Maps and unmaps the first page of each BAR that can be mapped."""
    for bar in _BARS:
        with opened.step(f"look up BAR {bar}", quiet=True):
            region = opened.region(bar)
        if region.size and region.flags & uapi.VFIO_REGION_INFO_FLAG_MMAP:
            with opened.step(f"map BAR {bar}", {errno.EBUSY: why_busy}):
                mmap.mmap(opened.descriptor, mmap.PAGESIZE, offset=region.offset).close()


def _why_bar_is_taken(device: Device, host: HostFacts) -> Reason:
    if name := host.platform.framebuffers.get(device.id):
        return devicereasons.framebuffer(device.id, name)
    problem = "a driver on the host is using the device's memory"
    remedy = f"unload the driver that the node's /proc/iomem lists under {device.id}"
    return Reason(Cause.IN_USE, problem, remedy)


def _set_up_interrupt(opened: OpenDevice) -> None:
    """Sets up one interrupt, of the first kind that the device has."""
    for index, name in _INTERRUPT_KINDS.items():
        with opened.step(f"look up {name}", quiet=True):
            count = _count_interrupts(opened.descriptor, index)
        if count:
            with opened.step(f"set up an interrupt ({name})"):
                _turn_interrupt_on_and_off(opened, index)
            return


def _count_interrupts(descriptor: int, index: int) -> int:
    """How many interrupts the device has of the kind `index`."""
    device_info = uapi.VfioDeviceInfo()
    uapi.ioctl(descriptor, uapi.VFIO_DEVICE_GET_INFO, device_info)
    if index >= device_info.num_irqs:
        return 0
    irq_info = uapi.VfioIrqInfo(index=index)
    try:
        uapi.ioctl(descriptor, uapi.VFIO_DEVICE_GET_IRQ_INFO, irq_info)
    except OSError as error:
        if error.errno == errno.EINVAL:  # how an mdev's driver may say that it has none of a kind
            return 0
        raise
    return int(irq_info.count)


def _turn_interrupt_on_and_off(opened: OpenDevice, index: int) -> None:
    eventfd = os.eventfd(0)
    opened.callback(os.close, eventfd)
    turn_on = uapi.VfioIrqSetWithEventfd(
        flags=uapi.VFIO_IRQ_SET_ACTION_TRIGGER | uapi.VFIO_IRQ_SET_DATA_EVENTFD,
        index=index,
        count=1,
        data=eventfd,
    )
    uapi.ioctl(opened.descriptor, uapi.VFIO_DEVICE_SET_IRQS, turn_on)
    turn_off = uapi.VfioIrqSet(
        flags=uapi.VFIO_IRQ_SET_ACTION_TRIGGER | uapi.VFIO_IRQ_SET_DATA_NONE, index=index, count=0
    )
    uapi.ioctl(opened.descriptor, uapi.VFIO_DEVICE_SET_IRQS, turn_off)
