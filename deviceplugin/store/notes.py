"""The notes of each device, put together from the state files that each hold a part of them."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Binding, Note, Profile, VfCount
from deviceplugin.core.holds import PendingChange
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.devicenotes import DeviceNotes, Notes, with_holds
from deviceplugin.host.devices import inventory, sysfs
from deviceplugin.host.io import files, watch
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.store import announcements, assignments, locks, quarantine, sightings
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import (
    Announcement,
    Assignments,
    Bindings,
    Document,
    Prepared,
    Quarantine,
    Served,
    Sightings,
)

_WITH_NOTES = (Quarantine, Sightings, Assignments, Bindings, Prepared, Announcement)
_N = TypeVar("_N", bound=Note)


class StoredFacts(Struct, frozen=True):
    """What the state files say of the present devices, apart from the ledger and retention."""

    notes: Notes = {}
    """Faults are not among the holds: `serve` knows them even while it cannot store them."""
    vgpu_types: Mapping[str, Mapping[int, str]] = {}
    """By model, the profiles that a card listed when it still had room."""
    mdev_types: Mapping[str, tuple[MdevType, ...]] = {}
    changes: tuple[str, ...] = ()
    """The names of the changes that running commands have announced."""
    pending: tuple[PendingChange, ...] = ()
    problems: tuple[Reason, ...] = ()
    """Whatever is wrong with the files."""
    restores: bool = False
    """Whether `prepare --watch` runs with `--restore`."""
    is_preparing: bool = False
    holds_unknown: Reason | None = None
    """Set while the quarantines, exclusions or assignments have never been read."""
    holds_outdated: Reason | None = None
    """Set while the holds are only as last read, so that there may be a new one."""
    way_back_outdated: Reason | None = None
    """Set while the notes of `bind` and `prepare` are only as last read."""

    @property
    def cleared_at(self) -> dict[str, float]:
        return {i: notes.cleared for i, notes in self.notes.items() if notes.cleared}


class NoteFiles:
    """One read of the files that have notes about devices.

    The notes complete the host, since a drive on VFIO hides its serial. And the host says which
    device each note is about. So: make this, read the host with `read_host`, and ask for the rest.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        quarantines, seen = store.follow(Quarantine), store.follow(Sightings)
        bindings, prepared = store.follow(Bindings), store.follow(Prepared)
        assigned = store.follow(Assignments)
        self._assignments = assigned.document or Assignments()
        self._quarantines = quarantines.document or Quarantine()
        self._sightings = seen.document or Sightings()
        self._prepared = prepared.document or Prepared()
        self._bindings = _current(store, (bindings.document or Bindings()).devices)

        holds_outdated = quarantines.outdated or seen.outdated or assigned.outdated
        try:
            self._announced = announcements.read(store)
            is_preparing = bool(locks.is_taken(store, locks.PREPARE))
        except ReadFailed as error:
            self._announced, is_preparing = {}, False
            holds_outdated = reasons.failed_read_of_state(store.directory, error)
        withholding = quarantines, seen, assigned
        never_read = [each.problem for each in withholding if each.document is None]
        readings = *withholding, bindings, prepared
        self._without_notes = StoredFacts(
            vgpu_types=self._prepared.vgpu_types,
            mdev_types=self._prepared.mdev_types,
            changes=tuple(self._announced),
            pending=tuple(pending for each in self._announced.values() for pending in each.pending),
            problems=tuple(each.problem for each in readings if each.problem),
            restores=any(each.restores for each in self._announced.values()),
            is_preparing=is_preparing,
            holds_unknown=never_read[0] if never_read else None,
            holds_outdated=holds_outdated,
            way_back_outdated=bindings.outdated or prepared.outdated,
        )

    def read_host(
        self,
        config: Config,
        served: Served,
        *,
        lean: bool = False,
        with_usb: bool = True,
        last: Mapping[str, Device] = {},
        hung: Collection[str] = (),
    ) -> Inventory:
        """Reads the devices, with the serials and names noted earlier. See `inventory.read`."""
        serials = {i: note.serial for i, note in self._bindings.items() if note.serial}
        for address, note in _current(self._store, self._sightings.serials).items():
            serials[address] = note.serial
        return inventory.read(
            self._store.host,
            config,
            serials,
            {**served.vgpu_names, **self._prepared.vgpu_names},
            lean=lean,
            with_usb=with_usb,
            last=last,
            hung=hung,
        )

    def keep_up(self, config: Config, host: Inventory) -> None:
        """Writes down what this look at the host has shown, such as a serial or a new address."""
        quarantine.keep_up(self._store, self._quarantines, host)
        sightings.keep_up(self._store, self._sightings, config, host)
        config = exclusions.with_present_addresses(config, self._sightings.excluded, host)
        assignments.keep_up(self._store, self._assignments, config, host)

    def in_force(self, config: Config, host: Inventory) -> Config:
        """The configuration, with the cards' assignments, and each `exclude` on its device."""
        config = exclusions.with_present_addresses(config, self._sightings.excluded, host)
        return assignments.in_force(self._store, self._assignments, config, host)

    def facts(self, host: Inventory) -> StoredFacts:
        store = self._store
        cleared, uses = self._quarantines.cleared, sightings.host_uses(self._sightings, host)
        bindings = {i: _unless_rebound(store, i, note) for i, note in self._bindings.items()}
        vf_counts = _current(store, self._prepared.vf_counts)
        profiles = _current(store, self._prepared.profiles)
        inspections = _current(store, self._sightings.inspections)
        cards = assignments.followed(self._assignments, host)
        notes = {
            i: DeviceNotes(
                cleared=cleared.get(i),
                binding=bindings.get(i),
                vf_count=vf_counts.get(i),
                profile=profiles.get(i),
                host_use=uses.get(i),
                traits=inspections[i].traits if i in inspections else None,
                assignment=cards.get(i),
            )
            for i in (*cleared, *bindings, *vf_counts, *profiles, *uses, *inspections, *cards)
        }
        holds = quarantine.holds(quarantine.followed(self._quarantines, host))
        holds += assignments.holds(cards)
        holds += [hold for each in self._announced.values() for hold in each.holds]
        return replace(self._without_notes, notes=with_holds(notes, holds))


def _unless_rebound(store: Store, address: str, note: Binding) -> Binding:
    """The note, marked as not `prepare`'s if somebody else has bound the device since."""
    is_ours = note.unfinished or note.link in (None, sysfs.driver_link(store.host, address))
    return note if is_ours else replace(note, by_prepare=False)


def note_bindings(store: Store, notes: Mapping[str, Binding | None]) -> None:
    """Stores the way back for these devices. None drops a device's note."""
    store.edit(Bindings, lambda stored: Bindings(_current(store, {**stored.devices, **notes})))


def note_vf_count(store: Store, pf: str, note: VfCount | None) -> None:
    """Stores how many VFs the PF had before. None drops its note."""
    store.edit(Prepared, lambda p: replace(p, vf_counts=_current(store, {**p.vf_counts, pf: note})))


def note_profile(store: Store, vf: Device, number: int, listed: Mapping[int, str]) -> None:
    """Stores that we have given the VF a vGPU profile, or with 0, that we have taken it away.

    A full card lists no profiles, so the ones that it has `listed` are kept too.
    """

    def changed(stored: Prepared) -> Prepared:
        note = Profile(sysfs.own_instance(store.host, vf.id), number) if number else None
        model = vf.pci_id or ""
        return replace(
            stored,
            profiles=_current(store, {**stored.profiles, vf.id: note}),
            vgpu_names={**stored.vgpu_names, **listed},
            vgpu_types={**stored.vgpu_types, model: {**stored.vgpu_types.get(model, {}), **listed}},
        )

    store.edit(Prepared, changed)


def note_mdev_types(store: Store, listed: Mapping[str, tuple[MdevType, ...]]) -> None:
    """Stores the types of mediated device that each of these models lists."""
    store.edit(Prepared, lambda p: replace(p, mdev_types={**p.mdev_types, **listed}))


def watches(
    store: Store, tell: Callable[[], None], kinds: Collection[type[Document]] = _WITH_NOTES
) -> list[watch.Watch]:
    """Watches that call `tell` when one of these files changes, or any state file is deleted."""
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
    """The notes that are about the very device that has their address now. A None is left out.

    A note ends when the device's sysfs directory is gone or made anew: with a reboot, a hot-swap,
    or a VF that is made again. A change of driver does not end it.
    """
    boot = files.boot_id(store.host) if notes else ""
    return {
        i: note
        for i, note in notes.items()
        if note and note.instance == sysfs.own_instance(store.host, i, boot)
    }
