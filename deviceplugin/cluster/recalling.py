"""Answers `kubectl vfio history --serial` and `release --wait` from this node's whole history."""

from collections.abc import Mapping
from itertools import islice

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.history import Entry, Filter
from deviceplugin.fleet import historypages
from deviceplugin.fleet.historypages import HistoryPage
from deviceplugin.fleet.requests import HistoryQuestion
from deviceplugin.host.io.threads import in_thread
from deviceplugin.store import history
from deviceplugin.store.directory import Store


async def answer(
    store: Store, questions: Mapping[str, HistoryQuestion], known: Mapping[str, HistoryPage]
) -> dict[str, HistoryPage]:
    """The answer to each question, under its key. A `known` one is not read again."""
    return {
        key: known[key] if key in known else await in_thread(_page, store, question)
        for key, question in questions.items()
    }


def _page(store: Store, question: HistoryQuestion) -> HistoryPage:
    of_serial = Filter(serial=question.serial)

    def is_asked_for(entry: Entry) -> bool:
        if question.request:
            return entry.receipt is not None and entry.receipt.request == question.request
        return bool(question.serial) and of_serial.is_about(entry)

    lines = islice(filter(is_asked_for, history.every_line(store)), question.skip, None)
    try:
        return historypages.first_page(lines, history.horizons(store))
    except Refused as refusal:
        return HistoryPage(error=str(refusal))
