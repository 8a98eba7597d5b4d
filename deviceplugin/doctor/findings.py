"""What `doctor` finds, and how alike findings become one.

A board with eight GPUs would get the same warning eight times. So a check words its finding for one
device, and `merged` joins those that read the same but for their addresses, PCI IDs and group
numbers. A check that wants its findings joined sets their `device`, and names nothing else in the
problem that differs from device to device.
"""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.reasons import Reason

_MAX_NAMED = 16
_PCI_ID = r"\b[0-9a-f]{4}:[0-9a-f]{4}\b"
_GROUP_NUMBER = r"(?<=group )\d+"
_PARTICULARS = re.compile(f"{names.UUID.pattern}|{names.ADDRESS.pattern}|{_PCI_ID}|{_GROUP_NUMBER}")
"""The parts of a text that say which device it is about."""
_BIND_ARGUMENTS = re.compile(rf"(?<=`{names.PROGRAM} bind )[^`]+")
"""The addresses of a `bind` command that a remedy quotes."""


class Severity(StrEnum):
    """How bad a finding is. The values are shown in JSON."""

    FAULT = "fault"
    """Something does not work as configured. `doctor` exits with 1."""
    WARNING = "warning"
    """Something may disappoint later, or may well be meant. `doctor` still exits with 0."""


FAULT = Severity.FAULT
WARNING = Severity.WARNING


class Finding(Struct, frozen=True):
    """One thing that is wrong, and what mends it. `doctor -o json` prints these fields."""

    severity: Severity
    check: str
    """A short code for the kind of finding, such as "rmrr", by which programs can tell it."""
    problem: str
    remedy: str
    device: str | None = None
    """The device that the finding is about. Of several, this is the first."""
    devices: tuple[str, ...] = ()
    """All the devices that the finding is about. `merged` fills this in."""


def quote(severity: Severity, reason: Reason, device: str | None = None) -> Finding:
    """A finding in a reason's own words, with its cause as the code."""
    return Finding(severity, reason.cause, reason.problem, reason.remedy, device)


def short_list(texts: Sequence[str]) -> str:
    """The texts as a list in a sentence. A long one is cut, and ends in "and 5 more"."""
    listed = ", ".join(texts[:_MAX_NAMED])
    left_out = len(texts) - _MAX_NAMED
    return f"{listed} and {left_out} more" if left_out > 0 else listed


def gist(finding: Finding) -> tuple[str, ...]:
    """A key that is equal for findings that differ only in the device that they are about."""
    problem = _PARTICULARS.sub("", finding.problem) if finding.device else finding.problem
    remedy = _BIND_ARGUMENTS.sub("", finding.remedy)
    remedy = _PARTICULARS.sub("", remedy)
    remedy = re.sub(r"\d+", "", remedy)  # such as a group's number in a path
    return finding.severity, finding.check, problem, remedy


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each `gist`. The faults come first, and otherwise the order is kept."""
    by_gist: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        by_gist.setdefault(gist(finding), []).append(finding)
    joined = [_join(alike) for alike in by_gist.values()]
    return sorted(joined, key=lambda finding: finding.severity is not FAULT)


def _join(alike: Sequence[Finding]) -> Finding:
    """The first of these findings, extended to cover the devices of the others."""
    first = alike[0]
    devices = tuple(dict.fromkeys(finding.device for finding in alike if finding.device))
    unnamed = [device for device in devices if device not in first.problem]
    if len(devices) < 2 or not unnamed:
        return replace(first, devices=devices)
    problem = f"{first.problem} (the same holds for {short_list(unnamed)})"
    return replace(first, problem=problem, remedy=_joint_remedy(alike), devices=devices)


def _joint_remedy(alike: Sequence[Finding]) -> str:
    """The first finding's remedy, made to do for all. One `bind` can take every address."""
    remedy = alike[0].remedy
    differs = len({_BIND_ARGUMENTS.sub("", finding.remedy) for finding in alike}) > 1
    addresses = []
    for finding in alike:
        for arguments in _BIND_ARGUMENTS.findall(finding.remedy):
            addresses += arguments.split()
    remedy = _BIND_ARGUMENTS.sub(" ".join(dict.fromkeys(addresses)), remedy)
    return f"{remedy}; then likewise for the others" if differs else remedy
