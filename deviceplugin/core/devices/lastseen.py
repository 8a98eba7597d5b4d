"""Which device was last seen at each address, so that one which has vanished can still be named.

An address stands for the device that is there now. While there is none, it stands for the last one
that we saw there, unless that has turned up elsewhere.
"""

from collections.abc import Collection, Mapping

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory

LastSeen = Mapping[str, Identity]
"""The identity of the device that last had each ID. Absent ones come first, in order of leaving."""

_MAX_ABSENT = 1024
"""Other tools make mediated devices anew under other UUIDs, so the absent ones would pile up."""


def absent(seen: LastSeen, host: Inventory) -> dict[str, Identity]:
    """The seen devices that the host does not have now, at their old address or at another."""
    return {
        device_id: known
        for device_id, known in seen.items()
        if device_id not in host.devices and not identity.find(known, host)
    }


def updated(seen: LastSeen, host: Inventory, of_interest: Collection[str]) -> LastSeen:
    """What is known after a look at this host. Only the devices `of_interest` are added."""
    found = dict(list(absent(seen, host).items())[-_MAX_ABSENT:])
    for device in host.devices.values():
        known = seen.get(device.id)
        if known and (device.problem or identity.passes_for(known, identity.of(device, host))):
            found[device.id] = identity.renewed(known, device, host)
        elif device.id in of_interest and device.is_described:
            found[device.id] = identity.of(device, host)
    return found
