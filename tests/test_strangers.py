"""A tenant's drive is kept out of other tenants' way, and a stranger that does wait is named."""

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import PODS, pod_manifest
from tests.nvme import SECRET, plug
from tests.remedies import storage
from tests.remedies.kubectlvfio import join
from tests.remedies.table import doctor
from tests.support import (
    GPUS,
    config,
    flat,
    free_address,
    get,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    start,
)
from tests.tenants import DRIVES, A, B, Tenants, declare
from tests.virtcontroller import VirtController

C, GPU = "0000:03:00.0", "0000:09:00.0"
LAUNCHER = "virt-launcher-it-x1y2z"


@pytest.fixture
def pool(rig, host, drives):
    """Three drives of one resource, of which the first is retained and the others are free."""
    made = [drives(f"S{number}") for number in (1, 2, 3)]
    declare(rig, reclaimPolicy="erase")
    for number, (address, drive) in enumerate(zip((A, B, C), made, strict=True), start=1):
        plug(host, address, drive, group=number, port=f"00:0{number}.0")
        storage.read_serial(rig, address)
        storage.succeeds(rig, "release", address, "--keep-data")
    storage.succeeds(rig, "retain", A, "--for=team-a")
    return made


@pytest.mark.parametrize(("policy", "first"), [("erase", B), ("reuse", B), ("retain", A)])
def test_a_pool_that_is_for_all_hands_out_its_free_drives_first(rig, pool, policy, first):
    declare(rig, reclaimPolicy=policy)
    plugin = start(rig, DRIVES)
    assert plugin.prefer(1, [A, B, C]) == [first]
    assert plugin.prefer(1, [A]) == [A]


def test_a_drive_that_is_being_erased_is_better_than_a_retained_one(rig, pool):
    plugin = start(rig, DRIVES)
    Tenants(rig).visit("team-b", B)
    logged(rig, "is being erased")
    assert plugin.prefer(1, [A, B]) == [B]


def test_the_scheduler_gives_a_claim_the_free_drives_first(fleet, rig, pool, scheduler):
    declare(rig, reclaimPolicy="erase", api="dra")
    join(fleet, rig, devices=3)
    fleet.allocatable(rig.node_name, {})
    selector = {"cel": {"expression": 'device.driver == "vfio.local"'}}
    request = {"name": "drive", "exactly": {"deviceClassName": "any.vfio.local", "count": 2}}
    for kind, name, spec in (
        ("DeviceClass", "any.vfio.local", {"selectors": [selector]}),
        ("ResourceClaim", "two", {"devices": {"requests": [request]}}),
    ):
        manifest = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}}
        fleet.plane.apply({**manifest, "spec": spec})
    fleet.callback(
        fleet.plane.api, "DELETE", "/apis/resource.k8s.io/v1/deviceclasses/any.vfio.local"
    )
    fleet.plane.apply(
        pod_manifest("vm", resourceClaims=[{"name": "c", "resourceClaimName": "two"}])
    )

    claim = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/two"
    allocation = until(lambda: fleet.plane.api("GET", claim)["status"].get("allocation"), 60, 0.2)
    given = {result["device"] for result in allocation["devices"]["results"]}
    assert len(given) == 2 and not any("01-00" in name for name in given)


def stranger_waits(rig, name=f"default/{LAUNCHER}"):
    """A pod that has been allocated team-a's controller and a GPU, and is refused at the gate."""
    rig.plugin(DRIVES)
    rig.kubelet.admit("stranger", name, {DRIVES: [A], GPUS: [GPU]})
    rig.host.start_pod("stranger")
    return refusal(rig.plugin(GPUS).pre_start, [GPU], 2)


@pytest.fixture
def retained(rig):
    storage.hba(rig)
    rig.host.add(GPU, group=9)
    rig.configure(config(resource(DRIVES, {"id": storage.HBA}), resource(GPUS, {"address": GPU})))
    storage.succeeds(rig, "retain", A, "--for=team-a")


def test_doctor_and_the_metric_name_the_stranger_and_what_else_it_keeps(rig, retained):
    start(rig, DRIVES, f"--metrics-address={(address := free_address())}")
    assert "team-a" not in stranger_waits(rig)
    said = until(lambda: LAUNCHER in (text := doctor(rig)()) and text)
    assert (
        f"no other pod gets its 1 of {GPUS}; stop its VM with `virtctl stop it -n default`" in said
    )
    assert "`retainFor: team-a`" in said and "--for" not in said and "release" not in said
    assert (
        f'vfio_dp_waiting_stranger{{address="{A}",also_keeps="1 of {GPUS}",pod_name="{LAUNCHER}",'
        f'pod_namespace="default",resource="{DRIVES}",retained_for="team-a"}} 1.0'
    ) in get(address, "/metrics")[1]


def test_a_pod_that_only_waits_for_an_erase_is_no_stranger(rig, pool):
    start(rig, DRIVES)
    tenants = Tenants(rig, device=B)
    rig.kubelet.delete(tenants.run("team-a"))
    tenants.admit("team-b")
    refusal(rig.plugin(DRIVES).pre_start, [B], 2)
    assert "can never start" not in until(lambda: "cannot start" in (t := doctor(rig)()) and t)


def test_an_owner_is_no_stranger_when_retain_for_is_edited(rig, retained, holders):
    start(rig, DRIVES)
    Tenants(rig).run("team-a")
    rig.configure(config(resource(DRIVES, {"id": storage.HBA}, retainFor="team-b")))
    logged(rig, "applying the edited configuration")
    holders.hold(rig.host.root / "dev/vfio/1")
    refusal(rig.plugin(DRIVES).pre_start, [A], 2)
    assert "can never start" not in until(lambda: "cannot start" in (t := doctor(rig)()) and t)


def test_why_names_the_stranger_to_both_sides(fleet, rig, retained):
    join(fleet, rig, retained=1)
    pod = fleet.plane.apply(pod_manifest(LAUNCHER, limits={DRIVES: 1}, nodeName=rig.node_name))
    rig.kubelet.admit(pod["metadata"]["uid"], f"default/{LAUNCHER}", {DRIVES: [A], GPUS: [GPU]})
    rig.host.start_pod(pod["metadata"]["uid"])
    refusal(rig.plugin(DRIVES).pre_start, [A], 2)
    fleet.plane.apply(pod_manifest("db", "team-a", limits={DRIVES: 1}))
    fleet.callback(fleet.plane.api, "DELETE", PODS.replace("default", "team-a"))
    for asked in [LAUNCHER], ["db", "-n", "team-a"]:
        said = until(
            lambda a=asked: "virtctl stop it" in (t := flat(fleet.kubectl("why", *a).stdout)) and t
        )
        assert f"pod default/{LAUNCHER} can never start" in said and f"1 of {GPUS}" in said


@pytest.mark.parametrize("name", ["it", "long-" * 10 + "name"])
def test_the_waiting_vm_gets_an_event(fleet, rig, retained, name):
    kubevirt = VirtController(fleet)
    vm = kubevirt.make("VirtualMachine", {}, name)["metadata"]
    owner = {
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachine",
        "name": name,
        "uid": vm["uid"],
    }
    instance = kubevirt.make(
        "VirtualMachineInstance",
        {},
        name,
        metadata={"name": name, "ownerReferences": [owner]},
        status={"activePods": {"stranger": rig.node_name}},
    )["metadata"]
    join(fleet, rig, retained=1)
    stranger_waits(rig, "default/" + f"virt-launcher-{name}-"[:58] + "x1y2z")
    for uid in vm["uid"], instance["uid"]:
        path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={uid}"
        (event,) = until(lambda path=path: fleet.plane.api("GET", path)["items"])
        assert event["reason"] == "WaitingForDevice" and "team-a" not in event["message"]
        assert "holds another namespace's data; stop this pod or its VM" in event["message"]


@pytest.mark.parametrize("policy", ["erase", "retain"])
def test_kubevirts_temporary_pod_strands_no_drive(rig, host, pool, watch, policy):
    """It has the VM's devices, ends at once, and is deleted before the VM's own pod is made."""
    declare(rig, reclaimPolicy=policy)
    plugin, tenants = start(rig, DRIVES), Tenants(rig)
    watch()
    (temporary_has,) = plugin.prefer(1, [B, C])
    temporary = tenants.run("team-b", temporary_has)
    assert plugin.prefer(1, [B, C]) != [temporary_has]
    host.end_pod(temporary)
    rig.kubelet.delete(temporary)

    (vm_has,) = plugin.prefer(1, [B, C])
    tenants.run("team-b", vm_has)
    pool[(A, B, C).index(vm_has)].namespaces[1][9] = SECRET
    (other,) = {B, C} - {vm_has}
    until(lambda: report(rig, "status")[other]["dataState"] == "free")
    health_becomes(rig, DRIVES, dict.fromkeys((A, B, C), True))
    assert pool[(A, B, C).index(vm_has)].namespaces[1][9] == SECRET
