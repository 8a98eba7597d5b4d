"""Writes into the history the ownerships and holds that `serve` sees begin and end.

It follows the published states in a task of its own, so no pod waits for the disk.
"""

import time
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry, SpanKey
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.store import history as history_file
from deviceplugin.store.directory import Store
from deviceplugin.tasks import Latest

_MAX_UNWRITTEN = 4096
"""While the file cannot be written, this many entries wait for it. The oldest are dropped."""
_RETRY_SECONDS = 5
_ENDED_UNSEEN = "; it ended earlier, while the plugin was not running"


async def keep(store: Store, states: Latest[NodeState]) -> None:
    """Keeps the history up to date, until it is cancelled."""
    problems = ProblemLog("the history is written again")
    unwritten = deque[Entry](maxlen=_MAX_UNWRITTEN)
    ongoing = await in_thread(_read_ongoing, store)
    last_usage: Usage | None = None
    while True:
        state = states.value
        if state.usage is not last_usage:
            unwritten.extend(_advance(ongoing, state, last_usage))
            last_usage = state.usage
        if unwritten:
            try:
                is_rotated = await in_thread(history_file.append, store, list(unwritten))
            except Refused as refusal:
                problems.report(refusal.reasons[0])
            else:
                unwritten.clear()
                if is_rotated:
                    # The spans that go on are written again, or they would go with the old file.
                    unwritten.extend(ongoing.values())
                problems.report(None)
        await states.replaced(state, within=_RETRY_SECONDS if unwritten else None)


def _advance(
    ongoing: dict[SpanKey, Entry], state: NodeState, last_usage: Usage | None
) -> list[Entry]:
    """Brings `ongoing` up to this state, and returns the entries that have to be written.

    `last_usage` is None for the first state of this process.
    """
    entries = []
    for entry in _changes(ongoing, state, last_usage):
        if entry.until is None:
            ongoing[entry.key] = entry
        else:
            del ongoing[entry.key]
            if last_usage is None and entry.uid:
                entry = replace(entry, detail=entry.detail + _ENDED_UNSEEN)
        entries.append(entry)
    return entries


def _changes(
    ongoing: Mapping[SpanKey, Entry], state: NodeState, last_usage: Usage | None
) -> list[Entry]:
    """What has begun or ended. Unchanged pods are left out, so that a full node costs no more."""
    usage = state.usage
    if last_usage:
        pods = _possibly_changed_pods(last_usage, usage)
        usage = replace(usage, owners=tuple(owner for owner in usage.owners if owner.pod in pods))
        ongoing = {
            key: entry for key, entry in ongoing.items() if not entry.uid or entry.uid in pods
        }
    return list(history.changes(ongoing, usage, state.inventory, time.time()))


def _possibly_changed_pods(before: Usage, after: Usage) -> set[str]:
    """The UIDs of the pods whose ownership may have begun, ended or changed."""
    # An owner is frozen, so one that is the very same object in both has not changed.
    unchanged = set(map(id, before.owners)).intersection(map(id, after.owners))
    pods = {owner.pod for owner in (*before.owners, *after.owners) if id(owner) not in unchanged}
    return pods | {*before.waiting, *after.waiting}


def _read_ongoing(store: Store) -> dict[SpanKey, Entry]:
    """The spans that an earlier process has left open. Empty if the history cannot be read."""
    try:
        entries, _ = history_file.read(store)
    except Refused:
        return {}
    return {entry.key: entry for entry in entries if entry.is_ongoing}
