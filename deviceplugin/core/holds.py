"""Holds."""

from enum import StrEnum

from msgspec import Struct


class HoldKind(StrEnum):
    QUARANTINE = "quarantine"
    FAULT = "fault"
    CHANGE = "change"
    RETENTION = "retention"
    """Keeps off only other namespaces' pods. Its reason is the namespace."""
    UNKNOWN_DATA = "unknown-data"
    UNIDENTIFIED = "unidentified"
    ERASE = "erase"
    FAILED_ERASE = "failed-erase"


class Hold(Struct, frozen=True):
    """Keeps a device's unit from new pods, and with it the VFs and mdevs that are made of it."""

    kind: HoldKind
    device: str
    reason: str
    by: str | None = None
    since: float | None = None


class PendingChange(Struct, frozen=True):
    """What `prepare --watch` has yet to do."""

    subject: str
    problem: str
    remedy: str
    waiting: bool
    """It only waits for a holder."""
    failed: bool
    """It was refused, or went wrong. What is left to a person on purpose is neither."""
