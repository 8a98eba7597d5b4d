"""What a "no" is made of, and those about holders, holds and requests. Each is worded once."""

import shlex
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.names import PROGRAM


class Cause(StrEnum):
    """A fixed set: these are metric labels and JSON values."""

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


class Reason(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    problem: str
    remedy: str
    public: tuple[str, str] | None = None
    """Both of those, where they could tell one tenant of another."""
    namespace: str | None = None
    """The one whose pods may read them all the same."""
    is_about_data: bool = False
    """The gate judges this by itself, from the records as they are just then."""

    def told_to(self, namespace: str | None) -> "Reason":
        is_own = namespace is not None and namespace == self.namespace
        return Reason(self.cause, *self.public) if self.public and not is_own else self

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"

    @property
    def is_holder(self) -> bool:
        """A holder is waited for at the gate. Refusing it in Allocate would fail the pod."""
        return self.cause in (Cause.HELD, Cause.OWNED)


class Refused(Exception):
    def __init__(self, *reasons: Reason) -> None:
        super().__init__("; also, ".join(map(str, reasons)))
        self.reasons = reasons


def out_of_service(device_ids: Iterable[str], withheld: Mapping[str, Reason]) -> Reason | None:
    """Why no new pod may have these, other than what the gate waits for."""
    found = filter(None, map(withheld.get, sorted(device_ids)))
    return next(
        (reason for reason in found if not (reason.is_holder or reason.is_about_data)), None
    )


ASK_THE_OPERATOR = "ask the cluster's operator"


def run(arguments: str) -> str:
    return f"run `{PROGRAM} {arguments}`"


def unwritable(what: str, error: object) -> Reason:
    remedy = "make room there, or make it writable; no restart is needed"
    return Reason(Cause.UNWRITABLE, f"cannot write {what} ({error})", remedy)


def exists(path: str) -> Reason:
    return Reason(Cause.IN_USE, f"{path} exists", "choose another name, or give --force")


def unreadable_state(path: str, error: object) -> Reason:
    remedy = "it is left as it is: repair it, or move it away to start afresh"
    return Reason(Cause.UNREADABLE, f"cannot read the state file {path} ({error})", remedy)


def damaged_state(path: str, copy: str, error: object) -> Reason:
    problem = f"cannot read the state file {path} ({error}), so its copy stands in"
    remedy = f"nothing is lost; to mend it, run `{shlex.join(['cp', copy, path])}`"
    return Reason(Cause.UNREADABLE, problem, remedy)


def on_hold(hold: Hold) -> Reason:
    device, clear = hold.device, run(f"quarantine --clear {hold.device}")
    match hold.kind:
        case HoldKind.QUARANTINE:
            public = f"{device} is quarantined", ASK_THE_OPERATOR
            return Reason(Cause.QUARANTINED, f"{public[0]}: {hold.reason}", clear, public)
        case HoldKind.FAULT:
            remedy = f"see `dmesg`; once it is repaired, {clear}"
            return Reason(Cause.FAULT, f"{device} {hold.reason}", remedy)
        case _:
            problem = f"{device} is kept from new pods, since `{hold.by}` has to change it"
            remedy = "that happens once no pod has it"
            return Reason(Cause.DRAINING, f"{problem} ({hold.reason})", remedy)


def changed_since(device_id: str) -> Reason:
    problem = f"{device_id} has changed since this was asked for"
    return Reason(Cause.BAD_REQUEST, problem, "look at it again, and ask anew")


def not_known(what: str, why: object, remedy: str) -> Reason:
    """Why new pods wait: a fact that the gate needs could not be read afresh."""
    problem = f"cannot tell {what} ({why}), so new pods wait"
    return Reason(Cause.UNREADABLE, problem, f"{remedy}; no restart is needed")


def unknown_id(device_id: str, resource: str) -> Reason:
    problem = f"{device_id[:80]!r} is not a device of {resource}"
    return Reason(Cause.BAD_REQUEST, problem, f"{run('list')} to see those that are")


def repeated_id(device_id: str) -> Reason:
    problem = f"{device_id} is repeated within one container's request"
    return Reason(Cause.BAD_REQUEST, problem, "ask for each device once")


def stale_grant(device_ids: Iterable[str], nodes: Iterable[str]) -> Reason:
    return Reason(
        Cause.BAD_REQUEST,
        f"kubelet replays an old grant of {', '.join(device_ids)} with {', '.join(nodes)}, "
        "which may now be another device's, as IOMMU groups have been renumbered",
        "re-create the pod (`cdi: true` avoids this)",
    )


def last_good_config(error: object) -> Reason:
    problem = "keeping the last good configuration: " + "; ".join(str(error).split("\n"))
    return Reason(Cause.UNREADABLE, problem, "correct the file, which needs no restart")
