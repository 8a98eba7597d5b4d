"""PreStartContainer names no pod. This finds out who is asking, and takes them to the gate."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from deviceplugin.core import grants, reasons
from deviceplugin.core.picture import Picture
from deviceplugin.core.reasons import Refused
from deviceplugin.core.resources import Guard
from deviceplugin.core.usage import Assignment
from deviceplugin.host import kubelet
from deviceplugin.node import accounts, gate
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import in_thread

log = logging.getLogger(__name__)


async def enter(
    node: Node, resource: str, device_ids: Sequence[str], called: float, patience: float
) -> None:
    now = node.look_again(resource, device_ids)
    account = await in_thread(accounts.read_kubelet, node.paths, set(node.picture.pools))
    asking = _asking(account.assignments, resource, device_ids)
    pod = _only_pod(asking)
    if pod is None:
        problem = account.problem or "kubelet's checkpoint does not name one pod for them"
        log.warning("cannot tell which pod starts with %s: %s", ", ".join(device_ids), problem)
    for assignment in asking if pod else ():
        if stale := grants.foreign_nodes(assignment.nodes, assignment.ids, now):
            reason = reasons.stale_grant(device_ids, stale)
            log.warning("refused pod %s: %s", pod, reason)
            raise Refused(reason)

    async def still_wanted() -> None:
        """Kubelet does not cancel the call of a deleted pod, and would start it."""
        with suppress(kubelet.CheckpointError):
            assignments = (await in_thread(kubelet.read_checkpoint, node.paths)).assignments
            if pod and all(assignment.pod != pod for assignment in assignments):
                raise Refused(reasons.superseded(device_ids))
        if again := node.allocations.since(called, device_ids):
            raise Refused(reasons.superseded(again))

    entry = gate.Entry(
        dict.fromkeys(device_ids, resource),
        pod,
        _guarded_devices([each for each in account.assignments if each.pod == pod], node.picture),
        account.pod_names.get(pod or ""),
    )
    await gate.enter(node, entry, called + patience - time.monotonic(), still_wanted)


def _asking(
    assignments: Iterable[Assignment], resource: str, ids: Sequence[str]
) -> list[Assignment]:
    return [each for each in assignments if each.resource == resource and each.ids == set(ids)]


def _only_pod(assignments: Iterable[Assignment]) -> str | None:
    pods = {assignment.pod for assignment in assignments}
    return pods.pop() if len(pods) == 1 else None


def _guarded_devices(assignments: Iterable[Assignment], picture: Picture) -> dict[str, str]:
    return {
        device_id: assignment.resource
        for assignment in assignments
        if (pool := picture.pools.get(assignment.resource)) and pool.resource.guard is not Guard.OFF
        for device_id in assignment.ids & pool.offers.keys()
    }
