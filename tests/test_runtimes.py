"""The hand-off where pods have no sandbox process, odd cgroups, or no name at the gate."""

import json
import signal

import pytest

from deviceplugin.sim.rig import until
from tests.support import (
    GPUS,
    admit,
    background,
    config,
    flat,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    run_pod,
    start,
)

A, B = "0000:01:00.0", "0000:02:00.0"
UID = "0b5c9a1e-7d42-4f6a-9c3b-2e8f1a6d5c47"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SHORT = 2
pytestmark = pytest.mark.usefixtures("two_gpus")


def admit_without_sandbox(rig, uid, device_id):
    rig.kubelet.admit(uid, f"name-of-{uid}", {GPUS: [device_id]})
    rig.host.empty_pod(uid)


def test_of_two_empty_pods_that_split_a_card_only_one_passes(rig, host):
    audio = host.add("01:00.1", group=1)
    rig.configure(config(resource(GPUS, {"vendor": "10de"}, unit="function")))
    plugin = start(rig)
    admit_without_sandbox(rig, "first", A)
    admit_without_sandbox(rig, "second", audio)
    plugin.pre_start([A])
    assert "name-of-first" in refusal(plugin.pre_start, [audio], SHORT)


def test_a_pod_that_is_deleted_before_its_container_runs_holds_until_its_cgroup_goes(rig, host):
    plugin = start(rig)
    admit_without_sandbox(rig, "old", A)
    plugin.pre_start([A])
    rig.kubelet.delete("old")
    admit_without_sandbox(rig, "new", A)
    rig.kill()
    rig.serve()
    assert "name-of-old" in refusal(rig.plugin(GPUS).pre_start, [A], SHORT)
    host.end_pod("old")
    rig.plugin(GPUS).pre_start([A])


def test_a_deleted_pod_that_has_run_is_gone_with_its_last_process(rig, host):
    plugin = start(rig)
    admit_without_sandbox(rig, "old", A)
    plugin.pre_start([A])
    host.start_pod("old")
    rig.kubelet.delete("old")
    admit_without_sandbox(rig, "new", A)
    call = background(plugin.pre_start, [A])
    logged(rig, "name-of-new waits")
    host.empty_pod("old")
    call.result()


def test_an_owner_of_the_last_boot_holds_nothing(rig, host):
    plugin = start(rig)
    admit_without_sandbox(rig, "old", A)
    plugin.pre_start([A])
    assert report(rig, "status")[A]["state"] == "owned"
    rig.kill()
    host.write("proc/sys/kernel/random/boot_id", "another")
    assert report(rig, "status")[A]["state"] == "free"


@pytest.mark.parametrize(
    "cgroup", [f"a/b/c/kubepods/burstable/pod{UID}", f"system.slice/{SLICE}:cri-containerd:1f"]
)
def test_an_owner_is_found_wherever_its_uid_is(rig, host, cgroup):
    plugin = start(rig)
    rig.kubelet.admit(UID, "old", {GPUS: [A]})
    host.write(f"sys/fs/cgroup/kubepods.slice/{SLICE}/cgroup.events", "populated 0")
    host.write(f"sys/fs/cgroup/{cgroup}/cgroup.events", "populated 1")
    plugin.pre_start([A])
    rig.kubelet.delete(UID)
    admit(rig, "new", {GPUS: [A]})
    assert "default/old" in refusal(plugin.pre_start, [A], SHORT)
    host.write(f"sys/fs/cgroup/{cgroup}/cgroup.events", "populated 0")
    plugin.pre_start([A])


@pytest.mark.parametrize(("guard", "severity"), [("pods", "fault"), ("true", "warning")])
def test_a_pod_with_no_cgroup_is_refused_or_warned_of(rig, guard, severity):
    plugin = start(rig, GPUS, f"--handoff-guard={guard}")
    rig.kubelet.admit("pod", "vm", {GPUS: [A]})
    if guard == "pods":
        assert "finds no cgroup for pod pod" in refusal(plugin.pre_start, [A])
    else:
        plugin.pre_start([A])
    assert "finds no cgroup for pod pod" in rig.log
    said = json.loads(rig.run("doctor", "-o", "json", f"--handoff-guard={guard}").stdout)
    found = [(each["severity"], each["check"]) for each in said["findings"]]
    # The refusal shows too, until `serve` next looks at the cgroups.
    passing = [("fault", "gate")] if guard == "pods" else []
    assert [each for each in found if each not in passing] == [(severity, "cgroups")]


def test_doctor_says_that_the_guard_sees_the_pods(rig):
    start(rig)
    run_pod(rig, "pod", {GPUS: [A]})
    assert "Kubelet's pods: 1. Pods that the guard sees: 1." in flat(rig.run("doctor").stdout)


def test_a_deleted_pod_that_the_checkpoint_has_dropped_does_not_pass(rig):
    plugin = start(rig)
    admit(rig, "deleted", {GPUS: [A]})
    rig.kubelet.delete("deleted")
    admit(rig, "another", {GPUS: [B]})
    assert "checkpoint no longer gives" in refusal(plugin.pre_start, [A])


@pytest.mark.parametrize("named_later", [True, False])
def test_a_pod_that_passed_unnamed_is_the_owner(rig, host, named_later):
    plugin = start(rig)
    rig.kubelet.stop_checkpointing("{")
    admit(rig, "old", {GPUS: [A]})
    host.start_pod("bystander")
    plugin.pre_start([A])
    if named_later:
        rig.kubelet.resume_checkpointing()
        until(lambda: "bystander" not in (rig.state_dir / "state.json").read_text())
    else:
        host.end_pod("bystander")
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    rig.kubelet.resume_checkpointing()
    assert "belongs to" in refusal(plugin.pre_start, [A], SHORT)
    host.end_pod("old")
    plugin.pre_start([A])


def test_a_grant_that_goes_stale_during_the_wait_does_not_start(rig, host):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    call = background(plugin.pre_start, [A])
    logged(rig, "name-of-new waits")
    rig.process.send_signal(signal.SIGSTOP)  # so that it sees no step in between
    host.renumber(1, 3)
    host.renumber(2, 1)
    rig.process.send_signal(signal.SIGCONT)
    host.end_pod("old")
    assert "re-create the pod" in refusal(call.result)


def test_a_pod_that_was_refused_a_quarantined_device_stays_refused_after_a_restart(rig):
    plugin = start(rig)
    admit(rig, "pod", {GPUS: [A]})
    rig.run("quarantine", A, "--reason=fan")
    health_becomes(rig, GPUS, {A: False, B: True})
    assert "is quarantined" in refusal(plugin.pre_start, [A])
    rig.kill()
    rig.serve()
    assert "is quarantined" in refusal(rig.plugin(GPUS).pre_start, [A])
