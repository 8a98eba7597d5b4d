"""The history: who had each device and when, and each hold, erase and change of hardware.

An entry is about a moment, such as a command, or about a *span*, such as one pod's ownership. A
file is only appended to. So a span is written when it begins, and again when it changes or ends,
and `folded` keeps the last of those. `store/history.py` has the files.
"""

import heapq
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_RETAIN_FOR, EFFECTS, Hold, HoldKind
from deviceplugin.core.retention.receipts import Receipt
from deviceplugin.core.state.usage import Usage

OWNER = "owner"
"""The event of a span in which a pod owns a device."""
QUARANTINE = "quarantine"
CLEAR = "clear"
ASSIGN = "assign"
TRIAL = "trial"
ERASE = "erase"
FAILED_ERASE = "failed-erase"
GONE = "gone"
LOST = "lost"
"""`absences.py` explains these two events."""
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_KUBECTL_KINDS = frozenset({"pod", "pods", "po", "vm", "vmi"})
"""The words that people put before a name, as in `pod/web`."""

SpanKey = tuple[str, ...]
"""Tells the ongoing spans apart: the event, the device, and the pod's UID or the hold's reason."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """One line of the history."""

    event: str
    """What has happened. It is not an enum, so that a release can read a later one's events."""
    device: str
    """The ID that the device had at the time."""
    identity: Identity
    since: float
    until: float | None = None
    lasts: bool = False
    """Whether the entry is about a span. A later entry then adds `until`."""
    detail: str = ""
    by: str = ""
    """The person or the command that has caused the event."""
    pod: str = ""
    """The pod as `namespace/name`, if kubelet has told that."""
    uid: str = ""
    namespace: str = ""
    is_drive: bool = False
    """Whether the device stores data. The entries about those are kept apart, and for longer."""
    receipt: Receipt | None = None
    """Set for an erase, whether or not it has succeeded."""

    @property
    def key(self) -> SpanKey:
        if self.event == GONE:  # a device is away only once at a time, whatever the detail says
            return self.event, self.device
        return self.event, self.device, self.uid or self.detail

    @property
    def is_ongoing(self) -> bool:
        return self.lasts and self.until is None

    @property
    def dated(self) -> float | None:
        """When this line was written. None for an ongoing span, which is written more than once."""
        return None if self.is_ongoing else self.until or self.since


class Horizons(Struct, frozen=True):
    """The times before which entries are missing: of drives, and of the rest. 0 if none are."""

    drives: float = 0
    others: float = 0


class Past(Struct, frozen=True):
    """A part of a node's history, oldest first, with how far back it is whole."""

    entries: list[Entry] = []
    horizons: Horizons = Horizons()

    @property
    def is_whole(self) -> bool:
        return self.horizons == Horizons()

    def note_on_gap(self, wanted: "Filter") -> str | None:
        """A note on how far back the history goes. None if that is as far as the filter asks."""
        horizon = max(self.horizons.drives, self.horizons.others)
        if wanted.is_of_one_device:
            its_own = [entry for entry in self.entries if wanted.is_about(entry)]
            # A serial that this node has nothing about is taken for a drive's.
            is_drive = any(entry.is_drive for entry in its_own) if its_own else bool(wanted.serial)
            if is_drive:
                horizon = self.horizons.drives
        if wanted.since >= horizon:
            return None
        if horizon == math.inf:
            return "entries of any time may be missing"
        return f"entries from before {names.timestamp(horizon)} may be missing"


class Filter(Struct, frozen=True):
    """Which entries somebody wants to see. A field that is not set leaves nothing out."""

    device: Identity | str | None = None
    """A device, or a text: a serial, or an address or place, for whatever had it at the time."""
    pod: str | None = None
    namespace: str | None = None
    since: float = 0
    serial: str | None = None

    @property
    def is_of_one_device(self) -> bool:
        return bool(self.device or self.serial)

    def is_about(self, entry: Entry) -> bool:
        """Whether the entry is about the wanted device, if the filter names one."""
        if self.serial and self.serial.lower() != (entry.identity.serial or "").lower():
            return False
        return not self.device or _is_about(entry, self.device)

    def keeps(self, entry: Entry) -> bool:
        is_recent = entry.is_ongoing or (entry.until or entry.since) >= self.since
        if not is_recent:
            return False
        if self.namespace is not None and self.namespace != entry.namespace:
            return False
        if self.pod and not is_pod(self.pod, entry.pod, entry.uid):
            return False
        return self.is_about(entry)


def _is_about(entry: Entry, device: Identity | str) -> bool:
    known = entry.identity
    if isinstance(device, Identity):
        return identity.passes_for(known, device)
    return device in (entry.device, known.place, (known.serial or "").lower())


def is_pod(typed: str, name: str, uid: str) -> bool:
    """Whether what a person has typed means the pod with this `namespace/name` and UID.

    That can be the pod's name, its UID or its VM's name, with or without `pod/` and a namespace.
    """
    *prefixes, wanted = typed.strip().lower().split("/")
    namespace, _, pod_name = name.rpartition("/")
    if not wanted or not set(prefixes) <= {namespace, *_KUBECTL_KINDS}:
        return False
    launcher_of_vm = f"virt-launcher-{re.escape(wanted)}-[a-z0-9]{{5}}"
    return wanted in (pod_name, uid) or re.fullmatch(launcher_of_vm, pod_name) is not None


def parse_since(text: str, now: float) -> float:
    """The moment that a text such as `2h`, `1d12h` or `2026-12-01` stands for."""
    duration = text.strip().lower()
    if re.fullmatch(r"([0-9]{1,6}[smhdw])+", duration):
        parts = re.findall(r"(\d+)(\w)", duration)
        return now - sum(int(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("expected a span such as 2h or 7d, or a date such as 2026-12-01") from None


def entry_about(event: str, device_id: str, host: Inventory, now: float, **fields: object) -> Entry:
    """An entry about this device, dated `now`. `fields` are further fields of `Entry`."""
    device = host.devices.get(device_id)
    known = identity.of(device, host) if device else Identity(device_id)
    is_drive = bool(device and device.is_storage)
    return replace(Entry(event, device_id, known, now, is_drive=is_drive), **fields)


def folded(entries: Iterable[Entry]) -> list[Entry]:
    """The entries with each span only once: as it was last written, where it was first written."""
    found: list[Entry] = []
    index_of_span: dict[tuple[SpanKey, float], int] = {}
    for entry in entries:
        if entry.lasts:
            span = entry.key, entry.since
            if span in index_of_span:
                found[index_of_span[span]] = entry
                continue
            index_of_span[span] = len(found)
        found.append(entry)
    return found


def still_ongoing(lines: Iterable[Entry]) -> list[Entry]:
    """The spans that these lines begin and do not end, each as it was last written."""
    ongoing: dict[tuple[SpanKey, float], Entry] = {}
    for entry in lines:
        if entry.is_ongoing:
            ongoing[entry.key, entry.since] = entry
        elif entry.lasts:
            ongoing.pop((entry.key, entry.since), None)
    return list(ongoing.values())


def assembled(lines: Iterable[Entry]) -> list[Entry]:
    """The entries that these lines of both files make, oldest first.

    The entries of one file keep their order, whatever the clock did.
    """
    entries = folded(lines)
    of_drives = (entry for entry in entries if entry.is_drive)
    of_others = (entry for entry in entries if not entry.is_drive)
    return with_ends_of_quarantines(heapq.merge(of_drives, of_others, key=lambda e: e.since))


def with_ends_of_quarantines(entries: Iterable[Entry]) -> list[Entry]:
    """The entries, with `until` on each quarantine that has been cleared or replaced since.

    A command writes only the moment of its own order, so the two are paired when they are read.
    """
    found = list(entries)
    # Where in `found` the latest quarantine is, for each address, place and serial.
    latest: dict[str, int] = {}
    for index, entry in enumerate(found):
        if entry.event not in (QUARANTINE, CLEAR):
            continue
        known = entry.identity
        keys = [entry.device, known.place]
        if known.serial:
            keys.append(f"{known.serial}.{known.function}")
        for earlier in {latest[key] for key in keys if key in latest}:
            if found[earlier].until is None and _ends(found[earlier], entry):
                found[earlier] = replace(found[earlier], until=entry.since)
        if entry.event == QUARANTINE:
            latest.update(dict.fromkeys(keys, index))
    return found


def _ends(quarantine: Entry, order: Entry) -> bool:
    """Whether a later order is about the device of this quarantine."""
    then, now = quarantine.identity, order.identity
    if not (then.model and now.model):  # of one, only the address was known
        return quarantine.device == order.device
    # With no serial to follow, a quarantine passes to whatever takes its device's place.
    return identity.passes_for(then, now) or (then.place == now.place and not then.serial)


class _CurrentSpan(Struct, frozen=True):
    """An ownership or a hold that exists now."""

    event: str
    device: str
    fields: Mapping[str, str]
    """The further fields of the span's `Entry`."""


def changes(
    ongoing: Mapping[SpanKey, Entry], usage: Usage, host: Inventory, now: float
) -> Iterator[Entry]:
    """The entries for the spans that have begun, changed or ended, compared with `ongoing`.

    What a person orders is left out, since that command writes it down itself.
    """
    current = {**_ownerships(usage), **_unordered_holds(usage)}
    for key, entry in ongoing.items():
        if key not in current:
            yield replace(entry, until=now)
            continue
        fields = current[key].fields
        pod_name = fields.get("pod")
        if pod_name and pod_name != entry.pod:  # kubelet can tell a pod's name late
            yield replace(entry, **fields)
    for key, span in current.items():
        if key not in ongoing:
            yield entry_about(span.event, span.device, host, now, lasts=True, **span.fields)


def _ownerships(usage: Usage) -> dict[SpanKey, _CurrentSpan]:
    """A span for each device of each pod that is through the gate."""
    spans: dict[SpanKey, _CurrentSpan] = {}
    for owner in usage.owners:
        if owner.pod in usage.waiting:
            continue
        who = {"pod": owner.name or "", "uid": owner.pod, "namespace": owner.namespace or ""}
        for device_id, resource in owner.given.items():
            detail = f"perhaps; as {resource}" if owner.presumed else f"as {resource}"
            fields = {**who, "detail": detail}
            spans[OWNER, device_id, owner.pod] = _CurrentSpan(OWNER, device_id, fields)
    return spans


def _unordered_holds(usage: Usage) -> dict[SpanKey, _CurrentSpan]:
    """A span for each hold that no command has set."""
    spans: dict[SpanKey, _CurrentSpan] = {}
    for holds in usage.holds.values():
        for hold in filter(_is_not_ordered, holds):
            namespace = hold.reason if hold.kind is HoldKind.RETENTION else ""
            fields = {"detail": hold.reason, "by": hold.by or "", "namespace": namespace}
            spans[hold.kind, hold.device, hold.reason] = _CurrentSpan(
                hold.kind, hold.device, fields
            )
    return spans


def _is_not_ordered(hold: Hold) -> bool:
    """Whether the hold has come about with no command, which would have written it down itself."""
    if hold.kind is HoldKind.RETENTION:
        return hold.by in (None, BY_RETAIN_FOR)
    return EFFECTS[hold.kind].is_found_by_serve
