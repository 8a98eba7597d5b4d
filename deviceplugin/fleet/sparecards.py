"""Which of a node's idle cards to change, so that it has the devices that a workload needs.

The controller and `kubectl vfio fit` both ask this. They differ only in which cards they call
spare, and in how they count the free devices.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.assignments.records import AssignedBy
from deviceplugin.doctor.cardstatus import CardState, CardStatus

_SETTLED = CardState.READY, CardState.UNASSIGNED


class SpareCard(Struct, frozen=True):
    """A card that may be changed."""

    status: CardStatus
    gives: Mapping[str, int]
    """How many devices it would give each resource that it may be changed to."""


CardChanges = list[tuple[SpareCard, str]]
"""Cards, each with the resource that it is to be assigned to."""


def is_spare(card: CardStatus) -> bool:
    """Whether the card is idle and sound, and is not where a person wants it."""
    is_persons = card.assigned_by == AssignedBy.PERSON
    return card.state in _SETTLED and card.idle and not (card.reason or is_persons)


class NodeStock:
    """One node's free devices and spare cards, while workloads are placed on it one by one."""

    def __init__(
        self, free: Mapping[str, int], spare: Iterable[SpareCard], awaited: Iterable[str] = ()
    ) -> None:
        """`awaited` has the resources of which a pod has yet to be given its devices."""
        self.free = Counter(free)
        """Free devices by resource. A count is below zero if pods have Unhealthy devices."""
        self.spare = sorted(spare, key=_preference)
        self._awaited = set(awaited)

    def has(self, needs: Mapping[str, int]) -> bool:
        """Whether the free devices are enough."""
        return all(self.free[name] >= count for name, count in needs.items())

    def changes_for(self, needs: Mapping[str, int]) -> CardChanges | None:
        """The fewest cards to change so that all the needs are met. None if that cannot be done."""
        left = self.free.copy()
        left.subtract(needs)
        changes: CardChanges = []
        # Where cards differ, each goes to the resource that has the fewest others to choose from.
        for name in sorted(needs, key=lambda name: len(self._able_to_serve(name))):
            for card in sorted(
                self._able_to_serve(name), key=lambda c: len(c.gives.keys() & needs)
            ):
                if left[name] >= 0:
                    break
                is_chosen = any(card is chosen for chosen, _ in changes)
                if not is_chosen and self._can_do_without(card, left, needs):
                    _count_change(left, card, name)
                    changes.append((card, name))
            if left[name] < 0:
                return None
        return changes

    def take(self, needs: Mapping[str, int], changes: CardChanges) -> None:
        """Counts these changes as made, and these devices as given to a pod."""
        for card, name in changes:
            self.spare.remove(card)
            _count_change(self.free, card, name)
        self.free.subtract(needs)
        self._awaited.update(needs)

    def _able_to_serve(self, name: str) -> Sequence[SpareCard]:
        return [card for card in self.spare if name in card.gives]

    def _can_do_without(
        self, card: SpareCard, left: Counter[str], needs: Mapping[str, int]
    ) -> bool:
        """Whether the pods that have yet to get the card's resource have enough without it."""
        serves = card.status.resource
        if not serves or not (serves in needs or serves in self._awaited):
            return True
        return left[serves] >= card.status.devices


def _count_change(free: Counter[str], card: SpareCard, name: str) -> None:
    if card.status.resource:
        free[card.status.resource] -= card.status.devices
    free[name] += card.gives[name]


def _preference(card: SpareCard) -> tuple[bool, float, str]:
    """An unassigned card comes first, and then the one that has been idle longest."""
    status = card.status
    return status.resource is not None, status.idle_since or 0, status.id
