"""One node's room, free devices and spare cards, as the decision counts them.

A device is free as the scheduler would count it: Healthy, and not yet promised to a pod that is
bound to the node, or to a claim. A card that is being changed counts with the devices that its
trial gave, so that no pod gets a second card while it waits for its first.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache

from msgspec import Struct

from deviceplugin.controller.objects import BoundPod, NodeSummary, Quantities
from deviceplugin.core.assignments.progress import MAX_RECENT
from deviceplugin.core.names import device_class
from deviceplugin.core.selection.resources import Api
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.fleet.nodereport import ResourceReport
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.sparecards import CardChanges, NodeStock, SpareCard, is_spare
from deviceplugin.fleet.trials import Trials

HOUR = 3600
RESERVED_SECONDS = 120
"""The time for which a card is kept for the waiting pod that it was assigned for."""
REST_SECONDS = 5
"""How long a card has to be idle before its devices are withdrawn.

When a VM restarts, its new pod comes within moments, and the scheduler would send it to them.
"""
_REFUSED_SECONDS = 30
"""How long to leave a card alone whose node has refused a request, without a change to show why."""

Needs = Mapping[str, int]
"""How many devices a pod needs, by the name of a resource with `onDemand`."""


class Surroundings(Struct, frozen=True):
    """What all nodes are judged by in one decision."""

    now: float
    trials: Trials
    unserved_pods: Set[str]
    """The UIDs of the pods that exist, and do not run yet."""


class PodAsks(Struct, frozen=True):
    """What a pod asks for, by its requests and by its claims."""

    of_cards: Quantities
    """The devices under the names and DeviceClasses that are served on demand."""
    room: Quantities
    """All else that it takes of a node."""
    pinned_to: Set[str] = frozenset()
    """The node on which a claim of the pod has its devices already, if there is one."""


class NodePlan:
    """A node that can take pods, and what the decision has placed on it so far."""

    def __init__(
        self,
        reported: Reported,
        node: NodeSummary,
        pods: Sequence[BoundPod],
        claimed: Set[str],
        around: Surroundings,
    ) -> None:
        """`claimed` has the IDs of the node's devices that are allocated to claims."""
        self.name = reported.node
        self.reported = reported
        self._around = around
        self.served = by_names_in_pods(reported.report.resources)
        self._on_demand = {name: each.name for name, each in self.served.items() if each.on_demand}

        self.changing: set[str] = set()
        """The resources for which a card is being changed, or is about to be."""
        self.changing_models: set[str] = set()
        self.spare_at = math.inf
        """When the next card becomes spare, if nothing happens but that time passes."""
        self.last_change = max((_last_change(card) for card in reported.cards), default=0)

        self._room = Counter(node.allocatable)
        free, spare = self._count_cards(claimed)
        awaited = set()
        for pod in pods:
            for name, amount in pod.requests.items():
                self._room[name] -= amount
                resource = self.served.get(name)
                if resource and resource.on_demand and resource.api != Api.DRA:
                    free[name] -= amount
                    if not pod.is_running:
                        awaited.add(name)
        for name, resource in self.served.items():
            if resource.api == Api.DRA and not resource.on_demand:
                self._room[name] = resource.free  # which no Node's `allocatable` has
        self.stock = NodeStock(free, spare, awaited)

    def _count_cards(self, claimed: Set[str]) -> tuple[Counter[str], list[SpareCard]]:
        """The devices that the cards give or are about to, and the cards that may be changed."""
        around = self._around
        requests = self.reported.unanswered_assignments()
        free: Counter[str] = Counter()
        spare = []
        for card in self.reported.cards:
            request = requests.get(card.id)
            if request and (request.expires or math.inf) > around.now:
                self._count_change(card, request.resource, free)
            elif card.is_about_to_serve:
                self._count_change(card, card.resource, free)
            else:
                its_claimed = [i for i in card.dra_devices if i in claimed]
                if card.resource:
                    free[card.resource] += card.devices - len(its_claimed)
                if is_spare(card) and not its_claimed and (gives := _gives(card, around.trials)):
                    spare_at = self._spare_from(card)
                    if spare_at <= around.now:
                        spare.append(SpareCard(card, gives))
                    else:
                        self.spare_at = min(self.spare_at, spare_at)
        return free, spare

    def _count_change(self, card: CardStatus, resource: str | None, free: Counter[str]) -> None:
        self.changing_models.add(card.model)
        if use := card.use_for(resource):
            self.changing.add(use.resource)
            free[use.resource] += self._around.trials.devices(card.model, use.use)

    def _spare_from(self, card: CardStatus) -> float:
        """From when on an idle card may be changed."""
        moments = [0.0]
        if card.resource:
            moments.append((card.idle_since or 0) + REST_SECONDS)
        if card.pod_uid in self._around.unserved_pods:
            moments.append((card.since or 0) + RESERVED_SECONDS)
        if len(card.recent) >= MAX_RECENT:  # a tenant can cause changes at will, by making pods
            moments.append(card.recent[-MAX_RECENT].since + HOUR)
        request, answer = (
            self.reported.spec.assign.get(card.id),
            self.reported.report.assign.get(card.id),
        )
        if request and answer and answer.id == request.id and answer.error:
            moments.append((request.at or 0) + _REFUSED_SECONDS)
        return max(moments)

    def free(self, name: str) -> int:
        """How many devices of cards are free under the name of a resource or a DeviceClass."""
        return self.stock.free[self._on_demand[name]] if name in self._on_demand else 0

    def needs(self, asks: PodAsks) -> Needs:
        """The devices that the pod asks of cards, under the names of this node's resources."""
        needs: Counter[str] = Counter()
        for name, count in asks.of_cards.items():
            needs[self._on_demand[name]] += count
        return needs

    def has_room(self, asks: PodAsks) -> bool:
        """Whether the node has all that the pod asks for beside its cards."""
        for name, amount in asks.room.items():  # noqa: SIM110 - `all` takes three times as long
            if self._room[name] < amount:
                return False
        return True

    def place(self, asks: PodAsks, changes: CardChanges) -> None:
        """Counts the pod as running here, after these changes."""
        self._room.subtract(asks.room)
        self.stock.take(self.needs(asks), changes)
        self.changing.update(name for _, name in changes)


def _last_change(card: CardStatus) -> float:
    return max(card.since or 0, card.idle_since or 0)


def _gives(card: CardStatus, trials: Trials) -> dict[str, int]:
    """How many devices the card would give each other resource, if it may be changed for that."""
    return {
        use.resource: trials.devices(card.model, use.use)
        for use in card.uses
        if use.resource != card.resource and not trials.hindrance(card, use)
    }


def by_names_in_pods(resources: Iterable[ResourceReport]) -> dict[str, ResourceReport]:
    """Each resource under all the names by which a pod can ask for it."""
    return {
        name: resource
        for resource in resources
        for name in _names_in_pods(resource.name, resource.api, resource.extended)
    }


@lru_cache(maxsize=4096)
def _names_in_pods(name: str, api: str, is_extended: bool) -> tuple[str, ...]:
    """The names by which a pod asks for a resource: in its limits, or as a claim's DeviceClass."""
    if api != Api.DRA:
        return (name,)
    classes = device_class(name), device_class(name, unretained=True)
    return (*classes, name) if is_extended else classes
