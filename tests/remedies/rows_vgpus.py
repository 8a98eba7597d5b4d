"""The remedies for a card that does not make the declared vGPUs or mediated devices."""

import errno
import os
import subprocess

from tests.remedies import pci
from tests.remedies.pci import CARD, add_l40s, declare, made_on_card, refusal_of_prepare
from tests.remedies.table import commands_in_remedy, doctor, output_of, row
from tests.support import resource

NO_TYPES = "plans.cardreasons.lists_no_types"
LARGE = {"vgpuType": "NVIDIA L40S-24Q"}
"""Two of these fill a card."""
SMALL_MDEV, LARGE_MDEV = {"mdevType": "mtty-1"}, {"mdevType": "mtty-2"}
UNBIND = "give it back to its vGPU driver: run `vfio-device-plugin unbind 0000:03:00.0`"
MAKE_AN_INSTANCE = (
    "if `nvidia-smi -i 0000:03:00.0` shows MIG as enabled, make an instance with "
    "`nvidia-smi mig -i 0000:03:00.0 -cgi PROFILE`, or leave that mode with "
    "`nvidia-smi -i 0000:03:00.0 -mig 0`; otherwise start the vGPU driver's services, "
    "nvidia-vgpud and nvidia-vgpu-mgr"
)


def _l40s_for_vgpus(rig, stepped, driver="nvidia"):
    add_l40s(rig.host, driver)
    stepped.defaults[CARD] = "nvidia"
    declare(rig, made_on_card(LARGE))
    return pci.install_sriov_manage(rig.host)


def _mdev_card(rig, stepped, *resources):
    rig.host.add(CARD, group=3, driver="vendor")
    stepped.count_ports(CARD)
    declare(rig, *resources)


def _load_nvidia(rig):
    return lambda _: rig.host.bind(CARD, "nvidia")


@row(NO_TYPES, problem="since it is on the stub driver pci-pf-stub", remedy=UNBIND)
def card_on_the_stub(rig, stepped):
    _l40s_for_vgpus(rig, stepped, "pci-pf-stub")
    rig.host.set(CARD, "driver_override", "pci-pf-stub")
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=2)


@row(NO_TYPES, problem="since it is on vfio-pci", remedy=UNBIND)
def card_on_vfio(rig, stepped):
    _l40s_for_vgpus(rig, stepped, "vfio-pci")
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=2)


@row(NO_TYPES, problem="since it has no driver", remedy="load its vGPU driver")
def card_without_a_driver(rig, stepped):
    _l40s_for_vgpus(rig, stepped, None)
    return refusal_of_prepare(rig, _load_nvidia(rig), offers=2)


@row(
    NO_TYPES,
    problem="nouveau offers no types on it",
    remedy="load its vGPU driver in place of nouveau; or if that is the one, "
    'write `vfs: {"0000:03:00.0": 4}` under `prepare`',
)
def card_on_a_driver_without_vgpus(rig, stepped):
    _l40s_for_vgpus(rig, stepped, "nouveau")
    return refusal_of_prepare(rig, _load_nvidia(rig), offers=2)


@row(
    NO_TYPES,
    problem="it shows no SR-IOV",
    remedy="enable SR-IOV in the firmware; or if the card needs none, load its vGPU driver",
)
def card_with_sriov_off(rig, stepped):
    _l40s_for_vgpus(rig, stepped)
    rig.host.set(CARD, "sriov_totalvfs", 0)
    return refusal_of_prepare(rig, lambda _: rig.host.set(CARD, "sriov_totalvfs", 4), offers=2)


@row(
    NO_TYPES,
    problem="its VFs are not on nvidia",
    remedy="run `/usr/lib/nvidia/sriov-manage -d 0000:03:00.0` on the node, so that `prepare` "
    "makes them anew",
)
def vfs_without_a_driver(rig, stepped):
    script = _l40s_for_vgpus(rig, stepped)
    stepped.set_vfs(CARD, 4, None)
    return refusal_of_prepare(rig, lambda _: subprocess.run([script, "-d", CARD]), offers=2)


def _in_mig_mode(rig, stepped):
    """The card's VFs list no types until it has a GPU instance."""
    for vf in stepped.vfs(CARD):
        stepped.set_profile(vf, 0)
    for vf in stepped.vfs(CARD):
        rig.host.set(vf, "nvidia/creatable_vgpu_types", "ID    : vGPU Name")
    return refusal_of_prepare(rig, lambda _: stepped.set_profile(stepped.vfs(CARD)[0], 0), offers=2)


@row(
    "plans.cardreasons._remedy_for_mig",
    problem="lists no types on its VFs, as when the card is in MIG mode",
    remedy=MAKE_AN_INSTANCE,
)
def card_in_mig_mode(rig, stepped):
    _l40s_for_vgpus(rig, stepped)
    stepped.set_vgpu_vfs(CARD, 4)
    return _in_mig_mode(rig, stepped)


@row(
    "plans.cardreasons._remedy_for_mig",
    problem="nothing is made on it, as when the card is in MIG mode",
    remedy=MAKE_AN_INSTANCE,
)
def card_in_mig_mode_whose_types_are_remembered(rig, stepped):
    _l40s_for_vgpus(rig, stepped)
    pci.succeed(rig, "prepare")
    return _in_mig_mode(rig, stepped)


@row(
    "provision.prepare.vfs._run_nvidias_script",
    problem="gets its VFs from NVIDIA's script",
    remedy="install the vGPU host driver, or run `/usr/lib/nvidia/sriov-manage -e 0000:03:00.0` "
    "where that is",
)
def host_without_nvidias_script(rig, stepped):
    _l40s_for_vgpus(rig, stepped).unlink()
    return refusal_of_prepare(rig, lambda _: pci.install_sriov_manage(rig.host), offers=2)


def _failing_script(rig, stepped, complaint):
    _l40s_for_vgpus(rig, stepped)
    pci.install_sriov_manage(rig.host, f"echo {complaint}; exit 1")


@row("provision.writes.run", problem="(lspci: not found)", remedy="mend what it says")
def script_that_fails(rig, stepped, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    _failing_script(rig, stepped, "lspci: not found")
    return refusal_of_prepare(rig, lambda _: pci.install_sriov_manage(rig.host), offers=2)


@row("provision.writes.run", problem="(Permission denied)", remedy="run as root")
def script_that_needs_root(rig, stepped, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    _failing_script(rig, stepped, "Permission denied")
    return refusal_of_prepare(rig, lambda _: pci.install_sriov_manage(rig.host), offers=2)


@row(
    "core.devices.devicereasons.no_vgpu_profile",
    problem="has no vGPU profile",
    remedy="declare one under `prepare.create`, or write its number to",
)
def vfs_without_profiles(rig, stepped):
    add_l40s(rig.host)
    stepped.set_vgpu_vfs(CARD, 4)
    declare(rig, resource("a.io/vgpu", {"parent": CARD}))
    return pci.mended_by(
        rig, doctor(rig), lambda _: declare(rig, made_on_card(LARGE)), offers=2, prepares=True
    )


@row(
    "doctor.remedies._remedy_from_card_plan",
    problem="0000:03:01.1 has no vGPU profile",
    remedy="it is spare, unless the card has room and you raise `perCard` in a.io/vgpu",
)
def spare_vf(rig, stepped):
    _l40s_for_vgpus(rig, stepped)
    declare(rig, made_on_card(LARGE, 1))
    pci.succeed(rig, "prepare")
    look = output_of(rig, "list", "--all")
    return pci.mended_by(
        rig, look, lambda _: declare(rig, made_on_card(LARGE, 2)), offers=2, prepares=True
    )


@row(
    "plans.cardreasons.lists_other_types",
    problem="cannot make the type mtty-3",
    remedy="choose one of MTTY-1, MTTY-2",
)
def misspelt_type(rig, stepped):
    _mdev_card(rig, stepped, made_on_card({"mdevType": "mtty-3"}))
    chosen = made_on_card({"mdevType": "MTTY-2"})
    return refusal_of_prepare(rig, lambda _: declare(rig, chosen), offers=2)


@row(
    "plans.cardreasons.lists_other_types",
    problem="cannot make the type",
    remedy="this card has NVIDIA L40S-24Q, NVIDIA L40S-12Q as `vgpuType`, so write that key",
)
def type_under_the_wrong_key(rig, stepped):
    _l40s_for_vgpus(rig, stepped)
    declare(rig, made_on_card({"mdevType": "NVIDIA L40S-24Q"}))
    return refusal_of_prepare(rig, lambda _: declare(rig, made_on_card(LARGE)), offers=2)


@row(
    "plans.cards._why_cannot_make",
    problem="both make devices on 0000:03:00.0",
    remedy="give each card to one of them, under `cards`",
)
def card_with_two_makers(rig, stepped):
    small = made_on_card(SMALL_MDEV)
    _mdev_card(rig, stepped, small, made_on_card(LARGE_MDEV, name="a.io/large"))
    elsewhere = made_on_card(LARGE_MDEV, name="a.io/large", card=pci.OTHER)
    return refusal_of_prepare(rig, lambda _: declare(rig, small, elsewhere), offers=4)


@row(
    "plans.cards.why_foreign",
    problem="something else makes devices",
    remedy="stop that tool from managing the card (KubeVirt's mediatedDevicesConfiguration, "
    "mdevctl or NVIDIA's vgpu-device-manager), and remove what it has made",
)
def card_that_another_tool_fills(rig, stepped):
    _mdev_card(rig, stepped, made_on_card(LARGE_MDEV))
    rig.host.add_mdev(pci.MDEV, CARD, "mtty-1", "MTTY-1", group=9)
    return refusal_of_prepare(rig, lambda _: rig.host.remove(pci.MDEV), offers=2)


@row(
    "plans.cardreasons.no_room",
    problem="has room for only",
    remedy="lower `perCard`, or set it to `max`",
)
def more_than_fit(rig, stepped):
    _mdev_card(rig, stepped, made_on_card(LARGE_MDEV, 3))
    return refusal_of_prepare(rig, lambda _: declare(rig, made_on_card(LARGE_MDEV)), offers=2)


@row(
    "plans.cardreasons.no_room_while_empty",
    problem="has no room for mtty-2",
    remedy="choose a type that takes less of the card",
)
def type_that_is_too_large(rig, stepped):
    _mdev_card(rig, stepped, made_on_card(LARGE_MDEV, 1))
    rig.host.set(CARD, "mdev_supported_types/mtty-2/available_instances", 0)
    return refusal_of_prepare(rig, lambda _: declare(rig, made_on_card(SMALL_MDEV, 1)), offers=1)


def _refused_creation(rig, stepped, number):
    _mdev_card(rig, stepped, made_on_card(LARGE_MDEV))
    stepped.errors["create"] = os.strerror(number)
    return refusal_of_prepare(rig, lambda _: stepped.errors.clear(), offers=2)


@row("provision.errnos", problem="that UUID exists already", remedy="remove that device")
def uuid_that_is_taken(rig, stepped):
    return _refused_creation(rig, stepped, errno.EEXIST)


@row("provision.errnos", problem="the card's driver is going away", remedy="load it again")
def driver_that_is_unloading(rig, stepped):
    return _refused_creation(rig, stepped, errno.ENODEV)


@row("provision.errnos", problem="the card has no room for another", remedy="lower `perCard`")
def card_that_overstates_its_room(rig, stepped):
    _mdev_card(rig, stepped, made_on_card(SMALL_MDEV, 3))

    def refuse_the_third():
        if len(stepped.writes) >= 2:
            stepped.errors["create"] = os.strerror(errno.EUSERS)

    stepped.on_write = refuse_the_third
    return refusal_of_prepare(rig, lambda _: declare(rig, made_on_card(SMALL_MDEV, 2)), offers=2)
