"""Tells a file that is absent from a read that has failed.

An absent file is a fact about the host. A failed read says nothing, and if it passed for an absent
file, a device that is in use could seem free. So code that catches an OSError from a read hands it
to `check_failure`, or at least to `check_shortage`, before it concludes anything.
"""

import errno
import os

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_NOTHING_TO_SHOW = frozenset(
    {
        # There is no such file, or its device or process is just going.
        errno.ENOENT,
        errno.ENOTDIR,
        errno.ENODEV,
        errno.ENXIO,
        errno.ESRCH,
        # The file is not of the kind that the kernel would have there.
        errno.EISDIR,
        errno.ELOOP,
        errno.ENAMETOOLONG,
        errno.EAGAIN,
        # The driver has no such value.
        errno.EINVAL,
        errno.EOPNOTSUPP,
        # Only root may see the file. `doctor` names the rights that are missing.
        errno.EACCES,
        errno.EPERM,
    }
)


class CannotLook(Exception):
    """A read has failed in a way that says nothing about its file.

    This is no OSError, so that no `except OSError` takes it for a file that is absent.
    """


class Shortage(CannotLook):
    """We are out of descriptors, threads or memory, so no other read would work either."""


class ReadFailed(CannotLook):
    """A read of a single file gave an I/O error, or no answer in time. Other reads may work."""


def check_shortage(error: OSError) -> None:
    """Raises Shortage if the error means that we are out of descriptors or memory."""
    if error.errno in _SHORTAGES:
        raise Shortage(f"cannot look at the host just now ({error.strerror})") from error


def check_failure(error: OSError) -> None:
    """Raises Shortage or ReadFailed, unless the error means that the file has nothing to show."""
    check_shortage(error)
    if error.errno not in _NOTHING_TO_SHOW:
        name = os.path.basename(error.filename) if isinstance(error.filename, str) else "a file"
        raise ReadFailed(f"{name}: {error.strerror}") from error
