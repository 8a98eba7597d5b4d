"""An `exclude` by address or interface keeps meaning the device that it first meant."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.selection.selectors import Selector, has_address, matches

Meanings = Mapping[str, Identity]
"""By address, or by the name of an interface."""


def noted(meanings: Meanings, config: Config, host: Inventory) -> Meanings:
    """A name is noted once. What it comes to match later is excluded too, but only as written."""
    found = {
        name: identity.renewed(known, device, host)
        if (device := identity.find(known, host))
        else known
        for name, known in meanings.items()
    }
    for selector in (s for resource in config.resources for s in resource.exclude):
        if selector.keys() & {"address", "parent", "usbPort"}:
            for name, device in _named(selector, host):
                found.setdefault(name, identity.of(device, host))
    return found


def named_by(names: Iterable[str], before: Mapping[str, str], config: Config) -> dict[str, str]:
    """The resource that excludes each name. It leaves out a name that was taken out of its own.

    A resource that is not there says nothing: it may be for other labels, or in another file.
    """
    present, found = {resource.name for resource in config.resources}, {}
    for name in names:
        naming = (r.name for r in config.resources if any(_keys(s, name) for s in r.exclude))
        if resource := next(naming, None):
            found[name] = resource
        elif name in before and before[name] not in present:
            found[name] = before[name]
    return found


def _keys(selector: Selector, name: str) -> list[str]:
    """Those under which it has that name."""
    by_address = "address" in selector and has_address(selector["address"], name)
    by_name = [key for key in ("parent", "usbPort") if name in selector.get(key, ())]
    return ["address"] * by_address + by_name


def _named(selector: Selector, host: Inventory) -> Iterator[tuple[str, Device]]:
    for device in (d for d in host.devices.values() if matches(selector, d) is not False):
        if "address" in selector or "usbPort" in selector:
            yield device.id, device
        if pf := host.devices.get(device.parent or ""):
            spellings = {pf.id, *map(str.lower, device.parent_interfaces)}
            yield from ((name, pf) for name in spellings & selector.get("parent", frozenset()))


def followed(config: Config, meanings: Meanings, host: Inventory) -> Config:
    """With the present address beside each name that has lost its device."""
    moved = {}
    for name, known in meanings.items():
        if (device := identity.find(known, host)) and name != device.id:
            vfs = host.children(device.id)
            if (
                ":" in name
                or device.usb
                or (vfs and name not in map(str.lower, vfs[0].parent_interfaces))
            ):
                moved[name] = device.id
    stale: dict[str, str] = {}

    def extended(selector: Selector) -> Selector:
        result = dict(selector)
        for name, address in moved.items():
            for key in _keys(selector, name):
                result[key] |= {address}
                stale[name] = address
        return result

    resources = tuple(replace(r, exclude=tuple(map(extended, r.exclude))) for r in config.resources)
    return replace(config, resources=resources, moved=stale) if stale else config
