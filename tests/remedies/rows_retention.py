"""The remedies for a device that holds, or may hold, somebody's data."""

import json
import re

from tests import usb
from tests.drakubelet import Driver
from tests.nvme import plug
from tests.remedies import storage
from tests.remedies.storage import PORT, gate, reasons, run_quoted, served, succeeds
from tests.remedies.table import Trouble, doctor, output_of, row
from tests.support import config, health_becomes, report, resource
from tests.tenants import DRIVES, A, B, Tenants, declare

_WORDS = "core.retention.retentionreasons"
_UNKNOWN = f"{_WORDS}._remedy_for_unknown_data", f"{_WORDS}.remedy_by_order"
_CHECKS = "doctor.retentionchecks"
_RETAIN = f"run `vfio-device-plugin retain {A} --for "
_OR_KEEP = f"`; or, if any pod may read it, run `vfio-device-plugin release {A} --keep-data`"
_OR_ERASE = f"; or, to destroy the data, run `vfio-device-plugin release {A} --erase`"


def _only_team_a_starts(rig, tenants, device=A):
    health_becomes(rig, DRIVES, {device: True})
    assert "another namespace" in tenants.is_barred("team-b")
    tenants.visit("team-a")


@row(
    *_UNKNOWN,
    problem=f"{A} may hold anybody's data",
    remedy=f"say whose it is: {_RETAIN}NAMESPACE{_OR_KEEP}",
)
def new_storage_controller(rig):
    storage.hba(rig)
    tenants = served(rig)

    def follow(remedy):
        run_quoted(rig, remedy, "retain")
        _only_team_a_starts(rig, tenants)

    return Trouble(doctor(rig), follow)


@row(
    *_UNKNOWN,
    problem=f"{PORT} may hold anybody's data",
    remedy=f"if any pod may read it, run `vfio-device-plugin release {PORT} --keep-data`",
)
def new_usb_disk(rig):
    storage.usb_disk(rig)
    tenants = served(rig, PORT)

    def follow(remedy):
        run_quoted(rig, remedy, "--keep-data")
        tenants.visit("team-b")

    return Trouble(reasons(rig), follow)


@row(*_UNKNOWN, problem=f"{A} may hold anybody's data", remedy=_OR_ERASE)
def new_nvme_drive(rig, drives):
    drive = storage.nvme(rig, drives)
    tenants = served(rig)

    def follow(remedy):
        run_quoted(rig, remedy, "--erase")
        tenants.visit("team-b")
        assert not drive.has_secret

    return Trouble(reasons(rig), follow)


@row(
    *_UNKNOWN,
    problem=f"{PORT} may hold anybody's data",
    remedy="say whose it is: add `retainFor: NAMESPACE` to its resource, or",
)
def new_disk_that_is_named_singly(rig):
    storage.usb_disk(rig, {"usbPort": PORT})
    tenants = served(rig, PORT)

    def follow(_):
        declare(rig, {"usbPort": PORT}, retainFor="team-a")
        health_becomes(rig, DRIVES, {PORT: True})
        tenants.visit("team-a")

    return Trouble(reasons(rig), follow)


@row(
    *_UNKNOWN,
    problem="`retainFor` covers it only if a selector names it singly",
    remedy=f"if team-a may read what is on it, {_RETAIN}team-a`",
)
def controller_that_retain_for_selects_by_id(rig):
    storage.hba(rig, retainFor="team-a")
    tenants = served(rig)

    def follow(remedy):
        run_quoted(rig, remedy, "retain")
        tenants.visit("team-a")

    return Trouble(reasons(rig), follow)


@row(
    f"{_CHECKS}._missed_by_retain_for",
    problem=f"`retainFor` of {DRIVES} does not cover {PORT}",
    remedy="if team-a may read what is on it, add `...` to that resource's `selectors`",
)
def usb_disk_that_retain_for_selects_by_id(rig):
    storage.usb_disk(rig, retainFor="team-a")
    tenants = served(rig, PORT)

    def follow(remedy):
        selectors = {"usbId": usb.STICK}, json.loads(remedy.split("`")[1])
        rig.configure(config(resource(DRIVES, *selectors, retainFor="team-a")))
        health_becomes(rig, DRIVES, {PORT: True})
        tenants.visit("team-a")

    return Trouble(doctor(rig), follow)


@row(
    "config.retention.warnings",
    problem="stays withheld in spite of `retainFor`",
    remedy="add each one's `path` or `serial` to the selector",
)
def retain_for_beside_an_id_alone(rig):
    storage.hba(rig, retainFor="team-a")

    def follow(_):
        declare(rig, {"id": storage.HBA, "path": report(rig)[A]["path"]}, retainFor="team-a")
        served(rig).visit("team-a")

    return Trouble(output_of(rig, "validate"), follow)


@row(
    *_UNKNOWN,
    problem="the record of whose it is cannot be read",
    remedy="mend what `vfio-device-plugin doctor` says that it cannot read",
)
def drive_whose_record_cannot_be_read(rig):
    storage.hba(rig)
    succeeds(rig, "retain", A, "--for=team-a")
    file = rig.state_dir / "retained-data.json"
    for each in file, file.with_suffix(".json.copy"):
        each.write_text("{")
    tenants = served(rig)

    def follow(_):
        assert re.search(f"cannot read the state file {file} .* move it away", doctor(rig)())
        file.rename(rig.directory / "damaged")
        _only_team_a_starts(rig, tenants)

    return Trouble(reasons(rig), follow)


@row(
    f"{_WORDS}.on_hold",
    problem=f"{A} is retained for the namespace team-a",
    remedy="stop the pod or VM that waits for it, which keeps it from that namespace",
)
def pod_that_waits_for_anothers_controller(rig):
    storage.hba(rig)
    succeeds(rig, "retain", A, "--for=team-a")
    return _until_the_stranger_is_stopped(rig)


def _until_the_stranger_is_stopped(rig):
    """The trouble as the plugin's log has it. `doctor` has words of its own for a stranger."""
    tenants = served(rig)
    stranger = tenants.admit("team-b")

    def look():
        earlier = len(rig.log)
        gate(rig)()
        return rig.log[earlier:]

    def follow(_):
        tenants.end(stranger)
        tenants.run("team-a")

    return Trouble(look, follow)


@row(
    f"{_WORDS}.kept_for_another",
    problem=f"{DRIVES} is kept for",
    remedy="stop that pod or VM, and start it in team-a, or with another resource",
)
def pod_outside_the_namespace_of_retain_for(rig):
    storage.hba(rig, {"address": A}, retainFor="team-a")
    return _until_the_stranger_is_stopped(rig)


def _controller_of_another_namespace(rig):
    storage.hba(rig, retainFor="team-b")
    succeeds(rig, "retain", A, "--for=team-a")
    return served(rig)


@row(
    f"{_CHECKS}._kept_for_another",
    problem=f"is kept for team-b, but {A} for team-a",
    remedy="to leave it with team-a, write `retainFor: team-a`; "
    "or, to give it away with that data,",
)
def retain_for_that_is_a_mistake(rig):
    tenants = _controller_of_another_namespace(rig)

    def follow(_):
        declare(rig, {"id": storage.HBA}, retainFor="team-a")
        tenants.visit("team-a")

    return Trouble(doctor(rig), follow)


@row(
    f"{_CHECKS}._kept_for_another",
    problem=f"is kept for team-b, but {A} for team-a",
    remedy=f"to give it away with that data, {_RETAIN}team-b`",
)
def retain_for_that_is_meant(rig):
    tenants = _controller_of_another_namespace(rig)

    def follow(remedy):
        run_quoted(rig, remedy, "retain")
        tenants.visit("team-b")

    return Trouble(doctor(rig), follow)


def _like_drives_of_two_tenants(rig, drives):
    """Plugs in and retains two drives, whose serials have been read. Returns the drives."""
    found = storage.nvme(rig, drives), drives("S2")
    plug(rig.host, B, found[1], group=2, port="00:02.0")
    for address, namespace in (A, "team-a"), (B, "team-b"):
        storage.read_serial(rig, address)
        succeeds(rig, "retain", address, "--for", namespace)
    return found


@row(
    f"{_WORDS}.on_hold",
    problem=f"the serial of {A} has to be read first",
    remedy=f"run `vfio-device-plugin selftest {A}` or `prepare`",
)
def like_drives_after_a_reboot(rig, drives, stepped):
    _like_drives_of_two_tenants(rig, drives)
    rig.host.reboot()
    tenants = served(rig)

    def follow(_):
        succeeds(rig, "prepare")
        tenants.visit("team-a")

    return Trouble(reasons(rig), follow)


@row(
    f"{_CHECKS}._like_drives",
    problem="hold different parties' data",
    remedy="declare `prepare: true` on their resources, which does that",
)
def like_drives_that_nothing_would_read(rig, drives, stepped):
    _like_drives_of_two_tenants(rig, drives)

    def follow(_):
        declare(rig, prepare=True)
        rig.host.reboot()
        succeeds(rig, "prepare")  # as the chart then does at each start of its pod
        served(rig).visit("team-a")

    return Trouble(doctor(rig), follow)


@row(
    f"{_CHECKS}._pooled_drives",
    problem=f"{DRIVES} has 2 retained drives",
    remedy="give each a name of its own, and have its VM ask for that: `...`; "
    f"put these before {DRIVES}, and copy its other settings into each",
)
def drives_that_share_a_resource(rig, drives):
    _like_drives_of_two_tenants(rig, drives)
    served(rig)

    def follow(remedy):
        named = json.loads(remedy.split("`")[1])
        rig.configure(config(*named, resource(DRIVES, {"id": "144d:a808"})))
        for each, address, namespace in zip(named, (A, B), ("team-a", "team-b"), strict=True):
            health_becomes(rig, each["name"], {address: True})
            Tenants(rig, each["name"], address).visit(namespace)

    return Trouble(doctor(rig), follow)


@row(
    f"{_WORDS}.no_namespace",
    problem="kubelet does not say just now which that is",
    remedy="it is asked again; but if only an init container asks for the device, "
    "have one of the pod's other containers ask for it too",
)
def drive_that_only_an_init_container_asks_for(rig):
    storage.hba(rig)
    succeeds(rig, "retain", A, "--for=team-a")
    tenants = served(rig)
    unlisted = tenants.admit("team-a")
    rig.kubelet.delete(unlisted)  # PodResources leaves out an init container's devices

    def follow(_):
        tenants.end(unlisted)
        tenants.run("team-a")

    return Trouble(gate(rig), follow)


@row(
    f"{_WORDS}.unchecked_namespace",
    problem="the API server does not say whether",
    remedy="the pod starts by itself once the plugin can read namespaces from it again",
)
def namespace_that_cannot_be_checked(rig, api):
    storage.hba(rig, retainFor="team-a", selector={"address": A})
    rig.host.add(B, group=2)
    drives, by_claim = json.loads(rig.config_file.read_text())["resources"], {"address": B}
    rig.configure(config(*drives, resource("a.io/gpu", by_claim, api="dra")))
    rig.kubelet.start()
    rig.serve(f"--kubeconfig={api.kubeconfig}")
    Driver(rig)  # from now on, `serve` knows the API server
    tenants = Tenants(rig)
    tenants.visit("team-a")
    api.away = True
    tenants.admit("team-a")

    def follow(_):
        api.away = False

    return Trouble(gate(rig), follow)
