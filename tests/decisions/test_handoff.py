import pytest
from msgspec.structs import replace

from deviceplugin.core import handoff, pools, reasons
from deviceplugin.core.handoff import Awaited, ClaimStatus, Pass, Records, Refuse, Request, Wait
from deviceplugin.core.resources import Guard
from deviceplugin.core.usage import Assignment, Usage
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
    config,
    owner,
    process,
    without,
)

QUARANTINED = reasons.quarantined(GPU, "fan")
UNREADABLE = reasons.unreadable_state("state.json", "cut short")
OLD, NEW = owner("old", GPU), owner("new", GPU)
OLD_CLAIM = owner("old", GPU, claim=claim("c", GPU))
VM_CLAIM = owner("old", GPU, claim=claim("c", GPU, prepared=False, consumers=("vm",)))


def asks(*starting, pod="new", others=(), **fields):
    return Request(dict.fromkeys(starting, NAME), pod, dict.fromkeys(others, NAME), **fields)


def facts(*owners, gone=(), unreadable=None, guard=Guard.FULL, **fields):
    configured = config(guard=guard)
    usual = handoff.Facts(
        Records(owners, frozenset(gone), unreadable),
        configured,
        pools.assign(HOST, configured, {}, frozenset()),
        withheld={},
        inventory=HOST,
        current=HOST,
        processes={},
    )
    return replace(usual, **fields)


def assigned(pod, *ids, resource=NAME, nodes=()):
    return Assignment(pod, resource, frozenset(ids), frozenset(nodes))


def passes(*owners):
    return Pass(owners)


def waits_for(holder, device=GPU):
    return Wait(Awaited.OWNER, reasons.owned(device, holder))


def waits_for_process(*held):
    return Wait(Awaited.PROCESS, reasons.held(GPU, held))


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
    "a restart": (asks(GPU), facts(replace(NEW, name="n")), passes(replace(NEW, name="n"))),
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
    "no scan of processes yet": (asks(GPU), facts(processes=None), Wait(Awaited.HOLDER_SCAN)),
    "an owner is named before any scan": (asks(GPU), facts(OLD, processes=None), waits_for(OLD)),
    "the guard for pods needs no scan": (
        asks(GPU),
        facts(guard=Guard.PODS, processes=None),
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
        passes(NEW),
    ),
    "but not its successor": (
        asks(GPU),
        facts(OLD, gone=["old"], withheld={GPU: QUARANTINED}),
        Refuse(QUARANTINED),
    ),
    "a holder is waited for, though it withholds": (
        asks(GPU),
        facts(OLD, withheld={GPU: reasons.owned(GPU, OLD)}),
        waits_for(OLD),
    ),
    "unknown owners": (asks(GPU), facts(unreadable=UNREADABLE), Refuse(UNREADABLE)),
    "a device that is not offered": (asks(PF), facts(), Refuse(reasons.unknown_id(PF, NAME))),
    "a device that has just gone": (
        asks(SOLO),
        facts(current=without(SOLO)),
        Refuse(reasons.gone(SOLO)),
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
        Refuse(reasons.stale_grant([GPU], ["/dev/vfio/2"])),
    ),
    "allocated again": (asks(GPU), facts(reallocated=[GPU]), Refuse(reasons.superseded([GPU]))),
    "still in the checkpoint": (asks(GPU), facts(assignments=[assigned("new", GPU)]), passes(NEW)),
    "dropped from the checkpoint": (
        asks(GPU),
        facts(assignments=[assigned("next", GPU)]),
        Refuse(reasons.superseded([GPU])),
    ),
    "an unknown asker may be the owner": (asks(GPU, pod=None), facts(OLD), passes(OLD)),
    "an unknown asker has no process of its own": (
        asks(GPU, pod=None),
        facts(processes={GPU: (process(),)}),
        waits_for_process(process()),
    ),
    "an unknown asker with only the guard for pods": (
        asks(GPU, pod=None),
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
        facts(VM_CLAIM, gone=["old"], assignments=[], reallocated=[GPU]),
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
}


@pytest.mark.parametrize("case", DECISIONS)
def test_decide(case):
    request, known, verdict = DECISIONS[case]
    assert handoff.decide(request, known) == verdict


OTHER = owner("other", SOLO, claim=claim("d", SOLO))
ALLOCATED = ClaimStatus("c", frozenset([GPU]))
RESERVED = replace(ALLOCATED, pods=frozenset(["old"]))
FOR_A_VM = replace(ALLOCATED, consumers=("vm",))


@pytest.mark.parametrize(
    ("record", "status", "gone", "unprepared", "verdict"),
    [
        (OLD_CLAIM, RESERVED, True, True, passes(OTHER)),
        (OLD_CLAIM, RESERVED, False, True, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ClaimStatus("c"), False, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ClaimStatus("c"), True, False, passes(OTHER)),
        (OLD_CLAIM, RESERVED, True, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, replace(ALLOCATED, locked=True), True, False, waits_for(OLD_CLAIM)),
        (OLD_CLAIM, ALLOCATED, True, False, passes(OTHER)),
        (OLD_CLAIM, replace(RESERVED, devices=frozenset([SOLO])), True, False, passes(OTHER)),
        (OLD_CLAIM, FOR_A_VM, True, True, passes(VM_CLAIM, OTHER)),
        (VM_CLAIM, replace(FOR_A_VM, devices=frozenset()), True, False, passes(OTHER)),
        (VM_CLAIM, RESERVED, True, False, passes(OTHER)),
        (OLD, RESERVED, False, True, passes(OLD, OTHER)),
    ],
)
def test_release(record, status, gone, unprepared, verdict):
    records = Records((record, OTHER), frozenset(["old"] * gone))
    assert handoff.release(status, records, unprepared=unprepared) == verdict


def test_nothing_is_released_while_the_owners_are_unknown():
    records = Records(unreadable=UNREADABLE)
    assert handoff.release(ALLOCATED, records, unprepared=True) == Refuse(UNREADABLE)


@pytest.mark.parametrize(
    ("ungated", "before", "gone", "after"),
    [
        ([assigned("new", GPU)], [], [], [NEW]),
        ([assigned("gone", SOLO), assigned("new", GPU)], [], ["gone"], [NEW]),
        ([assigned("new", GPU)], [OLD], [], [OLD]),
        ([assigned("new", GPU)], [OLD], ["old"], [NEW]),
        ([assigned("new", GPU, SOLO)], [NEW], [], [owner("new", GPU, SOLO)]),
        ([assigned("b", GPU), assigned("a", AUDIO)], [], [], [owner("a", AUDIO)]),
        ([assigned("new", "2", resource="b.io/tun")], [], [], []),
        (
            [assigned("new", "x", resource="b.io/y", nodes=["/dev/vfio/2", "/dev/vfio/vfio"])],
            [],
            [],
            [owner("new", SOLO, under="b.io/y")],
        ),
    ],
)
def test_adopt(ungated, before, gone, after):
    assert handoff.adopt(ungated, before, gone, HOST, [NAME]) == tuple(after)


def test_only_the_record_of_an_ended_pod_with_vanished_devices_is_forgotten():
    kept = OLD, owner("live", SOLO)
    assert handoff.forget([*kept, owner("ended", SOLO)], ["old", "ended"], without(SOLO)) == kept


def test_an_owner_of_several_members_holds_once():
    found = handoff.holders(AUDIO, Usage((OLD,), {AUDIO: (process(),)}), HOST)
    assert found == handoff.Holders(AUDIO, (OLD,), (process(),))
