"""Reasons: why a device is withheld, a pod waits, or a command refuses.

Every "no" is a `Reason`, and is worded once, so that logs, RPC errors and commands all say the
same. Code tells reasons apart by their `cause` or their `hold`, never by their words.

This module words the reasons about files and holds. Each subject has a module for its own:
`devicereasons`, `grantreasons`, `holderreasons` and `retentionreasons`.
"""

import shlex
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.holds import EFFECTS, AtGate, Health, Hold, HoldKind
from deviceplugin.core.names import PROGRAM

ASK_THE_OPERATOR = "ask the cluster's operator"
"""The remedy for a tenant, who cannot run our commands."""


class Cause(StrEnum):
    """The code of a reason. The values are metric labels and JSON values, so they never change."""

    NO_IOMMU = "no-iommu"
    NOT_BOUND = "not-bound"
    NOT_SELECTED = "not-selected"
    UNSUPPORTED = "unsupported"
    COMPANION = "companion"
    GONE = "gone"
    UNREADABLE = "unreadable"
    UNRESPONSIVE = "unresponsive"
    BLOCKED = "blocked"
    NO_NODE = "no-node"
    UNWRITABLE = "unwritable"
    FAULT = "fault"
    QUARANTINED = "quarantined"
    OTHER_PLUGIN = "other-plugin"
    HELD = "held"
    OWNED = "owned"
    BAD_REQUEST = "bad-request"
    IN_USE = "in-use"
    DRAINING = "draining"
    UNIDENTIFIED = "unidentified"
    RETAINED = "retained"
    UNKNOWN_DATA = "unknown-data"
    ERASING = "erasing"
    FAILED_ERASE = "failed-erase"
    FAILED_CHANGE = "failed-change"


class Reason(Struct, frozen=True, omit_defaults=True):
    """One "no": what is wrong, and what the reader can do about it."""

    cause: Cause
    problem: str
    remedy: str
    public: tuple[str, str] | None = None
    """The problem and the remedy as any tenant may read them, if the full ones name a tenant."""
    namespace: str | None = None
    """The namespace that the full words are about. Its own pods may read them."""
    hold: HoldKind | None = None
    """Set if the reason is a hold. `holds.EFFECTS` then says what follows from it."""

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"

    def told_to(self, namespace: str | None) -> "Reason":
        """The reason as that namespace may read it. None stands for any tenant."""
        is_own = namespace is not None and namespace == self.namespace
        return Reason(self.cause, *self.public) if self.public and not is_own else self

    @property
    def is_about_holder(self) -> bool:
        """Whether a pod or a process has the device, so that waiting may be all it takes."""
        return self.cause in (Cause.HELD, Cause.OWNED)

    @property
    def is_about_retention(self) -> bool:
        """Whether this is a hold that stems from the device's record of retention."""
        return self.hold is not None and EFFECTS[self.hold].gate is AtGate.RETENTION_DECIDES

    @property
    def is_routine_hold(self) -> bool:
        """Whether this is a hold that is no cause for alarm, such as an erase between two pods."""
        return self.hold is not None and EFFECTS[self.hold].is_routine

    @property
    def has_grace_period(self) -> bool:
        """Whether kubelet goes on seeing the device as Healthy for a while."""
        return self.hold is not None and EFFECTS[self.hold].health is Health.UNHEALTHY_AFTER_GRACE

    @property
    def refuses_allocate(self) -> bool:
        """Whether Allocate fails a pod over this. Otherwise the pod gets its grant, and waits."""
        return not (self.is_about_holder or self.is_about_retention)

    @property
    def refuses_at_gate(self) -> bool:
        """Whether the gate turns away a new pod that has its grant already."""
        if self.hold is None:
            return not self.is_about_holder
        return EFFECTS[self.hold].gate is AtGate.REFUSED


class Refused(Exception):
    """An operation was not carried out, for these reasons."""

    def __init__(self, *reasons: Reason) -> None:
        super().__init__("; also, ".join(map(str, reasons)))
        self.reasons = reasons


def run(arguments: str) -> str:
    """The words of a remedy that is one of our commands."""
    return f"run `{PROGRAM} {arguments}`"


def unwritable(what: str, error: object) -> Reason:
    remedy = "make room there, or make it writable; no restart is needed"
    return Reason(Cause.UNWRITABLE, f"cannot write {what} ({error})", remedy)


def barred_from_writing(what: str, error: object) -> Reason:
    """Why a user who is not root cannot change one of our files."""
    remedy = "run this as root, as with `sudo`"
    return Reason(Cause.UNWRITABLE, f"cannot write {what} ({error})", remedy)


def exists(path: str) -> Reason:
    return Reason(Cause.IN_USE, f"{path} exists", "choose another name, or give --force")


def unreadable_state(path: str, error: object) -> Reason:
    remedy = "it is left as it is: repair it, or move it away, which forgets all that it says"
    return _unread_state(path, error, remedy)


def failed_read_of_state(path: str, error: object) -> Reason:
    """Why a state file that may well be whole is not known: its read has failed, or hangs."""
    return _unread_state(path, error, "leave it there, and mend its disk; no restart is needed")


def barred_state(path: str, error: object) -> Reason:
    """Why a state file that may well be whole is not known: this process may not read it."""
    return _unread_state(path, error, "run as root, or let this user read it")


def _unread_state(path: str, error: object, remedy: str) -> Reason:
    return Reason(Cause.UNREADABLE, f"cannot read the state file {path} ({error})", remedy)


def damaged_state(path: str, copy: str, error: object) -> Reason:
    problem = f"cannot read the state file {path} ({error}), so its copy stands in"
    remedy = f"nothing is lost; to mend it, run `{shlex.join(['cp', copy, path])}`"
    return Reason(Cause.UNREADABLE, problem, remedy)


def on_hold(hold: Hold) -> Reason:
    """The words for a quarantine, a fault or a change. `retentionreasons` has the other holds."""
    device = hold.device
    clear = run(f"quarantine --clear {device}")
    match hold.kind:
        case HoldKind.QUARANTINE:
            public = f"{device} is quarantined", ASK_THE_OPERATOR
            problem = f"{device} is quarantined: {hold.reason}"
            return Reason(Cause.QUARANTINED, problem, clear, public, hold=hold.kind)
        case HoldKind.FAULT:
            remedy = f"see `dmesg`; once it is repaired, {clear}"
            return Reason(Cause.FAULT, f"{device} {hold.reason}", remedy, hold=hold.kind)
        case HoldKind.FAILED_CHANGE:
            problem = f"{device} has failed to change its use, and to go back to {hold.reason}"
            remedy = "mend what `doctor` says of the way back, which `prepare` keeps trying"
            return Reason(Cause.FAILED_CHANGE, problem, remedy, hold=hold.kind)
        case _:
            problem = f"{device} is kept from new pods, since `{hold.by}` has to change it"
            remedy = (
                "that waits until it and the devices that change with it are free, so stop the "
                "pods and processes that `status` shows on them"
            )
            return Reason(Cause.DRAINING, f"{problem} ({hold.reason})", remedy, hold=hold.kind)


def changed_since(subject: str) -> Reason:
    """Why an order is not carried out on a device or record that its author has not seen so."""
    problem = f"{subject} has changed since this was asked for"
    return Reason(Cause.BAD_REQUEST, problem, "look at it again, and ask anew")


def not_known(what: str, why: object, remedy: str) -> Reason:
    """Why new pods wait: a fact that the gate needs could not be read afresh."""
    problem = f"cannot tell {what} ({why}), so new pods wait"
    return Reason(Cause.UNREADABLE, problem, remedy)


def last_good_config(error: object) -> Reason:
    problem = "keeping the last good configuration: " + "; ".join(str(error).split("\n"))
    return Reason(Cause.UNREADABLE, problem, "correct the file, which needs no restart")
