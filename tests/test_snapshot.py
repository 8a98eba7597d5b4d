import gzip
import io
import tarfile

import pytest

from tests.support import GPUS, TOP, report, run_pod, start

MAC, SERIAL = "enx001122aabbcc", "00-11-22-ff-ff-33-44-55"


@pytest.fixture
def archive(rig, host, holders):
    host.cdevs = True
    host.write("usr/share/misc/pci.ids", "10de  NVIDIA\n\t2236  Our own name")
    host.add("00:01.0", group=0, driver="pcieport", pci_class="060400")
    host.add("01:00.0", group=1, numa=1, under=["00:01.0"], attributes={"boot_vga": 1})
    host.add(
        "01:00.1",
        group=1,
        numa=1,
        under=["00:01.0"],
        driver=None,
        attributes={"driver_override": "vfio-pci"},
    )
    pf = host.add(
        "02:00.0",
        group=2,
        driver="ice",
        attributes={f"net/{MAC}/address": "00:11:22:aa:bb:cc", "serial_number": SERIAL},
    )
    host.add_vf(pf, 0, "02:00.1", group=3)
    host.add_mdev("f715f63c-0d00-4007-9c5a-b07b0c6c05de", pf, "nvidia-1", "A2-4C", group=4)
    host.write("sys/kernel/iommu_groups/3/reserved_regions", "0x1 0x2 direct")
    host.write("sys/bus/pci/slots/5/address", "0000:01:00")
    start(rig)
    run_pod(rig, "pod", {GPUS: ["0000:01:00.0"]})
    holders.hold(host.node(3))
    return rig.directory / "node.tar.gz"


def test_a_snapshot_gives_the_same_answers_anywhere(rig, archive):
    commands = [["list", "--all", "-o", "json"], ["list", "--tree"], ["status"], ["doctor"]]
    live = [rig.run(*command).stdout for command in commands]
    assert rig.run("snapshot", str(archive), "--identifiers").returncode == 0
    assert rig.run("snapshot", str(archive)).returncode == 1
    rig.kill()
    rig.kubelet.stop()
    rig.host.root.rename(rig.directory / "gone")
    assert [rig.run(*command, f"--host-root={archive}").stdout for command in commands] == live


def test_a_snapshot_remembers_which_devices_the_host_needs(rig, host):
    disk = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 8}
    host.add("01:00.0", group=1, driver="nvme", pci_class="010802", attributes=disk)
    host.write("proc/1/mountinfo", "1 0 259:0 / / rw - ext4 /dev/nvme0n1 rw")
    host.write("proc/swaps", "")
    live = rig.run("list", "--all").stdout
    rig.run("snapshot", archive := f"{rig.directory}/node.tar.gz")
    assert (
        "is mounted" in live and rig.run("list", "--all", f"--host-root={archive}").stdout == live
    )


@pytest.mark.parametrize("options", [[], ["--identifiers"]])
def test_identifiers_are_left_out_unless_asked_for(rig, archive, options):
    rig.run("snapshot", str(archive), *options)
    content = gzip.decompress(archive.read_bytes())
    assert [text.encode() in content for text in (MAC, SERIAL, "aa:bb:cc")] == [bool(options)] * 3


def test_format_1_opens(rig):
    devices = report(rig, "status", f"--host-root={TOP}/tests/data/format-1/snapshot.tar.gz")
    assert [device["state"] for device in devices.values()] == ["owned", "owned", "held", "free"]


def member(name, kind=tarfile.REGTYPE, link=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, link
    return info


@pytest.mark.parametrize(
    "members",
    [
        [member("../escaped")],
        [member("sys/up", tarfile.SYMTYPE, "../..")],
        [member("sys/root", tarfile.SYMTYPE, "/sys")],
        [member("a/b", tarfile.SYMTYPE, ".."), member("a/b/c", tarfile.SYMTYPE, "../..")],
        [member("hard", tarfile.LNKTYPE, "snapshot.json")],
        [member("dev/vfio/1", tarfile.CHRTYPE)],
    ],
)
def test_nothing_in_an_archive_reaches_outside_it(rig, members):
    path = rig.directory / "bad.tar.gz"
    with (
        tarfile.open(TOP / "tests/data/format-1/snapshot.tar.gz") as good,
        tarfile.open(path, "w:gz") as bad,
    ):
        bad.addfile(good.getmember("snapshot.json"), good.extractfile("snapshot.json"))
        for each in members:
            bad.addfile(each, io.BytesIO())
    result = rig.run("list", f"--host-root={path}")
    assert result.returncode == 2 and "not a usable snapshot" in result.stderr


def test_an_oversized_archive_is_refused(rig):
    path = rig.directory / "bomb.tar.gz"
    path.write_bytes(gzip.compress(bytes(1 << 20)) * 200)
    result = rig.run("list", f"--host-root={path}")
    assert result.returncode == 2 and "more than the limit of 128 MiB" in result.stderr


def test_a_holder_whose_name_is_cut_inside_a_character(rig, host, holders):
    host.add("01:00.0", group=1)
    rename = "open('/proc/self/comm', 'wb').write('éééééééé'.encode()); print(flush=True); input()"
    holders.hold(host.node(1), rename).stdout.readline()
    assert rig.run("snapshot", str(rig.directory / "node.tar.gz")).returncode == 0
    (device,) = report(rig, "status", f"--host-root={rig.directory}/node.tar.gz").values()
    assert device["processes"][0]["command"] == "ééééééé\ufffd"
