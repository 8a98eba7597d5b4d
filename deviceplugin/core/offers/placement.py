"""Which of the available devices a container should get.

A set of devices has a cost, and the cheapest set wins. In order of weight, the cost counts:

1. what each device brings by itself: kubelet's must-include, the card of which the same pod was
   just given another function, a holder that it would have to wait for;
2. the branches of the PCIe tree that the set spans: NUMA nodes, then root complexes, root ports,
   each layer of switches, and groups;
3. the distance from what the same pod was just given;
4. the size of the wholly free branches that it breaks into, from the top of the tree down;
5. the free devices in the branches that it enters, so that small gaps are filled first.

Each term is a sum over devices or over branches, so the best set is a knapsack over the tree.
Branches of the same shape share one solution, which keeps thousands of devices cheap.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.pools import Pool

_DIGIT = 24
"""Bits for each term. A cost is one integer, so that adding and comparing are single steps."""

_Route = tuple[object, ...]
"""NUMA node, bridges, group. A branch is named by the part of the route that leads to it."""
_Solutions = list[tuple[int, tuple[int, ...]]]
"""For each count from 0: the least cost, and the positions of the devices that have it."""
_Branch = tuple[int, list[str]]
"""A shape's number, and the free devices below in that shape's order."""


class PlacementRequest(Struct, frozen=True):
    size: int
    available: Collection[str]
    must_include: Collection[str] = ()
    beside: Collection[str] = ()
    """What the same pod has probably just been given, of other resources."""
    busy: Collection[str] = ()
    """Devices whose group somebody else has, or was given a part of."""


class Tree:
    """The places of one pool's devices. Build it once for each pool, and ask it often."""

    def __init__(self, pool: Pool, inventory: Inventory) -> None:
        self._inventory = inventory
        self._partitions = pool.resource.partitions
        ids = sorted(pool.offers.keys() & inventory.devices.keys(), key=names.address_order)
        self._height = max((len(inventory.devices[i].upstream) for i in ids), default=0)
        self._routes = {device_id: self._route(device_id) for device_id in ids}
        # Where no group is shared, that level costs every set the same.
        shared = len(set(self._routes.values())) < len(ids)
        self._depth = self._height + (2 if shared else 1)
        self._sizes = self._count(ids)

    def _count(self, device_ids: Iterable[str]) -> Mapping[_Route, int]:
        """How many of these each branch has."""
        counts = Counter([self._routes[device_id][: self._depth] for device_id in device_ids])
        for route, count in list(counts.items()):
            for depth in range(1, self._depth):
                counts[route[:depth]] += count
        return counts

    def _route(self, device_id: str) -> _Route:
        """A group's first member stands for it, so branches nest."""
        devices = self._inventory.devices
        device = devices.get(self._inventory.member_ids(device_id)[0]) or devices[device_id]
        bridges = device.upstream[: self._height]
        padding = (device.group if len(bridges) < 2 else None,) * (self._height - len(bridges))
        return (device.numa_node, *bridges, *padding, device.group)

    def choose(self, request: PlacementRequest) -> list[str]:
        offered = {*request.available, *request.must_include}
        free = [device_id for device_id in self._routes if device_id in offered]
        size = min(request.size, len(free))
        if size <= 0:
            return []
        own_costs = self._own_costs(free, request)
        chosen = self._best_partition(size, own_costs, request) or self._best_set(size, own_costs)
        return sorted(chosen, key=names.address_order)

    def _weight(self, term: int, depth: int = 0) -> int:
        """Term 1 weighs most, and within a term the top of the tree does."""
        stride = self._depth + 4
        return 1 << _DIGIT * ((5 - term) * stride + stride - 1 - depth)

    def _own_costs(self, free: Sequence[str], request: PlacementRequest) -> Mapping[str, int]:
        costs = dict.fromkeys(free, 0)

        def charge(device_ids: Iterable[str], amount: int) -> None:
            for device_id in costs.keys() & device_ids:
                costs[device_id] += amount

        beside = [i for i in request.beside if i in self._inventory.devices]
        charge(request.must_include, -self._weight(1, 0))
        charge((m for i in beside for m in self._inventory.member_ids(i)), -self._weight(1, 1))
        charge(request.busy, self._weight(1, 2))
        routes = [self._route(device_id) for device_id in beside]
        for depth in range(1, self._depth + 1):
            if near := {route[:depth] for route in routes} & self._sizes.keys():
                nearby = (i for i in free if self._routes[i][:depth] in near)
                charge(nearby, -self._weight(3, depth))
        return costs

    def _entry_cost(self, branch: _Route, free: int) -> int:
        """Of taking anything from a branch that has `free` devices left."""
        depth, whole = len(branch), free if free == self._sizes[branch] else 0
        return (
            self._weight(2, depth) + whole * self._weight(4, depth) + free * self._weight(5, depth)
        )

    def _best_partition(
        self, size: int, own_costs: Mapping[str, int], request: PlacementRequest
    ) -> Collection[str]:
        intact = [part for part in self._partitions if part <= own_costs.keys()]
        fitting = [p for p in intact if len(p) == size and p.issuperset(request.must_include)]
        if not fitting:
            return ()
        left = self._count(own_costs)

        def cost(part: frozenset[str]) -> int:
            spoiled = sum(len(other) for other in intact if not other.isdisjoint(part))
            entries = sum(self._entry_cost(branch, left[branch]) for branch in self._count(part))
            return sum(own_costs[i] for i in part) + spoiled * self._weight(1, 3) + entries

        return min(fitting, key=cost)

    def _best_set(self, size: int, own_costs: Mapping[str, int]) -> list[str]:
        shapes = _Shapes(size)
        leaves = {cost: shapes.leaf(cost) for cost in sorted(set(own_costs.values()))}
        families: dict[_Route, list[_Branch]] = defaultdict(list)
        for device_id, cost in own_costs.items():
            families[self._routes[device_id][: self._depth]].append((leaves[cost], [device_id]))
        for _ in range(self._depth):
            known: dict[tuple[int, ...], int] = {}
            level, families = families, defaultdict(list)
            for route, children in level.items():
                below, devices = _join(children)
                key = (self._sizes[route], *below)
                if key not in known:
                    known[key] = shapes.branch(below, self._entry_cost(route, len(devices)))
                families[route[:-1]].append((known[key], devices))
        below, devices = _join(families[()])
        return [devices[at] for at in shapes.solutions[shapes.branch(below, 0)][size][1]]


def _join(children: list[_Branch]) -> tuple[list[int], list[str]]:
    children.sort(key=itemgetter(0))
    return [shape for shape, _ in children], [i for _, devices in children for i in devices]


class _Shapes:
    """The solutions for each distinct shape of branch, for up to `limit` devices."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._widths: list[int] = []
        self.solutions: list[_Solutions] = []

    def leaf(self, cost: int) -> int:
        return self._add([(0, ()), (cost, (0,))], 1)

    def branch(self, children: Sequence[int], entry_cost: int) -> int:
        best: _Solutions = [(0, ())]
        offset = 0
        for shape, copies in Counter(children).items():
            width = self._widths[shape]
            for copy in range(min(copies, self._limit)):
                merged = self._merge(best, self.solutions[shape], offset + copy * width)
                if merged == best:
                    break  # then no further copy can help either
                best = merged
            offset += copies * width
        return self._add([best[0], *((cost + entry_cost, at) for cost, at in best[1:])], offset)

    def _merge(self, best: _Solutions, child: _Solutions, offset: int) -> _Solutions:
        merged = list(best)
        for taken, (extra, more) in enumerate(child[1:], 1):
            for count, (cost, at) in enumerate(best[: self._limit + 1 - taken], taken):
                if count == len(merged):
                    merged.append((cost + extra, (*at, *(offset + each for each in more))))
                elif cost + extra < merged[count][0]:
                    merged[count] = (cost + extra, (*at, *(offset + each for each in more)))
        return merged

    def _add(self, solutions: _Solutions, width: int) -> int:
        self.solutions.append(solutions)
        self._widths.append(width)
        return len(self._widths) - 1
