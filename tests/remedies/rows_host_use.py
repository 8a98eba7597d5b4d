"""The remedies for a PCI device that the host uses, or may use, so that a command leaves it."""

import os

from deviceplugin.api import deviceplugin_pb2
from tests.remedies import pci
from tests.remedies.pci import CARD, GPU, OTHER, VMD, declare, gpus, refusal_of_prepare
from tests.remedies.table import Trouble, commands_in_remedy, output_of, row
from tests.support import resource

FACTS = "core.state.hostfacts.HostFacts"
NEEDS, KEEPS = f"{FACTS}.why_host_needs", f"{FACTS}.why_host_keeps"
END_THEN_BIND = (
    "end that first, then run `vfio-device-plugin bind ...`; with `--force`, that takes it as it is"
)
BIND_FOR_GOOD = "if it can spare that for good, run `vfio-device-plugin bind ...`"
FORCE_IF_IT_LASTS = (
    "if that lasts, and you know that the host can spare it, "
    "run `vfio-device-plugin bind --force ...`"
)
STARTING = {"nvme/nvme0/state": "connecting"}


def _drive(rig, attributes):
    serial = {"nvme/nvme0/serial": "S1"}
    pci.add_drive(rig.host, OTHER, group=2, attributes=attributes | serial)
    declare(rig, resource("a.io/disk", {"address": OTHER}, prepare=True, reclaimPolicy="reuse"))


def _drive_behind_vmd(rig, attributes):
    pci.add_vmd(rig.host, attributes=attributes)
    declare(rig, resource("a.io/vmd", {"address": VMD}, prepare=True, reclaimPolicy="reuse"))


def _mounted(rig):
    rig.host.write("proc/1/mountinfo", pci.MOUNTED)

    def unmount_and_bind(remedy):
        rig.host.write("proc/1/mountinfo", "")
        commands_in_remedy(rig)(remedy)

    return refusal_of_prepare(rig, unmount_and_bind, offers=1)


@row(NEEDS, problem="is mounted at /data", remedy=END_THEN_BIND)
def mounted_drive(rig, stepped):
    _drive(rig, pci.DISK)
    return _mounted(rig)


@row(NEEDS, problem="is mounted at /data", remedy=END_THEN_BIND)
def mounted_drive_behind_vmd(rig, stepped):
    _drive_behind_vmd(rig, pci.DISK)
    return _mounted(rig)


@row(NEEDS, problem="is mounted at /data", remedy=END_THEN_BIND)
def mounted_drive_taken_by_force(rig, stepped):
    _drive(rig, pci.DISK)
    rig.host.write("proc/1/mountinfo", pci.MOUNTED)
    run_commands = commands_in_remedy(rig)
    return refusal_of_prepare(
        rig, lambda remedy: run_commands(remedy.replace(" bind ", " bind --force ")), offers=1
    )


def _once_mounted(rig):
    rig.host.write("proc/1/mountinfo", pci.MOUNTED)
    output_of(rig, "prepare")()
    rig.host.write("proc/1/mountinfo", "")
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=1)


@row(KEEPS, problem="the host has been seen to use", remedy=BIND_FOR_GOOD)
def drive_that_was_once_mounted(rig, stepped):
    _drive(rig, pci.DISK)
    return _once_mounted(rig)


@row(KEEPS, problem="the host has been seen to use", remedy=BIND_FOR_GOOD)
def drive_behind_vmd_that_was_once_mounted(rig, stepped):
    _drive_behind_vmd(rig, pci.DISK)
    return _once_mounted(rig)


@row(NEEDS, problem="its driver is still starting it", remedy=FORCE_IF_IT_LASTS)
def drive_that_never_finishes_starting(rig, stepped):
    _drive(rig, STARTING)
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=1)


@row(NEEDS, problem="its driver is still starting it", remedy=FORCE_IF_IT_LASTS)
def drive_behind_vmd_that_never_finishes_starting(rig, stepped):
    _drive_behind_vmd(rig, STARTING)
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=1)


def _refusal_of_bind(rig, address, step):
    """A refusal of `bind`, after whose remedy `bind` puts the device on VFIO."""

    def follow(remedy):
        step(remedy)
        pci.succeed(rig, "bind", address)
        assert rig.host.driver(address) == "vfio-pci"

    return Trouble(output_of(rig, "bind", "--dry-run", address), follow)


REMOVE_OR_FORCE = "remove them first, or run `vfio-device-plugin bind --force 0000:03:00.0`"


def _card_with_an_mdev(rig):
    rig.host.add(CARD, group=3, driver="vendor")
    rig.host.add_mdev(pci.MDEV, CARD, "mtty-1", "MTTY-1", group=9)


@row(NEEDS, problem="has mediated devices", remedy=REMOVE_OR_FORCE)
def bind_of_a_card_with_an_mdev(rig, stepped):
    _card_with_an_mdev(rig)
    return _refusal_of_bind(rig, CARD, lambda _: rig.host.remove(pci.MDEV))


@row(NEEDS, problem="has mediated devices", remedy=REMOVE_OR_FORCE)
def forced_bind_of_a_card_with_an_mdev(rig, stepped):
    _card_with_an_mdev(rig)
    return _refusal_of_bind(rig, CARD, commands_in_remedy(rig))


@row(
    NEEDS,
    problem="is a VF for vGPUs",
    remedy="give it a vGPU profile with `prepare.create` instead",
)
def bind_of_a_vf_for_vgpus(rig, stepped):
    pci.add_l40s(rig.host)
    stepped.set_vgpu_vfs(CARD, 4)

    def create(_):
        declare(rig, pci.made_on_card({"vgpuType": "NVIDIA L40S-24Q"}, 1))
        pci.succeed(rig, "prepare")

    return pci.wrong_command(rig, ["bind", stepped.vfs(CARD)[0]], create, offers=1)


@row(
    f"{FACTS}._why_held_through_driver",
    problem="is in use through amdgpu by PID",
    remedy="end that first",
)
def gpu_that_a_program_has_open(rig, stepped, holders):
    rig.host.add(GPU, group=1, driver="amdgpu", attributes={"drm/renderD128/dev": "226:128"})
    rig.host.write("dev/dri/renderD128", "")
    program = holders.hold(rig.host.root / "dev/dri/renderD128")
    declare(rig, gpus(prepare=True))
    return refusal_of_prepare(rig, lambda _: holders.release(program), offers=1)


@row(
    f"{FACTS}._why_held_through_driver",
    problem="to pod default/trainer, through another plugin",
    remedy="delete that pod first",
)
def gpu_that_a_container_has_on_its_host_driver(rig, stepped):
    rig.host.add(GPU, group=1, driver="amdgpu")
    rig.kubelet.start()
    grant = deviceplugin_pb2.ContainerAllocateResponse(devices=[{"host_path": "/dev/kfd"}])
    rig.kubelet.record("trainer", "trainer", "amd.com/gpu", [GPU], grant)
    declare(rig, gpus(prepare=True))
    return refusal_of_prepare(rig, lambda _: rig.kubelet.delete("trainer"), offers=1)


KUBELET_REMEDY = "core.state.hostfacts.UsageScan.kubelet_remedy"
SILENT_KUBELET = "kubelet does not say which devices its pods have"


def _kubelet_that_does_not_tell(rig):
    """Kubelet's socket is there, but neither its checkpoint nor its PodResources is."""
    rig.host.add(GPU, group=1)
    rig.host.write(rig.kubelet.directory / "device-plugins/kubelet.sock", "")


@row(KUBELET_REMEDY, problem=SILENT_KUBELET, remedy="check that kubelet runs, and see its log")
def unbind_while_kubelet_is_down(rig, stepped, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    _kubelet_that_does_not_tell(rig)

    def start_kubelet(_):
        rig.kubelet.start()
        pci.succeed(rig, "unbind", GPU)

    return Trouble(output_of(rig, "unbind", "--dry-run", GPU), start_kubelet)


@row(KUBELET_REMEDY, problem=SILENT_KUBELET, remedy="run as root")
def unbind_by_a_user(rig, stepped, monkeypatch):
    """The tests may run as root, to whom no file is closed. So kubelet's only appear for root."""
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    _kubelet_that_does_not_tell(rig)

    def become_root(_):
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        rig.kubelet.start()
        pci.succeed(rig, "unbind", GPU)

    return Trouble(output_of(rig, "unbind", "--dry-run", GPU), become_root)
