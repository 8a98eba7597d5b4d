"""A person's orders, and the eraser's work."""

import pytest
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.retention import erasing, orders, retentionreasons
from deviceplugin.core.retention.erasing import Consent
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.retention.records import AbsentDevice, DataState, Retention, Standing
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.selection.resources import EraseMethod, Policy
from tests.decisions.retention.values import (
    DUE,
    FREE,
    NEW,
    NOW,
    OF_A,
    OF_B,
    ORDERED,
    at,
    card,
    drive,
    hba,
    host,
    known,
    look,
    rebooted,
    stick,
    summary,
    vf,
    xhci,
)

S1, S2 = drive(1, "S1"), drive(2, "S2")
PF = drive(1, "S1", has_vfs=True)
SEEN = Standing(OF_A, "id")
FOR_B, KEEP = Order(Action.RETAIN, "ada", "b"), Order(Action.KEEP_DATA, "ada")


def ordered(order, node, device, *others, boot="one", **keywords):
    there = host(device, *others, boot=boot)
    before = StandingReader(node, there, {}).of(device)
    return orders.carried_out(order, node, device, there, before, **keywords)


@pytest.mark.parametrize(
    "now",
    [
        replace(SEEN, record="other"),
        replace(SEEN, leftovers={"x": ()}),
        *(
            replace(SEEN, retention=replace(OF_A, **change))
            for change in (
                {"changes": 2},
                {"state": DataState.LENT},
                {"namespace": "b"},
                {"pod": "x"},
            )
        ),
    ],
)
def test_an_order_does_nothing_to_another_state_than_its_author_saw(now):
    order = replace(KEEP, versions=frozenset([SEEN.version]))
    assert orders.why_not_ordered(order, S1, now) == reasons.changed_since(at(1))
    assert orders.why_not_ordered(order, S1, SEEN) is orders.why_not_ordered(KEEP, S1, now) is None
    assert orders.why_not_ordered(order, card(1), None) is None


def test_nor_to_another_drive_and_only_an_nvme_drive_is_erased():
    erase = Order(Action.ERASE, "ada", serial="S1")
    assert orders.why_not_ordered(erase, S1, SEEN) is None
    assert orders.why_not_ordered(erase, S2, SEEN) == reasons.changed_since(at(2))
    assert orders.why_not_ordered(erase, hba(1, "S1"), SEEN) == retentionreasons.why_not_erasable(
        hba(1)
    )


def test_an_order_takes_the_past_into_account():
    node = ordered(FOR_B, known((S1, OF_A)), S1, owners=["vm"], host_writes=8, now=NOW)
    fields = {"accounted": ("vm",), "by": "ada", "since": NOW, "changes": 2, "host_writes": 8}
    assert node.retention_of(S1) == replace(OF_B, **fields)
    assert ordered(KEEP, known(), card(1)).retention_of(card(1)) == replace(FREE, by="ada")


def test_it_settles_a_guess_even_if_it_agrees_and_ends_the_wait_for_the_serial():
    node = rebooted(known((S1, OF_B), (S2, OF_B)), drive(1), drive(2))
    node = ordered(FOR_B, node, drive(1), drive(2), boot="two")
    assert [(r.whereabouts, r.expected_serials) for r in node.records] == [
        ("present", ()),
        ("present", ("S1", "S2")),
    ]


def test_a_leftover_goes_with_the_order_for_the_last_drive_that_might_be_it():
    both = drive(2), drive(3)
    node = look(look(known((drive(1), OF_A), (hba(4), OF_A))), *both)
    node = ordered(FOR_B, node, *both)
    assert summary(node)[0][:2] == (1, "absent")
    assert [row[0] for row in summary(ordered(FOR_B, node, *reversed(both)))] == [2, 3, 4]


def test_an_order_about_a_whole_pf_ends_its_vfs_records_and_no_other_order_does():
    node = known((PF, NEW), (vf(PF, 0), OF_A), (vf(PF, 1), OF_A))
    assert ordered(KEEP, node, S1).records[0].vfs == {}
    assert ordered(KEEP, node, PF).records[0].vfs == {0: OF_A, 1: OF_A}
    assert [each.state for each in ordered(KEEP, node, vf(PF, 1), PF).retentions()] == [
        "new",
        "retained",
        "free",
    ]


@pytest.mark.parametrize(("order", "disk"), [(FOR_B, "retained b"), (KEEP, "unknown")])
def test_an_order_about_a_usb_controller_covers_its_disks(order, disk):
    node = look(known((stick(xhci(1), 1, "U1"), OF_A), (stick(xhci(2), 2, "U2"), OF_A)), xhci(1))
    assert [row[3] for row in summary(ordered(order, node, xhci(1)))][:2] == [disk, "retained a"]


def test_only_a_drive_with_a_readable_record_that_is_not_new_can_change_with_the_host():
    standings = Standing(FREE, "id"), Standing(NEW, "id"), Standing(OF_A, "")
    assert list(map(orders.may_change_with_host, standings)) == [True, False, False]


class TestForgetting:
    def test_by_serial_or_by_id_as_people_type_them(self):
        absent = [
            AbsentDevice(Identity("", serial="Ab1"), Standing(OF_A, "0a")),
            AbsentDevice(Identity(""), Standing(OF_A, "0b")),
        ]
        found = [orders.absent_by_name(absent, typed) for typed in (" aB1 ", "0B", "", "0")]
        assert found == [absent[:1], absent[1:], [], []]

    def test_drops_that_record_or_that_vf_alone(self):
        other = drive(2, "S2", has_vfs=True)
        node = known(
            (PF, NEW), (other, NEW), *((vf(pf, i), OF_A) for pf in (PF, other) for i in (0, 1))
        )
        first, second = node.records
        assert orders.forgotten(node, first.id).records == (second,)
        assert orders.forgotten(node, f"{first.id}.1").records == (
            replace(first, vfs={0: OF_A}),
            second,
        )

    @pytest.mark.parametrize(("serial", "state"), [("S2", "retained"), (None, "unknown")])
    def test_resolves_a_guess_only_by_a_serial(self, serial, state):
        node = look(known((drive(1), OF_A), (drive(2, serial), OF_B)), drive(1))
        node = orders.forgotten(rebooted(node, drive(1)), node.records[1].id)
        assert rebooted(node, drive(1)).retention_of(S1).state == state


class TestTheEraser:
    BEGUN = replace(DUE, has_begun=True, detail="50%")

    @pytest.mark.parametrize(
        ("retention", "policy", "is_due"),
        [
            (DUE, Policy.ERASE, True),
            (DUE, Policy.RETAIN, False),
            (DUE, None, False),
            (BEGUN, None, True),
            (ORDERED, None, True),
            (OF_A, Policy.ERASE, False),
        ],
    )
    def test_needs_consent_that_stands_under_its_own_configuration(self, retention, policy, is_due):
        found = erasing.consent(Standing(retention, "id"), policy)
        assert found == (Consent("id", 1) if is_due else None)
        assert erasing.consent(None, policy) is None

    def test_changes_the_record_of_its_own_drive_alone(self):
        node = known((S1, DUE), (S2, DUE))
        given, ended = Consent(node.records[1].id, 1), {"since": NOW, "changes": 2}
        for after, expected in (
            (erasing.with_progress(node, given, "50%"), self.BEGUN),
            (erasing.with_success(node, given, NOW), Retention(DataState.FREE, **ended)),
            (
                erasing.with_failure(node, given, "why", NOW),
                Retention(DataState.FAILED, "a", detail="why", **ended),
            ),
        ):
            assert list(after.retentions()) == [DUE, expected]

    def test_and_only_while_that_very_consent_stands(self):
        node = known((S1, DUE))
        given = Consent(node.records[0].id, 1)
        for changed in (
            known((S1, replace(DUE, changes=3))),
            known((S1, OF_A)),
            rebooted(node, drive(1)),
        ):
            assert erasing.with_success(changed, given, NOW) is None


def test_an_ordered_erase_keeps_its_method_and_request_and_its_failure_a_remedy():
    order = Order(Action.ERASE, "ada", method=EraseMethod.FORMAT, request="r1")
    node = ordered(order, known((S1, OF_A)), S1)
    due = node.retention_of(S1)
    assert (due.method, due.request) == (EraseMethod.FORMAT, "r1")
    given = Consent(node.of(S1).id, due.changes)
    failed = erasing.with_failure(node, given, "it broke", NOW, "mend it").retention_of(S1)
    assert (failed.remedy, failed.method, failed.request) == ("mend it", None, None)
