"""What the configuration wants done with the data on each device.

A drive's policy comes from the resource that selects that very drive. A pod that gets one member of
an IOMMU group reaches them all, so the other drives of an offered group are subject to retention
too. But none is ever erased or reused because of what its neighbour's resource says.
"""

from collections.abc import Mapping

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.selection.resources import Config, Policy, Resource


class ReclaimRule(Struct, frozen=True):
    """The policy of one device that a pod can reach."""

    policy: Policy
    resource: Resource
    """The resource that selects the device. If none does, a bare one with its neighbour's name."""
    until_reboot: bool = False
    """The device is retained only because nothing resets it between two pods."""


ReclaimRules = Mapping[str, ReclaimRule]


def rules(host: Inventory, config: Config, pools: Pools) -> ReclaimRules:
    """The rules for the offered devices and for the other drives of their groups, by device ID.

    A device has a rule if it can keep something of one pod's, or if its resource declares `retain`
    or `erase`.
    """
    near_data = {member for device in host.keeping_data for member in host.member_ids(device.id)}
    found: dict[str, ReclaimRule] = {}
    for pool in pools.values():
        offers = pool.offers.keys()
        is_declared = pool.resource.reclaim_policy in (Policy.RETAIN, Policy.ERASE)
        # Only for speed: of thousands of offers, most have no rule.
        may_have_rule = offers if is_declared else offers & near_data  # pragma: no mutate
        for device_id in may_have_rule:
            if device := host.devices.get(device_id):
                found.update(rules_for(device, pool.resource, host, config))
    return found


def rules_for(device: Device, resource: Resource, host: Inventory, config: Config) -> ReclaimRules:
    """The rules that apply to a pod which gets this device as that resource."""
    found = {}
    for drive in host.members(device):
        if drive.is_storage and drive.vfio and drive.id != device.id:
            own = config.resource_for(drive) or Resource(resource.name)
            found[drive.id] = ReclaimRule(own.reclaim_policy or Policy.RETAIN, own)
    if device.has_vfs:
        return found  # it was offered before it got them, and its VFs have rules of their own
    policy = resource.reclaim_policy
    if device.is_storage or policy in (Policy.RETAIN, Policy.ERASE):
        found[device.id] = ReclaimRule(policy or Policy.RETAIN, resource)
    elif policy is None and not kinds.of(device).is_reset(device, host):
        found[device.id] = ReclaimRule(Policy.RETAIN, resource, until_reboot=True)
    return found


def declared_policy(device: Device, config: Config) -> Policy | None:
    """The `reclaimPolicy` of the resource that selects the device, offered or not.

    After a reboot a drive is on the host's driver at first, and its loan has to outlast that.
    """
    resource = config.resource_for(device)
    return resource.reclaim_policy if resource else None
