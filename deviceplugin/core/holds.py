"""Holds: whatever keeps a device from new pods, such as a quarantine or a tenant's data.

A hold is not a holder. A holder is a pod or a process that has the device just now, and
`core/handoff/` deals with those.

`EFFECTS` is the one table that says what each kind of hold does. Other code asks that table, and
names a kind only to make such a hold, to word it, or to look for that very kind.
"""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct

# The authors of the holds that no person has ordered.
BY_SERVE = "serve"
BY_PREPARE = "prepare"
BY_RETAIN_FOR = "retainFor"


class HoldKind(StrEnum):
    """The values are stored, and are shown in JSON."""

    QUARANTINE = "quarantine"
    FAULT = "fault"
    CHANGE = "change"
    """A command is about to change the device, for instance to give it back to the host."""
    RETENTION = "retention"
    """The device is kept for one namespace, whose name is the hold's `reason`."""
    UNKNOWN_DATA = "unknown-data"
    UNIDENTIFIED = "unidentified"
    """The drive's serial has to be read before anyone can tell whose data it has."""
    ERASE = "erase"
    FAILED_ERASE = "failed-erase"
    FAILED_CHANGE = "failed-change"
    """A card could neither reach its new use, nor go back to the one in the hold's `reason`."""


class Hold(Struct, frozen=True):
    """One hold on one device. It also covers the device's unit, and its VFs and mdevs."""

    kind: HoldKind
    device: str
    reason: str
    by: str | None = None
    """The person or the command that has set the hold."""
    since: float | None = None


class Health(Enum):
    """What kubelet is told of a device under a hold."""

    HEALTHY = auto()
    UNHEALTHY = auto()
    UNHEALTHY_AFTER_GRACE = auto()
    """Healthy for a minute, and then Unhealthy. `plugin/grace.py` says why."""


class AtGate(Enum):
    """What a new pod meets if kubelet gives it the device all the same."""

    REFUSED = auto()
    """Allocate and the gate both refuse the pod."""
    PASSES_IF_GRANTED = auto()
    """Allocate refuses the pod. One that had its grant before the hold passes the gate."""
    RETENTION_DECIDES = auto()
    """Allocate grants the device. The gate reads its record afresh, and goes by that."""


class Effects(Struct, frozen=True):
    """What one kind of hold does."""

    health: Health
    gate: AtGate
    is_routine: bool = False
    """The hold comes and goes with the pods, so it raises no Event and no warning in the log."""
    ends_by_clear: bool = False
    """`quarantine --clear` ends the hold."""
    is_found_by_serve: bool = False
    """No command sets the hold, so it is `serve` that writes it into the history."""


EFFECTS: Mapping[HoldKind, Effects] = {
    # A fault comes first, so that it is the one named: a quarantine does not mend a fault.
    HoldKind.FAULT: Effects(
        Health.UNHEALTHY, AtGate.REFUSED, ends_by_clear=True, is_found_by_serve=True
    ),
    HoldKind.QUARANTINE: Effects(Health.UNHEALTHY, AtGate.REFUSED, ends_by_clear=True),
    HoldKind.FAILED_CHANGE: Effects(Health.UNHEALTHY, AtGate.REFUSED),
    HoldKind.CHANGE: Effects(Health.UNHEALTHY, AtGate.PASSES_IF_GRANTED),
    # A retained device stays Healthy, since its own VM must be able to come back.
    HoldKind.RETENTION: Effects(Health.HEALTHY, AtGate.RETENTION_DECIDES, is_routine=True),
    HoldKind.UNKNOWN_DATA: Effects(
        Health.UNHEALTHY, AtGate.RETENTION_DECIDES, is_found_by_serve=True
    ),
    HoldKind.UNIDENTIFIED: Effects(
        Health.UNHEALTHY, AtGate.RETENTION_DECIDES, is_found_by_serve=True
    ),
    HoldKind.ERASE: Effects(
        Health.UNHEALTHY_AFTER_GRACE, AtGate.RETENTION_DECIDES, is_routine=True
    ),
    HoldKind.FAILED_ERASE: Effects(Health.UNHEALTHY, AtGate.RETENTION_DECIDES),
}


class PendingChange(Struct, frozen=True):
    """A change that `prepare --watch` has yet to make, and why it has not."""

    subject: str
    """The device that the change is about. Empty if the whole round has failed."""
    problem: str
    remedy: str
    waiting: bool
    """The change only waits for a holder to let go."""
    failed: bool
    """The change was refused or went wrong. One that is left to a person on purpose has not."""
