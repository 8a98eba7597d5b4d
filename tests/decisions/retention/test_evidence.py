"""What `serve` learns away from the gate: pods, the host, policies, namespaces and ended loans."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import UNSEEN, Evidence, Process
from deviceplugin.core.pods.scans import Assignment, Cgroup, PodScan, Presence
from deviceplugin.core.retention import evidence, loans, visits
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.loans import PodListing
from deviceplugin.core.retention.records import DataState, Doubt, Loan, Retention
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Config, Policy, Resource
from tests.decisions.retention.values import (
    DUE,
    FREE,
    LENT,
    LOAN,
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
    rules_of,
    selecting,
    stick,
    summary,
    unknown,
    vf,
    xhci,
)

S1, S2 = drive(1, "S1"), drive(2, "S2")
PF = drive(1, "S1", has_vfs=True)
RETAIN, ERASE, REUSE = Policy
CHANGED = {"since": NOW, "changes": 2}
HAS_POD = {"pod": "x", "accounted": ("x",)}


def owner(namespace, pod="x", **fields):
    name = namespace and f"{namespace}/{pod}"
    return Users([Owner(pod, {}, (at(1), "gone"), name, **fields)])


def opener(namespace, pod="x", command="qemu", **fields):
    names = {pod: f"{namespace}/{pod}"} if namespace else {}
    return Users(processes={at(1): (Process(9, 1, command, pod, **fields),)}, pod_names=names)


def after(node, users, *devices, boot="one", **settings):
    """A second look at the same users must change nothing more."""
    there = host(*devices, boot=boot)
    rules = rules_of(there, selecting(devices[0], **settings))
    once = visits.with_users(node, there, rules, users, NOW)
    assert visits.with_users(once, there, rules, users, NOW + 1) == once
    return once


def visited(retention, *visits, device=S1, **settings):
    node = known((device, retention))
    for users in visits:
        node = after(node, users, device, **settings)
    return node.retention_of(device)


TAKEN = Retention(DataState.RETAINED, "b", **HAS_POD, **CHANGED)
MIXED = unknown(Doubt.STRANGER, "a", "b", detail="b", **CHANGED)
UNNAMED = unknown(Doubt.UNNAMED_POD, "a", detail="x", **CHANGED)
ORPHANED = unknown(Doubt.NAMESPACE_DELETED, namespace="a", changes=1)


class TestPods:
    @pytest.mark.parametrize(
        ("before", "users", "settings", "expected"),
        [
            (FREE, owner("b"), {"reclaim_policy": ERASE}, TAKEN),
            (
                FREE,
                opener("b"),
                {"reclaim_policy": ERASE},
                replace(TAKEN, state=DataState.LENT, loan=Loan("b/x", "one")),
            ),
            (FREE, owner("b"), {"reclaim_policy": REUSE}, Retention(**CHANGED)),
            (NEW, owner("b"), {}, replace(TAKEN, changes=1)),
            (NEW, owner("b"), {"reclaim_policy": REUSE}, NEW),
            (NEW, opener("b"), {"retain_for": "b"}, replace(TAKEN, changes=1)),
            (NEW, opener("b"), {}, replace(MIXED, mixed=("b",), changes=1)),
            (OF_B, opener("b"), {}, replace(TAKEN, since=0)),
            (OF_A, opener("b"), {}, MIXED),
            (OF_A, owner("b"), {}, replace(MIXED, **HAS_POD)),
            (MIXED, owner("b"), {}, replace(MIXED, **HAS_POD, changes=3)),
            (ORDERED, opener("a"), {}, replace(MIXED, mixed=("a",), detail="a")),
            (OF_A, opener(None), {}, replace(UNNAMED, unless_named=OF_A)),
            (OF_A, owner(None), {}, replace(UNNAMED, unless_named=OF_A, pod="x")),
            (OF_A, owner("a", presumed=True), {}, replace(UNNAMED, unless_named=OF_A, pod="x")),
            (ORPHANED, opener(None), {}, UNNAMED),
            (unknown(Doubt.LEFT, changes=1), opener(None), {}, replace(UNNAMED, mixed=())),
        ],
    )
    def test_that_did_not_come_through_the_gate(self, before, users, settings, expected):
        assert visited(before, users, **settings) == expected

    @pytest.mark.parametrize(
        "users",
        [
            owner("b", pod="vm"),
            opener("b", pod="vm"),
            owner("b", instances={at(1): "one/9"}),
            owner("b", adopted=True),
            replace(owner("b", adopted=True), processes=opener("a", "vm").processes),
            replace(owner("b"), waiting=["x"]),
            opener("b", command="vfio-selftest"),
            opener("b", command="(udev-worker)"),
            opener("b", evidence=Evidence.UNREADABLE),
        ],
    )
    def test_that_are_accounted_for_or_have_not_had_the_drive(self, users):
        assert visited(LENT, users) == LENT

    @pytest.mark.parametrize("process", [Process(9, 1, "qemu", "x"), UNSEEN])
    def test_an_adopted_pod_has_had_it_once_it_is_open(self, process):
        users = replace(owner("b", adopted=True), processes={at(1): (process,)})
        assert visited(OF_A, users) == replace(MIXED, **HAS_POD)

    def test_an_owner_that_is_passed_over_hides_no_other(self):
        owners = Owner("gpu", {}, (at(5),), "c/gpu"), *owner("b", instances={at(1): "one/1"}).owners
        assert visited(FREE, Users(owners)) == TAKEN

    def test_one_with_no_name_is_judged_once_kubelet_names_it(self):
        assert visited(FREE, owner(None), owner("b")) == replace(TAKEN, changes=3)
        assert visited(OF_A, opener(None), opener("b")) == replace(MIXED, changes=3)

    def test_but_not_by_another_pods_name(self):
        for other in opener("a", "y"), opener(None, "y"):
            assert visited(OF_A, opener(None), other, opener("a")).state is DataState.UNKNOWN

    def test_an_owner_with_no_name_is_not_an_opener_as_well(self):
        users = replace(opener("a"), owners=owner(None).owners)
        assert visited(OF_A, users).doubt == Doubt.UNNAMED_POD

    def test_a_card_that_nothing_resets_is_in_doubt_only_until_a_reboot(self):
        unreset = card(1, resets_itself=False, upstream=("pci0000:00",))
        assert visited(NEW, owner(None), device=unreset).until_reboot

    def test_a_free_drive_that_we_do_not_offer_is_taken_all_the_same(self):
        node = after(known((S2, NEW), (S1, FREE)), owner("b"), S2, S1)
        assert node.retention_of(S1) == TAKEN
        assert after(known((S2, NEW), (S1, NEW)), owner("b"), S2, S1).retention_of(S1) == NEW

    def test_a_stranger_settles_a_guess_that_already_names_it(self):
        node = rebooted(known((S1, OF_A), (S2, OF_B)), drive(1), drive(2))
        node = after(node, opener("b"), drive(1), drive(2), boot="two")
        assert [row[1:] for row in summary(node)] == [("present", None, "unknown a b")] * 2

    def test_a_vf_whose_pf_cannot_be_read_is_left_for_later(self):
        node, made = known((PF, NEW), (vf(PF, 0), OF_A)), vf(PF, 0)
        users = Users([Owner("x", {}, (made.id,), "b/x")])
        assert after(node, users, made, Device(PF.id, problem="busy")) == node

    def test_a_stranger_on_a_pf_has_had_its_vfs(self):
        vfs = OF_A, FREE, replace(NEW, changes=1), MIXED
        node = known((PF, NEW), *((vf(PF, i), each) for i, each in enumerate(vfs)))
        node = rebooted(node, drive(1))
        (record,) = after(node, opener("b"), drive(1), boot="two").records
        assert record.retention.mixed == ("a", "b")
        assert [(each.state, each.mixed, each.since) for each in record.vfs.values()] == [
            ("unknown", ("a", "b"), NOW),
            ("unknown", ("b",), NOW),
            ("unknown", ("a", "b"), NOW),
        ]

    def test_and_on_a_usb_controller_its_disks(self):
        node = look(known((stick(xhci(1), 1, "U"), OF_A)), xhci(1))
        assert after(node, opener("a"), xhci(1)).records[0].retention == OF_A
        disk = after(node, opener("b"), xhci(1)).records[0]
        assert disk.retention == replace(MIXED, detail=None)

    def test_only_what_concerns_some_devices_is_kept(self):
        (mine,), other = owner("a").owners, Owner("gpu", {}, (at(5),))
        processes = {at(1): (Process(1, 1, "q", "y"), UNSEEN), at(5): (Process(2, 1, "q", "z"),)}
        users = Users([mine, other], ["x", "gpu"], processes, {"y": "a/y", "z": "a/z"})
        assert users.of({at(1), at(2)}) == Users(
            [mine], {"x"}, {at(1): processes[at(1)]}, {"y": "a/y"}
        )


class TestTheHost:
    def test_a_process_of_its_own_that_opens_a_drive_uses_it(self):
        used = unknown(Doubt.HOST_USED, detail="PID 9 (dd) had it open", **CHANGED)
        assert visited(FREE, opener(None, None, "dd")) == used
        assert visited(FREE, opener(None, None, "vfio-device-plu")) == FREE

    @pytest.mark.parametrize(
        ("seen", "detail"),
        [
            (DiskUse(), None),
            (DiskUse(writes=8), None),
            (DiskUse(writes=1), "it has written to it"),
            (DiskUse("a mount", 8), "a mount"),
        ],
    )
    def test_so_does_a_mount_or_a_write_since_the_last_order(self, seen, detail):
        before = replace(FREE, host_writes=8)
        found = evidence.with_host_use(known((S1, before)), S1, seen, NOW).retention_of(S1)
        assert found == (unknown(Doubt.HOST_USED, detail=detail, **CHANGED) if detail else before)

    def test_it_is_watched_only_where_that_would_change_a_record(self):
        on_host = [drive(n, f"S{n}", driver="nvme") for n in (1, 2, 3, 4)]
        vfs = vf(on_host[3], 0, driver="nvme", vfio=False), vf(on_host[3], 1)
        pairs = [*zip((*on_host, *vfs), (FREE, OF_A, DUE, NEW, FREE, FREE), strict=True)]
        there = host(*on_host, *vfs, vf(hba(7), 0, vfio=False, id="0000:07:00.1"))
        assert evidence.at_risk_from_the_host(known(*pairs), there) == [*on_host[::2], vfs[0]]

    def test_a_passed_drive_does_not_hide_the_next_one(self):
        on_host = drive(2, "S2", driver="nvme")
        node = known((S1, FREE), (on_host, FREE))
        assert evidence.at_risk_from_the_host(node, host(S1, on_host)) == [on_host]

    def test_or_one_that_a_guess_hides(self):
        unread = drive(1, driver="nvme")
        for first, expected in (FREE, [unread]), (OF_B, []):
            node = rebooted(known((S1, first), (S2, OF_A)), unread)
            assert evidence.at_risk_from_the_host(node, host(unread, boot="two")) == expected
        node = rebooted(known((PF, NEW), (vf(PF, 0), FREE)), unread)
        made = vf(unread, 0, vfio=False)
        assert evidence.at_risk_from_the_host(node, host(unread, made, boot="two")) == [made]


def under(node, devices, *resources, boot="one"):
    return evidence.with_policies(node, host(*devices, boot=boot), Config(resources), NOW)


def test_an_absent_drive_does_not_keep_a_new_policy_from_the_next_one():
    node = look(known((S1, OF_A), (S2, FREE)), S2)
    after = under(node, [S2], selecting(S2, reclaim_policy=Policy.REUSE))
    assert after.retention_of(S2).state is DataState.NEW


class TestPolicies:
    LAPSED = replace(LENT, state=DataState.RETAINED, loan=None, **CHANGED)

    @pytest.mark.parametrize(
        ("before", "policy", "expected"),
        [
            (LENT, ERASE, LENT),
            (LENT, None, LAPSED),
            (LENT, REUSE, LAPSED),
            (DUE, RETAIN, replace(OF_A, **CHANGED)),
            (FREE, RETAIN, FREE),
            (FREE, REUSE, Retention(**CHANGED)),
            (OF_A, REUSE, OF_A),
        ],
    )
    def test_of_a_drive_on_any_driver(self, before, policy, expected):
        on_host = drive(1, "S1", driver="nvme")
        node = under(known((S1, before)), [on_host], selecting(S1, reclaim_policy=policy))
        assert node.retention_of(S1) == expected

    def test_nothing_lapses_while_the_drive_cannot_be_read(self):
        node = known((S1, LENT))
        assert under(node, [Device(at(1), problem="busy")]) == node

    def test_a_candidate_goes_by_all_the_drives_that_it_might_be(self):
        unread = drive(1), drive(2)
        node = rebooted(known((S1, LENT), (S2, FREE)), *unread)
        erases = selecting(S1, reclaim_policy=ERASE)
        reuses = selecting(S1, S2, name="a.io/rest", reclaim_policy=REUSE)
        assert under(node, unread, erases, reuses, boot="two") == node
        after = under(node, unread, reuses, boot="two")
        assert [(each.state, each.since) for each in after.retentions()] == [
            ("retained", NOW),
            ("new", NOW),
            *[("unknown", 0)] * 2,
        ]

    def test_a_guess_in_use_is_unknown_once_a_candidate_becomes_new(self):
        node = rebooted(known((S1, OF_A), (S2, FREE)), drive(1))
        node = node.with_records([node.of(S1).with_part(None, replace(OF_A, **HAS_POD))])
        after = under(node, [drive(1)], selecting(S1, reclaim_policy=REUSE), boot="two")
        assert (after.retention_of(S1).state, after.retention_of(S1).since) == ("unknown", NOW)

    def test_and_by_its_own_serial_where_a_selector_hangs_on_that(self):
        node = rebooted(known((S1, LENT)), drive(1))
        by_serial = Resource("a.io/x", ({"serial": frozenset(["s1"])},), reclaim_policy=ERASE)
        assert under(node, [drive(1)], by_serial, boot="two") == node

    def test_a_vf_goes_by_its_own_resource_or_by_that_of_its_whole_pf(self):
        vfs = vf(PF, 0), vf(PF, 1), vf(PF, 2)
        node = known((PF, NEW), *((each, FREE) for each in vfs))
        reuses = selecting(PF, vfs[1], reclaim_policy=REUSE)
        for devices, states in ([PF, *vfs[:2]], "free new free"), ([S1], "new new new"):
            (record,) = under(node, devices, reuses).records
            assert [each.state for each in record.vfs.values()] == states.split()


@pytest.mark.parametrize(
    ("known_uid", "answer", "uid", "is_deleted"),
    [
        (None, "1", "1", False),
        ("1", "1", "1", False),
        ("1", "2", "1", True),
        (None, None, None, True),
    ],
)
def test_a_namespace_is_told_from_a_later_one_of_its_name(known_uid, answer, uid, is_deleted):
    asked, later = replace(OF_A, namespace_uid=known_uid), replace(OF_A, changes=5)
    node = known((S1, asked), (S2, OF_B), (hba(3), later))
    expected = replace(asked, namespace_uid=uid)
    if is_deleted:
        expected = replace(expected, state=DataState.UNKNOWN, doubt="namespace-deleted", **CHANGED)
    after = evidence.with_namespace(node, "a", answer, [asked, OF_B], NOW)
    assert list(after.retentions()) == [expected, OF_B, later]


def listing(*pods, with_devices=()):
    return PodListing(frozenset([*pods, *with_devices]), frozenset(with_devices), "Node")


LISTED, IN_CHECKPOINT = listing(with_devices=["a/vm"]), (Assignment("vm", "r", frozenset()),)
MISSING, EMPTY = Presence.MISSING, Presence.EMPTY
ENDINGS = {
    "gone, and not listed": ("one", MISSING, IN_CHECKPOINT, listing(), True),
    "gone, with no checkpoint": ("one", MISSING, None, listing("a/vm"), True),
    "gone, and a successor has its name": ("one", MISSING, (), LISTED, True),
    "still listed": ("one", MISSING, IN_CHECKPOINT, LISTED, False),
    "still listed, with no checkpoint": ("one", MISSING, None, LISTED, False),
    "an empty cgroup": ("one", EMPTY, (), listing(), False),
    "kubelet is away": ("one", MISSING, (), None, False),
    "a reboot, and only static pods": ("two", MISSING, IN_CHECKPOINT, listing("k/x-node"), False),
    "a reboot, and kubelet has synced": ("two", EMPTY, IN_CHECKPOINT, listing("k/x-1"), True),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_when_a_pod_has_ended_for_good(case):
    boot, presence, checkpoint, listed, expected = ENDINGS[case]
    seen = PodScan({"vm": Cgroup(presence)}, checkpoint, boot)
    assert loans.has_ended("vm", LOAN, seen, listed) is expected


def test_a_loan_ends_with_its_pod_or_under_dra_with_its_claim():
    by_claim = replace(LENT, pod="other", loan=Loan("a/other", "one", "claim"))
    node = known((S1, LENT), (S2, by_claim), (hba(3), replace(OF_A, pod="vm")))
    assert loans.pod_loans(node) == {"vm": LOAN}
    for borrowers, states in (["vm", "other"], "erasing lent"), (["claim"], "lent erasing"):
        after = list(loans.with_ended(node, borrowers, NOW).retentions())
        assert [each.state for each in after] == [*states.split(), "retained"]
        assert sorted(each.since for each in after) == [0, 0, NOW]
