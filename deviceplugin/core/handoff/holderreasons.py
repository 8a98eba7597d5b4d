"""Each "no" that is about who holds a device, or about not being able to tell.

A reason that names a pod, or a pod's process, also has `public` words for the other tenants.
"""

from collections.abc import Iterable, Sequence

from deviceplugin.core.offers import kinds
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Evidence, Process
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.reasons import ASK_THE_OPERATOR, Cause, Reason, run

_MAX_PROCESSES_SHOWN = 3


def being_changed(device_ids: Iterable[str]) -> Reason:
    problem = f"`prepare`, `bind` or `selftest` is at work on {', '.join(device_ids)}"
    return Reason(Cause.HELD, problem, "it is free when that has ended")


def other_plugin(device_id: str, resource: str) -> Reason:
    problem = f"another plugin offers {device_id} as {resource}"
    remedy = (
        "stop that plugin, or exclude the device from one of the two; KubeVirt's own plugin stops "
        "once that name has `externalResourceProvider: true`"
    )
    return Reason(Cause.OTHER_PLUGIN, problem, remedy)


def granted(device_id: str, pod: str) -> Reason:
    """Why a command leaves a device alone whose pod has yet to pass the gate."""
    problem = f"kubelet has granted {unit_name(device_id)} to pod {pod}"
    return Reason(Cause.OWNED, problem, "delete that pod first")


def granted_elsewhere(device_id: str, resource: str) -> Reason:
    problem = f"kubelet has given {device_id} to a pod as {resource}"
    return Reason(Cause.OWNED, problem, "it is free when that pod is gone")


def claimed_elsewhere(device_id: str, claim: RivalClaim) -> Reason:
    """A pod has the device's group through a claim of another DRA driver."""
    what = f"has the IOMMU group of {device_id} from the DRA driver {claim.driver}"
    remedy = "it is free when that pod is gone"
    namespace, _, _ = claim.pod.partition("/")
    return Reason(
        Cause.OWNED,
        f"pod {claim.pod} {what}",
        remedy,
        public=(f"another pod {what}", remedy),
        namespace=namespace,
    )


def owned(device_id: str, owner: Owner) -> Reason:
    """The device's unit has an owner that is still a holder."""
    cause = Cause.OWNED
    problem = f"{unit_name(device_id)} belongs to {owner}"
    if owner.claim and owner.claim.non_pods:  # the claim is reserved for something that is no pod
        cause = Cause.HELD
        remedy = "it is free when that entry has left the claim's reservedFor"
    elif owner.claim:
        remedy = "it is free when that pod and its claim have let go"
    else:
        resources = sorted(set(owner.given.values()))
        problem += f", which got it as {', '.join(resources)}"
        remedy = "it is free when that pod's last process has ended"
    public = f"{unit_name(device_id)} belongs to another pod", "it is free when that has let go"
    return Reason(cause, problem, remedy, public, owner.namespace)


def unit_name(device_id: str) -> str:
    """What a sentence calls the device's unit, such as "the IOMMU group of 0000:3b:00.0"."""
    return f"{kinds.of_id(device_id).UNIT_NAME} {device_id}"


def held_by_processes(device_id: str, processes: Sequence[Process]) -> Reason:
    """Processes have the device's unit open, or may have. The first one decides the wording."""
    who = ", ".join(map(str, processes[:_MAX_PROCESSES_SHOWN]))
    if len(processes) > _MAX_PROCESSES_SHOWN:
        who += f" and {len(processes) - _MAX_PROCESSES_SHOWN} more"
    public = None
    if any(process.pod for process in processes):
        public = (
            f"{device_id} is in use by a process of another pod",
            "it is free when that has ended",
        )
    if processes[0].evidence is Evidence.ENABLED:
        problem = f"{device_id} is open, by a process that `handoffGuard: pods` cannot see"
        remedy = (
            f"end that process; to see which it is, {run('status')} as root on the node, or in our "
            "pod once the chart has `handoffGuard: true`"
        )
        return Reason(Cause.HELD, problem, remedy)
    if processes[0].evidence is Evidence.UNREADABLE:
        problem = f"{device_id} is in use, perhaps by {who}, whose open files cannot be read"
        remedy = "end whatever uses it; `doctor` names any right that we lack"
        return Reason(Cause.HELD, problem, remedy, public)
    problem = f"{unit_name(device_id)} is held by {who}"
    return Reason(Cause.HELD, problem, "it is free when that process closes it or exits", public)


def could_not_tell(device_ids: Iterable[str], why: object) -> Reason:
    problem = f"cannot tell whether {', '.join(device_ids)} is free: {why}"
    remedy = (
        "try again, as kubelet does by itself; if this lasts, repair what fails or hangs on the "
        "node"
    )
    return Reason(Cause.HELD, problem, remedy)


def unfinished_look(device_ids: Iterable[str]) -> Reason:
    """The look for holders has not ended in time."""
    why = "reading the host's processes and pods takes too long, as when a file system hangs"
    return could_not_tell(device_ids, why)


def superseded(device_ids: Iterable[str]) -> Reason:
    """Kubelet has allocated the devices again while this pod was at the gate."""
    problem = f"{', '.join(device_ids)} was allocated again while this pod waited for it"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, kubelet will ask again")


def not_in_checkpoint(device_ids: Iterable[str]) -> Reason:
    problem = f"kubelet's checkpoint no longer gives {', '.join(device_ids)} to the pod that asks"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, re-create it")


def shared_in_checkpoint(device_ids: Iterable[str], pods: Iterable[str]) -> Reason:
    """Kubelet's checkpoint has the same devices for several pods, so it names none of them."""
    gives = f"kubelet's checkpoint gives {', '.join(device_ids)} to several pods"
    doubt = "so there is no telling which one asks"
    return Reason(
        Cause.BAD_REQUEST,
        f"{gives} ({', '.join(pods)}), {doubt}",
        "delete those pods; kubelet corrects its checkpoint when it admits the next one",
        public=(f"{gives}, {doubt}", ASK_THE_OPERATOR),
    )


def no_cgroup(who: str, *, by_processes: bool) -> Reason:
    """The guard finds no cgroup for a pod.

    `by_processes` says that the guard can do without the cgroup, so this is only a warning.
    """
    remedy = (
        "check that kubelet has `cgroupsPerQOS: true`, that its checkpoint can be read, and that "
        "the node's /sys/fs/cgroup is mounted here"
    )
    if by_processes:
        outcome = "goes by open files alone"
    else:
        outcome = "lets it have no device"
        remedy += "; or use `handoffGuard: true`"
    problem = (
        f"the hand-off guard finds no cgroup for {who}, so it could not tell when that pod is "
        f"gone, and {outcome}"
    )
    return Reason(Cause.UNREADABLE, problem, remedy)
