"""Turns a call of PreStartContainer into a request for the gate.

The call has only device IDs, and names no pod. But kubelet's checkpoint says which pod was given
just those IDs, and which other devices that pod has. If the checkpoint does not name exactly one
pod, the request is for an *unnamed* pod.

`their_ids` are the IDs as kubelet knows them. Mostly they are ours too. But a pod that an earlier
plugin has served can have an *alias* instead: the number of an IOMMU group.
"""

import logging
from collections.abc import Iterable, Sequence

from deviceplugin.core.handoff import adoption, holderreasons
from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.pods.scans import Assignment
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.node.node import Node

log = logging.getLogger(__name__)


async def request(node: Node, resource: str, their_ids: Sequence[str], deadline: float) -> Request:
    """Who is starting with these IDs. Raises Refused if kubelet had better ask again."""
    kubelet = await node.askers.read_kubelet(deadline)
    state = node.state
    aliases = _aliases(state, resource, their_ids)
    own_ids = [their_id for their_id in their_ids if their_id not in aliases.values()]
    starting = dict.fromkeys([*aliases, *own_ids], resource)

    matching = [
        assignment
        for assignment in kubelet.assignments
        if assignment.resource == resource and assignment.ids == set(their_ids)
    ]
    pods = {assignment.pod for assignment in matching}
    if len(pods) != 1:
        why = kubelet.checkpoint_problem or "kubelet's checkpoint does not name one pod for them"
        log.warning("cannot tell which pod starts with %s: %s", ", ".join(their_ids), why)
        unnamed = Request(starting, pod=None, aliases=aliases)
        unnamed = await node.askers.with_candidates(unnamed, deadline)
        if kubelet.is_checkpoint_failing and not unnamed.is_unnamed_restart:
            # Kubelet will ask again, and by then the checkpoint may name the pod.
            raise Refused(holderreasons.could_not_tell(starting, why))
        return unnamed

    pod = pods.pop()
    name = kubelet.pod_names.get(pod)
    is_disputed = node.askers.is_disputed(pod, name, their_ids)
    return Request(
        starting,
        pod,
        others=_guarded_devices(state, pod, kubelet.assignments),
        name=None if is_disputed else name,
        nodes=frozenset(path for assignment in matching for path in assignment.nodes),
        aliases=aliases,
        is_disputed=is_disputed,
        containers=tuple(each.ids for each in kubelet.assignments if each.pod == pod),
    )


def _guarded_devices(
    state: NodeState, pod: str, assignments: Iterable[Assignment]
) -> dict[str, str]:
    """All the pod's devices that have to pass our gate, each with its resource."""
    return {
        device_id: assignment.resource
        for assignment in assignments
        if assignment.pod == pod
        for device_id in assignment.ids
        if _is_guarded(state, assignment.resource, device_id)
    }


def _is_guarded(state: NodeState, resource: str, device_id: str) -> bool:
    """Whether a device that kubelet has given out as this resource has to pass our gate."""
    if device_id in state.offers_of(resource):
        return state.is_gated(resource)
    # The device is another plugin's, unless we granted it and have stopped offering it since.
    grant = state.usage.grants.get(device_id)
    return grant is not None and grant.resource == resource


def _aliases(state: NodeState, resource: str, their_ids: Sequence[str]) -> dict[str, str]:
    """Our devices behind the IDs that are group numbers, each with that ID.

    They are the members that the resource offers, or if it offers none, the members on VFIO.
    """
    alias_of = adoption.aliases(their_ids, state.inventory)
    members = alias_of.keys() & state.offers_of(resource).keys()
    if not members:
        members = {device.id for device in state.inventory.present(alias_of) if device.vfio}
    return {member: alias_of[member] for member in sorted(members)}
