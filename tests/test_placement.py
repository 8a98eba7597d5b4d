from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.core.devices.device import Device, Group
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.placement import PlacementRequest, Tree
from deviceplugin.core.offers.pools import Offer, Pool
from deviceplugin.core.selection.resources import Resource
from tests.support import start

DGX2 = [(n // 8, n // 4, n // 2) for n in range(16)]


def address(index):
    return f"0000:{index + 1:02x}:00.0"


def choose(places, size, available, must=(), beside=(), busy=(), partitions=(), pool=None):
    """Each place is a NUMA node, a root port and a switch."""
    devices = {
        address(i): Device(
            address(i),
            numa_node=numa,
            upstream=(f"pci{numa}", f"port{port}", f"switch{switch}"),
            group=i,
        )
        for i, (numa, port, switch) in enumerate(places)
    }
    inventory = Inventory(devices, {i: Group(i, (address(i),)) for i in range(len(places))})
    resource = Resource("a.io/x", partitions=tuple(frozenset(map(address, p)) for p in partitions))
    offers = {address(i): Offer(devices[address(i)]) for i in pool or range(len(places))}
    wish = PlacementRequest(
        size, *(list(map(address, each)) for each in (available, must, beside, busy))
    )
    return [int(each[5:7], 16) - 1 for each in Tree(Pool(resource, offers), inventory).choose(wish)]


@pytest.mark.parametrize(
    ("size", "expected"), [(1, [4]), (2, [6, 7]), (4, [0, 1, 2, 3]), (8, list(range(8, 16)))]
)
def test_a_dgx2_with_one_gpu_taken(size, expected):
    assert choose(DGX2, size, set(range(16)) - {5}) == expected


def test_a_nic_goes_beside_the_gpu_that_was_just_allocated():
    nics = range(1, 16, 2)
    assert choose(DGX2, 1, nics, beside=[10], pool=nics) == [11]
    assert choose(DGX2, 1, set(nics) - {11}, beside=[10], pool=nics) == [9]


def test_a_partition_wins_over_a_tighter_set_and_spares_the_larger_ones():
    partitions = [[0, 2], [1, 3], [4, 6], [0, 1, 2, 3]]
    assert choose(DGX2, 2, range(16), partitions=partitions) == [4, 6]
    assert choose(DGX2, 2, range(16), must=[3], partitions=partitions) == [1, 3]
    assert choose(DGX2, 2, [8, 9, 0], partitions=partitions) == [8, 9]


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3), min_size=1, max_size=9), st.data())
def test_it_finds_what_a_brute_force_search_finds(places, data):
    def some(of, **limits):
        return data.draw(st.sets(st.sampled_from(sorted(of)), **limits))

    available = some(range(len(places)), min_size=1)
    size = data.draw(st.integers(1, len(available)))
    must, busy = some(available, max_size=size), some(available)

    def cost(chosen):
        spans, broken, room = [], [], []
        for depth in 1, 2, 3:
            total = Counter(place[:depth] for place in places)
            free = Counter(places[i][:depth] for i in available)
            entered = {places[i][:depth] for i in chosen}
            spans.append(len(entered))
            broken.append(sum(total[b] for b in entered if free[b] == total[b]))
            room.append(sum(free[b] for b in entered))
        return len(busy.intersection(chosen)), spans, broken, room

    chosen = choose(places, size, available, must, busy=busy)
    assert len(set(chosen)) == size and must <= set(chosen) <= available
    assert cost(chosen) == min(cost(c) for c in combinations(available, size) if must <= set(c))
    assert choose(places, size, sorted(available, reverse=True), must, busy=busy) == chosen


def test_it_never_returns_an_error(rig, host):
    known = host.add("01:00.0", group=1)
    plugin = start(rig)
    assert plugin.prefer(5, [known, "unknown", known], ["another"]) == [known]
    assert plugin.prefer(-1, [known]) == plugin.prefer(1, []) == []
