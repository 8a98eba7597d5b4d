"""Which devices placement chooses, by example and against brute force on small random trees."""

import random
from collections import Counter
from itertools import combinations, permutations

import pytest

from deviceplugin.core.devices.device import Device, Group
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.placement import choice
from deviceplugin.core.offers.placement.choice import Availability, PlacementRequest
from deviceplugin.core.offers.placement.tree import Tree
from deviceplugin.core.offers.pools import Offer, Pool
from deviceplugin.core.selection.resources import Resource

DGX2 = [(n // 8, n // 4, n // 2) for n in range(16)]
TREES = 100


def addresses(numbers):
    return [f"0000:{number + 1:02x}:00.0" for number in numbers]


class Server:
    """Devices that are known by their numbers. Each place is a NUMA node, a port and a switch."""

    def __init__(self, places):
        self.places = places
        ids = addresses(range(len(places)))
        devices = {
            ids[n]: Device(
                ids[n], numa_node=numa, upstream=(f"pci{numa}", f"p{port}", f"s{switch}"), group=n
            )
            for n, (numa, port, switch) in enumerate(places)
        }
        self.inventory = Inventory(devices, {n: Group(n, (i,)) for n, i in enumerate(ids)})

    def supply(self, pool, free=None, partitions=()):
        offers = {i: Offer(self.inventory.devices[i]) for i in addresses(pool)}
        tree = Tree(Pool(Resource("a.io/x"), offers), self.inventory)
        sets = [frozenset(addresses(partition)) for partition in partitions]
        return Availability(tree, addresses(pool if free is None else free), sets)

    def choose(self, size, supply, others=(), must=(), granted=(), busy=()):
        earlier = [addresses(granted)] if granted else []
        request = PlacementRequest(size, addresses(must), earlier, addresses(busy))
        return [int(i[5:7], 16) - 1 for i in choice.choose(request, supply, others)]

    def both(self, first_size, first, second_size, second):
        """What one pod gets of two resources, which kubelet asks for in this order."""
        chosen = self.choose(first_size, first, [second])
        return chosen, self.choose(second_size, second, granted=chosen)

    def distance(self, fewer, more):
        """The least sum of distances, if each of `fewer` gets one of `more` to itself."""

        def between(a, b):
            return sum(self.places[a][:depth] != self.places[b][:depth] for depth in (1, 2, 3))

        return min(sum(map(between, fewer, each)) for each in permutations(more, len(fewer)))


def choose(places, size, free, partitions=(), pool=None, **more):
    server = Server(places)
    return server.choose(size, server.supply(pool or range(len(places)), free, partitions), **more)


def some(generator, numbers, chance):
    return [number for number in numbers if generator.random() < chance]


@pytest.mark.parametrize(
    ("size", "expected"), [(1, [4]), (2, [6, 7]), (4, [0, 1, 2, 3]), (8, list(range(8, 16)))]
)
def test_a_dgx2_with_one_gpu_taken(size, expected):
    assert choose(DGX2, size, set(range(16)) - {5}) == expected


def test_a_nic_goes_beside_the_gpu_that_was_just_allocated():
    nics = range(1, 16, 2)
    assert choose(DGX2, 1, nics, granted=[10], pool=nics) == [11]
    assert choose(DGX2, 1, set(nics) - {11}, granted=[10], pool=nics) == [9]


def test_a_partition_wins_over_a_tighter_set_and_spares_the_larger_ones():
    partitions = [[0, 2], [1, 3], [4, 6], [0, 1, 2, 3]]
    assert choose(DGX2, 2, range(16), partitions=partitions) == [4, 6]
    assert choose(DGX2, 2, range(16), must=[3], partitions=partitions) == [1, 3]
    assert choose(DGX2, 2, [8, 9, 0], partitions=partitions) == [8, 9]


def test_a_set_that_is_smaller_than_every_partition_goes_into_one_that_is_broken():
    fours = [range(0, 8, 2), range(1, 8, 2), range(8, 16, 2), range(9, 16, 2)]
    assert choose(DGX2, 2, set(range(16)) - {9}, partitions=fours) == [13, 15]
    assert choose(DGX2, 2, set(range(16)) - {8, 9}, partitions=fours) in ([12, 14], [13, 15])
    assert choose(DGX2, 2, range(16), partitions=fours) == [0, 2]


def test_gpus_that_share_a_nic_stay_together():
    server = Server(DGX2[:8] + DGX2[:8:2])
    gpus, nics = server.supply(range(8)), server.supply(range(8, 12))
    assert server.both(2, gpus, 1, nics) == ([0, 1], [8])
    assert server.both(4, gpus, 2, nics) == ([0, 1, 2, 3], [8, 9])
    partitions = [[0, 1], [2, 3], [4, 5], [6, 7], [0, 1, 2, 3], [4, 5, 6, 7]]
    for known in (), partitions:
        one_taken = server.supply(range(8), range(1, 8), known)
        assert server.both(2, nics, 4, one_taken) == ([10, 11], [4, 5, 6, 7])


def test_each_gpu_gets_a_vf_of_its_own_nic():
    server = Server(DGX2[:8:2] + [place for place in DGX2[:8:2] for _ in range(4)])
    gpus, vfs = server.both(2, server.supply(range(4)), 2, server.supply(range(4, 20)))
    assert server.distance(gpus, vfs) == 0


@pytest.mark.parametrize("drives", [[(0, 0, 0)], [(0, 9, 9), (1, 9, 9)]])
def test_a_few_drives_do_not_draw_gpus_across_numa_nodes(drives):
    server = Server(DGX2 + drives)
    gpus = server.supply(range(16), [0, *range(8, 16)])
    assert server.choose(2, gpus, [server.supply(range(16, len(server.places)), [16])]) == [8, 9]


def test_a_nic_with_no_gpu_beside_it_is_left_for_last():
    server = Server(DGX2[:8:2] + DGX2[:8:2] + [(0, 9, 9), (0, 9, 9)])
    assert server.both(2, server.supply(range(4, 10)), 2, server.supply(range(4)))[0] in (
        [4, 5],
        [6, 7],
    )


@pytest.mark.parametrize("seed", range(3))
def test_one_resource_gets_what_brute_force_finds(seed):
    generator = random.Random(seed)
    for _ in range(TREES):
        check_one_resource(generator)


def check_one_resource(generator):
    pool = range(generator.randint(1, 9))
    granted = range(len(pool), len(pool) + generator.choice([0, 0, 1, 3]))
    places = [tuple(generator.choices((0, 1), k=3)) for _ in (*pool, *granted)]
    free = some(generator, pool, 0.8) or [0]
    size = generator.randint(1, len(free))
    must, busy = some(generator, free, 0.1)[:size], some(generator, free, 0.2)

    def cost(chosen):
        paired, near, spans, broken, room = [], [], [], [], []
        for depth in 1, 2, 3:
            total, left, taken, beside = (
                Counter(places[n][:depth] for n in each) for each in (pool, free, chosen, granted)
            )
            paired.append(-(taken & beside).total())
            near.append(-sum(taken[branch] for branch in beside))
            spans.append(len(taken))
            broken.append(sum(total[branch] for branch in taken if left[branch] == total[branch]))
            room.append(sum(left[branch] for branch in taken))
        return len(set(busy) & set(chosen)), paired, near, spans, broken, room

    rest = {"pool": pool, "must": must, "busy": busy, "granted": granted}
    chosen = choose(places, size, free, **rest)
    assert len(set(chosen)) == size and set(must) <= set(chosen) <= set(free)
    assert cost(chosen) == min(cost(c) for c in combinations(free, size) if set(must) <= set(c))
    assert choose(places, size, free[::-1], **rest) == chosen


@pytest.mark.parametrize("has_partitions", [False, True])
@pytest.mark.parametrize("per_switch", [(1,), (2,), (1, 2)])
def test_in_any_order_no_free_gpus_and_nics_were_nearer_to_each_other(per_switch, has_partitions):
    generator = random.Random(0)
    for _ in range(TREES):
        check_two_resources(generator, per_switch, has_partitions)


def check_two_resources(generator, per_switch, has_partitions):
    places = []
    while len(places) < 6:
        switch = *generator.choices((0, 1), k=2), len(places)
        places += [switch] * generator.choice(per_switch)
    server = Server(places + places)
    gpus, nics = range(len(places)), range(len(places), 2 * len(places))
    # The others are quarantined, or pods have them.
    free_gpus, free_nics = some(generator, gpus, 0.7) or gpus, some(generator, nics, 0.7) or nics
    size = generator.randint(1, min(len(free_gpus), len(free_nics), 3))
    partitions = [sorted(generator.sample(gpus, size)) for _ in range(4 * has_partitions)]
    usable = [partition for partition in partitions if set(partition) <= set(free_gpus)]
    if partitions and not usable:
        return

    gpu_supply = server.supply(gpus, free_gpus, partitions)
    nic_supply = server.supply(nics, free_nics)
    least = min(server.distance(c, free_nics) for c in usable or combinations(free_gpus, size))
    gpus_first = server.both(size, gpu_supply, size, nic_supply)
    nics_first = server.both(size, nic_supply, size, gpu_supply)
    for got_gpus, got_nics in gpus_first, nics_first[::-1]:
        assert server.distance(got_gpus, got_nics) == server.distance(got_gpus, free_nics)
        if usable:
            assert got_gpus in usable
        else:
            assert server.distance(got_gpus, got_nics) == least


def test_a_single_device_spoils_no_more_partitions_than_it_must():
    generator = random.Random(0)
    for _ in range(TREES):
        partitions = [set(generator.sample(range(8), generator.choice((2, 4)))) for _ in range(4)]
        free = some(generator, range(8), 0.8) or [0]
        intact = {frozenset(partition) for partition in partitions if partition <= set(free)}
        spoiled = {n: sum(len(each) for each in intact if n in each) for n in free}
        (chosen,) = choose(DGX2[:8], 1, free, partitions)
        assert spoiled[chosen] == min(spoiled.values())
