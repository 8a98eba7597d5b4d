"""The remedies for a PF and its VFs."""

import errno
import os

from tests.remedies import pci
from tests.remedies.pci import CARD, SRIOV, declare, mended_by, refusal_of_prepare, vfs
from tests.remedies.table import commands_in_remedy, doctor, output_of, row
from tests.support import resource

VF = "0000:03:01.0"


def _add_pf(rig, driver="ice", **attributes):
    rig.host.add(CARD, "8086:1592", group=3, driver=driver, attributes=SRIOV | attributes)


def _whole_card(**settings):
    return resource("a.io/card", {"address": CARD}, **settings)


@row(
    "core.devices.devicereasons.has_vfs",
    problem="is a PF with VFs",
    remedy='use the VFs, or remove them: write `prepare: {vfs: {"0000:03:00.0": 0}}` in its '
    "resource, or run `echo 0 > /sys/bus/pci/devices/0000:03:00.0/sriov_numvfs`",
)
def card_that_has_vfs(rig, stepped):
    _add_pf(rig)
    stepped.set_vfs(CARD, 2)
    declare(rig, _whole_card(prepare=True))

    def paste(remedy):
        declare(rig, _whole_card() | pci.pasted(remedy, "prepare"))

    return mended_by(rig, output_of(rig, "list"), paste, offers=1, prepares=True)


@row(
    "doctor.remedies._remedy_for_pf",
    problem="is a PF with VFs",
    remedy="use the VFs, since `prepare` is set to make them",
)
def card_whose_vfs_are_declared(rig, stepped):
    _add_pf(rig)
    declare(rig, _whole_card(prepare=True), vfs(2))
    pci.succeed(rig, "prepare")
    return mended_by(rig, output_of(rig, "list"), lambda _: declare(rig, vfs(2)), offers=2)


@row("doctor.remedies._remedy_for_pf", problem="is a PF with VFs", remedy="use the VFs: ...PID")
def card_whose_vf_is_in_use(rig, stepped, holders):
    _add_pf(rig)
    stepped.set_vfs(CARD, 2, "vfio-pci")
    holders.hold(rig.host.node(rig.host.group(VF)))
    declare(rig, _whole_card())

    def use_the_vfs(_):
        declare(rig, resource("a.io/vf", {"parent": CARD}))

    return mended_by(rig, output_of(rig, "list"), use_the_vfs, offers=1)  # the other is in use


@row(
    "core.devices.devicereasons.tied_to_provider",
    problem="shares IOMMU group 3 with its PF",
    remedy="move the card to a slot whose port has ACS, which gives each VF its own group",
)
def vf_in_the_group_of_its_pf(rig, stepped):
    _add_pf(rig)
    rig.host.add_vf(CARD, 0, VF, group=3, driver="iavf")
    declare(rig, vfs(1))

    def move_the_card(_):
        for address in VF, CARD:
            rig.host.remove(address)
        _add_pf(rig)

    return refusal_of_prepare(rig, move_the_card, offers=1)


@row(
    "doctor.devicechecks._pf_on_vfio",
    problem="is itself on VFIO",
    remedy="run `vfio-device-plugin unbind 0000:03:00.0`, and have its own driver make the VFs, as "
    "`prepare.vfs` does",
)
def vf_of_a_pf_on_vfio(rig, stepped):
    _add_pf(rig, "vfio-pci")
    stepped.defaults[CARD] = "ice"
    stepped.set_vfs(CARD, 1, "vfio-pci")
    declare(rig, resource("a.io/vf", {"parent": CARD}))

    def give_it_back(remedy):
        commands_in_remedy(rig)(remedy)
        stepped.set_vfs(CARD, 0)  # vfio-pci turns SR-IOV off as it lets go
        declare(rig, vfs(1))

    return mended_by(rig, doctor(rig), give_it_back, offers=1, prepares=True)


@row(
    "doctor.devicechecks._pf_down",
    problem="its PF's interface ens1 is down",
    remedy="run `ip link set dev ens1 up` on the node, or bring it up in the node's network "
    "configuration",
)
def vf_of_a_pf_that_is_down(rig):
    _add_pf(rig, **{"net/ens1/flags": "0x1002"})
    rig.host.add_vf(CARD, 0, VF, group=4)
    return mended_by(
        rig, doctor(rig), lambda _: rig.host.set(CARD, "net/ens1/flags", "0x1003"), offers=1
    )


@row(
    "core.devices.devicereasons.no_sriov",
    problem="shows no SR-IOV",
    remedy="enable SR-IOV in the firmware of the host and of the card, if the card has it",
)
def sriov_off(rig, stepped):
    _add_pf(rig, sriov_totalvfs=0)
    declare(rig, vfs(2))
    return refusal_of_prepare(rig, lambda _: rig.host.set(CARD, "sriov_totalvfs", 4), offers=2)


@row(
    "plans.vfs._why_impossible",
    problem="is itself bound to VFIO",
    remedy="run `vfio-device-plugin unbind 0000:03:00.0`",
)
def pf_on_vfio(rig, stepped):
    _add_pf(rig, "vfio-pci")
    stepped.defaults[CARD] = "ice"
    declare(rig, vfs(2))
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=2)


@row("plans.vfs.why_beyond_card", problem="has no driver", remedy="load that driver")
def pf_without_a_driver(rig, stepped):
    _add_pf(rig, None)
    declare(rig, vfs(2))
    return refusal_of_prepare(rig, lambda _: rig.host.bind(CARD, "ice"), offers=2)


@row(
    "plans.vfs.why_beyond_card",
    problem="can have at most 4 VFs",
    remedy="lower the count, or raise the card's own limit in its firmware",
)
def more_vfs_than_the_card_has(rig, stepped):
    _add_pf(rig)
    declare(rig, vfs(5))
    return refusal_of_prepare(rig, lambda _: declare(rig, vfs(4)), offers=4)


@row(
    "plans.pfs.why_unknown",
    problem="this host has no interface ens1",
    remedy="if it is now ens2, write that; or its path, pci0000:03/00.0, which outlasts a rename",
)
def renamed_interface(rig, stepped):
    _add_pf(rig, **{"net/ens2/flags": "0x1003"})
    declare(rig, vfs(2, "ens1"))
    return refusal_of_prepare(rig, lambda _: declare(rig, vfs(2, "ens2")), offers=2)


@row(
    "plans.pfs.why_unknown",
    problem="this host has no interface ens1",
    remedy="no card with SR-IOV shows an interface, so load the driver of its card",
)
def interface_of_a_card_without_a_driver(rig, stepped):
    _add_pf(rig, None)
    declare(rig, vfs(2, "ens1"))

    def load_it(_):
        rig.host.bind(CARD, "ice")
        rig.host.set(CARD, "net/ens1/flags", "0x1003")

    return refusal_of_prepare(rig, load_it, offers=2)


@row(
    "provision.prepare.vfs._try_to_set_count",
    problem="asked for 2 VFs",
    remedy="declare 4, and choose among them by `vfIndex`",
)
def driver_that_makes_all_or_none(rig, stepped):
    _add_pf(rig)
    stepped.vf_answers[2] = 4
    declare(rig, vfs(2))
    two_of_four = vfs(4) | {"selectors": [{"parent": CARD, "vfIndex": [0, 1]}]}
    return refusal_of_prepare(rig, lambda _: declare(rig, two_of_four), offers=2)


def _refused_count(rig, stepped, number):
    """Four VFs are declared, and the write of that count fails with this errno."""
    _add_pf(rig)
    stepped.vf_answers[4] = os.strerror(number)
    declare(rig, vfs(4))


@row(
    "provision.errnos",
    problem="too few interrupt vectors or queues",
    remedy="ask for fewer, or give the PF itself fewer queues",
)
def too_few_queues(rig, stepped):
    _refused_count(rig, stepped, errno.ENOSPC)
    return refusal_of_prepare(rig, lambda _: declare(rig, vfs(2)), offers=2)


@row("provision.errnos", problem="more VFs than the card has", remedy="lower the count")
def count_that_the_driver_limits(rig, stepped):
    _refused_count(rig, stepped, errno.ERANGE)
    return refusal_of_prepare(rig, lambda _: declare(rig, vfs(2)), offers=2)


def _refused_until_mended(rig, stepped, number):
    """The remedy is outside the configuration, so the same count has to be tried again."""
    _refused_count(rig, stepped, number)
    return refusal_of_prepare(rig, lambda _: stepped.vf_answers.clear(), offers=4)


@row(
    "provision.errnos",
    problem="no address space or bus numbers",
    remedy="enable SR-IOV and decoding above 4 GB in the firmware, or boot with `pci=realloc`",
)
def no_address_space(rig, stepped):
    return _refused_until_mended(rig, stepped, errno.ENOMEM)


@row("provision.errnos", problem="cannot make VFs", remedy="load the driver that has SR-IOV")
def driver_without_sriov(rig, stepped):
    return _refused_until_mended(rig, stepped, errno.ENOENT)


@row(
    "provision.errnos", problem="has just made VFs", remedy="stop the other tool that manages them"
)
def vfs_of_another_tool(rig, stepped):
    return _refused_until_mended(rig, stepped, errno.EBUSY)
