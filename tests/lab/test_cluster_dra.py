"""DRA on the real scheduler, API server and kubelet, with the chart's RBAC and policies."""

import json
from functools import partial

import pytest

from tests.lab.claims import OWN_CLAIM, V1, published, request, slices
from tests.lab.cluster import Cluster, Pod, pod_spec
from tests.lab.conftest import EDU, SPARE
from tests.lab.guest import INSIDE, PYTHON, eventually
from tests.support import resource

CLAIMS = f"/apis/{V1}/namespaces/default/resourceclaims"
VALUES = {"resources": [resource("example.com/edu", {"id": "1234:11e8"}, api="dra")]}
SHARED_CLAIM = {"resourceClaimName": "shared"}
slow = pytest.mark.slow


def claim_status(cluster):
    return cluster.api("GET", f"{CLAIMS}/shared")["status"]


@pytest.fixture
def cluster(bare_cluster):
    cluster = bare_cluster
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    cluster.install(VALUES)
    eventually(lambda: published(cluster) == ["pci-0000-41-00-0", "pci-0000-81-00-0"])
    cluster.make(
        V1, "ResourceClaimTemplate", "own", {"spec": {"devices": {"requests": [request(1)]}}}
    )
    yield cluster
    cluster.tidy()
    eventually(lambda: not cluster.api("GET", CLAIMS)["items"])


@pytest.fixture
def shared(cluster):
    return cluster.make(V1, "ResourceClaim", "shared", {"devices": {"requests": [request(1)]}})


def free_by_hand(cluster):
    cluster.typed("docs/dra.md", "echo .* kubectl apply", NAME="shared")


def test_a_claim_by_numa_node_gets_its_group_and_waits_for_a_force_deleted_pod(cluster):
    file = (
        "/var/run/kubernetes.io/dra-device-attributes/"
        "resourceclaimtemplates/device/card/vfio.local-metadata.json"
    )
    pod = cluster.pod("old", claim=OWN_CLAIM, user=107, then=f"cat {file}")
    assert pod.has_it_alone()
    assert f"PCI_RESOURCE_EXAMPLE_COM_EDU={SPARE}\n" in pod.output
    assert f"nodes: /dev/vfio/{cluster.group(SPARE)} /dev/vfio/vfio\n" in pod.output
    _, metadata = [json.loads(line) for line in pod.output.splitlines() if line.startswith("{")]
    attributes = metadata["requests"][0]["devices"][0]["attributes"]
    assert attributes["resource.kubernetes.io/pciBusID"] == {"string": SPARE}
    cluster.hand_over(pod, claim=OWN_CLAIM)


@slow
def test_a_second_pod_on_a_claim_stays_pending_until_the_first_is_really_gone(cluster, shared):
    first = cluster.pod("first", claim=SHARED_CLAIM).started()
    second = cluster.pod("second", claim=SHARED_CLAIM)
    eventually(lambda: "serves one pod at a time" in second.events)
    first.force_while_terminating()
    eventually(lambda: "NodeUnprepareResources failed for claim default/shared" in cluster.log)
    assert second.output == ""
    first.end()
    assert second.has_it_alone()


@slow
def test_a_consumer_that_is_no_pod_keeps_the_device_on_both_apis(cluster, shared):
    def reserve(consumers):
        patch = {"status": {"reservedFor": consumers}}
        cluster.api("PATCH", f"{CLAIMS}/shared/status", patch, "application/merge-patch+json")

    pod = cluster.pod("launcher", claim=SHARED_CLAIM, grace=1).started()
    vm = {"apiGroup": "kubevirt.io", "resource": "virtualmachines", "name": "vm", "uid": "vm-uid"}
    reserve([*claim_status(cluster)["reservedFor"], vm])
    pod.delete()
    eventually(lambda: not cluster.pods())
    assert "devices" not in claim_status(cluster)  # so Unprepare has come and gone

    cluster.install(
        {"resources": [resource("example.com/edu", {"address": SPARE})], "dra": {"keep": True}}
    )
    eventually(
        lambda: (
            "belongs to virtualmachines.kubevirt.io/vm through claim default/shared" in cluster.log
        )
    )
    successor = cluster.pod("successor", {"example.com/edu": 1})
    eventually(lambda: "Insufficient example.com/edu" in successor.events)
    reserve([])
    assert successor.has_it_alone()


@slow
def test_another_drivers_status_entry_survives(cluster):
    pool = {"name": "other", "generation": 1, "resourceSliceCount": 1}
    other = {
        "driver": "other.example.com",
        "nodeName": "lab",
        "pool": pool,
        "devices": [{"name": "thing"}],
    }
    # That driver is made up: its device is allocated, but kubelet cannot start the pod.
    cluster.make(V1, "ResourceSlice", "other", other)
    cluster.make(
        V1,
        "DeviceClass",
        "other",
        {"selectors": [{"cel": {"expression": 'device.driver == "other.example.com"'}}]},
    )
    requests = [request(1), {"name": "thing", "exactly": {"deviceClassName": "other"}}]
    claim = cluster.make(V1, "ResourceClaim", "shared", {"devices": {"requests": requests}})
    pod = cluster.pod("both", claim=SHARED_CLAIM)
    eventually(lambda: claim_status(cluster).get("reservedFor"))
    theirs = {
        "driver": "other.example.com",
        "pool": "other",
        "device": "thing",
        "data": {"kept": True},
    }
    manifest = {"apiVersion": V1, "kind": "ResourceClaim", "metadata": {"name": "shared"}}
    cluster.apply({**manifest, "status": {"devices": [theirs]}}, "other.example.com", "/status")

    def drivers():
        return sorted(entry["driver"] for entry in claim_status(cluster)["devices"])

    def drivers_after(call):
        cluster.sh(f"{PYTHON} {INSIDE}/dracall.py {call} default shared {claim['metadata']['uid']}")
        return drivers()

    assert drivers_after("NodePrepareResources") == ["other.example.com", "vfio.local"]
    free_by_hand(cluster)
    assert drivers() == ["other.example.com"]
    assert drivers_after("NodePrepareResources") == ["other.example.com", "vfio.local"]
    assert drivers_after("NodeUnprepareResources") == ["other.example.com"]
    assert claim_status(cluster)["devices"][0]["data"] == {"kept": True}
    assert pod.output == ""


@slow
def test_the_claim_of_a_lost_node_stays_allocated_until_it_is_freed_by_hand(cluster, shared):
    pod = cluster.pod("lost", claim=SHARED_CLAIM).started()
    cluster.sh("lab-cluster stop-kubelet")
    try:
        pod.delete(force=True)
        eventually(lambda: "stays allocated" in cluster.read("/var/log/kube-controller-*.log"))
        assert "allocation" in claim_status(cluster)
        free_by_hand(cluster)
        eventually(lambda: "allocation" not in claim_status(cluster))
    finally:
        cluster.sh("lab-cluster start-kubelet")
    assert cluster.pod("next", claim=SHARED_CLAIM).has_it_alone()


@slow
def test_a_pods_status_follows_the_health_of_its_device(cluster):
    def health():
        claims = pod.status["containerStatuses"][0].get("allocatedResourcesStatus", [])
        return [device["health"] for claim in claims for device in claim.get("resources", [])]

    cluster.restart_kubelet("vfio.local", "--feature-gates=ResourceHealthStatus=true")
    # Kubelet 1.34 looks a claim's health up under the pod's own name for it.
    cluster.make(V1, "ResourceClaim", "device", {"devices": {"requests": [request(1)]}})
    pod = cluster.pod("vm", claim={"resourceClaimName": "device"}).started()
    eventually(lambda: health() == ["Healthy"])
    cluster.in_plugin(f"vfio-device-plugin quarantine {SPARE} --reason suspect")
    try:
        eventually(lambda: health() == ["Unhealthy"])
        eventually(lambda: published(cluster) == ["pci-0000-41-00-0"])
    finally:
        cluster.in_plugin(f"vfio-device-plugin quarantine --clear {SPARE}")
    eventually(lambda: health() == ["Healthy"])
    cluster.restart_kubelet("vfio.local")


@slow
def test_the_scheduler_finds_a_device_in_the_last_of_several_slices(cluster):
    """On a second node, which has a simulated host and no kubelet."""
    cluster.stop_plugin()
    cluster.make("v1", "Node", "big", {})
    room = {"status": {"allocatable": {"pods": "1"}}}
    cluster.api("PATCH", "/api/v1/nodes/big/status", room, "application/merge-patch+json")
    pid = cluster.spawn(f"{PYTHON} {INSIDE}/bignode.py", "/run/big.log")

    def sizes():
        found = [each["spec"] for each in slices(cluster) if each["spec"]["nodeName"] == "big"]
        return sorted(len(spec["devices"]) for spec in found)

    eventually(lambda: sizes() == [44, 128, 128])
    cluster.make(V1, "ResourceClaim", "shared", {"devices": {"requests": [request(7)]}})
    spec = {**pod_spec(claim=SHARED_CLAIM, grace=0), "tolerations": [{"operator": "Exists"}]}
    pod = Pod(cluster, cluster.make("v1", "Pod", "far", spec))
    allocation = eventually(lambda: claim_status(cluster).get("allocation"))
    pod.delete(force=True)
    cluster.end(pid)
    (result,) = allocation["devices"]["results"]
    assert (result["pool"], result["device"]) == ("big", "pci-012b-01-00-0")


@slow
def test_restarts_leave_a_running_pod_alone_and_the_slices_return(cluster):
    pod = cluster.pod("vm", claim=OWN_CLAIM).started()
    output, (before,) = pod.output, slices(cluster)
    cluster.restart_kubelet("vfio.local")
    eventually(
        lambda: [
            each for each in slices(cluster) if each["metadata"]["uid"] != before["metadata"]["uid"]
        ]
    )
    cluster.install({**VALUES, "podAnnotations": {"rolled": "once"}})
    eventually(lambda: len(published(cluster)) == 2)
    assert f'pod_uid="{pod.uid}"' in cluster.metrics()
    assert (pod.output, pod.status["phase"]) == (output, "Running")
    cluster.sh(f"kill -0 {pod.pid}")


@slow
def test_twenty_hand_offs_in_a_row_on_each_api(cluster):
    """Side by side, on a device each, which halves the time."""
    plain = resource("example.com/plain", {"address": EDU})
    cluster.install({"resources": [plain, *VALUES["resources"]]})

    def next_pods():
        return [cluster.pod("plain", {"example.com/plain": 1}), cluster.pod("dra", claim=OWN_CLAIM)]

    new = [pod.started() for pod in next_pods()]
    for _ in range(20):
        old = new
        for pod in old:
            pod.force_while_terminating()
        new = [pod.waits() for pod in next_pods()]
        for pod in old:
            pod.end()
        assert all(pod.has_it_alone() for pod in new)


def printing(cluster, name, resources, **spec):
    """A pod whose containers have these resources. Returns what each was told, and which nodes."""
    script = "echo $PCI_RESOURCE_EXAMPLE_COM_EDU /dev/vfio/[0-9]* > /shared/$0.told; exec sleep inf"
    containers = [
        {
            "name": f"c{n}",
            "image": "lab/busybox:1",
            "command": ["sh", "-c", script, f"{name}{n}"],
            "resources": each,
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        for n, each in enumerate(resources)
    ]
    volumes = [{"name": "shared", "hostPath": {"path": "/run/shared"}}]
    cluster.make(
        "v1",
        "Pod",
        name,
        {"containers": containers, "volumes": volumes, "terminationGracePeriodSeconds": 1, **spec},
    )
    files = [f"/run/shared/{name}{n}.told" for n in range(len(resources))]
    return [eventually(partial(cluster.read, file)).split() for file in files]


def own(cluster, *addresses):
    return [",".join(addresses), *sorted(f"/dev/vfio/{cluster.group(a)}" for a in addresses)]


@slow
def test_each_container_of_one_claim_is_told_of_its_own_devices_alone(cluster):
    devices = {"requests": [request(0, "left"), request(1, "right")]}
    cluster.make(V1, "ResourceClaimTemplate", "two", {"spec": {"devices": devices}})
    uses = [
        {"claims": [{"name": "c", **each}]}
        for each in ({"request": "left"}, {"request": "right"}, {})
    ]
    told = printing(
        cluster, "three", uses, resourceClaims=[{"name": "c", "resourceClaimTemplateName": "two"}]
    )
    assert told == [own(cluster, EDU), own(cluster, SPARE), own(cluster, EDU, SPARE)]


class GatedCluster(Cluster):
    GATES = "DRAExtendedResource=true"


def one_spec_runs(cluster, **settings):
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    cluster.install({"resources": [resource("example.com/edu", {"id": "1234:11e8"}, **settings)]})
    told = printing(cluster, "same", [{"limits": {"example.com/edu": 1}}] * 2)
    assert sorted(told) == [own(cluster, EDU), own(cluster, SPARE)]


@slow
def test_one_spec_runs_under_the_device_plugin(bare_cluster):
    one_spec_runs(bare_cluster)


@slow
def test_the_same_spec_runs_under_dra_as_an_extended_resource(guests):
    one_spec_runs(cluster := guests.get(GatedCluster), api="dra", extendedResource=True)
    assert all(
        each["claim"]
        for each in json.loads(cluster.in_plugin("vfio-device-plugin status -o json"))["devices"]
    )
    assert "Faults: 0" in cluster.in_plugin("vfio-device-plugin doctor")
