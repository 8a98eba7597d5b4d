"""`kubectl vfio retain` and `release`: on the state that their author saw, and on no other."""

import json
import re
import time

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import VFIONODES
from tests.nvme import plug
from tests.support import config, flat, health_becomes, logged, report, resource
from tests.tenants import DRIVES, A, B, Tenants

DRIVE = resource(DRIVES, {"id": "144d:a808"}, prepare=True)


@pytest.fixture
def rig(fleet):
    return fleet.node("one", 0, [DRIVE])


@pytest.fixture
def drive(fleet, rig, drives, watch):
    plug(rig.host, A, drive := drives("S1"), group=1, port="00:01.0")
    watch()
    until(lambda: [each["serial"] for each in fleet.devices()] == ["S1"])
    fleet.namespace("team-a")
    assert fleet.kubectl("retain", "one", A, "--for=team-a", "-y").returncode == 0
    health_becomes(rig, DRIVES, {A: True})
    return drive


def test_a_tenants_departure_takes_the_right_to_erase(fleet, rig, drive):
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


def test_a_late_erase_does_nothing_to_a_newer_state(fleet, rig, drive):
    rig.kill()
    fleet.kubectl("release", "one", A, "--erase", "-y", "--timeout=0")
    rig.run("retain", A, "--for=default", "-y")
    fleet.serve(rig)
    until(lambda: "has changed since" in str(fleet.shows("one")["erase"]))
    assert drive.has_secret and report(rig)[A]["retainedFor"] == "default"


def test_an_order_is_refused_under_a_pod_and_never_comes_back(fleet, rig, drive):
    pod = (tenants := Tenants(rig)).run("team-a")
    until(lambda: fleet.devices()[0]["pod"])
    assert "belongs to pod" in flat(fleet.kubectl("release", "one", A, "--erase", "-y").stderr)
    tenants.end(pod)
    rig.kill()
    fleet.plane.merge(f"{VFIONODES}/one/status", {"status": {"erase": None}})
    fleet.serve(rig)
    until(lambda: "was refused" in str(fleet.shows("one").get("erase")))
    assert drive.has_secret


def answer(fleet, kind, key):
    """The node's last word on that request."""

    asked = fleet.plane.api("GET", f"{VFIONODES}/one")["spec"][kind][key]["id"]

    def final():
        found = fleet.status("one").get(kind, {}).get(key, {})
        return found if found.get("id") == asked and not found.get("open") else None

    return until(final)


def test_a_late_request_does_not_hit_the_drive_that_has_taken_the_place(fleet, rig, drives):
    """Neither shows a serial."""
    plug(rig.host, A, drives("S1"), group=1, port="00:01.0")
    fleet.shows("one", withheld=1)
    rig.kill()
    fleet.kubectl("release", "one", A, "--keep-data", "-y", "--timeout=0")
    rig.host.remove(A)
    plug(rig.host, A, drives("S2"), group=1, port="00:01.0")
    fleet.serve(rig)
    assert "has changed since" in answer(fleet, "retention", A).get("error", "")
    assert not report(rig)[A]["healthy"]


def test_a_clock_that_was_ahead_lets_no_old_erase_through(fleet, rig, drives, watch):
    plug(rig.host, A, drive := drives("S1"), group=1, port="00:01.0")
    plug(rig.host, B, drives("S2"), group=2, port="00:02.0")
    rig.kill()
    for address in A, B:
        rig.run("selftest", address)
    rig.run("retain", B, "--for=default", "-y")
    for file in rig.state_dir.glob("ret*.json*"):
        tomorrow = rf"\1: {time.time() + 86400}"
        file.write_text(re.sub(r'("since"|"changed"): [0-9.]+', tomorrow, file.read_text()))
    rig.run("retain", A, "--for=team-a", "-y")
    fleet.serve(rig)
    until(lambda: [each["retainedFor"] for each in fleet.devices()][1:] == ["default"])
    fleet.kubectl("release", "one", A, "--erase", "-y", "--timeout=0")
    rig.run("retain", A, "--for=default", "-y")
    watch()
    assert "has changed since" in answer(fleet, "erase", A).get("error", "")
    assert drive.has_secret


def test_a_drive_that_a_stranger_has_used_is_left_out_of_a_departure(fleet, rig, drive):
    rig.kill()
    owner = {"pod": "vm", "given": {A: DRIVES}, "reach": [A], "name": "team-b/vm"}
    (rig.state_dir / "state.json").write_text(json.dumps({"version": 1, "owners": [owner]}))
    fleet.serve(rig)
    until(lambda: fleet.devices()[0]["cause"] == "unknown-data")
    asked = fleet.kubectl("release", "--retained-for=team-a", "--erase", "-y")
    assert asked.returncode == 1 and drive.has_secret
    assert f"{A} (S1) on one is left out: it may also hold the data of team-b" in flat(asked.stderr)


def test_a_departure_names_a_drive_that_no_resource_selects_any_more(fleet, rig, drive, stepped):
    rig.kill()
    rig.configure(config(resource("example.com/other", {"id": "1234:5678"})))
    rig.host.remove(A)
    rig.host.reboot()
    plug(rig.host, A, drive, group=1, port="00:01.0", driver="nvme")
    fleet.serve(rig)
    fleet.shows("one", devices=0)
    asked = fleet.kubectl("release", "--retained-for=team-a", "--erase", "-y")
    assert asked.returncode == 1 and f"{A} (S1) on one is not on VFIO" in flat(asked.stderr)
    assert fleet.kubectl("retain", "--retained-for=team-a", "--for=default", "-y").returncode == 0
    listed = json.loads(fleet.kubectl("list", "-o", "json", "-n", "default").stdout)["records"]
    assert [(each["id"], each["dataState"]) for each in listed] == [(A, "retained")]


def test_an_absent_drive_is_named_until_it_is_forgotten(fleet, rig, drive):
    rig.host.remove(A)
    until(lambda: "absent S1 retained team-a" in flat(fleet.kubectl("list").stdout))
    command = "release", "--retained-for=team-a", "--erase", "-y"
    asked = fleet.kubectl(*command)
    assert asked.returncode == 1 and "(S1) on one is left out" in flat(asked.stderr)
    assert "no absent device" in fleet.kubectl("release", "S2", "--forget", "-y").stderr
    assert fleet.kubectl("release", "s1", "--forget", "-y").returncode == 0
    until(lambda: fleet.kubectl(*command).returncode == 0)
    assert "forget" in rig.run("history", "S1").stdout
