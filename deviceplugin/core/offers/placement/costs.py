"""What a set of devices costs.

A cost is a tuple of counts, and tuples are compared from the left. The counts stand in the order of
`Term`, so a term only breaks the ties of those before it. A term about branches has one count for
each level of the tree, from the NUMA nodes down. A gain is a negative count.

A set's cost is the sum of three parts, each with a function below: what each device brings by
itself, what each branch charges for the devices taken from it, and what the set does to partitions.

To add a preference, give it its place in `Term`, and yield it from one of those functions. If it
needs a new fact, add a field to `DeviceFacts` or `BranchFacts`, and fill that in `choice.py`.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from operator import add
from typing import NamedTuple


class Term(IntEnum):
    """The things that a set is judged by, from the one that weighs most."""

    REQUIRED = auto()
    """A gain for each device that kubelet must include."""
    SAME_GROUP = auto()
    """A gain for each device of whose group the pod has just got another function."""
    RETAINED = auto()
    """The devices for which a pod of another namespace would wait for ever."""
    BUSY = auto()
    """The devices for which the pod would have to wait."""
    PAIRED = auto()
    """A gain for each device that has one of the pod's other devices to itself, in its branch."""
    NEAR = auto()
    """A gain for each device whose branch has any of the pod's other devices."""
    EXPECTED = auto()
    """As PAIRED, with the partition of another resource that the pod would get next."""
    STRANDED = auto()
    """The devices that are left with no free partner, such as a NIC whose GPU is taken."""
    SPOILED = auto()
    """The size of the wholly free partitions that the set overlaps."""
    SCATTERED = auto()
    """1 if the resource has partitions, and none of them contains the set."""
    SPAN = auto()
    """The branches that the set spans."""
    NEIGHBOURS = auto()
    """The devices whose neighbours are not all free, or that have none."""
    BREAKING = auto()
    """The size of the wholly free branches that the set breaks into."""
    GAPS = auto()
    """The free devices in the branches that the set enters, so that small gaps are filled first."""


Charges = Iterator[tuple[Term, int]]
"""What the functions below yield: a term, and an amount of it."""
Bill = tuple[tuple[Term, int, int], ...]
"""Charges that have got their level: each has a term, a depth and an amount."""
Cost = tuple[int, ...]
"""The sums of a bill's amounts, in the order of their weight."""


class DeviceFacts(NamedTuple):
    """All that the cost of one free device depends on."""

    is_required: bool = False
    is_in_same_group: bool = False
    is_busy: bool = False
    is_retained: bool = False


class Neighbours(NamedTuple):
    """Another resource's devices in one branch, such as the NICs under a GPU's switch."""

    size: int
    free: int
    are_partners: bool
    """Whether the server is built to use both resources together, with pairs at this level."""


class BranchFacts(NamedTuple):
    """All that the cost of one branch depends on. The tuples have an item for each resource."""

    depth: int
    size: int
    free: int
    granted: tuple[int, ...] = ()
    """How many devices the pod has just got in this branch."""
    expected: tuple[int, ...] = ()
    """How many devices the pod would get in this branch, of the resources with partitions."""
    neighbours: tuple[Neighbours, ...] = ()
    """The devices of the resources that the pod may yet ask for."""


def device_charges(device: DeviceFacts) -> Charges:
    """What a device costs by itself."""
    if device.is_required:
        yield Term.REQUIRED, -1
    if device.is_in_same_group:
        yield Term.SAME_GROUP, -1
    if device.is_retained:
        yield Term.RETAINED, 1
    if device.is_busy:
        yield Term.BUSY, 1


def branch_charges(branch: BranchFacts, taken: int) -> Charges:
    """What it costs to take that many devices from a branch. `taken` is at least 1."""
    yield Term.SPAN, 1
    yield from _fragmentation(branch.size, branch.free)
    for granted in branch.granted:
        if granted:
            yield Term.PAIRED, -min(taken, granted)
            yield Term.NEAR, -taken
    for expected in branch.expected:
        yield Term.EXPECTED, -min(taken, expected)
    for neighbours in branch.neighbours:
        yield from _neighbour_charges(branch, neighbours, taken)


def _fragmentation(size: int, free: int) -> Charges:
    """What later pods lose when a set enters a branch of that size."""
    if free == size:
        yield Term.BREAKING, size
    yield Term.GAPS, free


def _neighbour_charges(branch: BranchFacts, neighbours: Neighbours, taken: int) -> Charges:
    """What it costs if the pod goes on to ask for the neighbours' resource."""
    # Two GPUs under a switch with one NIC share that NIC. If each claimed a NIC for itself, a
    # pod's GPUs would be spread over the whole of an empty server.
    with_any_free = with_all_free = 0  # how many devices here have any or all neighbours free
    if neighbours.free:
        with_any_free = neighbours.free * math.ceil(branch.size / neighbours.size)
        with_all_free = neighbours.free * branch.size // neighbours.size
    if neighbours.are_partners:
        yield Term.STRANDED, max(taken - with_any_free, 0)
        yield Term.NEIGHBOURS, max(taken - with_all_free, 0)
        yield from _fragmentation(neighbours.size, neighbours.free)
    else:
        # A lone drive beside one GPU is no reason to span two NUMA nodes.
        yield Term.NEIGHBOURS, -min(taken, with_all_free)


def partition_charges(spoiled: Iterable[frozenset[str]], *, is_scattered: bool) -> Charges:
    """What a set costs that overlaps these wholly free partitions."""
    yield Term.SPOILED, sum(len(partition) for partition in spoiled)
    if is_scattered:
        yield Term.SCATTERED, 1


def bill(charges: Charges, depth: int = 0) -> Bill:
    """Some charges at one level of the tree. Those that are of no branch have depth 0."""
    return tuple((term, depth, amount) for term, amount in charges if amount)


class Scale:
    """Turns bills into costs that can be added to and compared with each other.

    A cost has a count only for the terms and levels that occur in the `bills`. Few of them occur in
    any one request, and short tuples are quicker to add.
    """

    def __init__(self, bills: Iterable[Bill]) -> None:
        occurring = sorted({(term, depth) for each in bills for term, depth, _ in each})
        self._positions = {key: position for position, key in enumerate(occurring)}

    def cost(self, of: Bill) -> Cost:
        counts = [0] * len(self._positions)
        for term, depth, amount in of:
            counts[self._positions[term, depth]] += amount
        return tuple(counts)


def plus(first: Cost, second: Cost) -> Cost:
    return tuple(map(add, first, second))
