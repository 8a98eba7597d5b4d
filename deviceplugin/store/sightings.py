"""What was once seen of the devices: serials, what an `exclude` meant, and what the host used."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Inspection, Serial
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Sightings


def keep_up(store: Store, stored: Sightings, config: Config, host: Inventory) -> None:
    """Stores what this look adds to the sightings, and drops what no longer holds."""
    if _updated(stored, config, host) != stored:
        # A command that changes a device has to write too, and it then says what is wrong.
        with suppress(Refused):
            store.edit(Sightings, lambda latest: _updated(latest, config, host))


def _updated(stored: Sightings, config: Config, host: Inventory) -> Sightings:
    meanings = exclusions.updated_meanings(stored.excluded, config, host)
    excluded_by = exclusions.named_by(meanings, stored.excluded_by, config)
    excluded = {name: meanings[name] for name in excluded_by}
    return Sightings(
        serials=_updated_serials(stored.serials, host),
        excluded=excluded,
        host_uses=tuple(
            (known, use) for known, use in stored.host_uses if _use_stands(known, host)
        ),
        excluded_by=excluded_by,
        forgotten=stored.forgotten + len(meanings) - len(excluded),
        inspections=stored.inspections,
    )


def _updated_serials(stored: Mapping[str, Serial], host: Inventory) -> dict[str, Serial]:
    """The serials that were noted since this boot, and the ones that devices show now."""
    serials = {
        device_id: note
        for device_id, note in stored.items()
        if note.instance.startswith(host.boot_id)
    }
    for serial, devices in host.by_serial.items():
        for device in devices:
            serials[device.id] = Serial(host.instance(device), serial)
    return serials


def note_serial(store: Store, host: Inventory, device: Device, serial: str) -> None:
    """Stores a serial that sysfs does not show, such as one that was read through VFIO."""
    note = {device.id: Serial(host.instance(device), serial)}
    store.edit(Sightings, lambda stored: replace(stored, serials={**stored.serials, **note}))


def note_traits(store: Store, host: Inventory, drive: Device, traits: DriveTraits) -> None:
    """Stores what an NVMe drive has said of itself, and drops what drives said in earlier boots."""

    def with_traits(stored: Sightings) -> Sightings:
        notes = {
            device_id: note
            for device_id, note in stored.inspections.items()
            if note.instance.startswith(host.boot_id)
        }
        notes[drive.id] = Inspection(host.instance(drive), traits)
        return replace(stored, inspections=notes)

    store.edit(Sightings, with_traits)


def host_uses(stored: Sightings, host: Inventory) -> dict[str, str]:
    """How the host was seen to use each device, by the ID that the device has now.

    `prepare` notes these uses, and leaves such a NIC or drive to the host even while it is idle:
    a link that is down, or a disk that is unmounted, may soon be back.
    """
    uses = {}
    for known, use in stored.host_uses:
        device = identity.find_itself(known, host)
        if device and _use_stands(known, host):
            uses[device.id] = use
    return uses


def note_host_uses(store: Store, host: Inventory, uses: Mapping[str, str]) -> None:
    """Stores how the host uses these devices. `uses` is by device ID."""
    new = [(identity.of(host.devices[device_id], host), use) for device_id, use in uses.items()]
    store.edit(Sightings, lambda stored: replace(stored, host_uses=(*stored.host_uses, *new)))


def forget_host_uses(store: Store, host: Inventory, addresses: Collection[str]) -> None:
    """Forgets that the host has used the devices that are at these addresses now."""

    def is_kept(known: Identity) -> bool:
        device = identity.find_itself(known, host)
        return device is None or device.id not in addresses

    def without_them(stored: Sightings) -> Sightings:
        kept = tuple((known, use) for known, use in stored.host_uses if is_kept(known))
        return replace(stored, host_uses=kept)

    store.edit(Sightings, without_them)


def _use_stands(known: Identity, host: Inventory) -> bool:
    """Whether a use that was once seen still counts.

    Whoever binds the device to VFIO, or removes the VF, has decided that the host can spare it.
    """
    device = identity.find_itself(known, host)
    if device:
        return not device.vfio
    return not known.is_vf
