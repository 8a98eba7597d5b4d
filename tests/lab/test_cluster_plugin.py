"""The chart's DaemonSet, with exactly the chart's rights, on a real kubelet."""

import json

import pytest
import yaml

from tests.lab.cluster import Pod, qemu
from tests.lab.conftest import AUDIO, DISK, EDU, GPU, NIC, ONE, PF, SPARE, VALUES
from tests.lab.guest import eventually
from tests.support import TOP, flat, resource


def test_a_pod_gets_its_own_group_and_keeps_it_through_restarts(cluster):
    pod = cluster.pod("vm", ONE, then=qemu("PCI_RESOURCE_EXAMPLE_COM_EDU")).started()
    assert f"PCI_RESOURCE_EXAMPLE_COM_EDU={EDU}\n" in pod.output
    assert f"nodes: /dev/vfio/{cluster.group(EDU)} /dev/vfio/vfio\n" in pod.output
    assert "PCI device 1234:11e8" in pod.output
    (series,) = [line for line in cluster.metrics().splitlines() if pod.uid in line]
    assert f'address="{EDU}"' in series and f'pod_name="{pod.name}"' in series

    plugin, output = cluster.plugin_pid, pod.output
    cluster.restart_kubelet("example.com/edu")
    assert cluster.plugin_pid == plugin
    cluster.install({**VALUES, "podAnnotations": {"rolled": "once"}})
    assert cluster.plugin_pid != plugin
    status = json.loads(cluster.in_plugin("vfio-device-plugin status -o json"))["devices"]
    assert [(d["id"], d["pod"]["uid"]) for d in status if d["pod"]] == [(EDU, pod.uid)]
    assert (pod.output, pod.status["phase"]) == (output, "Running")
    cluster.sh(f"kill -0 {pod.pid}")


def test_a_late_bind_a_hot_unplug_and_a_config_edit_need_no_restart(cluster):
    plugin = cluster.plugin_pid
    cluster.sh(
        "lab-qemu plug edu; "
        "until [ -e /sys/bus/pci/devices/0000:01:00.0/driver_override ]; do sleep 1; done"
    )
    cluster.sh(f"lab-bind vfio-pci {SPARE} 0000:01:00.0")
    cluster.allocatable("example.com/late", 2)
    cluster.sh("lab-qemu unplug hot")
    eventually(lambda: "0000:01:00.0 is Unhealthy" in cluster.log)

    cluster.install(
        {"resources": [resource("example.com/renamed", {"address": SPARE}), *VALUES["resources"]]}
    )
    cluster.allocatable("example.com/renamed", 1)
    assert cluster.plugin_pid == plugin


@pytest.mark.slow
def test_vfs_made_after_the_start_reach_a_pod(cluster):
    pf = f"/sys/bus/pci/devices/{PF}"
    cluster.sh(f"echo 0 > {pf}/sriov_drivers_autoprobe; echo 3 > {pf}/sriov_numvfs")
    cluster.sh("lab-bind vfio-pci 0000:85:00.{1,2,3}")
    pod = cluster.pod("vfs", {"example.com/vf": 2})
    assert pod.has_it_alone()
    assert "PCIDEVICE_EXAMPLE_COM_VF=0000:85:00.1,0000:85:00.2\n" in pod.output


def test_uid_107_opens_a_cdi_node_but_not_a_plain_one(cluster):
    # The node's interface names show only through the chart's mount.
    assert (
        cluster.sh(f"ls /proc/{cluster.plugin_pid}/root/sys/bus/pci/devices/{NIC}/net") == "eth0\n"
    )
    cluster.sh(f"lab-bind vfio-pci {NIC}; chown 0 /dev/vfio/*")
    plain, by_cdi = (
        cluster.pod("plain", ONE, user=107),
        cluster.pod("cdi", {"example.com/nic": 1}, user=107),
    )
    assert by_cdi.has_it_alone()
    assert "Permission denied" in plain.started().output
    info = cluster.read(f"/run/k8s.cni.cncf.io/devinfo/dp/example.com-nic-{NIC}-device.json")
    assert json.loads(info)["pci"] == {"pci-address": NIC}


@pytest.mark.slow
def test_after_renumbering_a_replayed_plain_grant_is_refused_and_a_cdi_grant_follows(cluster):
    cluster.sh(f"lab-bind vfio-pci {NIC}")
    plain, by_cdi = (
        cluster.pod("replayed", limits, opens=False, restart="Always").started()
        for limits in (ONE, {"example.com/nic": 1})
    )
    # The kernel hands out the lowest free number, so the order of the rescans swaps the two.
    low, high = sorted((EDU, NIC), key=cluster.group)
    before = cluster.group(EDU), cluster.group(NIC)
    cluster.sh(
        f"cd /sys/bus/pci/devices; ports=$(realpath {high}/.. {low}/..); "
        f"echo 1 | tee {low}/remove {high}/remove; "
        "for port in $ports; do echo 1 > $(echo $port/pci_bus/*/rescan); done; "
        f"lab-bind vfio-pci {EDU} {NIC}"
    )
    assert (cluster.group(NIC), cluster.group(EDU)) == before
    plain.end()
    by_cdi.end()
    eventually(lambda: f"nodes: /dev/vfio/{cluster.group(NIC)} " in by_cdi.output)
    eventually(lambda: "re-create" in plain.events)
    assert plain.output.count("started") == 1


@pytest.mark.slow
def test_kubelet_takes_the_tightest_set_and_leaves_the_largest_whole(cluster):
    cluster.sh(f"lab-bind vfio-pci {SPARE}")
    cluster.install({"resources": [resource("example.com/any", {"address": [EDU, GPU, SPARE]})]})
    cluster.allocatable("example.com/any", 3)
    for count, chosen in (2, f"{EDU},{GPU}"), (1, SPARE):
        pod = cluster.pod("placed", {"example.com/any": count}).started()
        assert f"PCI_RESOURCE_EXAMPLE_COM_ANY={chosen}\n" in pod.output
        cluster.tidy()


@pytest.mark.slow
def test_a_pod_gets_a_whole_card_as_two_resources(cluster):
    for _ in range(3):
        pod = cluster.pod("card", {"example.com/gpu": 1, "example.com/audio": 1})
        assert pod.has_it_alone()
        assert f"PCI_RESOURCE_EXAMPLE_COM_GPU={GPU}\n" in pod.output
        assert f"PCI_RESOURCE_EXAMPLE_COM_AUDIO={AUDIO}\n" in pod.output
        rival = cluster.pod("rival", {"example.com/audio": 1})
        eventually(lambda rival=rival: "Insufficient example.com/audio" in rival.events)
        rival.delete(force=True)
        pod.delete(force=True)


@pytest.mark.slow
def test_a_rival_is_kept_off_the_other_function_of_a_card(cluster):
    pods = [
        cluster.pod("gpu", {"example.com/gpu": 1}),
        cluster.pod("audio", {"example.com/audio": 1}),
    ]
    first = eventually(lambda: next((pod for pod in pods if "started" in pod.output), None))
    (second,) = set(pods) - {first}
    eventually(lambda: first.uid in second.events)
    assert second.output == ""
    first.delete(force=True)
    assert second.has_it_alone()


@pytest.mark.slow
def test_without_host_pid_the_log_says_what_is_missing(cluster):
    cluster.install(VALUES, edit=lambda spec: spec.pop("hostPID"), ready=False)
    eventually(lambda: "set `hostPID: true` on the pod" in cluster.log)


@pytest.mark.slow
def test_under_the_default_apparmor_profile_the_log_says_what_is_missing(cluster):
    def confine(spec):
        del spec["containers"][0]["securityContext"]["appArmorProfile"]

    cluster.install(VALUES, edit=confine, ready=False)
    eventually(lambda: "set `appArmorProfile.type: Unconfined`" in cluster.log)


@pytest.mark.slow
def test_with_no_vfio_module_the_pod_is_ready_and_notices_it_later(cluster):
    cluster.sh("lab-bind none $(cd /sys/bus/pci/drivers/vfio-pci; echo 0000:*)")
    cluster.sh("modprobe -r vfio_pci vfio_iommu_type1; [ ! -e /sys/module/vfio ]")
    cluster.sh("rm -f /dev/vfio/vfio")  # systemd's static node outlives the module
    cluster.install({"serveAll": True})
    cluster.sh(f"modprobe -a vfio-pci vfio_iommu_type1; lab-bind vfio-pci {EDU}")
    assert cluster.pod("late", {"vfio.local/1234_11e8": 1}).has_it_alone()
    assert cluster.plugin["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.slow
def test_the_init_container_refuses_what_the_host_uses_and_prepares_the_rest(cluster):
    cluster.sh(f"ip link set eth0 up; mount /dev/$(ls /sys/bus/pci/devices/{DISK}/nvme)n1 /mnt")
    values = {
        "prepare": {"enabled": True},
        "resources": [
            resource("example.com/busy", {"address": [NIC, DISK]}, prepare=True),
            resource(
                "example.com/vf", {"parent": PF}, prepare={"vfs": {PF: 2}}, reclaimPolicy="reuse"
            ),
        ],
    }

    def prepare_log():
        lines = cluster.read(
            f"/var/log/pods/*_{cluster.plugin['metadata']['uid']}/prepare/*"
        ).splitlines()
        return flat(" ".join(line.split(" ", 3)[3] for line in lines))

    cluster.install(values)
    print(prepare_log())
    assert "the interface eth0 is up" in prepare_log() and "is mounted at /mnt" in prepare_log()
    assert (cluster.driver(NIC), cluster.driver(DISK)) == ("e1000e", "nvme")
    pod = cluster.pod("vf", {"example.com/vf": 1})
    assert pod.has_it_alone()

    cluster.sh("umount /mnt; ip link set eth0 down")
    nodes = cluster.sh("ls -i /dev/vfio")
    cluster.install(
        {**values, "resources": values["resources"][1:], "podAnnotations": {"again": "1"}}
    )
    assert prepare_log() == "Nothing to do."
    assert cluster.sh(f"kill -0 {pod.pid}; ls -i /dev/vfio") == nodes


@pytest.mark.slow
def test_the_example_toolbox_pod_binds_a_device(cluster):
    spec = yaml.safe_load((TOP / "examples/toolbox-pod.yaml").read_text())["spec"]
    spec["nodeName"] = "lab"
    spec["containers"][0] |= {
        "image": "localhost/vfio-device-plugin:lab",
        "args": ["bind", "--yes", SPARE],
    }
    pod = Pod(cluster, cluster.make("v1", "Pod", "toolbox", spec))
    eventually(lambda: pod.status["phase"] in ("Succeeded", "Failed"))
    assert (pod.status["phase"], cluster.driver(SPARE)) == ("Succeeded", "vfio-pci")
