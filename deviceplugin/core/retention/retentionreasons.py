"""The words for each hold and refusal that is about the data on a device.

A reason that names a namespace also has `public` words, so that no tenant is told of another.

A remedy here hands data over or destroys it, so each says which of the two it does. And it offers
only the commands that this very device would take: we can erase nothing but NVMe drives.
"""

from collections.abc import Iterable

from deviceplugin.core.devices.device import Device
from deviceplugin.core.holds import BY_RETAIN_FOR, BY_SERVE, Hold, HoldKind, PendingChange
from deviceplugin.core.names import PROGRAM
from deviceplugin.core.reasons import ASK_THE_OPERATOR, Cause, Reason, run
from deviceplugin.core.retention.records import DataState, Doubt, Retention, Standing

# Why a drive's serial has to be read before a pod may have it.
MAY_BE_SWAPPED = "it may be any of several drives of its model, which hold different data"
BEING_READ = "it could have been swapped, and `prepare --watch` is about to check that"
NEEDED_TO_ERASE = "an erase has to name it"

THIS_DRIVE = "ADDRESS"
"""Stands for the address in a stored remedy. After a reboot, the old one may be another drive's."""

_STOP_OR_ASK = f"stop this pod or its VM, and {ASK_THE_OPERATOR}"
_FREE_AFTER_ERASE = "it is free when that has ended"


def orphaned(namespace: str) -> str:
    """Why a deleted namespace's device is withheld.

    These words must not change. 0.3.0 stored them, and `older` knows such a record by them.
    """
    return f"it was retained for the namespace {namespace}, which is gone"


def why_unknown(retention: Retention) -> str:
    """Why no pod may have a device that is neither free nor retained."""
    whose = " or ".join(retention.namespaces)
    of_whom = f", and it may hold the data of {whose}" if whose else ""
    if retention.state in (DataState.ERASING, DataState.FAILED):
        return "its erase has not succeeded yet"
    match retention.doubt:
        case None:
            return "there is no record of whose it is"
        case Doubt.LEFT:
            return "it has been off the bus since it was freed"
        case Doubt.HOST_USED:
            return f"the host has used it since it was freed: {retention.detail}"
        case Doubt.GIVEN_BACK:
            return "it was given back to the host after it was freed"
        case Doubt.NAMESPACE_DELETED:
            return orphaned(whose)
        case Doubt.STRANGER:
            who = f", {retention.detail}," if retention.detail else ""
            return f"a pod of another namespace{who} has had it{of_whom}"
        case Doubt.UNNAMED_POD:
            return f"pod {retention.detail}, whose namespace is not known, has had it"
        case Doubt.CUT_SHORT:
            return "its erase has not succeeded, and it has been away or used since"
        case Doubt.LOOKALIKES:
            return f"nothing tells it from another drive of its model{of_whom}"
        case Doubt.CHILDREN:
            return f"whoever has it can read its VFs or USB disks{of_whom}"
        case Doubt.UNREADABLE:
            return "the record of whose it is cannot be read"
    return retention.detail or "an older release has served it, and kept no record of to whom"


def hold(device_id: str, standing: Standing) -> Hold | None:
    """The hold that keeps a device from some or all new pods. None if any pod may have it."""
    retention = standing.retention
    since = retention.since or None
    if standing.is_open:
        return None
    if standing.needs_serial:
        return Hold(HoldKind.UNIDENTIFIED, device_id, standing.needs_serial, BY_SERVE, since)
    match retention.state:
        case DataState.FREE:
            return None
        case DataState.NEW if standing.kept_for:
            return Hold(HoldKind.RETENTION, device_id, standing.kept_for, BY_RETAIN_FOR)
        case DataState.RETAINED | DataState.LENT:
            namespace = retention.namespace or ""
            return Hold(HoldKind.RETENTION, device_id, namespace, retention.by, since)
        case DataState.ERASING | DataState.FAILED:
            kind = HoldKind.ERASE if retention.state is DataState.ERASING else HoldKind.FAILED_ERASE
            what = retention.detail or "`prepare --watch` has yet to begin"
            return Hold(kind, device_id, what, retention.by or "reclaimPolicy", since)
    return Hold(HoldKind.UNKNOWN_DATA, device_id, why_unknown(retention), BY_SERVE, since)


def on_hold(
    hold: Hold,
    standing: Standing | None = None,
    pending: Iterable[PendingChange] = (),
) -> Reason:
    """The reason that people are given for one of retention's holds.

    `standing` is that of the hold's own device. `pending` is what `prepare --watch` has to do.
    """
    device = hold.device
    standing = standing or Standing(Retention(DataState.UNKNOWN), record="")
    public_problem = f"{device} is withheld, since it may hold somebody's data"
    public_remedy = ASK_THE_OPERATOR
    match hold.kind:
        case HoldKind.RETENTION:
            cause = Cause.RETAINED
            problem = f"{device} is retained for the namespace {hold.reason}"
            # To hand the data over is no remedy: a stranger need only ask for a drive to get here.
            remedy = "stop the pod or VM that waits for it, which keeps it from that namespace"
            public_remedy = _STOP_OR_ASK
            public_problem = f"{device} holds another namespace's data"
        case HoldKind.ERASE:
            return _being_erased(hold, pending)
        case HoldKind.FAILED_ERASE:
            cause = Cause.FAILED_ERASE
            problem = f"{device} could not be erased: {hold.reason}"
            stored = standing.retention.remedy or remedy_to_erase_again(THIS_DRIVE)
            remedy = stored.replace(THIS_DRIVE, device)
        case HoldKind.UNIDENTIFIED:
            cause = Cause.UNIDENTIFIED
            problem = f"the serial of {device} has to be read first: {hold.reason}"
            remedy = f"{run(f'selftest {device}')} or `prepare`"
        case _:
            cause = Cause.UNKNOWN_DATA
            problem = f"{device} may hold anybody's data: {hold.reason}"
            if is_missed_by_retain_for(standing):
                problem += ", and `retainFor` covers it only if a selector names it singly"
            remedy = _remedy_for_unknown_data(device, standing)
    return Reason(cause, problem, remedy, public=(public_problem, public_remedy), hold=hold.kind)


def is_missed_by_retain_for(standing: Standing) -> bool:
    """Whether a new drive is withheld though its resource has a `retainFor`."""
    is_new = standing.retention.state is DataState.NEW and not standing.is_open
    return is_new and bool(standing.retain_for) and not standing.kept_for


def _remedy_for_unknown_data(device_id: str, standing: Standing) -> str:
    if standing.is_unread:  # an order would be refused, since it could not be stored
        return f"mend what `{PROGRAM} doctor` says that it cannot read"
    by_order = remedy_by_order(device_id, standing)
    if standing.retain_for:  # no other namespace could start on it
        return f"if {standing.retain_for} may read what is on it, {by_order}"
    if standing.is_named_singly:
        return f"say whose it is: add `retainFor: NAMESPACE` to its resource, or {by_order}"
    return f"say whose it is: {by_order}"


def remedy_by_order(device_id: str, standing: Standing) -> str:
    """The end of a remedy: `retain`, and then each kind of `release` that the device takes."""
    retain = run(f"retain {device_id} --for {standing.retain_for or 'NAMESPACE'}")
    remedy = f"{retain}; or, if any pod may read it, {run(f'release {device_id} --keep-data')}"
    if not standing.is_unerasable:
        remedy += f"; or, to destroy the data, {run(f'release {device_id} --erase')}"
    return remedy


def remedy_to_erase_again(device_id: str) -> str:
    """The remedy for an erase in which the drive has misbehaved."""
    again = run(f"release {device_id} --erase")
    # Opening the drive has reset it already, so only a loss of power does more.
    return (
        f"to try again, {again}; if that fails too, switch the node off and on first, "
        "or else replace the drive, which may still have its data"
    )


def remedy_without_our_erase(device_id: str) -> str:
    """How to get a blank device where we cannot erase it. No VM can start on it until `retain`."""
    retain = run(f"retain {device_id} --for NAMESPACE")
    release = run(f"release {device_id} --keep-data")
    return (
        f"{retain} for a namespace that may read its data, "
        f"erase it from a VM there, stop that VM, and then {release}"
    )


def _being_erased(hold: Hold, pending: Iterable[PendingChange]) -> Reason:
    """The reason for a drive that is due or being erased, with what keeps the eraser from it."""
    device = hold.device
    public = f"{device} is being erased", f"{_FREE_AFTER_ERASE}; if it stays so, {ASK_THE_OPERATOR}"
    if obstacle := next((change for change in pending if change.subject == device), None):
        problem, remedy = f"{device} cannot be erased yet: {obstacle.problem}", obstacle.remedy
    else:
        problem = f"{device} is being erased ({hold.reason})"
        remedy = f"{_FREE_AFTER_ERASE}; if nothing works on it, {run(f'release {device} --erase')}"
    return Reason(Cause.ERASING, problem, remedy, public, hold=HoldKind.ERASE)


def to_be_erased(device_id: str) -> Reason:
    """Why a pod has to wait for a drive that is lent to another."""
    public = f"{device_id} is being erased", _FREE_AFTER_ERASE
    problem = f"{device_id} is being erased (once its present pod has ended)"
    return Reason(Cause.ERASING, problem, _FREE_AFTER_ERASE, public, hold=HoldKind.ERASE)


def can_never_be_erased(device: Device) -> bool:
    """Whether no change of the host would let us erase the device. An empty serial is final."""
    return not device.is_nvme or bool(device.parent) or device.serial == ""


def takes_erase_order(device: Device) -> bool:
    """Whether `release --erase` would go ahead. It reads a serial that is not known yet."""
    return device.vfio and not device.has_vfs and not can_never_be_erased(device)


def why_not_erasable(device: Device) -> Reason | None:
    """Why we cannot erase this device. None if we can.

    What cannot be mended comes first, so that nobody follows a remedy only to be refused again.
    """
    if can_never_be_erased(device):
        problem = _why_never_erasable(device)
        remedy = remedy_without_our_erase(device.id)
    elif device.has_vfs:
        problem = "has VFs, which share its storage"
        remedy = f'put `"{device.id}": 0` under `prepare.vfs`, and {run("prepare")} to remove them'
    elif not device.vfio:
        problem = "is not on VFIO, through which we erase"
        remedy = run(f"bind {device.id}")
    elif device.serial is None:
        problem = "has shown no serial, which an erase names"
        remedy = run(f"selftest {device.id}")
    else:
        return None
    return Reason(Cause.UNSUPPORTED, f"{device.id} {problem}", remedy)


def _why_never_erasable(device: Device) -> str:
    if not device.is_nvme:
        return "is no NVMe drive, and we can erase nothing else"
    if device.parent:
        return "is a VF, which may share its storage with others"
    return "has no serial, by which an erase makes sure of its drive"


def used_by_the_host(device_id: str, use: str) -> Reason:
    problem = f"the host uses {device_id}, so it would not stay free: {use}"
    return Reason(Cause.IN_USE, problem, "end that use on the host, and run this again")


def not_absent(name: str) -> Reason:
    problem = f"no absent device has the serial or the record {name}"
    remedy = "`status` lists the absent ones; for a device that is there, use `retain` or `release`"
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def several_absent(name: str, records: Iterable[str]) -> Reason:
    problem = f"several absent devices have the serial {name}"
    return Reason(Cause.BAD_REQUEST, problem, f"name one of their records: {', '.join(records)}")


def kept_for_another(resource: str, namespace: str) -> Reason:
    public = f"{resource} is kept for another namespace", _STOP_OR_ASK
    problem = f"{resource} is kept for the namespace {namespace}"
    # To change `retainFor` is no remedy: it would give a new drive away, and moves no other.
    remedy = f"stop that pod or VM, and start it in {namespace}, or with another resource"
    return Reason(Cause.RETAINED, problem, remedy, public)


def no_namespace(device_id: str) -> Reason:
    return Reason(
        Cause.RETAINED,
        f"the pod's namespace decides whether it may have {device_id}, and kubelet does not say "
        "just now which that is",
        "it is asked again; but if only an init container asks for the device, "
        "have one of the pod's other containers ask for it too",
    )


def unchecked_namespace(device_id: str) -> Reason:
    problem = f"the API server does not say whether {device_id} is retained for this very namespace"
    remedy = "the pod starts by itself once the plugin can read namespaces from it again"
    return Reason(Cause.RETAINED, problem, remedy)
