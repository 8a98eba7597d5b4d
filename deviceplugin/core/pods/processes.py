"""Processes that have a device open, and how that is known."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct


class Evidence(StrEnum):
    """Why a process is taken for a holder."""

    OPEN = "open"
    """The process has the group's node, or a member's cdev, open."""
    DEVICE = "device"
    """The process has a VFIO device descriptor or mapping, which does not say of which device."""
    UNREADABLE = "unreadable"
    """The device is open, and this process's descriptors cannot be read."""
    ENABLED = "enabled"
    """Sysfs shows that the device is open, but not by whom."""


class Process(Struct, frozen=True):
    """A process that holds a unit."""

    pid: int
    started: int
    """Clock ticks after boot; with the PID, it tells this process from a later one."""
    command: str
    pod: str | None = None
    evidence: Evidence = Evidence.OPEN

    def __str__(self) -> str:
        return f"PID {self.pid} ({self.command})" + (f" of pod {self.pod}" if self.pod else "")


UNSEEN = Process(0, 0, "a process that cannot be seen", evidence=Evidence.ENABLED)
"""Stands for whoever has a device open, where we have no right to look at processes."""


Processes = Mapping[str, tuple[Process, ...]]
"""For each device, the processes that hold its unit."""


def holders_among(
    openers: Sequence[Process], candidates: Sequence[Process], enabled: bool
) -> tuple[Process, ...]:
    """The processes that hold one IOMMU group.

    `openers` have one of its nodes open, which is proof. `candidates` have a device descriptor that
    does not say of which device, or cannot be read. They count only if sysfs shows the group as
    `enabled` too, since that can be stale, and a candidate can be innocent.
    """
    if openers or not enabled:
        return tuple(openers)
    return tuple(sorted(candidates, key=lambda process: process.evidence is Evidence.UNREADABLE))
