"""The node's side of assignments: the requests about cards, and since when each has been idle."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import names, reasons
from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import HOST
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.fleet.requests import NodeRequest
from deviceplugin.look import assigning, facts
from deviceplugin.look.settings import Settings
from deviceplugin.plans.cardorders import CardAction, CardOrder


class IdleTimes:
    """Since when each card has been idle, as far as this process has seen."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def stamped(self, cards: Sequence[CardStatus]) -> tuple[CardStatus, ...]:
        """The cards' statuses, with `idle_since` filled in for those that are idle."""
        now = round(time.time(), 1)
        self._since = {card.id: self._since.get(card.id, now) for card in cards if card.idle}
        return tuple(replace(card, idle_since=self._since.get(card.id)) for card in cards)


def apply_together(settings: Settings, requests: Mapping[str, NodeRequest], by: str) -> None:
    """Carries out all of these requests, by card, or none. Raises Refused or ValueError."""
    now = facts.look(settings, as_served=True)
    host, orders = now.state.inventory, {}
    for card, request in requests.items():
        if request.expires and time.time() > request.expires:
            raise ValueError("it has expired; if it was made just now, this node's clock is wrong")
        if request.trial and not now.scan.preparing:
            raise ValueError(assignmentreasons.NOT_PREPARING.problem)
        # A request can outlast a reboot that has moved its card.
        moved = host.by_place.get(request.path or "")
        if request.path and not moved:
            raise Refused(reasons.changed_since(card))
        orders[moved.id if moved else card] = _order(request, by)
    assigning.carry_out(settings, now, orders)


def _order(request: NodeRequest, by: str) -> CardOrder:
    """The order that a request means. Raises ValueError if it is malformed."""
    if [bool(request.resource), request.host, request.clear, request.trial].count(True) != 1:
        raise ValueError("expected either `resource`, `host: true`, `clear: true` or `trial: true`")
    if request.pod and not request.resource:
        raise ValueError("a request for a pod has to name a `resource`")
    if request.clear or request.trial:
        return CardOrder(CardAction.CLEAR if request.clear else CardAction.TRY, by)
    resource = names.parse_resource_name(request.resource) if request.resource else HOST
    version = int(request.version) if request.version else None
    pod = names.printable(request.pod or "")
    return CardOrder(CardAction.ASSIGN, by, resource, pod, request.id, version)
