import pytest
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.handoff import holderreasons, ownership, rule
from deviceplugin.core.handoff.gatefacts import ClaimStatus
from deviceplugin.core.handoff.holders import HolderScan, KnownHolders
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Awaited, Pass, Refuse, Wait
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.offers import grantreasons, pools
from deviceplugin.core.pods.scans import Presence, RivalClaim
from deviceplugin.core.selection.resources import Config, GrantSettings, Guard, Interface
from tests.decisions import hosts
from tests.decisions.facts import (
    EMPTY,
    GRANTED,
    MISSING,
    NEW,
    NOTHING,
    NOW,
    OLD,
    POPULATED,
    asks,
    assigned,
    facts,
    owner,
    seen,
)
from tests.decisions.hosts import (
    AUDIO,
    GPU,
    HOST,
    NAME,
    PF,
    SOLO,
    VF,
    changed,
    claim,
    process,
    resource,
    without,
)

QUARANTINED = reasons.on_hold(Hold(HoldKind.QUARANTINE, GPU, "fan"))
UNREADABLE = reasons.unreadable_state("state.json", "cut short")
OLD_CLAIM = owner("old", GPU, claim=claim("c", GPU))
VM_CLAIM = owner("old", GPU, claim=claim("c", GPU, prepared=False, non_pods=("vm",)))
RIVAL = RivalClaim("ns/theirs", "gpu.b.io")
UNLIKE = assigned("more", GPU, SOLO), assigned("elsewhere", GPU, resource="b.io/gpu")
"""Entries of the checkpoint that only resemble one for the GPU."""


def passes(*owners):
    return Pass(owners)


def renews(*owners):
    return Pass(owners, is_restart=True)


def waits_for(holder, device=GPU):
    return Wait(Awaited.OWNER, holderreasons.owned(device, holder))


def waits_for_process(*held):
    return Wait(Awaited.PROCESS, holderreasons.held_by_processes(GPU, held))


DECISIONS = {
    "a free device": (asks(GPU, name="ns/new"), facts(), passes(replace(NEW, name="ns/new"))),
    "a live owner": (asks(GPU), facts(OLD), waits_for(OLD)),
    "an owner that is gone": (asks(GPU), facts(OLD, gone=["old"]), passes(NEW)),
    "the owner of another group": (asks(SOLO), facts(OLD), passes(OLD, owner("new", SOLO))),
    "the record of another group stays": (
        asks(SOLO),
        facts(OLD, gone=["old"]),
        passes(OLD, owner("new", SOLO)),
    ),
    "the owner of a companion": (asks(AUDIO), facts(OLD), waits_for(OLD, AUDIO)),
    "a companion that has left the group since": (
        asks(AUDIO),
        facts(OLD, inventory=without(GPU), current=without(GPU)),
        waits_for(OLD, AUDIO),
    ),
    "the owner of the PF": (asks(VF), facts(owner("old", PF)), waits_for(owner("old", PF), VF)),
    "all of a pod's groups or none": (asks(SOLO, others=[GPU]), facts(OLD), waits_for(OLD)),
    "all of them in one step": (asks(SOLO, others=[GPU]), facts(), passes(owner("new", SOLO, GPU))),
    "a restart": (asks(GPU), facts(replace(NEW, name="n")), renews(replace(NEW, name="n"))),
    "a second container": (asks(SOLO), facts(NEW), passes(owner("new", GPU, SOLO))),
    "what it has is not judged for another container": (
        asks(SOLO, others=[GPU]),
        facts(NEW, processes={GPU: (process(),)}),
        passes(owner("new", GPU, SOLO)),
    ),
    "a host process": (
        asks(GPU),
        facts(processes={GPU: (process(),)}),
        waits_for_process(process()),
    ),
    "another pod's process beside its own": (
        asks(GPU),
        facts(processes={GPU: (process("new"), process("old"))}),
        waits_for_process(process("old")),
    ),
    "its own process": (asks(GPU), facts(processes={GPU: (process("new"),)}), passes(NEW)),
    "no scan of processes yet": (asks(GPU), facts(scan=None), Wait(Awaited.HOLDER_SCAN)),
    "an owner is named before any scan": (asks(GPU), facts(OLD, scan=None), waits_for(OLD)),
    "the guard for pods needs no scan": (
        asks(GPU),
        facts(guard=Guard.PODS, scan=None),
        passes(NEW),
    ),
    "nor heeds one": (
        asks(GPU),
        facts(guard=Guard.PODS, processes={GPU: (process(),)}),
        passes(NEW),
    ),
    "a quarantine": (asks(GPU), facts(withheld={GPU: QUARANTINED}), Refuse(QUARANTINED)),
    "a quarantine of its other device": (
        asks(SOLO, others=[GPU]),
        facts(withheld={GPU: QUARANTINED}),
        Refuse(QUARANTINED),
    ),
    "a quarantine spares the owner": (
        asks(GPU),
        facts(NEW, withheld={GPU: QUARANTINED}),
        renews(NEW),
    ),
    "but not its successor": (
        asks(GPU),
        facts(OLD, gone=["old"], withheld={GPU: QUARANTINED}),
        Refuse(QUARANTINED),
    ),
    "a holder is waited for, though it withholds": (
        asks(GPU),
        facts(OLD, withheld={GPU: holderreasons.owned(GPU, OLD)}),
        waits_for(OLD),
    ),
    "unknown owners": (asks(GPU), facts(unreadable=UNREADABLE), Refuse(UNREADABLE)),
    "a device that is not offered": (asks(PF), facts(), Refuse(grantreasons.unknown_id(PF, NAME))),
    "a device that has just gone": (
        asks(SOLO),
        facts(current=without(SOLO)),
        Refuse(devicereasons.gone(SOLO)),
    ),
    "a device that has just come back": (
        asks(SOLO),
        facts(inventory=without(SOLO)),
        Wait(Awaited.HARDWARE_SCAN),
    ),
    "a group that has just been renumbered": (
        asks(SOLO),
        facts(current=changed(SOLO, group=9)),
        Wait(Awaited.HARDWARE_SCAN),
    ),
    "a sound grant": (asks(GPU, nodes=frozenset(["/dev/vfio/1"])), facts(), passes(NEW)),
    "a stale grant": (
        asks(GPU, nodes=frozenset(["/dev/vfio/2"])),
        facts(),
        Refuse(grantreasons.stale_grant([GPU], ["/dev/vfio/2"])),
    ),
    "allocated again": (
        asks(GPU),
        facts(reallocated=[GPU]),
        Refuse(holderreasons.superseded([GPU])),
    ),
    "still in the checkpoint": (asks(GPU), facts(pods=seen([assigned("new", GPU)])), passes(NEW)),
    "dropped from the checkpoint": (
        asks(GPU),
        facts(pods=seen([assigned("next", GPU)])),
        Refuse(holderreasons.not_in_checkpoint([GPU])),
    ),
    "an unknown asker waits for the owner": (asks(GPU, pod=None), facts(OLD), waits_for(OLD)),
    "a granted pod starts after its resource has gone, as it was granted": (
        asks(GPU),
        facts(**NOTHING, grants={GPU: GRANTED}, scan=None),
        passes(owner("new", GPU, settings={NAME: GRANTED.settings})),
    ),
    "and after its device was excluded": (
        asks(GPU),
        facts(grants={GPU: GRANTED}, pools={NAME: pools.Pool(resource(), {})}),
        passes(owner("new", GPU, settings={NAME: GRANTED.settings})),
    ),
    "but not with another card": (
        asks(GPU),
        facts(**NOTHING, grants={GPU: replace(GRANTED, model="1002:0001")}),
        Refuse(devicereasons.replaced(HOST.devices[GPU], NAME)),
    ),
    "nor with one that is gone": (
        asks(GPU),
        facts(**NOTHING, grants={GPU: GRANTED}, current=without(GPU)),
        Refuse(devicereasons.gone(GPU)),
    ),
    "nor by the grant of another resource": (
        asks(GPU),
        facts(**NOTHING, grants={GPU: replace(GRANTED, resource="b.io/y")}),
        Refuse(grantreasons.unknown_id(GPU, NAME)),
    ),
    "a device that is still offered is judged as one": (
        asks(GPU),
        facts(grants={GPU: replace(GRANTED, model="1002:0001")}),
        passes(owner("new", GPU, settings={NAME: GRANTED.settings})),
    ),
    "an unknown asker is the owner where nothing was allocated since": (
        asks(GPU, pod=None, is_unnamed_restart=True),
        facts(OLD),
        Pass((OLD,), True, holderreasons.no_cgroup("the pod that asks", by_processes=True)),
    ),
    "an unknown asker has no process of its own": (
        asks(GPU, pod=None),
        facts(processes={GPU: (process(),)}),
        waits_for_process(process()),
    ),
    "an unknown asker with only the guard for pods": (
        asks(GPU, pod=None, is_unnamed_restart=True),
        facts(OLD, guard=Guard.PODS),
        waits_for(OLD),
    ),
    "a prepared claim holds on": (asks(GPU), facts(OLD_CLAIM, gone=["old"]), waits_for(OLD_CLAIM)),
    "also against another claim": (
        asks(GPU, claim=claim("d", GPU)),
        facts(OLD_CLAIM, gone=["old"]),
        waits_for(OLD_CLAIM),
    ),
    "so does a consumer": (asks(GPU), facts(VM_CLAIM, gone=["old"]), waits_for(VM_CLAIM)),
    "a claim moves to its next pod": (
        asks(GPU, claim=claim("c", GPU)),
        facts(VM_CLAIM, gone=["old"], pods=seen([]), reallocated=[GPU]),
        passes(owner("new", GPU, claim=claim("c", GPU))),
    ),
    "but not from a live one": (
        asks(GPU, claim=claim("c", GPU)),
        facts(OLD_CLAIM),
        waits_for(OLD_CLAIM),
    ),
    "a live pod keeps its device when its claim gets another": (
        asks(SOLO, claim=claim("c", SOLO)),
        facts(OLD_CLAIM),
        passes(OLD, owner("new", SOLO, claim=claim("c", SOLO))),
    ),
    "one pod with two claims on a card": (
        asks(AUDIO, pod="old", claim=claim("d", AUDIO)),
        facts(OLD_CLAIM, gone=["old"]),
        passes(OLD_CLAIM, owner("old", AUDIO, claim=claim("d", AUDIO))),
    ),
    "an empty cgroup is noted": (
        asks(GPU),
        facts(pods=seen(new=EMPTY)),
        passes(owner("new", GPU, was_empty=True)),
    ),
    "and remembered, while a process seen earlier is not": (
        asks(GPU),
        facts(owner("new", GPU, was_empty=True, ran=True, at=1)),
        renews(owner("new", GPU, was_empty=True)),
    ),
    "no cgroup, under the full guard": (
        asks(GPU),
        facts(pods=seen(new=MISSING)),
        Pass(
            (owner("new", GPU, was_empty=True),),
            warning=holderreasons.no_cgroup("pod new", by_processes=True),
        ),
    ),
    "no cgroup, under the guard for pods": (
        asks(GPU),
        facts(pods=seen(new=MISSING), guard=Guard.PODS),
        Refuse(holderreasons.no_cgroup("pod new", by_processes=False)),
    ),
    "a checkpoint that names nobody": (
        asks(GPU, pod=None),
        facts(pods=seen([])),
        Refuse(holderreasons.not_in_checkpoint([GPU])),
    ),
    "a checkpoint that names two pods for these very IDs": (
        asks(GPU, pod=None),
        facts(pods=seen([assigned("new", GPU), assigned("other", GPU), *UNLIKE])),
        Refuse(holderreasons.shared_in_checkpoint([GPU], ["new", "other"])),
    ),
    "a checkpoint that names one": (
        asks(GPU, pod=None),
        facts(pods=seen([assigned("other", GPU), *UNLIKE])),
        Refuse(holderreasons.not_in_checkpoint([GPU])),
    ),
    "the candidates all become owners": (
        asks(GPU, pod=None, candidates=frozenset(["new", "other"])),
        facts(),
        passes(owner("new", GPU, presumed=True), owner("other", GPU, presumed=True)),
    ),
    "a suspect's own record stays apart": (
        asks(SOLO, pod=None, candidates=frozenset(["new"])),
        facts(NEW),
        passes(NEW, owner("new", SOLO, presumed=True)),
    ),
    "a suspect waits for the owner": (
        asks(GPU, pod=None, candidates=frozenset(["new"])),
        facts(OLD),
        waits_for(OLD),
    ),
    "a pod that was adopted while it waited has no right to a quarantined device": (
        asks(GPU),
        facts(NEW, waiting=["new"], withheld={GPU: QUARANTINED}),
        Refuse(QUARANTINED),
    ),
    "a start in another boot has to be stored": (
        asks(GPU),
        facts(owner("new", GPU, boot="earlier")),
        passes(NEW),
    ),
    "so has a further claim": (
        asks(GPU, claim=claim("c", GPU)),
        facts(NEW),
        passes(NEW, owner("new", GPU, claim=claim("c", GPU))),
    ),
    "but not that of the same claim": (
        asks(GPU, pod="old", claim=claim("c", GPU)),
        facts(OLD_CLAIM),
        renews(OLD_CLAIM),
    ),
    "nor one with a record of the release": (
        asks(GPU),
        facts(hosts.owner("new", GPU)),
        renews(NEW),
    ),
    "an owner restarts when its resource is gone": (
        asks(GPU),
        facts(NEW, **NOTHING, scan=None),
        renews(NEW),
    ),
    "under the full guard, if any resource has that": (
        asks(GPU),
        facts(NEW, pools={}, processes={GPU: (process(),)}),
        waits_for_process(process()),
    ),
    "it keeps its settings": (
        asks(GPU),
        facts(NEW, settings={"interface": Interface.CDEV}),
        renews(NEW),
    ),
    "which need their nodes": (
        asks(GPU),
        facts(owner("new", GPU, settings={NAME: GrantSettings(Interface.CDEV)})),
        Refuse(devicereasons.no_cdev(HOST.devices[GPU])),
    ),
    "a new owner gets the resource's": (
        asks(GPU),
        facts(settings={"interface": Interface.GROUP, "cdi": True}),
        passes(owner("new", GPU, settings={NAME: GrantSettings(Interface.GROUP, cdi=True)})),
    ),
    "it does not restart with another card in that slot": (
        asks(GPU),
        facts(NEW, current=changed(GPU, pci_id="1002:0001")),
        Refuse(devicereasons.replaced(changed(GPU, pci_id="1002:0001").devices[GPU], NAME)),
    ),
    "it keeps an earlier plugin's IDs": (
        asks(SOLO, aliases={SOLO: "2"}),
        facts(owner("new", GPU, aliases={GPU: "1"})),
        passes(owner("new", GPU, SOLO, aliases={GPU: "1", SOLO: "2"})),
    ),
    "a scan of processes that missed the group's node": (
        asks(SOLO),
        facts(scan=HolderScan(0, changed(SOLO, group=9), {})),
        Wait(Awaited.HOLDER_SCAN),
    ),
    "a change in another group holds nobody up": (
        asks(GPU),
        facts(scan=HolderScan(0, without(SOLO), {}), current=without(SOLO)),
        passes(NEW),
    ),
    "a process that has the PF": (
        asks(VF),
        facts(processes={PF: (process(),)}),
        Wait(Awaited.PROCESS, holderreasons.held_by_processes(VF, [process()])),
    ),
    "a pod of another DRA driver": (
        asks(GPU),
        facts(rival_claims={AUDIO: RIVAL}),
        Wait(Awaited.OWNER, holderreasons.claimed_elsewhere(GPU, RIVAL)),
    ),
    "unless that is the pod that asks": (
        asks(GPU, name=RIVAL.pod),
        facts(rival_claims={AUDIO: RIVAL}),
        passes(replace(NEW, name=RIVAL.pod)),
    ),
}


@pytest.mark.parametrize("case", DECISIONS)
def test_decide(case):
    request, known, verdict = DECISIONS[case]
    assert rule.decide(request, known) == verdict


LISTED, DROPPED = [assigned("old", GPU)], [assigned("new", GPU)]
NO_SANDBOX, HAS_RUN = owner("old", GPU, was_empty=True), owner("old", GPU, was_empty=True, ran=True)


@pytest.mark.parametrize(
    ("record", "presence", "checkpoint", "gone"),
    [
        (OLD, POPULATED, DROPPED, False),
        (OLD, Presence.UNREADABLE, DROPPED, False),
        (owner("old", GPU, boot="earlier"), POPULATED, DROPPED, False),
        (NO_SANDBOX, MISSING, LISTED, True),
        (owner("old", GPU, was_empty=True, boot="earlier"), EMPTY, LISTED, True),
        (OLD, EMPTY, LISTED, True),
        (hosts.owner("old", GPU), EMPTY, LISTED, True),
        (NO_SANDBOX, EMPTY, DROPPED, False),
        (HAS_RUN, EMPTY, LISTED, False),
        (HAS_RUN, EMPTY, None, False),
        (HAS_RUN, EMPTY, DROPPED, True),
        (owner("old", GPU, was_empty=True, at=NOW - 299), EMPTY, DROPPED, False),
        (owner("old", GPU, was_empty=True, at=NOW - 300), EMPTY, DROPPED, True),
        (owner("old", GPU, was_empty=True, at=0), EMPTY, LISTED, False),
        (replace(HAS_RUN, claim=claim("c", GPU)), EMPTY, DROPPED, False),
        (OLD_CLAIM, MISSING, DROPPED, True),
        (VM_CLAIM, EMPTY, None, True),
    ],
)
def test_when_a_pod_is_gone(record, presence, checkpoint, gone):
    assert ownership.is_gone(record, seen(checkpoint, old=presence)) == gone


def test_a_pod_is_gone_only_by_each_of_its_records_and_only_if_it_was_looked_at():
    owners = [OLD, OLD_CLAIM, NEW, owner("unseen", SOLO)]
    assert ownership.gone(owners, seen(old=EMPTY, new=EMPTY)) == {"new"}


OTHER = owner("other", SOLO, claim=claim("d", SOLO))
ALLOCATED = ClaimStatus("c", frozenset([GPU]))
RESERVED = replace(ALLOCATED, pods=frozenset(["old"]))
FOR_A_VM = replace(ALLOCATED, non_pods=("vm",))


@pytest.mark.parametrize(
    ("record", "status", "presence", "unprepared", "verdict"),
    [
        (OLD_CLAIM, RESERVED, MISSING, True, passes(OTHER)),
        (OLD_CLAIM, RESERVED, POPULATED, True, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ClaimStatus("c"), POPULATED, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ClaimStatus("c"), MISSING, False, passes(OTHER)),
        (OLD_CLAIM, RESERVED, MISSING, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, replace(ALLOCATED, locked=True), MISSING, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ALLOCATED, MISSING, False, passes(OTHER)),
        (OLD_CLAIM, replace(RESERVED, devices=frozenset([SOLO])), MISSING, False, passes(OTHER)),
        (OLD_CLAIM, FOR_A_VM, MISSING, True, passes(VM_CLAIM, OTHER)),
        (VM_CLAIM, replace(FOR_A_VM, devices=frozenset()), MISSING, False, passes(OTHER)),
        (VM_CLAIM, RESERVED, MISSING, False, passes(OTHER)),
        (OLD, RESERVED, POPULATED, True, passes(OLD, OTHER)),
        (OLD_CLAIM, RESERVED, EMPTY, True, passes(OTHER)),
        (OLD_CLAIM, ClaimStatus("c"), EMPTY, False, waits_for(OLD_CLAIM)),
    ],
)
def test_release(record, status, presence, unprepared, verdict):
    known = OwnerFacts((record, OTHER), seen=seen(old=presence))
    assert rule.release(status, known, unprepared=unprepared) == verdict


def test_nothing_is_released_while_the_owners_are_unknown():
    known = OwnerFacts(unreadable=UNREADABLE)
    assert rule.release(ALLOCATED, known, unprepared=True) == Refuse(UNREADABLE)


@pytest.mark.parametrize("taken", [GPU, SOLO])
def test_a_pod_with_devices_under_both_guards_waits_for_the_owner_of_either(taken):
    both = Config((resource(NAME, GPU, guard=Guard.PODS), resource("b.io/y", SOLO)))
    old = owner("old", taken)
    known = facts(old, config=both, pools=pools.assign(HOST, both, {}, frozenset()))
    request = replace(asks(GPU), others={SOLO: "b.io/y"})
    assert rule.decide(request, known) == Wait(Awaited.OWNER, holderreasons.owned(taken, old))


def test_an_owner_of_several_members_holds_once():
    found = KnownHolders((OLD,), dict.fromkeys([GPU, AUDIO], (process(),))).of(AUDIO, HOST)
    assert (found.owners, found.processes) == ((OLD,), (process(),))
    assert found.reason == holderreasons.owned(AUDIO, OLD)


def test_every_holder_is_listed():
    other = owner("other", AUDIO)
    assert KnownHolders((OLD, other)).of(GPU, HOST).owners == (OLD, other)
    found = KnownHolders((), {GPU: (process(),)}, {GPU: RIVAL}).of(GPU, HOST)
    assert (found.owners, found.processes) == ((), (process(),))


def test_a_restart_keeps_the_records_that_come_after_its_own():
    later = owner("other", SOLO)
    assert ownership.admit(NEW, [NEW, later], ()) == (later, NEW)


def test_a_resource_has_its_own_guard_beside_a_stricter_one():
    mixed = Config((resource(NAME, GPU, guard=Guard.PODS), resource("a.io/strict", SOLO)))
    served = pools.assign(HOST, mixed, {}, frozenset())
    known = replace(facts(), config=mixed, pools=served, scan=None)
    assert isinstance(rule.decide(asks(GPU), known), Pass)


def test_a_pod_that_has_its_grant_passes_while_the_device_is_drained():
    drained = reasons.on_hold(Hold(HoldKind.CHANGE, GPU, "removing it", "prepare"))
    known = replace(facts(), withheld={GPU: drained})
    assert isinstance(rule.decide(asks(GPU), known), Pass)
