"""Hardware faults: when one begins, and what ends it.

Only a device on VFIO, or the parent of one, gets a fault. There are three kinds:

- A fatal PCIe error begins when the kernel's count grows, on the device or on a port above it.
- A failed recovery begins with an event from the kernel, and ends with a successful recovery.
- A device is off the bus while its config space does not answer.

Any fault also ends with a reboot, with `quarantine --clear`, or when the device is gone. The first
two also end when the count of errors has fallen, since the device was then enumerated afresh.

After each look, `revise` gives the faults to store, and `counts` the counts of errors.
"""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_SERVE, Hold, HoldKind


class FaultKind(StrEnum):
    """What has gone wrong. The values are stored."""

    FATAL_ERROR = "fatal-error"
    FAILED_RECOVERY = "failed-recovery"
    OFF_THE_BUS = "off-the-bus"


class Fault(Struct, frozen=True, rename="camel"):
    """One device's fault, as the ledger stores it."""

    kind: FaultKind
    boot_id: str
    seen_at: float
    fatal_errors: int = 0
    """The count of errors on the device and the ports above it, when the fault began."""
    cleared: float | None = None
    """When the device was last cleared before the fault, or 0. None if 0.1.0 stored the fault."""

    def hold(self, device_id: str) -> Hold:
        """The hold that keeps the faulty device from new pods."""
        what = {
            FaultKind.FATAL_ERROR: "had a fatal PCIe error (AER)",
            FaultKind.FAILED_RECOVERY: "failed to recover from a PCIe error",
            FaultKind.OFF_THE_BUS: "has fallen off the bus",
        }[self.kind]
        return Hold(HoldKind.FAULT, device_id, what, BY_SERVE, self.seen_at)


class ErrorCounts(Struct, frozen=True, rename="camel"):
    """The counts of fatal PCIe errors at the last look, so that none is missed over a restart."""

    boot_id: str = ""
    by_device: Mapping[str, int] = {}
    """The count of each device that has had an error."""


# The kinds, from the one that ends most readily to the most lasting. A device keeps its most
# lasting fault, or that one would be forgotten when a lesser one passes.
_BY_PERSISTENCE = (FaultKind.OFF_THE_BUS, FaultKind.FAILED_RECOVERY, FaultKind.FATAL_ERROR)


class HardwareChange(Struct, frozen=True):
    """What has happened since the last look."""

    before: Inventory | None
    """The host at the last look. None at the first look of a process."""
    now: Inventory
    recoveries: Mapping[str, bool]
    """Whether the kernel's last attempt to recover each of these devices succeeded."""
    cleared_at: Mapping[str, float]
    """When an operator last ran `quarantine --clear` on each device."""
    boot_id: str
    time: float
    counted: ErrorCounts = ErrorCounts()
    """The counts of errors at the last look, which may have been an earlier process's."""

    def cleared(self, device_id: str) -> float:
        """When the device was last cleared, or 0 if it never was."""
        return self.cleared_at.get(device_id, 0)


def revise(faults: Mapping[str, Fault], seen: HardwareChange) -> dict[str, Fault]:
    """Each device's fault after this look: the known ones that still stand, and the new ones."""
    revised = {}
    for device_id, fault in faults.items():
        if _stands(device_id, fault, seen):
            if fault.cleared is None:  # 0.1.0 did not store this
                fault = replace(fault, cleared=seen.cleared(device_id))
            revised[device_id] = fault
    if not _has_sign_of_trouble(seen):
        return revised  # as nearly always, and without a walk up from each device

    for device in _watched(seen.now):
        kind = _new_fault(device, seen)
        if kind and _outlasts(kind, revised.get(device.id)):
            revised[device.id] = Fault(
                kind,
                boot_id=seen.boot_id,
                seen_at=seen.time,
                fatal_errors=_errors(device, seen.now),
                cleared=seen.cleared(device.id),
            )
    return revised


def counts(seen: HardwareChange) -> ErrorCounts:
    """The counts of errors with which the next look compares its own."""
    earlier = seen.counted.by_device if seen.counted.boot_id == seen.boot_id else {}
    by_device = {}
    for device in seen.now.devices.values():
        if device.fatal_errors or device.problem:
            # A device that could never be read by this process keeps its earlier count.
            count = device.fatal_errors if device.is_described else earlier.get(device.id, 0)
            if count:
                by_device[device.id] = count
    return ErrorCounts(seen.boot_id, by_device)


def _has_sign_of_trouble(seen: HardwareChange) -> bool:
    if seen.recoveries:
        return True
    devices = seen.now.devices.values()
    return any(device.fatal_errors or device.responds is False for device in devices)


def _watched(host: Inventory) -> list[Device]:
    """The devices that can get a fault: the ones on VFIO, and their parents."""
    watched_ids = set()
    for device in host.devices.values():
        if device.vfio:
            watched_ids.add(device.id)
            watched_ids.update(host.parents(device.id))
    return [device for device in host.devices.values() if device.id in watched_ids]


def _outlasts(kind: FaultKind, known: Fault | None) -> bool:
    """Whether a new fault of this kind takes the place of the one that the device has, if any."""
    return not known or _BY_PERSISTENCE.index(kind) > _BY_PERSISTENCE.index(known.kind)


def _errors(device: Device, host: Inventory) -> int:
    """The device's fatal errors. The ports above it count too, since an error may show there."""
    return device.fatal_errors + sum(port.fatal_errors for port in host.present(device.upstream))


def _new_fault(device: Device, seen: HardwareChange) -> FaultKind | None:
    """The fault that this look shows, or the most lasting one if it shows several."""
    # What happens above a VF or an mdev is its parent's fault, and withholds it through that.
    if device.parent in seen.now.devices:
        device = replace(device, upstream=())
    addresses = (device.id, *device.upstream)
    if _was_counted(device, seen):
        earlier = sum(seen.counted.by_device.get(address, 0) for address in addresses)
        if _errors(device, seen.now) > earlier:
            return FaultKind.FATAL_ERROR
    if any(seen.recoveries.get(address) is False for address in addresses):
        return FaultKind.FAILED_RECOVERY
    return FaultKind.OFF_THE_BUS if device.responds is False else None


def _was_counted(device: Device, seen: HardwareChange) -> bool:
    """Whether there is an earlier count of the device's errors to compare with.

    Counters only grow, so the errors that they show when a device is first seen or bound are old.
    """
    if seen.counted.boot_id != seen.boot_id:
        return False
    if seen.before is None:
        return True  # by the process before us
    earlier = seen.before.devices.get(device.id)
    # A device that could not be read may have shown `vfio` as False, so a change proves no bind.
    return earlier is not None and (earlier.vfio == device.vfio or bool(earlier.problem))


def _stands(device_id: str, fault: Fault, seen: HardwareChange) -> bool:
    """Whether a known fault lasts beyond this look."""
    device = seen.now.devices.get(device_id)
    if not device or fault.boot_id != seen.boot_id:
        return False
    if _is_cleared(fault, seen.cleared(device_id)):
        return False
    if fault.kind is FaultKind.FAILED_RECOVERY and seen.recoveries.get(device_id):
        return False  # the kernel says so only once, whether or not this look can read the device
    if device.problem or any(port.problem for port in seen.now.present(device.upstream)):
        return True  # what cannot be read proves no recovery
    if fault.kind is FaultKind.OFF_THE_BUS:
        return not device.responds
    return _errors(device, seen.now) >= fault.fatal_errors  # fewer: it was enumerated afresh


def _is_cleared(fault: Fault, last_cleared: float) -> bool:
    """Whether an operator has run `quarantine --clear` on the device since the fault began."""
    if not last_cleared:
        return False
    if fault.cleared is None:  # 0.1.0 stored the fault, so there is only the clock to go by
        return last_cleared > fault.seen_at
    # The times only tell one clearing from another, since the clock can be set back.
    return last_cleared != fault.cleared
