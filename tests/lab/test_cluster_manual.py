"""The manual's commands, as they are typed, with real Helm and the artifacts of a real release."""

import json
import re
import shlex
from collections import Counter
from itertools import chain

import pytest
import yaml

from deviceplugin import __version__
from tests.homelab import uncommented
from tests.lab import releases
from tests.lab.cluster import PLUGIN_PODS, PODS, Cluster, Pod, pod_spec
from tests.lab.conftest import AUDIO, DISK, DRIVE, EDU, GPU, NIC, SPARE
from tests.lab.guest import eventually
from tests.support import resource

pytestmark = pytest.mark.slow
NAME = "example.com/edu"
VM = "/apis/kubevirt.io/v1/namespaces/default/virtualmachines/vfio-example"
KUBEVIRT = "/apis/kubevirt.io/v1/namespaces/kubevirt/kubevirts/kubevirt"
# A shell cannot name a variable that has a hyphen, so this reads them from /proc. Kubernetes halves
# each `$$`.
QEMU_WITH_ALL = r"""
told() { tr '\0' '\n' < /proc/$$$$/environ | sed -n "s/^$1_RESOURCE_[^=]*=//p"; }
pci=$(for address in `told PCI`; do echo -device vfio-pci,host=$address; done)
usb=$(printf /dev/bus/usb/%03d/%03d `told USB | tr : ' '`)
(sleep 20; printf 'info pci\ninfo usb\nquit\n') | /usr/bin/qemu-system-x86_64 -accel tcg -m 32 -S \
  -nodefaults -display none -monitor stdio $pci -device qemu-xhci -device usb-host,hostdevice=$usb \
  | grep 'PCI device\|Port'
"""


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
    cluster.sh("rm -rf /var/lib/vfio-device-plugin")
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


def on_laptop(cluster, command, **blanks):
    """Runs a command of the manual where none of the node's devices or files can be seen.

    It has only the kubeconfig and what the tutorial installs, and says yes to any question.
    """
    for blank, value in {"CHART": releases.CHART, **blanks}.items():
        command = command.replace(blank, value)
    hidden = "/sys /dev/vfio /dev/bus /var/lib /run /usr/local/bin/vfio-device-plugin"
    script = f"""set -eo pipefail
        for path in {hidden}; do
            [ ! -d $path ] || mount -t tmpfs none $path
            [ ! -f $path ] || mount --bind /dev/null $path
        done
        export PATH="$PWD/dist/venv/bin:$PATH"
        {{
        {command}
        }} <<< y"""
    print("$", command, output := cluster.sh(f"unshare -m bash -c {shlex.quote(script)}", 900))
    return output


def choose(cluster, *devices):
    """Uncomments the entries of these devices in values.yaml. Returns the first name of each."""
    parts, names = cluster.read("/root/values.yaml").split("\n\n"), []
    for device in devices:
        (index,) = [i for i, part in enumerate(parts) if f" {device}:" in part and "name:" in part]
        parts[index] = uncommented(parts[index])
        names.append(re.findall("- name: (.*)", parts[index])[0])
    cluster.write("values.yaml", "\n\n".join(parts))
    return names


def launch_as_kubevirt_would(cluster):
    """A pod with the VM's devices, which have to be permitted. It starts QEMU with them."""
    devices = cluster.api("GET", VM)["spec"]["template"]["spec"]["domain"]["devices"]
    wanted = Counter(device["deviceName"] for device in devices["hostDevices"])
    settings = cluster.api("GET", KUBEVIRT)["spec"]["configuration"]
    assert "HostDevices" in settings["developerConfiguration"]["featureGates"]
    permitted = chain.from_iterable(settings["permittedHostDevices"].values())
    assert {e["resourceName"] for e in permitted if e["externalResourceProvider"]} == set(wanted)

    spec = pod_spec(wanted, opens=False, then=QEMU_WITH_ALL)
    body = {"metadata": {"generateName": "virt-launcher-"}, "spec": spec}
    pod = Pod(cluster, cluster.api("POST", PODS, body)).started()
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.api("PATCH", VM, ready, "application/merge-patch+json")
    return pod


def manuals_command(page, having):
    (command,) = [block for block in releases.blocks(page) if having in block]
    return command


def test_five_commands_to_a_vm_and_the_way_back(cluster):
    load(cluster, f"dist/*-{__version__}-image.tar", __version__)  # in place of a registry
    stand_in_for_kubevirt(cluster)
    cluster.sh("modprobe snd_hda_intel; lab-qemu plug usb-ccid 1 ONE")
    eventually(lambda: cluster.driver(AUDIO) == "snd_hda_intel")
    eventually(lambda: cluster.read("/sys/bus/usb/devices/1-1/serial"))

    def drivers():
        return [cluster.driver(address) for address in (GPU, AUDIO, DRIVE)]

    install, init, permit, upgrade, vm = manuals_command("README.md", "helm").splitlines()
    on_laptop(cluster, install)
    on_laptop(cluster, init)
    print(cluster.read("/root/values.yaml"))
    names = choose(cluster, GPU, DRIVE, "1-1")
    on_laptop(cluster, permit)
    assert drivers() == ["", "snd_hda_intel", "nvme"]
    on_laptop(cluster, upgrade)
    on_laptop(cluster, vm, RESOURCE=" --vm ".join(names), IMAGE="example.com/disk")

    pod = launch_as_kubevirt_would(cluster)
    for seen_in_qemu in "1234:1111", "8086:293e", "8086:5845", "QEMU USB CCID":
        assert seen_in_qemu in pod.output
    assert pod.name in on_laptop(cluster, manuals_command("docs/tutorial.md", "kubectl wait"))
    assert "Faults: 0" in on_laptop(cluster, "kubectl vfio doctor")
    assert (cluster.driver(DISK), cluster.driver(NIC)) == ("nvme", "e1000e")  # they were not chosen

    chosen = yaml.safe_load(cluster.read("/root/values.yaml"))
    on_laptop(cluster, init)
    assert yaml.safe_load(cluster.read("/root/values.yaml")) == chosen

    plugin = {"PLUGIN-POD": cluster.plugin["metadata"]["name"]}
    doctor = manuals_command("docs/commands.md", "doctor")
    assert "Faults: 0" in on_laptop(cluster, doctor, **plugin)
    on_laptop(cluster, manuals_command("docs/troubleshooting.md", "snapshot"), **plugin)
    assert cluster.report("status --host-root node.tar.gz")[GPU]["state"] == "owned"
    on_laptop(cluster, manuals_command("docs/migration.md", "--from-kubevirt -"), **plugin)
    assert yaml.safe_load(cluster.read("/root/values.yaml"))["resources"] == chosen["resources"]

    pod.end()
    pod.delete()
    eventually(lambda: not cluster.exists(pod))
    selftest = manuals_command("docs/host.md", "selftest")
    on_laptop(cluster, selftest, ADDRESS=GPU, **plugin)

    on_laptop(cluster, manuals_command("docs/procedures.md", "resources=[]"))
    eventually(lambda: GPU not in on_laptop(cluster, "kubectl vfio list"))
    eventually(lambda: drivers() == ["", "snd_hda_intel", "vfio-pci"])
    plugin = {"PLUGIN-POD": eventually(lambda: cluster.plugin)["metadata"]["name"]}
    on_laptop(cluster, manuals_command("docs/procedures.md", "unbind"), ADDRESS=DRIVE, **plugin)
    assert cluster.driver(DRIVE) == "nvme"


def test_a_pod_keeps_its_device_through_upgrades_and_rollbacks(cluster):
    upgrade, roll_back, *_ = releases.blocks("docs/procedures.md")
    uninstall = manuals_command("docs/procedures.md", "helm uninstall")
    upgrade = upgrade.replace("CHART", releases.CHART)
    load(cluster, "last/image.tar", releases.LAST_VERSION)
    load(cluster, f"dist/*-{__version__}-image.tar", __version__)
    cluster.sh(f"lab-bind vfio-pci {EDU} {SPARE}")
    values = {"resources": [resource(NAME, {"id": "1234:11e8"})]}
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
    reusing = upgrade.replace(
        "--reset-then-reuse-values", "--reuse-values --set cluster.enabled=true"
    )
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
    *_, example = releases.blocks("docs/procedures.md", "yaml")
    cluster.write("values.yaml", example.replace("10de:2236", "1234:1111"))
    on_laptop(cluster, manuals_command("docs/install.md", "helm install"))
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
