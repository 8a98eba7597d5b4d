import json
import shutil
import socket

import pytest

from deviceplugin.sim.rig import until
from tests.support import GPUS, TOP, admit, config, flat, health_becomes, refusal, resource, run_pod

A, B = "0000:01:00.0", "0000:02:00.0"
PERMITTED = {
    "pciVendorSelector": "10DE:2236",
    "resourceName": GPUS,
    "externalResourceProvider": True,
}


@pytest.fixture(autouse=True)
def _sound_host(rig, host):
    host.add(A, group=1)
    rig.kubelet.start()
    rig.serve()
    rig.plugin(GPUS)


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


def test_a_node_without_serve_is_no_all_clear(rig):
    until((rig.state_dir / "served.json").exists)
    rig.kill()
    says(rig, ("fault", "`serve` is not running"))
    shutil.rmtree(rig.state_dir)
    says(rig, ("warning", "`serve` has not run on this node"))


def test_a_served_card_that_has_vanished(rig, host):
    host.add(B, group=2)
    health_becomes(rig, GPUS, {A: True, B: True})
    host.remove(B)
    until(lambda: findings(rig) == [f"fault: {B} is gone from the host"])
    assert "Healthy devices: 1 of 2." in rig.run("doctor").stdout


@pytest.mark.parametrize("ends", ["old", "new"])
def test_a_pod_that_is_stuck_at_the_gate(rig, host, ends):
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    refusal(rig.plugin(GPUS).pre_start, [A], 2)
    until(lambda: findings(rig))
    says(rig, ("fault", f"pod default/name-of-new cannot start: the IOMMU group of {A} belongs"))
    host.end_pod(ends)
    rig.kubelet.delete(ends)
    if ends == "old":
        rig.plugin(GPUS).pre_start([A])
    until(lambda: not findings(rig))


def test_an_hgx_board_gets_one_warning_of_each_kind(rig, host):
    gpus = [host.add(f"1{n}:00.0", "10de:2330", group=10 + n) for n in range(8)]
    switches = [
        host.add(
            f"2{n}:00.0", "10de:22a3", group=20, pci_class="068000", attributes={"reset_method": ""}
        )
        for n in range(4)
    ]
    rig.configure(
        config(
            resource(GPUS, {"address": A}),
            resource("a.io/switch", {"id": "10de:22a3"}, unit="function"),
        )
    )
    found = json.loads(rig.run("doctor", "-o", "json").stdout)["findings"]
    assert [(f["severity"], f["check"], f["devices"]) for f in found] == [
        ("warning", "not-selected", gpus),
        ("warning", "reset", switches),
    ]
    assert all(address in found[1]["problem"] for address in switches)


def test_spare_vfs_of_a_vgpu_card_and_a_pf_with_its_vfs_id_are_sound(rig, host):
    card = host.add("10:00.0", "10de:26b9", group=10, driver="nvidia")
    for n in range(32):
        vf = host.add_vf(card, n, f"11:0{n // 8}.{n % 8}", group=20 + n, driver="nvidia")
        host.set(vf, "nvidia/current_vgpu_type", 1153 if n < 2 else 0)
        host.node(20 + n).touch()
    drive = host.add(
        "12:00.0", "1b36:0010", group=12, driver="nvme", attributes={"reset_method": ""}
    )
    host.add_vf(drive, 0, "12:00.1", group=13)
    rig.configure(config(resource("a.io/x", {"id": ["10de:2236", "10de:26b9", "1b36:0010"]})))
    assert findings(rig) == []


def test_a_vgpu_card_with_no_profile_at_all_is_one_fault(rig, host):
    card = host.add("10:00.0", group=10, driver="nvidia")
    for n in range(3):
        vf = host.add_vf(card, n, f"11:00.{n}", group=20 + n, driver="nvidia")
        host.set(vf, "nvidia/current_vgpu_type", 0)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"})))
    says(rig, ("fault", "has no vGPU profile"))


IOMEM = "c0000000-d1ffffff : PCI Bus 0000:01\n  c0000000-cfffffff : {}\n    c0000000-c02fffff : {}"
UNSAFE = "sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts"


@pytest.mark.parametrize(
    ("files", "expected", "remedy"),
    [
        ({"proc/iomem": IOMEM.format(A, "BOOTFB")}, "fault", "initcall_blacklist=sysfb_init"),
        ({"proc/iomem": IOMEM.format("efifb", A)}, "fault", "video=efifb:off"),
        ({"proc/iomem": IOMEM.format("0000:09:00.0", "BOOTFB")}, None, None),
        ({"proc/cmdline": "quiet intremap=off", UNSAFE: "N"}, "fault", "`intremap=off` out"),
        ({"sys/kernel/irq/9/chip_name": "IO-APIC"}, "fault", "x2APIC"),
        ({"sys/kernel/irq/9/chip_name": "IO-APIC", UNSAFE: "Y"}, "warning", "x2APIC"),
        ({"sys/kernel/irq/9/chip_name": "IR-IO-APIC"}, None, None),
    ],
)
def test_the_platform_on_the_host_and_in_its_snapshot(rig, host, files, expected, remedy):
    for path, text in files.items():
        host.write(path, text)
    says(rig, *([(expected, "")] if expected else []))
    printed, snapshot = rig.run("doctor").stdout, str(rig.directory / "snapshot")
    assert not remedy or remedy in flat(printed)
    rig.run("snapshot", snapshot)
    assert rig.run("doctor", "--host-root", snapshot).stdout == printed


def test_a_vf_whose_pf_is_down(rig, host):
    pf = host.add(B, group=2, driver="ice", attributes={"net/ens1;x/flags": "0x1002"})
    host.add_vf(pf, 0, "02:00.1", group=3)
    says(rig, ("warning", "interface ens1;x is down"))
    assert "`ip link set dev 'ens1;x' up`" in rig.run("doctor").stdout
    host.set(pf, "net/ens1;x/flags", "0x1003")
    says(rig)


def test_no_iommu_mode_in_use(rig, host):
    host.node(1).rename(host.node("noiommu-1"))
    rig.configure(config(resource(GPUS, {"address": A}, allowNoIommu=True)))
    says(rig, ("warning", "offered in no-IOMMU mode"))


def test_a_vm_without_an_iommu_is_not_sent_to_its_firmware(rig, host):
    host.remove(A)
    host.add(A, group=None, driver=None)
    host.write("proc/cpuinfo", "vendor_id : GenuineIntel\nflags : fpu hypervisor lm")
    printed = flat(rig.run("doctor").stdout)
    assert "virtual IOMMU" in printed and "firmware" not in printed


def test_kubevirts_mdev_plugin_is_a_rival(rig, host):
    parent = host.add(B, group=2, driver="nvidia")
    host.add_mdev("f715f63c-0d00-4007-9c5a-b07b0c6c05de", parent, "nvidia-1", "T4 2Q", group=9)
    rig.kubelet.others = {"nvidia.com/T4_2Q": ["9"]}
    (rig.kubelet.checkpoint.parent / "kubevirt-T4_2Q.sock").touch()
    assert any("another plugin offers f715f63c" in finding for finding in findings(rig))


def test_kubevirts_plugin_under_our_own_name(rig):
    with socket.socket(socket.AF_UNIX) as plugin:
        plugin.bind(f"{rig.kubelet.checkpoint.parent}/kubevirt-vfio.local-10de_2236.sock")
        plugin.listen()
        says(rig, ("fault", f"KubeVirt's own plugin, or NVIDIA's, serves {GPUS} too"))


def test_the_socket_that_nvidias_plugin_leaves_behind_is_no_plugin(rig):
    with socket.socket(socket.AF_UNIX) as plugin:
        plugin.bind(f"{rig.kubelet.checkpoint.parent}/kubevirt-10de_2236.sock")
    assert not any("KubeVirt's own plugin" in finding for finding in findings(rig))


def test_a_file_that_is_no_kubevirt_resource(rig):
    result = rig.run("doctor", f"--kubevirt={TOP}/examples/values.yaml")
    assert result.returncode == 2 and "expected one KubeVirt or HyperConverged" in result.stderr


@pytest.mark.parametrize("backend", [None, "vfio_iommu_type1", "iommufd"])
def test_vfio_needs_one_of_its_two_iommu_modules(rig, host, backend):
    for module in filter(None, ["vfio", "vfio_pci", backend]):
        host.write(f"sys/module/{module}/refcnt", 0)
    says(rig, *[("fault", "neither vfio_iommu_type1 nor iommufd")] * (not backend))


def test_a_representor_that_is_down_is_not_its_pfs_interface(rig, host):
    ports = {"net/p/flags": "0x1", "net/r/flags": "0x0", "net/r/phys_port_name": "pf0vf1"}
    host.add(B, group=2, driver="ice", attributes=ports)
    host.add_vf(B, 0, "02:00.1", group=3)
    says(rig)


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        ('version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = false', "fault"),
        ('version = 2\nimports = ["conf.d/*.toml"]', None),
        ("version = 2", "warning"),
        ("version = 3", None),
        ("not toml", None),
    ],
)
def test_containerd_with_cdi_off(rig, host, text, severity):
    host.write("etc/containerd/config.toml", text)
    host.write("etc/containerd/conf.d/cdi.toml", "plugins.cri.enable_cdi = true")
    rig.configure(config(resource("a.io/gpu", {"id": "10de:2236"}, cdi=True)))
    says(rig, *[(severity, "CDI")] * bool(severity))


def test_a_gate_that_hyperconverged_has_turned_off(rig):
    gates = {"developerConfiguration": {"disabledFeatureGates": ["GPUsWithDRA"]}}
    status = {"observedKubeVirtVersion": "v1.9.0"}
    own = {"kind": "KubeVirt", "spec": {"configuration": gates}, "status": status}
    both = {"items": [{"kind": "HyperConverged", "spec": {}}, own]}
    (file := rig.directory / "now.json").write_text(json.dumps(both))
    rig.kill()
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, api="dra")))
    assert "fault: KubeVirt's feature gate GPUsWithDRA is off" in findings(
        rig, f"--kubevirt={file}"
    )
