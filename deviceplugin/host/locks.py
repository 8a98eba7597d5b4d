"""Locks between our processes. Each is one byte of the state directory itself.

That takes no write, so it works on a full disk, and a lock ends with its process. A directory can
only be locked for reading; so one takes the lock, and then asks whether another has it too.
"""

import fcntl
import os
import random
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from deviceplugin.core import reasons
from deviceplugin.core.devices import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.files import check_shortage
from deviceplugin.host.paths import Paths

SERVE, PREPARE, _FIRST_GROUP = 0, 1, 16
_FLOCK = struct.Struct("hhqqi4x")
_WAIT_SECONDS = 30


def of_groups(inventory: Inventory, device_ids: Iterable[str]) -> set[int]:
    """A group's lock covers the check that it is free, and what is then done with it."""
    devices = filter(None, map(inventory.devices.get, device_ids))
    return {_FIRST_GROUP + device.group for device in devices if device.group is not None}


@contextmanager
def attempt(paths: Paths, wanted: Collection[int]) -> Iterator[bool]:
    """Whether we have them all to ourselves. Where there is no directory, nobody else has any."""
    try:
        directory = os.open(paths.state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        check_shortage(error)
        directory = None
    if directory is None:
        yield True
        return
    try:
        for lock in wanted:
            take(directory, lock)
        yield not any(_another_has(directory, lock) for lock in wanted)
    finally:
        os.close(directory)


@contextmanager
def holding(
    paths: Paths, wanted: Collection[int], busy: Reason, wait: float = _WAIT_SECONDS
) -> Iterator[None]:
    """For the commands. Raises Refused, with `busy` if another process keeps one of them."""
    deadline = time.monotonic() + wait
    try:
        os.makedirs(paths.state_dir, exist_ok=True)
        os.listdir(paths.state_dir)
    except OSError as error:
        raise Refused(reasons.unwritable(paths.state_dir, error.strerror)) from error
    while True:
        with attempt(paths, wanted) as alone:
            if alone:
                yield
                return
        if time.monotonic() > deadline:
            raise Refused(busy)
        time.sleep(random.uniform(0.02, 0.1))  # two that met must not meet again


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
