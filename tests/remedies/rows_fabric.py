"""The remedies for Fabric Manager and for NVLink partitions, on the stand-in for both."""

import grpc

from deviceplugin.sim.rig import until
from tests.fabric import manager
from tests.fabric.server import MODULES, NAME, WHOLE_BOARD
from tests.remedies.table import Trouble, doctor, row

REASONS = "core.fabric.fabricreasons"
PAIR, NEXT_PAIR, SINGLE = 3, 4, 7


def _after_which_a_vm_runs(server, step):
    """A trouble that `doctor` shows on a running node, and that `step` ends."""

    def follow(_remedy):
        step()
        until(lambda: len(server.offered) == len(MODULES))
        server.run("next", WHOLE_BOARD)

    return Trouble(doctor(server.rig), follow)


def _sick_manager(server, verb, answer):
    server.manager.answers[verb] = answer
    server.start()

    def mend_and_restart():
        server.manager.answers.clear()
        server.manager.start()

    return _after_which_a_vm_runs(server, mend_and_restart)


def _allocation(server, gpus):
    """A `look` at what a pod is told by Allocate."""

    def look():
        try:
            server.rig.plugin(NAME).allocate(gpus)
        except grpc.RpcError as error:
            return error.details()
        return "granted"

    return look


@row(
    f"{REASONS}.no_library",
    problem="cannot load Fabric Manager's library /usr/lib/x86_64-linux-gnu/libnvfm.so",
    remedy="install it on the node, or give its path as `fabric.library`",
)
def library_of_fabric_manager_is_elsewhere(server):
    server.library.unlink()
    server.install_library(server.host.root / "opt/nvidia/libnvfm.so.1")
    server.start()
    fabric = {"modules": MODULES, "library": "/opt/nvidia/libnvfm.so.1"}
    return _after_which_a_vm_runs(server, lambda: server.edit(fabric=fabric))


@row(
    f"{REASONS}.not_listening",
    problem="Fabric Manager does not listen on /run/nvidia-fabricmanager/socket",
    remedy="start it, with `FM_CMD_UNIX_SOCKET_PATH=/run/nvidia-fabricmanager/socket` in its "
    "fabricmanager.cfg",
)
def fabric_manager_is_not_running(server):
    server.manager.stop()
    server.start()
    return _after_which_a_vm_runs(server, server.manager.start)


@row(
    f"{REASONS}.wrong_mode",
    problem="is not in the mode for shared NVSwitches",
    remedy="set `FABRIC_MODE=1` in its fabricmanager.cfg, and restart it",
)
def fabric_manager_is_in_its_default_mode(server):
    return _sick_manager(server, "list", manager.NOT_SUPPORTED)


@row(
    f"{REASONS}.still_starting",
    problem="Fabric Manager is still starting",
    remedy="if that lasts, set `FABRIC_MODE_RESTART=0` in its fabricmanager.cfg, and restart it",
)
def fabric_manager_waits_to_be_told_what_is_active(server):
    return _sick_manager(server, "list", manager.STARTING)


@row(
    f"{REASONS}.misbehaves",
    problem="Fabric Manager or its library has answered with the error -6",
    remedy="mend what its log says, and check that the library is of the same version",
)
def library_of_another_version(server):
    return _sick_manager(server, "list", manager.VERSION_MISMATCH)


@row(
    f"{REASONS}.not_asked_yet",
    problem="Fabric Manager has yet to list its NVLink partitions",
    remedy="wait a few seconds",
)
def pod_right_after_the_key_was_added(server):
    server.start(fabric=False)
    server.manager.lock.acquire()  # it is slow to answer
    server.edit()
    look = _allocation(server, server.gpus(PAIR))
    return Trouble(look, lambda _: server.manager.lock.release())


@row(
    f"{REASONS}.change_failed",
    problem="Fabric Manager could not deactivate partition 3",
    remedy="mend what its log says; it is tried again by itself",
)
def partition_that_stays_active(server):
    server.manager.active = {PAIR}
    server.manager.answers["deactivate"] = manager.LINK_FAILED
    server.start()
    return _after_which_a_vm_runs(server, server.manager.answers.clear)


@row(
    f"{REASONS}.no_module_id",
    problem="0000:11:00.0 has no module ID of its own",
    remedy="give it the one that `nvidia-smi -q` shows, under `fabric.modules`",
)
def gpu_that_is_missing_from_modules(server):
    server.start(fabric={"modules": dict(list(MODULES.items())[1:])})
    return _after_which_a_vm_runs(server, server.edit)


@row(
    f"{REASONS}.in_no_partition",
    problem="Fabric Manager lists no partition that 0000:13:00.0 (module 1) could start in",
    remedy="it leaves out those of a GPU that has failed, so mend what its log says",
)
def gpu_that_fabric_manager_has_given_up(server):
    whole = server.manager.partitions
    server.manager.partitions = {i: modules for i, modules in whole.items() if 1 not in modules}
    server.start()
    return _after_which_a_vm_runs(server, lambda: setattr(server.manager, "partitions", whole))


@row(
    f"{REASONS}.active_with_others",
    problem="not all of its GPUs are served with `fabric`",
    remedy="have whoever activated it deactivate it, or serve all of its GPUs with `fabric`",
)
def partition_that_somebody_else_has_activated(server):
    server.manager.active = {PAIR}
    server.start(exclude=[{"address": server.gpus(SINGLE)}])
    return _after_which_a_vm_runs(server, server.edit)


@row(
    f"{REASONS}.no_partition",
    problem="are no NVLink partition",
    remedy="GPUs is free; make the pod anew, with as many GPUs as a free partition has",
)
def pod_with_three_gpus(server):
    server.start()
    plugin = server.rig.plugin(NAME)
    gpus = plugin.prefer(3, MODULES)

    def ask_for_four(_remedy):
        gpus[:] = plugin.prefer(4, MODULES)

    return Trouble(_allocation(server, gpus), ask_for_four)


@row(
    f"{REASONS}.no_partition_at_gate",
    problem="since they are no partition",
    remedy="make the pod anew; a claim for N GPUs needs the constraint "
    "`matchAttribute: vfio.local/partitionN`",
)
def claim_without_the_constraint(server):
    server.start("dra")
    pods = ["loose"]
    server.admit("loose", [*server.gpus(SINGLE), server.gpus(NEXT_PAIR)[0]])

    def choose_as_the_scheduler_would(_remedy):
        server.end("loose")
        first, *_ = devices = list(until(lambda: server.api.devices).values())
        alike = [each for each in devices if each["partition2"] == first["partition2"]]
        server.admit("matched", [each["address"]["string"] for each in alike])
        server.passes("matched", [])
        pods.append("matched")

    return Trouble(lambda: server.refusal(pods[-1], []), choose_as_the_scheduler_would)


@row(
    f"{REASONS}.still_linked",
    problem="may still be in an active NVLink partition",
    remedy="that is deactivated once no pod has any of its GPUs, if we can reach Fabric Manager; "
    "in the chart, that takes `fabric` on a resource, or `fabric.keep: true`",
)
def key_was_removed_with_its_mounts(server):
    server.start()
    server.run("old", PAIR)
    server.edit(fabric=False)
    server.serve("--fabric-root=/nothing-is-mounted-here")
    server.end("old")
    server.admit("new", gpus := server.gpus(SINGLE))

    def mount_them_again(_remedy):
        server.serve()
        server.passes("new", gpus)

    return Trouble(lambda: server.refusal("new", gpus), mount_them_again)


@row(
    f"{REASONS}.not_linked",
    problem="is in no active NVLink partition",
    remedy="restart the VM when it suits, which activates one",
)
def fabric_manager_has_restarted_under_a_vm(server):
    server.start()
    server.run("old", PAIR)
    server.manager.start()
    return _after_which_a_vm_runs(server, lambda: server.end("old"))


@row(
    f"{REASONS}.links_two_pods",
    problem="links the GPUs of several pods",
    remedy="stop all of those VMs, and then start them again",
)
def vms_from_before_the_key_share_a_partition(server):
    server.manager.active = {WHOLE_BOARD}
    server.start(fabric=False)
    pods = {"one": PAIR, "two": NEXT_PAIR}
    for pod, partition in pods.items():
        server.run(pod, partition)
    server.edit()

    def stop_and_start(_remedy):
        for pod in pods:
            server.end(pod)
        for pod, partition in pods.items():
            server.run(f"{pod}-again", partition)
        assert server.manager.active == set(pods.values())

    return Trouble(doctor(server.rig), stop_and_start)
