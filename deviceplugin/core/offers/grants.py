"""What one container gets: a pure function of its own request and one look at the host."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import units
from deviceplugin.core.offers.units import KINDS
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Resource


class Grant(Struct, frozen=True):
    ids: tuple[str, ...]
    variables: Mapping[str, str]
    nodes: tuple[str, ...]
    cdi_names: tuple[str, ...] = ()


def grant(resource: Resource, device_ids: Iterable[str], inventory: Inventory) -> Grant:
    # One address for each ID, never a companion's: KubeVirt takes the first N that it finds.
    ids = tuple(sorted(device_ids, key=names.address_order))
    devices = [inventory.devices[device_id] for device_id in ids]
    if not devices:
        return Grant((), {}, ())
    prefixes = (kind := KINDS[devices[0].kind]).variable_prefixes(devices[0])
    items = ",".join(map(kind.variable_item, devices))
    variables = {names.variable(prefix, resource.name): items for prefix in prefixes}
    nodes = (n for d in devices for n in kind.nodes_for(d, inventory, resource.interface))
    return Grant(ids, variables, tuple(dict.fromkeys(nodes)), tuple(map(kind.cdi_name, devices)))


def why_stale(
    stored: Collection[str], device_ids: Collection[str], now: Inventory
) -> Reason | None:
    """Whether the nodes or CDI names of an earlier grant no longer lead to these devices."""
    own = {node for u in units.of_all(device_ids, now) for node in (*u.nodes, *u.control_nodes)}
    own.update(KINDS[d.kind].cdi_name(d) for d in filter(None, map(now.devices.get, device_ids)))
    for kind in KINDS.values():
        if foreign := sorted(
            n for n in stored if n.startswith(kind.GRANT_PREFIXES) and n not in own
        ):
            return kind.why_stale(device_ids, foreign)
    return None
