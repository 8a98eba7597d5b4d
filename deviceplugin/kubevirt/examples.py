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
from deviceplugin.core.selection.resources import Resource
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
    candidates = [_on_node(supply, node, names, serial) for node in nodes or [None]]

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


def _on_node(
    supply: Supply, node: NodeSupply | None, names: Sequence[str], serial: str | None
) -> Example:
    """The example with this node's cards. Where it lacks one, a like card of any node stands in."""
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
            anywhere = (card for other in supply.nodes for card in other.cards)
            like = max((card for card in anywhere if name in _names(card)), key=merit, default=())
            resources = [function.resource for function in like] or [_declared(supply, node, name)]
            card = tuple(Function(_UNSEEN, resource) for resource in resources)
            lacking.append(name)
        cards.append(card)
        outstanding.subtract(_names(card))
    return Example(cards, node, lacking)


def _names(card: Card) -> set[str]:
    return {function.resource.name for function in card}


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
        devices = [device for name in dict.fromkeys(names) for device in supply.devices(name)]
        known = [device.serial for device in devices if device.serial]
        problem = f"no device of {short_list(list(dict.fromkeys(names)))} has the serial {serial}"
        remedy = f"give one of these: {short_list(known)}" if known else "leave --serial out"
        raise Refused(Reason(Cause.GONE, problem, remedy))

    name = function.resource.name
    count = len(supply.devices(name))
    if count > 1 and not function.resource.needs_claim:
        problem = f"only a claim can choose among the {count} devices of {name}"
        key = "usbId" if function.device.usb else "id"
        selectors = json.dumps([{key: function.device.model, "serial": function.device.serial}])
        remedy = f"put a resource with `selectors: {selectors}` before it, and ask for that one"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    return function.device


def _different_namespaces(example: Example) -> Reason:
    resources = (function.resource for function in example.functions())
    kept = {f"{each.name} for {each.retain_for}" for each in resources if each.retain_for}
    listed = short_list(sorted(kept))
    problem = f"nothing can start with all of these, since `retainFor` keeps {listed}"
    return Reason(Cause.RETAINED, problem, "ask only for those of one namespace")


def notes(example: Example) -> Iterator[str]:
    """Why the workload would stay Pending, as far as the nodes' devices show."""
    node = example.node
    if node is None:
        remedy = "make their `nodes` and `nodeSelector` fit a node that runs the plugin"
        yield f"no node is known to serve all of these resources; {remedy}"
    elif example.lacking and not node.has_more_cards:
        counts = Counter(example.lacking)
        lacking = ", ".join(f"{count} of {name}" for name, count in counts.items())
        problem = f"no node is known to have all that this asks for ({node.name} lacks {lacking})"
        remedy = "it stays Pending until one has, unless you ask for less"
        yield f"{problem}; {remedy}"
