"""Which record a device has, row by row, and what a settled guess leaves."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.retention import guessing, matching, updates
from deviceplugin.core.retention.records import (
    DataState,
    DeviceKind,
    Doubt,
    NodeRecords,
    Record,
    Whereabouts,
)
from deviceplugin.core.retention.states import Happening, Trigger
from tests.decisions.retention.values import (
    FREE,
    HAS_LEFT,
    LENT,
    MODEL,
    NEW,
    NOW,
    OF_A,
    OF_B,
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
    unknown,
    vf,
    xhci,
)

S1, S2 = drive(1, "S1"), drive(2, "S2")
TWO_TENANTS = known((S1, OF_A), (S2, OF_B))
ONE_TENANT = known((S1, OF_A), (S2, OF_A))
UNREAD = drive(1), drive(2), drive(3)
IN_USE = replace(OF_A, pod="vm", accounted=("vm",), changes=2)


def changed(node, device, retention, boot="two"):
    return updates.with_retention(node, device, host(device, boot=boot), retention)


class TestFirstSight:
    def test_storage_gets_a_record_and_nothing_else_does(self):
        node = look(NodeRecords(), S1, vf(S1, 0), hba(2), card(3))
        assert node.boot_id == "one" and node == look(NodeRecords(), S1, hba(2))
        assert [replace(each, id="") for each in node.records] == [
            Record("", DeviceKind.DRIVE, Identity(S1.path, MODEL, "S1"), at(1), "one/1"),
            Record("", DeviceKind.CONTROLLER, Identity(S2.path, "1000:0097"), at(2), "one/2"),
        ]

    def test_a_drive_has_not_arrived_unless_that_is_said(self):
        assert not matching.first_record(NodeRecords(), S1, host(S1)).has_arrived

    def test_no_two_records_have_one_id(self):
        node = known((S1, OF_A))
        for serial in "S2", "S3":  # in the very same directory of sysfs
            node = look(node, drive(1, serial))
        assert len({record.id for record in node.records}) == 3
        assert rebooted(NodeRecords(), S1).records[0].id not in {r.id for r in node.records}

    def test_only_the_latest_unused_drives_are_remembered(self):
        pf = drive(3, "PF", has_vfs=True)
        node = known((S1, OF_A), (S2, NEW), (pf, NEW), (vf(pf, 0), OF_B))
        for number in range(matching.MAX_ABSENT_NEW + 2):
            node = look(node, S2, drive(4, f"N{number}", inode=100 + number))
        serials = [record.identity.serial for record in node.records]
        assert serials[:4] == ["S1", "S2", "PF", "N1"] and len(serials) == 36


class TestADriveThatStays:
    def test_keeps_its_record_and_learns_its_serial(self):
        node = look(known((drive(1), LENT)), S1)
        assert summary(node) == [(1, "present", "S1", "lent a")]
        assert look(node, drive(1)) == node

    def test_also_while_it_cannot_be_read(self):
        node = known((S1, FREE))
        assert look(node, Device(at(1), problem="class: busy")) == node
        assert look(node, Device(at(1), inode=9, problem="busy")).records[0].retention == HAS_LEFT

    def test_but_not_if_it_shows_another_serial(self):
        node = look(known((S1, OF_A)), drive(1, "S2"))
        assert summary(node) == [(1, "absent", "S1", "retained a"), (1, "present", "S2", "new")]


class TestBySerial:
    def test_records_follow_their_drives_through_a_reboot(self):
        before = known((S1, LENT), (S2, FREE))
        node = rebooted(before, drive(2, "S1"), drive(1, "S2"))
        moved = {"identity": Identity(S2.path, MODEL, "S1"), "address": at(2), "instance": "two/2"}
        assert node.by_address[at(2)] == replace(before.by_address[at(1)], **moved)
        assert node.by_address[at(1)].retention == FREE and len(node.records) == 2

    @pytest.mark.parametrize("is_seen_absent", [False, True])
    def test_a_replug_counts_as_leaving(self, is_seen_absent):
        node = known((S1, FREE))
        node = look(look(node) if is_seen_absent else node, drive(1, "S1", inode=9))
        assert [(r.whereabouts, r.retention) for r in node.records] == [("present", HAS_LEFT)]

    def test_so_does_being_absent_at_a_boot(self):
        assert rebooted(known((S1, FREE))).records[0].retention == HAS_LEFT

    def test_also_where_another_drive_might_have_been_it(self):
        node = rebooted(known((S1, FREE), (S2, FREE)), drive(1))
        assert rebooted(node, drive(1), S2).by_address[at(2)].retention == HAS_LEFT

    def test_a_serial_that_was_once_shown_twice_finds_no_record(self):
        node = known((drive(1, "0"), OF_A), (drive(2, "0"), NEW))
        node = rebooted(node.without([node.by_address[at(2)].id]), drive(1, "0"), hba(3), hba(4))
        assert node.shared_serials == ("0",)
        assert rebooted(node, drive(1, "0", inode=9)).by_address[at(1)].retention.state == "unknown"

    def test_the_functions_and_vfs_of_one_card_do_not_share_its_serial(self):
        second = replace(hba(4, "H"), id="0000:04:00.1")
        assert look(NodeRecords(), hba(4, "H"), second).shared_serials == ()
        assert look(NodeRecords(), vf(S1, 0), vf(drive(2, "S1"), 0)).shared_serials == ()
        assert look(NodeRecords(), S1, vf(S1, 0), drive(2, ""), drive(3, "")).shared_serials == ()


class TestAGuess:
    @pytest.mark.parametrize(
        ("before", "devices", "states"),
        [
            (ONE_TENANT, [drive(1), drive(2)], ["retained a"] * 2),
            (ONE_TENANT, [drive(3)], ["retained a"]),
            (known((S1, LENT), (S2, FREE)), [drive(1), drive(2)], ["retained a"] * 2),
            (TWO_TENANTS, [drive(1), drive(2)], ["unknown a b"] * 2),
            (TWO_TENANTS, [drive(1)], ["unknown a b"]),
            (TWO_TENANTS, [drive(1), S2], ["retained a"]),
            (ONE_TENANT, [drive(1), drive(2), drive(3)], ["unknown a"] * 3),
            (ONE_TENANT, [drive(1), drive(3, pci_id="8086:0a54"), drive(4, "S9")], ["retained a"]),
            # The drive that shows a serial can only be the one whose serial was never read.
            (
                known((S1, OF_A), (drive(2), OF_A)),
                [drive(1), drive(2, "S9")],
                ["retained a", "retained a"],
            ),
            (
                known((drive(1, ""), OF_A), (drive(2), OF_A), (drive(3, "S3"), OF_A)),
                [drive(1, ""), drive(2, "S9"), drive(3)],
                ["retained a"] * 3,
            ),
        ],
    )
    def test_gives_what_the_candidates_agree_on(self, before, devices, states):
        node = rebooted(before, *devices)
        assert [row[3] for row in summary(node) if row[1] == "guessed"] == states
        assert rebooted(node, *devices) == node

    def test_no_record_counts_for_two_drives(self):
        before = known((drive(1, ""), OF_A), (drive(2, "0"), OF_A))
        node = replace(before, shared_serials=("0",))
        node = rebooted(node, drive(1, ""), drive(2, "0"), drive(3))
        assert node.retention_of(drive(3)).state == "unknown"

    def test_a_drive_that_arrives_may_be_new_and_casts_no_doubt_on_the_others(self):
        node = rebooted(rebooted(known((S1, OF_A)), drive(1)), drive(1), drive(2))
        assert node.by_address[at(1)].retention == OF_A
        assert node.by_address[at(2)].retention == unknown(Doubt.LOOKALIKES, "a", changes=1)

    def test_leaves_the_candidates_for_the_serials_to_find(self):
        node = rebooted(TWO_TENANTS, drive(1), drive(2))
        node = look(node, drive(1), drive(2), boot="three")
        assert summary(look(node, drive(1, "S2"), drive(2), boot="three")) == [
            (1, "present", "S2", "retained b"),
            (1, "unseen", "S1", "retained a"),
            (2, "guessed", None, "retained a"),
        ]

    def test_an_arrival_is_not_forgotten_by_a_reboot(self):
        node = known((drive(1), OF_A), (drive(2, "S2"), OF_A))
        node = look(node, drive(3, "S9"), drive(4))
        arrival, node = node.by_address[at(3)], rebooted(node, drive(1))
        unread = replace(arrival.identity, serial=None)
        remains = Record(arrival.id, DeviceKind.DRIVE, unread, at(3), "one/3", Whereabouts.UNSEEN)
        assert remains in node.records and node.by_address[at(1)].retention.state == "unknown"

    def test_a_pod_of_the_agreed_namespace_settles_nothing_but_outdates_requests(self):
        node = changed(rebooted(ONE_TENANT, drive(1)), drive(1), IN_USE)
        assert [(r.whereabouts, r.retention) for r in node.records] == [
            *[("unseen", replace(OF_A, changes=2))] * 2,
            ("guessed", IN_USE),
        ]

    def test_a_drive_that_a_pod_has_used_on_a_wrong_guess_is_unknown(self):
        node = changed(rebooted(known((S1, OF_A)), drive(1)), drive(1), IN_USE)
        used = {"pod": "vm", "accounted": ("vm",), "since": NOW, "changes": 3}
        expected = unknown(Doubt.LOOKALIKES, "a", **used)
        assert rebooted(node, drive(1, "S9")).by_address[at(1)].retention == expected
        outnumbered = rebooted(node, drive(1), drive(2))
        assert outnumbered.by_address[at(1)].retention == IN_USE

    def test_an_event_happens_to_each_record_that_the_drive_might_be(self):
        node = rebooted(known((S1, FREE), (S2, LENT)), drive(1))
        node = updates.with_event(node, drive(1), Happening(Trigger.HOST_USED, NOW))
        assert summary(node) == [
            (1, "guessed", None, "unknown a"),
            (1, "unseen", "S1", "unknown"),
            (2, "unseen", "S2", "retained a"),
        ]
        assert updates.with_event(node, card(5), Happening(Trigger.HOST_USED)) == node

    def test_an_event_that_disproves_a_guess_in_use_leaves_it_unknown(self):
        node = changed(rebooted(ONE_TENANT, drive(1), drive(2)), drive(1), IN_USE)
        node = updates.with_event(node, drive(2), Happening(Trigger.NAMESPACE_DELETED, NOW))
        own = node.retention_of(drive(1))
        assert (own.state, own.pod, own.since) == ("unknown", "vm", NOW)

    def test_a_guess_in_use_is_settled_as_soon_as_it_is_disproved(self):
        node = rebooted(known((drive(1), OF_A), (S2, OF_A), (drive(3, "S3"), OF_A)), *UNREAD)
        node = rebooted(changed(node, drive(1), IN_USE), drive(1, "S8"), drive(2, "S9"), drive(3))
        own = node.by_address[at(1)]
        assert (own.whereabouts, own.retention.state, own.retention.pod) == (
            "present",
            "unknown",
            "vm",
        )

    def test_and_before_a_like_drive_leaves(self):
        other = drive(3, "S3", pci_id="8086:0a54")
        node = rebooted(known((S1, OF_A), (S2, OF_B), (other, OF_B)), drive(1), S2, other)
        assert rebooted(node, drive(1)).by_address[at(1)].whereabouts == "guessed"
        node = changed(node, drive(1), IN_USE)
        assert rebooted(node, drive(1), S2).by_address[at(1)].whereabouts == "guessed"
        assert rebooted(node, drive(1)).by_address[at(1)].retention == IN_USE


class TestSettling:
    def test_comes_once_all_serials_of_the_model_have_been_tried(self):
        node = rebooted(known((drive(1), OF_A), (drive(2), OF_A)), S1, drive(2))
        assert [row[1] for row in summary(node)] == ["guessed", "unseen"] * 2
        assert summary(rebooted(node, S1, drive(2, ""))) == [
            (1, "present", "S1", "retained a"),
            (2, "present", "", "retained a"),
        ]

    def test_comes_with_a_change_of_state_for_all_drives_of_the_model(self):
        other = drive(3, pci_id="8086:0a54")
        node = known((S1, FREE), (S2, FREE), (replace(other, serial="S3"), FREE))
        node = changed(rebooted(node, drive(1), drive(2), other), drive(1), OF_A)
        assert summary(node) == [
            (1, "present", None, "retained a"),
            (2, "present", None, "free"),
            (3, "guessed", None, "free"),
            (3, "unseen", "S3", "free"),
        ]
        assert node.by_address[at(2)].expected_serials == ("S1", "S2")

    def test_comes_when_a_drive_leaves(self):
        node = rebooted(rebooted(known((S1, FREE), (S2, FREE)), drive(1), drive(2)), drive(2))
        assert summary(node) == [(1, "absent", None, "unknown"), (2, "present", None, "free")]

    @pytest.mark.parametrize(("serial", "state"), [("S2", "retained"), ("S9", "unknown")])
    def test_the_serial_is_still_checked_when_it_comes(self, serial, state):
        node = guessing.settle(rebooted(ONE_TENANT, drive(1), drive(2)), at(1))
        own = rebooted(node, drive(1, serial), drive(2)).by_address[at(1)]
        assert (own.retention.state, own.retention.namespaces) == (state, ("a",))
        assert (own.expected_serials, own.retention.since) == ((), NOW * (state == "unknown"))

    @pytest.mark.parametrize(
        ("before", "devices"),
        [
            (known((S1, OF_A), (drive(2), OF_A)), [drive(1), drive(2)]),
            (known((S1, OF_A)), [drive(1), drive(2)]),
            (known((drive(1, ""), OF_A)), [drive(1, "")]),
        ],
        ids=["a candidate has none", "it may be new", "it has been read"],
    )
    def test_unless_any_serial_would_do(self, before, devices):
        node = guessing.settle(rebooted(before, *devices), at(1))
        assert node.by_address[at(1)].expected_serials == ()

    @pytest.mark.parametrize(
        ("retentions", "left"),
        [
            ((OF_A, OF_A), replace(OF_A, changes=2)),
            ((OF_A, FREE), replace(OF_A, changes=2)),
            ((NEW, NEW), replace(NEW, changes=1)),
            ((FREE, FREE), unknown(Doubt.LOOKALIKES, changes=2)),
            ((OF_A, OF_B), unknown(Doubt.LOOKALIKES, "a", "b", changes=2)),
        ],
    )
    def test_a_leftover_stays_as_an_absent_drives_record(self, retentions, left):
        before = known(*zip((drive(1, ""), drive(2, "")), retentions, strict=True))
        leftover, own = rebooted(before, drive(1, "")).records
        absent = {"whereabouts": Whereabouts.ABSENT, "may_be": (own.id,), "retention": left}
        assert leftover == replace(before.records[1], **absent)

    def test_a_drive_that_was_present_is_used_up_before_one_that_had_left(self):
        node = look(known((drive(1, ""), OF_A), (drive(2, ""), OF_A)), drive(2, ""))
        assert [row[:2] for row in summary(rebooted(node, drive(3, "")))] == [
            (1, "absent"),
            (3, "present"),
        ]

    def test_a_leftover_with_a_serial_is_unknown_until_the_drive_shows_it(self):
        node = changed(rebooted(ONE_TENANT, drive(3)), drive(3), OF_B)
        assert summary(node) == [
            (1, "absent", "S1", "unknown a"),
            (2, "absent", "S2", "unknown a"),
            (3, "present", None, "retained b"),
        ]
        assert summary(rebooted(node, drive(3, "S1"))) == [
            (2, "absent", "S2", "unknown a"),
            (3, "present", "S1", "retained b"),
        ]
        assert rebooted(node, drive(3), drive(4, "S2")).by_address[at(4)].may_be == ()

    def test_even_where_it_is_the_only_one_and_new(self):
        node = changed(look(known((S1, NEW)), drive(2)), drive(2), OF_B, boot="one")
        assert summary(node)[0] == (1, "absent", "S1", "unknown")
        assert not node.by_address[at(2)].has_arrived

    def test_so_are_leftovers_that_could_not_stand_for_each_other(self):
        node = rebooted(known((drive(1), OF_A), (drive(2, ""), OF_A)), drive(3, ""))
        assert [row[3] for row in summary(node)] == ["unknown a", "unknown a", "retained a"]

    def test_a_leftover_goes_only_by_the_drives_that_might_be_it(self):
        node = known((drive(1, ""), OF_A), (drive(2, ""), OF_A), (drive(3, "0"), OF_B))
        node = rebooted(replace(node, shared_serials=("0",)), drive(1, ""), drive(3, "0"))
        (leftover,) = (record for record in node.records if not record.is_here)
        assert (leftover.retention.namespace, leftover.may_be) == ("a", (node.of(S1).id,))


class TestOtherKinds:
    def test_a_usb_disk_is_a_drive(self):
        one, two = stick(xhci(1), 1), stick(xhci(1), 2)
        node = rebooted(known((one, OF_A), (two, OF_B)), one, two)
        assert [row[3] for row in summary(node)] == ["unknown a b"] * 2

    def test_a_controller_goes_by_its_path(self):
        before = known((hba(1, "S1"), OF_A), (hba(2), FREE), (hba(3, "S3"), FREE), (hba(4), OF_B))
        after = hba(1), hba(2), hba(3, pci_id="1000:00e6"), card(4), hba(5, "S1")
        node = rebooted(before, *after)
        assert summary(node) == [
            (1, "present", None, "retained a"),
            (2, "present", None, "free"),
            (3, "present", None, "unknown"),
            (4, "absent", None, "retained b"),
            (5, "present", "S1", "new"),
        ]
        assert node.by_address[at(3)].retention == HAS_LEFT
        assert rebooted(node, *after) == node

    def test_a_card_goes_by_its_serial_or_else_its_path(self):
        before = known((card(1, "S1"), OF_A), (card(2, "S2"), OF_B), (card(3, "S3"), OF_B))
        assert summary(rebooted(before, card(1, "S2"), card(3), card(4, "S9"))) == [
            (1, "absent", "S1", "retained a"),
            (1, "present", "S2", "retained b"),
            (3, "present", "S3", "retained b"),
        ]

    def test_of_two_records_the_one_with_its_serial_wins_and_then_the_later(self):
        node = known((card(1), OF_A), (card(2, "S2"), OF_B))
        assert rebooted(node, card(1, "S2")).by_address[at(1)].retention == OF_B
        node = changed(
            look(known((card(1, "S1"), OF_A)), card(1, "S2")), card(1, "S2"), OF_B, "one"
        )
        assert rebooted(node, card(1)).by_address[at(1)].retention == OF_B

    @pytest.mark.parametrize("retention", [FREE, replace(OF_A, until_reboot=True)])
    def test_a_cards_record_ends_with_a_reset_unless_it_has_lasting_data(self, retention):
        node = known((card(1), retention))
        assert look(node, card(1)) == node
        assert look(node, card(1, inode=9)).records == rebooted(node, card(1)).records == ()

    def test_a_mediated_device_has_a_record_of_its_own(self):
        mdev = Device("uuid", "10de:2236", parent=at(1), mdev=MdevType("t"))
        assert summary(known((card(1), NEW), (mdev, OF_A))) == [
            ("uuid", "present", None, "retained a")
        ]


class TestVfs:
    PF = drive(1, "S1", has_vfs=True)
    BEFORE = known((PF, NEW), (vf(PF, 0), OF_A), (vf(PF, 1), FREE))

    def test_are_part_of_their_pfs_record_whether_or_not_they_exist(self):
        (record,) = rebooted(look(self.BEFORE, self.PF), drive(2, "S1")).records
        assert (record.vfs, record.vf_model) == ({0: OF_A, 1: FREE}, "144d:00ff")

    def test_keep_their_model_when_their_pf_changes(self):
        assert changed(self.BEFORE, self.PF, OF_A, "one").records[0].vf_model == "144d:00ff"

    def test_leave_with_their_pf(self):
        assert look(self.BEFORE).records[0].vfs == {0: OF_A, 1: HAS_LEFT}

    def test_are_guessed_index_by_index(self):
        other = drive(2, "S2", has_vfs=True)
        before = known(
            *[(d, NEW) for d in (self.PF, other)],
            (vf(self.PF, 0), OF_A),
            (vf(other, 0), OF_A),
            (vf(other, 1), OF_B),
        )
        node = rebooted(before, pf := drive(1, has_vfs=True))
        guessed = node.by_address[at(1)]
        assert guessed.vfs == {0: OF_A, 1: unknown(Doubt.LOOKALIKES, "b", changes=1)}
        assert (guessed.retention, guessed.vf_model) == (NEW, "144d:00ff")
        there = host(pf, vf(pf, 0), vf(pf, 1), boot="two")

        used = updates.with_retention(node, vf(pf, 0), there, IN_USE)
        assert rebooted(used, pf) == used
        assert [r.vfs[0].namespace for r in used.records] == ["a"] * 3
        assert [(r.retention, r.vfs[0].changes) for r in used.records] == [(NEW, 2)] * 3
        disproved = rebooted(used, drive(1, "S9")).by_address[at(1)]
        assert (disproved.vfs[0].state, disproved.vfs[0].pod) == (DataState.UNKNOWN, "vm")

        settled = updates.with_retention(node, vf(pf, 1), there, OF_A)
        leftovers = [record.vfs for record in settled.records if not record.is_here]
        assert [{i: each.namespaces for i, each in vfs.items()} for vfs in leftovers] == [
            {0: ("a",), 1: ("b",)}
        ] * 2
        assert [vfs[1].changes for vfs in leftovers] == [1, 2]

    def test_a_guess_is_settled_when_it_is_disproved_for_a_vf_in_use(self):
        node = rebooted(self.BEFORE, pf := drive(1, has_vfs=True))
        node = updates.with_retention(node, vf(pf, 0), host(pf, boot="two"), IN_USE)
        node = updates.with_event(node, vf(pf, 0), Happening(Trigger.NAMESPACE_DELETED))
        assert node.of(pf).whereabouts == "present"

    def test_an_event_is_about_one_vf(self):
        event = Happening(Trigger.LEFT, NOW)
        assert updates.with_event(self.BEFORE, vf(self.PF, 2), event) == self.BEFORE
        after = updates.with_event(self.BEFORE, vf(self.PF, 1), event)
        assert after.records[0] == self.BEFORE.records[0].with_part(1, HAS_LEFT)
