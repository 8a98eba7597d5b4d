"""A throwaway QEMU machine with an IOMMU, VFIO and, on request, a real kubelet."""

import argparse
import sys

from lab.build import CACHE, CONTAINERDS, KERNELS, setup
from lab.machine import run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    p = commands.add_parser("setup", help=f"build the guest under {CACHE}")
    p.add_argument("--force", action="store_true", help="rebuild even if cached")
    p.add_argument("--kernel", choices=[*KERNELS, "full"], help="full: also compile that kernel")
    p.set_defaults(action=setup)
    p = commands.add_parser("run", help="boot a fresh guest and run SCRIPT in it as root")
    p.add_argument("--kube", action="store_true", help="start a one-node cluster first")
    p.add_argument("--tcg", action="store_true", help="emulate the CPU even if KVM is usable")
    p.add_argument("--kernel", choices=[*KERNELS, "full"], default="6.1")
    p.add_argument("--containerd", choices=CONTAINERDS, default="1", help="its major version")
    p.add_argument("--no-iommu", action="store_true", help="boot with the IOMMU turned off")
    p.add_argument(
        "--append", default="", metavar="ARGUMENTS", help="for the kernel's command line"
    )
    p.add_argument("--cgroup", choices=["v1", "v2"], default="v2")
    p.add_argument("--timeout", type=float, default=600, help="seconds, boot included (600)")
    p.add_argument(
        "--share", action="append", default=[], metavar="DIR", help="also mount DIR, read-only"
    )
    p.add_argument("--port", metavar="SOCKET", help="connect this socket to the guest's third port")
    p.add_argument("script", metavar="SCRIPT")
    p.add_argument("arguments", nargs=argparse.REMAINDER)
    p.set_defaults(action=run)
    args = parser.parse_args()
    return int(args.action(args))


if __name__ == "__main__":
    sys.exit(main())
