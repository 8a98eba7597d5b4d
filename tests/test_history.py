"""`history`: bounded, lasting, following the device, and never in a pod's way."""

import json

import pytest

from deviceplugin.core.state.history import is_pod, parse_since
from deviceplugin.sim.rig import until
from deviceplugin.store import history
from tests.support import GPUS, logged, machine_of, read_host, start, store_of
from tests.tenants import A, B, Tenants


def listed(rig, *arguments):
    return json.loads(rig.run("history", "-o", "json", *arguments).stdout)["history"]


def test_owners_and_authors_follow_a_device_through_a_reboot(rig, host):
    host.add(A, group=1, under=["00:01.0"])
    start(rig)
    tenants = Tenants(rig, GPUS)
    first = tenants.run("team-a")
    until(lambda: listed(rig))
    tenants.end(first)
    second = tenants.run("team-b")
    until(lambda: len(listed(rig)) == 2)
    rig.run("quarantine", A, "--reason=fan\n\x1b[2J")
    rig.kill()
    tenants.end(second)
    host.remove(A)
    host.reboot()
    host.add(B, group=1, under=["00:01.0"])
    host.add(A, group=2, under=["00:00.0"])
    rig.serve()
    until(lambda: listed(rig, B)[1]["until"])
    found = listed(rig, B)
    assert [(each["event"], each["namespace"], bool(each["until"])) for each in found] == [
        ("owner", "team-a", True),
        ("owner", "team-b", True),
        ("quarantine", None, False),
    ]
    assert "was not running" in found[1]["detail"] and "on the node" in found[2]["by"]
    assert listed(rig, A) == [] and listed(rig, "--since=2999-01-01") == []
    assert listed(rig, "-n", "team-a") == listed(rig, "--pod", first) == found[:1]
    assert "fan\\n\\x1b[2J" in rig.run("history").stdout


def test_a_change_of_hardware_has_its_author(rig, host, stepped):
    host.add(A, group=1, driver="nouveau")
    assert rig.run("bind", "-y", A).returncode == 0
    (entry,) = listed(rig)
    assert "nouveau -> vfio-pci" in entry["detail"] and "on the node" in entry["by"]


def test_a_history_that_cannot_be_written_stops_no_pod_and_is_made_up_for(rig, host):
    host.add(A, group=1)
    (obstacle := rig.state_dir / history.OF_OTHERS.name).mkdir(parents=True)
    start(rig)
    Tenants(rig, GPUS).run("team-a")
    logged(rig, "cannot write")
    obstacle.rmdir()
    assert until(lambda: listed(rig))[0]["namespace"] == "team-a"


def test_it_is_bounded_says_so_and_outlasts_a_line_that_was_cut_short(rig, host):
    host.add(A, group=1)
    store, inventory = store_of(rig), read_host(machine_of(host.root))
    for _ in range(20):
        history.note(store, inventory, "quarantine", [A] * 1000, "somebody", "x" * 500)
    with open(rig.state_dir / history.OF_OTHERS.name, "a") as file:
        file.write('\n{"event": "cut')
    history.note(store, inventory, "clear", [A], "somebody")
    assert (
        sum(each.stat().st_size for each in rig.state_dir.iterdir())
        < 3 * history.OF_OTHERS.max_bytes
    )
    assert listed(rig)[-1]["event"] == "clear"
    assert "may be missing" in rig.run("history").stderr


@pytest.mark.parametrize(
    ("typed", "matches"),
    [
        ("db", True),
        ("vm/db", True),
        ("a/db", True),
        ("pod/a/virt-launcher-db-x1y2z", True),
        ("b/db", False),
        ("d", False),
        ("uid", True),
        ("", False),
    ],
)
def test_a_pod_as_people_type_it(typed, matches):
    assert is_pod(typed, "a/virt-launcher-db-x1y2z", "uid") == matches


def test_since():
    assert parse_since("1h30m", 6000) == 600 and parse_since("1970-01-02T00:00:00Z", 0) == 86400
    with pytest.raises(ValueError, match="such as 2h"):
        parse_since("tuesday", 0)


def test_a_history_whose_read_fails_is_not_to_be_moved_away(rig):
    rig.state_dir.mkdir()
    (rig.state_dir / "history.jsonl").symlink_to("/proc/self/mem")  # a read of it gives EIO
    said = rig.run("history").stderr
    assert "Input/output error" in said and "leave it there" in said and "move it" not in said
