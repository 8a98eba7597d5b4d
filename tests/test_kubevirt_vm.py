"""`kubectl vfio kubevirt --vm` prints a VM from the cluster's configuration and its reports."""

import json
import re
import subprocess

import pytest
import yaml

from deviceplugin.sim.rig import COMMAND
from tests import usb
from tests.fleet import KUBECTL_VFIO
from tests.kubectl import quoted, succeeds
from tests.permitting import WHOLE_CARD, Cluster, add_unbound_card, device_names
from tests.support import config, flat, resource, run
from tests.test_kubevirt import GPU

IMAGE = "registry.example.com/fedora:42"
DRIVE = resource("a.io/drive", {"id": "144d:a808", "serial": "S1"}, retainFor="nas", prepare=True)
ZIGBEE = resource("a.io/zigbee", {"usbId": usb.DONGLE})


@pytest.fixture
def cluster(fleet, tmp_path):
    return Cluster(fleet, tmp_path)


def homelab(host):
    """A GPU with its audio and a drive, all on the host's drivers, and a USB device."""
    add_unbound_card(host)
    serial = {"nvme/nvme0/serial": "S1"}
    host.add("02:00.0", "144d:a808", group=2, driver="nvme", pci_class="010802", attributes=serial)
    usb.plug(host, "1-2", 3)


def test_the_vm_of_unbound_devices_goes_through_a_pipe_into_kubectl(cluster):
    cluster.fleet.namespace("nas")
    cluster.install()
    cluster.node("one", homelab)
    cluster.fleet.shows("one", devices=0)
    resources = *WHOLE_CARD, DRIVE, ZIGBEE
    assert "Patched" in cluster.said("--permit", cluster.write_values(*resources))
    cluster.install(*resources)

    flags = "--vm=a.io/gpu", "--vm=a.io/drive", "--vm=a.io/zigbee", f"--disk={IMAGE}"
    command = [*KUBECTL_VFIO, "kubevirt", *flags, f"--kubeconfig={cluster.plane.kubeconfig}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"for one to report" in process.stderr.readline()
        cluster.deliver()
        printed, notes = process.stdout.read().decode(), process.stderr.read()
    assert (process.returncode, notes) == (0, b"")

    vm = json.loads(cluster.plane.kubectl("apply", "-f-", "-ojson", typed=printed))
    cluster.plane.kubectl("delete", "-f-", typed=printed)
    assert vm["metadata"]["namespace"] == "nas"
    assert device_names(vm) == ["a.io/gpu", "a.io/gpu-audio", "a.io/drive", "a.io/zigbee"]
    (volume,) = vm["spec"]["template"]["spec"]["volumes"]
    assert volume["containerDisk"] == {"image": IMAGE}


def test_the_entries_of_init_give_a_whole_vm_while_nothing_is_bound(cluster):
    def plug(host):
        homelab(host)
        for table in "1/mountinfo", "1/net/route", "swaps":
            host.write(f"proc/{table}", "")

    cluster.install()
    cluster.node("one", plug)
    written = cluster.fleet.kubectl("init", "--for=nas").stdout
    cluster.values.write_text(re.sub(r"(?m)^  # ", "  ", written))
    resources = yaml.safe_load(cluster.values.read_text())["resources"]
    names = [each["name"] for each in resources]
    assert len(names) == 4, written

    assert "Patched" in cluster.said("--permit", f"--config={cluster.values}")
    cluster.install(*resources)
    cluster.deliver()
    flags = (f"--vm={name}" for name in names if not name.endswith("-audio"))
    result = cluster.run(*flags, f"--disk={IMAGE}")

    vm = yaml.safe_load(result.stdout)
    assert device_names(vm) == names and cluster.permitted_names() == set(names)
    assert vm["metadata"]["namespace"] == "nas"
    assert "Note:" not in result.stderr


def test_a_name_stands_for_one_whole_card(cluster):
    def two_cards(host):
        add_unbound_card(host)
        host.add("02:00.0", group=2)
        host.add("02:00.1", "10de:1aef", group=2, pci_class="040300")

    cluster.install(*WHOLE_CARD)
    cluster.node("empty")
    cluster.node("full", two_cards)
    card = ["a.io/gpu", "a.io/gpu-audio"]
    for names, cards in (card[:1], 1), (card[1:], 1), (card, 1), (card[:1] * 2, 2):
        vm = cluster.printed(*(f"--vm={name}" for name in names))
        assert device_names(vm) == card * cards
        assert vm["metadata"] == {"name": "vfio-example"}
    assert "full lacks 1 of a.io/gpu" in cluster.said(*["--vm=a.io/gpu"] * 3)
    (container,) = cluster.printed("--pod=a.io/gpu")["spec"]["containers"]
    assert container["resources"] == {"limits": dict.fromkeys(card, 1)}

    unknown = cluster.run("--vm=a.io/gup")
    assert (unknown.exit_code, unknown.stdout) == (2, "")
    assert "which has: a.io/gpu, a.io/gpu-audio" in flat(unknown.stderr)


def test_a_node_that_stays_behind_is_not_taken_at_its_word(cluster):
    def two_models(host):
        host.add("01:00.0", group=1)
        host.add("01:00.1", "10de:1aef", group=1, pci_class="040300")

    cluster.install(GPU)
    cluster.node("one", two_models)
    cluster.fleet.shows("one", free=1)
    swapped = [{**WHOLE_CARD[0], "name": "a.io/video"}, {**WHOLE_CARD[1], "name": "a.io/gpu"}]
    cluster.install(*swapped)
    result = cluster.run("--vm=a.io/video", "--timeout=0")
    assert "one did not report on the current configuration" in flat(result.stderr)
    assert device_names(yaml.safe_load(result.stdout)) == ["a.io/video", "a.io/gpu"]


def test_a_file_that_is_not_installed_yet(cluster):
    values = cluster.write_values(*WHOLE_CARD)
    with_no_chart = cluster.said("--vm=a.io/gpu", values)
    assert "nodeSelector" not in with_no_chart

    cluster.install()
    cluster.node("one", add_unbound_card)
    cluster.fleet.shows("one", devices=0)
    answer = cluster.said("--vm=a.io/gpu", values)
    assert "stays Pending" not in answer, "the node has the card, and just does not report it"
    assert "a.io/gpu-audio" in answer, "the VM lacks the audio, which the user has to be told"

    (arguments, *_) = quoted(answer, "kubectl vfio")
    succeeds(cluster.fleet, *arguments)
    assert cluster.permitted_names() == {"a.io/gpu", "a.io/gpu-audio"}


def test_a_resource_for_some_labels_is_looked_for_on_those_nodes(cluster):
    cluster.install({**GPU, "nodeSelector": {"rack": "a"}})
    cluster.node("bare", labels={"rack": "a"})
    cluster.node("other", lambda host: host.add("01:00.0", group=1), labels={"rack": "b"})
    assert "bare lacks 1 of a.io/gpu" in cluster.said("--vm=a.io/gpu")


def test_retain_for_is_heeded_on_a_node_that_follows_no_config_map(cluster):
    cluster.fleet.node("one", 1, [{**GPU, "retainFor": "nas"}])
    assert cluster.printed("--vm=a.io/gpu")["metadata"]["namespace"] == "nas"


def test_the_vm_is_printed_where_kubevirt_is_not_installed_yet(cluster):
    cluster.remove_kubevirt()
    result = cluster.run("--vm=a.io/gpu", cluster.write_values(GPU))
    assert device_names(yaml.safe_load(result.stdout)) == ["a.io/gpu"]
    assert "KubeVirt's settings were not checked" in flat(result.stderr)
    assert "--disk IMAGE" in flat(result.stderr)


def test_with_no_report_at_all_nothing_is_printed(cluster):
    result = cluster.run("--vm=a.io/gpu", "--timeout=0")
    assert result.stdout == "" and "has reported" in str(result.exception)


@pytest.mark.parametrize("value", ["table", "wide"])
def test_a_format_that_is_set_for_other_commands_is_ignored(cluster, monkeypatch, value):
    monkeypatch.setenv("VFIO_DP_OUTPUT", value)
    result = cluster.run("--vm=a.io/gpu", cluster.write_values(GPU))
    assert result.stdout.startswith("apiVersion: kubevirt.io/v1\n")


def test_the_command_on_a_node_prints_the_same_vm(rig, host):
    homelab(host)
    rig.configure(config(*WHOLE_CARD, DRIVE, ZIGBEE))
    flags = "--vm=a.io/gpu", "--vm=a.io/drive", "--vm=a.io/zigbee", f"--disk={IMAGE}"
    variable = "env", "VFIO_DP_OUTPUT=table"
    vm = yaml.safe_load(run(rig, (*variable, *COMMAND), "kubevirt", *flags))
    assert vm["metadata"]["namespace"] == "nas"
    assert device_names(vm) == ["a.io/gpu", "a.io/gpu-audio", "a.io/drive", "a.io/zigbee"]
