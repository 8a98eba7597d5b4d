"""When the hand-off rule wants an NVLink partition activated, and when it lets a pod be."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.fabric import fabricreasons
from deviceplugin.core.handoff import ownership, rule
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Awaited, Linking, Pass, Wait
from deviceplugin.core.pods.owners import OpenGrant
from deviceplugin.core.selection.resources import Fabric, GrantSettings, Guard
from tests.decisions.facts import asks, facts, owner
from tests.decisions.hosts import GPU, NAME, SOLO, claim, process

FABRIC, EARLIER = Fabric(), Fabric(socket="/run/earlier/socket")
WITH_KEY = {"fabric": FABRIC}
UNDER_KEY = {NAME: GrantSettings(fabric=EARLIER)}
BOTH = frozenset([GPU, SOLO])


def links(*sets, fabric=FABRIC):
    return Wait(Awaited.PARTITION, linking=Linking(fabric, tuple(map(frozenset, sets))))


def passes(request, known):
    return isinstance(rule.decide(request, known), Pass)


def test_a_new_pod_passes_only_once_just_its_sets_have_been_activated():
    request = asks(GPU, SOLO)
    assert rule.decide(request, facts(settings=WITH_KEY)) == links(BOTH)
    other = links([GPU]).linking
    assert rule.decide(request, facts(settings=WITH_KEY, activated=other)) == links(BOTH)
    assert passes(request, facts(settings=WITH_KEY, activated=links(BOTH).linking, linked=BOTH))


def test_nothing_is_activated_while_anything_else_is_in_the_way():
    verdict = rule.decide(asks(GPU), facts(owner("old", GPU), settings=WITH_KEY))
    assert (verdict.awaited, verdict.linking) == (Awaited.OWNER, None)


@pytest.mark.parametrize(
    ("containers", "expected"),
    [([[GPU], [SOLO]], [[GPU], [SOLO]]), ([[GPU], BOTH, ["a NIC"]], [BOTH])],
    ids=["two containers", "an init container"],
)
def test_each_containers_gpus_are_a_set(containers, expected):
    request = asks(GPU, others=[SOLO], containers=tuple(map(frozenset, containers)))
    assert rule.decide(request, facts(settings=WITH_KEY)) == links(*expected)


def test_a_grant_keeps_the_settings_that_it_was_made_under():
    def granted(settings):
        return {GPU: OpenGrant(NAME, settings, "10de:2236")}

    assert rule.decide(asks(GPU), facts(grants=granted(UNDER_KEY[NAME]))) == links(
        [GPU], fabric=EARLIER
    )
    assert passes(asks(GPU), facts(settings=WITH_KEY, grants=granted(GrantSettings())))


def test_an_owner_that_has_stayed_restarts_as_it_is():
    stayed = owner("new", GPU, settings=UNDER_KEY)
    assert rule.decide(asks(GPU), facts(stayed, settings=WITH_KEY, linked=BOTH)).is_restart


@pytest.mark.parametrize("left", [{"was_gone": True}, {"boot": "an earlier one"}])
def test_an_owner_that_has_left_takes_all_its_partitions_anew_at_its_first_call(left):
    returned = owner("new", GPU, SOLO, settings=UNDER_KEY, **left)
    request = asks(GPU, others=[SOLO], containers=(frozenset([GPU]), frozenset([SOLO])))
    wait = rule.decide(request, facts(returned))
    assert wait == links([GPU], [SOLO], fabric=EARLIER)
    verdict = rule.decide(request, facts(returned, activated=wait.linking))
    assert not verdict.is_restart and not verdict.owners[0].has_left("boot")


def test_an_owner_that_has_stayed_is_not_asked_about_its_other_gpus():
    stayed = owner("new", GPU, SOLO, settings=UNDER_KEY)
    known = facts(stayed, settings=WITH_KEY, processes={SOLO: (process("other"),)})
    assert passes(asks(GPU, others=[SOLO]), known)


def test_an_owner_that_an_earlier_release_stored_returns_without_a_partition():
    returned = owner("new", GPU, was_gone=True, settings={})
    assert passes(asks(GPU), facts(returned, settings=WITH_KEY))


def test_a_partition_is_activated_also_where_no_process_can_be_seen():
    known = facts(settings=WITH_KEY, guard=Guard.PODS, scan=None)
    assert rule.decide(asks(GPU), known) == links([GPU])


def test_an_owner_without_the_key_that_returns_takes_only_what_it_starts_with():
    returned = owner("new", GPU, SOLO, was_gone=True)
    request = asks(GPU, others=[SOLO])
    assert passes(request, facts(returned, settings=WITH_KEY, linked=[SOLO]))


@pytest.mark.parametrize("owners", [(), (owner("new", GPU, was_gone=True),)], ids=["new", "back"])
def test_a_pod_without_the_key_waits_for_the_last_pods_partition(owners):
    waits = Wait(Awaited.PARTITION, fabricreasons.still_linked(GPU))
    assert rule.decide(asks(GPU), facts(*owners, linked=[GPU])) == waits
    assert passes(asks(GPU), facts(*owners, linked=[SOLO]))


def test_nothing_is_changed_under_a_pod_that_has_its_gpu_open_already():
    own = {GPU: (process("new"),)}
    assert passes(asks(GPU, SOLO), facts(settings=WITH_KEY, processes=own))
    assert rule.decide(asks(SOLO), facts(settings=WITH_KEY, processes=own)) == links([SOLO])


def test_only_the_owners_that_have_let_go_of_those_devices_are_marked():
    gone, elsewhere, alive = owner("old", GPU), owner("old", SOLO), owner("other", GPU)
    claimed = owner("old", GPU, claim=claim("c", GPU))
    known = OwnerFacts((gone, elsewhere, alive, claimed), frozenset(["old"]))
    marked = replace(gone, was_gone=True), elsewhere, alive, claimed
    assert ownership.with_gone_marked(known, {GPU}) == marked
