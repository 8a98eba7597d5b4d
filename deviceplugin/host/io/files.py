"""Reads that tell an absent file from a failure, and writes that cannot be seen half done.

`read_all`, `replace`, `ensure` and `remove` are for files on a disk, and have a deadline. The other
reads are for sysfs and /proc, where the caller sets one for a whole device.
"""

import fnmatch
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import check_failure, check_shortage
from deviceplugin.host.io.paths import BOOT_ID, Paths

NodeNumber = int | tuple[int, int]
READ = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC


def read_bytes(path: str, size: int = 4096, directory: int | None = None) -> bytes:
    # Plain os calls: on 4,096 devices, open() and pathlib cost several times as much.
    try:
        descriptor = os.open(path, READ, dir_fd=directory)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        check_shortage(error)
        error.filename = path
        raise


def read_all(path: str) -> bytes:
    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read()

    try:
        return FILES.one(f"a read of {path}", read)
    except OSError as error:
        check_shortage(error)
        raise


def attribute(path: str, directory: int | None = None) -> str | None:
    """A sysfs attribute, or None where the kernel omits it. Raises ReadFailed if the read fails."""
    try:
        return read_bytes(path, 4096, directory).decode(errors="replace").strip()
    except OSError as error:
        check_failure(error)
        return None


def readable(name: str) -> str:
    """A file's name as text. An interface can be named by any bytes."""
    return os.fsencode(name).decode(errors="replace")


def link_name(path: str, directory: int | None = None) -> str | None:
    """The last part of a link's target, or None where there is no such link."""
    try:
        return os.readlink(path, dir_fd=directory).rpartition("/")[2]
    except FileNotFoundError:
        return None


def entries(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError as error:
        check_failure(error)
        return []


def walk(top: Path | str) -> Iterator[tuple[str, list[str], list[str]]]:
    return os.walk(top, onerror=check_failure)


def matching(directory: Path | str, pattern: str) -> list[Path]:
    """For a tree that changes as we look, as a device's does when its driver lets go.

    `Path.glob` raises there. `glob.glob` follows sysfs's circular links, and hides a shortage.
    """
    found = [Path(directory)]
    for part in pattern.split("/"):
        if part == "**":
            found = [Path(below) for each in found for below, _, _ in walk(each)]
        else:
            found = [each / n for each in found for n in fnmatch.filter(entries(str(each)), part)]
    return found


def integer(text: str | None) -> int | None:
    """None for anything but a plain number, so for the kernel's -1 too."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


def boot_id(paths: Paths) -> str:
    """The ID of this boot. A simulated host may have one of its own."""
    path = paths.host(BOOT_ID)
    return (path != BOOT_ID and attribute(path)) or _own_boot_id()


@cache
def _own_boot_id() -> str:
    return attribute(BOOT_ID) or ""


def replace(path: str, data: bytes, *, durable: bool = False) -> None:
    """Write atomically. `durable` also makes it outlast a power cut.

    A write that has missed its deadline may still take effect, but never after a later one.
    """
    FILES.one(path, lambda: _replace(path, data, durable))


def _replace(path: str, data: bytes, durable: bool) -> None:
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    temporary = f"{directory}/.{name[:200]}.tmp"  # a suffix that CDI's readers pass over
    try:
        with open(temporary, "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file)
        os.rename(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        check_shortage(error)
        raise
    if durable:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def ensure(path: str, data: bytes) -> None:
    """Write only on change."""
    with suppress(OSError):  # what cannot be read is written again
        if read_all(path) == data:
            return
    replace(path, data)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        FILES.one(path, lambda: os.unlink(path))


def node_number(status: os.stat_result) -> NodeNumber:
    """The device number, or for the plain file that simulates a node, the inode.

    Minors are reused, so a container's node can bear one group's name and open another. They are
    not reused while open, so a descriptor from before an unbind matches nothing.
    """
    if stat.S_ISBLK(status.st_mode):
        return -status.st_rdev  # they are numbered apart from character devices
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)
