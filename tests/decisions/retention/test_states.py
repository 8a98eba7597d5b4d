"""The table of states, and what each state keeps of the one before."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.retention import states
from deviceplugin.core.retention.records import DataState, Doubt, Loan, Retention
from deviceplugin.core.retention.states import Happening, Tenant, Trigger
from tests.decisions.retention.values import (
    DUE,
    FAILED,
    FREE,
    LENT,
    LOAN,
    NEW,
    NOW,
    OF_A,
    OF_B,
    ORDERED,
    unknown,
)

UNKNOWN, BEGUN = unknown(Doubt.STRANGER, "a", "b"), states.with_progress(DUE, "50%")
ERASING = "ERASE_SUCCEEDED free, ERASE_FAILED failed, LEFT unknown, HOST_USED unknown"
FROM_ANY = (
    "STRANGER_SEEN unknown, DOUBTED unknown, "
    "ORDERED_RETAINED retained, ORDERED_FREE free, ORDERED_ERASED erasing"
)
WAYS_OUT = {
    "new": (NEW, "POD_TOOK retained"),
    "unknown": (UNKNOWN, FROM_ANY),
    "free": (
        FREE,
        "POD_TOOK retained, POD_BORROWED lent, POLICY_IS_REUSE new, "
        "LEFT unknown, HOST_USED unknown, GIVEN_BACK unknown",
    ),
    "retained": (OF_A, "POD_TOOK retained, NAMESPACE_DELETED unknown"),
    "lent": (
        LENT,
        "POD_BORROWED lent, BORROWER_ENDED erasing, "
        "POD_TOOK retained, POLICY_IS_NOT_ERASE retained, LEFT retained, HOST_USED retained",
    ),
    "erasing, after a loan": (DUE, f"{ERASING}, POLICY_IS_NOT_ERASE retained, POD_TOOK retained"),
    "erasing, begun": (BEGUN, ERASING),
    "erasing, on order": (ORDERED, ERASING),
    "failed": (FAILED, FROM_ANY),
}


@pytest.mark.parametrize("name", WAYS_OUT)
def test_only_these_events_change_each_state(name):
    before, ways = WAYS_OUT[name]
    expected = dict(way.split() for way in f"{ways}, {FROM_ANY}".split(", "))
    for trigger in Trigger:
        after = states.after(before, Happening(trigger))
        if trigger.name in expected:
            assert (after.state, after.changes) == (expected[trigger.name], before.changes + 1)
        else:
            assert after == before


def became(state, *whose, **fields):
    return Retention(DataState(state), *whose, **{"since": NOW, "changes": 2, **fields})


POD = {"namespace": "a", "namespace_uid": "1", "pod": "next", "accounts_for": ["next"]}
HAS_POD = {"pod": "next", "accounted": ("next",)}
OLD = replace(OF_A, namespace_uid="0", by="ada", since=3, until_reboot=True)
RUNNING = replace(LENT, namespace_uid="1")
B = {"namespace": "b", "detail": "b", "pod": "next"}
RESULTS = {
    "a first pod": (
        (FREE, Trigger.POD_TOOK, POD | {"until_reboot": True}),
        became("retained", "a", "1", **HAS_POD, until_reboot=True),
    ),
    "a borrower": (
        (FREE, Trigger.POD_BORROWED, POD | {"loan": LOAN}),
        became("lent", "a", "1", **HAS_POD, loan=LOAN),
    ),
    "a later pod": ((OLD, Trigger.POD_TOOK, POD), replace(OLD, **HAS_POD, changes=2)),
    "a later pod, which brings the namespace's UID": (
        (OF_A, Trigger.POD_TOOK, POD | {"until_reboot": True}),
        replace(OF_A, namespace_uid="1", **HAS_POD, changes=2),
    ),
    "consent that lapses": (
        (RUNNING, Trigger.POLICY_IS_NOT_ERASE, {}),
        became("retained", "a", "1", pod="vm", accounted=("vm",)),
    ),
    "a borrower's end": (
        (RUNNING, Trigger.BORROWER_ENDED, {}),
        became("erasing", "a", "1", accounted=("vm",)),
    ),
    "an erase": ((BEGUN, Trigger.ERASE_SUCCEEDED, {}), became("free")),
    "a failed erase": (
        (ORDERED, Trigger.ERASE_FAILED, {"detail": "why"}),
        became("failed", "a", by="ada", detail="why"),
    ),
    "an erase that is cut short": (
        (BEGUN, Trigger.LEFT, {}),
        became("unknown", mixed=("a",), doubt=Doubt.CUT_SHORT),
    ),
    "the host's use": (
        (FREE, Trigger.HOST_USED, {"detail": "a mount"}),
        became("unknown", doubt=Doubt.HOST_USED, detail="a mount"),
    ),
    "a give-back": ((FREE, Trigger.GIVEN_BACK, {}), became("unknown", doubt=Doubt.GIVEN_BACK)),
    "a deleted namespace": (
        (replace(OLD, pod="vm"), Trigger.NAMESPACE_DELETED, {}),
        became("unknown", "a", "0", doubt=Doubt.NAMESPACE_DELETED),
    ),
    "`retain`": (
        (RUNNING, Trigger.ORDERED_RETAINED, {"namespace": "b", "by": "ada", "accounts_for": ["x"]}),
        became("retained", "b", by="ada", accounted=("vm", "x")),
    ),
    "`release --keep-data`": (
        (OLD, Trigger.ORDERED_FREE, {"by": "eve", "host_writes": 8}),
        became("free", by="eve", host_writes=8),
    ),
    "`release --erase`": (
        (UNKNOWN, Trigger.ORDERED_ERASED, {"by": "eve"}),
        became("erasing", mixed=("a", "b"), by="eve", changes=1),
    ),
    "a stranger": (
        (OLD, Trigger.STRANGER_SEEN, B),
        became(
            "unknown", mixed=("a", "b"), doubt="stranger", detail="b", pod="next", until_reboot=True
        ),
    ),
    "a pod with no name, on a card that nothing resets": (
        (FREE, Trigger.STRANGER_SEEN, {"detail": "x", "until_reboot": True}),
        became("unknown", doubt="unnamed-pod", detail="x", until_reboot=True, unless_named=FREE),
    ),
    "a pod with no name, on a drive that is unknown anyway": (
        (UNKNOWN, Trigger.STRANGER_SEEN, {"until_reboot": True}),
        became("unknown", mixed=("a", "b"), doubt="unnamed-pod", changes=1),
    ),
    "a doubt": (
        (OF_B, Trigger.DOUBTED, {"namespace": "a", "pod": "next", "doubt": Doubt.LOOKALIKES}),
        became("unknown", mixed=("a", "b"), doubt="lookalikes", pod="next"),
    ),
}


@pytest.mark.parametrize("case", RESULTS)
def test_each_state_is_built_afresh(case):
    (before, trigger, fields), expected = RESULTS[case]
    assert states.after(before, Happening(trigger, NOW, **fields)) == expected


def test_what_happens_before_a_pod_is_named_is_not_missed():
    unnamed = states.after(FREE, Happening(Trigger.STRANGER_SEEN))
    after = states.after(unnamed, Happening(Trigger.LEFT, NOW))
    assert after == replace(unnamed, unless_named=became("unknown", doubt=Doubt.LEFT))


def test_only_the_latest_pods_stay_accounted_for():
    event = Happening(Trigger.POD_TOOK, accounts_for=list("bcdefghhi"))
    assert states.after(replace(FREE, accounted=("a",)), event).accounted == tuple("bcdefghi")


def test_an_erase_that_has_begun_is_the_same_erase():
    assert replace(DUE, has_begun=True, detail="50%") == BEGUN


BY_CLAIM = replace(LENT, loan=Loan("a/vm", "one", "c"))


@pytest.mark.parametrize(
    ("retention", "kept_for", "admitted"),
    [
        (FREE, None, ["a/next", "a/claim", "b/next", None]),
        (NEW, None, []),
        (NEW, "b", ["b/next"]),
        (OF_A, "b", ["a/next", "a/claim"]),
        (LENT, None, []),
        (BY_CLAIM, None, ["a/claim"]),
        *((each, "a", []) for each in (UNKNOWN, DUE, FAILED)),
    ],
)
def test_who_may_start(retention, kept_for, admitted):
    tenants = Tenant(name="a/next"), Tenant(name="a/claim", claim="c"), Tenant(name="b/next")
    found = [t.name for t in (*tenants, Tenant()) if states.admits(retention, t, kept_for)]
    assert found == admitted


def test_only_the_pod_that_has_the_device_is_back():
    assert states.may_restart(Tenant("vm"), LENT) and states.may_restart(
        Tenant(is_unnamed_restart=True), LENT
    )
    assert not states.may_restart(Tenant("other"), LENT)
    assert not states.may_restart(Tenant(is_unnamed_restart=True), OF_A)


PLAIN_A, DIFFER = replace(OF_A, changes=0), Doubt.LOOKALIKES
GONE = unknown(Doubt.NAMESPACE_DELETED, namespace="a", detail="x")


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ([NEW, NEW], NEW),
        ([FREE, FREE], Retention(DataState.FREE)),
        ([FREE, OLD, OF_A], replace(OLD, changes=0, until_reboot=False)),
        ([OF_A, OLD], replace(PLAIN_A, namespace_uid="0")),
        ([LENT], PLAIN_A),
        ([DUE], unknown(Doubt.CUT_SHORT, namespace="a")),
        ([FAILED], unknown(Doubt.CUT_SHORT, namespace="a")),
        ([GONE, GONE], GONE),
        ([UNKNOWN], UNKNOWN),
        ([OF_B, OF_A], unknown(DIFFER, "a", "b")),
        ([OLD, RUNNING], unknown(DIFFER, "a")),
        ([OF_A, NEW], unknown(DIFFER, "a")),
        ([FREE, NEW], unknown(DIFFER)),
        ([FREE, GONE], unknown(DIFFER, "a")),
        ([unknown(Doubt.LEFT), unknown(Doubt.HOST_USED)], unknown(DIFFER)),
    ],
)
def test_a_guess_is_what_its_candidates_agree_on_and_never_consent(candidates, expected):
    assert states.merged(candidates, DIFFER) == expected
