"""Carries out orders about cards, given on the node or through the cluster.

An order changes no hardware. It only stores a record, which `prepare` then follows.
"""

import time
from collections.abc import Mapping

from deviceplugin.core import reasons
from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.goals import Records
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.history import ASSIGN
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.look.settings import Settings
from deviceplugin.plans import cardorders
from deviceplugin.plans.cardorders import CardAction, CardOrder
from deviceplugin.store import assignments, history


def carry_out(settings: Settings, now: HostFacts, ordered: Mapping[str, CardOrder]) -> Records:
    """Carries out all of these orders, by device ID, or none. Returns the cards' new records.

    Raises Refused. That is an OutdatedLook if a record has changed since `now`.
    """
    if now.scan.holds_unknown:
        raise Refused(now.scan.holds_unknown)
    host, moment = now.state.inventory, time.time()
    orders = {cardorders.card_meant(device_id, now): order for device_id, order in ordered.items()}
    changed = {
        card.id: cardorders.carried_out(order, card, now, moment) for card, order in orders.items()
    }

    def unless_outdated(latest: Records) -> Records:
        for card_id in changed:
            seen, stored = now.notes(card_id).assignment, latest.get(card_id)
            as_seen = (seen.version, seen.stage) if seen else None
            # A record that was only found since has no version yet, and says what the look did.
            if stored and stored.version and (stored.version, stored.stage) != as_seen:
                raise OutdatedLook(reasons.changed_since(card_id))
        return changed

    assignments.edit(settings.store, host, unless_outdated)
    for card, order in orders.items():
        history.note(settings.store, host, ASSIGN, [card.id], order.by, _detail(order))
    return changed


def _detail(order: CardOrder) -> str:
    """What the history says of an order."""
    if order.action is CardAction.TRY:
        return "to try each of its uses"
    if order.action is CardAction.CLEAR:
        return "cleared"
    for_pod = f", for the pod {order.pod}" if order.pod else ""
    return f"to {assignmentreasons.in_words(order.resource)}{for_pod}"
