"""The gate's verdict where the namespace counts, or where only sysfs shows a holder."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.handoff import holderreasons, ownership, rule
from deviceplugin.core.handoff.verdicts import Awaited, Pass, Refuse, Wait
from deviceplugin.core.pods.processes import UNSEEN
from deviceplugin.core.retention import entry, retentionreasons
from deviceplugin.core.retention.policies import ReclaimRule
from deviceplugin.core.retention.records import DataState, Doubt, Loan, Retention, Standing
from deviceplugin.core.retention.states import Tenant
from deviceplugin.core.selection.resources import Guard, Policy
from tests.decisions.facts import GRANTED, MISSING, NEW, NOTHING, asks, facts, owner, seen
from tests.decisions.hosts import AUDIO, GPU, HOST, NAME, SOLO, changed, claim, resource
from tests.decisions.retention.values import OF_A

DRIVE = changed(SOLO, pci_class="010802", serial="S1", inode=5)
OURS, THEIRS = asks(SOLO, name="a/vm"), asks(SOLO, name="b/vm")
KEPT = retentionreasons.kept_for_another(NAME, "a")


def record(**fields):
    state = DataState.RETAINED if "namespace" in fields else DataState.FREE
    return Retention(**{"state": DataState.UNKNOWN if "doubt" in fields else state, **fields})


def on_drive(*owners, policy=Policy.RETAIN, pods=None, **fields):
    known = facts(*owners, pods=pods, inventory=DRIVE, current=DRIVE, now=7)
    return replace(
        known,
        scan=replace(known.scan, inventory=DRIVE),
        rules={SOLO: ReclaimRule(policy, resource())},
        standings={SOLO: Standing(record(**fields), "id")},
    )


def waits(**fields):
    standing = Standing(record(**fields), "id")
    hold = retentionreasons.hold(SOLO, standing)
    return Wait(Awaited.RETENTION, retentionreasons.on_hold(hold, standing))


ORPHANED = {"namespace": "a", "doubt": Doubt.NAMESPACE_DELETED}
KNOWN = {"namespace": "a", "namespace_uid": "1"}
LENT = {"state": DataState.LENT, "namespace": "a", "pod": "old", "loan": Loan("a/old", "", "c")}
BARRED = {
    "a stranger": (THEIRS, on_drive(namespace="a"), waits(namespace="a")),
    "a stranger, whose namespace the server has not confirmed": (
        replace(THEIRS, namespace_uid=""),
        on_drive(**KNOWN),
        waits(**KNOWN),
    ),
    "another pod than the borrower": (
        OURS,
        on_drive(**LENT),
        Wait(Awaited.RETENTION, retentionreasons.to_be_erased(SOLO)),
    ),
    "a doubt": (OURS, on_drive(doubt="why"), waits(doubt="why")),
    "no name": (asks(SOLO), on_drive(), Refuse(retentionreasons.no_namespace(SOLO))),
    "a disputed name": (
        replace(OURS, is_disputed=True),
        on_drive(namespace="a"),
        Refuse(retentionreasons.no_namespace(SOLO)),
    ),
    "a later namespace": (replace(OURS, namespace_uid="2"), on_drive(**KNOWN), waits(**ORPHANED)),
    "no answer from the server": (
        replace(OURS, namespace_uid=""),
        on_drive(**KNOWN),
        Refuse(retentionreasons.unchecked_namespace(SOLO)),
    ),
    "another of its devices": (
        asks(GPU, others=[SOLO], name="b/vm"),
        on_drive(namespace="a"),
        waits(namespace="a"),
    ),
    "retainFor": (THEIRS, facts(settings={"retain_for": "a"}), Wait(Awaited.RETENTION, KEPT)),
    "retainFor, and no name": (
        asks(SOLO),
        facts(settings={"retain_for": "a"}),
        Refuse(retentionreasons.no_namespace(SOLO)),
    ),
    "retainFor, as granted": (
        THEIRS,
        facts(grants={SOLO: replace(GRANTED, retain_for="a")}, **NOTHING),
        Wait(Awaited.RETENTION, KEPT),
    ),
    "an open device": (
        asks(GPU),
        facts(guard=Guard.PODS, enabled={AUDIO: (UNSEEN,)}),
        Wait(Awaited.PROCESS, holderreasons.held_by_processes(GPU, [UNSEEN])),
    ),
}


@pytest.mark.parametrize("case", BARRED)
def test_it_does_not_start(case):
    request, known, verdict = BARRED[case]
    assert rule.decide(request, known) == verdict


OPEN = {"guard": Guard.PODS, "enabled": {GPU: (UNSEEN,)}}
LET_IN = {
    "the last pod, whose name is not known just now": (
        asks(SOLO),
        on_drive(namespace="a", pod="new"),
    ),
    "a restart": (
        asks(SOLO, pod=None, is_unnamed_restart=True, candidates=frozenset(["new"])),
        on_drive(namespace="a", pod="old"),
    ),
    "its retainFor": (OURS, facts(settings={"retain_for": "a"})),
    "an owner, after retainFor has changed": (
        asks(GPU, name="b/vm"),
        facts(NEW, settings={"retain_for": "a"}),
    ),
    "a restart under retainFor": (
        asks(GPU, pod=None, is_unnamed_restart=True),
        facts(settings={"retain_for": "a"}),
    ),
    "what it has open itself": (asks(GPU), facts(NEW, **OPEN)),
    "the same, unnamed": (
        asks(GPU, pod=None, is_unnamed_restart=True, candidates=frozenset(["new"])),
        facts(**OPEN),
    ),
}


@pytest.mark.parametrize("case", LET_IN)
def test_it_starts_with_no_new_record(case):
    verdict = rule.decide(*LET_IN[case])
    assert isinstance(verdict, Pass) and not verdict.retentions


def test_a_pass_says_what_has_to_be_on_disk_first():
    verdict = rule.decide(replace(OURS, namespace_uid="1"), on_drive())
    entered = record(**KNOWN, pod="new", accounted=("new",), since=7, changes=1)
    assert verdict.retentions == {SOLO: entered}
    assert (
        verdict.owners[0].instances
        == {SOLO: DRIVE.instance(DRIVE.devices[SOLO])}
        != {SOLO: HOST.instance(HOST.devices[SOLO])}
    )


@pytest.mark.parametrize(
    ("known", "consents"),
    [
        (on_drive(policy=Policy.ERASE), True),
        (on_drive(), False),
        (on_drive(policy=Policy.ERASE, namespace="a"), False),
        (on_drive(policy=Policy.ERASE, pods=seen(new=MISSING)), False),
    ],
    ids=["a free drive", "under retain", "a retained one", "a pod whose end could not be seen"],
)
def test_only_a_pod_that_takes_a_free_drive_under_erase_consents(known, consents):
    entered = rule.decide(OURS, known).retentions[SOLO]
    expected = (DataState.LENT, Loan("a/vm", "")) if consents else (DataState.RETAINED, None)
    assert (entered.state, entered.loan) == expected


@pytest.mark.parametrize(
    "before", [{}, {"namespace": "a"}, {"state": DataState.LENT, "loan": LENT["loan"], **KNOWN}]
)
def test_the_api_servers_silence_matters_only_for_a_namespace_that_it_has_told_of(before):
    request = replace(OURS, namespace_uid="", claim=claim("c", SOLO))
    assert isinstance(rule.decide(request, on_drive(**before)), Pass)


def test_a_new_drive_goes_to_the_namespace_that_it_is_kept_for():
    known = replace(on_drive(), standings={SOLO: Standing(Retention(), "id", kept_for="a")})
    assert rule.decide(OURS, known).retentions[SOLO].namespace == "a"


def test_a_device_that_nothing_resets_is_retained_until_a_reboot():
    known = replace(
        on_drive(), rules={SOLO: ReclaimRule(Policy.RETAIN, resource(), until_reboot=True)}
    )
    assert rule.decide(OURS, known).retentions[SOLO].until_reboot


def test_a_pod_that_gets_past_anothers_loan_does_not_take_it_over():
    rule, lent = ReclaimRule(Policy.ERASE, resource()), record(**LENT)
    after = entry.retention_after_start(
        OURS.tenant, DRIVE.devices[SOLO], DRIVE, lent, rule, 0, may_borrow=True
    )
    assert (after.state, after.loan) == ("retained", None)


def test_the_next_pod_of_the_claim_that_has_borrowed_a_drive_takes_the_loan_over():
    request = replace(OURS, claim=claim("c", SOLO))
    entered = rule.decide(request, on_drive(policy=Policy.ERASE, **LENT)).retentions[SOLO]
    assert (entered.state, entered.pod, entered.loan) == ("lent", "new", Loan("a/vm", "", "c"))


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("now", [False, True])
def test_a_pod_that_has_passed_once_is_no_longer_only_adopted(earlier, now):
    first = owner("vm", GPU, adopted=earlier, instances={GPU: "boot/1"})
    second = owner("vm", SOLO, adopted=now, instances={SOLO: "boot/2"})
    (merged,) = ownership.admit(second, [first], ())
    assert merged.adopted == (earlier and now)
    assert merged.instances == {GPU: "boot/1", SOLO: "boot/2"}


@pytest.mark.parametrize(
    ("name", "uid", "cause"),
    [("a/vm", "first", None), ("a/vm", "later", "unknown-data"), ("b/vm", "other", "retained")],
    ids=["the namespace itself", "a later one of its name", "another"],
)
def test_only_a_namesake_shows_that_the_namespace_is_gone(name, uid, cause):
    standing = Standing(replace(OF_A, namespace_uid="first"), "record")
    reason = entry.why_barred(Tenant("vm", name, uid), "0000:01:00.0", standing)
    assert (reason and reason.cause) == cause
