"""PreStartContainer names no pod. Kubelet's checkpoint says who is asking."""

import logging
from collections.abc import Sequence

from deviceplugin.core.handoff import Request
from deviceplugin.core.resources import Guard
from deviceplugin.node import accounts
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import in_thread

log = logging.getLogger(__name__)


async def request(node: Node, resource: str, device_ids: Sequence[str]) -> Request:
    account = await in_thread(accounts.read_kubelet, node.paths, set(node.state.pools))
    starting = dict.fromkeys(device_ids, resource)
    asking = [a for a in account.assignments if a.resource == resource and a.ids == set(device_ids)]
    if len({assignment.pod for assignment in asking}) != 1:
        problem = account.problem or "kubelet's checkpoint does not name one pod for them"
        log.warning("cannot tell which pod starts with %s: %s", ", ".join(device_ids), problem)
        return Request(starting, None)
    pod = asking[0].pod
    others = {
        device_id: each.resource
        for each in account.assignments
        if each.pod == pod
        and (pool := node.state.pools.get(each.resource))
        and pool.resource.guard is not Guard.OFF
        for device_id in each.ids & pool.offers.keys()
    }
    nodes = frozenset().union(*(assignment.nodes for assignment in asking))
    return Request(starting, pod, others, account.pod_names.get(pod), nodes=nodes)
