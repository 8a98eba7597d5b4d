"""Writes down what `serve` sees begin and end. It follows the states, so no pod waits for it."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.store import history as file
from deviceplugin.store.directory import Store
from deviceplugin.tasks import Latest

_MAX_UNWRITTEN = 4096
_RETRY_SECONDS = 5
_UNSEEN = "; it ended earlier, while the plugin was not running"


async def keep(store: Store, states: Latest[NodeState]) -> None:
    problems, unwritten = (
        ProblemLog("the history is written again"),
        deque[Entry](maxlen=_MAX_UNWRITTEN),
    )
    ongoing, seen = await in_thread(_ongoing, store), None
    while True:
        state = states.value
        if state.usage is not seen:
            for entry in _changes(ongoing, state, seen):
                if entry.until is None:
                    ongoing[entry.key] = entry
                else:
                    del ongoing[entry.key]
                    if seen is None and entry.uid:
                        entry = replace(entry, detail=entry.detail + _UNSEEN)
                unwritten.append(entry)
            seen = state.usage
        try:
            if unwritten:
                is_new = await in_thread(file.append, store, list(unwritten))
                unwritten.clear()
                unwritten.extend(ongoing.values() if is_new else ())  # or they would age out
                problems.report(None)
        except Refused as refusal:
            problems.report(refusal.reasons[0])
        await states.replaced(state, _RETRY_SECONDS if unwritten else None)


def _changes(
    ongoing: Mapping[tuple[str, ...], Entry], state: NodeState, seen: Usage | None
) -> list[Entry]:
    """The pods that are as they were are left out, so that a full node costs no more."""
    usage = state.usage
    if seen:
        same = set(map(id, seen.owners)).intersection(map(id, usage.owners))
        pods = {o.pod for o in (*seen.owners, *usage.owners) if id(o) not in same}
        pods |= {*seen.waiting, *usage.waiting}
        usage = replace(usage, owners=tuple(o for o in usage.owners if o.pod in pods))
        ongoing = {key: e for key, e in ongoing.items() if not e.uid or e.uid in pods}
    return list(history.changes(ongoing, usage, state.inventory, time.time()))


def _ongoing(store: Store) -> dict[tuple[str, ...], Entry]:
    with suppress(Refused):
        return {e.key: e for e in file.read(store)[0] if e.lasts and e.until is None}
    return {}
