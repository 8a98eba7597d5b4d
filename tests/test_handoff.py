"""A group is free only when every holder is seen to be gone."""

import os
import sys

import pytest

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.host.pods import processes
from deviceplugin.sim.rig import until
from tests.support import (
    GPUS,
    admit,
    background,
    config,
    health_becomes,
    logged,
    machine_of,
    read_host,
    refusal,
    report,
    resource,
    run_pod,
    start,
)

A, B = "0000:01:00.0", "0000:02:00.0"
SHORT = 2
pytestmark = pytest.mark.usefixtures("two_gpus")


def replace_pod(rig, old, new):
    """A force delete: the old pod leaves the API, and lives on."""
    rig.kubelet.delete(old)
    admit(rig, new, {GPUS: [A]})


def waiting(rig, uid, times=1):
    call = background(rig.plugin(GPUS).pre_start, [A])
    logged(rig, f"name-of-{uid} waits", times)
    assert not call.done()
    return call


@pytest.mark.parametrize("guard", [True, "pods"])
def test_the_successor_waits_until_the_old_pods_cgroup_is_empty(rig, host, guard):
    rig.configure(config(resource(GPUS, {"vendor": "10de"}, handoffGuard=guard)))
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    replace_pod(rig, "old", "new")
    assert f"{A} belongs to pod default/name-of-old (old)" in refusal(plugin.pre_start, [A], SHORT)
    call = waiting(rig, "new", 2)
    run_pod(rig, "bystander", {GPUS: [B]})
    host.end_pod("old")
    call.result()
    assert report(rig, "status")[A]["pod"] == {"uid": "new", "name": "default/name-of-new"}
    assert len(plugin.lists) == 1  # it stayed Healthy throughout


def test_with_the_guard_off_kubelet_is_told_to_skip_the_gate(rig):
    rig.configure(config(resource(GPUS, {"vendor": "10de"})))
    first = start(rig)
    rig.configure(config(resource(GPUS, {"vendor": "10de"}, handoffGuard=False)))
    until(lambda: rig.kubelet.plugins[GPUS] is not first)
    assert not rig.plugin(GPUS).options.pre_start_required


@pytest.mark.parametrize(
    ("path", "alive", "dead"),
    [
        ("kubepods/pod{}/cgroup.events", "populated 1", "populated 0"),
        (
            "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{_}.slice/cgroup.events",
            "populated 1",
            "populated 0",
        ),
        ("memory/kubepods/burstable/pod{}/box/cgroup.procs", "4711", ""),
        # All that version 1 shows without hostPID.
        ("pids/kubepods/burstable/pod{}/pids.current", "2\n", "0\n"),
        (
            "systemd/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{_}.slice/a.scope/cgroup.procs",
            "4711",
            "",
        ),
    ],
)
def test_either_cgroup_driver_and_either_version(rig, host, path, alive, dead):
    uid = "0b5c9a1e-7d42-4f6a-9c3b-2e8f1a6d5c47"
    file = "sys/fs/cgroup/" + path.format(uid, _=uid.replace("-", "_"))
    plugin = start(rig)
    rig.kubelet.admit(uid, "old", {GPUS: [A]})
    host.write(file, alive)
    plugin.pre_start([A])
    replace_pod(rig, uid, "new")
    call = waiting(rig, "new")
    host.write(file, dead)
    call.result()


def test_a_cgroup_that_cannot_be_read_is_not_gone(rig, host):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    events = host.root / "sys/fs/cgroup/kubepods/burstable/podold/cgroup.events"
    (rig.directory / "unreadable").symlink_to("/")
    (rig.directory / "unreadable").rename(events)
    replace_pod(rig, "old", "new")
    assert "name-of-old" in refusal(plugin.pre_start, [A], SHORT)


def test_a_pod_never_waits_for_itself(rig, host, holders):
    plugin = start(rig)
    run_pod(rig, "pod", {GPUS: [A]})
    host.start_pod("pod", holders.hold(host.node(1)).pid)
    plugin.pre_start([A])
    assert "waits" not in rig.log


def test_a_new_allocate_fails_the_wait_of_a_deleted_pod(rig, host):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    replace_pod(rig, "old", "deleted")
    call = waiting(rig, "deleted")
    plugin.allocate([A])
    host.end_pod("old")
    assert "was allocated again" in refusal(call.result)


def test_the_promise_outlasts_a_crash(rig, host):
    start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    replace_pod(rig, "old", "new")
    waiting(rig, "new")
    rig.kill()
    rig.serve()
    call = waiting(rig, "new", 2)
    host.end_pod("old")
    call.result()


def test_a_host_process_makes_the_group_unhealthy_from_the_first_list(rig, host, holders):
    first = holders.hold(host.node(1))
    plugin = start(rig, GPUS, "--rescan-interval=3600")
    assert [device.health for device in plugin.lists[0].devices] == ["Unhealthy", "Healthy"]
    admit(rig, "pod", {GPUS: [A]})  # Allocate never refuses because of a holder
    assert f"held by PID {first.pid} (python" in refusal(plugin.pre_start, [A], SHORT)

    second = holders.hold(host.node(1))
    holders.release(first)
    assert f"held by PID {second.pid} " in refusal(plugin.pre_start, [A], SHORT)
    assert [p["pid"] for p in report(rig, "status")[A]["processes"]] == [second.pid]
    call = waiting(rig, "pod", 3)
    holders.release(second)
    call.result()
    holders.hold(host.node(2))
    health_becomes(rig, GPUS, {A: True, B: False})


@pytest.mark.parametrize(
    "then",
    [
        "os.fork() and os._exit(0); input()",
        "import ctypes, threading; threading.Thread(target=input).start(); "
        "ctypes.CDLL(None).pthread_exit(0)",
    ],
    ids=["forked", "main thread gone"],
)
def test_holders_that_are_easy_to_miss(rig, host, holders, then):
    os.link(host.node(1), rig.directory / "another-name")
    plugin = start(rig)
    holder = holders.hold(rig.directory / "another-name", then)
    until(lambda: ") Z" in open(f"/proc/{holder.pid}/stat").read())  # noqa: SIM115
    admit(rig, "pod", {GPUS: [A]})
    assert "held by PID" in refusal(plugin.pre_start, [A], SHORT)


def test_a_holder_that_forks_and_exits_late_in_a_scan_is_not_lost(host, holders):
    holder = holders.hold(host.node(1), "input(); os.fork() and os._exit(0); input()")

    def when_enable_is_read(event, arguments):
        """That is after the last listing of /proc."""
        if event == "open" and str(arguments[0]).endswith("/enable") and holder.returncode is None:
            os.write(holder.stdin.fileno(), b"\n")
            holder.wait()

    sys.addaudithook(when_enable_is_read)
    paths = machine_of(host.root)
    assert A in processes.scan(paths, read_host(paths), {})
    assert holder.returncode == 0


def test_a_stale_enable_alone_blocks_nothing(rig, host):
    host.set(A, "enable", 1)
    assert start(rig).health == {A: True, B: True}
    run_pod(rig, "pod", {GPUS: [A]})


def test_the_guard_for_pods_does_not_look_at_processes(rig, host, holders):
    holders.hold(host.node(1))
    assert start(rig, GPUS, "--handoff-guard=pods").health == {A: True, B: True}
    run_pod(rig, "pod", {GPUS: [A]})


def test_a_free_device_is_preferred_to_a_departing_pods(rig):
    plugin = start(rig)
    assert plugin.prefer(1, [A, B]) == [A]
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    until(lambda: plugin.prefer(1, [A, B]) == [B])


def test_the_device_of_a_pod_that_has_only_just_ended_counts_as_free(rig, host, holders):
    """A poll notices a pod's end, and may come first by chance. So this takes several tries."""
    plugin = start(rig)
    for pod in "first", "second", "third":
        run_pod(rig, pod, {GPUS: [A]})
        qemu = holders.hold_in_pod(host, pod, host.node(1))
        plugin.pre_start([A])  # which makes `serve` find the process
        assert plugin.prefer(1, [A, B]) == [B]

        holders.release(qemu)
        host.end_pod(pod)
        assert plugin.prefer(1, [A, B]) == [A]
        rig.kubelet.delete(pod)


def test_without_the_checkpoint_rule_2_stands_alone(rig, host, holders):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    holder = holders.hold(host.node(1))
    health_becomes(rig, GPUS, {A: False, B: True})
    rig.kubelet.stop_checkpointing("{")
    assert f"PID {holder.pid}" in refusal(plugin.pre_start, [A], SHORT)
    holders.release(holder)
    plugin.pre_start([A])
    assert "cannot read kubelet's checkpoint" in rig.log


def test_without_the_checkpoint_or_rule_2_a_live_owner_still_blocks(rig):
    plugin = start(rig, GPUS, "--handoff-guard=pods")
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.stop_checkpointing("{")
    assert "belongs to another pod" in refusal(plugin.pre_start, [A], SHORT)


def test_a_replayed_grant_of_a_renumbered_group_does_not_start(rig, host):
    start(rig)
    run_pod(rig, "pod", {GPUS: [A]})
    rig.kill()
    host.renumber(1, 3)
    host.renumber(2, 1)
    rig.serve()
    said = refusal(rig.plugin(GPUS).pre_start, [A])
    assert "/dev/vfio/1" in said and "re-create the pod" in said


def legacy_pod(rig, their_id):
    rig.kubelet.start()
    grant = api.ContainerAllocateResponse(devices=[{"host_path": "/dev/vfio/1"}])
    rig.kubelet.record("legacy", "legacy-vm", GPUS, [their_id], grant)
    rig.host.start_pod("legacy")
    rig.serve()
    return rig.plugin(GPUS)


def test_a_pod_of_the_plugin_that_we_replaced_is_a_holder(rig, host):
    plugin = legacy_pod(rig, A)
    assert (plugin.health, plugin.prefer(1, [A, B])) == ({A: True, B: True}, [B])
    replace_pod(rig, "legacy", "new")
    call = waiting(rig, "new")
    assert "default/legacy-vm" in rig.log
    host.end_pod("legacy")
    call.result()


def test_a_device_that_a_pod_has_by_its_group_number_is_listed_by_that_alone(rig, host):
    plugin = legacy_pod(rig, "1")
    assert plugin.health == {"1": True, A: False, B: True}
    assert "default/legacy-vm" in report(rig)[A]["reason"]
    plugin.pre_start(["1"])
    assert plugin.prefer(1, ["1", B]) == [B]

    rig.kubelet.delete("legacy")
    (grant,) = rig.kubelet.admit("new", "name-of-new", {GPUS: ["1"]})
    assert set(grant.envs.values()) == {A}
    host.start_pod("new")
    assert "default/legacy-vm" in refusal(plugin.pre_start, ["1"], SHORT)
    host.end_pod("legacy")
    plugin.pre_start(["1"])
    host.end_pod("new")
    health_becomes(rig, GPUS, {A: True, B: True})


def test_a_pod_that_has_the_device_under_another_name_withholds_it(rig, host):
    rig.kubelet.start()
    rig.kubelet.record("legacy", "vm", "nvidia.com/A10", [A], api.ContainerAllocateResponse())
    rig.kubelet.record("stranger", "tun", "a.io/tun", ["2"], api.ContainerAllocateResponse())
    host.start_pod("legacy")
    host.start_pod("stranger")
    rig.serve()
    assert rig.plugin(GPUS).health == {A: False, B: True}
    rig.kubelet.delete("legacy")
    host.end_pod("legacy")
    health_becomes(rig, GPUS, {A: True, B: True})


@pytest.mark.parametrize("their_id", [A, "1"])
def test_a_device_that_another_plugin_offers_is_withheld(rig, their_id):
    rig.kubelet.others = {"nvidia.com/A10": [their_id]}
    rig.kubelet.start()
    (rig.kubelet.checkpoint.parent / "kubevirt-nvidia.com-A10.sock").touch()
    rig.serve()
    assert rig.plugin(GPUS).health == {A: False, B: True}
    assert f"another plugin offers {A} as nvidia.com/A10" in report(rig)[A]["reason"]
    rig.kubelet.others = {}
    health_becomes(rig, GPUS, {A: True, B: True})


def test_status_tells_the_four_states_apart(rig, host, holders):
    host.add("03:00.0", group=3)
    host.add("04:00.0", group=4)
    start(rig)
    run_pod(rig, "pod", {GPUS: [A]})
    holder = holders.hold(host.node(2))
    host.node(4).unlink()
    assert [d["state"] for d in report(rig, "status").values()] == [
        "owned",
        "held",
        "free",
        "withheld",
    ]
    table = rig.run("status").stdout
    assert "pod default/name-of-pod" in table and f"PID {holder.pid}" in table


def test_a_stored_owner_is_waited_for_without_the_checkpoint_after_a_restart(rig, host):
    start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.stop_checkpointing("{")
    replace_pod(rig, "old", "new")
    rig.kill()
    rig.serve()
    assert "belongs to another pod" in refusal(rig.plugin(GPUS).pre_start, [A], SHORT)


def test_after_an_owner_the_processes_are_looked_at_anew(rig, host, holders):
    """It opens the group by another name, so no event prompts a scan."""
    os.link(host.node(1), rig.directory / "another-name")
    start(rig, GPUS, "--rescan-interval=3600")
    run_pod(rig, "old", {GPUS: [A]})
    replace_pod(rig, "old", "new")
    call = waiting(rig, "new")
    holders.hold(host.node(2))
    health_becomes(rig, GPUS, {A: True, B: False})  # so there is a scan newer than the call
    holder = holders.hold(rig.directory / "another-name")
    host.end_pod("old")
    logged(rig, f"held by PID {holder.pid}")
    holders.release(holder)
    call.result()


def test_without_the_root_of_the_cgroups_no_owner_is_gone(rig, host):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    replace_pod(rig, "old", "new")
    (host.root / "sys/fs/cgroup").rename(rig.directory / "unmounted")
    assert "name-of-old" in refusal(plugin.pre_start, [A], SHORT)


class TestWithoutSeeingProcesses:
    """`handoffGuard: pods` goes by sysfs's `enable`."""

    def shows(self, host, count, status, control="auto"):
        for name, text in ("power/control", control), ("power/runtime_status", status):
            host.set(A, name, text)
        host.set(A, "enable", count)

    @pytest.fixture
    def plugin(self, rig, host):
        return start(rig, GPUS, "--handoff-guard=pods", "--rescan-interval=0.2")

    def test_a_device_that_is_open_is_withheld_and_waited_for(self, rig, host, plugin):
        admit(rig, "new", {GPUS: [A]})
        self.shows(host, 1, "active")
        assert "is open, by a process" in refusal(plugin.pre_start, [A], SHORT)
        health_becomes(rig, GPUS, {A: False, B: True})
        self.shows(host, 0, "suspended")
        plugin.pre_start([A])
        self.shows(host, 1, "active")
        plugin.pre_start([A])
        health_becomes(rig, GPUS, {A: True, B: True})

    @pytest.mark.parametrize("state", [(1, "suspended"), (1, "active", "on")])
    def test_a_stale_count_strands_nothing(self, rig, host, plugin, state):
        self.shows(host, *state)
        run_pod(rig, "new", {GPUS: [A]})
        assert plugin.health[A]
