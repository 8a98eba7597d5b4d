"""The remedies for a device that hides the very value by which a selector asks for it."""

from tests import nvme
from tests.remedies import pci
from tests.remedies.pci import CARD, OTHER, declare, mended_by
from tests.remedies.table import doctor, row
from tests.remedies.vfiokernel import VfioKernel
from tests.support import resource

WORDED_IN = (
    "core.devices.devicereasons.unidentified",
    "core.devices.devicereasons._remedy_for_unread_serial",
)


def _drive(selector, **settings):
    return resource("a.io/disk", selector, reclaimPolicy="reuse", **settings)


@row(
    *WORDED_IN,
    problem="since its serial is not known",
    remedy="run `vfio-device-plugin selftest 0000:02:00.0` or `prepare`, which read it",
)
def drive_on_vfio(rig, stepped, drives, monkeypatch):
    VfioKernel(rig.host, monkeypatch)
    nvme.plug(rig.host, OTHER, drives("S1"), group=2)
    declare(rig, _drive({"serial": "S1"}))
    return pci.mended_by_command(rig, doctor(rig), offers=1)


@row(*WORDED_IN, problem="its serial is not known", remedy="wait for its driver to show that")
def drive_that_is_starting(rig, stepped, drives):
    nvme.plug(rig.host, OTHER, drives("S1"), group=2, driver="nvme", shows_serial=False)
    declare(rig, _drive({"serial": "S1"}, prepare=True))
    return pci.refusal_of_prepare(
        rig, lambda _: rig.host.set(OTHER, "nvme/nvme0/serial", "S1"), offers=1
    )


@row(
    *WORDED_IN,
    problem="its serial is not known",
    remedy="name it by its `path` instead, which is pci0000:02/00.0",
)
def drive_without_a_driver(rig, stepped, drives):
    nvme.plug(rig.host, OTHER, drives("S1"), group=2, driver=None)
    declare(rig, _drive({"serial": "S1"}, prepare=True))

    def name_it(remedy):
        declare(rig, _drive({"path": remedy.split()[-1]}, prepare=True))

    return pci.refusal_of_prepare(rig, name_it, offers=1)


@row(
    *WORDED_IN,
    problem="its PF's interface is not known",
    remedy="name the PF by its address, or the VF by its `path`",
)
def vf_whose_pf_shows_no_interface(rig):
    rig.host.add(CARD, "8086:1592", group=3, driver="ice", pci_class="020000")
    rig.host.add_vf(CARD, 0, "03:01.0", group=4)
    declare(rig, resource("a.io/vf", {"parent": "ens1"}))
    by_address = resource("a.io/vf", {"parent": CARD})
    return mended_by(rig, doctor(rig), lambda _: declare(rig, by_address), offers=1)


@row(
    *WORDED_IN,
    problem="its profile's name is not known",
    remedy="select the profile by its number, 1150",
)
def vgpus_on_a_card_that_was_full_from_the_start(rig, stepped):
    pci.add_l40s(rig.host)
    stepped.set_vgpu_vfs(CARD, 2)
    for vf in stepped.vfs(CARD):
        stepped.set_profile(vf, 1150)
    declare(rig, resource("a.io/vgpu", {"vgpuType": "NVIDIA L40S-24Q"}))

    def by_number(remedy):
        declare(rig, resource("a.io/vgpu", {"vgpuType": remedy.split()[-1]}))

    return mended_by(rig, doctor(rig), by_number, offers=2)
