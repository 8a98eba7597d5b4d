"""Which resource advertises which device, going by the hardware and the configuration alone."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import address_order
from deviceplugin.core.offers.units import KINDS
from deviceplugin.core.pods.owners import OpenGrant
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, GrantSettings, Resource, Unit
from deviceplugin.core.state.usage import Usage


class Offer(Struct, frozen=True, gc=False):
    device: Device
    """As it was when its resource last selected it."""
    reason: Reason | None = None


class Pool(Struct, frozen=True):
    resource: Resource
    offers: Mapping[str, Offer]

    def open_grant(self, device_id: str) -> OpenGrant:
        model = self.offers[device_id].device.model
        by = self.resource
        return OpenGrant(by.name, by.grant_settings, model, by.reclaim_policy, by.retain_for)


Pools = Mapping[str, Pool]
_Candidate = tuple[Device, Resource]


def pinned(usage: Usage, inventory: Inventory) -> frozenset[str]:
    """The IDs that pods have and that another member could replace. They must not move."""
    if not ((usage.given or usage.owners) and inventory.grouped):
        return frozenset()
    return inventory.grouped & set(usage.given).union(*(owner.given for owner in usage.owners))


def assign(inventory: Inventory, config: Config, previous: Pools, pinned: frozenset[str]) -> Pools:
    candidates: dict[str, list[_Candidate]] = {}
    for device in inventory.devices.values():
        if (device.id in pinned or _is_listed(device, inventory)) and (
            resource := config.resource_for(device)
        ):
            candidates.setdefault(inventory.member_ids(device.id)[0], []).append((device, resource))

    resources = {resource.name: resource for resource in config.resources}
    offers: dict[str, dict[str, Offer]] = {name: {} for name in resources}
    for in_unit in candidates.values():
        for device, resource in _representatives(in_unit, pinned):
            resources[resource.name] = resource
            reason = KINDS[device.kind].why_not_usable(device, inventory, resource)
            if not reason and len(inventory.member_ids(device.id)) > 1:
                reason = why_unidentified(device, inventory, config)
            offers.setdefault(resource.name, {})[device.id] = Offer(device, reason)

    placed = {device.id for in_unit in candidates.values() for device, _ in in_unit}
    for resource, device in _lost(previous, placed, config):
        resources[resource.name] = resource
        reason = why_changed(device.id, inventory, resource, config)
        offers.setdefault(resource.name, {})[device.id] = Offer(device, reason)
    return {name: Pool(resource, offers[name]) for name, resource in resources.items()}


def _is_listed(device: Device, inventory: Inventory) -> bool:
    """Whether it could be passed. One that hangs is listed too, as Unhealthy, if it looks so."""
    if device.unresponsive and (device.vfio or device.parent):
        group = inventory.group_of(device)
        return bool(group and group.node)
    return not KINDS[device.kind].why_not_passable(device, inventory)


def lost_mdevs(pools: Pools, inventory: Inventory) -> frozenset[str]:
    """The listed mediated devices that are gone.

    Other tools make them anew under other UUIDs, so unlike addresses, these would pile up.
    """
    return frozenset(
        device_id
        for pool in pools.values()
        for device_id in pool.offers.keys() - inventory.devices.keys()
        if pool.offers[device_id].device.mdev
    )


def reassign(
    inventory: Inventory,
    config: Config,
    previous: Pools,
    pinned: frozenset[str],
    changed: Collection[str],
) -> Pools:
    """As `assign`, where only these devices have changed, and they make up whole units."""
    devices = {
        i: inventory.devices[i]
        for i in sorted(changed, key=address_order)
        if i in inventory.devices
    }
    theirs = {
        n: Pool(p.resource, {i: p.offers[i] for i in changed if i in p.offers})
        for n, p in previous.items()
    }
    merged = dict(previous)
    fresh = assign(replace(inventory, devices=devices), config, theirs, pinned)
    for name in {*fresh, *theirs}:
        before, after = (each[name].offers if name in each else {} for each in (theirs, fresh))
        if before.keys() != after.keys():
            return assign(inventory, config, previous, pinned)  # which keeps the offers in order
        if before != after:
            merged[name] = Pool(previous[name].resource, {**previous[name].offers, **after})
    return merged


def without(pools: Pools, device_ids: Collection[str]) -> Pools:
    """For devices that are taken away on purpose, and so are not to stay listed as lost."""
    return {
        name: Pool(pool.resource, {i: o for i, o in pool.offers.items() if i not in device_ids})
        for name, pool in pools.items()
    }


def _representatives(in_unit: list[_Candidate], pinned: frozenset[str]) -> list[_Candidate]:
    if len(in_unit) == 1:
        return in_unit
    head = next((each for each in in_unit if each[0].id in pinned), in_unit[0])
    if head[1].unit is Unit.GROUP:
        return [head]
    return [(d, r) for d, r in in_unit if r.unit is Unit.FUNCTION and r.api is head[1].api]


def _lost(previous: Pools, placed: set[str], config: Config) -> Iterator[tuple[Resource, Device]]:
    """These stay listed, because kubelet shows an allocated ID that is missing as Healthy."""
    for name, pool in previous.items():
        for device_id in sorted(pool.offers.keys() - placed):
            device = pool.offers[device_id].device
            resource = config.resource_for(device)
            if resource and resource.name == name:
                yield resource, device


def are_sound(device_ids: Sequence[str], offers: Mapping[str, Offer]) -> bool:
    """Whether one container can have them, going by the look that made the offers."""
    found = {i for i in device_ids if i in offers and offers[i].reason is None}
    return len(found) == len(device_ids)


def why_not_grantable(
    resource: str, device_ids: Iterable[str], pools: Pools, config: Config, now: Inventory
) -> Reason | None:
    """About one container's request. `now` is a fresh look at its units."""
    pool, seen = pools.get(resource), set()
    for device_id in device_ids:
        if pool is None or device_id not in pool.offers:
            return reasons.unknown_id(device_id, resource)
        if device_id in seen:
            return reasons.repeated_id(device_id)
        seen.add(device_id)
        offer, device = pool.offers[device_id], now.devices.get(device_id)
        if device is offer.device and offer.reason is None:  # so it is still selected
            reason = KINDS[device.kind].why_not_usable(device, now, pool.resource)
        else:
            reason = why_changed(device_id, now, pool.resource, config)
        if reason:
            return reason
    return None


def why_not_kept(
    device_id: str, resource: str, settings: GrantSettings, pools: Pools, now: Inventory
) -> Reason | None:
    """Why its owner cannot start with it again. Only the hardware counts, not the configuration."""
    if not (device := now.devices.get(device_id)):
        return devicereasons.gone(device_id)
    if any(member.problem for member in now.members(device)):
        return None  # what is unknown never stops an owner
    granted = Resource(resource, interface=settings.interface, allow_no_iommu=True)
    if reason := KINDS[device.kind].why_not_usable(device, now, granted):
        return reason
    offer = pools[resource].offers.get(device_id) if resource in pools else None
    swapped = offer and offer.device.model != device.model
    return devicereasons.replaced(device, resource) if swapped else None


def why_not_as_granted(
    device_id: str, granted: OpenGrant, pools: Pools, now: Inventory
) -> Reason | None:
    """For a device that the configuration has let go of since Allocate."""
    device = now.devices.get(device_id)
    if device and (reason := devicereasons.why_unread(now.members(device))):
        return reason
    if device and device.model != granted.pci_id:
        return devicereasons.replaced(device, granted.resource)
    return why_not_kept(device_id, granted.resource, granted.settings, pools, now)


def why_changed(
    device_id: str, inventory: Inventory, resource: Resource, config: Config
) -> Reason | None:
    """Why a device that `resource` has advertised is no longer usable, if it is not."""
    device = inventory.devices.get(device_id)
    if device is None:
        return devicereasons.gone(device_id)
    if reason := KINDS[device.kind].why_not_usable(device, inventory, resource):
        return reason
    if reason := why_unidentified(device, inventory, config):
        return reason
    return (
        None
        if config.resource_for(device) == resource
        else devicereasons.replaced(device, resource.name)
    )


def why_unidentified(device: Device, inventory: Inventory, config: Config) -> Reason | None:
    """Whoever gets it gets its whole unit, so a doubt about any member counts."""
    for member in inventory.members(device):
        if doubt := config.doubt_about(member):
            return devicereasons.unidentified(member, doubt[0].name, doubt[1])
    return None
