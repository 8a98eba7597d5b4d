"""Answers `kubectl vfio history --serial` and `release --wait` from this node's whole history."""

from itertools import islice

from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.history import Entry, Filter
from deviceplugin.fleet import historypages
from deviceplugin.fleet.historypages import HistoryPage
from deviceplugin.fleet.requests import HistoryQuestion
from deviceplugin.store import history
from deviceplugin.store.directory import Store


def answer(store: Store, question: HistoryQuestion) -> HistoryPage:
    """The page of the history that the question asks for."""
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
