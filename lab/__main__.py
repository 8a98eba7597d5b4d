"""A throwaway QEMU machine with an IOMMU, VFIO and, on request, a real kubelet."""

import argparse
import sys

from lab.boot import run
from lab.build import CACHE, CONTAINERDS, KERNELS, setup

_KERNEL_CHOICES = (*KERNELS, "full")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    _define_setup(commands.add_parser("setup", help=f"build the guest under {CACHE}"))
    _define_run(commands.add_parser("run", help="boot a fresh guest and run SCRIPT in it as root"))
    args = parser.parse_args()
    return int(args.action(args))


def _define_setup(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--force", action="store_true", help="rebuild even if cached")
    add("--kernel", choices=_KERNEL_CHOICES, help="full: also compile that kernel")
    parser.set_defaults(action=setup)


def _define_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kube", action="store_true", help="start a one-node cluster first")
    add("--tcg", action="store_true", help="emulate the CPU even if KVM is usable")
    add("--kernel", choices=_KERNEL_CHOICES, default="6.1")
    add("--containerd", choices=CONTAINERDS, default="1", help="its major version")
    add("--no-iommu", action="store_true", help="boot with the IOMMU turned off")
    add("--append", default="", metavar="ARGUMENTS", help="for the kernel's command line")
    add("--cgroup", choices=["v1", "v2"], default="v2")
    add("--timeout", type=float, default=600, help="seconds, boot included (600)")
    add("--share", action="append", default=[], metavar="DIR", help="also mount DIR, read-only")
    add("--port", metavar="SOCKET", help="connect this socket to the guest's third port")
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER)
    parser.set_defaults(action=run)


if __name__ == "__main__":
    sys.exit(main())
