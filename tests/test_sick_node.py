"""What the gate is told on a sick node is known, or else it is unknown and new pods wait."""

import fcntl
import os
import resource as limits
import signal
import subprocess
import time

import grpc
import pytest

from deviceplugin.sim.rig import COMMAND, until
from tests.injection.site.steps import ANY, HANG, LASTING, Step
from tests.nvme import plug
from tests.support import (
    GPUS,
    admit,
    background,
    findings,
    free_address,
    get,
    health_becomes,
    logged,
    refusal,
    report,
    run_pod,
    start,
)
from tests.tenants import DRIVES, Tenants, declare

A, B, C = (f"0000:0{n}:00.0" for n in (1, 2, 3))
OFTEN = "--rescan-interval=0.2"
BOOT_COPY = "var/run/vfio-device-plugin"


@pytest.fixture
def rig(sick_rig):
    return sick_rig


@pytest.fixture
def gpus(host):
    for group, address in enumerate([A, B, C], 1):
        host.add(address, group=group)


def spoil(rig, kind, path, mode=LASTING):
    rig.injector.arm(Step(ANY, ANY, kind, path), mode)


def restart(rig, name=GPUS):
    rig.kill()
    rig.serve(OFTEN)
    return rig.plugin(name)


def give_to_another_driver(rig, group):
    spec = "kind: gpu.b.io/claim\ndevices: [{name: x, containerEdits: {deviceNodes: [{path: %s}]}}]"
    rig.host.write("var/run/cdi/theirs.yaml", spec % f"/dev/vfio/{group}")
    rig.kubelet.claims = {"theirs": ("gpu.b.io", "gpu.b.io/claim=x")}


@pytest.mark.parametrize("has_boot_copy", [True, False])
def test_no_new_pod_passes_on_a_full_disk_however_often_serve_restarts(rig, gpus, has_boot_copy):
    if not has_boot_copy:
        rig.host.write(BOOT_COPY, "a file, in which nothing can be made")
    start(rig)
    run_pod(rig, "owner", {GPUS: [B]})
    spoil(rig, "write", "state/state.json.copy")
    admit(rig, "new", {GPUS: [A]})
    for _ in range(3):
        assert "No space left" in refusal(rig.plugin(GPUS).pre_start, [A])
        restart(rig).pre_start([B])
    rig.injector.lift()
    rig.plugin(GPUS).pre_start([A])
    rig.kubelet.delete("new")
    admit(rig, "next", {GPUS: [A]})
    assert "name-of-new" in refusal(restart(rig).pre_start, [A], 2)


def test_a_fault_outlasts_a_restart_on_a_full_disk(rig, host, gpus):
    start(rig, GPUS, OFTEN)
    spoil(rig, "write", "state/state.json.copy")
    host.set(A, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    health_becomes(rig, GPUS, {A: False, B: True, C: True})
    assert restart(rig).health == {A: False, B: True, C: True}


def test_a_state_file_that_fails_to_be_read_is_not_left_behind_its_copy(rig, gpus):
    plugin = start(rig)
    spoil(rig, "read", "state/state.json")
    admit(rig, "new", {GPUS: [A]})
    assert "Input/output error" in refusal(plugin.pre_start, [A])


def test_a_state_disk_that_hangs_stops_only_new_pods(rig, host, gpus):
    plugin = start(rig)
    run_pod(rig, "owner", {GPUS: [B]})
    spoil(rig, "write", "state/state.json.copy", HANG)
    admit(rig, "new", {GPUS: [A]})
    assert "no answer within 5 s" in refusal(plugin.pre_start, [A])
    plugin.pre_start([B])
    host.remove(C)
    health_becomes(rig, GPUS, {A: True, B: True, C: False})
    assert len(rig.injector.hung) == 1
    rig.process.send_signal(signal.SIGTERM)
    assert rig.process.wait(20) == 0


def test_an_owner_restarts_while_the_stored_owners_are_unreadable(rig, gpus):
    start(rig)
    run_pod(rig, "owner", {GPUS: [B]})
    rig.kill()
    for name in "state.json", "state.json.copy":
        (rig.state_dir / name).write_text("{")
    (plugin := restart(rig)).pre_start([B])
    admit(rig, "new", {GPUS: [A]})
    assert "cannot read the state file" in refusal(plugin.pre_start, [A])


def test_new_pods_wait_while_there_may_be_a_new_quarantine(rig, gpus):
    assert rig.run("quarantine", C, "--reason=fan").returncode == 0
    plugin = start(rig, GPUS, OFTEN)
    run_pod(rig, "owner", {GPUS: [B]})
    good = (rig.state_dir / "quarantine.json").read_text()
    for name in "quarantine.json.copy", "quarantine.json":
        (rig.state_dir / name).write_text("{")
    logged(rig, "repair it")
    admit(rig, "new", {GPUS: [A]})
    until(lambda: "cannot read the state file" in refusal(plugin.pre_start, [A], 2))
    plugin.pre_start([B])
    (rig.state_dir / "quarantine.json").write_text(good)
    plugin.pre_start([A])


@pytest.fixture
def free_drive(rig, host, drives):
    plug(host, A, drives("S1"), group=1, port="00:01.0")
    declare(rig)
    start(rig, DRIVES, OFTEN)
    assert rig.run("release", A, "--keep-data", "-y").returncode == 0
    health_becomes(rig, DRIVES, {A: True})


def test_a_drives_owner_restarts_while_its_record_is_unreadable(rig, free_drive):
    Tenants(rig).run("team-a")
    rig.kill()
    for file in rig.state_dir.glob("retained-data.json*"):
        file.write_text("{")
    plugin = restart(rig, DRIVES)
    assert plugin.health == {A: False}
    plugin.pre_start([A])


def test_a_use_by_the_host_is_remembered_until_it_can_be_stored(rig, host, free_drive):
    host.bind(A, "nvme")
    for name, text in {"dev": "259:0", "size": 1}.items():
        host.set(A, f"nvme/nvme0/nvme0n1/{name}", text)
    health_becomes(rig, DRIVES, {A: False})
    spoil(rig, "write", "state/retained-data.json.copy")
    host.write("proc/1/mountinfo", "1 0 259:0 / /mnt rw - ext4 /dev/nvme0n1 rw")
    logged(rig, "cannot write")
    host.write("proc/1/mountinfo", "")
    host.bind(A, "vfio-pci")
    logged(rig, "is mounted at /mnt")
    rig.injector.lift()
    until(lambda: report(rig, "status")[A]["dataState"] == "unknown")


def test_a_scan_of_the_processes_that_hangs_stops_only_new_pods(rig, host, gpus, holders):
    start(rig)
    run_pod(rig, "owner", {GPUS: [B]})
    # On a simulated host, the scan reads this file to learn the pod of a holder.
    spoil(rig, "read", "sys/fs/cgroup/kubepods/burstable/podowner/container/cgroup.procs", HANG)
    holders.hold(host.node(3))
    plugin = restart(rig)
    admit(rig, "new", {GPUS: [A]})
    waiting = background(plugin.pre_start, [A], 60)
    plugin.pre_start([B])
    logged(rig, "waits: cannot tell whether")
    assert not waiting.done()
    rig.injector.lift()
    waiting.result()


@pytest.mark.parametrize("mode", [LASTING, HANG])
def test_kubelet_gets_advice_while_a_departing_pods_cgroup_cannot_be_read(rig, host, gpus, mode):
    plugin = start(rig)
    run_pod(rig, "old", {GPUS: [A]})
    spoil(rig, "read", "sys/fs/cgroup/kubepods/burstable/podold/cgroup.events", mode)
    rig.kubelet.delete("old")
    assert plugin.prefer(1, [A, B, C]) == [B]


def test_a_slow_kubelet_is_waited_for(rig, gpus):
    plugin = start(rig)
    for pod, device in ("ours", A), ("other", B):
        admit(rig, pod, {GPUS: [device]})
    rig.kubelet.before_listing = lambda context: time.sleep(0.8)
    give_to_another_driver(rig, group=1)
    assert "from the DRA driver gpu.b.io" in refusal(plugin.pre_start, [A], 6)
    plugin.pre_start([B])


def test_a_kubelet_that_limits_the_rate_is_asked_again(rig, gpus):
    plugin, refusals = start(rig), iter(range(3))

    def limit(context):
        if next(refusals, None) is not None:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")

    rig.kubelet.before_listing = limit
    run_pod(rig, "pod", {GPUS: [A]})
    assert plugin.health[A] and "waits" not in rig.log and next(refusals, None) is None


@pytest.mark.parametrize("mode", [LASTING, HANG])
def test_with_no_answer_from_kubelet_new_pods_wait_and_owners_restart(rig, gpus, mode):
    plugin = start(rig)
    run_pod(rig, "owner", {GPUS: [B]})
    spoil(rig, "call", "List", mode)
    admit(rig, "new", {GPUS: [A]})
    waiting = background(plugin.pre_start, [A], 60)
    logged(rig, "waits: cannot tell which devices other pods have")
    plugin.pre_start([B])
    assert not waiting.done()
    rig.injector.lift()
    waiting.result()
    assert report(rig, "status")[A]["pod"]["name"] == "default/name-of-new"


def test_nor_is_a_device_unbound_then(rig, gpus):
    rig.kubelet.start()
    give_to_another_driver(rig, group=1)
    spoil(rig, "call", "List")
    assert "PodResources API does not answer" in rig.run("unbind", "--yes", A).stderr
    assert any("PodResources API does not answer" in each for each in findings(rig))
    assert not rig.kernel.writes


def test_another_drivers_spec_that_cannot_be_read_may_name_any_device(rig, gpus):
    plugin = start(rig)
    admit(rig, "ours", {GPUS: [A]})
    spoil(rig, "read", "var/run/cdi/theirs.yaml")
    give_to_another_driver(rig, group=1)
    assert "theirs.yaml: Input/output error" in refusal(plugin.pre_start, [A], 2)


def test_no_pod_passes_unnamed_because_a_read_of_the_checkpoint_has_failed(rig, gpus):
    start(rig)
    admit(rig, "new", {GPUS: [A]})
    plugin = restart(rig)
    spoil(rig, "read", "kubelet/device-plugins/kubelet_internal_checkpoint")
    assert "Input/output error" in refusal(plugin.pre_start, [A])


@pytest.mark.parametrize(
    "limit", [limits.RLIMIT_NPROC, limits.RLIMIT_NOFILE], ids=["threads", "fds"]
)
def test_it_registers_again_once_a_shortage_has_ended(rig, gpus, limit):
    # The kernel lets root have any number of threads.
    as_nobody = [
        "setpriv",
        "--reuid=65534",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
    ]
    rig.directory.chmod(0o755)
    rig.kubelet.start()
    rig.serve(OFTEN, command=[*(as_nobody if os.getuid() == 0 else []), *COMMAND])
    plugin = rig.plugin(GPUS)

    def set_limit(soft):
        option = "--nproc" if limit == limits.RLIMIT_NPROC else "--nofile"
        command = ["prlimit", f"--pid={rig.process.pid}", f"{option}={soft}:"]
        as_same_user = ["setpriv", "--reuid=65534"] if os.getuid() == 0 else []
        subprocess.run([*as_same_user, *command], check=True)

    set_limit(1)
    if limit == limits.RLIMIT_NPROC:  # it keeps a few threads, so ask for more than that at once
        for _ in range(32):
            background(plugin.pre_start, [C])
    logged(rig, "cannot look at the host just now")
    rig.kubelet.stop()
    rig.kubelet.start()
    logged(rig, "will register again")
    set_limit("unlimited" if (usual := limits.getrlimit(limit)[0]) < 0 else usual)
    health_becomes(rig, GPUS, {A: True, B: True, C: True})
    run_pod(rig, "pod", {GPUS: [A]})


def test_the_liveness_probe_fails_only_where_it_is_we_who_cannot_register(rig, gpus):
    with type(rig)() as without_kubelet:
        without_kubelet.host.add(A, group=1)
        without_kubelet.kubelet.start()
        without_kubelet.serve(f"--metrics-address={(alone := free_address())}")
        without_kubelet.plugin(GPUS)
        without_kubelet.kubelet.stop()

        spoil(rig, "call", "Register")
        rig.kubelet.start()
        rig.serve(f"--metrics-address={(metrics := free_address())}")
        logged(rig, "Register failed")
        until(lambda: get(metrics, "/healthz")[0] == 503, 60, pause=0.2)
        assert f"cannot register {GPUS}" in get(metrics, "/healthz")[1]
        assert (get(alone, "/healthz")[0], get(alone, "/readyz")[0]) == (200, 503)
    rig.injector.lift()
    until(lambda: get(metrics, "/healthz")[0] == 200)


@pytest.mark.parametrize("is_read_in_the_end", [True, False])
def test_a_log_that_nobody_reads_stops_nothing(rig, gpus, is_read_in_the_end):
    rig.kubelet.start()
    command = [*COMMAND, "serve", f"--metrics-address={(metrics := free_address())}"]
    rig.process = subprocess.Popen(command, env=rig.environment, stderr=subprocess.PIPE)
    with rig.process.stderr as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        plugin = rig.plugin(GPUS)
        while "vfio_dp_log_lines_dropped_total 0" in get(metrics, "/metrics")[1]:
            for _ in range(1000):
                refusal(plugin.allocate, ["unknown"])
        assert "vfio_dp_log_lines_dropped_total" in get(metrics, "/metrics")[1]
        run_pod(rig, "pod", {GPUS: [A]})
        if is_read_in_the_end:
            assert any(b"lines of this log were dropped" in line for line in log)
        rig.process.send_signal(signal.SIGTERM)
        assert rig.process.wait(20) == 0
