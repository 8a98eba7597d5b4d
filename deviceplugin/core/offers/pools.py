"""Which resource offers which device, going by the hardware and the configuration alone.

A resource's *pool* is the list that kubelet gets. Each entry is an *offer*: a device, with the
reason why it cannot be used, if there is one. Two things make a pool differ from "what the
selectors match":

- A unit is offered once. Of a GPU and its audio, one stands for both, unless the resource has
  `unit: function`.
- A device that was offered and has gone stays listed, as Unhealthy.

The `why_…` functions check offered devices against a look at the host, for Allocate and for the
*gate*, which is the check just before a container starts.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import address_order
from deviceplugin.core.offers import grantreasons, kinds
from deviceplugin.core.pods.owners import OpenGrant
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, CountedAs, GrantSettings, Resource


class Offer(Struct, frozen=True, gc=False):
    """One entry of a resource's list."""

    device: Device
    """The device as it was when its resource last selected it."""
    reason: Reason | None = None
    """Why no pod could open the device. Holds and holders are in `NodeState.withheld` instead."""


class Pool(Struct, frozen=True):
    """A resource with its offers, by device ID."""

    resource: Resource
    offers: Mapping[str, Offer]

    def open_grant(self, device_id: str) -> OpenGrant:
        """What the ledger keeps of this offer once a pod has been granted it."""
        resource, model = self.resource, self.offers[device_id].device.model
        return OpenGrant(
            resource.name,
            resource.grant_settings,
            model,
            resource.reclaim_policy,
            resource.retain_for,
        )


Pools = Mapping[str, Pool]
"""Each resource's pool, by the resource's name."""
_Selected = tuple[Device, Resource]


def pool_of(device_id: str, pools: Pools) -> Pool | None:
    """The pool that offers the device, if any does."""
    for pool in pools.values():
        if device_id in pool.offers:
            return pool
    return None


def assign(inventory: Inventory, config: Config, previous: Pools, pinned: frozenset[str]) -> Pools:
    """Puts every selected device into its resource's pool.

    `previous` has the pools before this look, whose lost devices stay listed. The `pinned` devices
    are the members of shared groups that pods have: each goes on standing for its unit, whatever
    else joins that.
    """
    by_unit: dict[str, list[_Selected]] = {}
    for device in inventory.devices.values():
        if device.id not in pinned and not _can_be_listed(device, inventory):
            continue
        if resource := config.resource_for(device):
            first_member = inventory.member_ids(device.id)[0]
            by_unit.setdefault(first_member, []).append((device, resource))

    # With no configuration, resources come into being with their devices.
    resources = {resource.name: resource for resource in config.resources}
    offers: dict[str, dict[str, Offer]] = {name: {} for name in resources}
    for in_unit in by_unit.values():
        for device, resource in representatives(in_unit, pinned):
            resources[resource.name] = resource
            reason = kinds.of(device).why_not_usable(device, inventory, resource)
            if not reason and len(inventory.member_ids(device.id)) > 1:
                reason = why_unidentified(device, inventory, config)
            offers.setdefault(resource.name, {})[device.id] = Offer(device, reason)

    selected = {device.id for in_unit in by_unit.values() for device, _ in in_unit}
    for device, resource in _lost(previous, selected, config):
        resources[resource.name] = resource
        reason = why_changed(device.id, inventory, resource, config)
        offers.setdefault(resource.name, {})[device.id] = Offer(device, reason)
    return {name: Pool(resource, offers[name]) for name, resource in resources.items()}


def _can_be_listed(device: Device, inventory: Inventory) -> bool:
    """Whether the device could be passed. One that hangs is listed if it has a group's node."""
    if device.unresponsive and (device.vfio or device.parent):
        group = inventory.group_of(device)
        return bool(group and group.node)
    return not kinds.of(device).why_not_passable(device, inventory)


def representatives(in_unit: list[_Selected], pinned: frozenset[str]) -> list[_Selected]:
    """The selected members of one unit that are offered.

    The lowest pinned address decides, or else the lowest of all. If its resource has `unit: group`,
    it alone is offered. Otherwise so is each member whose resource has `unit: function` and the
    same `api`, so that a unit is never split between the device plugin API and DRA.
    """
    if len(in_unit) == 1:
        return in_unit
    in_use = [(device, resource) for device, resource in in_unit if device.id in pinned]
    first_device, first_resource = (in_use or in_unit)[0]
    if first_resource.unit is CountedAs.GROUP:
        return [(first_device, first_resource)]
    return [
        (d, r) for d, r in in_unit if r.unit is CountedAs.FUNCTION and r.api is first_resource.api
    ]


def _lost(previous: Pools, selected: set[str], config: Config) -> Iterator[_Selected]:
    """The devices that were offered and are still wanted, but are gone or no longer passable.

    They stay listed, because kubelet shows an allocated ID that is missing as Healthy.
    """
    for name, pool in previous.items():
        for device_id in sorted(pool.offers.keys() - selected):
            device = pool.offers[device_id].device
            resource = config.resource_for(device)
            if resource and resource.name == name:
                yield device, resource


def reassign(
    inventory: Inventory,
    config: Config,
    previous: Pools,
    pinned: frozenset[str],
    changed: Collection[str],
) -> Pools:
    """Gives what `assign` would, quickly, where only the `changed` devices differ from before.

    `changed` has to make up whole units, and `config` and `pinned` have to be those that `previous`
    was made from. `serve` calls this when it has read only some groups again.
    """
    present = inventory.present(sorted(changed, key=address_order))
    only_changed = replace(inventory, devices={device.id: device for device in present})
    before = {
        name: Pool(pool.resource, {i: pool.offers[i] for i in changed if i in pool.offers})
        for name, pool in previous.items()
    }
    after = assign(only_changed, config, before, pinned)
    merged = dict(previous)
    for name in before.keys() | after.keys():
        old_offers = before[name].offers if name in before else {}
        new_offers = after[name].offers if name in after else {}
        if old_offers.keys() != new_offers.keys():
            return assign(inventory, config, previous, pinned)  # which keeps the offers in order
        if old_offers != new_offers:
            merged[name] = Pool(previous[name].resource, {**previous[name].offers, **new_offers})
    return merged


def lost_mdevs(pools: Pools, inventory: Inventory) -> frozenset[str]:
    """The listed mediated devices that are gone.

    Other tools make them anew under other UUIDs, so unlike addresses, these would pile up. The
    caller drops each through `without` once no pod has it.
    """
    return frozenset(
        device_id
        for pool in pools.values()
        for device_id in pool.offers.keys() - inventory.devices.keys()
        if pool.offers[device_id].device.mdev
    )


def without(pools: Pools, device_ids: Collection[str]) -> Pools:
    """The pools less some devices that are gone for good, and so are not to stay listed as lost."""
    return {
        name: Pool(pool.resource, {i: o for i, o in pool.offers.items() if i not in device_ids})
        for name, pool in pools.items()
    }


def are_sound(device_ids: Sequence[str], offers: Mapping[str, Offer]) -> bool:
    """Whether each of the IDs is named once, is offered, and was usable at the last look."""
    sound = {i for i in device_ids if i in offers and offers[i].reason is None}
    return len(sound) == len(device_ids)


def why_not_grantable(
    resource: str, device_ids: Iterable[str], pools: Pools, config: Config, now: Inventory
) -> Reason | None:
    """Why one container cannot have these devices, whoever may hold them.

    `now` is a fresh look at their units or, failing that, the inventory that `pools` came from.
    """
    pool, seen = pools.get(resource), set()
    for device_id in device_ids:
        if pool is None or device_id not in pool.offers:
            return grantreasons.unknown_id(device_id, resource)
        if device_id in seen:
            return grantreasons.repeated_id(device_id)
        seen.add(device_id)
        offer, device = pool.offers[device_id], now.devices.get(device_id)
        if device is offer.device and offer.reason is None:  # not read again, so still selected
            reason = kinds.of(device).why_not_usable(device, now, pool.resource)
        else:
            reason = why_changed(device_id, now, pool.resource, config)
        if reason:
            return reason
    return None


def why_not_kept(
    device_id: str, resource: str, settings: GrantSettings, pools: Pools, now: Inventory
) -> Reason | None:
    """Why a device's owner cannot start with it again. Only the hardware counts, not the config."""
    if not (device := now.devices.get(device_id)):
        return devicereasons.gone(device_id)
    if any(member.problem for member in now.members(device)):
        return None  # what is unknown never stops an owner
    granted = Resource(resource, interface=settings.interface, allow_no_iommu=True)
    if reason := kinds.of(device).why_not_usable(device, now, granted):
        return reason
    offer = pools[resource].offers.get(device_id) if resource in pools else None
    swapped = offer and offer.device.model != device.model
    return devicereasons.replaced(device, resource) if swapped else None


def why_not_as_granted(
    device_id: str, granted: OpenGrant, pools: Pools, now: Inventory
) -> Reason | None:
    """Why a pod cannot have a device that has left the configuration since it was granted."""
    device = now.devices.get(device_id)
    if device and (reason := devicereasons.why_unread(now.members(device))):
        return reason
    if device and device.model != granted.model:
        return devicereasons.replaced(device, granted.resource)
    return why_not_kept(device_id, granted.resource, granted.settings, pools, now)


def why_changed(
    device_id: str, inventory: Inventory, resource: Resource, config: Config
) -> Reason | None:
    """Why a device that `resource` has advertised is no longer usable, if it is not."""
    device = inventory.devices.get(device_id)
    if device is None:
        return devicereasons.gone(device_id)
    if reason := kinds.of(device).why_not_usable(device, inventory, resource):
        return reason
    if reason := why_unidentified(device, inventory, config):
        return reason
    if config.resource_for(device) != resource:
        return devicereasons.replaced(device, resource.name)
    return None


def why_unidentified(device: Device, inventory: Inventory, config: Config) -> Reason | None:
    """Why we cannot tell whether a resource selects the device, or another member of its unit."""
    for member in inventory.members(device):
        if doubt := config.doubt_about(member):
            return devicereasons.unidentified(member, doubt[0].name, doubt[1])
    return None
