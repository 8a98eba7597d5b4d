import pytest

from deviceplugin.core.offers import pools
from deviceplugin.core.selection.resources import Api, Config, CountedAs
from tests.decisions.hosts import AUDIO, GPU, HOST, NAME, SOLO, VF, changed, resource, without

WHOLE, PARTS = resource(NAME, GPU, AUDIO, unit=CountedAs.GROUP), resource(NAME, GPU, AUDIO)
FIRST, EVERY = resource("a.io/first", SOLO), resource()

POOLS = {
    "a group goes by its first member": (HOST, [WHOLE], [], {NAME: {GPU: None}}),
    "or by the one that a pod has": (HOST, [WHOLE], [AUDIO], {NAME: {AUDIO: None}}),
    "functions": (HOST, [PARTS], [], {NAME: {GPU: None, AUDIO: None}}),
    "one card is never on both APIs": (
        HOST,
        [resource(NAME, GPU), resource("a.io/dra", AUDIO, api=Api.DRA)],
        [],
        {NAME: {GPU: None}, "a.io/dra": {}},
    ),
    "the first resource wins, and none gets a PF": (
        HOST,
        [FIRST, EVERY],
        [],
        {FIRST.name: {SOLO: None}, NAME: dict.fromkeys([GPU, AUDIO, VF])},
    ),
    "a blocked group": (changed(AUDIO, driver="snd"), [PARTS], [], {NAME: {GPU: "blocked"}}),
    "an unbound device": (changed(SOLO, driver=None), [FIRST], [], {FIRST.name: {}}),
}


def causes(assigned):
    return {
        name: {i: offer.reason and offer.reason.cause for i, offer in pool.offers.items()}
        for name, pool in assigned.items()
    }


@pytest.mark.parametrize("case", POOLS)
def test_assign(case):
    host, resources, pinned, expected = POOLS[case]
    assert causes(pools.assign(host, Config(tuple(resources)), {}, frozenset(pinned))) == expected


@pytest.mark.parametrize(
    ("now", "selecting", "listed"),
    [
        (without(SOLO), FIRST, {SOLO: "gone"}),
        (changed(SOLO, driver="nouveau"), FIRST, {SOLO: "not-bound"}),
        (without(SOLO), resource(FIRST.name, VF), {VF: None}),
    ],
)
def test_a_lost_device_stays_listed_while_it_is_selected(now, selecting, listed):
    before = pools.assign(HOST, Config((FIRST,)), {}, frozenset())
    assert causes(pools.assign(now, Config((selecting,)), before, frozenset())) == {
        FIRST.name: listed
    }


@pytest.mark.parametrize("resources", [[WHOLE, FIRST], [PARTS], [FIRST, EVERY]])
@pytest.mark.parametrize("address", [GPU, AUDIO, SOLO, VF])
def test_assigning_one_group_anew_gives_what_assigning_all_would(resources, address):
    config, nothing = Config(tuple(resources)), frozenset()
    assigned = pools.assign(HOST, config, {}, nothing)
    hosts = [changed(address, driver=driver) for driver in ("snd", None, "vfio-pci")]
    assert HOST.without([address]) == without(address)
    for host in *hosts, without(address), HOST:
        quickly = pools.reassign(host, config, assigned, nothing, HOST.member_ids(address))
        assigned = pools.assign(host, config, assigned, nothing)
        assert quickly == assigned
