"""The history's spans about devices that have left the bus. There are two events:

- `gone` lasts from when an offered or owned device vanishes until it is back.
- `lost` is about the pod that had it, and lasts until that pod ends: a VM does not get a device
  back. A quick replug may show only as this.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.lastseen import LastSeen
from deviceplugin.core.state.history import GONE, LOST, Entry, SpanKey, entry_about
from deviceplugin.core.state.nodestate import NodeState

EVENTS = GONE, LOST
_GONE_DETAIL = "has vanished from the host"


def changes(
    ongoing: Mapping[SpanKey, Entry], state: NodeState, seen: LastSeen, now: float
) -> Iterator[Entry]:
    """The entries for the absences that have begun or ended, compared with the `ongoing` ones."""
    current = {entry.key: entry for entry in _current(state, seen, now)}
    for key, entry in ongoing.items():
        if key not in current and not _is_still_away(entry, state):
            yield replace(entry, until=now)
    for key, entry in current.items():
        if key not in ongoing:
            yield entry


def _current(state: NodeState, seen: LastSeen, now: float) -> Iterator[Entry]:
    """An entry for each absence that the state shows, as if it began now."""
    host = state.inventory
    vanished = state.vanished()
    # A pool still has each vanished device as it last was.
    drives = {i for i, name in vanished.items() if state.pools[name].offers[i].device.is_storage}

    def span(event: str, device_id: str, **fields: str) -> Entry:
        entry = entry_about(event, device_id, host, now, lasts=True, **fields)
        known = seen.get(device_id, entry.identity)
        return replace(entry, identity=known, is_drive=entry.is_drive or device_id in drives)

    for device_id in vanished:
        yield span(GONE, device_id, detail=_GONE_DETAIL)
    for device_id, owner, reason in state.losses():
        if device_id not in host.devices:
            yield span(GONE, device_id, detail=_GONE_DETAIL)
        who = {"pod": owner.name or "", "uid": owner.pod, "namespace": owner.namespace or ""}
        yield span(LOST, device_id, detail=reason.problem, **who)


def _is_still_away(entry: Entry, state: NodeState) -> bool:
    """Whether a card is gone although no pool lists it, as after a restart of `serve`."""
    if entry.event != GONE or _is_share(entry.identity):
        return False
    host = state.inventory
    return entry.device not in host.devices and not identity.find(entry.identity, host)


def _is_share(known: Identity) -> bool:
    """Whether this is a VF or an mdev. Those are removed for good every day."""
    return known.is_vf or names.UUID.fullmatch(known.place) is not None
