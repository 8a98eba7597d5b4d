"""What the plugin serves, as far as KubeVirt's patch and an example VM depend on it.

A command on a node fills this from that node, and `kubectl vfio` from every node's report.

A device counts from when a resource selects it, whether or not it is bound yet. People ask for a VM
right after they have installed the configuration, while `prepare` is still at work.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from deviceplugin.core.devices.device import Device, MdevType, Usb
from deviceplugin.core.offers.pools import representatives
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.core.selection.selectors import wants_mdev
from deviceplugin.core.state.nodestate import NodeState


class Function(Struct, frozen=True):
    """A device that a VM can ask for, with the resource by which it does so."""

    device: Device
    resource: Resource


Card = tuple[Function, ...]
"""The functions of one IOMMU group, such as a GPU and its audio. Most cards have just one."""


class NodeSupply(Struct, frozen=True):
    """One node's resources, and their devices."""

    name: str
    resources: Mapping[str, Resource]
    """The node's resources by name, also those of which it has no device."""
    cards: Sequence[Card]
    offered_today: frozenset[str]
    """The names under which the node offers devices already."""
    may_have_more_cards: bool = False
    """The node's report was cut to size, or is of another configuration.

    A node reports an unbound device, or a USB device, only once its configuration selects that.
    """

    def devices(self, name: str) -> list[Device]:
        """The devices of the resource that has this name."""
        functions = (function for card in self.cards for function in card)
        return [function.device for function in functions if function.resource.name == name]


class Supply(Struct, frozen=True):
    """The configuration, and the nodes that are known to follow it."""

    configured: Sequence[Resource]
    """The resources that are declared for any node. Empty under `serveAll`."""
    nodes: Sequence[NodeSupply]

    def resources(self) -> list[Resource]:
        """The declared resources, and those that `serveAll` has made from the nodes' devices."""
        declared = {resource.name for resource in self.configured}
        of_nodes = {name: each for node in self.nodes for name, each in node.resources.items()}
        made = [resource for name, resource in of_nodes.items() if name not in declared]
        return [*self.configured, *made]

    def in_use(self) -> list[Resource]:
        """The resources that the known nodes serve, or all if no node is known.

        There is one for each name and way to ask for it.
        """
        resources = [resource for node in self.nodes for resource in node.resources.values()]
        if not self.nodes:
            resources += self.configured
        return list({(each.name, each.needs_claim): each for each in resources}.values())

    def devices(self, name: str) -> list[Device]:
        """The devices of the resource that has this name, on all nodes."""
        return [device for node in self.nodes for device in node.devices(name)]


def on_node(state: NodeState, configured: Sequence[Resource], name: str = "this node") -> Supply:
    """What one node knows: its own devices, and the resources that are `configured` for all."""
    offered = {i: pool.resource.name for pool in state.pools.values() for i in pool.offers}
    resources = {pool.resource.name: pool.resource for pool in state.pools.values()}
    cards = _cards(state.inventory.devices.values(), state.config, resources, offered)
    return Supply(configured, [NodeSupply(name, resources, cards, frozenset(offered.values()))])


def from_report(
    name: str,
    config: Config,
    described: Sequence[Mapping[str, Any]],
    *,
    is_in_force: bool,
    is_cut: bool,
) -> NodeSupply:
    """A node under `config`, which has only its resources. `described` has its reported devices.

    If the configuration `is_in_force`, the node's own word on a device counts. Otherwise this works
    out what the node would do with it. A report `is_cut` if it was too large to list every device.
    """
    devices = [_reported_device(fields) for fields in described]
    offered = {fields["id"]: fields["resource"] for fields in described if fields["resource"]}
    resources = config.by_name(devices)
    cards = _cards(devices, config, resources, offered if is_in_force else {})
    may_have_more = is_cut or not is_in_force
    return NodeSupply(name, resources, cards, frozenset(offered.values()), may_have_more)


def models_by_id(resource: Resource) -> Iterator[Device]:
    """A stand-in for each model that a resource's selectors name by its PCI or USB ID.

    The stand-ins tell what the resource will have, before any node has reported such a device.
    """
    for selector in resource.selectors:
        for usb_id in selector.get("usbId", ()):
            yield Device("", usb=Usb(usb_id, bus=0, number=0, place="", plug=""))
        if not wants_mdev(selector):  # in which an `id` is the parent's
            yield from (Device("", pci_id=pci_id) for pci_id in selector.get("id", ()))


def _reported_device(fields: Mapping[str, Any]) -> Device:
    """A device of a report, with all that the report tells and that a selector can ask about."""
    usb = mdev = None
    if fields["usbId"]:
        usb = Usb(fields["usbId"], bus=0, number=0, place=fields["path"] or "", plug="")
    if fields["mdevType"]:
        mdev = MdevType(fields["mdevType"], fields["name"])
    return Device(
        fields["id"],
        pci_id=fields["pciId"],
        subsystem=fields["subsystem"],
        pci_class=fields["class"] or "",
        numa_node=fields["numaNode"],
        upstream=tuple(fields["upstream"]),
        slot=fields["slot"],
        serial=fields["serial"],
        driver=fields["driver"],
        vfio=bool(mdev or fields["vgpuType"]) or "vfio" in (fields["driver"] or ""),
        group=fields["iommuGroup"],
        parent=fields["parent"],
        vf_index=fields["vfIndex"],
        mdev=mdev,
        vgpu_type=fields["vgpuType"],
        usb=usb,
    )


def _cards(
    devices: Iterable[Device],
    config: Config,
    resources: Mapping[str, Resource],
    offered: Mapping[str, str],
) -> list[Card]:
    """The cards that the node offers once all that is selected is bound.

    `offered` has the name of the resource for each device that it offers already.
    """
    by_group: dict[int | str, list[tuple[Device, Resource]]] = {}
    for device in devices:
        resource = resources.get(offered.get(device.id, "")) or config.resource_for(device)
        if resource and not device.is_bridge:
            group = device.id if device.group is None else device.group
            by_group.setdefault(group, []).append((device, resource))

    cards = []
    for selected in by_group.values():
        members = representatives(selected, frozenset())
        if all(device.id in offered for device, _ in members):
            # The node has the last word, since we may not know its resources' `unit`.
            members = [(device, resource) for device, resource in selected if device.id in offered]
        cards.append(tuple(Function(device, resource) for device, resource in members))
    return cards
