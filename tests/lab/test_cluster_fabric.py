"""NVLink on a real kubelet: two emulated devices are the GPUs, and Fabric Manager a stand-in."""

from pathlib import Path

import pytest

from deviceplugin.core.selection.resources import Fabric
from tests.fabric import manager
from tests.lab.claims import OWN_CLAIM, V1, published
from tests.lab.conftest import EDU, SPARE
from tests.lab.guest import eventually
from tests.support import resource

NAME, CHANGES = "example.com/edu", "/run/shared/fabric.log"
SHOW_CHANGES = "echo at its start: $(cat /shared/fabric.log)"


def claim_for_a_pair(cluster):
    wanted = {"deviceClassName": "example-com-edu.vfio.local", "count": 2}
    devices = {
        "requests": [{"name": "gpus", "exactly": wanted}],
        "constraints": [{"matchAttribute": "vfio.local/partition2"}],
    }
    cluster.make(V1, "ResourceClaimTemplate", "own", {"spec": {"devices": devices}})
    return {"claim": OWN_CLAIM}


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_partition_is_active_for_just_as_long_as_its_pod_lives(bare_cluster, api):
    cluster, fabric = bare_cluster, Fabric()
    (library := Path(cluster.shared) / "libnvfm.so").write_bytes(manager.library())
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}; rm -rf {Path(fabric.socket).parent}")
    settings = {"api": api, "fabric": {"modules": {EDU: 2, SPARE: 1}}}
    cluster.install({"resources": [resource(NAME, {"id": "1234:11e8"}, **settings)]})
    eventually(lambda: "Fabric Manager" in cluster.log)  # the pod runs on a node that has none

    cluster.sh(f"cp {library} {fabric.library}")
    cluster.spawn(f"python3 {manager.__file__} {fabric.socket} 2", CHANGES)
    if api == "dra":
        eventually(lambda: len(published(cluster)) == 2)
        asks = claim_for_a_pair(cluster)
    else:
        cluster.allocatable(NAME, 2)
        asks = {"limits": {NAME: 2}}

    old = cluster.pod("old", then=SHOW_CHANGES, **asks).started()
    assert "at its start: ready activate 0\n" in old.output
    assert "0   active" in cluster.in_plugin("vfio-device-plugin status")

    old.force_while_terminating()
    new = cluster.pod("new", then=SHOW_CHANGES, **asks).waits()
    assert cluster.read(CHANGES).split() == ["ready", "activate", "0"]
    old.end()
    assert new.has_it_alone()
    assert "at its start: ready activate 0 deactivate 0 activate 0\n" in new.output

    new.end()
    new.delete()
    eventually(lambda: cluster.read(CHANGES).count("deactivate 0") == 2)
    cluster.sh(f"rm {fabric.library}")
