"""The remedies of `kubectl vfio quarantine`, `retain` and `release`."""

import json
import re

from deviceplugin.sim.rig import until
from tests.fleet import VFIONODES, address
from tests.kubectl import said, succeeds
from tests.remedies import storage
from tests.remedies.kubectlvfio import (
    EXEC,
    NODE,
    doctor,
    join,
    join_with_gpu,
    refused,
    run_in_pod,
    run_kubectl,
    run_ours,
)
from tests.remedies.table import Trouble, row
from tests.support import GPUS, config, health_becomes, resource
from tests.tenants import DRIVES, A, B, Tenants

_NOT_DONE = "fleet.asking._why_not_done"
_TARGETS = "fleet.targets"
_ERASE = ["release", NODE, A, "--erase"]
_DEPARTURE = ["release", "--retained-for=team-a", "--keep-data"]


def _standing_request(fleet, arguments, step):
    """A request that is made only once, and that the node carries out after `step`."""
    answer = said(fleet, *arguments)

    def look():
        return answer if "is open" in doctor(fleet)() else "no request is open"

    return Trouble(look, step)


@row(
    _NOT_DONE,
    problem=f"{NODE} has not confirmed",
    remedy="the request stands, and applies once its plugin takes it; "
    "`kubectl vfio doctor` says if that is down",
)
def request_to_a_plugin_that_is_down(fleet, rig):
    join_with_gpu(fleet, rig)
    rig.kill()

    def bring_it_back(_):
        fleet.serve(rig)
        health_becomes(rig, GPUS, {A: False})

    quarantine = "quarantine", NODE, A, "--reason=fan", "--timeout=0"
    return _standing_request(fleet, quarantine, bring_it_back)


@row(
    f"{_TARGETS}._why_not_reported",
    problem=f"the report of {NODE} has no drive {B}",
    remedy=f"name one that `kubectl vfio list --node {NODE}` shows",
)
def erase_of_a_mistyped_address(fleet, rig, drives, watch):
    drive = _drive_of_team_a(fleet, rig, drives)
    watch()

    def correct(remedy):
        assert A in run_ours(fleet, remedy)
        return _ERASE

    return _then_blank(refused(fleet, ["release", NODE, B, "--erase"], correct), drive)


def _drive_of_team_a(fleet, rig, drives):
    """Makes the rig a node that offers one NVMe drive, retained for team-a. Returns the drive."""
    drive = storage.nvme(rig, drives)
    storage.read_serial(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    join(fleet, rig, retained=1)
    return drive


def _then_blank(trouble, drive):
    """The same trouble, after whose remedy the drive has to be erased."""

    def follow(remedy):
        trouble.follow(remedy)
        until(lambda: not drive.has_secret)

    return Trouble(trouble.look, follow)


@row(
    "cluster.applying",
    _NOT_DONE,
    problem="`prepare --watch`, which erases, is not running",
    remedy="set `prepare.watch: true` in the chart; the request stands, and is tried again",
)
def erase_on_a_node_with_no_eraser(fleet, rig, drives, watch):
    drive = _drive_of_team_a(fleet, rig, drives)

    def upgrade_the_chart(_):
        rig.kill()  # the new container comes with a new pod
        fleet.serve(rig)
        watch()

    return _then_blank(_standing_request(fleet, [*_ERASE, "--timeout=2"], upgrade_the_chart), drive)


@row(
    "fleet.checks._gaps_of_node",
    problem=f"the request for quarantine of {A} by admin is open: cannot write",
    remedy="mend what holds it up, and it applies by itself",
)
def request_that_cannot_be_stored(fleet, rig):
    join_with_gpu(fleet, rig)
    (obstacle := rig.state_dir / ".quarantine.json.copy.tmp").mkdir()
    said(fleet, "quarantine", NODE, A, "--reason=fan", "--timeout=0")

    def follow(_):
        obstacle.rmdir()
        health_becomes(rig, GPUS, {A: False})

    return Trouble(doctor(fleet), follow)


@row(_NOT_DONE, problem="belongs to pod", remedy="the request is dropped, so ask again after that")
def release_of_a_device_that_a_pod_has(fleet, rig):
    storage.hba(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    join(fleet, rig)
    tenants = Tenants(rig)
    pod = tenants.run("team-a")
    until(lambda: "pod" in fleet.shows(NODE, owned=1)["devices"][0])
    return refused(fleet, ["release", NODE, A, "--keep-data"], lambda _: tenants.end(pod))


@row(
    f"{_TARGETS}.why_not_possible",
    problem="is no NVMe drive, and we can erase nothing else",
    remedy=f"run `kubectl vfio retain {NODE} {A} --for NAMESPACE` for a namespace that may read "
    "its data, erase it from a VM there, stop that VM, and then "
    f"run `kubectl vfio release {NODE} {A} --keep-data`",
)
def erase_of_a_storage_controller_from_the_cluster(fleet, rig):
    storage.hba(rig)
    join(fleet, rig, withheld=1)

    def erase_from_a_vm(remedy):
        run_ours(fleet, remedy.replace("NAMESPACE", "default"), "retain")
        Tenants(rig).visit("default")
        return re.search(r"`kubectl vfio (release [^`]*)`", remedy)[1].split()

    return refused(fleet, _ERASE, erase_from_a_vm)


def _erase_after_a_command_in_prepare(fleet, rig, drive, watch):
    join(fleet, rig, devices=1)

    def step(remedy):
        watch()
        run_in_pod(rig, remedy)

    return _then_blank(refused(fleet, _ERASE, step), drive)


@row(
    f"{_TARGETS}.why_not_possible",
    f"{_TARGETS}.remedy_in_prepare",
    problem="is not on VFIO, through which we erase, but on nvme",
    remedy="with `prepare.watch: true`, "
    f"run `{EXEC} -c prepare -- vfio-device-plugin bind {A} --yes`; then ask again",
)
def erase_from_the_cluster_of_a_drive_on_its_host_driver(fleet, rig, drives, watch):
    drive = storage.nvme(rig, drives, driver="nvme")
    return _erase_after_a_command_in_prepare(fleet, rig, drive, watch)


@row(
    f"{_TARGETS}.why_not_possible",
    f"{_TARGETS}.remedy_in_prepare",
    problem=f"the report shows no serial of {A}",
    remedy="with `prepare.watch: true`, "
    f"run `{EXEC} -c prepare -- vfio-device-plugin selftest {A}`; then ask again",
)
def erase_of_a_drive_whose_report_has_no_serial(fleet, rig, drives, watch):
    return _erase_after_a_command_in_prepare(fleet, rig, storage.nvme(rig, drives), watch)


def _absent_drive_of_team_a(fleet, rig, drives):
    _drive_of_team_a(fleet, rig, drives)
    rig.host.remove(A)
    until(lambda: fleet.status(NODE)["records"])


@row(
    "fleet.bulk._why_left_out",
    problem="that device is absent, and may have data of team-a",
    remedy="put it back; or if it is gone for good, "
    f"run `kubectl vfio release {NODE} ... --forget`",
)
def departure_of_a_tenant_with_an_absent_drive(fleet, rig, drives):
    _absent_drive_of_team_a(fleet, rig, drives)
    return refused(fleet, _DEPARTURE, lambda remedy: run_ours(fleet, remedy))


@row(
    f"{_TARGETS}._why_not_found",
    problem="no absent device has the serial or the record S7",
    remedy="name one that `kubectl vfio list` shows as absent",
)
def mistyped_serial_of_a_drive_that_has_left_the_cluster(fleet, rig, drives):
    _absent_drive_of_team_a(fleet, rig, drives)

    def correct(remedy):
        return [
            "release",
            re.search(r"absent (\S+) retained", run_ours(fleet, remedy))[1],
            "--forget",
        ]

    return refused(fleet, ["release", "S7", "--forget"], correct)


@row(
    "fleet.bulk._why_left_out",
    problem="it may also hold the data of team-b",
    remedy=f"if you mean it all the same, give `{NODE} {A}` in the place of --retained-for",
)
def departure_of_a_tenant_whose_drive_a_stranger_has_used(fleet, rig, drives):
    _drive_of_team_a(fleet, rig, drives)
    rig.kill()
    # As a release that knows no retention leaves it, after a rollback.
    owner = {"pod": "vm", "given": {A: DRIVES}, "reach": [A], "name": "team-b/vm"}
    (rig.state_dir / "state.json").write_text(json.dumps({"version": 1, "owners": [owner]}))
    fleet.serve(rig)
    until(lambda: fleet.status(NODE)["devices"][0].get("cause") == "unknown-data")
    return refused(
        fleet, _DEPARTURE, lambda remedy: ["release", *remedy.split("`")[1].split(), "--keep-data"]
    )


@row(
    f"{_TARGETS}.gaps",
    problem=f"team-a may have more ({NODE}: the node is not ready)",
    remedy="bring the node back; ...; then run this again",
)
def departure_of_a_tenant_while_a_node_is_down(fleet, rig):
    join_with_gpu(fleet, rig)
    fleet.set_ready(NODE, False)

    def bring_it_back(remedy):
        run_kubectl(fleet, remedy, "describe")
        fleet.set_ready(NODE, True)

    return refused(fleet, _DEPARTURE, bring_it_back)


@row(
    f"{_TARGETS}.why_not_possible",
    f"{_TARGETS}.gaps",
    problem="plugin is of an older release",
    remedy="run this again once it has been upgraded; also, team-a may have more ...; "
    "run this again once it has been upgraded",
)
def departure_of_a_tenant_during_an_upgrade(fleet, rig):
    storage.hba(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    join(fleet, rig, retained=1)
    rig.kill()
    fleet.plane.merge(f"{VFIONODES}/{NODE}/status", {"status": {"moreRecords": None}})
    return refused(fleet, _DEPARTURE, lambda _: fleet.serve(rig))


@row(
    f"{_TARGETS}.gaps",
    problem=f"team-a may have more ({NODE}: it has too many records to report)",
    remedy=f"see them all with `{EXEC} -c plugin -- vfio-device-plugin status`, "
    "and run `retain` or `release` in the same way, but an erase with `-c prepare`",
)
def departure_of_a_tenant_from_a_node_with_very_many_records(fleet, rig):
    """The report is still cut short afterwards, which must not keep the doubt alive."""
    *others, last = (address(number) for number in range(1, 258))
    for group, controller in enumerate([*others, last], 1):
        rig.host.add(controller, storage.HBA, group=group, driver="mpt3sas", pci_class="010700")
    rig.configure(config(resource(DRIVES, {"id": storage.HBA})))
    join(fleet, rig)
    succeeds(fleet, "retain", NODE, *others, "--for=default")
    succeeds(fleet, "retain", NODE, last, "--for=team-a")
    rig.configure(config())
    until(lambda: fleet.status(NODE)["moreRecords"], pause=0.1)

    def step(remedy):
        (line,) = (each for each in run_in_pod(rig, remedy).output.splitlines() if "team-a" in each)
        assert last in line
        storage.succeeds(rig, "release", last, "--keep-data")

    return refused(fleet, _DEPARTURE, step)
