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
    """The directory that lists the types of mediated device which this parent can make."""
    parents = PCI_DEVICES if names.ADDRESS.fullmatch(parent) else _PARENTS
    return paths.host(f"{parents}/{parent}/mdev_supported_types")


def parents_off_pci(paths: Paths) -> list[str]:
    """The names of the parents that are not PCI devices, such as the kernel's sample `mtty`."""
    parents = entries(paths.host(_PARENTS))
    return sorted(parent for parent in parents if not names.ADDRESS.fullmatch(parent))


def read_type(path: str, directory: str) -> MdevType:
    """Reads the type at `path`, which may be a link. `directory` is the type's own file name."""
    return MdevType(
        directory,
        name=driverreads.attribute(f"{path}/name"),
        device_api=driverreads.attribute(f"{path}/device_api"),
    )


def available(paths: Paths, parent: str, kind: str) -> int:
    """How many more mediated devices would fit on the parent, of the type in directory `kind`."""
    file = f"{types_directory(paths, parent)}/{kind}/available_instances"
    return integer(driverreads.attribute(file)) or 0


def room(paths: Paths, host: Inventory) -> dict[str, dict[MdevType, int]]:
    """How many more mediated devices of each type would fit on each parent that answers."""
    parents = {device.id for device in host.devices.values() if device.has_mdev_types}
    parents.update(entries(paths.host(_PARENTS)))
    cards = {parent: host.card_of(parent) for parent in sorted(parents)}
    asked = {parent: card for parent, card in cards.items() if card not in host.unresponsive}
    found = deadlines.DRIVERS.each(partial(_room_on, paths), asked)
    return {parent: found[parent] for parent in asked if parent in found}


def _room_on(paths: Paths, parent: str) -> dict[MdevType, int]:
    types = types_directory(paths, parent)
    return {
        read_type(f"{types}/{kind}", kind): available(paths, parent, kind)
        for kind in sorted(entries(types))
    }
