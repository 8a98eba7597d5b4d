"""The parents of mediated devices, which need not be PCI devices, and the room that they have."""

from collections.abc import Iterable

from deviceplugin.core import names
from deviceplugin.core.devices import Device, MdevType
from deviceplugin.host.files import attribute, entries, integer
from deviceplugin.host.paths import PCI_DEVICES, Paths

_PARENTS = "/sys/class/mdev_bus"


def types_directory(paths: Paths, parent: str) -> str:
    home = PCI_DEVICES if names.ADDRESS.fullmatch(parent) else _PARENTS
    return paths.host(f"{home}/{parent}/mdev_supported_types")


def available(paths: Paths, parent: str, kind: str) -> int:
    return integer(attribute(f"{types_directory(paths, parent)}/{kind}/available_instances")) or 0


def room(paths: Paths, devices: Iterable[Device]) -> dict[str, dict[MdevType, int]]:
    parents = {device.id for device in devices if device.has_mdev_types}
    return {p: _types(paths, p) for p in sorted(parents.union(entries(paths.host(_PARENTS))))}


def _types(paths: Paths, parent: str) -> dict[MdevType, int]:
    home = types_directory(paths, parent)
    return {
        MdevType(
            kind, attribute(f"{home}/{kind}/name"), attribute(f"{home}/{kind}/device_api")
        ): available(paths, parent, kind)
        for kind in sorted(entries(home))
    }
