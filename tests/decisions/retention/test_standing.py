"""What holds for a present device, given its policy and its children."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.holds import Hold, HoldKind, PendingChange
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.retention import assessment, matching, policies, retentionreasons, standing
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.retention.policies import ReclaimRule
from deviceplugin.core.retention.records import AbsentDevice, DataState, Doubt, Retention, Standing
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Api, Config, CountedAs, Policy, Resource
from deviceplugin.core.state.devicenotes import NO_NOTES
from deviceplugin.core.state.usage import Usage
from tests.decisions.retention.values import (
    FREE,
    HAS_LEFT,
    LENT,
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
    rules_of,
    selecting,
    standings,
    stick,
    unknown,
    vf,
    xhci,
)

S1, S2 = drive(1, "S1"), drive(2, "S2")
RETAIN, ERASE, REUSE = Policy
UNREADABLE = Standing(unknown(Doubt.UNREADABLE), "")


class TestRules:
    @pytest.mark.parametrize(
        ("device", "declared", "rule"),
        [
            (S1, None, (RETAIN, False)),
            (S1, REUSE, (REUSE, False)),
            (drive(1, has_vfs=True), RETAIN, None),
            (card(1), None, None),
            (card(1), REUSE, None),
            (card(1), RETAIN, (RETAIN, False)),
            (card(1), ERASE, (ERASE, False)),
            (card(1, resets_itself=False, upstream=("pci0000:00",)), None, (RETAIN, True)),
            (card(1, resets_itself=False, upstream=("pci0000:00",)), REUSE, None),
            (card(1, resets_itself=False), None, None),
        ],
    )
    def test_of_one_device(self, device, declared, rule):
        resource = selecting(device, reclaim_policy=declared)
        expected = {device.id: ReclaimRule(rule[0], resource, rule[1])} if rule else {}
        assert policies.rules_for(device, resource, host(device), Config()) == expected
        assert rules_of(host(device), resource) == expected

    def test_no_drive_goes_by_its_neighbours_policy(self):
        members = card(1), drive(2, group=1), drive(3, group=1), card(4, group=1)
        first = selecting(members[0], reclaim_policy=REUSE, unit=CountedAs.GROUP, api=Api.DRA)
        second = selecting(members[1], name="a.io/second", reclaim_policy=ERASE)
        assert rules_of(host(*members, drive(5, group=1, driver=None)), first, second) == {
            at(2): ReclaimRule(ERASE, second),
            at(3): ReclaimRule(RETAIN, Resource(first.name)),
        }

    def test_a_drive_has_its_declared_policy_before_it_is_offered(self):
        on_host, config = drive(1, driver="nvme"), Config((selecting(S1, reclaim_policy=ERASE),))
        assert [policies.declared_policy(each, config) for each in (on_host, S2)] == [ERASE, None]


def of(device, retention, *others, **settings):
    """The standing of an offered device, without its record's ID."""
    node, there = known((device, retention), *others), host(device)
    return replace(
        standings(look(node, device), there, selecting(device, **settings))[device.id], record=""
    )


class TestByPolicy:
    @pytest.mark.parametrize(
        ("retention", "settings", "expected"),
        [
            (NEW, {}, {"is_named_singly": True}),
            (NEW, {"retain_for": "a"}, {"is_named_singly": True, "kept_for": "a"}),
            (NEW, {"retain_for": "a", "reclaim_policy": REUSE}, {"is_open": True}),
            (FREE, {"reclaim_policy": REUSE}, {}),
            (OF_B, {"retain_for": "a", "reclaim_policy": REUSE}, {}),
        ],
    )
    def test_an_offered_drive(self, retention, settings, expected):
        for_remedies = {"retain_for": settings.get("retain_for")}
        assert of(S1, retention, **settings) == Standing(retention, "", **expected, **for_remedies)

    def test_without_a_rule_only_data_counts(self):
        node = known((S1, NEW), (S2, FREE), (hba(3), OF_A), (card(4), OF_A), (card(5), NEW))
        found = standings(node, host(S1, S2, hba(3), card(4), card(5)))
        assert {i: each.is_open for i, each in found.items()} == {
            at(1): True,
            at(2): True,
            at(3): False,
            at(4): False,
        }
        assert [each.record for each in found.values()] == [record.id for record in node.records]

    def test_a_shared_serial_names_no_drive(self):
        twins = drive(1, "0"), drive(2, "0")
        resource = Resource("a.io/x", ({"serial": frozenset("0")},), retain_for="a")
        found = standings(known(*((each, NEW) for each in twins)), host(*twins), resource)
        assert [(each.kept_for, each.is_named_singly) for each in found.values()] == [
            (None, False)
        ] * 2

    def test_a_card_starts_as_free_under_the_id_that_its_record_will_have(self):
        resource = selecting(card(1), reclaim_policy=RETAIN)
        (found,) = standings(known(), host(card(1)), resource).values()
        record_id = known((card(1), OF_A)).records[0].id
        assert found == Standing(Retention(DataState.FREE), record_id, is_unerasable=True)
        left = replace(HAS_LEFT, accounted=("vm",))
        assert of(card(1), left).retention == Retention(
            DataState.FREE, accounted=("vm",), changes=2
        )

    def test_while_the_records_cannot_be_read_all_that_keeps_data_is_unknown(self):
        there = host(S1, drive(2, driver="nvme"), card(3), card(4))
        situation = Situation(
            there, Config(), rules_of(there, selecting(card(3), reclaim_policy=RETAIN))
        )
        found = assessment.assess(None, situation)
        assert found.standings == dict.fromkeys([at(1), at(3)], UNREADABLE) and found.absent == ()
        assert [hold.kind for hold in found.holds.values()] == [HoldKind.UNKNOWN_DATA] * 2


class TestSerials:
    @pytest.mark.parametrize(
        ("before", "is_watched", "why"),
        [
            ([(S1, OF_A), (S2, OF_B)], False, retentionreasons.MAY_BE_SWAPPED),
            ([(drive(1), OF_A), (drive(2), OF_B)], False, None),
            ([(drive(1), OF_A), (drive(2), OF_B)], True, retentionreasons.BEING_READ),
            ([(S1, OF_A)], False, None),
            ([(S1, OF_A)], True, retentionreasons.BEING_READ),
            ([], True, None),
        ],
    )
    def test_a_guessed_drive(self, before, is_watched, why):
        node, there = rebooted(known(*before), drive(1)), host(drive(1), boot="two")
        unread = assessment.to_be_read(there, is_watched, ())
        assert standings(node, there, selecting(S1), to_be_read=unread)[at(1)].needs_serial == why

    def test_also_once_a_neighbour_has_had_it_settled(self):
        node = rebooted(known((S1, OF_A), (S2, OF_A)), drive(1), drive(2))
        node, there = rebooted(node, drive(1)), host(drive(1), boot="two")
        assert standings(node, there, selecting(S1), to_be_read={at(1)})[at(1)].needs_serial
        assert not standings(node, there, to_be_read={at(1)})[at(1)].needs_serial

    def test_but_not_one_that_any_pod_may_have(self):
        node, there = rebooted(known((S1, NEW)), drive(1)), host(drive(1), boot="two")
        resource = selecting(S1, reclaim_policy=REUSE)
        assert not standings(node, there, resource, to_be_read={at(1)})[at(1)].needs_serial

    @pytest.mark.parametrize(
        ("device", "retention", "policy", "why"),
        [
            (drive(1), FREE, ERASE, retentionreasons.NEEDED_TO_ERASE),
            (drive(1), FREE, RETAIN, None),
            (drive(1), OF_A, ERASE, None),
            (drive(1, ""), FREE, ERASE, None),
            (hba(1), FREE, ERASE, None),
        ],
    )
    def test_a_drive_that_is_to_be_lent(self, device, retention, policy, why):
        assert of(device, retention, reclaim_policy=policy).needs_serial == why

    def test_prepare_has_yet_to_try_only_the_unread_drives_on_vfio(self):
        there = host(drive(1), drive(2), drive(3, "S"), drive(4, driver="nvme"), hba(5))
        assert assessment.to_be_read(there, True, [PendingChange(at(2), "", "", False, True)]) == {
            at(1)
        }


PF = drive(1, "S1", has_vfs=True)
WHOLE = replace(PF, has_vfs=False)


def of_whole_pf(own, *vfs, **settings):
    node = known((PF, own), *((vf(PF, index), each) for index, each in enumerate(vfs)))
    return standings(node, host(WHOLE), selecting(PF, **settings))[PF.id]


class TestParents:
    @pytest.mark.parametrize(
        ("own", "vfs", "settings", "expected"),
        [
            (FREE, [FREE, HAS_LEFT], {}, FREE),
            (FREE, [OF_A, FREE, OF_A], {}, replace(OF_A, changes=3)),
            (LENT, [OF_A], {}, replace(OF_A, pod="vm", accounted=("vm",), changes=2)),
            (FREE, [OF_A, OF_B], {}, unknown(Doubt.CHILDREN, "a", "b", changes=3)),
            (OF_B, [OF_A], {}, unknown(Doubt.CHILDREN, "a", "b", changes=2)),
            (NEW, [OF_A], {}, unknown(Doubt.CHILDREN, "a", changes=1)),
            (NEW, [OF_A], {"retain_for": "b"}, unknown(Doubt.CHILDREN, "a", changes=1)),
            (NEW, [OF_A], {"retain_for": "a"}, OF_A),
            (NEW, [OF_A], {"reclaim_policy": REUSE}, OF_A),
            (
                NEW,
                [unknown("stranger", detail="b")],
                {"reclaim_policy": REUSE},
                unknown("stranger", detail="b"),
            ),
        ],
    )
    def test_children_only_narrow_who_may_have_their_parent(self, own, vfs, settings, expected):
        found = of_whole_pf(own, *vfs, **settings)
        assert (found.retention, found.is_open, found.kept_for) == (expected, False, None)
        assert found.record == known((PF, NEW)).records[0].id

    def test_they_do_not_bar_each_other_through_it(self):
        vfs = vf(PF, 0), vf(PF, 1), vf(PF, 2)
        node = known((PF, NEW), *zip(vfs, (OF_A, FREE, OF_B), strict=True))
        found = standings(node, host(PF, *vfs), selecting(*vfs))
        record = node.records[0].id
        assert found[PF.id] == Standing(
            NEW, record, is_open=True, vfs_with_data=(0, 2), is_unerasable=True
        )
        assert found[vfs[2].id] == Standing(OF_B, f"{record}.2", is_unerasable=True)

    def test_the_vfs_of_a_card_have_a_standing_only_with_a_record(self):
        pf = card(1, has_vfs=True)
        there = host(pf, vf(pf, 0), vf(pf, 1))
        assert list(standings(known((pf, NEW), (vf(pf, 1), OF_A)), there)) == [pf.id, vf(pf, 1).id]

    def test_a_vf_is_unknown_while_its_pf_cannot_be_read(self):
        node = known((PF, NEW), (vf(PF, 0), FREE))
        for there in (
            host(Device(PF.id, problem="x"), vf(PF, 0)),
            host(PF, vf(PF, 0, vf_index=None)),
        ):
            assert standings(node, there)[vf(PF, 0).id] == UNREADABLE
        assert standings(known(), host(vf(PF, 0)))[vf(PF, 0).id] == UNREADABLE

    def test_a_usb_controller_counts_the_disks_that_were_behind_it(self):
        controllers = xhci(1), xhci(2), xhci(3), xhci(4, driver="xhci_hcd")
        disks = [stick(each, n, f"U{n}") for n, each in enumerate(controllers, 1)]
        node = look(known(*zip(disks, (OF_A, OF_B, FREE, OF_A), strict=True)), *controllers)
        found = standings(node, host(*controllers))
        assert {i: each.retention for i, each in found.items()} == {at(1): OF_A, at(2): OF_B}

    def test_a_disk_that_we_had_not_seen_is_its_controllers_tenants(self):
        disks = stick(xhci(1), 1, "U1"), stick(xhci(1), 2, "U2"), stick(xhci(2), 3, "U3")
        controllers = xhci(1, driver="xhci_hcd"), xhci(2, driver="xhci_hcd")
        retentions = replace(LENT, changes=5), NEW, replace(NEW, changes=3), FREE, NEW
        node = known(*zip((*controllers, *disks), retentions, strict=True))
        found = standings(node, host(*controllers, *disks))
        assert [found[disk.id].retention for disk in disks] == [replace(OF_A, changes=3), FREE, NEW]


class TestAbsentDevices:
    def absent(self, node, *devices, boot="one"):
        there = host(*devices, boot=boot)
        return list(standing.absent_devices(look(node, *devices, boot=boot), there))

    def test_are_those_that_have_left_and_that_no_guess_covers(self):
        node = known((S1, OF_A), (hba(2), NEW))
        record = node.records[1]
        expected = AbsentDevice(record.identity, Standing(NEW, record.id))
        assert self.absent(node, drive(1), boot="two") == [expected]

    def test_and_vfs_with_data_unless_their_pf_speaks_for_them(self):
        node = known((PF, NEW), (vf(PF, 0), OF_A), (vf(PF, 1), OF_B), (vf(PF, 2), FREE))
        place = Identity(f"{PF.path}/virtfn1", "144d:00ff")
        second = AbsentDevice(place, Standing(OF_B, f"{node.records[0].id}.1"))
        assert self.absent(node, PF, vf(PF, 0)) == [second]
        assert self.absent(node, WHOLE) == []
        assert self.absent(node, drive(1, "S2", inode=9), vf(PF, 1))[2] == second

    def test_an_order_would_drop_the_leftovers_that_only_this_drive_might_be(self):
        node = look(known((drive(1), OF_A), (drive(2), OF_B), (drive(3, "S3"), OF_B)))
        one, two = (record.id for record in node.records[:2])
        alone = standings(look(node, drive(4)), host(drive(4)))
        assert alone[at(4)].leftovers == {one: ("a", "b"), two: ("a", "b")}
        pair = standings(look(node, drive(4), drive(5)), host(drive(4), drive(5)))
        assert [each.leftovers for each in pair.values()] == [{}, {}]


class TestAssessment:
    def test_follows_the_host_then_the_policies_and_then_the_owners(self):
        config = Config((selecting(S1, S2),))
        there = host(S1, S2)
        owner = Owner("next", {}, (at(2),), "b/next")
        situation = Situation(there, config, rules_of(there, *config.resources), Users([owner]))
        node = matching.match(known((S1, LENT), (drive(3, "S3"), FREE)), situation.host, NOW)
        node = assessment.with_policies_and_users(node, situation, NOW)
        assert [(each.state, each.since) for each in node.retentions()] == [
            ("retained", NOW),
            ("unknown", NOW),
            ("retained", NOW),
        ]

    def test_adds_standings_and_holds_to_what_else_is_known(self):
        there = host(drive(1), hba(2), boot="two")
        node = rebooted(known((S1, OF_A), (hba(2), NEW), (hba(3), NEW)), drive(1), hba(2))
        situation = Situation(there, Config(), rules_of(there, selecting(S1)), to_be_read={at(1)})
        found = assessment.assess(node, situation)
        earlier = replace(NO_NOTES, holds=(Hold(HoldKind.QUARANTINE, at(1), "worn"),))
        usage = Usage(notes={at(1): earlier, at(2): earlier}).with_retention(found)
        assert [[hold.kind for hold in each.holds] for each in usage.notes.values()] == [
            ["quarantine", "unidentified"],
            ["quarantine"],
        ]
        assert usage.holds[at(1)][1].device == at(1)
        assert usage.notes[at(2)].standing == found.standings[at(2)]
        assert len(Usage().with_retention(replace(found, standings={})).absent) == 1
        assert len(Usage().with_retention(replace(found, absent=())).notes) == 2
        assert usage.with_retention(Assessment()) is usage
        assert len(assessment.ready_to_store(node, situation).cautions) == 1
