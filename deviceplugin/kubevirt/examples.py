"""Works out what an example VM or pod has to ask for, from the names that the user has given.

A name stands for one whole card. If a GPU and its audio are offered one by one, the GPU's name
therefore brings both, and to name the audio as well adds nothing. A name that is given twice stands
for two cards.

The cards are taken from the node that comes closest to having them all. The workload is not tied to
that node, which only shows what such cards consist of.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import CountedAs, Resource
from deviceplugin.doctor.findings import short_list
from deviceplugin.kubevirt.supply import Card, Function, NodeSupply, Supply

_UNSEEN = Device("")
"""Stands for a device that no node has shown yet, such as a VF that has still to be made."""


class Example(Struct, frozen=True):
    """What one workload asks for."""

    cards: Sequence[Card]
    node: NodeSupply | None
    """The node that comes closest to having the cards. None if no node has the resources."""
    lacking: Sequence[str]
    """The resource's name for each card that this node lacks."""
    pinned: frozenset[str] = frozenset()
    """The IDs of the devices that a claim is always to get, by their serials."""

    def functions(self) -> list[Function]:
        return [function for card in self.cards for function in card]

    def namespaces(self) -> list[str]:
        """The namespaces that the resources name in `retainFor`. A workload can be in only one."""
        return sorted({function.resource.retain_for or "" for function in self.functions()} - {""})


def choose(supply: Supply, names: Sequence[str], serial: str | None) -> Example:
    """The example for these names of resources, each of which `supply` has to have.

    `serial` is that of a device that it is always to get. Raises Refused if it could never start.
    """
    serial = serial.strip().lower() if serial else None
    nodes: list[NodeSupply | None] = [*_nodes_with_all(supply, names)]
    samples = _sample_cards(supply)
    candidates = [_on_node(supply, node, names, serial, samples) for node in nodes or [None]]

    def shortcomings(example: Example) -> tuple[bool, bool, int]:
        lacks_serial = serial is not None and not _with_serial(example.functions(), serial)
        return lacks_serial, len(example.namespaces()) > 1, len(example.lacking)

    example = min(candidates, key=shortcomings)
    if len(example.namespaces()) > 1:
        raise Refused(_different_namespaces(example))
    drives = {f.device.id for f in example.functions() if f.device.is_storage and f.device.serial}
    if serial:
        drives.add(_chosen_by_serial(supply, example, names, serial).id)
    return replace(example, pinned=frozenset(drives))


def _nodes_with_all(supply: Supply, names: Sequence[str]) -> list[NodeSupply]:
    """The nodes that serve all these resources. Raises Refused if each is for different nodes."""
    nodes = [node for node in supply.nodes if node.resources.keys() >= set(names)]
    homes = {name: [node.name for node in supply.nodes if name in node.resources] for name in names}
    # A resource that no node serves may be for one that has yet to report, which may serve all.
    if not nodes and all(homes.values()):
        places = ", and ".join(f"{name} is on {short_list(on)}" for name, on in homes.items())
        problem = f"no one node has all of these resources: {places}"
        raise Refused(Reason(Cause.BAD_REQUEST, problem, "ask only for those of one node"))
    return nodes


def _sample_cards(supply: Supply) -> list[Card]:
    """One card for each combination of resources that the cards of any node have."""
    samples: dict[frozenset[str], Card] = {}
    for node in supply.nodes:
        for card in node.cards:
            samples.setdefault(_names(card), card)
    return list(samples.values())


def _on_node(
    supply: Supply,
    node: NodeSupply | None,
    names: Sequence[str],
    serial: str | None,
    samples: Sequence[Card],
) -> Example:
    """The example with this node's cards. Where it lacks one, one of the `samples` stands in."""
    available = list(node.cards) if node else []
    outstanding = Counter(names)
    cards, lacking = [], []

    def merit(card: Card) -> tuple[bool, int]:
        # Two models of GPU can share a resource for their audio, so the other names decide.
        wanted_names = sum(outstanding[name] > 0 for name in _names(card))
        return serial is not None and bool(_with_serial(card, serial)), wanted_names

    for name in names:
        if outstanding[name] <= 0:
            continue  # it came with an earlier card
        if fitting := [card for card in available if name in _names(card)]:
            card = max(fitting, key=merit)
            available.remove(card)
        else:
            like = max((card for card in samples if name in _names(card)), key=merit, default=())
            resources = [function.resource for function in like] or [_declared(supply, node, name)]
            card = tuple(Function(_UNSEEN, resource) for resource in resources)
            if not resources[0].is_on_demand:  # its devices are made when a workload asks
                lacking.append(name)
        cards.append(card)
        outstanding.subtract(_names(card))
    return Example(cards, node, lacking)


def _names(card: Card) -> frozenset[str]:
    return frozenset(function.resource.name for function in card)


def _declared(supply: Supply, node: NodeSupply | None, name: str) -> Resource:
    """The resource of this name. The node's own comes first, since others may be set otherwise."""
    if node:
        return node.resources[name]
    return next(resource for resource in supply.resources() if resource.name == name)


def _with_serial(functions: Sequence[Function], serial: str) -> Function | None:
    return next((f for f in functions if (f.device.serial or "").lower() == serial), None)


def _chosen_by_serial(
    supply: Supply, example: Example, names: Sequence[str], serial: str
) -> Device:
    """The device that has the serial. Raises Refused if the workload cannot be sure to get it."""
    function = _with_serial(example.functions(), serial)
    if function is None:
        raise Refused(_no_such_serial(supply, list(dict.fromkeys(names)), serial))
    name = function.resource.name
    if not _can_choose(supply, name):
        problem = f"only a claim can choose among the {len(supply.devices(name))} devices of {name}"
        remedy = _own_resource_remedy(function.device, function.device.serial)
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    return function.device


def _can_choose(supply: Supply, name: str) -> bool:
    """Whether a workload can be sure which device of this resource it gets."""
    by_claim = all(each.needs_claim for each in supply.resources() if each.name == name)
    return by_claim or len(supply.devices(name)) <= 1


def _no_such_serial(supply: Supply, names: Sequence[str], serial: str) -> Reason:
    problem = f"no device of {short_list(names)} has the serial {serial}"
    known = {d.serial: d for name in names for d in supply.devices(name) if d.serial}
    choosable = (d for name in names if _can_choose(supply, name) for d in supply.devices(name))
    if serials := [device.serial for device in choosable if device.serial]:
        remedy = f"give one of these: {short_list(serials)}"
    elif known:  # but to give one of those would be refused too
        problem += f" (they have {short_list(list(known))})"
        remedy = _own_resource_remedy(next(iter(known.values())), "SERIAL")
    else:
        remedy = "leave --serial out"
    return Reason(Cause.GONE, problem, remedy)


def _own_resource_remedy(device: Device, serial: str | None) -> str:
    key = "usbId" if device.usb else "id"
    selectors = json.dumps([{key: device.model, "serial": serial}])
    return f"put a resource with `selectors: {selectors}` before it, and ask for that one"


def _different_namespaces(example: Example) -> Reason:
    resources = (function.resource for function in example.functions())
    kept = {f"{each.name} for {each.retain_for}" for each in resources if each.retain_for}
    listed = short_list(sorted(kept))
    problem = f"nothing can start with all of these, since `retainFor` keeps {listed}"
    return Reason(Cause.RETAINED, problem, "ask only for those of one namespace")


def notes(supply: Supply, example: Example) -> Iterator[str]:
    """Why the workload would stay Pending, or may lack a part of a card."""
    yield from _why_pending(supply, example)
    yield from _on_unseen_cards(supply, example)


def _why_pending(supply: Supply, example: Example) -> Iterator[str]:
    node = example.node
    if node is None:
        if supply.nodes:  # with none, the chart has yet to be installed
            remedy = "make their `nodes` and `nodeSelector` fit a node that runs the plugin"
            yield f"no node is known to serve all of these resources; {remedy}"
    elif example.lacking and not any(each.may_have_more_cards for each in supply.nodes):
        counts = Counter(example.lacking)
        lacking = ", ".join(f"{count} of {name}" for name, count in counts.items())
        problem = f"no node is known to have all that this asks for ({node.name} lacks {lacking})"
        remedy = "it stays Pending until one has, unless you ask for less"
        yield f"{problem}; {remedy}"


def _on_unseen_cards(supply: Supply, example: Example) -> Iterator[str]:
    """A note if only the user can know which functions, such as a GPU's audio, go together."""
    seen = {name for card in _sample_cards(supply) for name in _names(card)}
    by_function = (each.name for each in supply.resources() if each.unit is CountedAs.FUNCTION)
    unseen = [name for name in dict.fromkeys(by_function) if name not in seen]
    asked_for = {function.resource.name for function in example.functions()}
    asked = [name for name in unseen if name in asked_for]
    others = [name for name in unseen if name not in asked_for]
    if asked and others:
        problem = (
            f"no node has shown a device of {short_list(asked)} yet, so this lacks any other "
            "function of that card, such as a GPU's audio"
        )
        remedy = f"ask for those too, which are among {short_list(others)}"
        yield f"{problem}; {remedy}"
