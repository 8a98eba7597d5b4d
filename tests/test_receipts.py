"""An erase can be shown: by a receipt, a line of the log, an Event, and the drive's history."""

import json
import os

import pytest
from msgspec.structs import replace

from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.sim.rig import until
from deviceplugin.store import history
from deviceplugin.store.documents import HistoryPosition
from tests.nvme import MODEL, plug
from tests.remedies import storage
from tests.remedies.kubectlvfio import NODE, join
from tests.remedies.table import doctor
from tests.support import (
    background,
    config,
    flat,
    logged,
    machine_of,
    report,
    resource,
    start,
    store_of,
)
from tests.tenants import DRIVES, A, B, Tenants

GPU = "0000:09:00.0"
ERASE = "release", NODE, A, "--erase", "--wait", "-y"


@pytest.fixture
def drive(rig, drives):
    drive = storage.nvme(rig, drives)
    storage.read_serial(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    return drive


def erase(rig):
    return rig.run("release", A, "--erase", "-y")


def receipts_in_history(rig):
    entries = json.loads(rig.run("history", "--serial=s1", "-o", "json").stdout)["history"]
    return [entry["receipt"] for entry in entries if entry["receipt"]]


def receipts_in_log(rig):
    lines = (json.loads(line) for line in rig.log.splitlines() if '"receipt"' in line)
    return [line["receipt"] for line in lines]


def change_hands(rig, device, times, pod="team-a/virt-launcher-database-x1y2z"):
    """Writes what `serve` would if that many pods had owned the device."""
    store = store_of(rig)
    host = facts.devices(Settings(machine_of(rig.host.root), store, None, NODE))
    owner = history.entry(host, "owner", device, "", "as a.io/b", "a")
    for first in range(0, times, 100):
        lines = []
        for turn in range(first, min(first + 100, times)):
            since = owner.since + turn / 1e6
            began = replace(owner, lasts=True, since=since, pod=pod, uid=os.urandom(18).hex())
            lines += began, replace(began, until=since)
        history.note_entries(store, lines)


def test_the_receipt_says_what_was_erased_for_whom_and_how(rig, drive):
    printed = erase(rig).stdout
    (receipt,) = receipts_in_history(rig)
    assert receipt["asked"] <= receipt["began"] <= receipt["ended"]
    assert "on the node" in receipt["askedBy"] and receipt["marks"] > 2
    assert (
        receipt.items()
        >= {
            "serial": "S1",
            "model": MODEL,
            "method": "crypto sanitize",
            "result": "erased",
        }.items()
    )
    assert receipt["dataOf"] == ["team-a"]
    assert printed[printed.index("Receipt") :] in rig.run("history", "--serial=S1").stdout


def test_a_failure_has_a_receipt_that_says_where_the_data_is(rig, drive):
    drive.behaviour = "lies"
    result = erase(rig)
    assert result.returncode == 1
    assert "Result: FAILED, so the data may still be on the drive" in flat(result.stdout)
    assert [each["result"] for each in receipts_in_history(rig)] == ["failed"]


def test_an_erase_is_in_the_history_even_if_its_record_cannot_take_it(rig, drive):
    drive.may_finish.clear()
    erasing = background(erase, rig)
    until(lambda: drive.erases)
    for name in "retained-data.json", "retained-data.json.copy":
        (rig.state_dir / name).write_text("{")
    drive.may_finish.set()
    assert erasing.result().returncode == 1
    assert [each["result"] for each in receipts_in_history(rig)] == ["erased"]


def test_each_erase_is_one_line_of_the_log_also_if_serve_was_down(rig, drive):
    drive.behaviour = "fails"
    erase(rig)
    start(rig, DRIVES, "--log-format=json")
    until(lambda: (rig.state_dir / "told-receipts.json").exists())
    rig.kill()
    rig.serve("--log-format=json")
    drive.behaviour = None
    erase(rig)
    until(lambda: any(each["result"] == "erased" for each in receipts_in_log(rig)))
    assert receipts_in_log(rig) == [{"node": NODE, **each} for each in receipts_in_history(rig)]


def test_the_plain_log_has_the_receipt_as_json_on_one_line(rig, drive):
    drive.model = "two\nlines"
    start(rig, DRIVES)
    erase(rig)
    logged(rig, "receipt of an erase")
    (line,) = (line for line in rig.log.splitlines() if "receipt of an erase" in line)
    assert json.loads(line.partition("erase: ")[2])["model"] == "two\nlines"


def test_no_receipt_is_missed_when_the_file_becomes_the_older_one(rig, drive):
    store = store_of(rig)
    erase(rig)
    first, position = history.receipts_after(store, HistoryPosition())
    erase(rig)
    os.rename(history.OF_DRIVES.path(store), history.OF_DRIVES.older_path(store))
    erase(rig)
    later, position = history.receipts_after(store, position)
    assert (len(first), len(later)) == (1, 2)
    assert history.receipts_after(store, position) == ([], position)


def test_gpus_do_not_push_an_erase_out_and_drives_keep_ten_thousand_changes(rig, host, drive):
    host.add(GPU, group=9)
    erase(rig)
    change_hands(rig, GPU, 20_000)
    shown = rig.run("history", "--serial=S1")
    assert "Receipt" in shown.stdout and not shown.stderr
    assert "may be missing" in rig.run("history", GPU).stderr
    assert "may be missing" not in rig.run("history", "--serial=elsewhere").stderr

    store = store_of(rig)
    while not os.path.exists(history.OF_DRIVES.older_path(store)):
        change_hands(rig, A, 100, pod=f"{'n' * 63}/{'p' * 63}")
    assert len(history.read(store, lambda entry: entry.is_drive).entries) > 10_000


def test_what_happens_to_an_absent_drive_is_in_the_drives_history_too(rig, host, drive):
    start(rig, DRIVES)
    until(lambda: (rig.state_dir / "seen.json").exists())
    host.remove(A)
    storage.succeeds(rig, "quarantine", A, "--reason=pulled")

    def events():
        return {e.event: e.is_drive for e in history.read(store_of(rig)).entries}

    until(lambda: "gone" in events())
    assert events() == {"retain": True, "gone": True, "quarantine": True}


def test_an_empty_address_means_its_last_device_whichever_file_has_that(rig, host, drive):
    host.remove(A)
    host.add(A, group=9)
    storage.succeeds(rig, "quarantine", A, "--reason=the GPU in the drive's slot")
    storage.succeeds(rig, "quarantine", A, "--clear")
    host.remove(A)
    storage.succeeds(rig, "quarantine", A, "--reason=pulled")
    of_drive, *_, before, pulled = history.read(store_of(rig)).entries
    assert pulled.identity == before.identity != of_drive.identity


class TestUnderAnotherHold:
    @pytest.fixture(autouse=True)
    def _failed(self, rig, drive):
        storage.succeeds(rig, "quarantine", A, "--reason=worn")
        drive.behaviour = "fails"
        erase(rig)

    def test_a_quarantine_does_not_hide_a_failed_erase(self, rig):
        listed = report(rig)[A]
        assert (
            listed["cause"] == "quarantined" and "could not be erased" in listed["otherReasons"][0]
        )
        for said in rig.run("list").stdout, rig.run("status").stdout, doctor(rig)():
            assert "is quarantined: worn" in flat(said) and "could not be erased" in flat(said)

    def test_nor_does_the_cluster(self, fleet, rig):
        join(fleet, rig, withheld=1)
        for command in "list", "doctor":
            said = flat(fleet.kubectl(command).stdout)
            assert "is quarantined: worn" in said and "could not be erased" in said

    @pytest.mark.parametrize("is_selected", [True, False])
    def test_nor_does_the_hosts_driver(self, rig, host, is_selected):
        storage.succeeds(rig, "quarantine", A, "--clear")
        host.bind(A, "nvme")
        if not is_selected:
            rig.configure(config(resource("a.io/other", {"id": "1234:5678"})))
        assert doctor(rig)().count("could not be erased") == 1


class TestThroughTheCluster:
    @pytest.fixture(autouse=True)
    def _joined(self, fleet, rig, drive, watch):
        watch()
        join(fleet, rig, retained=1)

    def test_a_failure_ends_the_wait_with_1_and_both_outcomes_are_events(self, fleet, drive):
        drive.behaviour = "refuses"
        failed = fleet.kubectl(*ERASE)
        assert failed.returncode == 1 and "Erased: 0. Failed: 1." in failed.stdout
        drive.behaviour = None
        done = fleet.kubectl(*ERASE, "--method=zeroes", "-o", "json")
        (receipt,) = json.loads(done.stdout)["receipts"]
        assert (done.returncode, receipt["method"], receipt["node"]) == (0, "Write Zeroes", NODE)
        events = until(lambda: (NODE, "DriveErased") in (found := fleet.events()) and found)
        for reason in "DriveErased", "EraseFailed":
            assert "serial S1" in events[NODE, reason] and "team-a" not in events[NODE, reason]

    def test_two_drives_with_one_serial_each_get_their_own_receipt(self, fleet, rig, drives):
        plug(rig.host, B, twin := drives("S1"), group=2, port="00:02.0")
        twin.behaviour = "refuses"
        until(lambda: [each["serial"] for each in fleet.devices()] == ["S1", "S1"])
        said = fleet.kubectl("release", NODE, A, B, "--erase", "--wait", "-y", "-o", "json").stdout
        receipts = json.loads(said)["receipts"]
        assert [(r["device"], r["serial"], r["result"]) for r in receipts] == [
            (A, "S1", "erased"),
            (B, "S1", "failed"),
        ]

    def test_an_erase_by_the_policy_has_a_receipt_too(self, fleet, rig):
        storage.succeeds(rig, "release", A, "--keep-data")
        rig.configure(config(resource(DRIVES, {"id": "144d:a808"}, reclaimPolicy="erase")))
        logged(rig, "applying the edited configuration")
        Tenants(rig).visit("team-a")
        (receipt,) = until(lambda: receipts_in_history(rig))
        assert (receipt["askedBy"], receipt["dataOf"]) == ("reclaimPolicy", ["team-a"])

    def test_the_wait_goes_on_through_a_restart_of_the_plugin(self, fleet, rig, drive):
        drive.may_finish.clear()
        waiting = background(fleet.kubectl, *ERASE)
        until(lambda: drive.erases)
        fleet.shows(NODE, withheld=1)
        rig.kill()
        drive.may_finish.set()
        logged(rig, "has been erased")
        fleet.serve(rig)
        assert waiting.result().returncode == 0 and "Erased: 1." in waiting.result().stdout

    def test_a_drive_that_is_pulled_meanwhile_is_no_success(self, fleet, rig, drive):
        drive.may_finish.clear()
        waiting = background(fleet.kubectl, *ERASE)
        until(lambda: drive.erases)
        fleet.shows(NODE, withheld=1)
        rig.host.remove(A)
        assert waiting.result().returncode == 1 and "no receipt" in waiting.result().stderr

    def test_the_report_keeps_an_erase_beside_busy_gpus(self, fleet, rig):
        rig.host.add(GPU, group=9)
        erase(rig)
        change_hands(rig, GPU, 8 * 26)
        until(lambda: not fleet.status(NODE)["historyIsWhole"])
        assert "by crypto sanitize" in flat(fleet.kubectl("history").stdout)

    def test_a_serials_whole_story_comes_from_the_node(self, fleet, rig, drives):
        plug(rig.host, B, drives("S2"), group=2, port="00:02.0", driver="nvme")
        erase(rig)
        change_hands(rig, A, 2500)
        change_hands(rig, B, 300)
        until(lambda: not fleet.status(NODE)["historyIsWhole"])
        asked = "history", "--serial=S1", "-o", "json"
        whole = fleet.kubectl(*asked)
        on_node = json.loads(rig.run(*asked).stdout)["history"]
        entries = json.loads(whole.stdout)["history"]
        assert [each["podUid"] for each in entries] == [each["podUid"] for each in on_node]
        assert len(entries) > 2500 and not whole.stderr

        fleet.grant("vera", "viewer")
        partly = fleet.kubectl(*asked, "--as=vera")
        assert partly.returncode == 0 and "role that ends in -operator" in flat(partly.stderr)
