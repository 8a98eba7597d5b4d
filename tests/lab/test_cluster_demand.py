"""A real NIC follows demand, with the chart's controller and the manual's example."""

import json
import time

import pytest
import yaml

from deviceplugin.core.names import device_class
from tests.lab.claims import V1, published
from tests.lab.cluster import PLUGIN_PODS
from tests.lab.conftest import IGB
from tests.lab.guest import eventually
from tests.support import TOP, flat

pytestmark = pytest.mark.slow
VF, NIC = "example.com/vf", "example.com/nic"
VFIONODE = "/apis/vfio.local/v1alpha1/vfionodes/lab"
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


def card(cluster):
    status = cluster.api("GET", VFIONODE, also=[404]).get("status")
    return next(iter(status.get("cards") or ()), {}) if isinstance(status, dict) else {}


@pytest.fixture(params=["device-plugin", "dra"])
def api(request):
    return request.param


@pytest.fixture
def cluster(bare_cluster, api):
    values = yaml.safe_load((TOP / "examples/on-demand-nic.yaml").read_text())
    for resource in values["resources"]:
        resource["api"] = api
        wanted = {"name": "card", "exactly": {"deviceClassName": device_class(resource["name"])}}
        template = {"spec": {"devices": {"requests": [wanted]}}}
        bare_cluster.make(V1, "ResourceClaimTemplate", resource["name"].split("/")[1], template)
    bare_cluster.sh("modprobe igb")
    bare_cluster.run("kubectl delete vfionode lab")  # with the trials of an earlier test
    bare_cluster.install(values)
    eventually(
        lambda: (
            (card(bare_cluster).get("state"), card(bare_cluster).get("reason"))
            == ("unassigned", None)
        )
    )
    return bare_cluster


def pod(cluster, api, resource):
    name = resource.split("/")[1]
    if api == "dra":
        return cluster.pod(name, claim={"resourceClaimTemplateName": name})
    return cluster.pod(name, {resource: 1})


def assign(cluster, resource):
    request = {"id": str(time.time()), "by": "admin", "resource": resource}
    cluster.api(
        "PATCH", VFIONODE, {"spec": {"assign": {IGB: request}}}, "application/merge-patch+json"
    )


def change(cluster, resource):
    assign(cluster, resource)
    eventually(lambda: {"resource": resource, "state": "ready"}.items() <= card(cluster).items())


def test_a_pod_gets_a_vf_the_next_the_whole_nic_and_back_again_across_a_reboot(cluster, api):
    def follows(old, resource):
        new = pod(cluster, api, resource)
        eventually(lambda: "every card that could serve it is in use" in new.events)
        assert new.output == "" and cluster.run(f"kill -0 {old.pid}")[0] == 0
        old.end()  # and it is not deleted, like the pod of a VM that has shut itself down
        assert new.has_it_alone() and "a card on lab is being prepared for it" in new.events
        return new

    first = pod(cluster, api, VF)
    eventually(lambda: "has not passed a trial" in first.events)
    print(tried := cluster.sh(f"kubectl vfio assign lab {IGB} --try --timeout 200", 600))
    assert "4 VFs 4" in flat(tried) and "the whole card 1" in flat(tried)
    assert first.has_it_alone() and "0000:02:1" in first.output

    whole = follows(first, NIC)
    assert IGB in whole.output and cluster.driver(IGB) == "vfio-pci"
    last = follows(whole, VF)
    assert cluster.driver(IGB) == "igb"

    after_reboot = pod(cluster, api, NIC)
    eventually(lambda: "is in use" in after_reboot.events)
    cluster.reboot()
    cluster.sh("modprobe igb")  # which the guest does not load by itself
    if api == "dra":  # there a pod may come back, with its claim
        last.delete(force=True)
        eventually(lambda: not last.output or cluster.run(f"kill -9 {last.pid}"))
    eventually(lambda: "started" in after_reboot.output, 600)
    assert after_reboot.has_it_alone() and IGB in after_reboot.output
    follows(after_reboot, VF)
    assert card(cluster)["failure"] is None

    (controller,) = [
        p for p in cluster.api("GET", PLUGIN_PODS)["items"] if "controller" in p["metadata"]["name"]
    ]
    assert controller["status"]["containerStatuses"][0]["ready"]
    assert cluster.sh("ps -o uid= -p $(pgrep -f '^/opt/venv/bin/python.* controller')").split() == [
        "65532"
    ]


def test_the_window_in_which_the_scheduler_sees_withdrawn_devices(cluster, api):
    """Prints the figures for docs/on-demand.md. Run it with -s."""

    def node_offers(resource):
        if api == "dra":
            stored = json.loads(cluster.read("/var/lib/vfio-device-plugin/assignments.json"))
            return stored["cards"][0]["choice"]["resource"] == resource
        return json.loads(cluster.read(CHECKPOINT))["Data"]["RegisteredDevices"].get(resource)

    def scheduler_sees(resource):
        if api == "dra":
            return len(published(cluster)) == (4 if resource == VF else 1)
        return (
            cluster.api("GET", "/api/v1/nodes/lab")["status"]["allocatable"].get(resource, "0")
            != "0"
        )

    def when_it_ends(condition):
        deadline = time.monotonic() + 120
        while condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return time.monotonic()

    def withdraw(old, new):
        eventually(lambda: scheduler_sees(old) and card(cluster)["state"] == "ready")
        assign(cluster, new)
        return when_it_ends(lambda: node_offers(old))

    assign(cluster, VF)
    windows = []
    for old, new in [(VF, NIC), (NIC, VF)] * 5:
        time.sleep(len(windows))  # so that it meets kubelet's period of ten seconds at each point
        withdrawn = withdraw(old, new)
        windows.append(round(when_it_ends(lambda name=old: scheduler_sees(name)) - withdrawn, 1))
    print(f"the window under {api}, in seconds: {sorted(windows)}")

    if api == "device-plugin":
        for old, new in [(VF, NIC), (NIC, VF)] * 3:
            withdraw(old, new)
            late = pod(cluster, api, old)
            eventually(lambda p=late: p.status["phase"] == "Failed" or "Insufficient" in p.events)
            reason = late.status.get("reason")
            late.delete(force=True)
            if reason:
                break
        assert reason == "UnexpectedAdmissionError"


@pytest.mark.parametrize("api", ["dra"])
def test_a_pod_whose_claim_has_a_withdrawn_device_waits_and_harms_nobody(cluster):
    change(cluster, VF)
    withdrawn = eventually(lambda: published(cluster))[0]
    change(cluster, NIC)

    # The allocation that a scheduler would write in the moment before it sees the new slice.
    wanted = {"name": "card", "exactly": {"deviceClassName": device_class(VF)}}
    cluster.make(V1, "ResourceClaim", "late", {"devices": {"requests": [wanted]}})
    result = {"request": "card", "driver": "vfio.local", "pool": "lab", "device": withdrawn}
    status = {"status": {"allocation": {"devices": {"results": [result]}}}}
    path = f"/apis/{V1}/namespaces/default/resourceclaims/late/status"
    cluster.api("PATCH", path, status, "application/merge-patch+json")

    late = cluster.pod("late", claim={"resourceClaimName": "late"})
    print(eventually(lambda: "Failed to prepare" in late.events and late.events))
    assert pod(cluster, "dra", NIC).has_it_alone()
    (container,) = late.status["containerStatuses"]
    assert (container["state"]["waiting"]["reason"], late.output) == ("ContainerCreating", "")


@pytest.mark.parametrize("api", ["device-plugin"])
def test_a_finished_pod_leaves_its_card_idle_where_kubelet_still_lists_that_pod(cluster, api):
    """Kubelet listed finished pods before 1.34, and this gate brings that back."""
    change(cluster, VF)
    cluster.restart_kubelet(VF, "--feature-gates=KubeletPodResourcesListUseActivePods=false")
    try:
        finished = pod(cluster, api, VF).started()
        eventually(lambda: not card(cluster)["idle"])
        finished.end()
        eventually(lambda: card(cluster)["idle"])
        change(cluster, NIC)
        assert cluster.exists(finished)
    finally:
        cluster.restart_kubelet(VF)
