"""A seeded week of VMs against the controller's pure decision, on a virtual clock.

The scheduler and the nodes are played here. The scheduler places the oldest VM that fits, on the
node with the fewest VMs, and kubelet fills one card before it begins the next.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from deviceplugin.controller import objects
from deviceplugin.controller.decision import Decision, decide
from deviceplugin.controller.nodes import HOUR, RESERVED_SECONDS
from deviceplugin.core.assignments.progress import MAX_RECENT
from deviceplugin.core.assignments.records import AssignedBy, RecentChoice, Tried
from deviceplugin.doctor.cardstatus import CardState, CardStatus, PossibleUse
from deviceplugin.fleet.nodereport import NodeReport, ResourceReport
from deviceplugin.fleet.reported import Reported

DAY = 24 * HOUR
SIZES = {"a.io/4q": 12, "a.io/8q": 6, "a.io/12q": 4, "a.io/24q": 2, "a.io/48q": 1, "a.io/whole": 1}
"""How many devices a card of 48 GB gives each resource."""
_UNTRIED = "a.io/2q"
"""A further resource of each card, which nobody has tried."""
_MODEL = "10de:26b9"
_NODES, _CARDS_PER_NODE = 10, 8
_LOAD = 0.85
"""The share of all cards that the VMs would fill, if they could be packed without a gap."""
_MEAN_LIFE = 6 * HOUR
_PATIENCE = HOUR / 2
"""A VM that has waited for this long gives up, and counts as not served."""
_CHANGE_SECONDS = 30
_TICK_SECONDS = 15

_USES = tuple(PossibleUse(name, name) for name in (*SIZES, _UNTRIED))
_RESOURCES = tuple(ResourceReport(name=use.resource, on_demand=True) for use in _USES)
_TRIALS = tuple(Tried(_MODEL, name, at=1, devices=count) for name, count in SIZES.items())
_NODE = objects.NodeSummary(labels={}, allocatable={})


class Vm(NamedTuple):
    """One request. The first field orders them by age."""

    arrives: float
    uid: str
    resource: str
    lives: float


@dataclass
class _Card:
    node: str
    id: str
    resource: str | None = None
    is_changing: bool = False
    vms: set[Vm] = field(default_factory=set)
    idle_since: float = 0
    recent: tuple[RecentChoice, ...] = ()

    @property
    def devices(self) -> int:
        return 0 if self.is_changing else SIZES.get(self.resource or "", 0)

    def status(self) -> CardStatus:
        settled = CardState.READY if self.resource else CardState.UNASSIGNED
        last = self.recent[-1] if self.recent else None
        return CardStatus(
            self.id,
            _MODEL,
            CardState.CHANGING if self.is_changing else settled,
            resource=self.resource,
            use=self.resource,
            devices=self.devices,
            idle=not self.vms,
            idle_since=None if self.vms else self.idle_since,
            assigned_by=AssignedBy.CONTROLLER if last else AssignedBy.NOBODY,
            since=last.since if last else None,
            pod_uid=last.pod if last else None,
            uses=_USES,
            recent=self.recent,
        )


class Simulation:
    """Ten nodes of eight cards, none of which is assigned at first."""

    def __init__(self, vms: Sequence[Vm]) -> None:
        self.cards = [
            _Card(f"node-{node}", f"card-{card}")
            for node in range(_NODES)
            for card in range(_CARDS_PER_NODE)
        ]
        self.served = 0
        self.changes: Counter[str] = Counter()
        """How many cards were assigned to each resource."""
        self.left_waiting: set[Vm] = set()
        """The VMs that have waited beside an idle card, with no change under way."""
        self._now = 0.0
        self._waiting: set[Vm] = set()
        self._numbers = itertools.count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        for vm in vms:
            self._at(vm.arrives, partial(self._waiting.add, vm))
            self._at(vm.arrives + _PATIENCE, partial(self._waiting.discard, vm))

    def run(self) -> "Simulation":
        next_decision = math.inf
        while self._events:
            self._now = min(self._events[0][0], next_decision)
            while self._events and self._events[0][0] <= self._now:
                heapq.heappop(self._events)[2]()
            self._schedule()
            next_decision = math.inf
            if self._waiting:
                decision = decide(self._view(), self._now)
                self._carry_out(decision)
                self._note_needless_waits()
                next_decision = min(decision.holds_until, self._now + _TICK_SECONDS)
        return self

    def _at(self, moment: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._numbers), happen))

    def _schedule(self) -> None:
        for vm in sorted(self._waiting):
            with_room = [
                c for c in self.cards if c.resource == vm.resource and len(c.vms) < c.devices
            ]
            if not with_room:
                continue
            on_node = Counter(card.node for card in self.cards for _ in card.vms)
            card = min(with_room, key=lambda c: (on_node[c.node], c.node, -len(c.vms)))
            card.vms.add(vm)
            self._waiting.remove(vm)
            self.served += 1
            self._at(self._now + vm.lives, partial(self._end, vm, card))

    def _end(self, vm: Vm, card: _Card) -> None:
        card.vms.remove(vm)
        card.idle_since = self._now

    def _view(self) -> objects.ClusterView:
        pods: dict[str, objects.BoundPod | objects.PendingPod] = {}
        for vm in self._waiting:
            pods[vm.uid] = objects.PendingPod(vm.uid, "", vm.uid, {vm.resource: 1}, vm.arrives)
        reports = {}
        for node, grouped in itertools.groupby(self.cards, key=lambda card: card.node):
            cards = list(grouped)
            pods[node] = objects.BoundPod(node, node, {}, is_ready_plugin=True)
            for vm in (vm for card in cards for vm in card.vms):
                pods[vm.uid] = objects.BoundPod(vm.uid, node, {vm.resource: 1})
            statuses = tuple(card.status() for card in cards)
            report = NodeReport(pod=node, resources=_RESOURCES, cards=statuses, trials=_TRIALS)
            reports[node] = objects.VfioNodeSummary(Reported(node, report))
        return objects.ClusterView(pods, {}, dict.fromkeys(reports, _NODE), reports)

    def _carry_out(self, decision: Decision) -> None:
        by_name = {(card.node, card.id): card for card in self.cards}
        for assignment in decision.assignments:
            choice = RecentChoice(self._now, assignment.pod.uid, str(next(self._numbers)))
            for status, resource in assignment.cards:
                card = by_name[assignment.node, status.id]
                if card.vms:
                    raise RuntimeError(f"{card} was assigned while it is in use")
                card.resource, card.is_changing = resource, True
                card.recent = (*card.recent, choice)[-MAX_RECENT:]
                self.changes[resource] += 1
                self._at(self._now + _CHANGE_SECONDS, partial(setattr, card, "is_changing", False))

    def _note_needless_waits(self) -> None:
        long_ago = self._now - RESERVED_SECONDS
        is_settled = not any(card.is_changing for card in self.cards)
        if is_settled and any(not c.vms and c.idle_since < long_ago for c in self.cards):
            self.left_waiting.update(vm for vm in self._waiting if vm.resource in SIZES)


def requests(seed: int, days: int) -> list[Vm]:
    """The VMs that arrive. Each day has its own shares of the cards for the sizes."""
    chance = random.Random(seed)
    vms: list[Vm] = []
    for day in range(days):
        weights = {name: chance.expovariate(1) for name in SIZES}
        for name, weight in weights.items():
            cards = _LOAD * _NODES * _CARDS_PER_NODE * weight / sum(weights.values())
            for moment in _arrivals(chance, per_second=cards * SIZES[name] / _MEAN_LIFE):
                lives = chance.expovariate(1 / _MEAN_LIFE)
                vms.append(Vm((day + 1) * DAY + moment, f"vm-{len(vms)}", name, lives))
        # A few ask each day for the size that nobody has tried, and give the controller the chance.
        vms += [Vm((day + 1.5) * DAY + n, f"untried-{day}-{n}", _UNTRIED, HOUR) for n in range(3)]
    return sorted(vms)


def _arrivals(chance: random.Random, per_second: float) -> Iterator[float]:
    gaps = (chance.expovariate(per_second) for _ in itertools.count())
    return itertools.takewhile(lambda moment: moment < DAY, itertools.accumulate(gaps))


def _served_by_fixed_devices(vms: Sequence[Vm], devices: int) -> int:
    """How many of these VMs, which are all of one size, that many devices serve in turn."""
    free_at, served = [0.0] * devices, 0
    for vm in vms:
        if free_at and free_at[0] <= vm.arrives + _PATIENCE:
            heapq.heapreplace(free_at, max(free_at[0], vm.arrives) + vm.lives)
            served += 1
    return served


def best_fixed_split(vms: Sequence[Vm]) -> int:
    """The most VMs that any one split of the cards serves, chosen with the whole week in view."""
    all_cards = range(_NODES * _CARDS_PER_NODE + 1)
    best = [0 for _ in all_cards]
    for name, per_card in SIZES.items():
        of_size = [vm for vm in vms if vm.resource == name]
        served = [_served_by_fixed_devices(of_size, cards * per_card) for cards in all_cards]
        best = [max(best[n - own] + served[own] for own in range(n + 1)) for n in all_cards]
    return best[-1]


def cards_for_twelve() -> int:
    """How many cards are opened when twelve VMs come at once, for a size of which twelve fit."""
    vms = [Vm(DAY, f"vm-{number}", "a.io/4q", HOUR) for number in range(12)]
    return Simulation(vms).run().changes.total()


def measure(seed: int = 0, days: int = 7) -> Mapping[str, float]:
    vms = requests(seed, days)
    week = Simulation(vms).run()
    wanted = sum(vm.resource in SIZES for vm in vms)
    return {
        "VMs": wanted,
        "Served on demand, %": 100 * week.served / wanted,
        "Served by the best fixed split, %": 100 * best_fixed_split(vms) / wanted,
        "VMs that wait beside an idle card, once things have settled": len(week.left_waiting),
        "Changes of a card": week.changes.total(),
        "Changes that nobody had tried": week.changes[_UNTRIED],
        "Cards opened for twelve vGPUs that fit on one": cards_for_twelve(),
    }
