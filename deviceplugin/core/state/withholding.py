"""Which offered devices are kept from new pods just now, and for what reason.

A device in a pool could be opened. It is *withheld* all the same, and so Unhealthy to kubelet, if
it is under a hold, if another plugin offers it, or if it has a holder of which Kubernetes does not
know. A device that is simply in use by its own pod is not withheld: that pod must survive a restart
of kubelet, and its successor should wait at the gate, not fail.
"""

from collections.abc import Iterable, Iterator, Mapping

from deviceplugin.core import names, reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons, holders
from deviceplugin.core.holds import EFFECTS, AtGate, Health, Hold
from deviceplugin.core.offers.pools import Pool, Pools, pool_of
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Evidence, Process
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.selection.resources import Api, Guard, Resource
from deviceplugin.core.state.devicenotes import NO_NOTES
from deviceplugin.core.state.usage import Usage


def withheld(inventory: Inventory, pools: Pools, usage: Usage) -> dict[str, Reason]:
    """The reason for each offered or granted device that no new pod should get."""
    found = {}
    for device_id in _suspects(inventory, pools, usage):
        pool = pool_of(device_id, pools)
        if pool is None and device_id not in usage.grants:
            continue
        if reason := _why_withheld(device_id, pool, inventory, usage):
            found[device_id] = reason
    return found


def holds_on(device_id: str, inventory: Inventory, usage: Usage) -> tuple[Hold, ...]:
    """The holds that cover the device: its own, its unit's and its parents'."""
    family = _family(device_id, inventory) if usage.holds else ()
    return tuple(hold for member in family for hold in usage.holds.get(member, ()))


def reasons_of_holds(holds: Iterable[Hold], usage: Usage) -> list[Reason]:
    """The reason for each of these holds that withholds a device.

    A change is left out, since it only waits for what the other reasons name.
    """
    return [
        _reason_of(hold, usage)
        for hold in holds
        if _affects_health(hold) and EFFECTS[hold.kind].gate is not AtGate.PASSES_IF_GRANTED
    ]


def _reason_of(hold: Hold, usage: Usage) -> Reason:
    if EFFECTS[hold.kind].gate is not AtGate.RETENTION_DECIDES:
        return reasons.on_hold(hold)
    standing = usage.notes.get(hold.device, NO_NOTES).standing
    return retentionreasons.on_hold(hold, standing, usage.pending)


def _family(device_id: str, inventory: Inventory) -> list[str]:
    """The devices whose trouble is this device's too: its parents' units, and then its own."""
    made_of = (*reversed(inventory.parents(device_id)), device_id)
    return [member for each in made_of for member in inventory.member_ids(each)]


def _suspects(inventory: Inventory, pools: Pools, usage: Usage) -> set[str]:
    """The devices that may be withheld. Leaving the rest out keeps a large or full host cheap."""
    unusual = {*usage.rival_offers, *usage.rival_grants, *usage.rival_claims}
    unusual.update(_reached_unknown_to_kubernetes(inventory, pools, usage))
    for device_id, processes in usage.processes.items():
        if any(process.pod is None for process in processes):
            unusual.add(device_id)
    for holds in usage.holds.values():
        unusual.update(hold.device for hold in holds if _affects_health(hold))
    # An owner's members include the node of a USB device, which may be another device's by now.
    unusual |= inventory.members_opened_by(unusual)
    members = {member for each in unusual for member in inventory.member_ids(each)}
    return members | {made.id for member in members for made in inventory.descendants(member)}


def _reached_unknown_to_kubernetes(
    inventory: Inventory, pools: Pools, usage: Usage
) -> Iterator[str]:
    """The members of the owners' units that Kubernetes may not count as taken.

    A device is left out if it is alone in its group, has no children, and is still offered under
    the ID, the resource and the API by which its owner got it.
    """
    if not usage.owners:
        return
    entangled = inventory.in_shared_groups.union(inventory.with_children)
    for owner in usage.owners:
        for member in owner.members:
            pool = pools.get(owner.given.get(member, ""))
            is_counted = pool and member in pool.offers and _has_same_api(owner, pool.resource)
            if owner.aliases or member in entangled or not is_counted:
                yield member


def _affects_health(hold: Hold) -> bool:
    return EFFECTS[hold.kind].health is not Health.HEALTHY


def _has_same_api(owner: Owner, resource: Resource) -> bool:
    return (owner.claim is not None) == (resource.api is Api.DRA)


def _why_withheld(
    device_id: str, pool: Pool | None, inventory: Inventory, usage: Usage
) -> Reason | None:
    """The weightiest reason. A change comes last, since it only waits for what the others name."""
    by_gate: dict[AtGate, list[Hold]] = {gate: [] for gate in AtGate}
    for hold in filter(_affects_health, holds_on(device_id, inventory, usage)):
        by_gate[EFFECTS[hold.kind].gate].append(hold)

    if refusing := by_gate[AtGate.REFUSED]:
        in_table_order = list(EFFECTS)
        return reasons.on_hold(min(refusing, key=lambda hold: in_table_order.index(hold.kind)))
    for member in _family(device_id, inventory):
        if member in usage.rival_offers:
            return holderreasons.other_plugin(member, usage.rival_offers[member])
    if for_retention := by_gate[AtGate.RETENTION_DECIDES]:
        return _reason_of(for_retention[0], usage)
    if pool and (reason := _why_taken(device_id, pool.resource, inventory, usage)):
        return reason
    if changes := by_gate[AtGate.PASSES_IF_GRANTED]:
        return reasons.on_hold(changes[0])
    return None


def _why_taken(
    device_id: str, resource: Resource, inventory: Inventory, usage: Usage
) -> Reason | None:
    """The reason that names a holder of which Kubernetes would not know by itself."""
    found = usage.holders.of(device_id, inventory)
    outsiders = [each for each in found.processes if _is_outsider(each, bool(found.owners))]
    if outsiders and resource.guard is not Guard.OFF:
        return holderreasons.held_by_processes(device_id, outsiders)
    for owner in found.owners:
        if not _is_accounted_for(device_id, owner, resource, usage.given):
            return holderreasons.owned(device_id, owner)
    for member in sorted(holders.scope([device_id], inventory)):
        if member in usage.rival_claims:
            return holderreasons.claimed_elsewhere(device_id, usage.rival_claims[member])
        if member in usage.rival_grants:
            return holderreasons.granted_elsewhere(member, usage.rival_grants[member])
    return None


def _is_outsider(process: Process, has_owner: bool) -> bool:
    """Whether a process that holds the device belongs to no pod, and is a cause to withhold it."""
    if process.pod is not None:
        return False
    if process.command in names.OWN_COMMANDS:
        return False  # it is done in a moment, or has a hold of its own; the gate waits for it
    # Only sysfs says that the device is open, and an owner is explanation enough for that.
    return not (has_owner and process.evidence in (Evidence.UNREADABLE, Evidence.ENABLED))


def _is_accounted_for(
    device_id: str, owner: Owner, resource: Resource, given: Mapping[str, str]
) -> bool:
    """Whether Kubernetes counts the device as taken under this resource, and sends no pod."""
    is_same_api = _has_same_api(owner, resource)
    if owner.claim and owner.claim.non_pods and not is_same_api:
        # They keep the claim past its pod, unknown to kubelet.
        return False
    if device_id in owner.aliases:
        return False  # kubelet counts the earlier plugin's ID instead
    if is_same_api and owner.given.get(device_id) == resource.name:
        return True
    return resource.api is Api.DEVICE_PLUGIN and given.get(device_id) == resource.name
