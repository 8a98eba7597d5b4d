"""What people ask of nodes: in order, by whom the API server says, and with the right to."""

import json
import time

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import GPU, VFIONODES, address
from tests.support import (
    GPUS,
    config,
    flat,
    health_becomes,
    resource,
    run_pod,
)
from tests.tenants import DRIVES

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


def test_nor_does_it_where_another_devices_fault_was_seen_by_a_clock_that_was_ahead(fleet, rig):
    rig.kill()
    rig.host.write("proc/sys/kernel/random/boot_id", "boot")
    fault = {"kind": "fatal-error", "bootId": "boot", "seenAt": time.time() + 86400}
    (rig.state_dir / "state.json").write_text(json.dumps({"version": 1, "faults": {B: fault}}))
    fleet.serve(rig)
    fleet.shows("one", withheld=1)
    rig.kill()
    fleet.kubectl("quarantine", "one", A, "--clear", "--timeout=0")
    rig.run("quarantine", A, "--reason=newer")
    fleet.serve(rig)
    answer = until(lambda: fleet.status("one").get("quarantine", {}).get(A))
    assert "has changed since" in answer.get("error", "")


def test_one_that_has_been_applied_is_not_applied_again(fleet, rig):
    assert fleet.kubectl("quarantine", "one", A, "--reason=fan").returncode == 0
    rig.kill()
    rig.run("quarantine", A, "--clear")
    fleet.plane.merge(f"{VFIONODES}/one/status", {"status": {"quarantine": None}})
    fleet.serve(rig)
    assert rig.plugin(GPUS).health == {A: True, B: True}


def test_a_late_one_does_not_hit_the_card_that_has_taken_its_address(fleet, rig):
    rig.kill()
    fleet.kubectl("quarantine", "one", A, "--reason=fan", "--timeout=0")
    rig.host.remove(A)
    rig.host.add(A, group=1, under=["00:09.0"])
    fleet.serve(rig)
    assert rig.plugin(GPUS).health == {A: True, B: True}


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
