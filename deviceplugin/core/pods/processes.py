"""Processes that have a device open, and how that is known."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct


class Evidence(StrEnum):
    OPEN = "open"
    """It has the group's node, or a member's cdev, open."""
    DEVICE = "device"
    """It has a VFIO device descriptor or mapping, which does not say of which device."""
    UNREADABLE = "unreadable"
    ENABLED = "enabled"
    """Sysfs shows that the device is open."""


class Process(Struct, frozen=True):
    pid: int
    started: int
    """Clock ticks after boot; with the PID, it tells this process from a later one."""
    command: str
    pod: str | None = None
    evidence: Evidence = Evidence.OPEN

    def __str__(self) -> str:
        return f"PID {self.pid} ({self.command})" + (f" of pod {self.pod}" if self.pod else "")


UNSEEN = Process(0, 0, "a process that cannot be seen", evidence=Evidence.ENABLED)


Processes = Mapping[str, tuple[Process, ...]]
"""For each device, the processes that hold its unit."""


def holders_among(
    openers: Sequence[Process], candidates: Sequence[Process], enabled: bool
) -> tuple[Process, ...]:
    """One group's holders. A candidate has a nameless device descriptor, or cannot be read.

    `enable` can be stale and a candidate can be innocent, so neither counts without the other.
    """
    if openers or not enabled:
        return tuple(openers)
    return tuple(sorted(candidates, key=lambda process: process.evidence is Evidence.UNREADABLE))
