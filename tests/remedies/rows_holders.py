"""The remedies for a device that a pod, a process or another plugin has."""

import os
import re
import subprocess
import threading

from deviceplugin.api import deviceplugin_pb2
from deviceplugin.sim.rig import COMMAND, until
from tests.injection.site.steps import ANY, LASTING, Step
from tests.remedies import pci, pods
from tests.remedies.pci import GPU, OTHER, declare, gpus
from tests.remedies.pods import GPUS, events_of_start
from tests.remedies.table import Trouble, doctor, output_of, row
from tests.support import admit, background, cdi_specs, health_becomes, run_pod, start

REASONS = "core.handoff.holderreasons"
OFTEN = "--rescan-interval=0.2"
THEIRS = "nvidia.com/A10"
NO_GRANT = deviceplugin_pb2.ContainerAllocateResponse()


def _serve_a_gpu(rig, **settings):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(**settings))
    return start(rig, GPUS, OFTEN)


def _withheld_until(rig, step):
    """A running `serve` withholds the GPU, and has to offer it after `step`, with no restart."""
    health_becomes(rig, GPUS, {GPU: False})

    def follow(remedy):
        step(remedy)
        health_becomes(rig, GPUS, {GPU: True})
        run_pod(rig, "vm", {GPUS: [GPU]})

    return Trouble(doctor(rig), follow)


def _pod_waits_until(rig, step):
    """A pod that has its grant cannot start, and has to start after `step`."""

    def follow(remedy):
        step(remedy)
        pods.starts(rig)

    return Trouble(events_of_start(rig), follow)


@row(
    f"{REASONS}.owned",
    problem="belongs to pod default/name-of-old",
    remedy="it is free when that pod's last process has ended",
)
def force_deleted_pod_that_lives_on(rig):
    _serve_a_gpu(rig)
    run_pod(rig, "old", {GPUS: [GPU]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [GPU]})
    return _pod_waits_until(rig, lambda _: rig.host.empty_pod("old"))


@row(
    f"{REASONS}.granted",
    problem="kubelet has granted the IOMMU group of 0000:01:00.0 to pod default/name-of-vm",
    remedy="delete that pod first",
)
def unbind_under_a_pod_that_has_yet_to_start(rig, stepped):
    plugin = _serve_a_gpu(rig)
    (grant,) = plugin.allocate([GPU])
    rig.kubelet.record("vm", "name-of-vm", GPUS, [GPU], grant)

    def delete_the_pod(_):
        rig.kubelet.delete("vm")
        rig.kubelet.forget_deleted()

    return Trouble(output_of(rig, "unbind", "--dry-run", GPU), delete_the_pod)


@row(
    f"{REASONS}.granted_elsewhere",
    problem=f"kubelet has given 0000:01:00.0 to a pod as {THEIRS}",
    remedy="it is free when that pod is gone",
)
def pod_of_another_plugin(rig):
    _serve_a_gpu(rig)
    rig.kubelet.record("theirs", "theirs", THEIRS, [GPU], NO_GRANT)
    return _withheld_until(rig, lambda _: rig.kubelet.delete("theirs"))


@row(
    f"{REASONS}.claimed_elsewhere",
    problem="pod default/theirs has the IOMMU group of 0000:01:00.0 from the DRA driver gpu.b.io",
    remedy="it is free when that pod is gone",
)
def pod_of_another_dra_driver(rig):
    rig.host.write(
        "var/run/cdi/theirs.yaml",
        "kind: gpu.b.io/claim\n"
        "devices: [{name: x, containerEdits: {deviceNodes: [{path: /dev/vfio/1}]}}]",
    )
    rig.kubelet.claims = {"theirs": ("gpu.b.io", "gpu.b.io/claim=x")}
    _serve_a_gpu(rig)
    return _withheld_until(rig, lambda _: setattr(rig.kubelet, "claims", {}))


@row(
    f"{REASONS}.other_plugin",
    problem=f"another plugin offers 0000:01:00.0 as {THEIRS}",
    remedy="stop that plugin, or exclude the device from one of the two; KubeVirt's own plugin "
    "stops once that name has `externalResourceProvider: true`",
)
def device_that_another_plugin_offers(rig):
    rig.kubelet.others = {THEIRS: [GPU]}
    _serve_a_gpu(rig)
    return _withheld_until(rig, lambda _: setattr(rig.kubelet, "others", {}))


@row(
    f"{REASONS}.held_by_processes",
    problem="is held by PID",
    remedy="it is free when that process closes it or exits",
)
def process_on_the_host(rig, holders):
    _serve_a_gpu(rig)
    process = holders.hold(rig.host.node(1))
    return _withheld_until(rig, lambda _: holders.release(process))


@row(
    f"{REASONS}.held_by_processes",
    problem="by a process that `handoffGuard: pods` cannot see",
    remedy="end that process; to see which it is, run `vfio-device-plugin status` as root on the "
    "node, or in our pod once the chart has `handoffGuard: true`",
)
def process_that_the_guard_cannot_see(rig, holders):
    _serve_a_gpu(rig, handoffGuard="pods")
    admit(rig, "vm", {GPUS: [GPU]})
    process = holders.hold(rig.host.node(1))
    rig.host.set(GPU, "enable", 2)

    def find_and_end_it(_):
        assert re.search(rf"PID\s+{process.pid}\b", output_of(rig, "status")())
        holders.release(process)
        rig.host.set(GPU, "enable", 0)

    return _pod_waits_until(rig, find_and_end_it)


@row(
    f"{REASONS}.held_by_processes",
    problem="whose open files cannot be read",
    remedy="end whatever uses it; `doctor` names any right that we lack",
)
def process_whose_files_are_hidden(rig, holders):
    rig.host.add(GPU, group=1, attributes={"enable": 1})
    declare(rig, gpus())
    # After PR_SET_DUMPABLE (4) with 0, it takes SYS_PTRACE to look into a process.
    hide = "import ctypes; ctypes.CDLL(None).prctl(4, 0); input()"
    process = holders.hold(rig.host.node(1), hide)
    rig.host.start_pod("stranger", process.pid)
    without_rights = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []

    def look():
        command = [*without_rights, *COMMAND, "doctor"]
        return subprocess.run(command, env=rig.environment, capture_output=True, text=True).stdout

    return Trouble(look, lambda _: holders.release(process))


@row(
    f"{REASONS}.being_changed",
    problem="is at work on 0000:01:00.0",
    remedy="it is free when that has ended",
)
def pod_that_meets_a_bind(rig, stepped, request):
    rig.host.add(pci.AUDIO, "10de:1aef", group=1, driver=None, pci_class="040300")
    _serve_a_gpu(rig)
    is_writing, may_write = threading.Event(), threading.Event()
    request.addfinalizer(may_write.set)
    stepped.on_write = lambda: (is_writing.set(), may_write.wait())
    bind = background(rig.run, "bind", "--yes", pci.AUDIO)
    assert is_writing.wait(20), bind.result().stderr
    admit(rig, "vm", {GPUS: [GPU]})

    def let_it_end(_):
        may_write.set()
        assert bind.result().returncode == 0

    return _pod_waits_until(rig, let_it_end)


# The gate cannot tell which pod asks, or when that pod will be gone.


@row(
    f"{REASONS}.could_not_tell",
    problem="cannot tell whether 0000:01:00.0 is free",
    remedy="try again, as kubelet does by itself; if this lasts, repair what fails or hangs on the "
    "node",
)
def checkpoint_on_a_failing_disk(sick_rig):
    _serve_a_gpu(sick_rig)
    admit(sick_rig, "vm", {GPUS: [GPU]})
    reads = Step(ANY, ANY, "read", "kubelet/device-plugins/kubelet_internal_checkpoint")
    sick_rig.injector.arm(reads, LASTING)
    return _pod_waits_until(sick_rig, lambda _: sick_rig.injector.lift())


@row(
    f"{REASONS}.not_in_checkpoint",
    problem="kubelet's checkpoint no longer gives 0000:01:00.0",
    remedy="if the pod still exists, re-create it",
)
def pod_that_the_checkpoint_has_dropped(rig):
    _serve_a_gpu(rig)
    admit(rig, "vm", {GPUS: [GPU]})
    rig.kubelet.delete("vm")
    rig.kubelet.forget_deleted()
    return Trouble(events_of_start(rig), lambda _: pods.recreate(rig, "vm"))


@row(
    f"{REASONS}.shared_in_checkpoint",
    problem="gives 0000:01:00.0 to several pods (one, two)",
    remedy="delete those pods; kubelet corrects its checkpoint when it admits the next one",
)
def two_pods_with_one_device_in_the_checkpoint(rig):
    _serve_a_gpu(rig)
    for uid in "one", "two":
        admit(rig, uid, {GPUS: [GPU]})

    def log_of_a_start():
        """Only the operator is told who the pods are."""
        earlier = len(rig.log)
        events_of_start(rig)()
        return rig.log[earlier:]

    def delete_both(_):
        pods.delete(rig, "one")
        pods.recreate(rig, "two")

    return Trouble(log_of_a_start, delete_both)


NO_CGROUP = (
    "check that kubelet has `cgroupsPerQOS: true`, that its checkpoint can be read, and that the "
    "node's /sys/fs/cgroup is mounted here; or use `handoffGuard: true`"
)


def _pod_without_a_cgroup(rig):
    _serve_a_gpu(rig, handoffGuard="pods")
    rig.kubelet.admit("vm", "vm", {GPUS: [GPU]})


@row(f"{REASONS}.no_cgroup", problem="finds no cgroup for pod vm", remedy=NO_CGROUP)
def kubelet_that_makes_no_cgroups(rig):
    _pod_without_a_cgroup(rig)
    return _pod_waits_until(rig, lambda _: rig.host.start_pod("vm"))


@row(f"{REASONS}.no_cgroup", problem="lets it have no device", remedy=NO_CGROUP)
def no_cgroups_and_the_full_guard_instead(rig):
    _pod_without_a_cgroup(rig)
    return Trouble(events_of_start(rig), lambda _: declare(rig, gpus(handoffGuard=True)))


# Kubelet asks for something that cannot be granted.

GRANT_REASONS = "core.offers.grantreasons"


def _refused_allocate(rig, asked, ask_instead):
    """Allocate refuses these IDs. After the remedy, kubelet asks for `ask_instead()`."""
    plugin = _serve_a_gpu(rig)
    requests = [asked]

    def follow(_):
        requests.append(ask_instead())
        run_pod(rig, "vm", {GPUS: requests[-1]})

    return Trouble(lambda: pods.error_of(plugin.allocate, requests[-1]), follow)


@row(
    f"{GRANT_REASONS}.unknown_id",
    problem="is not a device of a.io/gpu",
    remedy="re-create the pod, so that it gets one that is; to see those, "
    "run `vfio-device-plugin list`",
)
def request_for_an_unknown_device(rig):
    return _refused_allocate(rig, [OTHER], lambda: pci.offered(rig))


@row(f"{GRANT_REASONS}.repeated_id", problem="is repeated", remedy="ask for each device once")
def request_for_one_device_twice(rig):
    return _refused_allocate(rig, [GPU, GPU], lambda: [GPU])


RECREATE = "re-create the pod (`cdi: true` avoids this)"


def _reboot_with_another_group(rig, old, new):
    rig.kill()
    rig.host.reboot()
    rig.host.renumber(old, new)
    rig.serve()


@row(f"{GRANT_REASONS}.stale_grant", problem="kubelet replays an old grant", remedy=RECREATE)
def pod_after_its_group_was_renumbered(rig):
    _serve_a_gpu(rig, cdi=False)
    run_pod(rig, "vm", {GPUS: [GPU]})
    _reboot_with_another_group(rig, 1, 2)

    def recreate_with_cdi(_):
        declare(rig, gpus(cdi=True))
        until(lambda: cdi_specs(rig.host))
        pods.recreate(rig, "vm")
        _reboot_with_another_group(rig, 2, 3)
        pods.starts(rig)

    return Trouble(events_of_start(rig), recreate_with_cdi)
