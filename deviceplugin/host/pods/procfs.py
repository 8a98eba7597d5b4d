"""What /proc shows of a process, also while it forks, dies or has lost its main thread."""

import os
from collections.abc import Iterator
from contextlib import suppress

from deviceplugin.host.io.failures import check_shortage
from deviceplugin.host.io.files import attribute, entries

_DEVICE_DESCRIPTOR = "anon_inode:[vfio-device]"
_FLAGS, _START_TIME = 6, 19
_PF_EXITING = 0x4
_MAX_ROUNDS = 4


def every_pid() -> Iterator[int]:
    """Lists again until nobody is new: a holder may fork and exit while we look elsewhere."""
    seen: set[str] = set()
    for _ in range(_MAX_ROUNDS):
        if not (new := {name for name in os.listdir("/proc") if name.isdigit()} - seen):
            return
        seen |= new
        yield from sorted(map(int, new))


def descriptors(pid: int) -> Iterator[tuple[int, str]]:
    """Once the main thread has exited, /proc/PID/fd is empty and another thread has them."""
    for task in _tasks(pid):
        try:
            directory = os.open(f"{task}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, ProcessLookupError):
            continue
        try:
            names = os.listdir(directory)
            yield from ((directory, name) for name in names)
            if names:
                return
        except (FileNotFoundError, ProcessLookupError):
            continue
        finally:
            os.close(directory)


def _tasks(pid: int) -> Iterator[str]:
    yield f"/proc/{pid}"
    yield from (
        f"/proc/{pid}/task/{tid}" for tid in entries(f"/proc/{pid}/task") if tid != str(pid)
    )


def started(pid: int) -> int | None:
    """In clock ticks after boot; None once it is gone."""
    fields = _stat(f"/proc/{pid}")
    return int(fields[_START_TIME]) if fields else None


def _stat(task: str) -> list[str]:
    """The fields of `stat` from the state on. The command before them may hold anything."""
    return (attribute(f"{task}/stat") or "").rpartition(")")[2].split()


def live_task(pid: int) -> str:
    return next((task for task in _tasks(pid) if _stat(task)[:1] != ["Z"]), f"/proc/{pid}")


def is_dying(pid: int, since: int | None = None) -> bool:
    """On its way out, but not yet a zombie, which is when its last file has been released."""
    unfinished = False
    for index, fields in enumerate(filter(None, map(_stat, _tasks(pid)))):
        if not int(fields[_FLAGS]) & _PF_EXITING or (
            index == 0 and since not in (None, int(fields[_START_TIME]))
        ):
            return False
        unfinished |= fields[0] not in "ZX"
    return unfinished


def has_device(pid: int) -> bool:
    try:
        for directory, name in descriptors(pid):
            with suppress(FileNotFoundError):
                if os.readlink(name, dir_fd=directory) == _DEVICE_DESCRIPTOR:
                    return True
        with open(f"{live_task(pid)}/maps", "rb") as maps:
            return _DEVICE_DESCRIPTOR.encode() in maps.read()
    except OSError as error:
        check_shortage(error)
        return False
