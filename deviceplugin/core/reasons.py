"""What a "no" is made of, and those about holders, holds and requests. Each is worded once."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.devices import Device
from deviceplugin.core.names import PROGRAM, USB_PORT
from deviceplugin.core.records import Hold, HoldKind
from deviceplugin.core.usage import Evidence, Owner, Process, RivalClaim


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


def gone(device_id: str) -> Reason:
    remedy = "plug it in again, or run `echo 1 > /sys/bus/pci/rescan`"
    if USB_PORT.fullmatch(device_id):
        remedy = "plug it in again; a VM that had it then needs a restart"
    return Reason(Cause.GONE, f"{device_id} is gone from the host", remedy)


def replugged(device_id: str) -> Reason:
    problem = f"{device_id} has been replugged, or its node rebooted, so its pod has lost it"
    return Reason(Cause.GONE, problem, "the VM needs a restart, which gives it a new pod")


def no_such_device(device_id: str) -> Reason:
    return Reason(Cause.GONE, f"this host has no device {device_id}", run("list --all"))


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


def being_changed(device_ids: Iterable[str]) -> Reason:
    problem = f"`prepare`, `bind` or `selftest` is at work on {', '.join(device_ids)}"
    return Reason(Cause.HELD, problem, "it is free when that has ended")


def changed_since(device_id: str) -> Reason:
    problem = f"{device_id} has changed since this was asked for"
    return Reason(Cause.BAD_REQUEST, problem, "look at it again, and ask anew")


def excluded(device: Device, member: Device, resource: str) -> Reason:
    return Reason(
        Cause.IN_USE,
        f"{device.id} can only be bound together with {member.id}, which {resource} excludes",
        f"take {member.id} out of `exclude`, or exclude both",
    )


def other_plugin(device_id: str, resource: str) -> Reason:
    problem = f"another plugin offers {device_id} as {resource}"
    return Reason(
        Cause.OTHER_PLUGIN, problem, "stop that plugin, or exclude the device from one of the two"
    )


def granted_elsewhere(device_id: str, resource: str) -> Reason:
    problem = f"kubelet has given {device_id} to a pod as {resource}"
    return Reason(Cause.OWNED, problem, "it is free when that pod is gone")


def claimed_elsewhere(device_id: str, claim: RivalClaim) -> Reason:
    what = f"has the IOMMU group of {device_id} from the DRA driver {claim.driver}"
    remedy, namespace = "it is free when that pod is gone", claim.pod.partition("/")[0]
    public = f"another pod {what}", remedy
    return Reason(Cause.OWNED, f"pod {claim.pod} {what}", remedy, public, namespace)


def owned(device_id: str, owner: Owner) -> Reason:
    cause, problem = Cause.OWNED, f"{unit_name(device_id)} belongs to {owner}"
    if owner.claim and owner.claim.consumers:
        cause, remedy = Cause.HELD, "it is free when that entry has left the claim's reservedFor"
    elif owner.claim:
        remedy = "it is free when that pod and its claim have let go"
    else:
        problem += f", which got it as {', '.join(sorted(set(owner.given.values())))}"
        remedy = "it is free when that pod's last process has ended"
    public = f"{unit_name(device_id)} belongs to another pod", "it is free when that has let go"
    return Reason(cause, problem, remedy, public, owner.namespace)


def unit_name(device_id: str) -> str:
    return f"the {'USB device' if USB_PORT.fullmatch(device_id) else 'IOMMU group of'} {device_id}"


def held(device_id: str, processes: Sequence[Process]) -> Reason:
    who = ", ".join(map(str, processes[:3]))
    if len(processes) > 3:
        who += f" and {len(processes) - 3} more"
    public = None
    if any(process.pod for process in processes):
        public = (
            f"{device_id} is in use by a process of another pod",
            "it is free when that has ended",
        )
    if processes[0].evidence is Evidence.ENABLED:
        problem = f"{device_id} is open, by a process that `handoffGuard: pods` cannot see"
        return Reason(Cause.HELD, problem, f"{run('status')} as root on the node to see which")
    if processes[0].evidence is Evidence.UNREADABLE:
        problem = f"{device_id} is in use, perhaps by {who}, whose open files cannot be read"
        return Reason(
            Cause.HELD,
            problem,
            "end whatever uses it; `doctor` names any right that we lack",
            public,
        )
    problem = f"{unit_name(device_id)} is held by {who}"
    return Reason(Cause.HELD, problem, "it is free when that process closes it or exits", public)


def could_not_tell(device_ids: Iterable[str], why: object) -> Reason:
    problem = f"cannot tell whether {', '.join(device_ids)} is free: {why}"
    return Reason(Cause.HELD, problem, "kubelet will ask again")


def unfinished_look(device_ids: Iterable[str]) -> Reason:
    why = "reading the host's processes and pods takes too long, as when a file system hangs"
    return could_not_tell(device_ids, why)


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


def superseded(device_ids: Iterable[str]) -> Reason:
    problem = f"{', '.join(device_ids)} was allocated again while this pod waited for it"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, kubelet will ask again")


def not_in_checkpoint(device_ids: Iterable[str]) -> Reason:
    problem = f"kubelet's checkpoint no longer gives {', '.join(device_ids)} to the pod that asks"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, kubelet will ask again")


def no_cgroup(who: str, *, by_processes: bool) -> Reason:
    outcome = "goes by open files alone" if by_processes else "lets it have no device"
    return Reason(
        Cause.UNREADABLE,
        f"the hand-off guard finds no cgroup for {who}, so it could not tell when that pod is "
        f"gone, and {outcome}",
        "check that kubelet has `cgroupsPerQOS: true`, that its checkpoint can be read, and that "
        "the node's /sys/fs/cgroup is mounted here"
        + ("" if by_processes else "; or use `handoffGuard: true`"),
    )


def last_good_config(error: object) -> Reason:
    problem = "keeping the last good configuration: " + "; ".join(str(error).split("\n"))
    return Reason(Cause.UNREADABLE, problem, "correct the file, which needs no restart")
