"""PreStartContainer names no pod. Kubelet's checkpoint says who is asking."""

import logging
from collections.abc import Sequence

from deviceplugin.core.handoff import adoption, holderreasons
from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.node.node import Node

log = logging.getLogger(__name__)


async def request(node: Node, resource: str, their_ids: Sequence[str], deadline: float) -> Request:
    account, state = await node.askers.read_kubelet(deadline), node.state
    aliases = _aliases(state, resource, their_ids)
    starting = dict.fromkeys(
        [*aliases, *(i for i in their_ids if i not in aliases.values())], resource
    )
    asking = [a for a in account.assignments if a.resource == resource and a.ids == set(their_ids)]
    if len({assignment.pod for assignment in asking}) != 1:
        problem = (
            account.checkpoint_problem or "kubelet's checkpoint does not name one pod for them"
        )
        log.warning("cannot tell which pod starts with %s: %s", ", ".join(their_ids), problem)
        unnamed = await node.askers.with_candidates(
            Request(starting, None, aliases=aliases), deadline
        )
        if account.is_checkpoint_failing and not unnamed.is_unnamed_restart:
            raise Refused(
                holderreasons.could_not_tell(starting, problem)
            )  # it may name the pod next time
        return unnamed
    pod = asking[0].pod
    others = {
        device_id: each.resource
        for each in account.assignments
        if each.pod == pod
        for device_id in each.ids
        if _is_guarded(state, each.resource, device_id)
    }
    nodes = frozenset().union(*(assignment.nodes for assignment in asking))
    is_disputed = node.askers.is_disputed(pod, name := account.pod_names.get(pod), their_ids)
    name = None if is_disputed else name
    return Request(starting, pod, others, name, None, nodes, aliases, is_disputed=is_disputed)


def _is_guarded(state: NodeState, resource: str, device_id: str) -> bool:
    if device_id in state.offers_of(resource):
        return state.is_gated(resource)
    return (
        granted := state.usage.grants.get(device_id)
    ) is not None and granted.resource == resource


def _aliases(state: NodeState, resource: str, their_ids: Sequence[str]) -> dict[str, str]:
    """Of a group that goes by its number: the members that we offer, or else the bound ones."""
    found, offers = adoption.aliases(their_ids, state.inventory), state.offers_of(resource)
    bound = (i for i in found if (device := state.inventory.devices.get(i)) and device.vfio)
    return {i: found[i] for i in sorted(found.keys() & offers.keys() or bound)}
