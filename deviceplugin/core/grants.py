"""What one container gets: a pure function of its own request and the host as it is now."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from deviceplugin.core import names, viability
from deviceplugin.core.devices import CONTROL_NODE, Inventory
from deviceplugin.core.resources import Resource


class Grant(Struct, frozen=True):
    ids: tuple[str, ...]
    variables: Mapping[str, str]
    nodes: tuple[str, ...]


def grant(resource: Resource, device_ids: Iterable[str], inventory: Inventory) -> Grant:
    # One address for each ID, never a companion's: KubeVirt takes the first N that it finds.
    ids = tuple(sorted(device_ids, key=names.address_order))
    devices = [inventory.devices[device_id] for device_id in ids]
    if not devices:
        return Grant((), {}, ())
    prefixes = ("MDEV_PCI_RESOURCE",) if devices[0].mdev else ("PCI_RESOURCE", "PCIDEVICE")
    variables = {names.variable(prefix, resource.name): ",".join(ids) for prefix in prefixes}
    nodes = (n for d in devices for n in viability.nodes_for(d, inventory, resource.interface))
    return Grant(ids, variables, tuple(dict.fromkeys(nodes)))


def foreign_nodes(nodes: Iterable[str], device_ids: Iterable[str], now: Inventory) -> list[str]:
    """Those nodes of an earlier grant that no longer lead to these devices' groups."""
    own: set[str | None] = {CONTROL_NODE}
    for device in filter(None, map(now.devices.get, device_ids)):
        if group := now.group_of(device):
            own.update([group.node, *(member.cdev for member in now.members(device))])
    return sorted(node for node in nodes if node.startswith("/dev/vfio/") and node not in own)
