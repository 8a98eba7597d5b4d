"""What one container gets: a pure function of its own request and one look at the host."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Resource


class Grant(Struct, frozen=True):
    """The devices, variables and device nodes that one container gets of one resource."""

    ids: tuple[str, ...]
    variables: Mapping[str, str]
    nodes: tuple[str, ...]
    cdi_names: tuple[str, ...] = ()
    """What the container gets in place of `nodes` where the resource has `cdi: true`."""


def grant(resource: Resource, device_ids: Iterable[str], inventory: Inventory) -> Grant:
    # One address for each ID, never a companion's: KubeVirt takes the first N that it finds.
    ids = tuple(sorted(device_ids, key=names.address_order))
    devices = [inventory.devices[device_id] for device_id in ids]
    if not devices:
        return Grant((), {}, ())
    kind = kinds.of(devices[0])
    items = ",".join(map(kind.variable_item, devices))
    prefixes = kind.variable_prefixes(devices[0])
    variables = {names.variable(prefix, resource.name): items for prefix in prefixes}
    nodes = (n for d in devices for n in kind.nodes_for(d, inventory, resource.interface))
    return Grant(ids, variables, tuple(dict.fromkeys(nodes)), tuple(map(kind.cdi_name, devices)))


def why_stale(
    stored: Collection[str], device_ids: Collection[str], now: Inventory
) -> Reason | None:
    """Why the nodes or CDI names that kubelet has `stored` no longer lead to these devices."""
    own = {kinds.of(device).cdi_name(device) for device in now.present(device_ids)}
    for unit in kinds.units_of(device_ids, now):
        own.update(unit.nodes, unit.control_nodes)
    for kind in kinds.KINDS.values():
        foreign = [n for n in stored if n.startswith(kind.GRANT_PREFIXES) and n not in own]
        if foreign:
            return kind.why_stale(device_ids, sorted(foreign))
    return None
