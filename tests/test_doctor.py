import json
import shutil

import pytest

from tests.support import GPUS, TOP, config, flat, resource

A = "0000:01:00.0"
PERMITTED = {
    "pciVendorSelector": "10DE:2236",
    "resourceName": GPUS,
    "externalResourceProvider": True,
}


@pytest.fixture(autouse=True)
def _sound_host(rig, host):
    host.add(A, group=1)
    rig.kubelet.start()


def findings(rig, *options):
    result = rig.run("doctor", "-o", "json", *options)
    found = json.loads(result.stdout)["findings"]
    assert result.returncode == any(finding["severity"] == "fault" for finding in found)
    assert all(finding["remedy"] for finding in found)
    return [f"{finding['severity']}: {finding['problem']}" for finding in found]


def says(rig, *expected, options=()):
    found = findings(rig, *options)
    assert len(found) == len(expected), found
    for finding, (severity, text) in zip(found, expected, strict=True):
        assert finding.startswith(severity) and text in finding


def test_a_sound_host_has_no_findings(rig):
    assert rig.run("doctor").stdout == "Faults: 0. Warnings: 0. Healthy devices: 1 of 1.\n"


def test_a_blocked_group_comes_with_its_command(rig, host):
    host.add("01:00.1", group=1, driver="snd_hda_intel")
    says(rig, ("fault", "0000:01:00.1 is on driver snd_hda_intel"))
    assert "`vfio-device-plugin bind 0000:01:00.1`" in rig.run("doctor").stdout


def test_hardware_that_will_disappoint(rig, host):
    host.write(
        "sys/kernel/iommu_groups/1/reserved_regions", "0x1000 0x1fff direct\n0xfee 0xfef msi"
    )
    host.add("02:00.0", group=2, attributes={"reset_method": "", "boot_vga": 1})
    host.write("sys/kernel/iommu_groups/2/reserved_regions", "0x1000 0x1fff direct-relaxable")
    host.add("03:00.0", group=2, driver=None)
    host.add("10000:e1:00.0", group=3)
    texts = (
        "RMRR",
        "unrelated device 0000:03:00.0",
        "no reset method",
        "boot display",
        "KubeVirt cannot take",
    )
    says(rig, *(("warning", text) for text in texts))


def test_selectors_that_miss(rig):
    rig.configure(config(resource("a.io/x", {"address": A, "id": "10de:20b0"}, {"vendor": "1002"})))
    says(
        rig,
        ("fault", f"{A} is a 10de:2236"),
        ("warning", "no resource on this node selects"),
        ("warning", "matches nothing"),
    )


def test_a_bare_host(rig, host):
    host.bind(A, "nouveau")
    shutil.rmtree(host.root / "sys/bus/pci/drivers/vfio-pci")
    rig.kubelet.stop()
    says(
        rig,
        ("fault", "vfio-pci is not loaded"),
        ("fault", "kubelet.sock is missing"),
        ("warning", "no device is bound"),
    )
    assert f"`vfio-device-plugin bind {A}`" in flat(rig.run("doctor").stdout)


def test_a_holder_and_another_plugin(rig, host, holders):
    rig.kubelet.others = {"nvidia.com/A10": [host.add("02:00.0", group=2)]}
    pid = holders.hold(host.node(1)).pid
    says(rig, ("fault", "another plugin offers"), ("warning", f"PID {pid}"))


@pytest.mark.parametrize(
    ("entries", "gates", "expected"),
    [
        ([PERMITTED], ["HostDevices"], []),
        (None, ["HostDevices"], []),
        ([], ["HostDevices"], ["not in KubeVirt's permittedHostDevices"]),
        (
            [{**PERMITTED, "externalResourceProvider": False}],
            [],
            ["externalResourceProvider", "HostDevices is off"],
        ),
        (
            [PERMITTED, {"pciVendorSelector": "10de:2236", "resourceName": "a.io/old"}],
            ["HostDevices"],
            ["KubeVirt's own plugin"],
        ),
    ],
)
def test_kubevirts_side(rig, entries, gates, expected):
    configuration = {
        "developerConfiguration": {"featureGates": gates},
        "permittedHostDevices": None if entries is None else {"pciHostDevices": entries},
    }
    file = rig.directory / "kubevirt.json"
    file.write_text(
        json.dumps(
            {
                "kind": "List",
                "items": [{"kind": "KubeVirt", "spec": {"configuration": configuration}}],
            }
        )
    )
    says(rig, *(("fault", text) for text in expected), options=[f"--kubevirt={file}"])


def test_a_file_that_is_no_kubevirt_resource(rig):
    result = rig.run("doctor", f"--kubevirt={TOP}/examples/values.yaml")
    assert result.returncode == 2 and "expected one KubeVirt or HyperConverged" in result.stderr
