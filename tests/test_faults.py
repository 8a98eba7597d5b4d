"""Trouble around the plugin: each is reported, nothing stored is lost, and service resumes."""

import json
import os
import re
import resource as limits
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from deviceplugin.sim.rig import COMMAND, until
from tests.support import (
    GPUS,
    TOP,
    admit,
    config,
    free_address,
    get,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    run_pod,
    start,
)

A, B = "0000:01:00.0", "0000:02:00.0"
OFTEN = "--rescan-interval=0.1"
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode,
    reason="needs user and mount namespaces",
)
pytestmark = pytest.mark.usefixtures("two_gpus")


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

    third = rig.host.add("03:00.0", group=3)
    rig.state_dir.mkdir()
    rig.kubelet.start()
    mount = 'mount -t tmpfs -o size=64k small "$VFIO_DP_STATE_DIR" && exec "$@"'
    address = free_address()
    rig.serve(
        f"--metrics-address={address}",
        command=["unshare", "-rm", "sh", "-c", mount, "sh", *COMMAND],
    )
    plugin = rig.plugin(GPUS)
    stored = Path(f"/proc/{rig.process.pid}/root{rig.state_dir}")
    run_pod(rig, "first", {GPUS: [A]})
    run_pod(rig, "latest", {GPUS: [third]})
    in_its_namespace(damage)
    admit(rig, "second", {GPUS: [B]})
    assert cause in refusal(plugin.pre_start, [B]) and cause in rig.log
    plugin.pre_start([A])
    assert owners(stored) == ["first", "latest"]
    assert "vfio_dp_state_usable 0" in get(address, "/metrics")[1]
    in_its_namespace(repair)
    plugin.pre_start([B])
    assert sorted(owners(stored)) == ["first", "latest", "second"]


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


def test_quarantines_outlast_the_state_directory(rig):
    start(rig)
    rig.run("quarantine", A, "--reason=fan")
    health_becomes(rig, GPUS, {A: False, B: True})
    rig.state_dir.rename(rig.directory / "lost")
    logged(rig, "quarantine file was missing")
    assert "is quarantined: fan" in report(rig)[A]["reason"]
    assert len(rig.plugin(GPUS).lists) == 2
    rig.run("quarantine", A, "--clear")
    health_becomes(rig, GPUS, {A: True, B: True})


def test_a_restart_with_a_broken_file_serves_its_last_good_content(rig):
    good, address = config(resource("a.io/x", {"address": A}, prepare=True)), free_address()
    rig.configure(good)
    start(rig, "a.io/x")
    rig.kill()
    rig.configure("resources: [{nam: x}]")
    rig.serve(f"--metrics-address={address}")
    assert rig.plugin("a.io/x").health == {A: True}
    status, why = get(address, "/readyz")
    assert status == 503 and "unknown key 'nam'" in why and "keeping the last good" in rig.log
    assert "vfio_dp_config_accepted 0" in get(address, "/metrics")[1]
    doctor = rig.run("doctor")
    assert doctor.returncode == 1 and "keeping the last good" in doctor.stdout
    assert [rig.run("prepare", *flag).returncode for flag in ([], ["--exit-zero"])] == [2, 0]

    shutil.copy(rig.config_file, other := rig.directory / "other.yaml")
    assert rig.run("serve", f"--config={other}").returncode == 2
    rig.configure(good)
    until(lambda: get(address, "/readyz")[0] == 200)


def test_idle_connections_keep_no_probe_out_and_withdraw_no_device(rig):
    address = free_address()
    plugin = start(rig, GPUS, OFTEN, f"--metrics-address={address}")
    limits.prlimit(rig.process.pid, limits.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(address.split(":")))
        assert get(address, "/readyz")[0] == 200
        run_pod(rig, "pod", {GPUS: [A]})
    assert len(plugin.lists) == 1 and "cannot look" not in rig.log


def test_with_no_descriptor_to_spare_nothing_is_taken_for_gone(rig, host):
    plugin = start(rig, GPUS, OFTEN)
    run_pod(rig, "old", {GPUS: [A]})
    host.set(B, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    health_becomes(rig, GPUS, {A: True, B: False})
    usual = limits.prlimit(rig.process.pid, limits.RLIMIT_NOFILE)
    limits.prlimit(rig.process.pid, limits.RLIMIT_NOFILE, (3, usual[1]))
    logged(rig, "Too many open files")
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    assert "cannot tell" in refusal(plugin.pre_start, [A], 2)
    limits.prlimit(rig.process.pid, limits.RLIMIT_NOFILE, usual)
    until(lambda: "name-of-old" in refusal(plugin.pre_start, [A], 2))
    assert len(plugin.lists) == 2 and "fatal PCIe error" in report(rig)[B]["reason"]


@pytest.mark.slow
def test_hot_plugs_elsewhere_do_not_starve_the_gate(rig, host):
    """Each lands during a scan for holders, which a crowd of descriptors makes slow."""
    start(rig)
    done = threading.Event()

    def hot_plug():
        while not done.wait(0.06):
            host.remove(B) if host.group(B) else host.add(B, group=2)

    with ExitStack() as stack:
        crowd = [stack.enter_context(open(os.devnull)).fileno() for _ in range(500)]
        for _ in range(100):
            sleeper = stack.enter_context(subprocess.Popen(["sleep", "inf"], pass_fds=crowd))
            stack.callback(sleeper.kill)
        (thread := threading.Thread(target=hot_plug)).start()
        stack.callback(thread.join)
        stack.callback(done.set)
        run_pod(rig, "pod", {GPUS: [A]})
    assert report(rig, "status")[A]["state"] == "owned"
