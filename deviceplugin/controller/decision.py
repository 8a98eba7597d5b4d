"""The controller's one decision: which cards to assign, for which pods.

Theory of operation
-------------------

`decide` goes through the pods that have no node, by priority and then by age, and plays the
scheduler on a copy of the nodes' counts. For each pod that asks for a resource with `onDemand`:

1. If a node's free devices, or a change under way, can serve the pod, nothing is changed. Those
   devices are counted as the pod's, so that no later pod has their card changed.
2. Otherwise it looks for one node on which changes of spare cards give the pod all that it needs.
   It tries the nodes with the fewest spare cards first, so that whole nodes stay free.
3. Otherwise the pod is told why it waits.

The scheduler knows more than we do, so a pod that fits by our count may stay Pending. After two
minutes it no longer keeps those devices from others. If a card was assigned for it there, another
node is tried, up to three times in an hour.

The decision has no memory. A card's report has the recent assignments, each with its pod and its
time, and a request that a node has yet to answer counts as a change under way.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.controller import verdicts
from deviceplugin.controller.lookup import NameLookup
from deviceplugin.controller.nodes import HOUR, RESERVED_SECONDS, NodePlan, PodAsks, Surroundings
from deviceplugin.controller.objects import BoundPod, ClusterView, PendingPod
from deviceplugin.controller.scheduling import NodeIndex
from deviceplugin.controller.verdicts import CardVerdict
from deviceplugin.core.reasons import Reason
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.fleet.advice import Staleness
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.sparecards import CardChanges
from deviceplugin.fleet.trials import Trials
from deviceplugin.kube.podspec import CLASS_PREFIX

MAX_ASSIGNMENTS = 3
"""How often cards are assigned for one pod in an hour."""
MAX_CHANGING_NODES = 4
"""On how many nodes at a time cards of one model are changed.

Kubernetes takes most of a minute to notice that a node is down. Without this limit, a change that
crashes hosts could reach the whole fleet before the first of them is missed.
"""


class PodAssignment(Struct, frozen=True):
    """The cards that one pod is to get, all on one node."""

    pod: PendingPod
    node: str
    cards: tuple[tuple[CardStatus, str], ...]
    """Each card as it was reported, with its new resource."""


class Decision(Struct, frozen=True):
    """What to ask of the nodes, and what to tell the pods."""

    assignments: list[PodAssignment] = []
    waiting: list[tuple[PendingPod, CardVerdict]] = []
    stopped: Mapping[str, Reason] = {}
    """Why each model of card is left alone that is."""
    holds_until: float = math.inf
    """When a card becomes spare for which some pod may be waiting."""


def decide(view: ClusterView, now: float) -> Decision:
    """The decision for the cluster as it is at this time."""
    reports = [_judged(summary.reported, view) for summary in view.reports.values()]
    trials = Trials(reports)
    pods = [pod for pod in view.pods.values() if isinstance(pod, PendingPod)]
    if not pods:
        return Decision(stopped=trials.stopped)

    bound = (pod for pod in view.pods.values() if isinstance(pod, BoundPod))
    unserved = {pod.uid for pod in pods} | {pod.uid for pod in bound if not pod.is_running}
    around = Surroundings(now, trials, unserved)
    planner = _Planner(view, reports, around)
    for pod in sorted(pods, key=_turn):
        planner.consider(pod)
    spare_at = min((plan.spare_at for plan in planner.plans.values()), default=math.inf)
    holds_until = spare_at if planner.waiting else math.inf
    return Decision(planner.assignments, planner.waiting, trials.stopped, holds_until)


def _turn(pod: PendingPod) -> tuple[bool, int, float, str]:
    """A pod that the scheduler is just placing comes first, since it takes what is free."""
    return pod.is_unschedulable, -pod.priority, pod.created, pod.uid


def _judged(reported: Reported, view: ClusterView) -> Reported:
    """The report with whether it is stale, by the rule of `kubectl vfio`."""
    node, plugin = view.nodes.get(reported.node), view.pods.get(reported.report.pod)
    stale = None
    if not (node and node.is_ready):
        stale = Staleness.NODE_NOT_READY
    elif not (isinstance(plugin, BoundPod) and plugin.is_ready_plugin):
        stale = Staleness.PLUGIN_NOT_READY
    return replace(reported, stale=stale, cordoned=bool(node and node.is_cordoned))


def _plans(
    view: ClusterView, reports: Iterable[Reported], around: Surroundings
) -> Iterator[NodePlan]:
    """A plan for each node that has cards on demand, and can take a pod."""
    pods: dict[str, list[BoundPod]] = {}
    for pod in view.pods.values():
        if isinstance(pod, BoundPod):
            pods.setdefault(pod.node, []).append(pod)
    claimed: dict[str, set[str]] = {}
    for claim in view.claims.values():
        for name, device_id in claim.allocated:
            claimed.setdefault(name, set()).add(device_id)
    for reported in reports:
        if reported.cards and not (reported.stale or reported.cordoned):
            name = reported.node
            its_pods, its_claimed = pods.get(name, []), claimed.get(name, set())
            yield NodePlan(reported, view.nodes[name], its_pods, its_claimed, around)


class _Planner:
    """Places one pod after another on the nodes' plans."""

    def __init__(self, view: ClusterView, reports: list[Reported], around: Surroundings) -> None:
        self._view, self._around = view, around
        self.plans = {plan.name: plan for plan in _plans(view, reports, around)}
        self.assignments: list[PodAssignment] = []
        self.waiting: list[tuple[PendingPod, CardVerdict]] = []

        self._index = NodeIndex({name: view.nodes[name] for name in self.plans})
        self._lookup = NameLookup(self.plans.values(), reports, around.trials)
        self._past = _assignments_by_pod(reports, around.now)
        self._with_spare = sorted(
            (plan for plan in self.plans.values() if plan.stock.spare), key=_fewest_spare_first
        )
        self._counted_claims: set[str] = set()
        self._queued_nodes: set[str] = set()
        self._changing_nodes: dict[str, set[str]] = {}
        """The nodes on which a card is being changed, by the model of that card."""
        for plan in self.plans.values():
            for model in plan.changing_models:
                self._changing_nodes.setdefault(model, set()).add(plan.name)
        self._too_few_cards: dict[frozenset[tuple[str, int]], set[str]] = {}
        """The nodes with too few spare cards for a request, which stays so in this decision."""

    def consider(self, pod: PendingPod) -> None:
        """Finds the pod a place, with new assignments if need be, or the reason why it has none."""
        asks = self._asks_of(pod)
        if not (asks and asks.of_cards):
            return
        allowed = self._index.allowed(pod.constraints)
        for name in asks.of_cards:
            allowed = allowed & self._lookup.serving[name]
        if asks.pinned_to:
            allowed = allowed & asks.pinned_to

        if self._needs_no_change(pod, asks, allowed) or not pod.is_unschedulable:
            return
        if len(self._past.get(pod.uid, ())) >= MAX_ASSIGNMENTS:
            self.waiting.append((pod, verdicts.PASSED_OVER))
        else:
            self.waiting.append((pod, self._place_with_changes(pod, asks, allowed)))

    def _asks_of(self, pod: PendingPod) -> PodAsks | None:
        """What the pod asks for. None while a claim is missing, or is counted for another pod."""
        wanted = Counter({name.removeprefix(CLASS_PREFIX): n for name, n in pod.requests.items()})
        pinned_to: set[str] = set()
        for name in pod.claims:
            key = f"{pod.namespace}/{name}"
            claim = self._view.claims.get(key)
            if not claim or (claim.wants and key in self._counted_claims):
                return None
            self._counted_claims.add(key)
            wanted.update(claim.wants)
            pinned_to.update(node for node, _ in claim.allocated)
        of_cards = {name: n for name, n in wanted.items() if name in self._lookup.on_demand}
        room = {name: n for name, n in wanted.items() if name not in of_cards}
        return PodAsks(of_cards, room, pinned_to)

    def _needs_no_change(self, pod: PendingPod, asks: PodAsks, allowed: Set[str]) -> bool:
        """Whether some node can serve the pod as things stand. If so, the pod is placed there."""
        assigned_at = dict(self._past.get(pod.uid, {}).values())
        for name, count in asks.of_cards.items():
            allowed = allowed & self._lookup.with_free(name, count)
        # Its own cards come first, or two pods might each be counted on the other's.
        for node in (*sorted(assigned_at.keys() & allowed), *sorted(allowed)):
            plan = self.plans[node]
            if not (plan.has_room(asks) and plan.stock.has(needs := plan.needs(asks))):
                continue
            is_changing = not plan.changing.isdisjoint(needs)
            fits_since = assigned_at.get(node) or max(pod.created, plan.last_change)
            if is_changing or self._around.now < fits_since + RESERVED_SECONDS:
                self._place(plan, asks, [])
                if is_changing and pod.is_unschedulable:
                    self.waiting.append((pod, self._good_news(plan)))
                return True
            if node not in assigned_at:
                return True  # the scheduler passes over what is free anyway, so more would not help
        return False

    def _place_with_changes(self, pod: PendingPod, asks: PodAsks, allowed: Set[str]) -> CardVerdict:
        too_few_cards = self._too_few_cards.setdefault(frozenset(asks.of_cards.items()), set())
        candidates = allowed - too_few_cards
        without_room = None
        for plan in self._with_spare:
            if plan.name not in candidates:
                continue
            has_room = plan.has_room(asks)
            if without_room and not has_room:
                continue  # one such node is enough to word the verdict
            changes = plan.stock.changes_for(plan.needs(asks))
            if changes is None:
                too_few_cards.add(plan.name)
            elif not has_room:
                without_room = plan
            elif changes:  # with none, the scheduler has already passed this node over
                self._assign(pod, plan, asks, changes)
                return self._good_news(plan)
        return verdicts.NO_ROOM if without_room else self._lookup.why_none(asks.of_cards, allowed)

    def _assign(self, pod: PendingPod, plan: NodePlan, asks: PodAsks, changes: CardChanges) -> None:
        self._with_spare.remove(plan)
        self._place(plan, asks, changes)
        if plan.stock.spare:
            bisect.insort(self._with_spare, plan, key=_fewest_spare_first)

        busy = [self._changing_nodes.setdefault(card.status.model, set()) for card, _ in changes]
        if any(len(nodes | {plan.name}) > MAX_CHANGING_NODES for nodes in busy):
            self._queued_nodes.add(plan.name)  # the cards stay this pod's, for a later decision
        if plan.name not in self._queued_nodes:
            for nodes in busy:
                nodes.add(plan.name)
            cards = tuple((card.status, name) for card, name in changes)
            self.assignments.append(PodAssignment(pod, plan.name, cards))

    def _place(self, plan: NodePlan, asks: PodAsks, changes: CardChanges) -> None:
        plan.place(asks, changes)
        self._lookup.update_free(plan)

    def _good_news(self, plan: NodePlan) -> CardVerdict:
        return verdicts.QUEUED if plan.name in self._queued_nodes else verdicts.preparing(plan.name)


def _fewest_spare_first(plan: NodePlan) -> tuple[int, str]:
    return len(plan.stock.spare), plan.name


def _assignments_by_pod(
    reports: Iterable[Reported], now: float
) -> dict[str, dict[str, tuple[str, float]]]:
    """The node and the time of each assignment in the last hour, by pod and then by request."""
    found: dict[str, dict[str, tuple[str, float]]] = {}
    for reported in reports:
        for card in reported.cards:
            for choice in card.recent:
                if choice.since > now - HOUR:
                    found.setdefault(choice.pod, {})[choice.request] = reported.node, choice.since
        for request in reported.unanswered_assignments().values():
            if request.pod and request.at and request.at > now - HOUR:
                found.setdefault(request.pod, {})[request.id] = reported.node, request.at
    return found
