"""`bind`, `unbind` and `prepare`."""

import os
import signal
import subprocess

import pytest

from deviceplugin.sim.rig import COMMAND, until
from tests.support import GPUS, config, flat, report, resource, run_pod, start

GPU, AUDIO, OTHER = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0"
DRIVERS = {GPU: "nouveau", AUDIO: "snd_hda_intel"}


@pytest.fixture
def kernel(host, stepped):
    host.add(GPU, group=1, driver="nouveau")
    host.add(AUDIO, "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")
    stepped.defaults.update(DRIVERS)
    return stepped


def drivers(host):
    return {address: host.driver(address) for address in DRIVERS}


def tree(rig):
    files = (*rig.host.root.rglob("*"), *rig.state_dir.glob("*"))
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_ino) for path in files}


def refused(rig, *arguments):
    before = tree(rig)
    result = rig.run(*arguments)
    assert (result.returncode, tree(rig)) == (1, before), result.stderr
    return flat(result.stderr)


def test_bind_takes_the_whole_card_and_unbind_gives_it_back(rig, host, kernel):
    host.add("00:1e.0", group=1, driver="shpchp", pci_class="060400")
    host.bind(GPU, "nvidia")  # not the kernel's own first choice
    assert rig.run("bind", "01:00.0", typed="y\n").returncode == 0
    assert drivers(host) == {GPU: "vfio-pci", AUDIO: "vfio-pci"} and report(rig)[GPU]["healthy"]
    assert rig.run("bind", GPU).stdout == "Nothing to do.\n"
    assert rig.run("unbind", "--yes", GPU).returncode == 0
    assert (drivers(host), host.driver("0000:00:1e.0")) == ({**DRIVERS, GPU: "nvidia"}, "shpchp")
    assert (host.directory(GPU) / "driver_override").read_text() == "\n"


def test_unbind_lets_the_kernel_choose_where_another_tool_had_bound(rig, host, kernel):
    host.bind(GPU, "vfio-pci")
    host.set(GPU, "driver_override", "vfio-pci")
    assert rig.run("unbind", "--yes", GPU).returncode == 0
    until(lambda: drivers(host) == DRIVERS)


def test_nothing_is_written_without_a_yes(rig, kernel):
    before = tree(rig)
    plan = rig.run("bind", "--dry-run", GPU)
    assert f"{AUDIO} (10de:1aef): snd_hda_intel -> vfio-pci" in plan.stdout
    assert (
        plan.returncode,
        rig.run("bind", GPU, typed="n\n").returncode,
        rig.run("bind", GPU).returncode,
    ) == (0, 1, 1)
    assert tree(rig) == before


def test_a_failure_half_way_rolls_both_back(rig, host, kernel):
    kernel.refuses.add(AUDIO)
    result = rig.run("bind", "--yes", GPU)
    assert (
        result.returncode == 1 and f"did not take {AUDIO}, so all was rolled back" in result.stderr
    )
    assert drivers(host) == DRIVERS and report(rig) == {}


def signalled_half_way(rig, kernel, number, disposition):
    """What `bind` says. The disposition is set, since a run in the background inherits its own."""
    kernel.refuses.add(AUDIO)
    command = ["env", f"--{disposition}-signal={number:d}", *COMMAND, "bind", "--yes", GPU]
    with subprocess.Popen(command, env=rig.environment, stderr=subprocess.PIPE, text=True) as bind:
        until(lambda: ("drivers_probe", AUDIO) in kernel.writes)
        bind.send_signal(number)
        said = bind.stderr.read()
    assert bind.returncode == 1
    return said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_half_way_rolls_both_back(rig, host, kernel, number):
    said = signalled_half_way(rig, kernel, number, "default")
    assert "interrupted, so all was rolled back" in said and drivers(host) == DRIVERS


def test_under_nohup_a_hang_up_is_no_interrupt(rig, kernel):
    assert f"did not take {AUDIO}" in signalled_half_way(rig, kernel, signal.SIGHUP, "ignore")


@pytest.mark.slow
def test_a_write_that_hangs_is_reported(rig, host, kernel):
    unbind = host.root / "sys/bus/pci/drivers/snd_hda_intel/unbind"
    unbind.unlink()
    os.mkfifo(unbind)
    result = rig.run("bind", "--yes", GPU)
    assert result.returncode == 1 and "has hung in the kernel" in result.stderr
    assert drivers(host) == DRIVERS


def test_a_variant_driver_is_picked_for_its_model_alone(rig, host, kernel):
    host.write(
        "lib/modules/6.12/modules.alias",
        "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n"
        "alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci",
    )
    grace = host.add("0009:01:00.0", "10de:2342", group=9, driver=None)
    assert rig.run("bind", "--yes", grace, GPU).returncode == 0
    assert (host.driver(grace), host.driver(GPU)) == ("nvgrace_gpu_vfio_pci", "vfio-pci")


def test_an_unrelated_device_in_the_group_is_named(rig, host, kernel):
    host.add(OTHER, "144d:a808", group=1, driver="nvme", pci_class="010802")
    assert f"the unrelated device {OTHER}" in refused(rig, "bind", "--yes", GPU)
    assert rig.run("bind", "--yes", GPU, OTHER).returncode == 0


DISK = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 1}
PARTITION = {
    **DISK,
    "nvme/nvme0/nvme0n1/nvme0n1p1/dev": "259:1",
    "nvme/nvme0/nvme0n1/nvme0n1p1/size": 1,
}
MOUNT = {"proc/1/mountinfo": "30 1 259:1 / /data rw - ext4 /dev/root rw"}


@pytest.mark.parametrize(
    ("kind", "attributes", "files", "cause"),
    [
        ("02", {"net/eth0/flags": "0x1003"}, {}, "eth0 is up"),
        (
            "02",
            {"virtio0/net/eth0/flags": "0x1002"},
            {"proc/1/net/route": "eth0\t00000000"},
            "carries routes",
        ),
        ("02", {}, {}, "cannot be seen"),
        ("01", PARTITION, MOUNT, "/dev/nvme0n1p1 is mounted at /data"),
        (
            "01",
            DISK,
            {"proc/1/mountinfo": "30 1 0:31 / /pool rw - btrfs /dev/nvme0n1 rw"},
            "mounted at /pool",
        ),
        (
            "01",
            {"nvme/nvme0/nvme0c0n1/size": 1},
            {**MOUNT, "sys/class/block/nvme0n1/nvme0n1p1/dev": "259:1"},
            "mounted at /data",
        ),
        ("01", DISK, {"proc/swaps": "/dev/nvme0n1 partition"}, "is swap"),
        ("01", {**DISK, "nvme/nvme0/nvme0n1/holders/dm-0": ""}, {}, "part of dm-0"),
        ("03", {"boot_vga": 1}, {}, "is the boot display"),
    ],
)
def test_what_the_host_uses_is_refused_unless_forced(
    rig, host, kernel, kind, attributes, files, cause
):
    host.add(OTHER, group=2, driver="some_driver", pci_class=f"{kind}0000", attributes=attributes)
    for path, text in files.items():
        host.write(path, text)
    assert cause in refused(rig, "bind", "--yes", OTHER)
    assert rig.run("bind", "--yes", "--force", OTHER).returncode == 0


def test_mounts_that_cannot_be_checked_count_as_a_use(rig, host, kernel):
    host.add(OTHER, group=2, driver="nvme", pci_class="010802", attributes=DISK)
    (host.root / "proc/1/mountinfo").unlink()
    assert "cannot be checked" in refused(rig, "bind", "--yes", OTHER)


def test_force_never_overrides_a_holder_not_even_of_a_vf(rig, host, kernel, holders):
    host.add(OTHER, group=2, driver="ice")
    vf = host.add_vf(OTHER, 0, "02:00.1", group=3)
    assert "is a PF with VFs" in refused(rig, "bind", "--yes", OTHER)
    pid = holders.hold(host.node(3)).pid
    assert f"PID {pid}" in refused(rig, "bind", "--yes", "--force", OTHER)
    assert f"PID {pid}" in refused(rig, "unbind", "--yes", vf)


def test_a_grant_counts_before_its_pod_has_started_and_so_does_a_silent_kubelet(rig, host, kernel):
    host.add(OTHER, group=2)
    start(rig)
    rig.kubelet.admit("pod", "vm", {GPUS: [OTHER]})
    rig.kill()
    assert "granted the IOMMU group of 0000:02:00.0 to pod default/vm" in refused(
        rig, "unbind", "--yes", OTHER
    )
    rig.kubelet.stop()
    rig.kubelet.stop_checkpointing("{")
    (rig.kubelet.checkpoint.parent / "kubelet.sock").touch()
    assert "cannot tell" in refused(rig, "unbind", "--yes", OTHER)


def test_a_drive_keeps_its_serial_number_once_bound(rig, host, kernel):
    host.add(
        OTHER, group=2, driver="nvme", pci_class="010802", attributes={"nvme/nvme0/serial": "S1 "}
    )
    rig.configure(config(resource("a.io/disk", {"serial": "S1"}, prepare=True)))
    assert rig.run("prepare").returncode == 0
    assert not (host.directory(OTHER) / "nvme").exists()
    assert report(rig)[OTHER]["resource"] == "a.io/disk"


def test_prepare_goes_on_past_a_refusal_and_then_writes_nothing(rig, host, kernel):
    host.add(OTHER, group=2, driver="nouveau", attributes={"boot_vga": 1})
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, prepare=True)))
    assert "boot display" in refused(rig, "prepare", "--dry-run")
    assert [rig.run("prepare", *flag).returncode for flag in ([], ["--exit-zero"])] == [1, 0]
    assert (host.driver(AUDIO), host.driver(OTHER)) == ("vfio-pci", "nouveau")

    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, prepare={"allowBootDisplay": OTHER})))
    assert rig.run("prepare").returncode == 0
    start(rig)
    run_pod(rig, "vm", {GPUS: [GPU]})
    until(lambda: "name-of-vm" in rig.run("history").stdout)  # which is `serve`'s last write
    before = tree(rig)
    assert (rig.run("prepare").stdout, tree(rig)) == ("Nothing to do.\n", before)


def test_prepare_does_not_bind_another_model_at_the_address(rig, host, kernel):
    rig.configure(config(resource(GPUS, {"address": GPU, "id": "10de:20b0"}, prepare=True)))
    assert (rig.run("prepare").stdout, drivers(host)) == ("Nothing to do.\n", DRIVERS)
