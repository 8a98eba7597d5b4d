"""What the gate decides while one of its facts is unknown."""

import pytest
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.handoff import holderreasons, rule
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.handoff.verdicts import Awaited, Pass, Refuse, Wait
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.retention.records import DataState, Doubt, Retention, Standing
from deviceplugin.core.selection.resources import Guard
from deviceplugin.look.kubeletfacts import KubeletFacts
from tests.decisions import hosts
from tests.decisions.facts import GRANTED, NEW, NOTHING, asks, facts, owner
from tests.decisions.hosts import AUDIO, GPU, HOST, changed, process, without

SILENCE = reasons.not_known("who has it", "no answer", "wait")
UNREADABLE = reasons.unreadable_state("state.json", "cut short")
RESTARTS = Pass((NEW,), is_restart=True)
UNREAD = Standing(Retention(DataState.UNKNOWN, doubt=Doubt.UNREADABLE), record="")


def hung(device):
    return changed(device, problem="it hangs", unresponsive=device)


def why_hung(member):
    return devicereasons.unreadable(hung(member).devices[GPU], hung(member).devices[member])


TROUBLES = {
    "a fact is only as last read": ({"unknown": SILENCE}, Wait(Awaited.UNKNOWN, SILENCE)),
    "the stored owners cannot be read": ({"unreadable": UNREADABLE}, Refuse(UNREADABLE)),
    "the scan of the processes hangs": (
        {"scan": None, "is_scan_overdue": True},
        Wait(Awaited.HOLDER_SCAN, holderreasons.unfinished_look([GPU])),
    ),
    "the device hangs": ({"current": hung(GPU)}, Refuse(why_hung(GPU))),
    "another member of its group hangs": ({"current": hung(AUDIO)}, Refuse(why_hung(AUDIO))),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_it_stops_a_new_pod_and_no_restart(trouble):
    fields, verdict = TROUBLES[trouble]
    assert rule.decide(asks(GPU), facts(**fields)) == verdict
    assert rule.decide(asks(GPU), facts(NEW, **fields)) == RESTARTS


@pytest.mark.parametrize(
    "known",
    [
        facts(NEW, waiting=["new"], unknown=SILENCE),
        facts(owner("new", GPU, boot="an earlier one"), unknown=SILENCE),
        replace(
            facts(NEW, unknown=SILENCE),
            ownership=replace(facts(NEW).ownership, unstored=frozenset(["new"])),
        ),
    ],
    ids=["still waiting", "back after a reboot", "an owner in memory only"],
)
def test_only_a_stored_pass_of_this_boot_makes_a_restart(known):
    assert rule.decide(asks(GPU), known) == Wait(Awaited.UNKNOWN, SILENCE)


def test_an_owner_that_kubelet_does_not_name_restarts_under_a_quarantine():
    quarantined = reasons.on_hold(Hold(HoldKind.QUARANTINE, GPU, "fan"))
    known = facts(NEW, withheld={GPU: quarantined}, unknown=SILENCE)
    verdict = rule.decide(asks(GPU, pod=None, is_unnamed_restart=True), known)
    assert (verdict.owners, verdict.is_restart) == ((NEW,), True)


def test_a_restart_waits_for_a_scan_that_is_not_overdue():
    assert rule.decide(asks(GPU), facts(NEW, scan=None)) == Wait(Awaited.HOLDER_SCAN)


def test_a_late_scan_still_counts():
    scan, held = (
        HolderScan(0, HOST, {GPU: (process(),)}),
        holderreasons.held_by_processes(GPU, [process()]),
    )
    known = facts(NEW, scan=scan, is_scan_overdue=True)
    assert rule.decide(asks(GPU), known) == Wait(Awaited.PROCESS, held)


@pytest.mark.parametrize("is_overdue", [False, True])
def test_a_guard_that_needs_no_scan_waits_for_none(is_overdue):
    known = facts(guard=Guard.PODS, scan=None, is_scan_overdue=is_overdue)
    assert rule.decide(asks(GPU), known) == Pass((NEW,))


def test_a_device_that_is_seen_to_be_gone_is_not_unknown():
    known = facts(NEW, current=without(GPU), unknown=SILENCE)
    assert rule.decide(asks(GPU), known) == Refuse(devicereasons.gone(GPU))


def test_a_grant_that_outlives_its_resource_is_no_restart():
    known = facts(grants={GPU: GRANTED}, current=hung(GPU), **NOTHING)
    assert rule.decide(asks(GPU), known) == Refuse(why_hung(GPU))


@pytest.mark.parametrize(
    ("owners", "standing", "passes"),
    [
        ([NEW], UNREAD, True),
        ([], UNREAD, False),
        ([replace(NEW, adopted=True)], UNREAD, False),
        ([NEW], replace(UNREAD, record="r"), False),
        ([NEW], Standing(Retention(DataState.UNKNOWN), record=""), False),
    ],
    ids=["its owner", "a new pod", "a pod that never passed", "one lost record", "another doubt"],
)
def test_unreadable_records_of_retention(owners, standing, passes):
    verdict = rule.decide(asks(GPU, name="a/b"), facts(*owners, standings={GPU: standing}))
    assert isinstance(verdict, Pass) == passes


def test_a_rivals_grant_by_group_number_outlasts_kubelets_silence():
    listed = frozenset([("b.io/y", "2")])
    last = KubeletFacts(rival_grants=listed, by_group_number=frozenset(["b.io/y"]))
    now = KubeletFacts(unknown=reasons.not_known("what", "why", "remedy")).completed_by(last)
    assert now.devices_behind(now.rival_grants, hosts.HOST) == {hosts.SOLO: "b.io/y"}
