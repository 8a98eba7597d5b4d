"""The hand-off on a node with cgroup v1, which takes a fresh cluster."""

import pytest

from tests.lab.cluster import Cluster
from tests.lab.conftest import EDU, VALUES
from tests.lab.guest import eventually
from tests.lab.test_cluster_3_handoff import ONE, hand_over

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("guard", [True, "pods"])
def test_a_pod_waits_for_one_that_only_its_cgroup_shows(guests, guard):
    cluster = guests.get(Cluster, "--cgroup=v1")
    cluster.sh(f"[ -d /sys/fs/cgroup/memory/kubepods ]; lab-bind vfio-pci {EDU}")
    cluster.install({**VALUES, "handoffGuard": guard})
    new = hand_over(cluster, cluster.pod("old", ONE, opens=False).started())
    eventually(lambda: new.uid in cluster.metrics())
    cluster.tidy()
