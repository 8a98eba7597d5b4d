"""Opening what 0.3.0 and 0.2.0 have left, and the export for a rollback."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.handoff import adoption
from deviceplugin.core.pods.owners import Admission, Owner
from deviceplugin.core.retention import export, matching, older, retentionreasons
from deviceplugin.core.retention.export import Erasure, ExportedRecord
from deviceplugin.core.retention.older import Predecessor
from deviceplugin.core.retention.records import (
    DataState,
    DeviceKind,
    Doubt,
    Loan,
    NodeRecords,
    Retention,
    Standing,
)
from deviceplugin.core.selection.resources import Api, Config, Policy
from tests.decisions.hosts import claim
from tests.decisions.retention.values import (
    DUE,
    FREE,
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
    selecting,
    standings,
    stick,
    summary,
    unknown,
    vf,
    xhci,
)

S1, S2 = drive(1, "S1", link=5), drive(2, "S2")
PF = drive(1, "S1", has_vfs=True)


def tenancy(device, *whose, boot="one", **fields):
    return ExportedRecord(identity.as_shown(device), f"{boot}/{device.inode}", *whose, **fields)


def of_vf(index, *whose, pf=PF, boot="one", **fields):
    return replace(tenancy(vf(pf, index), *whose, **fields), instance=f"{boot}/{pf.inode}")


def exported(node, *devices, boot="one", offered=(), **settings):
    there = host(*devices, boot=boot)
    found = standings(node, there, *([selecting(*offered, **settings)] if offered else []))
    return [
        replace(t, served=not t.served)
        for t in export.exported(export.with_cautions(node, there, found))
    ]


class TestExport:
    def test_a_loan_is_a_plain_retention(self):
        lent = replace(LENT, namespace_uid="1", by="ada", since=NOW, until_reboot=True)
        fields = {"pod": "vm", "accounted": ("vm",), "by": "ada", "until_reboot": True}
        assert exported(known((S1, lent), (S2, NEW), (hba(3, "H"), FREE)), S1, S2, hba(3)) == [
            tenancy(S1, "a", "1", since=NOW, changed=NOW, **fields),
            tenancy(hba(3)),
        ]

    def test_all_else_that_we_withhold_has_a_doubt_and_no_consent(self):
        (found,) = exported(known((S1, DUE)), S1)
        assert found == tenancy(S1, "a", doubt=retentionreasons.why_unknown(DUE))

    def test_a_vf_has_its_own_and_a_whole_pf_is_in_doubt(self):
        node = known((PF, NEW), (vf(PF, 1), OF_A))
        assert exported(node, PF) == [of_vf(1, "a")]
        why = retentionreasons.why_unknown(unknown(Doubt.CHILDREN))
        assert exported(node, S1) == [of_vf(1, "a"), tenancy(drive(1), doubt=why)]
        assert exported(known((PF, FREE), (vf(PF, 1), OF_A)), S1)[0] == tenancy(S1, doubt=why)

    def test_only_a_guess_is_in_its_place_and_its_candidates_have_left(self):
        node = rebooted(known((drive(1), FREE)), drive(1))
        found = exported(node, drive(1), boot="two", offered=[S1], reclaim_policy=Policy.ERASE)
        assert found == [
            tenancy(drive(1), left=True),
            tenancy(drive(1), boot="two", doubt=retentionreasons.NEEDED_TO_ERASE),
        ]

    def test_a_shared_serial_is_left_out(self):
        twins = drive(1, "0"), drive(2, "0")
        assert exported(known((twins[0], OF_A), (twins[1], NEW)), *twins) == [
            tenancy(drive(1), "a")
        ]

    @pytest.mark.parametrize(
        ("devices", "retention", "settings", "is_doubted"),
        [
            ([S1], NEW, {}, False),
            ([S1, card(2, group=1)], NEW, {}, True),
            ([S1, drive(2, "S1")], NEW, {}, True),
            ([S1], replace(NEW, accounted=("vm",)), {}, True),
            ([S1, card(2, group=1)], NEW, {"retain_for": "a"}, False),
            ([S1, card(2, group=1)], NEW, {"reclaim_policy": Policy.REUSE}, False),
        ],
    )
    def test_a_new_drive_is_left_out_unless_that_would_offer_it(
        self, devices, retention, settings, is_doubted
    ):
        node = known((S1, retention), *((each, NEW) for each in devices[1:]))
        found = exported(node, *devices, offered=[S1], **settings)
        assert found == [tenancy(drive(1), doubt=retentionreasons.why_unknown(NEW))] * is_doubted


def opened(theirs, *devices, ours=None, boot="one", predecessor=None):
    there = host(*devices, boot=boot)
    node = older.imported(ours or NodeRecords(), theirs, there, predecessor or Predecessor())
    return matching.match(node, there, 0)


OWNER = Owner("vm", {at(1): "a.io/x"}, (at(1),), "a/vm")
UNDER_ERASE = Predecessor(
    [Owner("other", {}, ()), OWNER], Config((selecting(S1, reclaim_policy=Policy.ERASE),))
)
CONSENT, WITH_POD = Erasure("S1", "one/5"), {"pod": "vm", "accounted": ("vm",)}
KEPT = Retention(DataState.RETAINED, "a", **WITH_POD)
SINCE = {"accounted": ("vm",), "since": NOW}
CUT_SHORT = unknown(Doubt.CUT_SHORT, "a", **SINCE, changes=2)
ERASING = Retention(DataState.ERASING, "a", **SINCE, changes=1)
OPENED = {
    "retained": (
        {"namespace_uid": "1", "by": "ada", "since": 3, "until_reboot": True},
        replace(KEPT, namespace_uid="1", by="ada", since=3, until_reboot=True),
    ),
    "free": ({"namespace": None}, replace(KEPT, state=DataState.FREE, namespace=None)),
    "a doubt": (
        {"doubt": "why", "until_reboot": True},
        unknown(
            "older-release", "a", detail="why", pod="vm", until_reboot=True, **SINCE, changes=1
        ),
    ),
    "a deleted namespace": (
        {"doubt": "it was retained for the namespace a, which is gone"},
        unknown("namespace-deleted", namespace="a", **SINCE, changes=1),
    ),
    "a loan": ({"erasure": CONSENT}, replace(KEPT, state=DataState.LENT, loan=Loan("a/vm", "one"))),
    "a loan whose pod has ended": ({"erasure": replace(CONSENT, due=True)}, KEPT),
    "a loan of another binding": ({"erasure": replace(CONSENT, binding="one/4")}, KEPT),
    "an order": ({"erasure": replace(CONSENT, by="ada")}, replace(ERASING, by="ada")),
    "an order of another binding": ({"erasure": Erasure("S1", "zero/5", "ada")}, CUT_SHORT),
    "an erase that has begun": (
        {"erasure": replace(CONSENT, progress="5%")},
        replace(ERASING, has_begun=True, detail="5%"),
    ),
    "a failure": (
        {"erasure": Erasure("S1", "zero/5", failure="why")},
        Retention(DataState.FAILED, "a", detail="why", **SINCE, changes=2),
    ),
}


class TestImport:
    @pytest.mark.parametrize("case", OPENED)
    def test_of_one_tenancy(self, case):
        fields, expected = OPENED[case]
        theirs = tenancy(S1, **{"namespace": "a", "changed": NOW, **WITH_POD, **fields})
        (record,) = opened([theirs], S1, predecessor=UNDER_ERASE).records
        assert (record.retention, record.whereabouts, record.instance) == (
            expected,
            "present",
            "one/1",
        )

    @pytest.mark.parametrize(
        ("predecessor", "loan"),
        [
            (
                replace(UNDER_ERASE, owners=[replace(OWNER, claim=claim("c"))]),
                Loan("a/vm", "one", "c"),
            ),
            (replace(UNDER_ERASE, owners=[replace(OWNER, name=None)]), None),
            (replace(UNDER_ERASE, owners=[]), None),
            (replace(UNDER_ERASE, config=Config((selecting(S1),))), None),
        ],
    )
    def test_a_loan_needs_its_owner_and_the_policy_that_was_in_force(self, predecessor, loan):
        theirs = tenancy(S1, "a", erasure=CONSENT, **WITH_POD)
        assert opened([theirs], S1, predecessor=predecessor).retention_of(S1).loan == loan

    def test_consent_needs_the_very_drive_that_it_was_given_for(self):
        theirs = tenancy(drive(1, "S1", inode=9), "a", erasure=replace(CONSENT, by="ada"))
        node = older.imported(NodeRecords(), [theirs], host(S1), UNDER_ERASE)
        assert (node.records[0].retention.state, node.records[0].retention.changes) == (
            "unknown",
            2,
        )
        earlier_boot = replace(theirs, instance="zero/1")
        assert opened([earlier_boot], S1).retention_of(S1).state == "unknown"

    def test_records_of_an_earlier_boot_go_through_the_rows(self):
        theirs = [
            tenancy(S1, "a", boot="zero"),
            tenancy(S2, boot="zero"),
            tenancy(hba(3), boot="zero"),
        ]
        assert summary(opened(theirs, drive(1, "S2"), drive(2), hba(3))) == [
            (1, "present", "S2", "free"),
            (1, "unseen", "S1", "retained a"),
            (2, "guessed", None, "retained a"),
            (3, "present", None, "free"),
        ]

    @pytest.mark.parametrize("fields", [{"left": True, "boot": "zero"}, {}])
    def test_a_drive_that_has_left_stays_so_and_its_successor_has_arrived(self, fields):
        node = opened([tenancy(S1, **fields), tenancy(S2, "a", **fields)], drive(2, inode=9))
        assert [row[1:] for row in summary(node)] == [
            ("absent", "S1", "unknown"),
            ("absent", "S2", "retained a"),
            ("guessed", None, "unknown a"),
        ]
        assert node.by_address[at(2)].has_arrived

    def test_but_not_one_in_the_place_of_a_drive_that_may_have_stayed(self):
        theirs = [tenancy(drive(1), "a", boot="zero"), tenancy(hba(2), "b")]
        assert opened(theirs, drive(1), hba(2)).retention_of(S1).state == "retained"
        assert opened(theirs[:1], drive(3)).retention_of(drive(3)).state == "retained"

    def test_the_kind_of_an_absent_device_is_that_of_its_like_or_else_a_drives(self):
        theirs = [
            tenancy(hba(1), "a"),
            tenancy(card(2), "a"),
            tenancy(xhci(3), "a", until_reboot=True),
        ]
        node = opened(theirs, hba(4), xhci(3))
        assert [each.kind for each in node.records[:3]] == ["controller", "drive", "card"]

    def test_vfs_join_the_record_of_their_pf(self):
        theirs = [of_vf(0, "a"), of_vf(11, "b", boot="zero"), of_vf(2, left=True), tenancy(PF)]
        (record,) = opened(theirs, PF).records
        assert (record.retention.state, record.vf_model) == ("free", "144d:00ff")
        assert {i: (each.namespace, each.doubt) for i, each in record.vfs.items()} == {
            0: ("a", None),
            11: ("b", None),
            2: (None, Doubt.LOOKALIKES),
        }

    @pytest.mark.parametrize(
        ("devices", "model"),
        [([drive(1)], MODEL), ([card(1), drive(2, "S1")], MODEL), ([], "144d:00ff")],
    )
    def test_or_make_one_for_it(self, devices, model):
        record = opened([of_vf(0, "a", boot="zero")], *devices).records[0]
        assert (record.identity.model, record.identity.serial, record.kind) == (
            model,
            "S1",
            DeviceKind.DRIVE,
        )
        assert record.vfs[0].namespace == "a"

    def test_a_vf_of_this_boot_does_not_join_a_pf_that_has_left(self):
        unread = drive(1, has_vfs=True)
        node = opened(
            [tenancy(drive(1, inode=9), "b", left=True), of_vf(0, "a", pf=unread)], unread
        )
        assert node.retention_of(vf(unread, 0)).namespace == "a"

    def test_a_snapshot_shows_the_consent_that_was_in_force(self):
        erasures = None, CONSENT, replace(CONSENT, due=True), replace(CONSENT, failure="why")
        found = [older.as_shown_by_snapshot(tenancy(S1, "a", erasure=each)) for each in erasures]
        states = map(DataState, ["retained", "lent", "erasing", "failed"])
        assert found == [Standing(Retention(state, "a"), "") for state in states]


class TestComingBack:
    OURS = known((S1, LENT), (S2, DUE), (drive(3, "S3"), NEW))
    DEVICES = S1, S2, drive(3, "S3")

    def test_what_it_has_not_changed_stays_as_we_had_it(self):
        assert opened(export.exported(self.OURS), *self.DEVICES, ours=self.OURS) == self.OURS

    def test_also_where_no_serial_would_find_it_again(self):
        ours = known((drive(1), OF_A), (drive(2), OF_B))
        assert opened(export.exported(ours), drive(1), drive(2), ours=ours) == ours

    def test_what_it_has_changed_dropped_or_added_wins(self):
        theirs = [tenancy(S1, "b"), tenancy(drive(3), "c")]
        assert [row[1:] for row in summary(opened(theirs, *self.DEVICES, ours=self.OURS))] == [
            ("present", "S1", "retained b"),
            ("present", "S2", "new"),
            ("present", "S3", "retained c"),
        ]

    def test_also_after_a_reboot(self):
        theirs = [*export.exported(self.OURS), tenancy(drive(4, "S3"), "c", boot="two")]
        node = opened(theirs, drive(1, "S2"), drive(4, "S3"), ours=self.OURS, boot="two")
        assert summary(node) == [
            (1, "absent", "S1", "retained a"),
            (1, "present", "S2", "erasing a"),
            (4, "present", "S3", "retained c"),
        ]

    def test_a_drive_that_came_meanwhile_has_arrived(self):
        ours = look(known((drive(1), NEW)))
        assert opened([], drive(2), ours=ours).by_address[at(2)].has_arrived

    def test_a_pf_keeps_its_own_retention_when_a_vf_is_added(self):
        ours = known((PF, OF_A))
        node = opened([*export.exported(ours), of_vf(0, "b")], PF, ours=ours)
        assert [each.namespace for each in node.retentions()] == ["a", "b"]

    def test_a_guess_that_it_has_acted_on_leaves_no_candidate_to_be_found_later(self):
        ours = rebooted(known((S1, OF_A)), drive(1))
        theirs = [export.exported(ours)[0], tenancy(drive(1), "b", boot="two")]
        assert summary(opened(theirs, drive(1), ours=ours, boot="two")) == [
            (1, "present", None, "retained b")
        ]

    def test_a_caution_is_no_news(self):
        ours = look(known((stick(xhci(1), 1, "U"), OF_A)), xhci(1))
        ours = export.with_cautions(ours, host(xhci(1)), standings(ours, host(xhci(1))))
        assert opened(export.exported(ours), xhci(1), ours=ours) == ours


def earlier(namespace, boot, members=(), given="a.io/other", pod="x"):
    admission = boot and Admission(boot, 0, None, False)
    return Owner(pod, {"0000:09:00.0": given}, members, f"{namespace}/{pod}", admission=admission)


class TestAfterAReleaseWithoutRetention:
    PLAIN, DRA = Config((selecting(S1),)), Config((selecting(S1, api=Api.DRA),))

    def after(self, node, owners, config=PLAIN, before=PLAIN, is_older=True):
        predecessor = Predecessor(owners, before, is_older)
        return older.after_release_without_retention(node, host(S1), config, predecessor, NOW)

    def test_a_new_drive_does_not_spare_the_next_one(self):
        second = drive(2, "S2")
        by_claim = Config((selecting(S1, second, api=Api.DRA),))
        node, predecessor = known((S1, NEW), (second, OF_A)), Predecessor([], by_claim, True)
        there = host(S1, second)
        after = older.after_release_without_retention(node, there, by_claim, predecessor, NOW)
        assert after.retention_of(second).state is DataState.UNKNOWN

    @pytest.mark.parametrize(
        ("owners", "configs", "is_doubted"),
        [
            ([], (PLAIN, PLAIN), False),
            ([], (DRA, PLAIN), True),
            ([], (PLAIN, DRA), True),
            ([earlier("a", "one", (at(1),))], (DRA, DRA), False),
            ([earlier("b", "one", (at(1),))], (PLAIN, PLAIN), False),
            ([earlier("b", "zero", (at(1),))], (PLAIN, PLAIN), True),
            ([earlier("b", None, given="a.io/x")], (PLAIN, PLAIN), True),
            ([earlier("b", "zero")], (PLAIN, PLAIN), False),
            ([earlier("a", "zero", (at(1),))], (PLAIN, PLAIN), False),
            ([earlier("b", "zero", (at(1),), pod="vm")], (PLAIN, PLAIN), False),
        ],
    )
    def test_a_drive_is_in_doubt_where_a_stranger_could_leave_no_proof(
        self, owners, configs, is_doubted
    ):
        doubted = unknown(Doubt.OLDER_RELEASE, "a", accounted=("vm",), since=NOW, changes=2)
        found = self.after(known((S1, LENT)), owners, *configs).retention_of(S1)
        assert found == (doubted if is_doubted else LENT)
        assert self.after(known((S1, NEW)), owners, *configs).retention_of(S1) == NEW

    def test_that_is_done_once_for_each_ledger(self):
        ordered = self.after(known((S1, OF_A)), [], self.DRA).map_parts(lambda _: OF_B)
        assert self.after(ordered, [], self.DRA) == ordered
        assert self.after(ordered, [earlier("a", "one")], self.DRA).retention_of(S1) != OF_B
        forgotten = self.after(ordered, [], self.DRA, is_older=False)
        assert forgotten == replace(ordered, older_ledger=None)

    @pytest.mark.parametrize(
        ("boot", "gone", "others", "instance"),
        [
            ("one", ["x"], [S2], "one/1"),
            ("zero", [], [], "unknown"),
            (None, [], [S2], "one/1"),
            (None, ["x"], [card(2)], "one/1"),
            (None, ["x"], [S2], "unknown"),
        ],
    )
    def test_an_owners_address_counts_only_within_its_boot(self, boot, gone, others, instance):
        (owner,) = adoption.with_instances_of_older_owners(
            [earlier("a", boot, (at(1),))], gone, host(S1, *others)
        )
        assert owner.instances == {at(1): instance}
        assert adoption.with_instances_of_older_owners([owner], [], host(S2)) == (owner,)
