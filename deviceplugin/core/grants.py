"""What one container gets: a pure function of its own request and the host as it is now."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from deviceplugin.core import names, units
from deviceplugin.core.devices import Inventory
from deviceplugin.core.resources import Resource
from deviceplugin.core.units import KINDS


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
    prefixes = (kind := KINDS[devices[0].kind]).variable_prefixes(devices[0])
    variables = {names.variable(prefix, resource.name): ",".join(ids) for prefix in prefixes}
    nodes = (n for d in devices for n in kind.nodes_for(d, inventory, resource.interface))
    return Grant(ids, variables, tuple(dict.fromkeys(nodes)))


def foreign_nodes(nodes: Iterable[str], device_ids: Iterable[str], now: Inventory) -> list[str]:
    """Those nodes of an earlier grant that no longer lead to these devices' units."""
    own = {node for u in units.of_all(device_ids, now) for node in (*u.nodes, *u.control_nodes)}
    directories = tuple(kind.NODE_DIRECTORY for kind in KINDS.values())
    return sorted(node for node in nodes if node.startswith(directories) and node not in own)
