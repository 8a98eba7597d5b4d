"""The remedies for tenants that are in each other's way, and for orders about many drives."""

import json
import re

import yaml

from deviceplugin.sim.rig import until
from tests.fleet import NODES
from tests.kubectl import said, succeeds
from tests.nvme import plug
from tests.remedies import storage
from tests.remedies.kubectlvfio import (
    EXEC,
    NODE,
    doctor,
    join,
    refused,
    run_in_pod,
    run_ours,
)
from tests.remedies.table import Trouble, output_of, row
from tests.remedies.table import doctor as doctor_on_node
from tests.support import background, config, logged, refusal, render, resource
from tests.tenants import DRIVES, A, B, Tenants, declare

_CHECKS = "doctor.tenantchecks"
_STOPPING, _NEXT_TIME = f"{_CHECKS}._remedy_by_stopping", f"{_CHECKS}._remedy_for_next_time"
_CAN_NEVER_START = f"can never start, since {A} is kept for the namespace team-a"
_LAUNCHER = "team-b/virt-launcher-web-x1y2z"
_ERASE = ["release", NODE, A, "--erase", "--wait"]


def _stranger(rig, pod, edit, name=lambda _: DRIVES):
    """A stranger waits. It is stopped and `edit` gives the new resources, and the owner starts."""
    storage.succeeds(rig, "retain", A, "--for=team-a")
    storage.served(rig)
    rig.kubelet.admit("stranger", pod, {DRIVES: [A]})
    rig.host.start_pod("stranger")
    refusal(rig.plugin(DRIVES).pre_start, [A], 2)

    def follow(remedy):
        Tenants(rig).end("stranger")
        resources = edit(remedy)
        rig.configure(config(*resources))
        (policy, _binding) = (
            m for m in render({"resources": resources}) if "Admission" in m["kind"]
        )
        assert json.dumps({name(remedy): ["team-a"]}).replace(" ", "") in str(policy)
        until(lambda: (rig.kubelet.health(name(remedy)) or {}).get(A))
        Tenants(rig, name(remedy)).run("team-a")

    return Trouble(doctor_on_node(rig), follow)


def _line(remedy):
    return yaml.safe_load(re.search("`(retainFor: [^`]*)`", remedy)[1])


@row(
    _STOPPING,
    _NEXT_TIME,
    problem=_CAN_NEVER_START,
    remedy="stop its VM with `virtctl stop web -n team-b`; "
    f"to keep strangers out, write `retainFor: team-a` in the resource {DRIVES}, "
    "unless other nodes serve that name to other tenants",
)
def vm_that_waits_at_anothers_drive(rig):
    storage.hba(rig)
    return _stranger(rig, _LAUNCHER, lambda said: [resource(DRIVES, {"address": A}, **_line(said))])


@row(
    _STOPPING,
    _NEXT_TIME,
    problem=_CAN_NEVER_START,
    remedy="stop its VM, or whatever else would make it anew, and run `kubectl delete pod web "
    f"-n team-b`; to keep strangers out, put `...` before the resource {DRIVES}, "
    "add `retainFor: team-a` to it, and have the VM of team-a ask for that name",
)
def pod_that_waits_at_anothers_drive_in_a_pool(rig):
    storage.hba(rig)
    rig.host.add(B, storage.HBA, group=2, pci_class="010700", under=["00:02.0"])

    def own(remedy):
        return json.loads(re.search("put `([^`]*)`", remedy)[1])

    def edit(remedy):
        return [own(remedy) | _line(remedy), resource(DRIVES, {"id": storage.HBA})]

    return _stranger(rig, "team-b/web", edit, lambda remedy: own(remedy)["name"])


@row(
    _NEXT_TIME,
    problem=_CAN_NEVER_START,
    remedy="; the chart's admission policy refuses any new pod like it",
)
def vm_from_before_retain_for(rig):
    storage.hba(rig, retainFor="team-a")
    resources = [resource(DRIVES, {"id": storage.HBA}, retainFor="team-a")]
    return _stranger(rig, _LAUNCHER, lambda _: resources)


def _retained(fleet, rig, drives, watch, **settings):
    drive = storage.nvme(rig, drives, **settings)
    storage.read_serial(rig)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    watch()
    join(fleet, rig, retained=1)
    return drive


@row(
    f"{_CHECKS}._retained_in_erase_pools",
    problem=f"{A} is retained for team-a, so another namespace's pod would wait",
    remedy=f"if that data may be destroyed, run `kubectl vfio release --resource {DRIVES} --erase`",
)
def retained_drive_in_an_erase_pool(fleet, rig, drives, watch):
    drive = _retained(fleet, rig, drives, watch, reclaimPolicy="erase")

    def follow(remedy):
        run_ours(fleet, remedy)
        Tenants(rig).run("team-b")
        assert not drive.has_secret

    return Trouble(doctor(fleet), follow)


@row(
    "cli.kubectl.orders._choose_targets",
    problem="no node that reports its devices has the labels rack=b",
    remedy="see `kubectl get nodes --show-labels`",
)
def labels_that_no_node_has(fleet, rig):
    storage.hba(rig)
    join(fleet, rig, withheld=1)
    fleet.plane.merge(f"{NODES}/{NODE}", {"metadata": {"labels": {"rack": "a"}}})

    def correct(_):
        shown = fleet.plane.kubectl("get", "nodes", "--show-labels")
        return ["release", "--keep-data", "-l", re.search(r"rack=\w+", shown)[0]]

    return refused(fleet, ["release", "--keep-data", "-l", "rack=b"], correct)


@row(
    "fleet.bulk._serving",
    problem="none of those nodes has the resource a.io/typo",
    remedy="name one that `kubectl vfio list` shows",
)
def resource_that_no_node_has(fleet, rig):
    storage.hba(rig)
    join(fleet, rig, withheld=1)

    def correct(remedy):
        assert DRIVES in succeeds(fleet, "list")
        return ["release", "--keep-data", "--resource", DRIVES]

    return refused(fleet, ["release", "--keep-data", "--resource=a.io/typo"], correct)


@row(
    "fleet.bulk._unidentified",
    problem="only its serial will show which resource it is of",
    remedy=f"run `{EXEC} -c prepare -- vfio-device-plugin selftest {A}`; then ask again",
)
def new_drive_whose_resource_is_in_doubt(fleet, rig, drives):
    plug(rig.host, A, drives("S1"), group=1, port="00:01.0")
    declare(rig, {"serial": "S1"})
    join(fleet, rig, devices=1)
    return refused(
        fleet, ["release", "--unknown", "--keep-data"], lambda said: run_in_pod(rig, said)
    )


@row(
    "cli.kubectl.orders._failure",
    problem=f"{A} (S1) on {NODE} has not been erased",
    remedy="do what `kubectl vfio doctor` says of it",
)
def erase_that_fails_while_one_waits(fleet, rig, drives, watch):
    drive = _retained(fleet, rig, drives, watch)
    drive.at_other_port = {1}

    def step(_):
        assert "write `singlePort: true`" in doctor(fleet)()
        declare(rig, singlePort=True)
        logged(rig, "applying the edited configuration")

    return refused(fleet, _ERASE, step)


@row(
    "fleet.bulk._why_left_out",
    problem="is being erased already, and may yet fail",
    remedy="run this again once `kubectl vfio list` no longer shows that",
)
def departure_while_a_scratch_drive_is_erased(fleet, rig, drives, watch):
    drive = _retained(fleet, rig, drives, watch)
    drive.may_finish.clear()
    succeeds(fleet, "release", NODE, A, "--erase")
    departure = ["release", "--retained-for=team-a", "--erase"]
    return refused(fleet, departure, lambda _: drive.may_finish.set())


def _until_history_has_the_erase(fleet, answer, step):
    def follow(remedy):
        step()
        until(lambda: "Result: erased" in run_ours(fleet, remedy), pause=0.2)

    def look():
        return (
            "it is erased" if "Result: erased" in said(fleet, "history", "--serial=S1") else answer
        )

    return Trouble(look, follow)


@row(
    "fleet.erases._why_no_receipt",
    problem="has not ended in time",
    remedy="it goes on, and `kubectl vfio history --serial S1` will have its receipt",
)
def erase_that_outlasts_the_timeout(fleet, rig, drives, watch):
    drive = _retained(fleet, rig, drives, watch)
    drive.may_finish.clear()
    answer = said(fleet, *_ERASE, "--timeout=5")
    assert "1 of 1 erases have yet to end" in answer
    return _until_history_has_the_erase(fleet, answer, drive.may_finish.set)


@row(
    "fleet.erases._why_no_receipt",
    problem="its erase was called off",
    remedy="take its data to be still there, "
    "unless `kubectl vfio history --serial S1` shows an erase",
)
def erase_that_is_called_off(fleet, rig, drives, watch):
    drive = _retained(fleet, rig, drives, watch)
    registers = rig.host.directory(A) / "registers"  # without them, the erase cannot begin
    registers.rename(aside := rig.directory / "registers")
    registers.mkdir()
    waiting = background(fleet.kubectl, *_ERASE, "-y")
    logged(rig, "is not erased")
    fleet.shows(NODE, withheld=1)
    storage.succeeds(rig, "retain", A, "--for=team-a")
    answer = waiting.result().stderr

    def erase_it_after_all():
        assert drive.has_secret
        registers.rmdir()
        aside.rename(registers)
        output_of(rig, "release", A, "--erase")()

    return _until_history_has_the_erase(fleet, answer, erase_it_after_all)
