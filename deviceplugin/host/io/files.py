"""Reads that tell an absent file from a failure, and writes that cannot be seen half done.

`read_all`, `replace`, `ensure` and `remove` are for files on a disk, and have a deadline. The other
reads are for sysfs and /proc, where the caller sets one for a whole device.
"""

import fnmatch
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import check_failure, check_shortage
from deviceplugin.host.io.paths import BOOT_ID, Paths

NodeNumber = int | tuple[int, int]
"""What identifies an open file, whatever its name is. `node_number` says how it is made."""
READ = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_MAX_DIGITS = 18
"""Any number of this many digits fits into 64 bits."""


def read_bytes(path: str, size: int = 4096, directory: int | None = None) -> bytes:
    """The first `size` bytes of a file. A relative path starts at the descriptor `directory`."""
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
    """A whole file. Raises TimeoutError, which is an OSError, if the read misses its deadline."""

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


def valid_unicode(name: str) -> str:
    """A name as valid Unicode. The kernel allows any bytes, as in the name of an interface."""
    return os.fsencode(name).decode(errors="replace")


def link_name(path: str, directory: int | None = None) -> str | None:
    """The last part of a link's target, or None where there is no such link."""
    try:
        return os.readlink(path, dir_fd=directory).rpartition("/")[2]
    except FileNotFoundError:
        return None


def entries(path: str) -> list[str]:
    """The names in a directory, or none if it is absent. Raises ReadFailed if the read fails."""
    try:
        return os.listdir(path)
    except OSError as error:
        check_failure(error)
        return []


def walk(top: Path | str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walks a tree as `os.walk` does, but raises ReadFailed if the read of a directory fails."""
    return os.walk(top, onerror=check_failure)


def matching(directory: Path | str, pattern: str) -> list[Path]:
    """The paths below `directory` that match a glob, in which `**` stands for any depth.

    The tree may change as we look, as a device's does when its driver lets go. `Path.glob` raises
    an error then. `glob.glob` follows sysfs's circular links, and hides a shortage.
    """
    found = [Path(directory)]
    for part in pattern.split("/"):
        found = [path for parent in found for path in _matching_part(parent, part)]
    return found


def _matching_part(directory: Path, part: str) -> list[Path]:
    if part == "**":
        return [Path(below) for below, _, _ in walk(directory)]
    return [directory / name for name in fnmatch.filter(entries(str(directory)), part)]


def integer(text: str | None) -> int | None:
    """The number that a text of digits spells. Anything else is None, even the kernel's -1."""
    if text and text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS:
        return int(text)
    return None


def device_number(dev_file: str) -> int | None:
    """The device number in one of sysfs's `dev` files, which reads `major:minor`."""
    found = re.fullmatch(r"(?P<major>\d{1,9}):(?P<minor>\d{1,9})", attribute(dev_file) or "")
    return os.makedev(int(found["major"]), int(found["minor"])) if found else None


def boot_id(paths: Paths) -> str:
    """The ID of this boot. A simulated host may have one of its own."""
    path = paths.host(BOOT_ID)
    if path == BOOT_ID:
        return _own_boot_id()
    return attribute(path) or _own_boot_id()


@cache
def _own_boot_id() -> str:
    return attribute(BOOT_ID) or ""


def replace(path: str, data: bytes, *, durable: bool = False) -> None:
    """Writes a file atomically. `durable` also makes the write outlast a power cut.

    A write that has missed its deadline may still take effect, but never after a later one.
    """
    FILES.one(path, lambda: _replace(path, data, durable))


def _replace(path: str, data: bytes, durable: bool) -> None:
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    # The name is cut to stay within a file name's 255 bytes. CDI's readers pass over the suffix.
    temporary = f"{directory}/.{name[:200]}.tmp"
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
    """Writes a file atomically, unless it has this content already."""
    with suppress(OSError):  # what cannot be read is written again
        if read_all(path) == data:
            return
    replace(path, data)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with suppress(FileNotFoundError):
        FILES.one(path, lambda: os.unlink(path))


def node_number(status: os.stat_result) -> NodeNumber:
    """The key by which a descriptor in /proc/PID/fd is matched to a device node.

    The key is the device number. Any other file, such as a simulated node, is known by its inode.

    A node's name would not do. The kernel reuses minor numbers, so a container's old /dev/vfio/7
    may now open another IOMMU group than 7. A minor is not reused while it is open, so a descriptor
    from before an unbind matches no present device.
    """
    if stat.S_ISBLK(status.st_mode):
        return -status.st_rdev  # negative, since a character device can have the same number
    if stat.S_ISCHR(status.st_mode):
        return status.st_rdev
    return status.st_dev, status.st_ino
