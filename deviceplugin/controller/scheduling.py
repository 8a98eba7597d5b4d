"""On which nodes a pod may run, by the scheduler's simple rules.

These are its node selector, its required node affinity and its tolerations. The scheduler has many
more, such as the place of a volume, and stays the judge.

A thousand pods may each name other nodes, so a rule gives a set of nodes from an index, and is not
tried node by node.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from functools import cache

from deviceplugin.controller.objects import (
    Constraints,
    NodeSummary,
    Requirement,
    SelectorTerm,
    Taint,
    Toleration,
)

_BARRING_EFFECTS = "NoSchedule", "NoExecute"
_NodesByValue = Mapping[str, Set[str]]


class NodeIndex:
    """Some nodes, by their labels and by their taints."""

    def __init__(self, nodes: Mapping[str, NodeSummary]) -> None:
        self._all = frozenset(nodes)
        self._by_name = {name: {name} for name in nodes}
        self._by_label: dict[str, dict[str, set[str]]] = {}
        self._by_taints: dict[tuple[Taint, ...], set[str]] = {}
        for name, node in nodes.items():
            for key, value in node.labels.items():
                self._by_label.setdefault(key, {}).setdefault(value, set()).add(name)
            self._by_taints.setdefault(node.taints, set()).add(name)
        self._tolerated = cache(self._with_tolerated_taints)

    def allowed(self, constraints: Constraints) -> Set[str]:
        """The names of the nodes that these constraints allow."""
        found = self._tolerated(constraints.tolerations)
        for key, value in constraints.labels:
            found = found & self._by_label.get(key, {}).get(value, set())
        if constraints.terms is not None:
            found = found & _union(map(self._meeting_term, constraints.terms))
        return found

    def _with_tolerated_taints(self, tolerations: tuple[Toleration, ...]) -> Set[str]:
        def is_tolerated(taint: Taint) -> bool:
            is_harmless = taint.effect not in _BARRING_EFFECTS
            return is_harmless or any(_tolerates(each, taint) for each in tolerations)

        groups = self._by_taints.items()
        return _union(names for taints, names in groups if all(map(is_tolerated, taints)))

    def _meeting_term(self, term: SelectorTerm) -> Set[str]:
        if not (term.match_expressions or term.match_fields):
            return set()  # to Kubernetes, an empty term matches no node
        found: Set[str] = self._all
        for each in term.match_expressions:
            found = found & self._meeting(each, self._by_label.get(each.key, {}))
        for each in term.match_fields:  # of which there is only `metadata.name`
            found = found & self._meeting(each, self._by_name)
        return found

    def _meeting(self, requirement: Requirement, by_value: _NodesByValue) -> Set[str]:
        listed = _union(by_value.get(value, set()) for value in requirement.values)
        match requirement.operator:
            case "In":
                return listed
            case "NotIn":
                return self._all - listed
            case "Exists":
                return _union(by_value.values())
            case "DoesNotExist":
                return self._all - _union(by_value.values())
            case "Gt":
                return _with_number(by_value, requirement, int.__gt__)
            case "Lt":
                return _with_number(by_value, requirement, int.__lt__)
        return set()


def _with_number(
    by_value: _NodesByValue, requirement: Requirement, compares: Callable[[int, int], bool]
) -> Set[str]:
    """The nodes whose value is a number that compares so with the requirement's."""
    limit = _as_number(requirement.values[0]) if requirement.values else None
    numbered = ((_as_number(value), names) for value, names in by_value.items())
    return _union(
        names
        for number, names in numbered
        if number is not None and limit is not None and compares(number, limit)
    )


def _as_number(text: str) -> int | None:
    digits = text.removeprefix("-")
    return int(text) if digits.isascii() and digits.isdigit() else None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator == "Exists":
        return True
    return toleration.operator in ("", "Equal") and toleration.value == taint.value


def _union(sets: Iterable[Set[str]]) -> Set[str]:
    return set[str]().union(*sets)
