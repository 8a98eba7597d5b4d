"""The partitions of each resource: the sets of its devices that can work together.

Whatever needs a resource's partitions asks `partitions_of`, and asks again for each new state.
"""

from deviceplugin.core.state.nodestate import NodeState


def partitions_of(state: NodeState, resource: str) -> tuple[frozenset[str], ...]:
    """The resource's partitions, each as a set of device IDs. Most resources have none."""
    pool = state.pools.get(resource)
    return pool.resource.partitions if pool else ()
