"""Says what a failed write to sysfs means, and what to do about it.

The same errno means different things for different files. Each table gives a cause and a remedy
by errno, as the kernel's drivers/pci/iov.c and drivers/vfio/mdev use those numbers.
"""

import errno
import os
from typing import NamedTuple

from deviceplugin.core.reasons import Cause, Reason


class _Meaning(NamedTuple):
    cause: str
    remedy: str


_SRIOV = {
    errno.ENOSPC: _Meaning(
        "the card's driver has too few interrupt vectors or queues for that many VFs",
        "ask for fewer, or give the PF itself fewer queues",
    ),
    errno.ENOMEM: _Meaning(
        "the firmware has left no address space or bus numbers for that many VFs",
        "enable SR-IOV and decoding above 4 GB in the firmware, or boot with `pci=realloc`",
    ),
    errno.ENOENT: _Meaning("the card's driver cannot make VFs", "load the driver that has SR-IOV"),
    errno.ERANGE: _Meaning("that is more VFs than the card has", "lower the count"),
    errno.EBUSY: _Meaning(
        "something else has just made VFs, or uses one",
        "stop the other tool that manages them",
    ),
}
_MDEV = {
    errno.EEXIST: _Meaning(
        "that UUID exists already, perhaps on another card", "remove that device"
    ),
    errno.EUSERS: _Meaning("the card has no room for another", "lower `perCard`"),
    errno.ENODEV: _Meaning("the card's driver is going away", "load it again"),
}
_BY_FILE = {"sriov_numvfs": _SRIOV, "create": _MDEV}
_ONCE_BACK = "try again once the device is back; `dmesg` says what has happened to it"
_ANYWHERE = {
    errno.EROFS: _Meaning(
        "sysfs is mounted read-only here",
        "run this in the pod's container `prepare`, which `prepare.watch: true` in the chart adds, "
        "or mount the node's /sys writable",
    ),
    errno.ENOENT: _Meaning("the file has gone", _ONCE_BACK),
    errno.ENODEV: _Meaning("the device has gone, or has left that driver", _ONCE_BACK),
}
_DENIED = (errno.EACCES, errno.EPERM)
_DENIED_TO_USER = _Meaning("we may not", "run as root")
_DENIED_TO_ROOT = _Meaning(
    "even root may not",
    "run this in the pod's privileged container `prepare`; if it is refused there too, allow it "
    "in the policy that the node's audit log names",
)
MEND_WHAT_DMESG_SAYS = "mend what the driver says in `dmesg`, and try again"
_UNKNOWN = _Meaning("its driver has refused", MEND_WHAT_DMESG_SAYS)


def why_write_failed(path: str, dd_output: str, *, as_root: bool) -> Reason:
    """The reason for a failed write, from what `dd` has printed in the C locale."""
    error_text = dd_output.rpartition(": ")[2]
    meaning = _meaning(os.path.basename(path), _errno_of(error_text), as_root=as_root)
    problem = f"writing {path} failed ({error_text}): {meaning.cause}"
    return Reason(Cause.UNWRITABLE, problem, meaning.remedy)


def _errno_of(error_text: str) -> int | None:
    """The reverse of strerror. `dd` does not give the number, only this text for it."""
    numbers = {os.strerror(number): number for number in errno.errorcode}
    return numbers.get(error_text)


def _meaning(file_name: str, number: int | None, *, as_root: bool) -> _Meaning:
    """The cause and the remedy of an errno, for a write to a file of that name."""
    if number is None:
        return _UNKNOWN
    if number in _DENIED:
        return _DENIED_TO_ROOT if as_root else _DENIED_TO_USER
    meanings = _ANYWHERE | _BY_FILE.get(file_name, {})
    return meanings.get(number, _UNKNOWN)
