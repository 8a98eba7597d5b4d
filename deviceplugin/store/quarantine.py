"""Quarantines, which follow their devices from address to address.

The file keeps each quarantine under its device's address, since 0.2.0 goes by that alone. Beside it
is the device's identity, by which `followed` moves the quarantine when the address changes. If the
device is away and another has its address, the quarantine waits under a key that is no address.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons, identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.history import CLEAR, QUARANTINE
from deviceplugin.store import history, ledger
from deviceplugin.store import seen as seen_devices
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Ledger, Quarantine

_TICK_SECONDS = 0.001
"""The least time between two stored moments."""


def followed(stored: Quarantine, host: Inventory) -> Quarantine:
    """The quarantines under their devices' present addresses.

    A quarantine that 0.2.0 has set has no identity, and gets that of the device at its address.
    """
    new_keys: dict[str, str] = {}
    identities: dict[str, Identity] = {}
    for key in stored.devices:
        known = stored.identities.get(key)
        device = identity.find(known, host) if known else host.devices.get(key)
        if device and device.id not in identities:
            new_keys[key] = device.id
            known = known or identity.of(device, host)
            identities[device.id] = identity.renewed(known, device, host)
        elif known:
            new_keys[key] = _absent_key(key, known) if key in host.devices else key
            identities[new_keys[key]] = known
        else:
            new_keys[key] = key
    has_moved = any(old != new for old, new in new_keys.items())
    return replace(
        stored,
        devices={new_keys[key]: reason for key, reason in stored.devices.items()},
        authors={new_keys[key]: by for key, by in stored.authors.items() if key in new_keys},
        identities=identities,
        moves=stored.moves + 1 if has_moved else stored.moves,
    )


def _absent_key(address: str, known: Identity) -> str:
    """The key for a device that is away, and whose address is now another's."""
    return f"{address}@{known.place}@{known.serial or ''}"


def holds(current: Quarantine) -> list[Hold]:
    """A hold for each quarantine."""
    found = []
    for address, reason in current.devices.items():
        by, since = current.authors.get(address, (None, None))
        found.append(Hold(HoldKind.QUARANTINE, address, reason, by, since))
    return found


def keep_up(store: Store, stored: Quarantine, host: Inventory) -> None:
    """Stores the present addresses and identities of the quarantined devices, if they are new."""
    if followed(stored, host) != stored:
        with suppress(Refused):  # they are followed anew at each look
            store.edit(Quarantine, lambda latest: followed(latest, host))


def impose(store: Store, host: Inventory, addresses: Sequence[str], reason: str, by: str) -> None:
    """Quarantines these devices, and writes that into the history. Raises Refused.

    A device that we have seen need not be there. Its quarantine then waits for its return.
    """
    absent = seen_devices.recall(store, host, addresses)
    # Where only the address is known, `followed` goes by that, as for a quarantine of 0.2.0.
    identified = {address: known for address, known in absent.items() if known.model}

    def imposed(stored: Quarantine) -> Quarantine:
        current = followed(stored, host)
        _check_known(addresses, current, host, absent)
        author = by, _next_moment(current)
        devices = {**current.devices, **dict.fromkeys(addresses, reason)}
        authors = {**current.authors, **dict.fromkeys(addresses, author)}
        identities = {**identified, **current.identities}
        # Following them once more gives the present devices' quarantines their identities.
        changed = replace(current, devices=devices, authors=authors, identities=identities)
        return followed(changed, host)

    store.edit(Quarantine, imposed)
    history.note(store, host, QUARANTINE, addresses, by, reason, absent=absent)


def lift(
    store: Store, host: Inventory, addresses: Sequence[str], by: str, seen: float | None = None
) -> dict[str, set[HoldKind]]:
    """Puts these devices back into service, and writes that into the history. Raises Refused.

    If `seen` is given, it refuses to lift a quarantine that was set after that moment. Returns the
    kinds of hold that each device had of its own. One that had none gets no entry in the history.
    """
    absent = seen_devices.recall(store, host, addresses)
    faults = (ledger.read_either(store) or Ledger()).faults
    had = {i: {HoldKind.FAULT} if i in faults else set() for i in addresses}

    def cleared(stored: Quarantine) -> Quarantine:
        current = followed(stored, host)
        _check_known(addresses, current, host, absent)
        for address in addresses:
            _, imposed_at = current.authors.get(address, ("", 0))
            if seen is not None and imposed_at > seen:
                raise Refused(reasons.changed_since(address))
            if address in current.devices:
                had[address].add(HoldKind.QUARANTINE)
            current = _with_cleared(current, host, address)
        return current

    store.edit(Quarantine, cleared)
    history.note(store, host, CLEAR, [i for i in addresses if had[i]], by, absent=absent)
    return had


def _with_cleared(current: Quarantine, host: Inventory, address: str) -> Quarantine:
    """The quarantines after the device at this address has been declared sound."""
    devices = dict(current.devices)
    authors = dict(current.authors)
    identities = dict(current.identities)
    reason = devices.pop(address, "")
    author = authors.pop(address, None)
    known = identities.pop(address, None)
    if known and _has_been_replaced(known, address, host):
        # Only the successor is declared sound. The old device stays out of service wherever it
        # turns up. Of its place only the function is kept, so that just its serial can find it.
        key = _absent_key(address, known)
        devices[key] = reason
        identities[key] = replace(known, place=f".{known.function}")
        if author:
            authors[key] = author
    return Quarantine(
        devices=devices,
        cleared={**current.cleared, address: _next_moment(current)},
        authors=authors,
        identities=identities,
        moves=current.moves,
    )


def _has_been_replaced(known: Identity, address: str, host: Inventory) -> bool:
    """Whether another device is at the address of one that we would know again by its serial."""
    device = host.devices.get(address)
    if not (known.serial and device):
        return False
    return not identity.passes_for(known, identity.of(device, host))


def _check_known(
    addresses: Sequence[str], current: Quarantine, host: Inventory, absent: Collection[str]
) -> None:
    """Raises Refused if an address has no device, never had one, and has no quarantine."""
    known = {*current.devices, *host.devices, *absent}
    unknown = [address for address in addresses if address not in known]
    if unknown:
        raise Refused(*map(devicereasons.no_such_device, unknown))


def _next_moment(current: Quarantine) -> float:
    """The time now, but later than every stored time even if the clock was set back."""
    earlier = (*current.cleared.values(), *(since for _, since in current.authors.values()))
    return max(time.time(), max(earlier, default=0) + _TICK_SECONDS)
