"""The remedies for a device that `selftest` cannot open. `VfioKernel` gives the kernel's errors."""

import errno
import os
import re

from deviceplugin.provision.vfio import uapi
from tests import usb
from tests.remedies import pci
from tests.remedies.pci import AUDIO, GPU
from tests.remedies.table import Trouble, command, output_of, row
from tests.remedies.vfiokernel import VfioKernel
from tests.support import config, resource

OPENING = "provision.vfio.opening"
UNEXPLAINED = "mend what the node's `dmesg` says of it, or else reboot the node; then try again"
RESERVED = "turn off the firmware's monitoring of that slot, or update the firmware, and reboot"


def _mended_by(rig, step):
    """A trouble after whose remedy `selftest` gets to its end."""

    def follow(remedy):
        step(remedy)
        assert "A VM could start" in pci.succeed(rig, "selftest", GPU).stdout

    return Trouble(output_of(rig, "selftest", GPU), follow)


def _failing(rig, monkeypatch, call, number, step=lambda remedy: None):
    """The kernel fails this call with that errno, until `step(remedy)` has ended the cause."""
    kernel = VfioKernel(rig.host, monkeypatch)
    kernel.errors[call] = number

    def end_the_cause(remedy):
        step(remedy)
        kernel.errors.clear()

    return _mended_by(rig, end_the_cause)


@row(f"{OPENING}._no_rights", problem="(Permission denied): we may not", remedy="run as root")
def selftest_by_an_ordinary_user(rig, monkeypatch):
    def become(user):
        monkeypatch.setattr(os, "geteuid", lambda: user)

    rig.host.add(GPU, group=1)
    become(1000)
    return _failing(rig, monkeypatch, "open", errno.EACCES, lambda _: become(0))


@row(
    f"{OPENING}._no_rights",
    problem="(Operation not permitted): we may not",
    remedy="run it in our pod's container `prepare` (`prepare.watch: true`), or on the node",
)
def selftest_in_the_unprivileged_container(rig, monkeypatch):
    """EPERM is the answer of the container's device cgroup."""
    rig.host.add(GPU, group=1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return _failing(rig, monkeypatch, "open", errno.EPERM)


@row(
    f"{OPENING}._open_elsewhere",
    problem="another process has it open",
    remedy="stop the VM or the program that uses the device; with `handoffGuard: true`, `status` "
    "names it",
)
def group_that_an_unseen_process_has_open(rig, monkeypatch):
    rig.host.add(GPU, group=1)
    return _failing(rig, monkeypatch, "open", errno.EBUSY)


@row(
    f"{OPENING}._no_lockable_memory",
    problem="may lock no more memory",
    remedy="raise `ulimit -l`, or add the capability IPC_LOCK",
)
def no_memory_to_lock(rig, monkeypatch):
    rig.host.add(GPU, group=1)
    return _failing(rig, monkeypatch, uapi.VFIO_IOMMU_MAP_DMA, errno.ENOMEM)


@row(f"{OPENING}._unexplained", problem="cannot open the device (Input/output", remedy=UNEXPLAINED)
def error_with_no_known_cause(rig, monkeypatch):
    rig.host.add(GPU, group=1)
    return _failing(rig, monkeypatch, uapi.VFIO_GROUP_GET_DEVICE_FD, errno.EIO)


def _remap_interrupts(host):
    host.write("sys/kernel/irq/0/chip_name", "IR-IO-APIC")


@row(f"{OPENING}._unexplained", problem="cannot attach the IOMMU", remedy=UNEXPLAINED)
def iommu_refused_though_interrupts_are_remapped(rig, monkeypatch):
    """The advice to turn remapping on would be for something that is done already."""
    rig.host.add(GPU, group=1)
    _remap_interrupts(rig.host)
    return _failing(rig, monkeypatch, uapi.VFIO_SET_IOMMU, errno.EPERM)


def _with_reserved_memory(rig, monkeypatch):
    rig.host.add(GPU, group=1)
    regions = "sys/kernel/iommu_groups/1/reserved_regions"
    rig.host.write(regions, "0x1000 0x1fff direct")
    return _failing(
        rig, monkeypatch, uapi.VFIO_SET_IOMMU, errno.EPERM, lambda _: rig.host.write(regions, "")
    )


@row("core.devices.devicereasons.reserved_memory", problem="(RMRR)", remedy=RESERVED)
def iommu_refused_for_reserved_memory(rig, monkeypatch):
    _remap_interrupts(rig.host)
    return _with_reserved_memory(rig, monkeypatch)


@row("core.devices.devicereasons.reserved_memory", problem="(RMRR)", remedy=RESERVED)
def reserved_memory_where_unsafe_interrupts_are_allowed(rig, monkeypatch):
    rig.host.write("proc/cmdline", "intremap=off")
    rig.host.write("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "Y")
    return _with_reserved_memory(rig, monkeypatch)


@row(
    f"{OPENING}.OpenDevice._why_blocked",
    problem="a member of its group is on a host driver",
    remedy="run `vfio-device-plugin list --all`, and `bind` each device of group 1 that has "
    "another driver",
)
def member_that_a_host_driver_takes_meanwhile(rig, stepped, monkeypatch):
    rig.host.add(GPU, group=1)
    rig.host.add(AUDIO, "10de:1aef", group=1, driver=None, pci_class="040300")
    kernel = VfioKernel(rig.host, monkeypatch)

    def is_viable():
        if rig.host.driver(AUDIO) is None:  # its module loads after `selftest` has looked
            rig.host.bind(AUDIO, "snd_hda_intel")
        return rig.host.driver(AUDIO) == "vfio-pci"

    kernel.is_viable = is_viable

    def list_and_bind(_):
        table = pci.succeed(rig, "list", "--all").stdout
        member = re.search(r"(\S+) +\S+ +1 +\S+ +snd_hda_intel", table)[1]
        pci.succeed(rig, "bind", member)

    return _mended_by(rig, list_and_bind)


@row(
    "provision.vfio.selftest._why_bar_is_taken",
    problem="a driver on the host is using the device's memory",
    remedy=f"unload the driver that the node's /proc/iomem lists under {GPU}",
)
def bar_that_a_host_driver_has(rig, monkeypatch):
    rig.host.add(GPU, group=1)
    bar = f"c0000000-cfffffff : {GPU}"
    rig.host.write("proc/iomem", f"{bar}\n  c0000000-cfffffff : nvidiafb")
    return _failing(
        rig, monkeypatch, "mmap", errno.EBUSY, lambda _: rig.host.write("proc/iomem", bar)
    )


@row(
    "provision.vfio.selftest._testable_device",
    problem="only VFIO devices have a test",
    remedy="run `vfio-device-plugin doctor`, which checks it without opening it",
)
def selftest_of_a_usb_device(rig):
    usb.plug(rig.host, "1-2", 5, usb.STICK, files={"authorized": 0})
    rig.configure(config(resource("a.io/stick", {"usbId": usb.STICK})))
    looks = [output_of(rig, "selftest", "1-2")]

    def run_doctor(_):
        assert "1-2" in command(rig, "doctor").stdout
        looks.append(output_of(rig, "doctor"))

    return Trouble(lambda: looks[-1](), run_doctor)
