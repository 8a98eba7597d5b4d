"""Locks between our processes. Each is one byte of the state directory itself.

That takes no write, so it works on a full disk, and a lock ends with its process. A directory can
only be locked for reading; so one takes the lock, and then asks whether another has it too.
"""

import fcntl
import os
import struct

from deviceplugin.host.files import check_shortage
from deviceplugin.host.paths import Paths

SERVE = 0
_FLOCK = struct.Struct("hhqqi4x")


def take(directory: int, lock: int) -> None:
    """Until that descriptor of the directory is closed."""
    fcntl.fcntl(directory, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, lock, 1, 0))


def is_taken(paths: Paths, lock: int) -> bool | None:
    """None where we may not look."""
    try:
        directory = os.open(paths.state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        check_shortage(error)
        return None if isinstance(error, PermissionError) else False
    try:
        return _another_has(directory, lock)
    finally:
        os.close(directory)


def _another_has(directory: int, lock: int) -> bool:
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, lock, 1, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(directory, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK)
