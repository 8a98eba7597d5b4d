"""Finds out from our files which device an address meant, once nothing is there any more."""

from collections.abc import Collection
from contextlib import suppress

from deviceplugin.core.devices import lastseen
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Refused
from deviceplugin.store import history
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import SeenDevices, Served


def absent(store: Store, host: Inventory) -> dict[str, Identity]:
    """The devices that `serve` has seen, and that are not there now."""
    return lastseen.absent(store.load_or_empty(SeenDevices).devices, host)


def recall(store: Store, host: Inventory, addresses: Collection[str]) -> dict[str, Identity]:
    """The absent devices that these addresses meant. An address that we never saw is left out.

    Besides `absent`, this goes by the history, which also knows of devices that only a command or
    an earlier release has seen. An identity has no model if only the address is known.
    """
    empty = {address for address in addresses if address not in host.devices}
    if not empty:
        return {}
    seen = {address: Identity(address) for address in store.load_or_empty(Served).vanished}
    with suppress(Refused):
        for entry in history.read(store, lambda entry: entry.device in empty).entries:
            if entry.identity.model or entry.device not in seen:
                seen[entry.device] = entry.identity
    seen.update(store.load_or_empty(SeenDevices).devices)
    return lastseen.absent({i: known for i, known in seen.items() if i in empty}, host)
