"""One record for each device, put together from the files that each hold a part of it."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Binding, Note, Profile, VfCount
from deviceplugin.core.holds import PendingChange
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.devicenotes import NO_NOTES, DeviceNotes, Notes, with_holds
from deviceplugin.host.devices import inventory, sysfs
from deviceplugin.host.io import files, watch
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.store import announcements, locks, quarantine, sightings
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import (
    Announcement,
    Bindings,
    Document,
    Prepared,
    Quarantine,
    Served,
    Sightings,
)

_READ = (Quarantine, Sightings, Bindings, Prepared, Announcement)
_N = TypeVar("_N", bound=Note)


class StoredFacts(Struct, frozen=True):
    notes: Notes = {}
    vgpu_types: Mapping[str, Mapping[int, str]] = {}
    changes: tuple[str, ...] = ()
    pending: tuple[PendingChange, ...] = ()
    problems: tuple[Reason, ...] = ()
    holds_unknown: Reason | None = None
    """Set while the quarantines or exclusions have never been read: any device could be one."""
    restores: bool = False
    """Whether `prepare --watch` runs with `--restore`."""
    is_preparing: bool = False
    outdated: Reason | None = None
    """Set while the holds cannot be read, so that there may be a new one."""

    @property
    def cleared_at(self) -> dict[str, float]:
        return {i: notes.cleared for i, notes in self.notes.items() if notes.cleared}


def read(
    store: Store,
    config: Config,
    *,
    lean: bool = False,
    with_usb: bool = True,
    keep_up: bool = False,
    known: Inventory | None = None,
    last: Inventory | None = None,
) -> tuple[Inventory, Config, StoredFacts]:
    """The devices and the configuration, completed from the records; and the rest of those.

    Faults are not among the holds: `serve` knows them even while it cannot store them. `keep_up`
    also writes down what this look has shown. `known` stands in for a read of the devices, and
    `last` only for those that cannot be read.
    """
    (held, with_held), (seen, with_seen) = store.follow(Quarantine), store.follow(Sightings)
    (bindings, with_bindings), (made, with_made) = store.follow(Bindings), store.follow(Prepared)
    unknown = None if held and seen else with_seen if held else with_held
    held, seen, made = held or Quarantine(), seen or Sightings(), made or Prepared()
    bound = _current(store, bindings.devices if bindings else {})
    outdated = store.why_outdated(Quarantine, Sightings)
    try:
        running, is_preparing = announcements.read(store), locks.is_taken(store, locks.PREPARE)
        is_served = last is None and locks.is_taken(store, locks.SERVE)
    except ReadFailed as error:
        running, is_preparing, is_served = {}, False, False
        outdated = reasons.unreadable_state(store.directory, error)

    serials = {i: note.serial for i, note in bound.items() if note.serial}
    serials |= {i: note.serial for i, note in _current(store, seen.serials).items()}
    served = store.peek(Served)
    host = known or inventory.read(
        store.host,
        config,
        serials,
        {**served.vgpu_names, **made.vgpu_names},
        lean=lean,
        with_usb=with_usb,
        last=last.devices if last else {},
        hung=served.unresponsive if is_served else (),
    )
    if keep_up:
        quarantine.keep_up(store, held, host)
        sightings.keep_up(store, seen, config, host)

    parts: Mapping[str, Mapping[str, object]] = {
        "cleared": held.cleared,
        "binding": {i: _unless_rebound(store, i, note) for i, note in bound.items()},
        "vf_count": _current(store, made.vf_counts),
        "profile": _current(store, made.profiles),
        "host_use": sightings.host_uses(seen, host),
    }
    records: dict[str, DeviceNotes] = {}
    for field, by_device in parts.items():
        for i, value in by_device.items():
            records[i] = replace(records.get(i, NO_NOTES), **{field: value})
    holds = quarantine.holds(quarantine.followed(held, host))
    stored = StoredFacts(
        with_holds(records, holds + [hold for each in running.values() for hold in each.holds]),
        made.vgpu_types,
        tuple(running),
        tuple(pending for each in running.values() for pending in each.pending),
        tuple(filter(None, (with_held, with_seen, with_bindings, with_made))),
        unknown,
        any(each.restores for each in running.values()),
        bool(is_preparing),
        outdated,
    )
    return host, exclusions.followed(config, seen.excluded, host), stored


def _unless_rebound(store: Store, address: str, note: Binding) -> Binding:
    """The way back still holds, but what somebody has bound since is not ours to give back."""
    is_ours = note.unfinished or note.link in (None, sysfs.driver_link(store.host, address))
    return note if is_ours else replace(note, by_prepare=False)


def note_bindings(store: Store, notes: Mapping[str, Binding | None]) -> None:
    store.edit(Bindings, lambda stored: Bindings(_current(store, {**stored.devices, **notes})))


def note_vf_count(store: Store, pf: str, note: VfCount | None) -> None:
    store.edit(Prepared, lambda p: replace(p, vf_counts=_current(store, {**p.vf_counts, pf: note})))


def note_profile(store: Store, vf: Device, number: int, listed: Mapping[int, str]) -> None:
    """A full card lists no profiles, so those that it has listed are kept too."""

    def changed(stored: Prepared) -> Prepared:
        note = Profile(sysfs.instance(store.host, vf.id), number) if number else None
        model = vf.pci_id or ""
        return replace(
            stored,
            profiles=_current(store, {**stored.profiles, vf.id: note}),
            vgpu_names={**stored.vgpu_names, **listed},
            vgpu_types={**stored.vgpu_types, model: {**stored.vgpu_types.get(model, {}), **listed}},
        )

    store.edit(Prepared, changed)


def watches(
    store: Store, tell: Callable[[], None], kinds: Collection[type[Document]] = _READ
) -> list[watch.Watch]:
    """For a change of these files, and for the loss of any."""
    names = {kind.FILE for kind in kinds if kind is not Announcement}

    def is_followed(name: str) -> bool:
        return name in names or (Announcement in kinds and bool(announcements.FILE.fullmatch(name)))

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
