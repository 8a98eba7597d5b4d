"""The manual's shared cloud, with its values file, on a real API server."""

import json
import re
import shlex

import pytest
import yaml

from deviceplugin.sim.rig import until
from tests.fleet import address, pod_manifest
from tests.nvme import MODEL, SECRET, Drive, plug
from tests.support import TOP, flat, health_becomes, watching
from tests.tenants import Tenants

VALUES = yaml.safe_load((TOP / "examples/shared-cloud.yaml").read_text())
MANUAL = (TOP / "docs/shared-cloud.md").read_text()
PINNED, SCRATCH = (each["name"] for each in VALUES["resources"])
PINNED_SERIAL = VALUES["resources"][0]["selectors"][0]["serial"]
STORAGE = VALUES["resources"][1]["nodeSelector"]


def node_with_drives(fleet, name, serials, labels=STORAGE):
    """A node that serves the manual's values. Returns its rig and its drives."""
    rig = fleet.node(name, 0, VALUES["resources"], labels)
    for table in "1/mountinfo", "1/net/route", "swaps":
        rig.host.write(f"proc/{table}", "")
    drives = [Drive(serial) for serial in serials]
    for number, drive in enumerate(drives, start=1):
        plug(rig.host, address(number), drive, group=number, port=f"00:{number:02x}.0")
        fleet.callback(drive.close)
    fleet.enter_context(watching(rig))
    return rig, drives


def as_in_manual(fleet, having, *more):
    """Runs the manual's one command that has these words."""
    (line,) = set(re.findall(rf"^ *kubectl vfio (.*{re.escape(having)}.*)$", MANUAL, re.MULTILINE))
    result = fleet.kubectl(*shlex.split(line), *more)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_hundred_new_drives_on_ten_nodes_are_erased_and_offered_by_one_command(fleet):
    nodes = [
        node_with_drives(fleet, f"node-{node}", [f"S{node}-{bay}" for bay in range(10)])
        for node in range(10)
    ]
    until(lambda: sum(each["resource"] == SCRATCH for each in fleet.devices()) == 100, 180, 2)

    said = as_in_manual(fleet, "--unknown", "-y", "-o", "json")

    receipts = json.loads(said)["receipts"]
    serials = sorted(drive.serial for _, drives in nodes for drive in drives)
    assert sorted(each["serial"] for each in receipts if each["result"] == "erased") == serials
    for rig, drives in nodes:
        assert [drive.erases for drive in drives] == [["crypto sanitize"]] * 10
        assert not any(drive.has_secret for drive in drives)
        health_becomes(rig, SCRATCH, {address(number): True for number in range(1, 11)})


def test_a_tenant_arrives_and_leaves_and_an_auditor_finds_the_erase(fleet):
    rig, (pinned, scratch) = node_with_drives(fleet, "one", [PINNED_SERIAL, "S2"])
    until(lambda: {each["resource"] for each in fleet.devices()} == {PINNED, SCRATCH})
    fleet.namespace("team-a")
    as_in_manual(fleet, "--unknown", "-y")
    assert not (pinned.has_secret or scratch.has_secret)

    Tenants(rig, PINNED, address(1)).visit("team-a")
    pinned.namespaces[1][9] = SECRET
    until(lambda: any(d["retainedFor"] == "team-a" and not d["pod"] for d in fleet.devices()))
    departure = as_in_manual(fleet, "--retained-for team-a --erase", "-y")

    assert not pinned.has_secret and len(scratch.erases) == 1
    receipt = flat(departure[departure.index("Receipt") : departure.index("Erased:")])
    assert f"Serial: {PINNED_SERIAL} Model: {MODEL} (144d:a808) Data of: team-a" in receipt
    assert "Asked by: admin Method: crypto sanitize" in receipt
    assert receipt in flat(as_in_manual(fleet, "history --serial"))


@pytest.mark.parametrize(("count", "is_admitted"), [(4, True), (5, False)])
def test_the_quota_limits_a_tenants_scratch_drives(fleet, count, is_admitted):
    fleet.namespace("team-a")
    quota = yaml.safe_load((TOP / "examples/shared-cloud-quota.yaml").read_text())
    hard = fleet.plane.apply(quota)["spec"]["hard"]
    path = "/api/v1/namespaces/team-a/resourcequotas/drives"
    fleet.callback(fleet.plane.api, "DELETE", path)
    # As the controller manager would.
    fleet.plane.merge(f"{path}/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, 0)}})
    pod = pod_manifest("vm", "team-a", limits={SCRATCH: count})

    def answer():
        return fleet.plane.api("POST", "/api/v1/namespaces/team-a/pods?dryRun=All", pod, also=[403])

    until(lambda: answer()["kind"] == "Pod" if is_admitted else "exceeded quota" in str(answer()))
