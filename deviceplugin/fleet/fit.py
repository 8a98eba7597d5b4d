"""`kubectl vfio fit`: how many more VMs of one size each node could take, by devices alone."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.names import device_class
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor.cardstatus import CardStatus, PossibleUse
from deviceplugin.fleet import trials
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.fleet.sparecards import NodeStock, SpareCard, is_spare
from deviceplugin.fleet.trials import Trials


class Fit(Struct, frozen=True):
    """The answer of `fit`."""

    nodes: Mapping[str, int]
    """How many VMs fit on each node that has room for any."""
    with_changes: Mapping[str, int]
    """How many of those fit only once cards have been assigned."""
    notes: tuple[str, ...] = ()


def unknown_names(fleet: Fleet, needs: Mapping[str, int]) -> list[str]:
    """The names, of resources or of DeviceClasses, that no node serves."""
    known = set()
    for node in fleet.nodes:
        for resource in node.report.resources:
            known.update([resource.name, device_class(resource.name)])
    return [name for name in needs if name not in known]


def count(
    chosen: Sequence[Reported], fleet: Fleet, needs: Mapping[str, int], namespace: str | None
) -> Fit:
    """How many VMs fit on the `chosen` nodes. What is retained for `namespace` counts as free."""
    tried = Trials(fleet.nodes)
    nodes, with_changes, notes = {}, {}, dict[str, str]()
    for node in chosen:
        by_resource = _by_resource(node, needs)
        if node.stale or node.cordoned or by_resource is None:
            continue
        free = _free(node, tried, namespace)
        spare = [_spare(card, tried) for card in node.cards if is_spare(card)]
        if fitting := _most(NodeStock(free, spare), by_resource):
            nodes[node.node] = fitting
            with_changes[node.node] = fitting - _most(NodeStock(free, ()), by_resource)
        for about, note in _notes(node, by_resource, tried):
            notes.setdefault(about, note)
    return Fit(nodes, with_changes, tuple(notes.values()))


def _by_resource(node: Reported, needs: Mapping[str, int]) -> Counter[str] | None:
    """The needs under the names of the node's resources. None if it does not serve them all."""
    found: Counter[str] = Counter()
    for name, number in needs.items():
        matching = (r for r in node.report.resources if name in (r.name, device_class(r.name)))
        if not (resource := next(matching, None)):
            return None
        found[resource.name] += number
    return found


def _free(node: Reported, tried: Trials, namespace: str | None) -> Counter[str]:
    """The node's free devices by resource, with those that a change under way will bring."""
    free = Counter({each.name: each.free - each.retained for each in node.report.resources})
    if namespace and any(resource.retained for resource in node.report.resources):
        for device in node.devices():
            if device["state"] == State.FREE and device["retainedFor"] == namespace:
                free[device["resource"]] += 1
    for card in node.cards:
        use = card.use_for(card.resource)
        if card.is_about_to_serve and use:
            free[use.resource] += max(_devices(card, use, tried) - card.devices, 0)
    return free


def _devices(card: CardStatus, use: PossibleUse, tried: Trials) -> int:
    """How many devices the card would give, by its trial or else by the configuration."""
    if tried.latest(card.model, use.use):
        return tried.devices(card.model, use.use)
    return use.devices or 0


def _spare(card: CardStatus, tried: Trials) -> SpareCard:
    others = [use for use in card.uses if use.resource != card.resource and not use.obstacle]
    gives = {use.resource: _devices(card, use, tried) for use in others}
    return SpareCard(card, {name: devices for name, devices in gives.items() if devices})


def _most(stock: NodeStock, needs: Mapping[str, int]) -> int:
    """The greatest number of times that the node can meet the needs."""

    def is_too_many(times: int) -> bool:
        return stock.changes_for({name: times * number for name, number in needs.items()}) is None

    name, number = next(iter(needs.items()))
    all_it_could_have = stock.free[name] + sum(card.gives.get(name, 0) for card in stock.spare)
    return bisect.bisect_left(range(1, all_it_could_have // number + 1), True, key=is_too_many)


def _notes(node: Reported, needs: Mapping[str, int], tried: Trials) -> Iterator[tuple[str, str]]:
    """Why the controller would not assign some of the spare cards, each under its subject."""
    for card in filter(is_spare, node.cards):
        for use in card.uses:
            if use.resource not in needs or use.resource == card.resource:
                continue
            if stopped := tried.stopped.get(card.model):
                yield card.model, str(stopped)
            elif not tried.devices(card.model, use.use):
                reason = trials.not_tried(
                    node.node, card, use.use, tried.latest(card.model, use.use)
                )
                counted = "" if _devices(card, use, tried) else "Such cards are not counted: "
                yield f"{card.model} {use.use}", f"{counted}{reason}"
