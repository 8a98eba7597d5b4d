"""Who had each device and when, and each hold, erase and change of hardware with its author."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_RETAIN_FOR, EFFECTS, Hold, HoldKind
from deviceplugin.core.state.usage import Usage

OWNER = "owner"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Entry(Struct, frozen=True, omit_defaults=True):
    event: str
    """No enum, so that a release can read a later one's."""
    device: str
    identity: Identity
    since: float
    until: float | None = None
    lasts: bool = False
    """It has an end, which a later entry adds."""
    detail: str = ""
    by: str = ""
    pod: str = ""
    uid: str = ""
    namespace: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.event, self.device, self.uid or self.detail


class Filter(Struct, frozen=True):
    device: Identity | str | None = None
    """An address stands for whatever had it at the time."""
    pod: str | None = None
    namespace: str | None = None
    since: float = 0

    def keeps(self, entry: Entry) -> bool:
        is_open = entry.lasts and entry.until is None
        return (
            (is_open or (entry.until or entry.since) >= self.since)
            and self.namespace in (None, entry.namespace)
            and (not self.pod or is_pod(self.pod, entry.pod, entry.uid))
            and (not self.device or self._is_its(entry))
        )

    def _is_its(self, entry: Entry) -> bool:
        wanted, known = self.device, entry.identity
        if not isinstance(wanted, Identity):
            return wanted in (entry.device, known.place) or wanted == (known.serial or "").lower()
        return identity.passes_for(known, wanted)


def is_pod(typed: str, name: str, uid: str) -> bool:
    """As people type it: with or without `pod/` and its namespace, by UID, or by its VM's name."""
    *before, short = typed.strip().lower().split("/")
    namespace, _, own = name.rpartition("/")
    kinds = {"pod", "pods", "po", "vm", "vmi"}
    is_launcher = re.fullmatch(f"virt-launcher-{re.escape(short)}-[a-z0-9]{{5}}", own)
    return bool(short and (short in (own, uid) or is_launcher)) and {*before} <= {namespace, *kinds}


def parse_since(text: str, now: float) -> float:
    if re.fullmatch(r"([0-9]{1,6}[smhdw])+", span := text.strip().lower()):
        return now - sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)(\w)", span))
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("expected a span such as 2h or 7d, or a date such as 2026-12-01") from None


def about(event: str, device_id: str, host: Inventory, now: float, **fields: object) -> Entry:
    device = host.devices.get(device_id)
    known = identity.of(device, host) if device else Identity(device_id)
    return replace(Entry(event, device_id, known, now), **fields)


def folded(entries: Iterable[Entry]) -> list[Entry]:
    """One for each span, as it was last written. Oldest first."""
    found: list[Entry] = []
    places: dict[tuple[object, ...], int] = {}
    for entry in entries:
        if entry.lasts and (place := places.setdefault((entry.key, entry.since), len(found))) < len(
            found
        ):
            found[place] = entry
        else:
            found.append(entry)
    return found


def changes(
    ongoing: Mapping[tuple[str, ...], Entry], usage: Usage, host: Inventory, now: float
) -> Iterator[Entry]:
    """What has begun or ended. What a person orders is written down by that command."""
    current = {key: (device_id, fields) for key, device_id, fields in _spans(usage)}
    for key, entry in ongoing.items():
        if key not in current:
            yield replace(entry, until=now)
        elif (pod := current[key][1].get("pod")) and pod != entry.pod:  # kubelet can tell it late
            yield replace(entry, **current[key][1])
    for key, (device_id, fields) in current.items():
        if key not in ongoing:
            yield about(key[0], device_id, host, now, lasts=True, **fields)


def _spans(usage: Usage) -> Iterator[tuple[tuple[str, ...], str, dict[str, str]]]:
    for owner in (owner for owner in usage.owners if owner.pod not in usage.waiting):
        who = {"pod": owner.name or "", "uid": owner.pod, "namespace": owner.namespace or ""}
        for i, resource in owner.given.items():
            detail = f"perhaps; as {resource}" if owner.presumed else f"as {resource}"
            yield (OWNER, i, owner.pod), i, {**who, "detail": detail}
    for holds in usage.holds.values():
        for hold in filter(_is_not_ordered, holds):
            namespace = hold.reason if hold.kind is HoldKind.RETENTION else ""
            fields = {"detail": hold.reason, "by": hold.by or "", "namespace": namespace}
            yield (hold.kind, hold.device, hold.reason), hold.device, fields


def _is_not_ordered(hold: Hold) -> bool:
    """Whether the hold has come about with no command, which would have written it down itself."""
    if hold.kind is HoldKind.RETENTION:
        return hold.by in (None, BY_RETAIN_FOR)
    return EFFECTS[hold.kind].is_found_by_serve
