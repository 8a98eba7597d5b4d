"""`list` on hosts that have failed the users of other plugins."""

import os
import re
import shutil
import tarfile

import pytest

from tests.support import TOP, config, flat, report, resource

DATA = TOP / "tests/data"
CARD = "0000:01:00.0"


def advertised(devices):
    return {i: d["healthy"] for i, d in devices.items() if d["resource"]}


def test_an_audio_function_on_its_host_driver_blocks_the_gpu(rig, host):
    host.add("01:00.0", "10de:1392", group=1)
    host.add("01:00.1", "10de:0fbc", group=1, driver="snd_hda_intel")
    (device,) = report(rig).values()
    assert (device["id"], device["healthy"], device["cause"]) == (CARD, False, "blocked")
    assert "0000:01:00.1 is on driver snd_hda_intel" in device["reason"]


def test_a_card_of_four_functions_behind_its_root_port_is_one_device(rig, host):
    host.add("00:01.0", "8086:1901", group=2, driver="pcieport", pci_class="060400")
    for function, model in enumerate(["2184", "1aeb", "1aec", "1aed"]):
        host.add(f"01:00.{function}", f"10de:{model}", group=2, under=["00:01.0"])
    assert advertised(report(rig)) == {CARD: True}


@pytest.mark.parametrize(
    ("driver", "healthy"),
    [(None, True), ("pci-stub", True), ("shpchp", False), ("pci-pf-stub", False)],
)
def test_a_bridge_counts_like_any_other_member(rig, host, driver, healthy):
    host.add("00:1e.0", group=1, driver=driver, pci_class="060400")
    host.add(CARD, group=1)
    assert advertised(report(rig)) == {CARD: healthy}


def test_a_member_that_is_not_pci_blocks_too(rig, host):
    host.add(CARD, group=1)
    member = host.root / "sys/kernel/iommu_groups/1/devices/ACPI0001:00"
    member.mkdir()
    (member / "driver").symlink_to("../drivers/i2c_designware")
    assert "ACPI0001:00 is on driver i2c_designware" in report(rig)[CARD]["reason"]


def test_twelve_drives_with_four_in_one_group_are_nine_devices(rig, host):
    for bus in range(12):
        host.add(
            f"{bus + 16:02x}:00.0", "144d:a808", group=56 if bus < 4 else bus, pci_class="010802"
        )
    rig.configure(config(resource("a.io/disk", {"class": "0108"}, reclaimPolicy="reuse")))
    devices = report(rig)
    assert list(advertised(devices).values()) == [True] * 9
    others = [device["reason"] for device in devices.values() if not device["resource"]]
    assert len(others) == 3 and all("IOMMU group 56 with 0000:10:00.0" in why for why in others)


def test_a_failed_bind_is_explained(rig, host):
    host.add(CARD, group=1, driver=None, attributes={"driver_override": "vfio-pci"})
    device = report(rig)[CARD]
    assert device["resource"] is None
    assert "driver_override says vfio-pci, but the bind failed" in device["reason"]


def test_names_come_from_device_lines_alone_and_are_optional(rig, host):
    database = "10de  NVIDIA\n\t1c03  GP106\n\t\t1f08 0001  A subsystem\n\t\t10de 1f08  Another\n"
    host.write(
        "usr/share/misc/pci.ids", database + "# note\n\t1f08  TU106\nC 03  Display\n\t3182  No"
    )
    host.add("01:00.0", "10de:1f08", group=1)
    host.add("02:00.0", "10de:3182", group=2)
    assert [(d["name"], d["resource"], d["healthy"]) for d in report(rig).values()] == [
        ("TU106", "vfio.local/10de_1f08", True),
        (None, "vfio.local/10de_3182", True),
    ]


def test_a_sleeping_gpu_is_healthy_and_is_not_woken(rig, host):
    host.add(CARD, group=1, attributes={"power_state": "D3cold", "current_link_width": 1})
    (host.directory(CARD) / "config").write_bytes(b"\xff" * 64)
    assert advertised(report(rig)) == {CARD: True}


@pytest.mark.parametrize(
    ("cpu", "advice"), [("GenuineIntel", "intel_iommu=on iommu=pt"), ("AuthenticAMD", "AMD-Vi")]
)
@pytest.mark.parametrize("command", ["list", "doctor"])
def test_with_no_groups_it_says_how_to_turn_the_iommu_on(rig, host, command, cpu, advice):
    host.add(CARD, group=None, driver="nouveau")
    host.write("proc/cpuinfo", f"vendor_id\t: {cpu}")
    said = flat(rig.run(command).stdout)
    assert "the IOMMU is off" in said and advice in said
    assert ("intel_iommu" in said) == (cpu == "GenuineIntel")


@pytest.mark.parametrize("damage", ["garbage", "missing", "pipe", "vanished"])
def test_a_broken_device_withholds_its_own_group_and_no_other(rig, host, damage):
    host.add(CARD, group=1)
    broken = host.directory(host.add("01:00.1", group=1, driver=None))
    host.add("02:00.0", group=2)
    (broken / "vendor").unlink()
    if damage == "garbage":
        (broken / "vendor").write_bytes(b"\xff\x1b[31m")
    elif damage == "pipe":
        os.mkfifo(broken / "vendor")
    elif damage == "vanished":
        shutil.rmtree(broken)
    devices = report(rig)
    assert advertised(devices) == {CARD: False, "0000:02:00.0": True}
    assert "0000:01:00.1 cannot be read" in devices[CARD]["reason"]


def test_files_that_can_hang_are_not_waited_for(rig, host):
    for address in host.add(CARD, group=1), host.add("02:00.0", group=2, driver=None):
        for name in "uevent", "driver_override", "config":
            (host.directory(address) / name).unlink(missing_ok=True)
            os.mkfifo(host.directory(address) / name)
    assert advertised(report(rig)) == {CARD: True}


def test_a_group_without_its_node_is_not_healthy(rig, host):
    host.add(CARD, group=7)
    host.node(7).unlink()
    assert "needs /dev/vfio/7, which does not exist" in report(rig)[CARD]["reason"]


def test_the_first_matching_resource_gets_a_device(rig, host):
    for bus in 1, 2, 3:
        host.add(
            f"0{bus}:00.0", group=bus, numa=bus - 2, driver="vfio-pci" if bus < 3 else "nvidia"
        )
    rig.configure(
        config(
            resource("a.io/elsewhere", {"vendor": "10de"}, nodes=["gpu-*"]),
            resource("a.io/first", {"class": "03"}, exclude=[{"numaNode": 0}], nodes=["node-?"]),
            resource("a.io/second", {"address": "0?:00.*"}),
        )
    )
    devices = list(report(rig).values())
    assert [(d["resource"], d["numaNode"]) for d in devices] == [
        ("a.io/first", None),
        ("a.io/second", 0),
        (None, 1),
    ]
    assert "is on driver nvidia" in devices[2]["reason"]


@pytest.mark.parametrize("command", [["list", "--all"], ["list", "--tree"], ["status"]])
def test_tables_fit_80_columns_and_keep_device_text_harmless(rig, host, command):
    host.write("usr/share/misc/pci.ids", "10de  NVIDIA\n\t2342  \x1b[2J" + "Very long " * 20)
    parent = host.add("0009:01:00.0", "10de:2342", group=1, driver="nvgrace_gpu_vfio_pci")
    host.add("0009:01:00.1", group=1, driver="snd_hda_intel")
    host.add_mdev(
        "f715f63c-0d00-4007-9c5a-b07b0c6c05de", parent, "nvidia-1", "NVIDIA A2-4C", group=9
    )
    output = rig.run(*command).stdout
    assert parent in output and "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 80


def test_the_tree_shows_what_travels_together(rig, host):
    host.write("usr/share/misc/pci.ids", "10de  NVIDIA\n\t2236  GPU")
    host.add("40:01.0", group=3, numa=0, driver="pcieport", pci_class="060400")
    host.add("41:00.0", group=4, numa=0, under=["40:01.0"])
    host.add("41:00.1", "10de:1aef", group=4, numa=0, under=["40:01.0"])
    assert rig.run("list", "--tree").stdout == (
        "NUMA node 0\n"
        "`- pci0000:40\n"
        "   `- 0000:40:01.0  group 3  bridge\n"
        "      |- 0000:41:00.0  group 4  free  GPU\n"
        "      `- 0000:41:00.1  group 4  companion  10de:1aef\n"
    )


def test_a_real_sysfs_reads_as_lspci_and_the_kernel_read_it(rig, host):
    shutil.rmtree(host.root / "sys")
    with tarfile.open(DATA / "sysfs-guest.tar.gz") as capture:
        capture.extraction_filter = lambda member, path: member
        capture.extractall(host.root)
    verdicts = dict(
        line.split()[:2] for line in (DATA / "vfio-groups.txt").read_text().splitlines()
    )
    for group in verdicts:
        host.node(group).touch()
    devices = report(rig, "list", "--all")

    expected = {}
    for record in re.split(r"\n(?=\S)", (DATA / "lspci-Dnnk.txt").read_text()):
        driver = re.search(r"in use: (\S+)", record)
        expected[record[:12]] = re.search(r"\[(\w{4}:\w{4})\]", record)[1], driver and driver[1]
    assert {i: (d["pciId"], d["driver"]) for i, d in devices.items()} == expected
    usable = None, "unknown-data"
    offered = {
        str(d["iommuGroup"]): d["cause"] in usable for d in devices.values() if d["resource"]
    }
    assert offered == {group: verdict == "viable" for group, verdict in verdicts.items()}


RECORDING = TOP.parent / "shared/hosts/vgpu-node.umockdev"


@pytest.mark.skipif(not RECORDING.exists(), reason="the recording is not ours to ship")
def test_a_recorded_server_reads_as_udev_read_it(rig, host):
    expected = {}
    for record in RECORDING.read_text().strip().split("\n\n"):
        lines = [(line[0], *line[3:].partition("=")[::2]) for line in record.splitlines()]
        directory = host.root / f"sys{lines[0][1]}"
        udev = {name: value for kind, name, value in lines if kind == "E"}
        for kind, name, value in lines:
            if kind == "A":
                host.write(directory / name, value.replace("\\n", "\n").strip())
            elif kind == "L":
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).symlink_to(value)
            elif kind == "N":
                host.write(f"dev/{name}", "")
        if udev["SUBSYSTEM"] in ("pci", "mdev"):
            bus = host.root / f"sys/bus/{udev['SUBSYSTEM']}/devices"
            bus.mkdir(parents=True, exist_ok=True)
            (bus / directory.name).symlink_to(directory)
            expected[directory.name] = udev
    devices = report(rig, "list", "--all")
    assert {i: d["driver"] for i, d in devices.items()} == {
        i: e.get("DRIVER") for i, e in expected.items()
    }
    for address, udev in expected.items():
        if udev["SUBSYSTEM"] == "pci":
            device = devices[address]
            assert (device["pciId"], device["subsystem"]) == (
                udev["PCI_ID"].lower(),
                udev["PCI_SUBSYS_ID"].lower(),
            )
            assert int(device["class"], 16) == int(udev["PCI_CLASS"], 16)
    offered = {d["resource"] for d in devices.values() if d["healthy"]}
    assert offered == {f"vfio.local/nvidia-{kind}" for kind in (746, 751, 754)}
