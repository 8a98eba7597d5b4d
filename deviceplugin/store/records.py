"""One record for each device, put together from the files that each hold a part of it."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.records import (
    NO_RECORD,
    Binding,
    DeviceRecord,
    Hold,
    HoldKind,
    Note,
    Records,
    VfCount,
    with_holds,
)
from deviceplugin.core.usage import PendingChange
from deviceplugin.host import files, sysfs, watch
from deviceplugin.store import announcements
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Bindings, FromCluster, Prepared, Quarantine, Served

_N = TypeVar("_N", bound=Note)


class StoredFacts(Struct, frozen=True):
    records: Records = {}
    vgpu_names: Mapping[int, str] = {}
    changes: tuple[str, ...] = ()
    pending: tuple[PendingChange, ...] = ()
    problems: tuple[Reason, ...] = ()
    holds_unknown: Reason | None = None
    """Set while the quarantine has never been read, so that any device could be in it."""


def read(store: Store) -> StoredFacts:
    """Faults are not among these holds: `serve` knows them even while it cannot store them."""
    quarantine, trouble = store.follow(Quarantine)
    (bindings, with_bindings), (made, with_made) = store.follow(Bindings), store.follow(Prepared)
    known, made, running = quarantine or Quarantine(), made or Prepared(), announcements.read(store)
    parts: Mapping[str, Mapping[str, object]] = {
        "cleared": known.cleared,
        "binding": _current(store, bindings.devices if bindings else {}),
        "vf_count": _current(store, made.vf_counts),
        "profile": _current(store, made.profiles),
    }
    records: dict[str, DeviceRecord] = {}
    for field, by_device in parts.items():
        for i, value in by_device.items():
            records[i] = replace(records.get(i, NO_RECORD), **{field: value})
    holds = [
        Hold(HoldKind.QUARANTINE, i, why, *known.authors.get(i, ()))
        for i, why in known.devices.items()
    ]
    return StoredFacts(
        with_holds(records, holds + [hold for each in running.values() for hold in each.holds]),
        {**store.peek(Served).vgpu_names, **made.vgpu_names},
        tuple(running),
        tuple(pending for each in running.values() for pending in each.pending),
        tuple(filter(None, (trouble, with_bindings, with_made))),
        None if quarantine else trouble,
    )


def quarantine(store: Store, address: str, reason: str | None, by: str) -> None:
    """None clears it."""

    def changed(stored: Quarantine) -> Quarantine:
        if address not in stored.devices and not sysfs.is_present(store.host, address):
            raise Refused(reasons.no_such_device(address))
        devices, authors, now = dict(stored.devices), dict(stored.authors), time.time()
        if reason is None:
            devices.pop(address, None)
            authors.pop(address, None)
            return Quarantine(devices, {**stored.cleared, address: now}, authors)
        return Quarantine(
            devices | {address: reason}, stored.cleared, authors | {address: (by, now)}
        )

    store.edit(Quarantine, changed)


def note_bindings(store: Store, notes: Mapping[str, Binding | None]) -> None:
    store.edit(Bindings, lambda stored: Bindings(_current(store, {**stored.devices, **notes})))


def note_vf_count(store: Store, pf: str, note: VfCount | None) -> None:
    store.edit(Prepared, lambda p: replace(p, vf_counts=_current(store, {**p.vf_counts, pf: note})))


def note_profile(store: Store, vf: str, profile: tuple[int, str] | None) -> None:
    """A full card lists no names, so that of the profile is kept too."""

    def changed(stored: Prepared) -> Prepared:
        note = Note(sysfs.instance(store.host, vf)) if profile else None
        profiles = _current(store, {**stored.profiles, vf: note})
        names = {**stored.vgpu_names, **dict([profile] if profile else [])}
        return replace(stored, profiles=profiles, vgpu_names=names)

    store.edit(Prepared, changed)


def watches(store: Store, tell: Callable[[], None], *, labels: bool = False) -> list[watch.Watch]:
    """For a change of the records, or else of the labels; and for the loss of any file."""
    names = {kind.FILE for kind in ((FromCluster,) if labels else (Quarantine, Bindings, Prepared))}

    def is_followed(name: str) -> bool:
        return name in names or (not labels and bool(announcements.FILE.fullmatch(name)))

    def is_lasting(name: str) -> bool:
        return name.endswith(".json") and not announcements.FILE.fullmatch(name)

    return [
        watch.Watch(store.directory, watch.WRITES, tell, is_followed),
        watch.Watch(store.directory, watch.DELETIONS, tell, is_lasting),
    ]


def _current(store: Store, notes: Mapping[str, _N | None]) -> dict[str, _N]:
    boot = files.boot_id(store.host) if notes else ""
    return {
        i: note
        for i, note in notes.items()
        if note and note.instance == sysfs.instance(store.host, i, boot)
    }
