"""Tells "there is no such thing" from "we could not look", which must never pass for the first."""

import errno
import os

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_NOTHING_TO_SHOW = frozenset(
    {
        # There is no such file, or its device or process is just going.
        *(errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ENXIO, errno.ESRCH),
        # It is not what the kernel would have there.
        *(errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EAGAIN),
        # The driver has no such value.
        *(errno.EINVAL, errno.EOPNOTSUPP),
        # Only root may see it. `doctor` names the rights that are missing.
        *(errno.EACCES, errno.EPERM),
    }
)


class CannotLook(Exception):
    """A read that says nothing about its file. It is no OSError, so that no `except` takes it for
    a file that is absent."""


class Shortage(CannotLook):
    """We are out of descriptors, threads or memory, so no other read would work either."""


class ReadFailed(CannotLook):
    """One file gave an I/O error, or no answer in time. Others may still work."""


def check_shortage(error: OSError) -> None:
    if error.errno in _SHORTAGES:
        raise Shortage(f"cannot look at the host just now ({error.strerror})") from error


def check_failure(error: OSError) -> None:
    """Returns only if the error is an answer, such as that the file does not exist."""
    check_shortage(error)
    if error.errno not in _NOTHING_TO_SHOW:
        name = os.path.basename(error.filename) if isinstance(error.filename, str) else "a file"
        raise ReadFailed(f"{name}: {error.strerror}") from error
