"""What placement needs to know of a node: each resource's tree, free devices and partitions."""

from collections.abc import Collection, Mapping, Set

from deviceplugin.core.offers.placement.choice import Availability
from deviceplugin.core.offers.placement.tree import Tree
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.partitions import partitions_of


def trees(state: NodeState, earlier: Mapping[str, Tree]) -> dict[str, Tree]:
    """The tree of each resource that kubelet allocates. Those of `earlier` that still fit stay."""
    found = {}
    for name, pool in state.pools.items():
        tree = earlier.get(name)
        if tree and tree.pool is pool and tree.inventory is state.inventory:
            found[name] = tree
        elif state.offers_of(name):
            found[name] = Tree(pool, state.inventory)
    return found


def of(state: NodeState, tree: Tree, device_ids: Collection[str]) -> Availability:
    """A resource with these free devices. Kubelet names them for the one that it asks for."""
    return Availability(tree, device_ids, partitions_of(state, tree.pool.resource.name))


def remaining(state: NodeState, tree: Tree, taken: Set[str]) -> Availability:
    """A resource that kubelet has not asked for. Its usable devices are free, unless `taken`."""
    offers = tree.pool.offers
    free = [i for i in tree.device_ids if not (offers[i].reason or i in taken)]
    return of(state, tree, free)
