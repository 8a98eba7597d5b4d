"""The parents of mediated devices, which need not be PCI devices, and the room that they have."""

from functools import partial

from deviceplugin.core import names
from deviceplugin.core.devices.device import MdevType
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.files import entries, integer
from deviceplugin.host.io.paths import PCI_DEVICES, Paths

_PARENTS = "/sys/class/mdev_bus"


def types_directory(paths: Paths, parent: str) -> str:
    home = PCI_DEVICES if names.ADDRESS.fullmatch(parent) else _PARENTS
    return paths.host(f"{home}/{parent}/mdev_supported_types")


def described(path: str, directory: str) -> MdevType:
    """The type whose directory has that name, and is at that path."""
    name, api = (driverreads.attribute(f"{path}/{each}") for each in ("name", "device_api"))
    return MdevType(directory, name, api)


def available(paths: Paths, parent: str, kind: str) -> int:
    file = f"{types_directory(paths, parent)}/{kind}/available_instances"
    return integer(driverreads.attribute(file)) or 0


def room(paths: Paths, host: Inventory) -> dict[str, dict[MdevType, int]]:
    """How many more mediated devices of each type would fit on each parent that answers."""
    parents = {device.id for device in host.devices.values() if device.has_mdev_types}
    cards = {p: host.card_of(p) for p in sorted(parents.union(entries(paths.host(_PARENTS))))}
    asked = {parent: card for parent, card in cards.items() if card not in host.unresponsive}
    found = deadlines.DRIVERS.each(partial(_types, paths), asked)
    return {parent: found[parent] for parent in asked if parent in found}


def _types(paths: Paths, parent: str) -> dict[MdevType, int]:
    home = types_directory(paths, parent)
    return {
        described(f"{home}/{kind}", kind): available(paths, parent, kind)
        for kind in sorted(entries(home))
    }
