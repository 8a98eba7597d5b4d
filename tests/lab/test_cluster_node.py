"""Both APIs side by side, on a node as the users have it."""

import json

import pytest

from tests.lab.claims import OWN_CLAIM, V1, published, request
from tests.lab.conftest import EDU, NIC, SPARE
from tests.lab.guest import eventually
from tests.support import resource

VALUES = {
    "resources": [
        resource("example.com/plain", {"address": EDU}),
        resource("example.com/edu", {"address": SPARE}, api="dra"),
    ]
}


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    template = {"spec": {"devices": {"requests": [request(1)]}}}
    bare_cluster.make(V1, "ResourceClaimTemplate", "own", template)
    return bare_cluster


def one_on_each_api(cluster, **keywords):
    return [
        cluster.pod("plain", {"example.com/plain": 1}, **keywords),
        cluster.pod("dra", claim=OWN_CLAIM, **keywords),
    ]


@pytest.mark.slow
def test_the_hand_off_where_containers_run_outside_their_pods_slice(cluster):
    """That is so where kubelet has the systemd driver, and containerd has not."""
    cluster.sh("lab-cluster systemd-cgroup false")
    try:
        cluster.install({**VALUES, "handoffGuard": "pods"})  # so that only cgroups can tell
        old = [pod.started() for pod in one_on_each_api(cluster)]
        for pod in old:
            assert ".slice:cri-containerd:" in cluster.read(f"/proc/{pod.pid}/cgroup")
            pod.force_while_terminating()
        new = [pod.waits() for pod in one_on_each_api(cluster)]
        for pod in old:
            pod.end()
        assert all(pod.has_it_alone() for pod in new)
    finally:
        cluster.sh("lab-cluster systemd-cgroup true")


@pytest.mark.slow
def test_after_a_reboot_new_pods_run_and_no_owner_is_stale(cluster):
    cluster.install(VALUES)
    old = [pod.started() for pod in one_on_each_api(cluster)]
    cluster.reboot()
    assert all(pod.uid in cluster.read("/var/lib/vfio-device-plugin/state.json") for pod in old)
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    eventually(lambda: {pod.status["phase"] for pod in old} == {"Failed"}, 400)
    eventually(lambda: published(cluster), 400)
    cluster.allocatable("example.com/plain", 1)
    new = one_on_each_api(cluster)
    assert all(pod.has_it_alone() for pod in new)
    devices = json.loads(cluster.in_plugin("vfio-device-plugin status -o json"))["devices"]
    assert [device["pod"]["uid"] for device in devices] == [pod.uid for pod in new]
    assert not any(pod.uid in cluster.read("/var/lib/vfio-device-plugin/state.json") for pod in old)


@pytest.mark.slow
def test_a_nic_goes_to_a_pod_and_back_by_edits_alone_and_returns_after_a_reboot(bare_cluster):
    cluster, nic = bare_cluster, resource("example.com/nic", {"address": NIC}, prepare=True)

    def declare(*resources):
        cluster.install({"prepare": {"watch": True, "restore": True}, "resources": [*resources]})

    def containers():
        return [each["containerID"] for each in cluster.plugin["status"]["containerStatuses"]]

    declare()
    ours = containers()
    declare(nic)
    cluster.allocatable("example.com/nic", 1)
    pod = cluster.pod("vm", {"example.com/nic": 1})
    assert pod.has_it_alone()
    declare()
    eventually(lambda: "`prepare` waits" in cluster.in_plugin("vfio-device-plugin status"))
    assert cluster.driver(NIC) == "vfio-pci"
    pod.delete()
    pod.end()
    eventually(lambda: cluster.driver(NIC) == "e1000e")
    assert containers() == ours

    declare(nic, resource("example.com/edu", {"address": SPARE}, api="dra", prepare=True))
    cluster.make(
        V1, "ResourceClaimTemplate", "own", {"spec": {"devices": {"requests": [request(1)]}}}
    )
    cluster.allocatable("example.com/nic", 1)
    old = [
        cluster.pod("vm", {"example.com/nic": 1}).started(),
        cluster.pod("dra", claim=OWN_CLAIM).started(),
    ]
    cluster.reboot()
    eventually(lambda: cluster.driver(NIC) == cluster.driver(SPARE) == "vfio-pci", 400)
    eventually(lambda: {pod.status["phase"] for pod in old} == {"Failed"}, 400)
    cluster.allocatable("example.com/nic", 1)
    assert cluster.pod("again", {"example.com/nic": 1}).has_it_alone()
    cluster.stop_plugin()  # or it would bind them again after the reset


@pytest.mark.slow
def test_the_probes_reach_a_pod_that_has_only_an_ipv6_address(bare_cluster):
    cluster, network = bare_cluster, "/etc/cni/net.d/lab.conflist"
    cluster.stop_plugin()
    before = cluster.read(network)
    cluster.write(network, before.replace("10.88.0.0/24", "fd00:88::/64").replace("cni0", "cni6"))
    try:
        cluster.sh("systemctl restart containerd; until ctr version; do sleep 1; done")
        cluster.install({"serveAll": True})
        (address,) = cluster.plugin["status"]["podIPs"]
        assert address["ip"].startswith("fd00:88:")
    finally:
        cluster.stop_plugin()
        cluster.write(network, before)
        cluster.sh("systemctl restart containerd; until ctr version; do sleep 1; done")
