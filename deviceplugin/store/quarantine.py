"""Quarantines, which follow their devices from address to address."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons, identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.reasons import Refused
from deviceplugin.store import history
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Quarantine


def followed(stored: Quarantine, host: Inventory) -> Quarantine:
    """Under the devices' present addresses. One of 0.2.0 gets its identity at first sight."""
    keys, identities = {}, {}
    for key in stored.devices:
        known = stored.identities.get(key)
        device = identity.find(known, host) if known else host.devices.get(key)
        if device and device.id not in identities:
            keys[key] = device.id
            known = known or identity.of(device, host)
            identities[device.id] = identity.renewed(known, device, host)
        elif known:
            keys[key] = _aside(key, known) if key in host.devices else key
            identities[keys[key]] = known
        else:
            keys[key] = key
    return replace(
        stored,
        devices={keys[key]: reason for key, reason in stored.devices.items()},
        authors={keys[key]: by for key, by in stored.authors.items() if key in keys},
        identities=identities,
        moves=stored.moves + any(old != new for old, new in keys.items()),
    )


def _aside(address: str, known: identity.Identity) -> str:
    """The key for a device that is away, and whose address is now another's."""
    return f"{address}@{known.place}@{known.serial or ''}"


def holds(current: Quarantine) -> list[Hold]:
    return [
        Hold(HoldKind.QUARANTINE, i, why, *current.authors.get(i, ()))
        for i, why in current.devices.items()
    ]


def keep_up(store: Store, stored: Quarantine, host: Inventory) -> None:
    if followed(stored, host) != stored:
        with suppress(Refused):  # they are followed anew at each look
            store.edit(Quarantine, lambda latest: followed(latest, host))


def impose(store: Store, host: Inventory, addresses: Sequence[str], reason: str, by: str) -> None:
    def imposed(stored: Quarantine) -> Quarantine:
        current = _knowing(stored, host, addresses)
        devices = {**current.devices, **dict.fromkeys(addresses, reason)}
        authors = {**current.authors, **dict.fromkeys(addresses, (by, _now(current)))}
        return followed(replace(current, devices=devices, authors=authors), host)

    store.edit(Quarantine, imposed)
    history.note(store, host, "quarantine", addresses, by, reason)


def lift(
    store: Store, host: Inventory, addresses: Sequence[str], by: str, seen: float | None = None
) -> None:
    """With `seen`, it refuses to lift one that was set after that."""

    def cleared(stored: Quarantine) -> Quarantine:
        current = _knowing(stored, host, addresses)
        for address in addresses:
            if seen is not None and current.authors.get(address, ("", 0))[1] > seen:
                raise Refused(reasons.changed_since(address))
            current = _without(current, host, address)
        return current

    store.edit(Quarantine, cleared)
    history.note(store, host, "clear", addresses, by)


def _without(current: Quarantine, host: Inventory, address: str) -> Quarantine:
    devices, authors, known = {**current.devices}, {**current.authors}, {**current.identities}
    reason, by, was = devices.pop(address, ""), authors.pop(address, None), known.pop(address, None)
    now = host.devices.get(address)
    if was and was.serial and now and not identity.passes_for(was, identity.of(now, host)):
        # Only its successor is declared sound. It stays out of service wherever it turns up.
        key = _aside(address, was)
        devices[key], known[key] = reason, replace(was, place=f".{was.function}")
        authors |= {key: by} if by else {}
    times = {**current.cleared, address: _now(current)}
    return Quarantine(devices, times, authors, known, current.moves)


def _knowing(stored: Quarantine, host: Inventory, addresses: Sequence[str]) -> Quarantine:
    current = followed(stored, host)
    if unknown := [i for i in addresses if i not in current.devices and i not in host.devices]:
        raise Refused(*map(devicereasons.no_such_device, unknown))
    return current


def _now(current: Quarantine) -> float:
    """Later than all before it, even if the clock was set back."""
    earlier = (*current.cleared.values(), *(since for _, since in current.authors.values()))
    return max(time.time(), max(earlier, default=0) + 0.001)
