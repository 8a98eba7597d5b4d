"""A sick node, under a real kubelet."""

from tests.lab.conftest import EDU, GPU, ONE, VALUES
from tests.lab.guest import eventually

STATE = "/var/lib/vfio-device-plugin"


def test_on_a_full_state_disk_a_new_pod_waits_through_two_restarts(bare_cluster):
    cluster = bare_cluster

    def refusals():
        lines = cluster.log.splitlines()
        return {line for line in lines if "refused pod" in line and "No space left" in line}

    cluster.stop_plugin()
    cluster.sh(f"mkdir -p {STATE}; mount -t tmpfs -o size=256k small {STATE}")
    try:
        cluster.sh(f"lab-bind vfio-pci {EDU} {GPU}")
        cluster.install(VALUES)
        cluster.allocatable("example.com/edu", 1)
        cluster.run(f"cat /dev/zero > {STATE}/filler")
        pod = cluster.pod("new", ONE)
        eventually(lambda: "No space left" in pod.events)

        for _ in range(2):
            cluster.end(cluster.plugin_pid)
            earlier = refusals()
            eventually(lambda earlier=earlier: refusals() - earlier, 400)
            assert (pod.output, pod.status["phase"]) == ("", "Pending")
        assert cluster.plugin["status"]["containerStatuses"][0]["restartCount"] == 2

        cluster.sh(f"rm {STATE}/filler")
        assert pod.has_it_alone() and pod.uid in cluster.read(f"{STATE}/state.json")
    finally:
        cluster.sh(f"rm -f {STATE}/filler")
        cluster.tidy()
        cluster.stop_plugin()
        cluster.sh(f"umount {STATE}")
