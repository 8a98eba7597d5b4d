"""Hardware faults: when one begins, and what ends it."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_SERVE, Hold, HoldKind


class FaultKind(StrEnum):
    FATAL_ERROR = "fatal-error"
    FAILED_RECOVERY = "failed-recovery"
    OFF_THE_BUS = "off-the-bus"


class Fault(Struct, frozen=True, rename="camel"):
    kind: FaultKind
    boot_id: str
    seen_at: float
    fatal_errors: int = 0
    cleared: float | None = None
    """The device's last `quarantine --clear` before the fault. None in a record of 0.1.0."""

    def hold(self, device_id: str) -> Hold:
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


# From the one that ends most readily. A device keeps its most lasting fault, or that one would be
# forgotten when a lesser one passes.
_BY_PERSISTENCE = (FaultKind.OFF_THE_BUS, FaultKind.FAILED_RECOVERY, FaultKind.FATAL_ERROR)


class HardwareChange(Struct, frozen=True):
    """What has happened since the last look."""

    before: Inventory | None
    """None at the first look of a process."""
    now: Inventory
    recoveries: Mapping[str, bool]
    """Whether the kernel's last attempt to recover each of these devices succeeded."""
    cleared_at: Mapping[str, float]
    """When an operator last ran `quarantine --clear` on each device."""
    boot_id: str
    time: float
    counted: ErrorCounts = ErrorCounts()

    def cleared(self, device_id: str) -> float:
        return self.cleared_at.get(device_id, 0)


def revise(faults: Mapping[str, Fault], seen: HardwareChange) -> dict[str, Fault]:
    revised = {
        i: fault if fault.cleared is not None else replace(fault, cleared=seen.cleared(i))
        for i, fault in faults.items()
        if _stands(i, fault, seen)
    }
    host = seen.now
    devices = host.devices.values()
    if not (seen.recoveries or any(d.fatal_errors or d.responds is False for d in devices)):
        return revised  # as nearly always, and without a walk up from each device
    passed = {i for d in devices if d.vfio for i in (d.id, *host.parents(d.id))}
    for device in (device for device in devices if device.id in passed):
        kind = _new_fault(device, seen)
        if kind and _outlasts(kind, revised.get(device.id)):
            revised[device.id] = Fault(
                kind, seen.boot_id, seen.time, _errors(device, host), seen.cleared(device.id)
            )
    return revised


def counts(seen: HardwareChange) -> ErrorCounts:
    """What the next look compares with. A device that cannot be read keeps its earlier count."""
    earlier = seen.counted.by_device if seen.counted.boot_id == seen.boot_id else {}
    found = {
        device.id: device.fatal_errors if device.is_described else earlier.get(device.id, 0)
        for device in seen.now.devices.values()
        if device.fatal_errors or device.problem
    }
    return ErrorCounts(seen.boot_id, {i: count for i, count in found.items() if count})


def _outlasts(kind: FaultKind, known: Fault | None) -> bool:
    return not known or _BY_PERSISTENCE.index(kind) > _BY_PERSISTENCE.index(known.kind)


def _errors(device: Device, inventory: Inventory) -> int:
    """An error may be counted on a port above the device."""
    above = filter(None, map(inventory.devices.get, device.upstream))
    return device.fatal_errors + sum(bridge.fatal_errors for bridge in above)


def _new_fault(device: Device, seen: HardwareChange) -> FaultKind | None:
    """The most lasting one, if there are several."""
    # What happens above a VF or an mdev is its parent's fault, and withholds it through that.
    if device.parent in seen.now.devices:
        device = replace(device, upstream=())
    if _was_counted(device, seen):
        earlier = sum(seen.counted.by_device.get(i, 0) for i in (device.id, *device.upstream))
        if _errors(device, seen.now) > earlier:
            return FaultKind.FATAL_ERROR
    if any(seen.recoveries.get(i) is False for i in (device.id, *device.upstream)):
        return FaultKind.FAILED_RECOVERY
    return FaultKind.OFF_THE_BUS if device.responds is False else None


def _was_counted(device: Device, seen: HardwareChange) -> bool:
    """Counters only grow, so what they show when a device is first seen or bound is history."""
    if seen.counted.boot_id != seen.boot_id:
        return False
    if seen.before is None:
        return True  # by the process before us
    earlier = seen.before.devices.get(device.id)
    return earlier is not None and (earlier.vfio == device.vfio or bool(earlier.problem))


def _stands(device_id: str, fault: Fault, seen: HardwareChange) -> bool:
    device = seen.now.devices.get(device_id)
    if not device or fault.boot_id != seen.boot_id:
        return False
    # The times only tell one clearing from another, since the clock can be set back.
    cleared = seen.cleared(device_id)
    if cleared and (cleared > fault.seen_at if fault.cleared is None else cleared != fault.cleared):
        return False
    above = filter(None, map(seen.now.devices.get, device.upstream))
    if any(each.problem for each in (device, *above)):
        return True
    if fault.kind is FaultKind.OFF_THE_BUS:
        return not device.responds
    if fault.kind is FaultKind.FAILED_RECOVERY and seen.recoveries.get(device_id):
        return False
    return _errors(device, seen.now) >= fault.fatal_errors  # fewer: it was enumerated afresh
