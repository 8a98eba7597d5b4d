"""What /proc shows of a process, also while it forks, dies or has lost its main thread.

A *task* is the directory of one thread: /proc/PID for the main thread, and /proc/PID/task/TID for
the others. A process lives on when its main thread exits, but /proc/PID then shows a zombie with no
descriptors. So the functions here turn to the other tasks when the first has nothing to show.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from deviceplugin.host.io.failures import check_shortage
from deviceplugin.host.io.files import attribute, entries

_DEVICE_DESCRIPTOR = "anon_inode:[vfio-device]"
"""How /proc names a device's descriptor that came from its group. The name is the same for all."""

# Places in the result of `_stat`. proc(5) numbers these fields 3, 9 and 22.
_STATE = 0
_FLAGS = 6
_STARTTIME = 19

_ZOMBIE = "Z"
_DEAD = "X"
_PF_EXITING = 0x4
"""The flag of a task that has begun to exit."""
_MAX_LISTINGS = 4


def every_pid() -> Iterator[int]:
    """The PID of each process, and then of those that have started meanwhile.

    A holder may fork and exit while the caller looks elsewhere. So /proc is listed again until it
    shows nobody new, or `_MAX_LISTINGS` times.
    """
    seen: set[str] = set()
    for _ in range(_MAX_LISTINGS):
        new = {name for name in os.listdir("/proc") if name.isdigit()} - seen
        if not new:
            return
        seen |= new
        yield from sorted(map(int, new))


def descriptors(pid: int) -> Iterator[tuple[int, str]]:
    """The process's open descriptors, each as our descriptor of an `fd` directory and a name in it.

    Raises PermissionError if we may not look into the process.
    """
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
    """The directory of each thread. The others are listed only if the main one is not enough."""
    yield f"/proc/{pid}"
    for tid in entries(f"/proc/{pid}/task"):
        if tid != str(pid):
            yield f"/proc/{pid}/task/{tid}"


def started(pid: int) -> int | None:
    """When the process started, in clock ticks after boot. None once it is gone."""
    fields = _stat(f"/proc/{pid}")
    return int(fields[_STARTTIME]) if fields else None


def _stat(task: str) -> list[str]:
    """The fields of a task's `stat` that follow the command, or none if the task is gone.

    The command is in parentheses, and may itself hold spaces and parentheses.
    """
    return (attribute(f"{task}/stat") or "").rpartition(")")[2].split()


def live_task(pid: int) -> str:
    """The directory of the process's first thread that is no zombie, or else of its main thread."""
    for task in _tasks(pid):
        fields = _stat(task)
        if not fields or fields[_STATE] != _ZOMBIE:
            return task
    return f"/proc/{pid}"


def is_dying(pid: int, started_at: int | None = None) -> bool:
    """Whether every thread of the process is exiting, and some thread has not finished.

    Only when all are zombies has the last file been released. `started_at` is what `started` said
    of the process that is meant, and tells it from a later one with the same PID.
    """
    has_unfinished_thread = False
    stats = filter(None, map(_stat, _tasks(pid)))  # a thread that is gone has no fields
    for index, fields in enumerate(stats):
        if not int(fields[_FLAGS]) & _PF_EXITING:
            return False
        if index == 0 and started_at is not None and int(fields[_STARTTIME]) != started_at:
            return False  # the PID has passed to another process
        if fields[_STATE] not in (_ZOMBIE, _DEAD):
            has_unfinished_thread = True
    return has_unfinished_thread


def has_device(pid: int) -> bool:
    """Whether the process has a descriptor or a mapping of a VFIO device, got through its group.

    A node in /dev/vfio/devices does not count. False if we may not look into the process.
    """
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
