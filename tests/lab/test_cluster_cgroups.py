"""The hand-off on a node with cgroup v1 and the cgroupfs driver, which takes a fresh cluster."""

import pytest

from tests.lab.cluster import Cluster
from tests.lab.conftest import EDU, ONE, VALUES
from tests.lab.guest import Guest, eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("guard", [True, "pods"])
def test_a_pod_waits_for_one_that_only_its_cgroup_shows(guests, guard):
    cluster = guests.get(Cluster, "--cgroup=v1")
    cluster.sh(f"[ -d /sys/fs/cgroup/memory/kubepods ]; lab-bind vfio-pci {EDU}")
    cluster.install({**VALUES, "handoffGuard": guard})
    new = cluster.hand_over(cluster.pod("old", ONE, opens=False).started(), ONE)
    eventually(lambda: new.uid in cluster.metrics())
    cluster.tidy()


def test_without_the_pids_controller_the_guard_for_pods_asks_for_host_pid(guests):
    guest = guests.get(Guest, "--cgroup=v1")
    guest.sh("cd /sys/fs/cgroup; mount -o remount,rw .; umount pids; rmdir pids")
    serve = "timeout 60 vfio-device-plugin serve --handoff-guard pods"
    status, output = guest.run(f"unshare --pid --fork --mount-proc {serve}")
    assert status == 1 and "no `pids` controller" in output, output
