"""How far a look can be trusted, and what else `doctor` and the changing commands ask of the pods.

The gate needs none of this. A command does: it has no gate, so before it takes a device away it has
to know of every pod that kubelet has granted one, and of all that could not be seen.
"""

import os
from collections.abc import Iterable, Mapping

from deviceplugin.core.devices.device import CONTROL_NODE
from deviceplugin.core.handoff import adoption
from deviceplugin.core.pods.scans import Assignment, Presence
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Guard
from deviceplugin.core.state.hostfacts import PodCgroups, UsageScan
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.host import rights
from deviceplugin.host.devices import nvidia
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cgroups, kubelet
from deviceplugin.look.kubeletfacts import KubeletFacts
from deviceplugin.look.observations import Observations
from deviceplugin.look.settings import Settings
from deviceplugin.store import locks
from deviceplugin.store import seen as seen_devices
from deviceplugin.store.documents import Ledger, Served


def of(
    settings: Settings, seen: Observations, state: NodeState, vanished: Mapping[str, str]
) -> UsageScan:
    """The survey that goes with this state. `vanished` has what `serve` lists as lost."""
    machine, store, guards = settings.machine, settings.store, state.config.guards
    has_kubelet = _may_exist(machine.kubelet_socket)
    grants: list[Assignment] | None = []
    if has_kubelet or seen.kubelet.listed is not None:
        grants = _kubelets_grants(machine, seen.kubelet)
    return UsageScan(
        usage=state.usage,
        kubelet_socket=machine.kubelet_socket,
        has_kubelet=has_kubelet,
        unseen=(*seen.problems, *_silence(machine, seen.kubelet), *machine.missing_rights(guards)),
        granted=None if grants is None else _pods_by_device(grants, seen.kubelet, state),
        pods=_pod_cgroups(machine, seen.kubelet, state.usage),
        serving=locks.is_taken(store, locks.SERVE),
        has_served=store.exists(Served) or store.exists(Ledger),
        vanished=vanished,
        last_seen=seen_devices.absent(store, state.inventory),
        shared_with_kubevirt=tuple(sorted(kubelet.served_by_kubevirt(machine, state.pools))),
        host_grants=_granted_on_host_drivers(machine, grants or (), seen.kubelet, state),
        boot_id=seen.host.boot_id,
        unguarded=() if Guard.FULL in guards else tuple(machine.missing_rights([Guard.FULL])),
        preparing=locks.is_taken(store, locks.PREPARE),
        as_root=os.geteuid() == 0,
        vgpu_types=seen.stored.vgpu_types,
        mdev_types=seen.stored.mdev_types,
        holds_unknown=seen.stored.holds_unknown,
    )


def _may_exist(path: str) -> bool:
    """Whether the file exists, or could: kubelet's directory is closed to all but root."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _is_kubelet_running(machine: Machine) -> bool:
    return rights.listener(machine.kubelet_socket) is not None


def _silence(machine: Machine, facts: KubeletFacts) -> list[Reason]:
    """The doubt about a kubelet that runs and does not answer. A stopped one starts no pod."""
    return [facts.unknown] if facts.unknown and _is_kubelet_running(machine) else []


def _kubelets_grants(machine: Machine, facts: KubeletFacts) -> list[Assignment] | None:
    """What kubelet has granted to the pods that may still be there. None if it will not tell."""
    if facts.listed is not None:
        listed = facts.listed.items()
        return [Assignment(pod, resource, frozenset([i])) for (resource, i), pod in listed]
    if facts.checkpoint_problem:
        return None
    # The checkpoint also has pods that have ended. With no kubelet to make a cgroup, as before its
    # start at boot, a pod that has no cgroup is one of those.
    existing = None if _is_kubelet_running(machine) else cgroups.pods(machine)
    return [each for each in facts.assignments if existing is None or each.pod in existing]


def _pods_by_device(
    grants: Iterable[Assignment], facts: KubeletFacts, state: NodeState
) -> dict[str, str]:
    numbered = facts.by_group_number.union(state.pools)
    return {
        device_id: grant.pod
        for grant in grants
        for device_id in adoption.devices_of(grant, state.inventory, numbered)
    }


def _granted_on_host_drivers(
    machine: Machine, grants: Iterable[Assignment], facts: KubeletFacts, state: NodeState
) -> dict[str, str]:
    """Each device that another plugin has granted on its host driver, with the pod that has it."""
    for_vfio = {*facts.by_group_number, *state.pools}
    for_vfio.update(name for owner in state.usage.owners for name in owner.given.values())
    for_vfio.update(each.resource for each in facts.assignments if CONTROL_NODE in each.nodes)
    on_host = [d for d in state.inventory.devices.values() if d.driver and not d.vfio]
    return {
        device.id: grant.pod
        for grant in grants
        if grant.resource not in for_vfio
        for device in on_host
        if device.id in grant.ids
        or any(nvidia.may_be_granted_as(machine, device, i) for i in grant.ids)
    }


def _pod_cgroups(machine: Machine, facts: KubeletFacts, usage: Usage) -> PodCgroups:
    at_gate = sorted(facts.pod_names.keys() & usage.waiting)
    found = cgroups.look(machine, dict.fromkeys(at_gate))
    missing = tuple(pod for pod, cgroup in found.items() if cgroup.presence is Presence.MISSING)
    return PodCgroups(facts.pod_count, len(cgroups.pods(machine) or ()), missing)
