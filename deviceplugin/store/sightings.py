"""What was once seen of the devices: serials, what an `exclude` meant, and what the host used."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Serial
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Sightings


def keep_up(store: Store, stored: Sightings, config: Config, host: Inventory) -> None:
    def completed(latest: Sightings) -> Sightings:
        shown = (d for cards in host.by_serial.values() for d in cards)
        serials = {i: n for i, n in latest.serials.items() if n.instance.startswith(host.boot_id)}
        serials |= {d.id: Serial(host.instance(d), d.serial or "") for d in shown}
        uses = tuple(each for each in latest.host_uses if _stands(each[0], host))
        meanings = exclusions.noted(latest.excluded, config, host)
        named_by = exclusions.named_by(meanings, latest.excluded_by, config)
        kept = {name: meanings[name] for name in named_by}
        forgotten = latest.forgotten + len(meanings) - len(kept)
        return Sightings(serials, kept, uses, named_by, forgotten)

    if completed(stored) != stored:
        with suppress(Refused):  # a change writes too, and then says what is wrong
            store.edit(Sightings, completed)


def note_serial(store: Store, host: Inventory, device: Device, serial: str) -> None:
    note = {device.id: Serial(host.instance(device), serial)}
    store.edit(Sightings, lambda stored: replace(stored, serials={**stored.serials, **note}))


def host_uses(stored: Sightings, host: Inventory) -> dict[str, str]:
    standing = (each for each in stored.host_uses if _stands(each[0], host))
    found = ((identity.find_itself(known, host), use) for known, use in standing)
    return {device.id: use for device, use in found if device}


def note_host_uses(store: Store, host: Inventory, uses: Mapping[str, str]) -> None:
    new = [(identity.of(host.devices[i], host), use) for i, use in uses.items()]
    store.edit(Sightings, lambda stored: replace(stored, host_uses=(*stored.host_uses, *new)))


def forget_host_uses(store: Store, host: Inventory, addresses: Collection[str]) -> None:
    def is_kept(entry: tuple[Identity, str]) -> bool:
        return not ((device := identity.find_itself(entry[0], host)) and device.id in addresses)

    store.edit(Sightings, lambda s: replace(s, host_uses=tuple(filter(is_kept, s.host_uses))))


def _stands(known: Identity, host: Inventory) -> bool:
    """A person who binds the device, or removes the VF, has spoken too."""
    device = identity.find_itself(known, host)
    return not device.vfio if device else not known.is_vf
