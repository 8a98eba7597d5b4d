"""What people ask of nodes: in order, by whom the API server says, and with the right to."""

import json

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import GPU, VFIONODES, address
from tests.nvme import plug
from tests.support import (
    GPUS,
    config,
    flat,
    health_becomes,
    logged,
    report,
    resource,
    run_pod,
)
from tests.tenants import DRIVES, Tenants

A, B = address(1), address(2)
DRIVE = resource(DRIVES, {"id": "144d:a808"}, prepare=True)


@pytest.fixture
def rig(fleet):
    rig = fleet.node("one")
    fleet.shows("one", free=2)
    return rig


def test_one_that_was_made_while_the_plugin_was_down_comes_before_any_offer(fleet, rig):
    rig.kill()
    fleet.kubectl("quarantine", "one", A, "--reason=fan", "--timeout=0")
    assert "is open: the node has not taken it yet" in flat(fleet.kubectl("list").stderr)
    fleet.serve(rig)
    first = rig.plugin(GPUS).lists[0]
    assert {each.ID: each.health for each in first.devices} == {A: "Unhealthy", B: "Healthy"}


def test_one_that_meets_a_full_disk_is_shown_and_tried_again(fleet, rig):
    (obstacle := rig.state_dir / ".quarantine.json.copy.tmp").mkdir()
    asked = fleet.kubectl("quarantine", "one", A, "--reason=fan", "--timeout=4")
    assert asked.returncode == 1 and "is tried again" in asked.stderr
    assert "is open: cannot write" in flat(fleet.kubectl("doctor").stdout)
    obstacle.rmdir()
    health_becomes(rig, GPUS, {A: False, B: True})


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_old_clear_does_not_lift_a_newer_quarantine(fleet, rig, by_hand):
    rig.kill()
    if by_hand:
        fleet.plane.merge(
            f"{VFIONODES}/one", {"spec": {"quarantine": {A: {"id": "1", "clear": True}}}}
        )
    else:
        fleet.kubectl("quarantine", "one", A, "--clear", "--timeout=0")
    rig.run("quarantine", A, "--reason=newer")
    fleet.serve(rig)
    assert "has changed since" in fleet.shows("one", withheld=1)["quarantine"][A]["error"]
    assert fleet.kubectl("quarantine", "one", A, "--clear").returncode == 0


def test_several_devices_or_a_whole_node(fleet, rig):
    for command in ("one", A, B), ("one", "--all"):
        assert fleet.kubectl("quarantine", *command, "--reason=move").returncode == 0
        health_becomes(rig, GPUS, {A: False, B: False})
        assert fleet.kubectl("quarantine", "one", "--all", "--clear").returncode == 0
        health_becomes(rig, GPUS, {A: True, B: True})
    assert rig.run("quarantine", "--all", "--reason=move").stdout.count("is quarantined") == 2


def test_the_history_has_the_author_whom_the_server_knows(fleet, rig):
    fleet.grant("ada", "operator")
    run_pod(rig, "vm", {GPUS: [A]})
    assert fleet.kubectl("quarantine", "one", A, "--reason=fan", "--as=ada").returncode == 0
    forged = {"spec": {"quarantine": {B: {"id": "1", "by": "ada", "reason": "x"}}}}
    until(lambda: "has to name whoever" in fleet.refusal(f"{VFIONODES}/one", forged), 60, 0.2)

    def listed(*filters):
        found = json.loads(fleet.kubectl("history", "-o", "json", *filters).stdout)["history"]
        return [(each["node"], each["event"], each["pod"] or each["by"]) for each in found]

    both = [("one", "owner", "default/name-of-vm"), ("one", "quarantine", "ada")]
    until(lambda: listed("one", A, "--since=1h") == both)
    assert listed("-n", "default") == both[:1] and listed("one", B) == []


class TestDrives:
    @pytest.fixture
    def rig(self, fleet):
        return fleet.node("one", 0, [DRIVE])

    @pytest.fixture
    def drive(self, fleet, rig, drives, watch):
        plug(rig.host, A, drive := drives("S1"), group=1, port="00:01.0")
        watch()
        until(lambda: [each["serial"] for each in fleet.devices()] == ["S1"])
        fleet.namespace("team-a")
        assert fleet.kubectl("retain", "one", A, "--for=team-a", "-y").returncode == 0
        health_becomes(rig, DRIVES, {A: True})
        return drive

    def test_a_tenants_departure_takes_the_right_to_erase(self, fleet, rig, drive):
        fleet.grant("ada", "operator")
        fleet.grant("eve", "eraser")
        command = "release", "--retained-for=team-a", "--erase"
        asked = fleet.kubectl(*command, typed="n\n")
        assert asked.returncode == 1 and f"one: {A} (S1, retained for team-a) is erased" in flat(
            asked.stdout
        )
        assert "takes the verb `erase`" in flat(fleet.kubectl(*command, "-y", "--as=ada").stderr)
        assert drive.has_secret
        assert fleet.kubectl(*command, "-y", "--as=eve").returncode == 0
        logged(rig, "has been erased")
        assert not drive.has_secret and "eve" in rig.run("history", "S1").stdout

    def test_a_late_erase_does_nothing_to_a_newer_state(self, fleet, rig, drive):
        rig.kill()
        fleet.kubectl("release", "one", A, "--erase", "-y", "--timeout=0")
        rig.run("retain", A, "--for=default", "-y")
        fleet.serve(rig)
        until(lambda: "has changed since" in str(fleet.shows("one")["erase"]))
        assert drive.has_secret and report(rig)[A]["retainedFor"] == "default"

    def test_an_order_is_refused_under_a_pod_and_never_comes_back(self, fleet, rig, drive):
        pod = (tenants := Tenants(rig)).run("team-a")
        until(lambda: fleet.devices()[0]["pod"])
        assert "belongs to pod" in flat(fleet.kubectl("release", "one", A, "--erase", "-y").stderr)
        tenants.end(pod)
        rig.kill()
        fleet.plane.merge(f"{VFIONODES}/one/status", {"status": {"erase": None}})
        fleet.serve(rig)
        until(lambda: "was refused" in str(fleet.shows("one").get("erase")))
        assert drive.has_secret


class TestDiff:
    @pytest.fixture
    def rig(self, fleet):
        return fleet.node("one", 0, [{**GPU, "prepare": True}])

    def test_it_foretells_what_the_node_then_does(self, fleet, rig, stepped, watch, tmp_path):
        for number, model in (1, "10de:2236"), (2, "10de:2237"):
            rig.host.add(address(number), model, group=number, driver="nouveau")
        stepped.defaults.update({A: "nouveau", B: "nouveau"})
        watch("--restore")
        fleet.shows("one", free=1)
        assert fleet.kubectl("diff", rig.config_file).returncode == 0
        typo = {**GPU, "selectors": [{"id": "10de:2237"}], "prepare": True}
        (file := tmp_path / "new.yaml").write_text(config(typo))
        shown = fleet.kubectl("diff", file, "-o", "json")
        assert shown.returncode == 1 and json.loads(shown.stdout)["changes"]["one"] == [
            f"withdraw {A} from {GPUS}",
            f"give back {A} (10de:2236): vfio-pci -> nouveau",
            f"bind {B} (10de:2237): nouveau -> vfio-pci, for {GPUS}",
        ]
        assert rig.host.driver(A) == "vfio-pci"
        assert not fleet.plane.api("GET", f"{VFIONODES}/one")["spec"].get("diff")
        rig.configure(config(typo))
        health_becomes(rig, GPUS, {B: True})
        until(lambda: rig.host.driver(A) == "nouveau")

    def test_a_node_that_cannot_say_is_no_all_clear(self, fleet, rig, tmp_path):
        fleet.shows("one")
        (file := tmp_path / "twice.yaml").write_text(config(GPU, {**GPU, "nodes": "one"}))
        shown = fleet.kubectl("diff", file)
        assert shown.returncode == 2 and "both match the node one" in flat(shown.stdout)
        rig.kill()
        shown = fleet.kubectl("diff", rig.config_file, "--timeout=1")
        assert shown.returncode == 2 and "has not answered" in shown.stdout
