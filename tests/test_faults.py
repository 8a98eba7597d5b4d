"""Trouble around the plugin: each is reported, nothing stored is lost, and service resumes."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from deviceplugin.sim.rig import COMMAND
from tests.support import GPUS, TOP, admit, health_becomes, logged, refusal, report, run_pod, start

A, B = "0000:01:00.0", "0000:02:00.0"
OFTEN = "--rescan-interval=0.1"
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode,
    reason="needs user and mount namespaces",
)


@pytest.fixture(autouse=True)
def _two_gpus(host):
    host.add(A, group=1)
    host.add(B, group=2)


def owners(path):
    return [owner["pod"] for owner in json.loads((path / "state.json").read_text())["owners"]]


@needs_namespaces
@pytest.mark.parametrize(
    ("damage", "repair", "cause"),
    [
        ("cat /dev/zero > $0/filler || true", "rm $0/filler", "No space left"),
        ("mount -o remount,bind,ro $0", "mount -o remount,bind,rw $0", "Read-only"),
    ],
    ids=["full", "read-only"],
)
def test_nobody_passes_while_that_cannot_be_recorded(rig, damage, repair, cause):
    def in_its_namespace(script):
        enter = ["nsenter", "-t", str(rig.process.pid), "-U", "-m", "--preserve-credentials"]
        subprocess.run([*enter, "sh", "-c", script, rig.state_dir], check=True)

    rig.state_dir.mkdir()
    rig.kubelet.start()
    mount = 'mount -t tmpfs -o size=64k small "$VFIO_DP_STATE_DIR" && exec "$@"'
    rig.serve(command=["unshare", "-rm", "sh", "-c", mount, "sh", *COMMAND])
    plugin = rig.plugin(GPUS)
    stored = Path(f"/proc/{rig.process.pid}/root{rig.state_dir}")
    run_pod(rig, "first", {GPUS: [A]})
    in_its_namespace(damage)
    admit(rig, "second", {GPUS: [B]})
    assert cause in refusal(plugin.pre_start, [B]) and cause in rig.log
    plugin.pre_start([A])
    assert owners(stored) == ["first"]
    in_its_namespace(repair)
    plugin.pre_start([B])
    assert owners(stored) == ["first", "second"]


def test_a_state_directory_that_vanishes_is_made_again(rig):
    start(rig, GPUS, OFTEN)
    run_pod(rig, "pod", {GPUS: [A]})
    rig.state_dir.rename(rig.directory / "lost")
    logged(rig, "state file was missing")
    assert owners(rig.state_dir) == ["pod"]
    assert rig.run("serve").returncode == 1


def stop_with_a_force_deleted_owner(rig):
    """Only the state file knows of that pod."""
    start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    rig.kill()


def test_a_state_file_that_is_cut_short_loses_no_owner_and_stops_no_pod(rig, host):
    stop_with_a_force_deleted_owner(rig)
    file = rig.state_dir / "state.json"
    file.write_text(cut := file.read_text()[:40])
    rig.serve(OFTEN)
    plugin = rig.plugin(GPUS)
    assert "name-of-old" in refusal(plugin.pre_start, [A], 2)
    run_pod(rig, "other", {GPUS: [B]})
    assert file.read_text() == cut and "cannot read the state file" in rig.log

    (remedy,) = re.findall("`(cp .*)`", rig.run("status").stderr)
    subprocess.run(remedy, shell=True, check=True)
    logged(rig, "the state file is in order again")
    assert owners(rig.state_dir) == ["old", "other"]


@pytest.mark.parametrize(
    ("names", "damaged"),
    [
        (["state.json", "state.json.copy"], lambda good: good[:40]),
        (["state.json"], lambda good: good.replace('"version": 1', '"version": 2')),
    ],
    ids=["cut short with its copy", "of a later release"],
)
def test_nobody_passes_while_the_owners_are_unknown(rig, host, names, damaged):
    stop_with_a_force_deleted_owner(rig)
    files = [rig.state_dir / name for name in names]
    good = files[0].read_text()
    for file in files:
        file.write_text(damaged(good))
    rig.serve(OFTEN)
    plugin = rig.plugin(GPUS)
    assert plugin.health == {A: True, B: True}
    assert "cannot read the state file" in refusal(plugin.pre_start, [A])
    assert "cannot read the state file" in rig.run("status").stderr
    assert {file.read_text() for file in files} == {damaged(good)}
    files[0].write_text(good)
    assert "name-of-old" in refusal(plugin.pre_start, [A], 2)
    host.end_pod("old")
    plugin.pre_start([A])


def test_a_quarantine_that_is_cut_short_stays_in_force(rig):
    rig.run("quarantine", A, "--reason=fan")
    file = rig.state_dir / "quarantine.json"
    file.write_text("{")
    assert start(rig).health == {A: False, B: True}
    assert "its copy stands in" in rig.log
    refused = rig.run("quarantine", B, "--reason=fan")
    assert (refused.returncode, file.read_text()) == (1, "{") and "`cp " in refused.stderr


def test_a_quarantine_that_cannot_be_known_withholds_everything_and_is_not_overwritten(rig):
    rig.state_dir.mkdir()
    file = rig.state_dir / "quarantine.json"
    file.write_text('{"version": 1, "devi')
    assert start(rig).health == {A: False, B: False}
    assert rig.run("quarantine", A, "--reason=x").returncode == 1 and file.read_text().endswith(
        "devi"
    )
    file.unlink()
    health_becomes(rig, GPUS, {A: True, B: True})


def test_state_files_of_format_1_open(rig, host):
    shutil.copytree(TOP / "tests/data/format-1", rig.state_dir)
    host.add("03:00.0", group=3)
    host.start_pod("pod-1")
    result = rig.run("status", "-o", "json")
    assert "state file" not in result.stderr
    owned, claimed, quarantined = report(rig, "status").values()
    assert owned["pod"] == {"uid": "pod-1", "name": "default/vm"}
    assert claimed["claim"]["consumers"] == ["virtualmachines.kubevirt.io/vm"]
    assert "is quarantined: fan failing" in quarantined["reason"]


@needs_namespaces
def test_with_inotify_exhausted_it_polls(rig, host):
    rig.kubelet.start()
    # The limit is that of a user namespace of its own.
    exhaust = 'echo 0 > /proc/sys/user/max_inotify_watches && exec "$@"'
    rig.serve(
        "--rescan-interval=3600", command=["unshare", "-r", "sh", "-c", exhaust, "sh", *COMMAND]
    )
    rig.plugin(GPUS)
    logged(rig, "fs.inotify.max_user_watches")
    for healthy in False, True, False:
        host.node(1).touch() if healthy else host.node(1).unlink()
        health_becomes(rig, GPUS, {A: healthy, B: True})


def test_a_kubelet_that_accepts_and_never_answers(rig):
    with socket.socket(socket.AF_UNIX) as registration, socket.socket(socket.AF_UNIX) as pods:
        for server, name in (registration, "device-plugins"), (pods, "pod-resources"):
            (rig.kubelet.directory / name).mkdir(parents=True)
            server.bind(str(rig.kubelet.directory / name / "kubelet.sock"))
            server.listen()
        rig.serve()
        logged(rig, "Register failed: Deadline Exceeded", seconds=60)
        rig.kubelet.start()
        health_becomes(rig, GPUS, {A: True, B: True})
