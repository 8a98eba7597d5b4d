"""Boots a fresh guest and runs a script in it."""

import argparse
import fcntl
import json
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from io import RawIOBase
from pathlib import Path

from lab.build import CACHE, HERE, image_is_current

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
"""Each is 16 MiB, with a file system."""
AER_ERRORS = {"fatal": "DLP", "nonfatal": "COMP_ABORT"}
PCI_MODELS = "edu", "pci-testdev", "ich9-intel-hda", "pcie-pci-bridge"
USB_MODELS = {"usb-ccid": {}, "usb-kbd": {}, "usb-storage": {"drive": "stick"}}
KERNEL_FAILURE = re.compile(rb"(soft lockup|Kernel panic).*")


def kvm_usable() -> bool:
    # Without vmx/svm, /dev/kvm may be a paravirtual KVM on which a stock kernel stalls.
    flags = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(flags) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def qemu_command(
    args: argparse.Namespace, tmp: str, shares: dict[str, tuple[Path, str]], fds: dict[str, int]
) -> list[str]:
    def esc(path: object) -> str:
        return str(path).replace(",", ",,")

    accel = "kvm -cpu host" if kvm_usable() and not args.tcg else "tcg -cpu Nehalem"
    cmd = f"""qemu-system-x86_64 -M q35,kernel-irqchip=split -accel {accel}
        -nodefaults -nic none -display none -m 4G -smp 2,sockets=2
        -object memory-backend-ram,id=m0,size=2G -numa node,nodeid=0,cpus=0,memdev=m0
        -object memory-backend-ram,id=m1,size=2G -numa node,nodeid=1,cpus=1,memdev=m1
        -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off""".split()
    for line in TOPOLOGY.strip().splitlines():
        cmd += ["-device", line.split()[0]]
    initrd = "6.12" if args.kernel == "full" else args.kernel
    iommu = "intel_iommu=off " if args.no_iommu else "intel_iommu=on iommu=pt "
    cmd += [
        "-kernel",
        f"{CACHE}/vmlinuz-{args.kernel}",
        "-initrd",
        f"{CACHE}/initrd-{initrd}",
        "-append",
        f"console=ttyS0 loglevel=4 net.ifnames=0 systemd.show_status=error {iommu}"
        f"systemd.unified_cgroup_hierarchy={int(args.cgroup == 'v2')} "
        # DAMON, which newer kernels start, samples memory at a high cost to an emulated CPU.
        "mitigations=off no_timer_check tsc=reliable cryptomgr.notests damon_stat.enabled=0 "
        f"{args.append}",
        "-serial",
        f"file:{tmp}/console",
        "-drive",
        f"if=none,id=root,format=raw,snapshot=on,file={esc(CACHE / 'root.img')}",
        "-device",
        "virtio-blk-pci,drive=root,bus=pcie.0,addr=5",
        "-device",
        "virtio-serial-pci,bus=pcie.0,addr=6",
    ]
    for disk in DISKS:
        cmd += ["-blockdev", f"node-name={disk},driver=file,filename={tmp}/{disk}.img"]
    for end in "left", "right":
        cmd += ["-netdev", f"hubport,id={end},hubid=0"]
    for name, fd in fds.items():
        cmd += ["-chardev", f"socket,id={name},fd={fd}"]
    cmd += ["-mon", "qmp,mode=control"]
    for nr, name in enumerate(("output", "control"), 1):
        cmd += ["-device", f"virtserialport,chardev={name},nr={nr}"]
    if args.port:
        cmd += ["-chardev", f"socket,id=port,path={esc(args.port)},server=on,wait=off"]
        cmd += ["-device", "virtserialport,chardev=port,nr=3"]
    for slot, (tag, (path, mode)) in enumerate(shares.items(), 8):
        cmd += [
            "-fsdev",
            f"local,id={tag},path={esc(path)},security_model=none,multidevs=remap,"
            f"readonly={'on' if mode == 'ro' else 'off'}",
            "-device",
            f"virtio-9p-pci,fsdev={tag},mount_tag={tag},bus=pcie.0,addr={slot:x}",
        ]
    return cmd


def qmp(stream: RawIOBase, command: str, **arguments: str) -> str:
    stream.write(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
    for line in stream:
        reply = json.loads(line)
        if "return" in reply or "error" in reply:  # anything else is a greeting or an event
            return str(reply.get("error", {}).get("desc", "ok"))
    return "QEMU is gone"


def serve(ends: dict[str, socket.socket], console: Path, deadline: float) -> int:
    """Copy the guest's output and answer its requests. Returns the exit status."""
    monitor, control = ends["qmp"].makefile("rwb", 0), ends["control"].makefile("rwb", 0)
    qmp(monitor, "qmp_capabilities")
    status = 125
    while (left := deadline - time.monotonic()) > 0:
        if failure := KERNEL_FAILURE.search(console.read_bytes()):
            print(
                f"lab: the guest's kernel says: {failure[0].decode(errors='replace')}",
                file=sys.stderr,
            )
            return status
        ready = select.select([ends["output"], ends["control"]], [], [], min(left, 1))[0]
        if ends["output"] in ready:
            if not (data := ends["output"].recv(65536)):
                return status
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif ready:
            match control.readline().decode().split():
                case ["plug", model] if model in PCI_MODELS:
                    reply = qmp(monitor, "device_add", driver=model, id="hot", bus="spare")
                case ["plug", model, port, serial] if model in USB_MODELS:
                    place = {"id": f"usb{port}", "bus": "xhci.0", "port": port, "serial": serial}
                    reply = qmp(monitor, "device_add", driver=model, **place, **USB_MODELS[model])
                case ["unplug", name]:
                    reply = qmp(monitor, "device_del", id=name)
                case [severity, name] if severity in AER_ERRORS:
                    line = f"pcie_aer_inject_error {name} {AER_ERRORS[severity]}"
                    reply = qmp(monitor, "human-monitor-command", **{"command-line": line})
                case ["exit", code]:
                    return int(code)
                case []:
                    return status
                case _:
                    reply = "unknown request"
            control.write(reply.encode() + b"\n")
    return 124


def run(args: argparse.Namespace) -> int:
    if not image_is_current():
        sys.exit("lab: run `python -m lab setup` first")
    if args.kernel == "full" and args.kube:
        sys.exit("lab: the full kernel cannot run a cluster")
    if not (CACHE / f"vmlinuz-{args.kernel}").exists():
        sys.exit(f"lab: run `python -m lab setup --kernel {args.kernel}` first")
    script, cwd = Path(args.script).resolve(), Path.cwd()
    if not script.is_file():
        sys.exit(f"lab: no such script: {args.script}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that QEMU is ended below
    with tempfile.TemporaryDirectory(prefix="vfio-lab-") as tmp, open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two guests at once starve each other
        job = Path(tmp, "job")  # /opt/lab in the guest
        shutil.copytree(HERE / "guest", job)
        shutil.copy(script, job / "script")
        # Shares keep their path, so a virtual environment works once its interpreter is shared.
        extra = {Path(p).resolve() for p in args.share}
        if not re.match(r"/usr(/|$)", sys.base_prefix):
            extra.add(Path(sys.base_prefix))
        shares = {f"share{i}": (p, "ro") for i, p in enumerate(sorted(extra))}
        shares["cwd"] = (cwd, "rw")
        (job / "mounts").write_text("".join(f"{t} {m} {p}\n" for t, (p, m) in shares.items()))
        shares["lab"] = (job, "ro")
        shell = [] if os.access(script, os.X_OK) else ["bash"]
        (job / "settings").write_text(
            f"KUBE={int(args.kube)}\nCONTAINERD={args.containerd}\nCWD={shlex.quote(str(cwd))}\n"
            f"COMMAND=({shlex.join([*shell, '/opt/lab/script', *args.arguments])})\n"
        )

        for disk in DISKS:
            command = "/sbin/mkfs.ext4", "-q", f"{tmp}/{disk}.img", "16M"
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        Path(tmp, "console").touch()
        pairs = {name: socket.socketpair() for name in ("output", "control", "qmp")}
        fds = {name: pair[1].fileno() for name, pair in pairs.items()}
        with open(f"{tmp}/qemu", "w") as log:
            qemu = subprocess.Popen(
                qemu_command(args, tmp, shares, fds),
                pass_fds=fds.values(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        for pair in pairs.values():
            pair[1].close()
        try:
            ends = {name: pair[0] for name, pair in pairs.items()}
            status = serve(ends, Path(tmp, "console"), time.monotonic() + args.timeout)
        except ConnectionError:
            status = 125
        finally:
            qemu.kill()
            qemu.wait()
        if status in (124, 125):
            print("lab: timed out" if status == 124 else "lab: the guest failed", file=sys.stderr)
            for path in Path(tmp, "qemu"), Path(tmp, "console"):
                if path.exists():
                    print(
                        *path.read_text(errors="replace").splitlines()[-60:],
                        sep="\n",
                        file=sys.stderr,
                    )
        return status
