"""The remedies for a `serve` that cannot start, and for one at which new pods have to wait."""

import socket
import subprocess
import sys

from deviceplugin.sim.rig import until
from tests.injection.site.steps import ANY, LASTING, Step
from tests.remedies.pci import GPU, OTHER, declare, gpus
from tests.remedies.sick import new_pod
from tests.remedies.table import Trouble, row
from tests.support import GPUS, free_address, get, logged, start, watching


def _failed_start(rig, options, step):
    """A `serve` with these options has ended. `step()` returns the options for the next one."""
    rig.serve(*options)
    assert rig.process.wait(20) == 1
    logs = [rig.log]

    def follow(_):
        rig.serve(*step())
        assert rig.plugin(GPUS).health == {GPU: True}
        logs.append(rig.log.removeprefix(logs[0]))

    return Trouble(lambda: logs[-1], follow)


@row(
    "daemon._check_socket_room",
    problem="would be past Linux's 107 bytes",
    remedy="give --kubelet-dir a shorter path to kubelet's directory, such as a symbolic link",
)
def kubelet_directory_with_a_long_path(rig):
    rig.host.add(GPU, group=1)
    rig.kubelet.start()
    long_path, short_path = rig.directory / ("k" * 80), rig.directory / "k"
    long_path.symlink_to(rig.kubelet.directory)

    def link():
        short_path.symlink_to(long_path)
        return [f"--kubelet-dir={short_path}"]

    return _failed_start(rig, [f"--kubelet-dir={long_path}"], link)


@row(
    "metrics.http.serving",
    problem="(Address already in use)",
    remedy="choose another --metrics-address",
)
def metrics_port_that_is_taken(rig):
    rig.host.add(GPU, group=1)
    rig.kubelet.start()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        other = free_address()
        options = [f"--metrics-address=127.0.0.1:{taken.getsockname()[1]}"]
        trouble = _failed_start(rig, options, lambda: [f"--metrics-address={other}"])

    def follow(remedy):
        trouble.follow(remedy)
        assert get(other, "/healthz")[0] == 200

    return Trouble(trouble.look, follow)


@row(
    "node.hardware.HardwareWatch.lock_instance",
    problem="another instance is already running",
    remedy="stop it first",
)
def second_serve(rig, request):
    rig.host.add(GPU, group=1)
    start(rig)
    first = rig.process
    request.addfinalizer(first.wait)
    request.addfinalizer(first.kill)

    def stop_the_first():
        first.terminate()
        first.wait()
        until(lambda: rig.kubelet.health(GPUS) is None)
        return []

    return _failed_start(rig, [], stop_the_first)


def _serving(rig):
    rig.host.add(GPU, group=1)
    rig.host.add(OTHER, group=2)
    start(rig)


@row(
    "node.hardware.HardwareWatch._read_or_fail",
    problem="cannot tell what has become of the devices",
    remedy="free some memory or open files if those are short, or mend what `dmesg` names; "
    "no restart is needed",
)
def bus_that_cannot_be_listed(sick_rig):
    rig = sick_rig
    _serving(rig)
    trouble = new_pod(rig, lambda _: rig.injector.lift())
    rig.injector.arm(Step(ANY, ANY, "list", "sys/bus/pci/devices"), LASTING)
    rig.host.add("0000:03:00.0", group=3)
    logged(rig, "the last known state stands")
    return trouble


@row(
    "look.kubeletfacts._no_answer",
    problem="PodResources API does not answer",
    remedy="start kubelet, or restart it if it hangs; the plugin needs no restart",
)
def kubelet_that_does_not_answer(sick_rig):
    rig = sick_rig
    _serving(rig)
    rig.injector.arm(Step(ANY, ANY, "call", "List"), LASTING)

    def restart_kubelet(_):
        rig.kubelet.stop()
        rig.injector.lift()
        rig.kubelet.start()
        until(lambda: rig.kubelet.registrations.count(GPUS) == 2)

    return new_pod(rig, restart_kubelet)


def _give_to_another_driver(rig):
    """Another DRA driver has given the second card to a pod."""
    device = "{name: x, containerEdits: {deviceNodes: [{path: /dev/vfio/2}]}}"
    rig.host.write("var/run/cdi/theirs.yaml", f"kind: gpu.b.io/claim\ndevices: [{device}]")
    rig.kubelet.claims = {"theirs": ("gpu.b.io", "gpu.b.io/claim=x")}


@row(
    "look.kubeletfacts._failed_read",
    problem="theirs.yaml: Input/output error",
    remedy="mend the disk that has that file; no restart is needed",
)
def spec_of_another_driver_that_fails_to_be_read(sick_rig):
    rig = sick_rig
    _serving(rig)
    rig.injector.arm(Step(ANY, ANY, "read", "var/run/cdi/theirs.yaml"), LASTING)
    _give_to_another_driver(rig)
    return new_pod(rig, lambda _: rig.injector.lift())


@row(
    "look.kubeletfacts._no_socket",
    problem="pod-resources/kubelet.sock is missing",
    remedy="start kubelet, or say where its directory is with --kubelet-dir (`kubeletDir` in the "
    "chart)",
)
def kubelet_directory_without_pod_resources(rig):
    """As on k0s or MicroK8s, where only device-plugins/ is in the usual directory."""
    rig.host.add(GPU, group=1)
    rig.host.add(OTHER, group=2)
    _give_to_another_driver(rig)
    usual = rig.directory / "usual"
    usual.mkdir()
    (usual / "device-plugins").symlink_to(rig.kubelet.checkpoint.parent)
    start(rig, GPUS, f"--kubelet-dir={usual}")

    def say_where(_):
        rig.kill()
        rig.serve(f"--kubelet-dir={rig.kubelet.directory}")

    return new_pod(rig, say_where)


_WITHOUT_EPOLL = """
import errno, runpy, selectors

def out_of_descriptors():
    raise OSError(errno.ENFILE, "Too many open files in system")

selectors.EpollSelector._selector_cls = staticmethod(out_of_descriptors)
runpy.run_module("deviceplugin", run_name="__main__")
"""


@row(
    "provision.prepare.watch.run", problem="the watch for events has ended", remedy="start it again"
)
def prepare_whose_watch_has_ended(rig, stepped):
    """The first process finds the node out of descriptors just as it begins to watch."""
    rig.host.add(GPU, group=1, driver="nouveau")
    declare(rig, gpus())
    arguments = ["prepare", "--watch", "--rescan-interval=0.2"]
    first = subprocess.run(
        [sys.executable, "-c", _WITHOUT_EPOLL, *arguments],
        env=rig.environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert first.returncode == 1
    logs = [first.stderr]

    def start_it_again(_):
        with watching(rig):
            declare(rig, gpus(prepare=True))
            until(lambda: rig.host.driver(GPU) == "vfio-pci")
        logs.append(rig.log)

    return Trouble(lambda: logs[-1], start_it_again)
