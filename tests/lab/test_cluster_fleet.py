"""`kubectl vfio`, against a node that has the chart's own service account."""

import json

import pytest

from tests.lab.conftest import EDU, SPARE
from tests.lab.guest import INSIDE, PYTHON, eventually
from tests.support import flat, resource

NAME = "example.com/edu"


@pytest.mark.slow
def test_list_quarantine_and_why(bare_cluster):
    cluster = bare_cluster
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    declared = resource(
        NAME, {"id": "1234:11e8"}, nodeSelector={"kubernetes.io/os": "linux"}, expect=2
    )
    cluster.install({"cluster": {"enabled": True}, "resources": [declared]})
    cluster.allocatable(NAME, 2)
    first = cluster.pod("first", {NAME: 1}).started()

    def listed():
        return json.loads(cluster.sh(f"kubectl vfio list --pod {first.name} -o json"))["devices"]

    (device,) = eventually(listed)
    assert f"={device['id']}" in first.output and not device["stale"]
    (other,) = {EDU, SPARE} - {device["id"]}
    cluster.sh(f"kubectl vfio quarantine lab {other} --reason fan")
    cluster.allocatable(NAME, 1)
    second = cluster.pod("second", {NAME: 1})
    eventually(lambda: "Insufficient" in second.events)
    said = flat(cluster.sh(f"kubectl vfio why pod/{second.name}"))
    assert (
        f"is owned by pod default/{first.name}" in said and f"{other} is quarantined: fan" in said
    )
    cluster.sh(f"kubectl vfio quarantine lab {other} --clear")
    assert second.has_it_alone()
    assert "DeviceUnhealthy" in cluster.sh("kubectl describe node lab")

    cluster.make("vfio.local/v1alpha1", "VFIONode", "another", {})
    token = f"/var/lib/kubelet/pods/{cluster.plugin['metadata']['uid']}/volumes/*/kube-api-*/token"
    path = "/apis/vfio.local/v1alpha1/vfionodes/another/status"
    written = cluster.sh(f"{PYTHON} {INSIDE}/patchas.py {token} {path}")
    assert "may write only about its own node" in written
    cluster.stop_plugin()
    cluster.sh("rm /var/lib/vfio-device-plugin/cluster.json*")
