"""Passes each erase's receipt on from the history, so that it outlives the node.

An erase is done by `prepare --watch` or by a person's command, and neither has a token for the API
server. What a command prints is in no log, either. So `serve` follows the history, and remembers
how far it has come. It then also tells of the erases that were done while it was not running.
"""

import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.history import FAILED_ERASE, Entry
from deviceplugin.doctor import describe
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.host.io.threads import in_thread
from deviceplugin.store import history
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import HistoryPosition, ToldReceipts
from deviceplugin.tasks import Latest

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


async def follow(store: Store, grown: Latest[object], reader: str) -> AsyncGenerator[Entry, None]:
    """Yields the entry of each erase that this reader has not had yet.

    `grown` is replaced when the history has grown. A reader that stops in the middle of a batch
    gets that batch again, so a receipt may come twice.
    """
    told = await in_thread(store.load_or_empty, ToldReceipts)
    position = told.positions.get(reader, HistoryPosition())
    while True:
        seen = grown.value
        with suppress(Refused, CannotLook):  # the keeper of the history tells what is wrong
            entries, position = await in_thread(history.receipts_after, store, position)
            for entry in entries:
                yield entry
            if entries:
                await in_thread(_remember, store, reader, position)
        await grown.replaced(seen, within=_RETRY_SECONDS)


def _remember(store: Store, reader: str, position: HistoryPosition) -> None:
    def moved(told: ToldReceipts) -> ToldReceipts:
        return ToldReceipts({**told.positions, reader: position})

    store.edit(ToldReceipts, moved, by_serve=True)


async def log_each(store: Store, grown: Latest[object], node_name: str) -> None:
    """Writes one line of the log for each erase, until it is cancelled."""
    async for entry in follow(store, grown, "log"):
        level = logging.WARNING if entry.event == FAILED_ERASE else logging.INFO
        receipt = {"node": node_name, **describe.receipt(entry)}
        log.log(level, "receipt of an erase", extra={"device": entry.device, "receipt": receipt})
