"""What `doctor` finds, and how alike findings become one."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.reasons import Reason

_MAX_NAMED = 16
_PARTICULARS = re.compile(
    rf"{names.UUID.pattern}|{names.ADDRESS.pattern}|\b[0-9a-f]{{4}}:[0-9a-f]{{4}}\b|(?<=group )\d+"
)
_BIND = re.compile(rf"(?<=`{names.PROGRAM} bind )[^`]+")


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"


class Finding(Struct, frozen=True):
    severity: Severity
    check: str
    problem: str
    remedy: str
    device: str | None = None
    devices: tuple[str, ...] = ()
    """All that it is about. `device` is the first of them."""


def quote(severity: Severity, reason: Reason, device: str | None = None) -> Finding:
    return Finding(severity, reason.cause, reason.problem, reason.remedy, device)


def gist(finding: Finding) -> tuple[str, ...]:
    """Equal for findings that differ only in the device that they are about."""
    problem = _PARTICULARS.sub("", finding.problem) if finding.device else finding.problem
    remedy = _PARTICULARS.sub("", _BIND.sub("", finding.remedy))
    return finding.severity, finding.check, problem, re.sub(r"\d+", "", remedy)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Faults first."""
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        alike.setdefault(gist(finding), []).append(finding)
    return sorted(map(_one, alike.values()), key=lambda f: f.severity is not Severity.FAULT)


def some(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _MAX_NAMED} more" if len(texts) > _MAX_NAMED else ""
    return ", ".join(texts[:_MAX_NAMED]) + more


def _one(alike: Sequence[Finding]) -> Finding:
    first = alike[0]
    devices = tuple(dict.fromkeys(each.device for each in alike if each.device))
    if not (others := [each for each in devices if each not in first.problem]) or len(devices) < 2:
        return replace(first, devices=devices)
    remedy = first.remedy
    if _BIND.search(remedy):
        commands = (command for each in alike for command in _BIND.findall(each.remedy))
        remedy = _BIND.sub(" ".join(dict.fromkeys(" ".join(commands).split())), remedy)
    elif any(each.remedy != remedy for each in alike):
        remedy += "; then likewise for the others"
    problem = f"{first.problem} (the same holds for {some(others)})"
    return replace(first, problem=problem, remedy=remedy, devices=devices)
