"""`serve --cluster` and `kubectl vfio`, on a real API server."""

import json
import re
import signal

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import GPU, NODES, VFIONODES, address, install, pod_manifest
from tests.support import (
    GPUS,
    flat,
    free_address,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    run_pod,
)

A, B = address(1), address(2)


def test_every_nodes_devices_in_one_list(fleet):
    one, _ = fleet.node("one"), fleet.node("two", 1)
    one.plugin(GPUS)
    run_pod(one, "vm", {GPUS: [A]})
    one.run("quarantine", B, "--reason=fan \x1b[2J")
    fleet.shows("one", devices=2, owned=1, withheld=1)
    fleet.shows("two", free=1)
    local = report(one, "status")
    assert fleet.devices("--node=one") == [
        {**d, "node": "one", "stale": False, "cordoned": False} for d in local.values()
    ]
    assert [(d["node"], d["id"]) for d in fleet.devices("--state=free")] == [("two", A)]
    assert [d["id"] for d in fleet.devices("--pod=name-of-vm")] == [A]
    printed = fleet.kubectl("list").stdout
    assert (
        "pod default/name-of-vm" in printed and "fan \\x1b[2J" in printed and "\x1b" not in printed
    )
    assert re.search(r"one +2 +0 +1 +1 +0 +\d", fleet.plane.kubectl("get", "vfionodes"))
    owner = fleet.plane.api("GET", f"{VFIONODES}/one")["metadata"]["ownerReferences"][0]
    assert owner["uid"] == fleet.plane.api("GET", f"{NODES}/one")["metadata"]["uid"]


def test_it_writes_only_on_a_change_and_joins_a_burst(fleet):
    rig = fleet.node("one", 40)
    until(lambda: not fleet.shows("one", free=40)["findings"])
    before = fleet.writes()
    rig.kill()
    fleet.serve(rig)
    logged(rig, "is registered with kubelet", 2)
    assert fleet.kubectl("doctor").returncode == 0 and fleet.writes() == before
    for group in range(1, 41):
        rig.host.node(group).unlink()
    fleet.shows("one", withheld=40)
    assert fleet.writes() - before <= 3
    assert "the same holds for" in until(lambda: fleet.events())["one", "DeviceUnhealthy"]


def test_a_quarantine_is_applied_once_and_nothing_in_the_cluster_lifts_it(fleet):
    rig, plane = fleet.node("one"), fleet.plane
    fleet.shows("one", free=2)
    assert fleet.kubectl("quarantine", "one", "1:00.0", "--clear").returncode == 2
    assert fleet.kubectl("quarantine", "one", "01:00.0", "--reason=fan").returncode == 0
    health_becomes(rig, GPUS, {A: False, B: True})
    assert fleet.kubectl("quarantine", "one", A, "--clear").returncode == 0
    health_becomes(rig, GPUS, {A: True, B: True})
    with_clear = plane.api("GET", f"{VFIONODES}/one")["spec"]

    rig.run("quarantine", A, "--reason=local")
    rig.kill()
    plane.api("DELETE", f"{VFIONODES}/one")
    restored = {
        "apiVersion": "vfio.local/v1alpha1",
        "kind": "VFIONode",
        "metadata": {"name": "one"},
    }
    plane.apply({**restored, "spec": with_clear})
    fleet.serve(rig)
    assert A in fleet.shows("one", withheld=1)["quarantine"]
    plane.api("DELETE", f"{VFIONODES}/one")
    assert fleet.shows("one", withheld=1)["quarantine"] == {}
    assert "has no device" in fleet.kubectl("quarantine", "one", address(9), "--reason=x").stderr


def test_a_stale_report_is_marked_and_takes_a_quarantine(fleet):
    rig = fleet.node("one")
    fleet.shows("one", free=2)
    rig.kill()
    fleet.set_ready("one", False)
    listed = fleet.kubectl("list")
    assert listed.stdout.count("one (stale)") == 2 and "the node is not ready" in listed.stderr
    said = fleet.why("pod/p", limits={GPUS: 1})
    assert "Could not check: the report of one is stale" in said
    asked = fleet.kubectl("quarantine", "one", A, "--reason=fan", "--timeout=1")
    assert asked.returncode == 1 and "has not confirmed" in asked.stderr
    fleet.serve(rig)
    health_becomes(rig, GPUS, {A: False, B: True})


def test_a_node_may_write_only_its_own_status(fleet):
    fleet.node("one")
    fleet.shows("one", free=2)
    http, token = fleet.plane.http, {"Authorization": f"Bearer {fleet.register('two')}"}
    merge = {**token, "Content-Type": "application/merge-patch+json"}

    def create(name, **spec):
        body = {"apiVersion": "vfio.local/v1alpha1", "kind": "VFIONode", "metadata": {"name": name}}
        return http.post(
            VFIONODES, json={**body, "spec": spec}, headers=token, params={"dryRun": "All"}
        )

    until(lambda: "only about its own node" in create("three").text, 60, 0.2)
    assert "empty spec" in create("two", quarantine={A: {"id": "1", "clear": True}}).text
    erase = {"id": "1", "by": "x", "seen": 0, "serial": "S1"}
    assert not create("two", erase={A: erase}).is_success
    assert create("two").is_success
    assert (
        "only about its own"
        in http.patch(f"{VFIONODES}/one/status", content="{}", headers=merge).text
    )
    assert http.patch(f"{VFIONODES}/one", content="{}", headers=merge).status_code == 403


POOLS = [
    resource("a.io/x", {"address": A}, nodeSelector={"pool": "a"}, expect=1),
    resource("a.io/x", {"id": "10de:2236"}, nodeSelector={"pool": "b"}, expect=3),
]


def test_labels_choose_the_resources_and_hold_while_the_server_is_away(fleet):
    rig = fleet.node("one", resources=POOLS, labels={"pool": "a"})
    health_becomes(rig, "a.io/x", {A: True})
    fleet.plane.merge(f"{NODES}/one", {"metadata": {"labels": {"pool": "b"}}})
    health_becomes(rig, "a.io/x", {A: True, B: True})
    until(lambda: fleet.shows("one", free=2)["faults"])
    found = fleet.kubectl("doctor")
    assert found.returncode == 1 and "has only 2 of the 3 devices" in found.stdout
    assert fleet.kubectl("quarantine", "one", B, "--reason=fan").returncode == 0

    fleet.plane.server.send_signal(signal.SIGSTOP)
    try:
        rig.kill()
        fleet.serve(rig)
        health_becomes(rig, "a.io/x", {A: True, B: False})
        run_pod(rig, "vm", {"a.io/x": [A]})
        assert report(rig)[A]["resource"] == "a.io/x"
    finally:
        fleet.plane.server.send_signal(signal.SIGCONT)
    fleet.shows("one", owned=1, withheld=1)


def test_why_a_pod_is_pending(fleet):
    one, two = fleet.node("one", labels={"pool": "a"}), fleet.node("two")
    for rig in one, two:
        rig.plugin(GPUS)
    run_pod(one, "vm", {GPUS: [A]})
    two.run("quarantine", A, "--reason=fan")
    fleet.shows("one", owned=1)
    fleet.shows("two", withheld=1)
    fleet.plane.merge(f"{NODES}/two/status", {"status": {"capacity": {"b.io/theirs": "1"}}})

    assert f"no node has {GPUS}x; did you mean {GPUS}?" in fleet.why(
        "pod/a", limits={f"{GPUS}x": 1}
    )
    assert "are free, but no one node has 2" in fleet.why("pod/b", limits={GPUS: 2})
    said = fleet.why("pod/c", limits={GPUS: 3})
    assert "but 2 are free, 1 owned and 1 withheld" in said
    assert f"{A} on one is owned by pod default/name-of-vm" in said
    assert f"{A} on two is withheld: {A} is quarantined: fan" in said
    assert "on the nodes that can take it" in fleet.why(
        "pod/d", limits={GPUS: 1}, nodeSelector={"pool": "z"}
    )
    assert "Could not check: b.io/theirs is another" in fleet.why(
        "pod/e", limits={"b.io/theirs": 1}
    )

    fleet.plane.apply(pod_manifest("f", limits={GPUS: 1}))
    unschedulable = {"type": "PodScheduled", "status": "False", "message": "Insufficient cpu"}
    fleet.plane.merge(
        "/api/v1/namespaces/default/pods/f/status", {"status": {"conditions": [unschedulable]}}
    )
    assert (
        "Devices are not the cause" in (said := fleet.why("pod/f")) and "Insufficient cpu" in said
    )
    assert "has no pod nothing" in fleet.kubectl("why", "pod/nothing").stderr


def test_why_a_pod_waits_at_the_gate_which_is_an_event_too(fleet):
    rig = fleet.node("one")
    rig.plugin(GPUS)
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    uid = fleet.plane.apply(pod_manifest("new", limits={GPUS: 1}, nodeName="one"))["metadata"][
        "uid"
    ]
    rig.kubelet.admit(uid, "new", {GPUS: [A]})
    rig.host.start_pod(uid)
    refusal(rig.plugin(GPUS).pre_start, [A], 2)
    assert "name-of-old" in until(lambda: fleet.events())["new", "WaitingForDevice"]
    assert f"it waits at the gate on one: the IOMMU group of {A} belongs" in fleet.why("pod/new")


def test_why_with_a_claim(fleet):
    fleet.node("one", 1, [{**GPU, "api": "dra"}])
    fleet.shows("one", free=1)
    request = {
        "name": "r",
        "exactly": {"deviceClassName": "vfio-local-10de-2236.vfio.local", "count": 2},
    }
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "c"}}
    uses = [{"name": "c", "resourceClaimName": "c"}]
    assert "resourceclaims/c does not exist" in fleet.why("pod/a", resourceClaims=uses)
    fleet.plane.apply({**claim, "spec": {"devices": {"requests": [request]}}})
    assert "it needs 2 of vfio-local-10de-2236.vfio.local, but 1 are free" in fleet.why("pod/a")
    assert "served through DRA" in fleet.why("pod/b", limits={GPUS: 1})


@pytest.fixture
def kubevirt(fleet):
    """Stand-ins for its three kinds, which take any field."""
    kinds = "KubeVirt", "VirtualMachine", "VirtualMachineInstance"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in kinds:
        spec = {
            "group": "kubevirt.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        }
        header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        fleet.plane.define(
            {**header, "metadata": {"name": f"{kind.lower()}s.kubevirt.io"}, "spec": spec}
        )

    def make(kind, spec):
        body = {"apiVersion": "kubevirt.io/v1", "kind": kind, "metadata": {"name": "it"}}
        return fleet.plane.apply({**body, "spec": spec})

    yield make
    fleet.plane.kubectl("delete", "crd", *(f"{kind.lower()}s.kubevirt.io" for kind in kinds))


def test_why_a_vm_has_no_pod_and_doctor_reads_kubevirt_itself(fleet, kubevirt):
    for name in "one", "two":
        fleet.node(name, 1).host.node(1).unlink()
        fleet.shows(name, withheld=1)
    kubevirt("KubeVirt", {"configuration": {"permittedHostDevices": {}}})
    spec = {"domain": {"devices": {"gpus": [{"name": "a", "deviceName": GPUS}]}}}
    kubevirt("VirtualMachine", {"template": {"spec": spec}})
    assert f"KubeVirt does not permit {GPUS}" in fleet.why("vm/it")
    uid = kubevirt("VirtualMachineInstance", spec)["metadata"]["uid"]
    fleet.plane.apply(
        pod_manifest("launcher", labels={"kubevirt.io/created-by": uid}, limits={GPUS: 1})
    )
    assert "0 are free, 0 owned and 2 withheld" in fleet.why("vmi/it")
    found = json.loads(fleet.kubectl("doctor", "-o", "json").stdout)["findings"]
    assert [(each["check"], each["nodes"]) for each in found] == [
        ("no-node", ["one", "two"]),
        ("kubevirt", []),
        ("kubevirt", []),
    ]


def test_no_cluster_no_rights_and_no_crd_each_get_a_plain_message(fleet, tmp_path):
    def said(kubeconfig):
        result = fleet.kubectl("list", kubeconfig=kubeconfig)
        assert result.returncode == 1
        return flat(result.stderr)

    plane = fleet.plane
    assert "kubectl cannot use the kubeconfig" in said(tmp_path / "none")
    assert "cannot use the API server" in said(
        plane.kubeconfig_for("x", f"https://{free_address()}")
    )
    assert "is forbidden" in (text := said(plane.kubeconfig_for("nobody"))) and "-viewer" in text
    plane.kubectl("delete", "crd", "vfionodes.vfio.local")
    try:
        assert "set `cluster.enabled: true`" in said(plane.kubeconfig)
    finally:
        install(plane)


def test_a_node_that_is_gone_keeps_its_labels(fleet):
    rig = fleet.node("one", resources=POOLS, labels={"pool": "a"})
    fleet.shows("one", free=1)
    fleet.plane.api("DELETE", f"{NODES}/one")
    later = {"spec": {"quarantine": {A: {"id": "1", "reason": "fan"}}}}
    fleet.plane.merge(f"{VFIONODES}/one", later)
    health_becomes(rig, "a.io/x", {A: False})


def test_both_doctors_agree(fleet, holders):
    rig = fleet.node("one", 3, [{**GPU, "expect": 4}, resource("a.io/none", {"vendor": "ffff"})])
    rig.plugin(GPUS)
    run_pod(rig, "vm", {GPUS: [A]})
    rig.run("quarantine", B, "--reason=fan")
    holders.hold(rig.host.node(3))
    fleet.shows("one", owned=1, withheld=2)
    local = json.loads(rig.run("doctor", "-o", "json").stdout)["findings"]
    remote = json.loads(fleet.kubectl("doctor", "-o", "json").stdout)["findings"]
    assert len(local) == 4 and remote == [{**each, "nodes": ["one"]} for each in local]


def test_a_kubevirt_resource_of_a_strange_shape_is_only_unchecked(fleet, kubevirt):
    fleet.node("one")
    fleet.shows("one", free=2)
    kubevirt("KubeVirt", {"configuration": {"permittedHostDevices": "all"}})
    spec = {"domain": {"devices": {"gpus": [{"name": "gpu", "deviceName": GPUS}]}}}
    kubevirt("VirtualMachine", {"template": {"spec": spec}})
    assert "KubeVirt's settings" in fleet.why("vm/it")
    findings = json.loads(fleet.kubectl("doctor", "-o", "json").stdout)["findings"]
    assert any("permittedHostDevices" in each["problem"] for each in findings)
