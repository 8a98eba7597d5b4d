"""The guest's hardware, as QEMU's command line."""

import argparse
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from lab.build import CACHE

# One QEMU -device per line. The comments give the address the guest sees.
TOPOLOGY = """
intel-iommu,intremap=on,caching-mode=on
pcie-root-port,id=spare,bus=pcie.0,addr=2,chassis=1            # empty; hot-plug gives 01:00.0
pxb-pcie,id=numa0,bus=pcie.0,addr=3,bus_nr=0x40,numa_node=0
pcie-root-port,id=a0,bus=numa0,addr=0,chassis=2
edu,id=edu0,bus=a0                                             # 41:00.0
pcie-root-port,id=a1,bus=numa0,addr=1,chassis=3
e1000e,id=nic,bus=a1,romfile=                                  # 42:00.0
pcie-root-port,id=a2,bus=numa0,addr=2,chassis=4
bochs-display,id=gpu,bus=a2,addr=0.0,multifunction=on,romfile= # 43:00.0 \\ one
ich9-intel-hda,id=audio,bus=a2,addr=0.1                        # 43:00.1 / group
pxb-pcie,id=numa1,bus=pcie.0,addr=4,bus_nr=0x80,numa_node=1
pcie-root-port,id=b0,bus=numa1,addr=0,chassis=5
edu,id=edu1,bus=b0                                             # 81:00.0
pcie-root-port,id=b1,bus=numa1,addr=1,chassis=6
nvme,id=disk,bus=b1,serial=plain,drive=scratch                 # 82:00.0
pcie-root-port,id=b2,bus=numa1,addr=2,chassis=7
pcie-pci-bridge,id=legacy,bus=b2                               # 83:00.0 \\
e1000,bus=legacy,addr=1,romfile=                               # 84:01.0 | one group
pci-testdev,bus=legacy,addr=2                                  # 84:02.0 /
pcie-root-port,id=b3,bus=numa1,addr=3,chassis=8
nvme-subsys,id=functions
nvme,id=pf,bus=b3,serial=sriov,subsys=functions,sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4 # 85:00.0
pcie-root-port,id=b4,bus=numa1,addr=4,chassis=9
nvme-subsys,id=tenants
nvme,id=ssd,bus=b4,serial=tenant,subsys=tenants,use-intel-id=on,cmb_size_mb=1 # 86:00.0
nvme-ns,bus=ssd,drive=first,nsid=1,shared=off
nvme-ns,bus=ssd,drive=second,nsid=2,detached=on
pcie-root-port,id=c0,bus=pcie.0,addr=10,chassis=10
igb,bus=c0,netdev=left,romfile=                                # 02:00.0 \\ one
pcie-root-port,id=c1,bus=pcie.0,addr=11,chassis=11
igb,bus=c1,netdev=right,romfile=                               # 03:00.0 / cable
pcie-root-port,id=c2,bus=pcie.0,addr=12,chassis=12
qemu-xhci,id=xhci,bus=c2,p2=8,p3=0                             # 04:00.0
"""

DISKS = "scratch", "first", "second", "stick"
"""The disks behind the NVMe drives and the USB stick. Each is 16 MiB, with a file system."""
CHANNELS = "output", "control", "qmp"
"""The sockets to QEMU: the guest's first two serial ports, and QEMU's own monitor."""
_FIRST_SHARE_SLOT = 8


class Share(NamedTuple):
    """A directory of this machine that the guest mounts, over 9p."""

    path: Path
    mode: Literal["ro", "rw"]


def qemu_command(
    args: argparse.Namespace, tmp: str, shares: Mapping[str, Share], descriptors: Mapping[str, int]
) -> list[str]:
    """The command that boots the guest.

    `tmp` has the images of `DISKS`, and gets the console's log. `shares` is by mount tag.
    `descriptors` has QEMU's end of each of `CHANNELS`.
    """
    accel = "kvm -cpu host" if _is_kvm_usable() and not args.tcg else "tcg -cpu Nehalem"
    command = f"""qemu-system-x86_64 -M q35,kernel-irqchip=split -accel {accel}
        -nodefaults -nic none -display none -m 4G -smp 2,sockets=2
        -object memory-backend-ram,id=m0,size=2G -numa node,nodeid=0,cpus=0,memdev=m0
        -object memory-backend-ram,id=m1,size=2G -numa node,nodeid=1,cpus=1,memdev=m1
        -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off""".split()
    for line in TOPOLOGY.strip().splitlines():
        device, *_comment = line.split()
        command += ["-device", device]
    command += _kernel_options(args)
    command += ["-serial", f"file:{tmp}/console"]
    # With snapshot=on, what the guest writes to its root disk is thrown away when QEMU ends.
    root_image = _escaped(CACHE / "root.img")
    command += ["-drive", f"if=none,id=root,format=raw,snapshot=on,file={root_image}"]
    command += ["-device", "virtio-blk-pci,drive=root,bus=pcie.0,addr=5"]
    command += ["-device", "virtio-serial-pci,bus=pcie.0,addr=6"]
    for disk in DISKS:
        command += ["-blockdev", f"node-name={disk},driver=file,filename={tmp}/{disk}.img"]
    for end in "left", "right":  # the cable between the two igb cards
        command += ["-netdev", f"hubport,id={end},hubid=0"]
    command += _channel_options(descriptors, args.port)
    command += _share_options(shares)
    return command


def _is_kvm_usable() -> bool:
    # Without vmx/svm, /dev/kvm may be a paravirtual KVM on which a stock kernel stalls.
    flags = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(flags) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def _kernel_options(args: argparse.Namespace) -> list[str]:
    initrd = "6.12" if args.kernel == "full" else args.kernel  # the full kernel has none of its own
    iommu = "intel_iommu=off" if args.no_iommu else "intel_iommu=on iommu=pt"
    kernel_command_line = (
        f"console=ttyS0 loglevel=4 net.ifnames=0 systemd.show_status=error {iommu} "
        f"systemd.unified_cgroup_hierarchy={int(args.cgroup == 'v2')} "
        # DAMON, which newer kernels start, samples memory at a high cost to an emulated CPU.
        "mitigations=off no_timer_check tsc=reliable cryptomgr.notests damon_stat.enabled=0 "
        f"{args.append}"
    )
    options = ["-kernel", f"{CACHE}/vmlinuz-{args.kernel}"]
    options += ["-initrd", f"{CACHE}/initrd-{initrd}"]
    options += ["-append", kernel_command_line]
    return options


def _channel_options(descriptors: Mapping[str, int], third_port: str | None) -> list[str]:
    """Connects QEMU's monitor and the guest's serial ports. `third_port` is a socket's path."""
    options = []
    for name, descriptor in descriptors.items():
        options += ["-chardev", f"socket,id={name},fd={descriptor}"]
    options += ["-mon", "qmp,mode=control"]
    options += ["-device", "virtserialport,chardev=output,nr=1"]
    options += ["-device", "virtserialport,chardev=control,nr=2"]
    if third_port:
        options += ["-chardev", f"socket,id=port,path={_escaped(third_port)},server=on,wait=off"]
        options += ["-device", "virtserialport,chardev=port,nr=3"]
    return options


def _share_options(shares: Mapping[str, Share]) -> list[str]:
    options = []
    for slot, (tag, share) in enumerate(shares.items(), start=_FIRST_SHARE_SLOT):
        path = _escaped(share.path)
        readonly = "on" if share.mode == "ro" else "off"
        backend = (
            f"local,id={tag},path={path},security_model=none,multidevs=remap,readonly={readonly}"
        )
        device = f"virtio-9p-pci,fsdev={tag},mount_tag={tag},bus=pcie.0,addr={slot:x}"
        options += ["-fsdev", backend, "-device", device]
    return options


def _escaped(path: Path | str) -> str:
    """A path as the value of a QEMU option, in which a comma has to be doubled."""
    return str(path).replace(",", ",,")
