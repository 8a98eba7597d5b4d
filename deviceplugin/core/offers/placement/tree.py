"""The PCIe tree of one resource's devices.

Below the root come the NUMA nodes, then the root complexes, the root ports, each layer of switches,
and last the IOMMU groups. All devices hang at the same depth, so that each level can be compared.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.pools import Pool

ROOT_PORT_DEPTH = 3
"""The depth of the root ports. The root has 0, the NUMA nodes 1, and the root complexes 2."""


class Branch:
    """A place in the tree, such as a NUMA node or a switch, with all that is below it."""

    __slots__ = ("children", "depth", "parent")

    def __init__(self, parent: "Branch | None") -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[object, Branch] = {}
        """The branches below, each by its step of a route."""


Counts = Mapping[Branch, int]
"""How many of some devices each branch has. A branch that has none is left out."""


class Tree:
    """The tree of one pool. It depends on nothing that pods do, so build it once and ask often."""

    def __init__(self, pool: Pool, inventory: Inventory) -> None:
        self.pool = pool
        self.inventory = inventory
        present = pool.offers.keys() & inventory.devices.keys()
        self.device_ids = sorted(present, key=names.address_order)
        heights = (len(inventory.devices[device_id].upstream) for device_id in present)
        self._height = max(heights, default=0)
        """How many steps of each route lie between the NUMA node and the group."""
        routes = {device_id: self._route(device_id) for device_id in self.device_ids}
        self.depth = 1 + self._height
        """The depth of the lowest branches. Groups are a level only if some devices share one."""
        if len(set(routes.values())) < len(routes):
            self.depth += 1

        self.root = Branch(None)
        self.lowest = {i: self._grow(route[: self.depth]) for i, route in routes.items()}
        """The lowest branch above each device. `count` adds other resources' devices to it."""
        self.sizes = self.count(self.device_ids)
        """How many of the pool's devices each branch has, free or not."""

    def count(self, device_ids: Collection[str]) -> Counts:
        """How many of these devices each branch has. They may be another resource's."""
        for device_id in set(device_ids).difference(self.lowest):
            self.lowest[device_id] = self._nearest_branch(device_id)
        levels: list[dict[Branch, int]] = [{} for _ in range(self.depth + 1)]
        for branch, count in Counter(map(self.lowest.__getitem__, device_ids)).items():
            levels[branch.depth][branch] = count

        counts: dict[Branch, int] = {}
        for level in reversed(levels):
            counts.update(level)
            for branch, count in level.items():
                if parent := branch.parent:
                    above = levels[parent.depth]
                    above[parent] = above.get(parent, 0) + count
        return counts

    def _route(self, device_id: str) -> tuple[object, ...]:
        """The way to a device. A group's first member stands for all, so that branches nest."""
        devices = self.inventory.devices
        device = devices.get(self.inventory.member_ids(device_id)[0]) or devices[device_id]
        bridges = device.upstream[: self._height]
        # All routes are padded to one length. A device with no root port above it is padded with
        # its group, or all such devices would seem to share a port.
        has_root_port = len(bridges) >= 2  # `upstream` begins with the root complex
        filler = None if has_root_port else device.group
        padding = (filler,) * (self._height - len(bridges))
        return (device.numa_node, *bridges, *padding, device.group)

    def _grow(self, route: Iterable[object]) -> Branch:
        """Adds the branches that a route needs, and returns the last."""
        branch = self.root
        for step in route:
            if step not in branch.children:
                branch.children[step] = Branch(branch)
            branch = branch.children[step]
        return branch

    def _nearest_branch(self, device_id: str) -> Branch:
        """The branch at which the way to another resource's device leaves this tree."""
        branch = self.root
        if device_id not in self.inventory.devices:
            return branch
        for step in self._route(device_id):
            if step not in branch.children:
                break
            branch = branch.children[step]
        return branch
