"""Chooses one container's devices of one resource.

Kubelet asks for a pod's resources in random order, and does not say what else the pod wants. So the
first resource is chosen as if the others were to follow: a NIC whose GPU is free is better than one
whose GPU is taken. A later resource is chosen beside what the pod has got by then.

If one of the resource's partitions is free and fits the request, the cheapest of those wins.
Otherwise any set may.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.offers.placement import costs, search
from deviceplugin.core.offers.placement.costs import Bill, BranchFacts, DeviceFacts, Neighbours
from deviceplugin.core.offers.placement.tree import ROOT_PORT_DEPTH, Branch, Counts, Tree


class Availability(Struct, frozen=True):
    """One resource's devices, and which of them a new pod could get."""

    tree: Tree
    free: Collection[str]
    partitions: Sequence[frozenset[str]] = ()


class PlacementRequest(Struct, frozen=True):
    """One container's call of GetPreferredAllocation, with what else we know just then."""

    size: int
    must_include: Collection[str] = ()
    granted: Sequence[Collection[str]] = ()
    """What the same pod has probably just been given, with an item for each resource."""
    busy: Collection[str] = ()
    """The devices for which the pod would wait, or of whose group another pod has a part."""
    retained: Collection[str] = ()
    """The devices that only one namespace can start on, in a pool that is meant for all."""


def choose(
    request: PlacementRequest, own: Availability, others: Sequence[Availability] = ()
) -> list[str]:
    """The best devices for the request, by address. If too few are free, all of them.

    `others` are the resources that the pod may yet ask for.
    """
    if request.size <= 0 or not own.tree.device_ids:
        return []
    neighbourhoods = [
        _Neighbourhood(own.tree, other, request.size) for other in others if other.free
    ]
    expected = [_expected_set(request, own, each) for each in neighbourhoods]
    chosen = _Chooser(request, own, neighbourhoods, list(filter(None, expected))).best()
    return sorted(chosen, key=names.address_order)


class _Neighbourhood:
    """Where another resource's devices are in the tree of ours, for a request of `size`."""

    def __init__(self, tree: Tree, other: Availability, size: int) -> None:
        self.other = other
        self._tree = tree
        self._sizes = tree.count(other.tree.device_ids)
        self._free = tree.count(other.free)

        with_neighbours: Counter[int] = Counter()
        for branch in self._sizes:
            with_neighbours[branch.depth] += tree.sizes.get(branch, 0)
        ours, theirs = len(tree.device_ids), len(other.tree.device_ids)
        self._shared_depth = max(
            (depth for depth, count in with_neighbours.items() if count > ours / 2), default=0
        )
        """The lowest level at which most of our devices share a branch with one of the others."""
        self._is_wired = self._shared_depth >= ROOT_PORT_DEPTH

        # A drive on each processor of a GPU server is no partner of the GPUs. Nor are NICs of which
        # too few are left for this pod.
        has_enough = len(other.free) * math.ceil(ours / theirs) >= size
        self._is_partner = has_enough and (self._is_wired or theirs >= ours)

    def of(self, branch: Branch) -> Neighbours:
        are_partners = self._is_partner and branch.depth <= self._shared_depth
        return Neighbours(self._sizes.get(branch, 0), self._free.get(branch, 0), are_partners)

    def per_device(self) -> int:
        """How many of the others are wired to each device of ours, such as two GPUs to a NIC."""
        if not self._is_wired:
            return 1
        shared = [branch for branch in self._sizes if branch.depth == self._shared_depth]
        theirs = sum(self._sizes[branch] for branch in shared)
        ours = sum(self._tree.sizes[branch] for branch in shared)
        return max(theirs // ours, 1)


def _expected_set(
    request: PlacementRequest, own: Availability, neighbourhood: _Neighbourhood
) -> Collection[str]:
    """What the pod should get of another resource with partitions, if it asks for that next.

    Empty if the resource has no partitions, or if none has room.
    """
    other = neighbourhood.other
    if not other.partitions:
        return ()
    for size in request.size * neighbourhood.per_device(), request.size:
        seen_from_there = [_Neighbourhood(other.tree, own, size)]
        next_request = PlacementRequest(size, granted=request.granted)
        chosen = _Chooser(next_request, other, seen_from_there, expected=()).best()
        if len(chosen) == size and any(each.issuperset(chosen) for each in other.partitions):
            return chosen
    return ()


class _Chooser:
    """The facts of one request, and the search through them."""

    def __init__(
        self,
        request: PlacementRequest,
        own: Availability,
        neighbourhoods: Sequence[_Neighbourhood],
        expected: Sequence[Collection[str]],
    ) -> None:
        self._tree = tree = own.tree
        offered = {*own.free, *request.must_include}
        free = [device_id for device_id in tree.device_ids if device_id in offered]
        self._size = min(request.size, len(free))
        self._device_bills = _device_bills(tree, free, request)
        """What each free device costs by itself, lowest address first."""
        self._required = self._device_bills.keys() & request.must_include

        self._free = tree.count(free)
        self._granted: list[Counts] = [tree.count(each) for each in request.granted]
        self._expected: list[Counts] = [tree.count(each) for each in expected]
        self._neighbourhoods = neighbourhoods

        self._partitions = own.partitions
        self._intact = {each for each in own.partitions if each <= self._device_bills.keys()}
        """The partitions that are wholly free."""
        self._partitions_with: dict[str, list[frozenset[str]]] = defaultdict(list)
        for partition in own.partitions:
            for device_id in partition:
                self._partitions_with[device_id].append(partition)

    def best(self) -> Collection[str]:
        if not self._size:
            return ()
        if not self._partitions:
            return self._cheapest_among(self._device_bills)
        fitting = [
            partition
            for partition in self._partitions
            if partition in self._intact
            and len(partition) == self._size
            and partition >= self._required
        ]
        candidates = fitting or self._sets_that_spare_partitions()
        bills = {frozenset(chosen): self._bill_of(chosen) for chosen in candidates}
        scale = costs.Scale(bills.values())
        return min(bills, key=lambda chosen: scale.cost(bills[chosen]))

    def _sets_that_spare_partitions(self) -> Iterator[Collection[str]]:
        """The sets to compare when no partition fits the request.

        The search knows only the costs of devices and branches, and what a set does to the
        partitions is neither. So it is asked in several ways, and the answers are compared.
        """
        if self._size == 1:  # here it is a cost of the device after all
            bills = self._device_bills.items()
            yield self._cheapest_among({i: bill + self._partition_bill([i]) for i, bill in bills})
            return
        yield self._cheapest_among(self._device_bills)

        outside_intact = {
            device_id: bill
            for device_id, bill in self._device_bills.items()
            if self._intact.isdisjoint(self._partitions_with[device_id])
        }
        if len(outside_intact) >= self._size:
            yield self._cheapest_among(outside_intact)

        for partition in self._partitions:
            free = sorted(self._device_bills.keys() & partition, key=names.address_order)
            if len(free) >= self._size:
                yield self._cheapest_among({i: self._device_bills[i] for i in free})

    def _cheapest_among(self, device_bills: Mapping[str, Bill]) -> list[str]:
        return search.cheapest_set(self._tree, self._size, device_bills, self._facts_of)

    def _facts_of(self, branch: Branch) -> BranchFacts:
        size, free = self._tree.sizes[branch], self._free[branch]
        if not (self._granted or self._neighbourhoods):
            return BranchFacts(branch.depth, size, free)  # the same, but quicker
        granted = tuple([counts.get(branch, 0) for counts in self._granted])
        expected = tuple([counts.get(branch, 0) for counts in self._expected])
        neighbours = tuple([each.of(branch) for each in self._neighbourhoods])
        return BranchFacts(branch.depth, size, free, granted, expected, neighbours)

    def _bill_of(self, chosen: Collection[str]) -> Bill:
        """All that one set is charged."""
        bills = [self._partition_bill(chosen), *(self._device_bills[i] for i in chosen)]
        for branch, taken in self._tree.count(chosen).items():
            charges = costs.branch_charges(self._facts_of(branch), taken)
            bills.append(costs.bill(charges, branch.depth))
        return tuple(charge for bill in bills for charge in bill)

    def _partition_bill(self, chosen: Collection[str]) -> Bill:
        overlapped = {each for device_id in chosen for each in self._partitions_with[device_id]}
        is_scattered = not any(partition.issuperset(chosen) for partition in overlapped)
        charges = costs.partition_charges(overlapped & self._intact, is_scattered=is_scattered)
        return costs.bill(charges)


def _device_bills(tree: Tree, free: Sequence[str], request: PlacementRequest) -> dict[str, Bill]:
    """What each free device costs by itself."""
    host = tree.inventory
    granted = [device for device_ids in request.granted for device in host.present(device_ids)]
    in_same_group = {member for device in granted for member in host.member_ids(device.id)}
    required, busy = set(request.must_include), set(request.busy)
    retained = set(request.retained)

    found = dict.fromkeys(free, costs.bill(costs.device_charges(DeviceFacts())))
    for device_id in found.keys() & (required | in_same_group | busy | retained):
        facts = DeviceFacts(
            is_required=device_id in required,
            is_in_same_group=device_id in in_same_group,
            is_busy=device_id in busy,
            is_retained=device_id in retained,
        )
        found[device_id] = costs.bill(costs.device_charges(facts))
    return found
