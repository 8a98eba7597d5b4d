"""Writes into the history the ownerships, holds and absences that `serve` sees begin and end.

It follows the published states in a task of its own, so no pod waits for the disk. The same
task notes which device is at each address, since an absent device can no longer be asked.
"""

import time
from collections import deque
from collections.abc import Collection, Mapping
from itertools import chain

from msgspec.structs import replace

from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.state import absences, history
from deviceplugin.core.state.history import Entry, SpanKey
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.node.reports.seen import SeenKeeper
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
    state = states.value
    ongoing, away = await in_thread(_read_ongoing, store)
    seen = await in_thread(SeenKeeper, store)
    last: NodeState | None = None
    while True:
        last_usage = last.usage if last else None
        if state.usage is not last_usage:
            unwritten.extend(_advance(ongoing, _changes(ongoing, state, last_usage), not last))
        # A device cannot go with no change of the hardware, and a full node is slow to go through.
        if away or not last or state.inventory is not last.inventory:
            changes = list(absences.changes(away, state, seen.devices, time.time()))
            unwritten.extend(_advance(away, changes, not last))
        last = state
        if unwritten:
            problems.report(await _write(store, unwritten, ongoing.values(), away.values()))
        await seen.keep_up(state)
        await states.replaced(state, within=_RETRY_SECONDS if unwritten else None)
        state = states.value


async def _write(
    store: Store, unwritten: deque[Entry], *ongoing: Collection[Entry]
) -> Reason | None:
    """Writes entries and takes them out of `unwritten`. Returns why some are left, if they are."""
    problem = None
    for file in set(map(history_file.file_of, unwritten)):
        due = [entry for entry in unwritten if history_file.file_of(entry) is file]
        try:
            is_rotated = await in_thread(history_file.append, store, file, due)
        except Refused as refusal:
            problem = refusal.reasons[0]
            continue
        left = [entry for entry in unwritten if history_file.file_of(entry) is not file]
        if is_rotated:  # the spans that go on are written again, or they would go with the old file
            left += (entry for entry in chain(*ongoing) if history_file.file_of(entry) is file)
        unwritten.clear()
        unwritten.extend(left)
    return problem


def _advance(ongoing: dict[SpanKey, Entry], changes: list[Entry], is_first: bool) -> list[Entry]:
    """Applies the changes to `ongoing`, and returns the entries that have to be written.

    `is_first` says that they come from the first state of this process.
    """
    entries = []
    for entry in changes:
        if entry.until is None:
            ongoing[entry.key] = entry
        else:
            del ongoing[entry.key]
            if is_first and (entry.uid or entry.event in absences.EVENTS):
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


def _read_ongoing(store: Store) -> tuple[dict[SpanKey, Entry], dict[SpanKey, Entry]]:
    """The ownerships and holds that an earlier process has left open, and then the absences.

    Both are empty if the history cannot be read.
    """
    try:
        ongoing = history.still_ongoing(history_file.every_line(store))
    except Refused:
        return {}, {}
    return (
        {entry.key: entry for entry in ongoing if entry.event not in absences.EVENTS},
        {entry.key: entry for entry in ongoing if entry.event in absences.EVENTS},
    )
