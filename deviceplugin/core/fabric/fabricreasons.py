"""Each "no" that is about NVLink partitions, or about Fabric Manager."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from deviceplugin.core.fabric.board import Partition
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Fabric

_NEW_PODS_WAIT = "so no new pod gets its GPUs"


def _listed(gpus: Collection[str]) -> str:
    return ", ".join(sorted(gpus))


# Why Fabric Manager cannot be asked.


def not_asked_yet() -> Reason:
    problem = "Fabric Manager has yet to list its NVLink partitions"
    return Reason(Cause.UNREADABLE, problem, "wait a few seconds")


def no_library(fabric: Fabric, error: str) -> Reason:
    problem = f"cannot load Fabric Manager's library {fabric.library} ({error}), {_NEW_PODS_WAIT}"
    remedy = "install it on the node, or give its path as `fabric.library`"
    return Reason(Cause.UNREADABLE, problem, remedy)


def not_listening(fabric: Fabric) -> Reason:
    problem = f"Fabric Manager does not listen on {fabric.socket}, {_NEW_PODS_WAIT}"
    remedy = f"start it, with `FM_CMD_UNIX_SOCKET_PATH={fabric.socket}` in its fabricmanager.cfg"
    return Reason(Cause.UNREADABLE, problem, remedy)


def wrong_mode() -> Reason:
    problem = f"Fabric Manager is not in the mode for shared NVSwitches, {_NEW_PODS_WAIT}"
    remedy = "set `FABRIC_MODE=1` in its fabricmanager.cfg, and restart it"
    return Reason(Cause.UNREADABLE, problem, remedy)


def still_starting() -> Reason:
    problem = f"Fabric Manager is still starting, {_NEW_PODS_WAIT}"
    # In that mode it waits to be told which partitions are active, which we do not claim to know.
    remedy = "if that lasts, set `FABRIC_MODE_RESTART=0` in its fabricmanager.cfg, and restart it"
    return Reason(Cause.UNREADABLE, problem, remedy)


def misbehaves(what: str) -> Reason:
    """`what` says how a call has ended, such as "has not answered in 5 s"."""
    problem = f"Fabric Manager or its library {what}, {_NEW_PODS_WAIT}"
    remedy = "mend what its log says, and check that the library is of the same version"
    return Reason(Cause.UNREADABLE, problem, remedy)


def change_failed(verb: str, partition: Partition, why: str) -> Reason:
    problem = (
        f"Fabric Manager could not {verb} partition {partition.id} "
        f"({_listed(partition.gpus)}): {why}"
    )
    return Reason(Cause.FAULT, problem, "mend what its log says; it is tried again by itself")


# Why one GPU is withheld.


def no_module_id(gpu: str) -> Reason:
    problem = f"{gpu} has no module ID of its own, so its NVLink partitions are not known"
    remedy = "give it the one that `nvidia-smi -q` shows, under `fabric.modules`"
    return Reason(Cause.UNIDENTIFIED, problem, remedy)


def in_no_partition(gpu: str, module: int) -> Reason:
    problem = f"Fabric Manager lists no partition that {gpu} (module {module}) could start in"
    remedy = "it leaves out those of a GPU that has failed, so mend what its log says"
    return Reason(Cause.FAULT, problem, remedy)


def active_with_others(partition: Partition) -> Reason:
    problem = (
        f"the active NVLink partition {partition.id} links {_listed(partition.gpus)}, "
        "and not all of its GPUs are served with `fabric`"
    )
    remedy = "have whoever activated it deactivate it, or serve all of its GPUs with `fabric`"
    return Reason(Cause.IN_USE, problem, remedy)


# Why a pod cannot have its GPUs.


def no_partition(gpus: Collection[str], free_sizes: Sequence[int]) -> Reason:
    """Allocate's refusal, which fails the pod for good."""
    sizes = " or ".join(map(str, free_sizes))
    free = f"a partition of {sizes} GPUs is free" if free_sizes else "no partition is free"
    problem = f"{_listed(gpus)} are no NVLink partition, and on this node {free}"
    remedy = "make the pod anew, with as many GPUs as a free partition has"
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def no_partition_at_gate(gpus: Collection[str]) -> Reason:
    problem = f"Fabric Manager cannot link {_listed(gpus)} for it, since they are no partition"
    remedy = (
        "make the pod anew; a claim for N GPUs needs the constraint "
        f"`matchAttribute: {DOMAIN}/partitionN`"
    )
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def in_use(partition: Partition, holder: Reason) -> Reason:
    """The partition is in a pod's way, and `holder` names whoever keeps it active."""
    about = f"NVLink partition {partition.id} has to be deactivated first, but"
    public = holder.public and (f"{about} {holder.public[0]}", holder.public[1])
    return replace(holder, problem=f"{about} {holder.problem}", public=public)


def still_linked(gpu: str) -> Reason:
    """A pod that has no partition of its own would start in the one that the last pod has left."""
    problem = f"{gpu} may still be in an active NVLink partition"
    remedy = (
        "that is deactivated once no pod has any of its GPUs, if we can reach Fabric Manager; "
        "in the chart, that takes `fabric` on a resource, or `fabric.keep: true`"
    )
    return Reason(Cause.IN_USE, problem, remedy)


# What is wrong under a running pod. We change nothing there, so each remedy needs a new pod.


def not_linked(gpu: str) -> Reason:
    problem = (
        f"{gpu} is in no active NVLink partition, so the VM may have no NVLink: Fabric Manager has "
        "restarted, or the pod began before `fabric` was set"
    )
    return Reason(Cause.FAULT, problem, "restart the VM when it suits, which activates one")


def links_two_pods(partition: Partition) -> Reason:
    problem = (
        f"the active NVLink partition {partition.id} ({_listed(partition.gpus)}) links the GPUs of "
        "several pods, which may reach each other's memory"
    )
    return Reason(Cause.FAULT, problem, "stop all of those VMs, and then start them again")
