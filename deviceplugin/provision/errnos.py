"""What each error means for each file that we write, by drivers/pci/iov.c and drivers/vfio/mdev."""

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


def why_write_failed(path: str, error: str, *, as_root: bool) -> Reason:
    """`error` is as strerror has it."""
    denied = ("we may not", "run as root")
    if as_root:
        denied = ("even root may not", "use a privileged pod, and see the audit log for a policy")
    known = {errno.EACCES: denied, errno.EPERM: denied, **_ANYWHERE}
    known |= _BY_FILE.get(os.path.basename(path), {})
    meanings = (meaning for number, meaning in known.items() if os.strerror(number) == error)
    cause, remedy = next(meanings, ("its driver has refused", "see `dmesg`"))
    return Reason(Cause.UNWRITABLE, f"writing {path} failed ({error}): {cause}", remedy)
