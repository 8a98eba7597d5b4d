"""The manual's commands, as they are typed, with real Helm and the artifacts of a real release."""

import json

import pytest

from deviceplugin import __version__
from tests.lab import releases
from tests.lab.cluster import LAB_VALUES, PLUGIN_PODS, PODS, Cluster, Pod, pod_spec, qemu
from tests.lab.conftest import AUDIO, EDU, GPU, SPARE
from tests.lab.guest import eventually
from tests.support import resource

pytestmark = pytest.mark.slow
NAME = "example.com/edu"
VM = "/apis/kubevirt.io/v1/namespaces/default/virtualmachines/vfio-example"
KUBEVIRT = "/apis/kubevirt.io/v1/namespaces/kubevirt/kubevirts/kubevirt"


class EmptyCluster(Cluster):
    def images(self):
        return []


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    releases.build(directory := tmp_path_factory.mktemp("checkout"))
    return directory


@pytest.fixture
def cluster(guests, checkout):
    cluster = guests.get(EmptyCluster, f"--share={checkout}")
    cluster.sh(f"ln -s {checkout}/{{deploy,dist,last}} .; ln -sf {checkout}/helm /usr/local/bin")
    yield cluster
    print(log := cluster.log)
    cluster.tidy()
    cluster.run("helm uninstall vfio -n kube-system --wait")
    eventually(lambda: not cluster.api("GET", PLUGIN_PODS)["items"])
    cluster.sh("rm -rf /var/lib/vfio-device-plugin /usr/local/sbin/vfio-device-plugin")
    cluster.reset()
    assert "Traceback" not in log


def load(cluster, archive, version):
    cluster.sh(
        f"ctr -n k8s.io images ls -q | grep :{version} || ctr -n k8s.io images import {archive}"
    )


def stand_in_for_kubevirt(cluster):
    """Its two kinds of object, with no controller behind them."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": anything},
    }
    for kind, short in ("KubeVirt", "kv"), ("VirtualMachine", "vm"):
        names = {"kind": kind, "plural": f"{kind.lower()}s", "shortNames": [short]}
        spec = {
            "group": "kubevirt.io",
            "scope": "Namespaced",
            "names": names,
            "versions": [version],
        }
        name = f"{names['plural']}.kubevirt.io"
        cluster.make("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec)
    cluster.sh(
        "kubectl create namespace kubevirt; kubectl wait crd --all --for condition=Established"
    )
    metadata = {"name": "kubevirt", "namespace": "kubevirt"}
    cluster.apply(
        {"apiVersion": "kubevirt.io/v1", "kind": "KubeVirt", "metadata": metadata, "spec": {}}
    )


def launch_as_kubevirt_would(cluster):
    """A pod with the VM's permitted device, in which QEMU starts with what it is told of."""
    (device,) = cluster.api("GET", VM)["spec"]["template"]["spec"]["domain"]["devices"][
        "hostDevices"
    ]
    settings = cluster.api("GET", KUBEVIRT)["spec"]["configuration"]
    (permitted,) = settings["permittedHostDevices"]["pciHostDevices"]
    assert (
        permitted["resourceName"] == device["deviceName"] and permitted["externalResourceProvider"]
    )
    spec = pod_spec({device["deviceName"]: 1}, then=qemu("PCI_RESOURCE_EXAMPLE_COM_GPU"))
    body = {"metadata": {"generateName": "virt-launcher-"}, "spec": spec}
    pod = Pod(cluster, cluster.api("POST", PODS, body)).started()
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.api("PATCH", VM, ready, "application/merge-patch+json")
    return pod


def test_the_tutorial(cluster):
    stand_in_for_kubevirt(cluster)
    cluster.sh("modprobe snd_hda_intel")
    eventually(lambda: cluster.driver(AUDIO) == "snd_hda_intel")

    def typed(block):
        print(block, output := cluster.sh(f"set -e; {{\n{block}}} <<< y", 900))
        return output

    _, *steps, last = releases.blocks("docs/tutorial.md")
    output = "".join(map(typed, steps))
    assert f"{AUDIO} (8086:293e): snd_hda_intel -> vfio-pci" in output and "Faults: 0" in output
    pod = launch_as_kubevirt_would(cluster)
    assert "PCI device 1234:1111" in pod.output
    assert f"default/{pod.name}" in typed(last)

    plugin = {"PLUGIN-POD": cluster.plugin["metadata"]["name"]}
    assert "Faults: 0" in cluster.typed("docs/host.md", "kubectl .* doctor", **plugin)
    cluster.typed("docs/host.md", "kubectl .* snapshot", **plugin)
    assert cluster.report("status --host-root node.tar.gz")[GPU]["state"] == "owned"


def test_a_pod_keeps_its_device_through_upgrades_and_rollbacks(cluster):
    upgrade, roll_back, uninstall = releases.blocks("docs/procedures.md")
    load(cluster, "last/image.tar", releases.LAST_VERSION)
    load(cluster, f"dist/*-{__version__}-image.tar", __version__)
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    values = {
        "extraEnv": LAB_VALUES["extraEnv"],
        "resources": [resource(NAME, {"id": "1234:11e8"})],
    }
    cluster.write("values.yaml", json.dumps(values))
    chart = "last/deploy/helm/vfio-device-plugin"
    cluster.sh(f"helm install vfio {chart} -n kube-system -f values.yaml --wait", 900)
    cluster.in_plugin(f"vfio-device-plugin quarantine {SPARE} --reason fan")
    cluster.allocatable(NAME, 1)
    old = cluster.pod("old", {NAME: 1}, grace=1800).started()

    def changes_to(version, command):
        cluster.sh(command, 900)
        eventually(lambda: cluster.runs(version), 400)
        status = json.loads(cluster.in_plugin("vfio-device-plugin status -o json"))["devices"]
        assert [device["state"] for device in status] == ["owned", "withheld"]
        assert old.uid in json.dumps(status[0]) and old.output.count("started") == 1
        assert "/dev/vfio/" in cluster.sh(f"readlink /proc/{old.pid}/fd/3")

    changes_to(__version__, upgrade)
    changes_to(releases.LAST_VERSION, roll_back)
    reusing = upgrade.replace("-f values.yaml", "--reuse-values --set cluster.enabled=true")
    changes_to(__version__, reusing)
    eventually(lambda: old.name in cluster.run("kubectl vfio list")[1])

    # From here on, only what the newer release has stored keeps the next pod waiting.
    old.force_while_terminating()
    cluster.sh(roll_back, 900)
    eventually(lambda: cluster.runs(releases.LAST_VERSION), 400)
    cluster.allocatable(NAME, 1)
    new = cluster.pod("new", {NAME: 1}).waits()
    old.end()
    assert new.has_it_alone() and f"={EDU}" in new.output

    cluster.sh(uninstall, 900)
    eventually(lambda: not cluster.api("GET", PLUGIN_PODS)["items"])
    assert cluster.sh("ls /var/lib/kubelet/device-plugins/*.sock").count("\n") == 1
    assert "fan" in cluster.read("/var/lib/vfio-device-plugin/quarantine.json")


def test_a_label_moves_a_card_to_vms_and_back(cluster):
    load(cluster, f"dist/*-{__version__}-image.tar", __version__)
    cluster.sh("modprobe snd_hda_intel")
    eventually(lambda: cluster.driver(AUDIO) == "snd_hda_intel")
    (example,) = releases.blocks("docs/procedures.md", "yaml")
    reach = f"extraEnv: {json.dumps(LAB_VALUES['extraEnv'])}"
    cluster.write("values.yaml", example.replace("10de:2236", "1234:1111") + reach)
    cluster.sh(releases.blocks("docs/install.md")[1], 900)
    pid = cluster.plugin_pid

    cluster.sh("kubectl label node lab gpu-use=vms")
    pod = cluster.pod("vm", {"nvidia.com/A10": 1}).started()
    cluster.sh("kubectl label node lab gpu-use-")
    cluster.allocatable("nvidia.com/A10", 0)
    assert cluster.driver(AUDIO) == "vfio-pci"
    pod.end()
    eventually(lambda: cluster.driver(AUDIO) == "snd_hda_intel")
    assert cluster.plugin_pid == pid


def test_the_plain_manifests(cluster):
    load(cluster, f"dist/*-{__version__}-image.tar", __version__)
    cluster.sh("kubectl apply -k deploy/")
    eventually(lambda: "nvidia.com/A10 is registered" in cluster.log, 400)
    cluster.sh("kubectl delete -k deploy/")
