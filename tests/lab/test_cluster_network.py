"""The manual's network examples, on a NIC with real VFs, and with DPDK as the consumer."""

import re

import pytest
import yaml

from tests.lab.cluster import PODS, Pod
from tests.lab.guest import eventually
from tests.support import TOP

pytestmark = pytest.mark.slow
NAME, VFS = "example.com/fast-nic", [f"0000:02:{0x10 + n // 4:x}.{n % 4 * 2}" for n in range(7)]


def values(indexes):
    text = (TOP / "examples/config-vfs.yaml").read_text().replace("ens1f0: 8", "ens1f0: 4")
    return yaml.safe_load(text.replace("ens1f0", "eth1").replace("2-7", indexes))


def dpdk_pod(cluster):
    """The example, with the guest's own programs for an image."""
    manifest = yaml.safe_load((TOP / "examples/dpdk-pod.yaml").read_text())
    spec, shared = manifest["spec"], {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
    spec["containers"][0]["image"] = "lab/busybox:1"
    for number, (inside, path) in enumerate(shared.items()):
        spec["containers"][0]["volumeMounts"].append({"name": f"v{number}", "mountPath": inside})
        spec["volumes"].append({"name": f"v{number}", "hostPath": {"path": path}})
    return Pod(cluster, cluster.api("POST", PODS, manifest))


def answers(cluster, pod):
    """It answers ARP and pings from the NIC at the other end of the cable."""

    def log():
        assert pod.status["phase"] != "Failed", cluster.read(f"/var/log/pods/*{pod.uid}/*/*.log")
        return cluster.read(f"/var/log/pods/*{pod.uid}/*/*.log")

    eventually(lambda: "NIC statistics" in log(), 400)
    eventually(lambda: cluster.run("ip neigh flush all; busybox ping -c3 -W5 192.0.2.2")[0] == 0)
    return eventually(lambda: re.search("RX-packets: [1-9]", log()))


def test_dpdk_passes_packets_and_nobody_else_gets_its_vf(bare_cluster):
    cluster = bare_cluster
    cluster.sh(
        "modprobe igb; ip link set eth1 up; ip link set eth2 up; "
        "ip address add 192.0.2.1/24 dev eth2"
    )
    cluster.install(values("2"))
    cluster.sh("sysctl vm.nr_hugepages=192")
    cluster.allocatable(NAME, 1)
    cluster.restart_kubelet(NAME)
    cluster.allocatable("hugepages-2Mi", "384Mi")
    old = dpdk_pod(cluster)
    assert answers(cluster, old)
    pid = int(cluster.sh("pgrep -x dpdk-testpmd"))
    cluster.sh(f"kill -STOP {pid}")  # as one that is slow to end
    old.force_while_terminating()
    new = dpdk_pod(cluster).waits()
    cluster.end(pid)
    assert answers(cluster, new)
    new.delete()
    eventually(lambda: not cluster.exists(new))

    command = (
        f"dpdk-testpmd -l 0,1 --in-memory -a {VFS[2]} -- --total-num-mbufs 2048 --stats-period 5"
    )
    pid = cluster.spawn(f"nice -n 19 {command}", "/run/testpmd.log")
    cluster.allocatable(NAME, 0)
    assert f"is held by PID {pid} (dpdk-testpmd)" in cluster.log
    cluster.end(pid)
    cluster.allocatable(NAME, 1)
    cluster.sh("sysctl vm.nr_hugepages=0")
    cluster.stop_plugin()
