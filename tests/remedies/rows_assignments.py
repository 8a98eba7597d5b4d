"""The remedies for cards that are on demand."""

import signal

from deviceplugin.sim.rig import until
from tests import ondemand
from tests.ondemand import NIC, PAIR, VF, WHOLE, add_nic, declare, nic_resources, on_demand
from tests.remedies import storage
from tests.remedies.pci import (
    SRIOV,
    add_drive,
    mended_by,
    mended_by_command,
    succeed,
    wrong_command,
)
from tests.remedies.table import Trouble, command, commands_in_remedy, doctor, output_of, row
from tests.support import resource
from tests.tenants import A

REASONS = "core.assignments.assignmentreasons"
FIRST_VF = "0000:03:01.0"


def _nic(rig, stepped, assigned_to=None, *more):
    add_nic(rig, stepped)
    declare(rig, *nic_resources(), *more)
    if assigned_to:
        _change(rig, assigned_to)


def _change(rig, to):
    succeed(rig, "assign", NIC, to)
    succeed(rig, "prepare")


@row(
    f"{REASONS}.not_offered",
    problem="is assigned to no resource",
    remedy=f"leave it to the controller, or run `vfio-device-plugin assign {NIC} {WHOLE}`",
)
def card_with_no_assignment(rig, stepped):
    _nic(rig, stepped)
    return mended_by_command(rig, output_of(rig, "list"), offers=1, prepares=True)


@row(
    f"{REASONS}.not_offered",
    problem="is assigned to the host",
    remedy=f"to end that, run `vfio-device-plugin assign {NIC} --clear`",
)
def card_of_the_host(rig, stepped):
    add_nic(rig, stepped)
    declare(rig, resource(WHOLE, {"address": NIC}, prepare=True))
    _change(rig, "--host")
    return mended_by_command(rig, output_of(rig, "list"), offers=1, prepares=True)


@row(
    f"{REASONS}.not_offered",
    problem=f"{NIC} is assigned to {VF}",
    remedy="use the devices that it makes for that",
)
def card_that_serves_through_its_vfs(rig, stepped):
    _nic(rig, stepped, VF)
    looks = [output_of(rig, "list")]

    def look_at_the_vfs(_):
        looks.append(lambda: " ".join(ondemand.offers(rig)))

    return mended_by(rig, lambda: looks[-1](), look_at_the_vfs, offers=4)


@row(
    REASONS,
    problem="`prepare --watch`, which changes cards, is not running",
    remedy="set `prepare.watch: true` in the chart, or run `vfio-device-plugin prepare`",
)
def assignment_with_nothing_to_carry_it_out(rig, stepped):
    _nic(rig, stepped)
    return mended_by_command(rig, output_of(rig, "assign", NIC, VF), offers=4)


@row(f"{REASONS}.made_of_card", problem="is no card", remedy=f"name {NIC}")
def vf_in_place_of_its_card(rig, stepped):
    _nic(rig, stepped, VF)
    return wrong_command(rig, ["assign", FIRST_VF, WHOLE], lambda _: _change(rig, WHOLE), offers=1)


@row(
    f"{REASONS}.not_a_card",
    problem="only a card can be assigned",
    remedy="run `vfio-device-plugin list --all`, and name a card",
)
def bridge_in_place_of_a_card(rig, stepped):
    _nic(rig, stepped)
    bridge = rig.host.add("00:01.0", "8086:1901", group=1, driver="pcieport", pci_class="060400")
    return wrong_command(rig, ["assign", bridge, WHOLE], lambda _: _change(rig, WHOLE), offers=1)


@row(f"{REASONS}.not_its_resource", problem="a.io/vfs is no resource", remedy="choose one of a.io/")
def misspelt_resource(rig, stepped):
    _nic(rig, stepped)
    return wrong_command(rig, ["assign", NIC, "a.io/vfs"], lambda _: _change(rig, VF), offers=4)


@row(
    f"{REASONS}.not_on_demand",
    problem="no resource with `onDemand` names",
    remedy="write `onDemand: true` under `prepare` in each resource that is to use the card",
)
def card_that_is_not_on_demand(rig, stepped):
    add_nic(rig, stepped)
    declare(rig, resource(WHOLE, {"address": NIC}, prepare=True))
    look = output_of(rig, "assign", NIC, WHOLE)
    return Trouble(look, lambda _: declare(rig, on_demand(WHOLE, {"address": NIC})))


@row(
    "doctor.declaration._no_card",
    problem="names no card on this node",
    remedy="run `vfio-device-plugin list --all` and correct its cards, put it before any resource "
    "without `onDemand` that names them, or keep it to other `nodes`",
)
def on_demand_after_a_resource_that_takes_all(rig, stepped):
    add_nic(rig, stepped)
    wide, whole = resource("a.io/rest", {"vendor": "8086"}), on_demand(WHOLE, {"address": NIC})
    declare(rig, wide, whole)
    return Trouble(doctor(rig), lambda _: declare(rig, whole, wide))


@row(
    f"{REASONS}.unsettled",
    problem="is being changed or tried just now",
    remedy="wait until `status` shows it as ready",
)
def trial_of_a_card_that_is_changing(rig, stepped, watch):
    _nic(rig, stepped)
    succeed(rig, "assign", NIC, VF)

    def wait(_):
        watch()
        until(lambda: ondemand.cards(rig)[NIC]["state"] == "ready")

    return Trouble(output_of(rig, "assign", NIC, "--try"), wait)


@row(
    f"{REASONS}.gives_no_device",
    f"{REASONS}.failed_change",
    problem="pick nothing that",
    remedy=f"correct those selectors; then run `vfio-device-plugin assign {NIC} --try`",
)
def use_whose_selectors_pick_nothing(rig, stepped):
    def vfs(selector):
        return on_demand(VF, selector, {"vfs": {NIC: 2}})

    add_nic(rig, stepped)
    declare(rig, vfs({"id": "8086:ffff"}))
    succeed(rig, "assign", NIC, VF)
    command(rig, "prepare")

    def correct(remedy):
        declare(rig, vfs({"parent": NIC}))
        commands_in_remedy(rig)(remedy)

    return Trouble(doctor(rig), correct)


@row(
    f"{REASONS}.interrupted",
    problem="the node went down while",
    remedy="see in the last boot's log whether the change crashed it; then run "
    f"`vfio-device-plugin assign {NIC} --try`",
)
def reboot_in_the_middle_of_a_change(rig, stepped):
    _nic(rig, stepped)
    succeed(rig, "assign", NIC, WHOLE)
    stepped.end_at = 0, False, signal.SIGKILL
    rig.run("prepare")
    rig.host.reboot()
    command(rig, "prepare")
    return Trouble(doctor(rig), commands_in_remedy(rig))


@row(
    "core.reasons.on_hold",
    problem="has failed to change its use, and to go back",
    remedy="mend what `doctor` says of the way back, which `prepare` keeps trying",
)
def card_that_cannot_go_back(rig, stepped):
    _nic(rig, stepped, PAIR)
    stepped.refuses.update([NIC, FIRST_VF])
    succeed(rig, "assign", NIC, WHOLE)
    command(rig, "prepare")

    def mend(_):
        stepped.refuses.clear()
        command(rig, "prepare")

    return mended_by(rig, output_of(rig, "list"), mend, offers=2)


def _drive(rig, stepped, *resources):
    add_drive(rig.host, NIC, group=3, attributes=SRIOV | {"nvme/nvme0/serial": "S1"})
    stepped.defaults[NIC] = "nvme"
    declare(rig, *resources)


@row(
    f"{REASONS}.drive_stays_bound",
    problem="never leaves VFIO by itself",
    remedy=f"first run `vfio-device-plugin unbind {NIC}`",
)
def whole_drive_that_is_to_have_vfs(rig, stepped):
    vfs = on_demand(VF, {"parent": NIC}, {"vfs": {NIC: 2}})
    _drive(rig, stepped, on_demand(WHOLE, {"address": NIC}), vfs)
    _change(rig, WHOLE)
    return Trouble(output_of(rig, "assign", NIC, VF), commands_in_remedy(rig))


@row(
    f"{REASONS}.has_retained_data",
    problem="holds data that is not released",
    remedy=f"once its owner has wiped it, run `vfio-device-plugin release {FIRST_VF} --keep-data`",
)
def card_with_a_tenants_data(rig, stepped):
    one = on_demand(VF, {"parent": NIC}, {"vfs": {NIC: 1}})
    _drive(rig, stepped, one, on_demand(PAIR, {"parent": NIC}, {"vfs": {NIC: 2}}))
    _change(rig, VF)
    succeed(rig, "retain", FIRST_VF, "--for", "tenant")
    _change(rig, PAIR)

    def release(remedy):
        commands_in_remedy(rig)(remedy)
        succeed(rig, "prepare")
        assert len(stepped.vfs(NIC)) == 2

    return Trouble(doctor(rig), release)


def _drive_on_demand(rig, drives, **settings):
    """An NVMe drive that serves its one resource, and whose serial has been read."""
    drive = storage.nvme(rig, drives, prepare={"onDemand": True}, **settings)
    storage.read_serial(rig)
    return drive


@row(
    f"{REASONS}.has_retained_data",
    problem="holds data that is not released",
    remedy=f"once its owner is done with it, run `vfio-device-plugin release {A} --erase`",
)
def drive_with_a_tenants_data(rig, stepped, drives):
    drive = _drive_on_demand(rig, drives)
    succeed(rig, "retain", A, "--for", "tenant")

    def erase(remedy):
        commands_in_remedy(rig)(remedy)
        assert not drive.has_secret

    return Trouble(output_of(rig, "assign", A, "--try"), erase)


@row(f"{REASONS}.being_erased", problem="keeps its use until", remedy="wait for that erase")
def drive_that_is_to_be_erased(rig, drives, watch):
    drive = _drive_on_demand(rig, drives, reclaimPolicy="erase")
    succeed(rig, "release", A, "--keep-data", "--yes")
    tenants = storage.served(rig)
    tenants.end(tenants.run("team-a"))
    until(lambda: "is being erased" in storage.reasons(rig)())

    def wait(_):
        watch()
        until(lambda: not drive.has_secret)

    return Trouble(output_of(rig, "assign", A, "--try"), wait)
