"""The partitions of each resource: the sets of its devices that can work together.

Whatever needs a resource's partitions asks `partitions_of`, and asks again for each new state.
"""

from collections.abc import Collection

from deviceplugin.core.names import address_order
from deviceplugin.core.pods.owners import Owner, by_value
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.state.nodestate import NodeState


def partitions_of(state: NodeState, resource: str) -> tuple[frozenset[str], ...]:
    """The resource's partitions, each as a set of device IDs. Most resources have none.

    Under `fabric` they are those of Fabric Manager's last list.
    """
    pool = state.pools.get(resource)
    if not pool:
        return ()
    if pool.resource.fabric and state.board:
        ours = (each.gpus for each in state.board.partitions if each.is_ours)
        return tuple(gpus for gpus in ours if gpus <= pool.offers.keys())
    return pool.resource.partitions


def why_no_partition(state: NodeState, resource: str, granted: Collection[str]) -> Reason | None:
    """What to tell a pod whose devices are no partition. A single device needs none."""
    partitions = partitions_of(state, resource)
    if not partitions or len(granted) < 2 or frozenset(granted) in partitions:
        return None
    listed = ", ".join(sorted(granted, key=address_order))
    problem = (
        f"{listed} were granted together, but are no partition of {resource}, "
        "so they may not be linked to each other"
    )
    sizes = sorted({len(partition) for partition in partitions})
    if len(granted) in sizes:
        remedy = f"re-create the pod when a partition of {len(granted)} devices is free"
    else:
        remedy = f"ask for as many devices as a partition has: {' or '.join(map(str, sizes))}"
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def why_claim_is_no_partition(state: NodeState, owner: Owner) -> list[Reason]:
    """As `why_no_partition`, for each resource of a DRA claim, which never meets Allocate."""
    if not owner.claim:
        return []
    by_resource = by_value(owner.given).items()
    found = (why_no_partition(state, resource, granted) for resource, granted in by_resource)
    return [reason for reason in found if reason]
