"""`init` suggests an entry for each device that the host can spare, and each works as written."""

import json

import pytest
import yaml

from deviceplugin.suggestions import naming
from tests import homelab, usb
from tests.homelab import AUDIO, BOOT_DRIVE, GPU, KEYBOARD, NIC, SATA, ZIGBEE, uncommented
from tests.remedies import pci
from tests.support import config, flat, render, report, resource, run_pod, start

NAMES = {
    GPU: "vfio.local/gpu-geforce-rtx-3060",
    AUDIO: "vfio.local/gpu-geforce-rtx-3060-audio",
    SATA: "vfio.local/sata-asm1166",
    ZIGBEE: "vfio.local/usb-zigbee-dongle",
}


def init(rig, *options):
    result = rig.run("init", *options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def prose(text):
    """The comments that explain, as one line."""
    return flat(" ".join(line.partition("##")[2] for line in text.splitlines()))


def entries(text):
    return yaml.safe_load(uncommented(text))["resources"]


def offered_after_prepare(rig, text):
    """The name of each device that a pod could get, once that file is in force."""
    rig.configure(text)
    prepared = rig.run("prepare")
    assert prepared.returncode == 0, prepared.stderr
    return {i: d["resource"] for i, d in report(rig).items() if d["resource"] and d["healthy"]}


@pytest.fixture
def box(rig, stepped):
    homelab.build(rig.host)
    rig.kubelet.start()
    return rig


@pytest.mark.parametrize("form", [[], ["--values"]], ids=["configuration", "values"])
def test_nothing_is_taken_until_it_is_uncommented_and_then_all_of_it_works(box, form):
    text = init(box, "--for=default", *form)
    assert offered_after_prepare(box, text) == {}
    assert box.host.driver(GPU) == "nouveau"
    assert offered_after_prepare(box, uncommented(text)) == NAMES
    assert (box.host.driver(BOOT_DRIVE), box.host.driver(NIC)) == ("nvme", "igc")


def test_each_entry_works_without_the_others(box):
    chosen = init(box, "--for=default").split("\n\n")
    (sata,) = [part for part in chosen if NAMES[SATA] in part]
    text = "\n\n".join(uncommented(part) if part is sata else part for part in chosen)
    assert offered_after_prepare(box, text) == {SATA: NAMES[SATA]}


@pytest.mark.parametrize("choose", [str, uncommented], ids=["nothing", "all"])
def test_the_values_are_whole_for_the_chart(box, choose):
    manifests = {each["kind"]: each for each in render(choose(init(box, "--values")))}
    containers = manifests["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert [container["name"] for container in containers] == ["plugin", "prepare"]
    assert "CustomResourceDefinition" in manifests
    served = yaml.safe_load(manifests["ConfigMap"]["data"]["config.yaml"])["resources"]
    assert len(served) == (0 if choose is str else 4)


def test_what_the_host_needs_is_left_out_with_the_reason(box):
    text = init(box)
    assert all(each not in json.dumps(entries(text)) for each in ("15f3", "a808", "c31c", "a36d"))
    left_out = prose(text).partition("These are left out.")[2]
    assert f"the host uses {NIC}: the interface enp4s0 is up" in left_out
    assert f"the host uses {BOOT_DRIVE}: /dev/nvme0n1 is mounted at /" in left_out
    assert f"USB device {KEYBOARD}: Keyboard it can type" in left_out


def test_the_only_gpu_comes_with_its_cost_and_a_boot_display_beside_another_does_not(box):
    assert "only GPU. Once it is bound, the host has no console" in prose(init(box))
    box.host.add("05:00.0", "10de:2504", group=5, driver="nouveau", pci_class="030000")
    text = init(box)
    assert "allowBootDisplay" not in json.dumps(entries(text))
    assert f"{GPU} is the boot display" in prose(text)
    assert GPU not in offered_after_prepare(box, uncommented(text))


def test_the_display_of_a_management_controller_is_not_taken_for_the_only_gpu(rig, stepped):
    shown = {"boot_vga": 1}
    rig.host.add(GPU, "1a03:2000", group=1, driver="ast", pci_class="030000", attributes=shown)
    assert entries(init(rig)) == []


def test_without_a_namespace_a_drive_is_withheld_and_the_file_says_so(box):
    text = init(box)
    assert "No VM gets it until you say whose its data is" in prose(text)
    assert SATA not in offered_after_prepare(box, uncommented(text))


def test_a_drive_that_has_a_tenants_data_is_not_given_to_another(box):
    text = uncommented(init(box, "--for=team-a"))
    offered_after_prepare(box, text)
    assert box.run("retain", SATA, "--for=team-a", "--yes").returncode == 0
    box.configure(config())
    (drive,) = [each for each in entries(init(box, "--for=team-b")) if "retainFor" in each]
    assert drive["retainFor"] == "team-a"


def test_running_it_again_keeps_what_is_configured_and_suggests_only_the_rest(box):
    mine = resource("example.com/nas", {"class": "0106"}, prepare=True, retainFor="nas", expect=1)
    box.configure(json.dumps({"handoffGuard": "pods", "resources": [mine]}))
    text = init(box, "--values")
    assert yaml.safe_load(text)["resources"] == [mine]
    assert yaml.safe_load(text)["handoffGuard"] == "pods"
    assert NAMES[SATA] not in text

    box.configure(uncommented(text))
    assert yaml.safe_load(init(box, "--values")) == yaml.safe_load(uncommented(text))


def test_kept_values_that_look_like_numbers_mean_the_same_afterwards(box):
    box.configure("resources:\n- name: a.io/x\n  selectors: [{class: 0300, vendor: 1e04}]\n")
    (kept,) = yaml.safe_load(init(box, "--values"))["resources"]
    assert kept["selectors"] == [{"class": "0300", "vendor": "1e04"}]


def test_a_broken_configuration_is_not_replaced_by_one_that_lacks_its_resources(box):
    box.configure("resources:\n- name: a.io/x\n  selectrs: []\n")
    result = box.run("init")
    assert (result.returncode, result.stdout) == (2, "") and "selectrs" in result.stderr


def test_gpus_of_one_model_share_a_name_and_each_nic_has_its_own(rig, stepped):
    down = {"net/eth0/flags": "0x1002"}
    for bus in 1, 2:
        rig.host.add(f"0{bus}:00.0", group=bus, driver="nouveau", under=[f"00:0{bus}.0"])
    for bus in 3, 4:
        nic = {"pci_class": "020000", "attributes": down, "under": [f"00:0{bus}.0"]}
        rig.host.add(f"0{bus}:00.0", "8086:1533", group=bus, driver="igb", **nic)
    assert list(offered_after_prepare(rig, uncommented(init(rig))).values()) == [
        "vfio.local/gpu-10de-2236",
        "vfio.local/gpu-10de-2236",
        "vfio.local/nic-8086-1533",
        "vfio.local/nic-8086-1533-2",
    ]


def test_a_bound_card_stays_in_force_and_does_not_bring_its_unchosen_twin(rig, stepped):
    rig.host.add("01:00.0", group=1, under=["00:01.0"])
    twin = rig.host.add("02:00.0", group=2, driver="nouveau", under=["00:02.0"])
    text = init(rig)
    assert offered_after_prepare(rig, text) == {GPU: "vfio.local/10de_2236"}
    assert not report(rig, "list", "--all")[twin]["resource"]
    assert twin in offered_after_prepare(rig, uncommented(text))


def test_two_usb_devices_that_show_no_serial_get_an_entry_each(rig, stepped):
    usb.plug(rig.host, "1-1", 2)
    usb.plug(rig.host, "1-2", 3)
    assert offered_after_prepare(rig, uncommented(init(rig))) == {
        "1-1": "vfio.local/usb-thing",
        "1-2": "vfio.local/usb-thing-2",
    }


def test_a_drive_behind_vmd_is_left_out(rig, stepped):
    pci.add_vmd(rig.host)
    text = init(rig, "--for=default")
    assert "144d:a808" not in json.dumps(entries(text))
    assert "VMD" in prose(text)


def test_a_host_with_no_iommu_is_told_so(rig, stepped):
    rig.host.add(GPU, group=None, driver="nouveau")
    result = rig.run("init")
    assert entries(result.stdout) == [] and "IOMMU" in result.stderr


def test_what_a_device_calls_itself_stays_text(rig, stepped):
    words = 'x\u2028resources: [evil]\x85 {{ fail "it" }} #'
    usb.plug(rig.host, "1-1", 2, serial=words, files={"product": words})
    text = init(rig, "--values")
    assert yaml.safe_load(text)["resources"] is None
    assert list(offered_after_prepare(rig, uncommented(text))) == ["1-1"]
    assert render(uncommented(text))


def test_a_name_that_is_taken_gets_a_number_within_the_length_of_a_label():
    long = f"a.io/{'x' * 63}"
    unique = naming.UniqueNames(["a.io/gpu.one", long])
    assert unique.take("a.io/gpu_one") == "a.io/gpu_one-2"  # the two would share a variable
    assert unique.take(long) == f"a.io/{'x' * 61}-2"


def test_a_controller_is_left_out_with_every_obstacle_and_not_just_the_one_that_passes(box):
    box.configure(config(resource("a.io/stick", {"usbId": homelab.ZIGBEE_ID})))
    start(box, "a.io/stick")
    run_pod(box, "vm", {"a.io/stick": [ZIGBEE]})
    why = prose(init(box)).partition(f"USB controller {usb.CONTROLLER}")[2]
    assert "belongs to pod" in why and "it is a keyboard" in why
