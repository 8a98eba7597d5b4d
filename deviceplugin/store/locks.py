"""Locks between our processes. Each is one byte of the state directory itself.

That takes no write, so it works on a full disk, and a lock ends with its process. A directory can
only be locked for reading, and read locks do not exclude each other. So a process takes the lock,
asks whether another has it too, and lets go again if so.
"""

import fcntl
import os
import random
import struct
import time
import zlib
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Self

from deviceplugin.core.devices.device import IsolationUnit
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.io.failures import check_failure
from deviceplugin.store.directory import Store

# The byte of each lock. Other releases take the same ones, so these never change.
SERVE = 0
PREPARE = 1
_FIRST_UNIT = 16
"""A unit's byte is this plus its group's number, or plus the CRC of its ID."""
FIRST_CHANGE = 1 << 40
"""An announcement's byte is this plus its token."""
_FLOCK = struct.Struct("hhqqi4x")
"""`struct flock`: l_type, l_whence, l_start, l_len and l_pid."""


class Locked(Refused):
    """Another process has the lock. Trying again later may help."""


def of_units(units: Iterable[IsolationUnit]) -> set[int]:
    """The locks of these units. Hold them from the check that a unit is free until it is used."""
    return {_byte_of(unit) for unit in units}


def _byte_of(unit: IsolationUnit) -> int:
    if isinstance(unit.key, int):
        return _FIRST_UNIT + unit.key
    return _FIRST_UNIT + zlib.crc32(unit.key.encode())


class Lock(AbstractContextManager["Lock"]):
    """Some locks that are taken all at once. Entering takes nothing, and leaving frees them."""

    def __init__(self, store: Store, wanted: Collection[int]) -> None:
        self._directory = store.directory
        self._wanted = wanted
        self._held: int | None = None
        """The descriptor of the directory, while we have the locks. Closing it frees them."""

    def attempt(self) -> bool:
        """Tries once to take the locks, and says whether we have them.

        Calling it again keeps them, or takes them anew if the directory has been replaced.
        """
        with suppress(OSError):
            os.makedirs(self._directory, exist_ok=True)
        try:
            opened = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            check_failure(error)
            return True  # nobody else can have it, and the first write will tell what is wrong
        if self._held is not None and os.path.sameopenfile(self._held, opened):
            os.close(opened)
            return True
        self._release()
        self._held = opened
        for byte in self._wanted:
            _fcntl_byte(opened, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte)
        if any(_another_has(opened, byte) for byte in self._wanted):
            self._release()
        return self._held is not None

    def take(self, busy: Reason, seconds: float = 0) -> Self:
        """Tries for `seconds` to take the locks, and then raises Locked with the reason `busy`."""
        deadline = time.monotonic() + seconds
        while not self.attempt():
            if time.monotonic() > deadline:
                raise Locked(busy)
            time.sleep(random.uniform(0.02, 0.1))  # two that met must not meet again
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    def __del__(self) -> None:
        """Frees a lock that a thread has taken after its caller was cancelled."""
        self._release()


def is_taken(store: Store, byte: int) -> bool | None:
    """Whether any process has that lock. None if we have no right to look."""
    try:
        directory = os.open(store.directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        check_failure(error)
        return None if isinstance(error, PermissionError) else False
    try:
        return _another_has(directory, byte)
    finally:
        os.close(directory)


def _another_has(directory: int, byte: int) -> bool:
    """Whether another descriptor has this lock, which the kernel shows by barring a write lock."""
    return _fcntl_byte(directory, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK


def _fcntl_byte(directory: int, command: int, l_type: int, byte: int) -> int:
    """Calls `fcntl` for one byte, and returns the l_type of its answer."""
    l_len = 1
    l_pid = 0  # as the F_OFD_ commands require
    request = _FLOCK.pack(l_type, os.SEEK_SET, byte, l_len, l_pid)
    answered_type, *_ = _FLOCK.unpack(fcntl.fcntl(directory, command, request))
    return int(answered_type)
