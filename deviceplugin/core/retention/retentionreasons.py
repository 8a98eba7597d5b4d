"""The words for each hold and refusal that is about the data on a device.

A reason that names a namespace also has `public` words, so that no tenant is told of another.
"""

from collections.abc import Iterable

from deviceplugin.core.devices.device import Device
from deviceplugin.core.holds import BY_RETAIN_FOR, BY_SERVE, Hold, HoldKind
from deviceplugin.core.reasons import ASK_THE_OPERATOR, Cause, Reason, run
from deviceplugin.core.retention.records import DataState, Doubt, Retention, Standing

# Why a drive's serial has to be read before a pod may have it.
MAY_BE_SWAPPED = "it may be any of several drives of its model, which hold different data"
BEING_READ = "it could have been swapped, and `prepare --watch` is about to check that"
NEEDED_TO_ERASE = "an erase has to name it"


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


def on_hold(hold: Hold, *, suggests_retain_for: bool = False) -> Reason:
    """The reason that people are given for one of retention's holds.

    `suggests_retain_for` is for a new drive that a selector names singly, where that key would do.
    """
    device = hold.device
    erase = f"release {device} --erase"
    ways_out = run(f"retain {device} --for NAMESPACE")
    if suggests_retain_for:
        ways_out += ", or add `retainFor: NAMESPACE` to its resource"
    ways_out += f"; or free it, with `{erase}` or `--keep-data`"
    public_problem = f"{device} is withheld, since it may hold somebody's data"
    public_remedy = ASK_THE_OPERATOR
    match hold.kind:
        case HoldKind.RETENTION:
            cause = Cause.RETAINED
            problem = f"{device} is retained for the namespace {hold.reason}"
            remedy = f"to pass it on, {ways_out}"
            public_problem = f"{device} holds another namespace's data"
        case HoldKind.ERASE:
            cause = Cause.ERASING
            public_problem = f"{device} is being erased"
            problem = f"{public_problem} ({hold.reason})"
            remedy = public_remedy = "it is free when that has ended"
        case HoldKind.FAILED_ERASE:
            cause = Cause.FAILED_ERASE
            problem = f"{device} could not be erased: {hold.reason}"
            remedy = f"to try again, {run(erase)}"
        case HoldKind.UNIDENTIFIED:
            cause = Cause.UNIDENTIFIED
            problem = f"the serial of {device} has to be read first: {hold.reason}"
            remedy = f"{run(f'selftest {device}')} or `prepare`"
        case _:
            cause = Cause.UNKNOWN_DATA
            problem = f"{device} may hold anybody's data: {hold.reason}"
            remedy = f"say whose it is: {ways_out}"
    return Reason(cause, problem, remedy, public=(public_problem, public_remedy), hold=hold.kind)


def to_be_erased(device_id: str) -> Reason:
    """Why a pod has to wait for a drive that is lent to another."""
    return on_hold(Hold(HoldKind.ERASE, device_id, "once its present pod has ended"))


def why_not_erasable(device: Device) -> Reason | None:
    """Why we cannot erase this device. None if we can."""
    other_way = f"erase it from a VM, and then {run(f'release {device.id} --keep-data')}"
    if not device.is_nvme:
        problem, remedy = "is no NVMe drive, and we can erase nothing else", other_way
    elif device.parent:
        problem, remedy = "is a VF, which may share its storage with others", other_way
    elif not device.vfio:
        problem, remedy = "is not on VFIO, through which we erase", run(f"bind {device.id}")
    elif device.has_vfs:
        problem, remedy = "has VFs, which share its storage", "remove them first"
    elif not device.serial:
        problem, remedy = "has shown no serial, which an erase names", run(f"selftest {device.id}")
    else:
        return None
    return Reason(Cause.UNSUPPORTED, f"{device.id} {problem}", remedy)


def used_by_the_host(device_id: str, use: str) -> Reason:
    problem = f"the host uses {device_id}, so it would not stay free: {use}"
    return Reason(Cause.IN_USE, problem, "end that first")


def not_absent(name: str) -> Reason:
    problem = f"no absent device has the serial or the record {name}"
    remedy = "`status` lists the absent ones; for a device that is there, use `retain` or `release`"
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def several_absent(name: str, records: Iterable[str]) -> Reason:
    problem = f"several absent devices have the serial {name}"
    return Reason(Cause.BAD_REQUEST, problem, f"name one of their records: {', '.join(records)}")


def kept_for_another(resource: str, namespace: str) -> Reason:
    public = f"{resource} is kept for another namespace", ASK_THE_OPERATOR
    problem = f"{resource} is kept for the namespace {namespace}"
    return Reason(Cause.RETAINED, problem, "change its `retainFor`", public)


def no_namespace(device_id: str) -> Reason:
    return Reason(
        Cause.RETAINED,
        f"the pod's namespace decides whether it may have {device_id}, and kubelet does not say "
        "just now which that is",
        "it is asked again; but it never tells of a device that only an init container asks for",
    )


def unchecked_namespace(device_id: str) -> Reason:
    problem = f"the API server does not say whether {device_id} is retained for this very namespace"
    return Reason(Cause.RETAINED, problem, "it is asked again")
