"""Which of the available devices a container should get.

**The cost.** A set of devices has a cost, and the cheapest set wins. The cost has five terms:

1. `_OWN`: what each device brings by itself. It gains if kubelet must include it, or if the same
   pod was just given another function of its group. It loses if it is busy. Last, a partition
   loses for the other free partitions that it overlaps.
2. `_SPAN`: the branches of the PCIe tree that the set spans: NUMA nodes, then root complexes, root
   ports, each layer of switches, and groups.
3. `_NEARNESS`: a gain for each branch that a device shares with what the same pod was just given.
4. `_BREAKING`: the size of the wholly free branches that the set breaks into.
5. `_GAPS`: the free devices in the branches that the set enters, so small gaps are filled first.

A term only breaks the ties of those before it. Within a term, each level of the tree only breaks
the ties of the levels above it. So a cost is really a long tuple of counts, compared from the left.

**The packing.** Tuples are slow to add, so that tuple is packed into one integer, with a digit of
24 bits for each count. `Tree._weight` gives the value of one digit, and a cost is a sum of counts
times weights. No count comes near the size of a digit, so the integers compare as the tuples would.
That holds for gains too, which are negative counts.

**The search.** If one of the resource's `partitions` is free and fits the request, the cheapest of
those wins. Otherwise any set may. Each term is a sum over devices or over branches, so the best set
is a knapsack over the tree: from the leaves up, each branch gets the cheapest way to take 0, 1, 2…
devices from it. Branches of the same *shape*, with like children at like costs, share one solution.
That keeps thousands of devices cheap.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.pools import Pool

_DIGIT_BITS = 24

# The terms of the cost, from the one that weighs most.
_OWN = 1
_SPAN = 2
_NEARNESS = 3
_BREAKING = 4
_GAPS = 5

# The digits of the term `_OWN`, from the one that weighs most. The other terms have one for each
# depth of the tree.
_MUST_INCLUDE = 0
_SAME_GROUP = 1
_BUSY = 2
_SPOILED_PARTITIONS = 3
_OWN_DIGITS = 4

_Route = tuple[object, ...]
"""The way to a device: NUMA node, bridges, group. A branch is named by the way that leads to it."""
_Solutions = list[tuple[int, tuple[int, ...]]]
"""For each count of devices from 0: the least cost, and the positions of the devices to take."""
_TAKE_NOTHING = (0, ())
"""The solution for 0 devices."""
_Branch = tuple[int, list[str]]
"""A branch's shape, and its free devices. The positions in the shape's solutions index those."""


class PlacementRequest(Struct, frozen=True):
    """One container's call of GetPreferredAllocation, with what else we know just then."""

    size: int
    available: Collection[str]
    must_include: Collection[str] = ()
    beside: Collection[str] = ()
    """What the same pod has probably just been given, of other resources."""
    busy: Collection[str] = ()
    """The devices for which the pod would wait, or of whose group another pod has a part."""


class Tree:
    """The PCIe tree of one pool's devices. Build it once for each pool, and ask it often."""

    def __init__(self, pool: Pool, inventory: Inventory) -> None:
        self._inventory = inventory
        self._partitions = pool.resource.partitions
        device_ids = sorted(pool.offers.keys() & inventory.devices.keys(), key=names.address_order)
        heights = (len(inventory.devices[device_id].upstream) for device_id in device_ids)
        self._height = max(heights, default=0)
        """How many steps of each route lie between the NUMA node and the group."""
        self._routes = {device_id: self._route(device_id) for device_id in device_ids}
        self._depth = 1 + self._height
        """How many steps of a route count. The group does only where some devices share one."""
        if len(set(self._routes.values())) < len(device_ids):
            self._depth += 1
        self._sizes = self._count(device_ids)
        """How many of the pool's devices each branch has, free or not."""

    def _count(self, device_ids: Iterable[str]) -> Mapping[_Route, int]:
        """How many of these devices each branch has."""
        counts = Counter([self._routes[device_id][: self._depth] for device_id in device_ids])
        for route, count in list(counts.items()):
            for depth in range(1, self._depth):
                counts[route[:depth]] += count
        return counts

    def _route(self, device_id: str) -> _Route:
        """The way to a device. A group's first member stands for all, so that branches nest."""
        devices = self._inventory.devices
        device = devices.get(self._inventory.member_ids(device_id)[0]) or devices[device_id]
        bridges = device.upstream[: self._height]
        # All routes are padded to one length. A device with no root port above it is padded with
        # its group, or all such devices would seem to share a port.
        has_root_port = len(bridges) >= 2  # `upstream` begins with the root complex
        filler = None if has_root_port else device.group
        padding = (filler,) * (self._height - len(bridges))
        return (device.numa_node, *bridges, *padding, device.group)

    def choose(self, request: PlacementRequest) -> list[str]:
        """The best devices for the request, by address. If too few are available, all of them."""
        offered = {*request.available, *request.must_include}
        free = [device_id for device_id in self._routes if device_id in offered]
        size = min(request.size, len(free))
        if size <= 0:
            return []
        own_costs = self._own_costs(free, request)
        chosen = self._best_partition(size, own_costs, request) or self._best_set(size, own_costs)
        return sorted(chosen, key=names.address_order)

    def _weight(self, term: int, digit: int) -> int:
        """What a count of 1 costs in this digit of this term. Lower numbers weigh more in both."""
        digits_per_term = self._depth + _OWN_DIGITS  # enough for either kind of term
        digits_of_later_terms = (_GAPS - term) * digits_per_term
        later_digits_of_term = digits_per_term - 1 - digit
        return 1 << (_DIGIT_BITS * (digits_of_later_terms + later_digits_of_term))

    def _own_costs(self, free: Sequence[str], request: PlacementRequest) -> Mapping[str, int]:
        """What each free device costs by itself, which is the terms `_OWN` and `_NEARNESS`."""
        costs = dict.fromkeys(free, 0)

        def charge(device_ids: Iterable[str], amount: int) -> None:
            for device_id in costs.keys() & device_ids:
                costs[device_id] += amount

        host = self._inventory
        beside = [device.id for device in host.present(request.beside)]
        in_same_group = (member for device_id in beside for member in host.member_ids(device_id))
        charge(request.must_include, -self._weight(_OWN, _MUST_INCLUDE))
        charge(in_same_group, -self._weight(_OWN, _SAME_GROUP))
        charge(request.busy, self._weight(_OWN, _BUSY))

        routes_beside = [self._route(device_id) for device_id in beside]
        for depth in range(1, self._depth + 1):
            shared_branches = {route[:depth] for route in routes_beside} & self._sizes.keys()
            if shared_branches:
                nearby = (
                    device_id
                    for device_id in free
                    if self._routes[device_id][:depth] in shared_branches
                )
                charge(nearby, -self._weight(_NEARNESS, depth))
        return costs

    def _entry_cost(self, branch: _Route, free: int) -> int:
        """The cost of taking anything at all from a branch that has `free` devices left."""
        depth = len(branch)
        cost = self._weight(_SPAN, depth) + free * self._weight(_GAPS, depth)
        if free == self._sizes[branch]:
            cost += free * self._weight(_BREAKING, depth)
        return cost

    def _best_partition(
        self, size: int, own_costs: Mapping[str, int], request: PlacementRequest
    ) -> Collection[str]:
        """The cheapest partition that is wholly free and fits the request. Empty if none does."""
        intact = [partition for partition in self._partitions if partition <= own_costs.keys()]
        fitting = [
            partition
            for partition in intact
            if len(partition) == size and partition.issuperset(request.must_include)
        ]
        if not fitting:
            return ()
        free_in = self._count(own_costs)

        def cost(partition: frozenset[str]) -> int:
            own = sum(own_costs[device_id] for device_id in partition)
            # Taking this partition spoils every other that overlaps it, for later pods.
            spoiled = sum(len(other) for other in intact if not other.isdisjoint(partition))
            branches = self._count(partition)
            entries = sum(self._entry_cost(branch, free_in[branch]) for branch in branches)
            return own + spoiled * self._weight(_OWN, _SPOILED_PARTITIONS) + entries

        return min(fitting, key=cost)

    def _best_set(self, size: int, own_costs: Mapping[str, int]) -> list[str]:
        """The cheapest set of `size` free devices, found level by level from the leaves up."""
        shapes = _Shapes(size)
        leaf_shapes = {cost: shapes.leaf(cost) for cost in sorted(set(own_costs.values()))}
        level: dict[_Route, list[_Branch]] = defaultdict(list)  # each branch with its children
        for device_id, cost in own_costs.items():
            level[self._routes[device_id][: self._depth]].append((leaf_shapes[cost], [device_id]))
        for _ in range(self._depth):
            level = self._solve_level(level, shapes)

        # Only the root is left, whose route is empty and which costs nothing to enter.
        child_shapes, devices = _join(level[()])
        root = shapes.branch(child_shapes, entry_cost=0)
        _, positions = shapes.solutions[root][size]
        return [devices[position] for position in positions]

    def _solve_level(
        self, level: Mapping[_Route, list[_Branch]], shapes: "_Shapes"
    ) -> dict[_Route, list[_Branch]]:
        """Finds the shape of each branch of a level, and returns the level above."""
        above: dict[_Route, list[_Branch]] = defaultdict(list)
        known_shapes: dict[tuple[int, ...], int] = {}
        for route, children in level.items():
            child_shapes, devices = _join(children)
            # Within one level, the size and the children settle the cost of entry too.
            key = (self._sizes[route], *child_shapes)
            if key not in known_shapes:
                entry_cost = self._entry_cost(route, len(devices))
                known_shapes[key] = shapes.branch(child_shapes, entry_cost)
            above[route[:-1]].append((known_shapes[key], devices))
        return above


def _join(children: list[_Branch]) -> tuple[list[int], list[str]]:
    """The children's shapes, sorted so that like branches look alike, and their devices in turn."""
    children.sort(key=itemgetter(0))
    shapes = [shape for shape, _ in children]
    return shapes, [device_id for _, devices in children for device_id in devices]


class _Shapes:
    """The solutions for each distinct shape of branch, for up to `limit` devices.

    A shape is known by its number, which is its index in `solutions`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._widths: list[int] = []
        """How many free devices each shape has."""
        self.solutions: list[_Solutions] = []

    def leaf(self, cost: int) -> int:
        """Adds the shape of a single device, and returns its number."""
        take_it = (cost, (0,))
        return self._add([_TAKE_NOTHING, take_it], width=1)

    def branch(self, children: Sequence[int], entry_cost: int) -> int:
        """Adds the shape of a branch whose children have these sorted shapes, and numbers it."""
        best: _Solutions = [_TAKE_NOTHING]
        offset = 0  # the position of the first device of the children that come next
        for shape, copies in Counter(children).items():
            width = self._widths[shape]
            for copy in range(min(copies, self._limit)):
                merged = self._merge(best, self.solutions[shape], offset + copy * width)
                if merged == best:
                    break  # then no further copy can help either
                best = merged
            offset += copies * width
        entered = [(cost + entry_cost, positions) for cost, positions in best[1:]]
        return self._add([_TAKE_NOTHING, *entered], width=offset)

    def _merge(self, best: _Solutions, child: _Solutions, offset: int) -> _Solutions:
        """The solutions once one more child may be used, whose devices begin at `offset`."""
        merged = list(best)
        for from_child, (child_cost, child_positions) in enumerate(child[1:], start=1):
            within_limit = best[: self._limit + 1 - from_child]
            for count, (earlier_cost, positions) in enumerate(within_limit, start=from_child):
                cost = earlier_cost + child_cost
                is_first = count == len(merged)
                if is_first or cost < merged[count][0]:
                    shifted = (offset + position for position in child_positions)
                    solution = (cost, (*positions, *shifted))
                    if is_first:
                        merged.append(solution)
                    else:
                        merged[count] = solution
        return merged

    def _add(self, solutions: _Solutions, width: int) -> int:
        self.solutions.append(solutions)
        self._widths.append(width)
        return len(self._widths) - 1
