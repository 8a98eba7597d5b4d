import pytest
from msgspec.structs import replace

from deviceplugin.core.handoff import adoption
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.selection.resources import Api
from tests.decisions import hosts
from tests.decisions.facts import (
    EMPTY,
    GRANTED,
    MISSING,
    NEW,
    OLD,
    POPULATED,
    assigned,
    owner,
    seen,
)
from tests.decisions.hosts import (
    AUDIO,
    GPU,
    HOST,
    NAME,
    SOLO,
    resource,
    without,
)


def adopted(pod, *given, **fields):
    return owner(pod, *given, was_empty=True, **fields)


@pytest.mark.parametrize(
    ("ungated", "before", "gone", "after"),
    [
        ([assigned("new", GPU)], [], [], [adopted("new", GPU)]),
        ([assigned("empty", GPU), assigned("ended", SOLO)], [], [], [adopted("empty", GPU)]),
        ([assigned("new", GPU)], [OLD], [], [OLD]),
        ([assigned("new", GPU)], [OLD], ["old"], [adopted("new", GPU)]),
        ([assigned("new", GPU)], [hosts.owner("new", GPU)], [], [replace(NEW, admission=None)]),
        ([assigned("new", GPU)], [owner(p, GPU, presumed=True) for p in ("old", "new")], [], [NEW]),
        ([assigned("old", GPU), assigned("new", AUDIO)], [], [], [adopted("new", AUDIO)]),
        ([assigned("new", "2")], [], [], [adopted("new", SOLO, aliases={SOLO: "2"})]),
        ([assigned("new", "2", resource="b.io/tun")], [], [], []),
        (
            [assigned("new", SOLO, resource="a.io/dra")],
            [],
            [],
            [adopted("new", SOLO, under="a.io/dra", settings={})],
        ),
        (
            [assigned("new", "x", resource="b.io/y", nodes=["/dev/vfio/2", "/dev/vfio/vfio"])],
            [],
            [],
            [adopted("new", SOLO, under="b.io/y", settings={})],
        ),
    ],
)
def test_adopt(ungated, before, gone, after):
    known = OwnerFacts(tuple(before), frozenset(gone), seen(empty=EMPTY, ended=MISSING))
    ours = {NAME: resource(), "a.io/dra": resource("a.io/dra", api=Api.DRA)}
    known_pods = {each.pod for each in before}
    marked = tuple(replace(each, adopted=each.pod not in known_pods) for each in after)
    assert adoption.adopt(ungated, known, HOST, ours) == marked


def test_only_the_record_of_an_ended_pod_with_vanished_devices_is_forgotten():
    kept = OLD, owner("live", SOLO)
    assert adoption.forget([*kept, owner("ended", SOLO)], ["old", "ended"], without(SOLO)) == kept


@pytest.mark.parametrize(
    ("checkpoint", "owners", "presence", "stays"),
    [
        ([assigned("new", GPU)], [], EMPTY, True),
        ([assigned("new", GPU)], [], MISSING, False),
        ([assigned("new", GPU)], [NEW], POPULATED, False),
        ([assigned("new", GPU, resource="b.io/y")], [], POPULATED, False),
        ([], [], POPULATED, False),
        (None, [], MISSING, True),
    ],
)
def test_a_grant_is_open_until_its_pod_passes_or_is_gone(checkpoint, owners, presence, stays):
    known = OwnerFacts(tuple(owners), seen=seen(checkpoint, new=presence))
    assert adoption.still_open({GPU: GRANTED}, known) == ({GPU: GRANTED} if stays else {})
