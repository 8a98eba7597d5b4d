"""Keeps an `exclude` on the device that it first meant, when that device's name changes.

Suppose the operator excludes 0000:3b:00.0, and a new card then renumbers the buses. The excluded
device must not be offered under its new address. So `updated_meanings` works out which device each
name means, and `store/sightings.py` stores that. `with_present_addresses` then adds the device's
present address to the `exclude`.

A *name* here is a PCI address, a USB port, or the address or network interface of a PF.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.selection.selectors import Selector, has_address, matches

Meanings = Mapping[str, Identity]
"""The device that each name in an `exclude` meant when it was first seen."""

_NAMING_KEYS = frozenset({"address", "parent", "usbPort"})
"""The selector keys whose values are names."""


def updated_meanings(meanings: Meanings, config: Config, host: Inventory) -> Meanings:
    """The meanings, completed by what this look shows and by the names that are new.

    A name is noted once. What it comes to match later is excluded too, but is not followed.
    """
    found = {}
    for name, known in meanings.items():
        device = identity.find(known, host)
        found[name] = identity.renewed(known, device, host) if device else known
    for resource in config.resources:
        for selector in resource.exclude:
            if selector.keys() & _NAMING_KEYS:
                for name, device in _named_devices(selector, host):
                    found.setdefault(name, identity.of(device, host))
    return found


def named_by(names: Iterable[str], before: Mapping[str, str], config: Config) -> dict[str, str]:
    """The resource that excludes each name. `before` is the last result.

    A name that the operator has taken out of its resource's `exclude` is left out. But if the whole
    resource is missing, the name stays: that resource may be for other labels, or in another file.
    """
    configured = {resource.name for resource in config.resources}
    found = {}
    for name in names:
        if resource := _first_to_exclude(name, config):
            found[name] = resource
        elif name in before and before[name] not in configured:
            found[name] = before[name]
    return found


def with_present_addresses(config: Config, meanings: Meanings, host: Inventory) -> Config:
    """The configuration, with the device's present address beside each name that is outdated."""
    present_addresses = {}
    for name, known in meanings.items():
        device = identity.find(known, host)
        if device and _is_outdated(name, device, host):
            present_addresses[name] = device.id
    moved: dict[str, str] = {}  # only the names that this configuration uses

    def extended(selector: Selector) -> Selector:
        result = dict(selector)
        for name, address in present_addresses.items():
            for key in _keys_naming(selector, name):
                result[key] |= {address}
                moved[name] = address
        return result

    resources = tuple(
        replace(resource, exclude=tuple(map(extended, resource.exclude)))
        for resource in config.resources
    )
    return replace(config, resources=resources, moved=moved) if moved else config


def _is_outdated(name: str, device: Device, host: Inventory) -> bool:
    """Whether the device no longer goes by this name."""
    if name == device.id:
        return False
    is_address_or_port = ":" in name or device.usb is not None
    if is_address_or_port:
        return True
    # The name is that of a PF's interface, which only the PF's VFs show.
    vfs = host.children(device.id)
    return bool(vfs) and name not in map(str.lower, vfs[0].parent_interfaces)


def _first_to_exclude(name: str, config: Config) -> str | None:
    """The first resource that has this name in its `exclude`."""
    for resource in config.resources:
        if any(_keys_naming(selector, name) for selector in resource.exclude):
            return resource.name
    return None


def _keys_naming(selector: Selector, name: str) -> list[str]:
    """The keys under which the selector has this name."""
    keys = []
    if "address" in selector and has_address(selector["address"], name):
        keys.append("address")
    keys += [key for key in ("parent", "usbPort") if name in selector.get(key, ())]
    return keys


def _named_devices(selector: Selector, host: Inventory) -> Iterator[tuple[str, Device]]:
    """Each name by which the selector matches, or may match, with the device that has that name."""
    for device in host.devices.values():
        if matches(selector, device) is False:
            continue
        if "address" in selector or "usbPort" in selector:
            yield device.id, device
        if pf := host.devices.get(device.parent or ""):
            names_of_pf = {pf.id, *map(str.lower, device.parent_interfaces)}
            for name in names_of_pf & selector.get("parent", frozenset()):
                yield name, pf
