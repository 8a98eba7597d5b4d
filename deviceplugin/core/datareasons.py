"""Each "no" that is about what a VM has left on a device. No tenant is told of another."""

from deviceplugin.core.reasons import ASK_THE_OPERATOR, Cause, Reason, run
from deviceplugin.core.records import Hold, HoldKind, Tenancy

NO_RECORD = "there is no record of whose it is"
REPLACED = "it has taken the place of a device, and nothing shows that it is the same"
UNNAMED_OWNER = "the namespace of its last pod is not known"
UNWATCHED = "an older release has served it by DRA, and keeps no record of ended claims"
CUT_SHORT = "its erase was cut short, and the consent has lapsed with its binding to VFIO"
RETAINED_VF = "one of the VFs that it had is retained"
HOST_HAD_IT = "it was given back to the host after it was freed"
UNREADABLE = "the record of whose it is cannot be read"
MAY_BE_SWAPPED = "like drives hold different parties' data, and could have been swapped"
NEEDS_SERIAL = "an erase has to name it"


def stranger(namespace: str) -> str:
    return f"a pod of another namespace, {namespace}, has had it since it was retained"


def orphaned(namespace: str) -> str:
    return f"it was retained for the namespace {namespace}, which is gone"


def hold(device_id: str, tenancy: Tenancy) -> Hold | None:
    erasure, doubt, by = tenancy.erasure, tenancy.doubt, tenancy.by
    if erasure and erasure.due:
        kind = HoldKind.FAILED_ERASE if erasure.failure else HoldKind.ERASE
        what = erasure.failure or erasure.progress or "`prepare --watch` has yet to begin"
        return Hold(kind, device_id, what, erasure.by or "reclaimPolicy", tenancy.changed)
    if doubt:
        is_unread = doubt in (MAY_BE_SWAPPED, NEEDS_SERIAL)
        kind = HoldKind.UNIDENTIFIED if is_unread else HoldKind.UNKNOWN_DATA
        return Hold(kind, device_id, doubt, "serve", tenancy.changed or None)
    if tenancy.namespace:
        return Hold(HoldKind.RETENTION, device_id, tenancy.namespace, by, tenancy.since or None)
    return None


def on_hold(hold: Hold) -> Reason:
    device, release = hold.device, f"release {hold.device}"
    ways_out = run(f"retain {device} --for NAMESPACE")
    ways_out += f"; or free it, with `{release} --erase` or `--keep-data`"
    public, waits = f"{device} is withheld, since it may hold somebody's data", ASK_THE_OPERATOR
    match hold.kind:
        case HoldKind.RETENTION:
            cause, problem = Cause.RETAINED, f"{device} is retained for the namespace {hold.reason}"
            public, remedy = (
                f"{device} holds another namespace's data",
                f"to pass it on, {ways_out}",
            )
        case HoldKind.ERASE:
            cause, public = Cause.ERASING, f"{device} is being erased"
            problem, remedy = (
                f"{public} ({hold.reason})",
                (waits := "it is free when that has ended"),
            )
        case HoldKind.FAILED_ERASE:
            cause, problem = Cause.FAILED_ERASE, f"{device} could not be erased: {hold.reason}"
            remedy = f"to try again, {run(f'{release} --erase')}"
        case HoldKind.UNIDENTIFIED:
            cause = Cause.UNIDENTIFIED
            problem = f"the serial of {device} has to be read first: {hold.reason}"
            remedy = f"{run(f'selftest {device}')} or `prepare`"
        case _:
            cause = Cause.UNKNOWN_DATA
            problem = f"{device} may hold anybody's data: {hold.reason}"
            remedy = f"say whose it is: {ways_out}"
    return Reason(cause, problem, remedy, (public, waits), is_about_data=True)


def to_be_erased(device_id: str) -> Reason:
    return on_hold(Hold(HoldKind.ERASE, device_id, "once its present pod has ended"))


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
