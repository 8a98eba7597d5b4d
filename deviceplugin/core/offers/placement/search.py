"""Finds the cheapest set of devices in a tree, whatever the costs mean.

A set's cost is a sum over its devices and over the branches that it enters. So this is a knapsack
over the tree: from the leaves up, each branch gets the cheapest way to take 1, 2, 3… devices from
it. Branches of the same *shape*, with like facts and like children, share one solution. That keeps
thousands of devices cheap.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter

from deviceplugin.core.offers.placement import costs
from deviceplugin.core.offers.placement.costs import Bill, BranchFacts, Cost
from deviceplugin.core.offers.placement.tree import Branch, Tree

_Picks = tuple[tuple[int, int], ...]
"""Which children to take from, by their positions, and how many devices from each."""
_Solutions = dict[int, tuple[Cost, _Picks]]
"""The cheapest way to take each count of devices, from 1 up."""
_Shape = tuple[BranchFacts, tuple[int, ...]]
"""A branch's facts, and the sorted numbers of its children's shapes."""
_Child = tuple[int, Branch | str]
"""The number of a shape, with the branch or the device that has it."""
_shape_number = itemgetter(0)


def cheapest_set(
    tree: Tree,
    size: int,
    device_bills: Mapping[str, Bill],
    facts_of: Callable[[Branch], BranchFacts],
) -> list[str]:
    """The cheapest `size` devices among those of `device_bills`, which has to have enough."""
    shapes = _Shapes(tree, device_bills, facts_of)
    solutions = _solve(shapes, size)

    def take(count: int, shape: int, source: Branch | str) -> Iterator[str]:
        if isinstance(source, str):
            yield source
            return
        _, picks = solutions[shape][count]
        for position, from_child in picks:
            yield from take(from_child, *shapes.children[source][position])

    root_shape = len(solutions) - 1
    return list(take(size, root_shape, tree.root))


class _Shapes:
    """The distinct shapes of a tree, numbered from the leaves up. A device's shape is its bill."""

    def __init__(
        self,
        tree: Tree,
        device_bills: Mapping[str, Bill],
        facts_of: Callable[[Branch], BranchFacts],
    ) -> None:
        distinct_bills = dict.fromkeys(device_bills.values())
        self.of_devices = {bill: number for number, bill in enumerate(distinct_bills)}
        self.of_branches: dict[_Shape, int] = {}
        self.children: dict[Branch, list[_Child]] = {}
        """The children that have free devices, in the order of their shapes."""

        level: dict[Branch, list[_Child]] = defaultdict(list)
        for device_id, bill in device_bills.items():
            level[tree.lowest[device_id]].append((self.of_devices[bill], device_id))
        while level:
            self.children.update(level)
            above: dict[Branch, list[_Child]] = defaultdict(list)
            for branch, children in level.items():
                children.sort(key=_shape_number)  # so that like branches look alike
                shape = facts_of(branch), tuple(map(_shape_number, children))
                next_number = len(self.of_devices) + len(self.of_branches)
                number = self.of_branches.setdefault(shape, next_number)
                if branch.parent:
                    above[branch.parent].append((number, branch))
            level = above


def _solve(shapes: _Shapes, limit: int) -> list[_Solutions]:
    """The solutions of each shape, by its number, for up to `limit` devices."""
    entry_bills = {
        (facts, taken): costs.bill(costs.branch_charges(facts, taken), facts.depth)
        for facts in {facts for facts, _ in shapes.of_branches}
        for taken in range(1, min(facts.free, limit) + 1)
    }
    scale = costs.Scale([*shapes.of_devices, *entry_bills.values()])
    entry_costs = {key: scale.cost(bill) for key, bill in entry_bills.items()}

    solutions: list[_Solutions] = [{1: (scale.cost(bill), ())} for bill in shapes.of_devices]
    for facts, child_shapes in shapes.of_branches:
        below = _combine([solutions[shape] for shape in child_shapes], limit)
        solutions.append(
            {
                count: (costs.plus(cost, entry_costs[facts, count]), picks)
                for count, (cost, picks) in below.items()
            }
        )
    return solutions


def _combine(children: Sequence[_Solutions], limit: int) -> _Solutions:
    """The cheapest way to take each count of devices from these children together."""
    best: _Solutions = {}
    useless = None
    for position, child in enumerate(children):
        if child is useless:
            continue
        merged = _merge(best, child, position, limit)
        if merged == best:
            useless = child  # then no further child of that shape can help either
        best = merged
    return best


def _merge(earlier: _Solutions, child: _Solutions, position: int, limit: int) -> _Solutions:
    """The solutions once the child at this position may be used beside the earlier ones."""
    merged = dict(earlier)
    for count, (cost, _) in child.items():
        if count not in merged or cost < merged[count][0]:
            merged[count] = cost, ((position, count),)
    if not earlier:
        return merged

    # Adding costs is the slow part, and most counts are served better without a split.
    least_of_any_split = costs.plus(_least(earlier), _least(child))
    for count in range(2, min(len(earlier) + len(child), limit) + 1):
        if count in merged and merged[count][0] <= least_of_any_split:
            continue
        fewest, most = max(count - len(earlier), 1), min(count - 1, len(child))
        for from_child in range(fewest, most + 1):
            earlier_cost, picks = earlier[count - from_child]
            cost = costs.plus(earlier_cost, child[from_child][0])
            if count not in merged or cost < merged[count][0]:
                merged[count] = cost, (*picks, (position, from_child))
    return merged


def _least(solutions: _Solutions) -> Cost:
    cost, _ = min(solutions.values())
    return cost
