"""`lab run`: boots a fresh guest and runs a script in it.

The guest learns what to do from its job directory, which it mounts at /opt/lab. That is a copy of
`guest/` with three more files: the `script`, the `mounts` that `guest/init` makes, and the
`settings` by which `guest/run` starts the script.
"""

import argparse
import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from lab import control
from lab.build import CACHE, HERE, image_is_current
from lab.machine import CHANNELS, DISKS, Share, qemu_command

_FAILURES = {control.TIMED_OUT: "timed out", control.GUEST_FAILED: "the guest failed"}
_LOG_LINES_SHOWN = 60


def run(args: argparse.Namespace) -> int:
    """Returns the script's exit status, or `control.TIMED_OUT` or `control.GUEST_FAILED`."""
    _exit_unless_runnable(args)
    # SystemExit unwinds the stack, and so ends QEMU. The default action would leave it running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="vfio-lab-") as tmp, open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two guests at once starve each other
        shares = _shares(args)
        job = Path(tmp, "job")
        _write_job(job, args, shares)
        _make_disks(tmp)
        # The job is not in `mounts`, since the initramfs has mounted it by then.
        status = _run_qemu(args, tmp, {**shares, "lab": Share(job, "ro")})
        if status in _FAILURES:
            print(f"lab: {_FAILURES[status]}", file=sys.stderr)
            _print_end_of(Path(tmp, "qemu"))
            _print_end_of(Path(tmp, "console"))
        return status


def _exit_unless_runnable(args: argparse.Namespace) -> None:
    if not image_is_current():
        sys.exit("lab: run `python -m lab setup` first")
    if args.kernel == "full" and args.kube:
        sys.exit("lab: the full kernel cannot run a cluster")
    if not (CACHE / f"vmlinuz-{args.kernel}").exists():
        sys.exit(f"lab: run `python -m lab setup --kernel {args.kernel}` first")
    if not Path(args.script).is_file():
        sys.exit(f"lab: no such script: {args.script}")


def _shares(args: argparse.Namespace) -> dict[str, Share]:
    """The directories that the guest mounts under the paths that they have here, by mount tag."""
    read_only = {Path(directory).resolve() for directory in args.share}
    # A virtual environment works in the guest once its interpreter is there. The guest has a /usr
    # of its own.
    interpreter = Path(sys.base_prefix)
    if not interpreter.is_relative_to("/usr"):
        read_only.add(interpreter)
    shares = {f"share{number}": Share(path, "ro") for number, path in enumerate(sorted(read_only))}
    shares["cwd"] = Share(Path.cwd(), "rw")
    return shares


def _write_job(job: Path, args: argparse.Namespace, shares: Mapping[str, Share]) -> None:
    shutil.copytree(HERE / "guest", job)
    shutil.copy(args.script, job / "script")
    mounts = [f"{tag} {share.mode} {share.path}\n" for tag, share in shares.items()]
    (job / "mounts").write_text("".join(mounts))
    command = ["/opt/lab/script", *args.arguments]
    if not os.access(args.script, os.X_OK):
        command.insert(0, "bash")
    (job / "settings").write_text(
        f"KUBE={int(args.kube)}\n"
        f"CONTAINERD={args.containerd}\n"
        f"CWD={shlex.quote(os.getcwd())}\n"
        f"COMMAND=({shlex.join(command)})\n"
    )


def _make_disks(tmp: str) -> None:
    for disk in DISKS:
        command = "/sbin/mkfs.ext4", "-q", f"{tmp}/{disk}.img", "16M"
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _run_qemu(args: argparse.Namespace, tmp: str, shares: Mapping[str, Share]) -> int:
    """Starts QEMU, serves the guest until there is an exit status, and ends QEMU."""
    console = Path(tmp, "console")
    console.touch()
    our_ends, qemu_ends = {}, {}
    for name in CHANNELS:
        our_ends[name], qemu_ends[name] = socket.socketpair()
    descriptors = {name: end.fileno() for name, end in qemu_ends.items()}
    with open(f"{tmp}/qemu", "w") as log:
        qemu = subprocess.Popen(
            qemu_command(args, tmp, shares, descriptors),
            pass_fds=descriptors.values(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    for end in qemu_ends.values():
        end.close()  # so that our ends show when QEMU has gone
    try:
        return control.serve(our_ends, console, deadline=time.monotonic() + args.timeout)
    except ConnectionError:
        return control.GUEST_FAILED
    finally:
        qemu.kill()
        qemu.wait()


def _print_end_of(log: Path) -> None:
    if log.exists():
        lines = log.read_text(errors="replace").splitlines()
        print("\n".join(lines[-_LOG_LINES_SHOWN:]), file=sys.stderr)
