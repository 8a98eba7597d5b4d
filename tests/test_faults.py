"""Trouble around the plugin: each is reported, nothing stored is lost, and service resumes."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from deviceplugin.sim.rig import COMMAND, until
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
    until((rig.state_dir / "state.json").exists)
    assert owners(rig.state_dir) == ["pod"] and "state file was missing" in rig.log
    assert rig.run("serve").returncode == 1


@pytest.mark.parametrize(
    "damaged", [lambda good: good[:40], lambda good: good.replace('"version": 1', '"version": 2')]
)
def test_a_state_file_that_cannot_be_read_is_left_alone(rig, host, damaged):
    start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    rig.kill()
    file = rig.state_dir / "state.json"
    good = file.read_text()
    file.write_text(damaged(good))
    rig.serve(OFTEN)
    plugin = rig.plugin(GPUS)
    assert plugin.health == {A: True, B: True}
    assert "cannot read the state file" in refusal(plugin.pre_start, [A])
    assert (
        file.read_text() == damaged(good)
        and "cannot read the state file" in rig.run("status").stderr
    )
    file.write_text(good)
    assert "name-of-old" in refusal(plugin.pre_start, [A], 2)
    host.end_pod("old")
    plugin.pre_start([A])


def test_an_unreadable_quarantine_withholds_everything_and_is_not_overwritten(rig):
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
    assert "fs.inotify.max_user_watches" in rig.log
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
