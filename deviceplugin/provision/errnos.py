"""Says what a failed write to sysfs means, and what to do about it.

The same errno means different things for different files. Each table gives a cause and a remedy
by errno, as the kernel's drivers/pci/iov.c and drivers/vfio/mdev use those numbers.
"""

import errno
import os

from deviceplugin.core.reasons import Cause, Reason

_SRIOV = {
    errno.ENOSPC: (
        "the card's driver has too few interrupt vectors or queues for that many VFs",
        "ask for fewer, or give the PF itself fewer queues",
    ),
    errno.ENOMEM: (
        "the firmware has left no address space or bus numbers for that many VFs",
        "enable SR-IOV and decoding above 4 GB in the firmware, or boot with `pci=realloc`",
    ),
    errno.ENOENT: ("the card's driver cannot make VFs", "load the driver that has SR-IOV"),
    errno.ERANGE: ("that is more VFs than the card has", "lower the count"),
    errno.EBUSY: (
        "something else has just made VFs, or uses one",
        "stop the other tool that manages them",
    ),
}
_MDEV = {
    errno.EEXIST: ("that UUID exists already, perhaps on another card", "remove that device"),
    errno.EUSERS: ("the card has no room for another", "lower `perCard`"),
    errno.ENODEV: ("the card's driver is going away", "load it again"),
}
_BY_FILE = {"sriov_numvfs": _SRIOV, "create": _MDEV}
_ANYWHERE = {
    errno.EROFS: ("sysfs is mounted read-only here", "mount the node's /sys writable"),
    errno.ENOENT: ("the file has gone", "see `dmesg` for what has happened to the device"),
    errno.ENODEV: ("the device has gone, or has left that driver", "see `dmesg`"),
}
_DENIED = (errno.EACCES, errno.EPERM)
_UNKNOWN = ("its driver has refused", "see `dmesg`")


def why_write_failed(path: str, dd_output: str, *, as_root: bool) -> Reason:
    """The reason for a failed write, from what `dd` has printed in the C locale."""
    error_text = dd_output.rpartition(": ")[2]
    cause, remedy = _meaning(os.path.basename(path), _errno_of(error_text), as_root=as_root)
    return Reason(Cause.UNWRITABLE, f"writing {path} failed ({error_text}): {cause}", remedy)


def _errno_of(error_text: str) -> int | None:
    """The reverse of strerror. `dd` does not give the number, only this text for it."""
    numbers = {os.strerror(number): number for number in errno.errorcode}
    return numbers.get(error_text)


def _meaning(file_name: str, number: int | None, *, as_root: bool) -> tuple[str, str]:
    """The cause and the remedy of an errno, for a write to a file of that name."""
    if number is None:
        return _UNKNOWN
    if number in _DENIED:
        if as_root:
            return "even root may not", "use a privileged pod, and see the audit log for a policy"
        return "we may not", "run as root"
    meanings = _ANYWHERE | _BY_FILE.get(file_name, {})
    return meanings.get(number, _UNKNOWN)
