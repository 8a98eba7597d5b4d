"""Which nodes have what, under each name by which pods ask for a resource with `onDemand`.

With these sets the decision need not try each pod on each node.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from functools import cache

from deviceplugin.controller import verdicts
from deviceplugin.controller.nodes import NodePlan, by_names_in_pods
from deviceplugin.controller.verdicts import CardVerdict
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.sparecards import is_spare
from deviceplugin.fleet.trials import Hindrance, Trials


class NameLookup:
    """The nodes' names, by the name of a resource or a DeviceClass."""

    def __init__(
        self, plans: Collection[NodePlan], reports: Iterable[Reported], trials: Trials
    ) -> None:
        self._plans, self._trials = plans, trials
        resources = (resource for each in reports for resource in each.report.resources)
        self.on_demand = by_names_in_pods(each for each in resources if each.on_demand).keys()
        """The names that any node serves on demand, even one that cannot take a pod just now."""
        self.serving: defaultdict[str, set[str]] = defaultdict(set)
        self._with_free: dict[tuple[str, int], set[str]] = {}
        for plan in plans:
            able = {use.resource for card in plan.reported.cards for use in card.uses}
            for name, resource in plan.served.items():
                if resource.on_demand and resource.name in able:
                    self.serving[name].add(plan.name)
        self._held_back = cache(self._find_held_back)

    def with_free(self, name: str, count: int) -> Set[str]:
        """The nodes that have at least that many free devices under the name."""
        if (name, count) not in self._with_free:
            enough = {plan.name for plan in self._plans if plan.free(name) >= count}
            self._with_free[name, count] = enough
        return self._with_free[name, count]

    def update_free(self, plan: NodePlan) -> None:
        """Takes note that a pod has been placed on the node."""
        for (name, count), nodes in self._with_free.items():
            if plan.free(name) >= count:
                nodes.add(plan.name)
            else:
                nodes.discard(plan.name)

    def why_none(self, names: Iterable[str], allowed: Set[str]) -> CardVerdict:
        """Why none of the allowed nodes can give a pod the devices that it asks for."""
        if not allowed:
            return verdicts.NO_NODE
        for name in names:
            for verdict, nodes in self._held_back(name).items():
                if not nodes.isdisjoint(allowed):
                    return verdict
        return verdicts.IN_USE

    def _find_held_back(self, name: str) -> dict[CardVerdict, set[str]]:
        """The nodes with an idle card that could serve the name, but for a failure or no trial."""
        found: dict[CardVerdict, set[str]] = {verdicts.STOPPED: set(), verdicts.NOT_TRIED: set()}
        for plan in self._plans:
            resource = plan.served.get(name)
            for card in filter(is_spare, plan.reported.cards):
                wanted = card.use_for(resource.name if resource else None)
                if not wanted or wanted.resource == card.resource:
                    continue
                match self._trials.hindrance(card, wanted):
                    case Hindrance.MODEL_STOPPED | Hindrance.CARD_FAILED:
                        found[verdicts.STOPPED].add(plan.name)
                    case Hindrance.NOT_TRIED:
                        found[verdicts.NOT_TRIED].add(plan.name)
        return found
