"""One whole, immutable view of the node, from which every front end and command answers."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from deviceplugin.core import names, reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons, holders
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.offers.pools import Offer, Pool, Pools, why_unidentified
from deviceplugin.core.offers.units import KINDS
from deviceplugin.core.pods.owners import Owner, by_value
from deviceplugin.core.pods.processes import Evidence, Process
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.policies import Rules
from deviceplugin.core.retention.records import Standing
from deviceplugin.core.selection.resources import Api, Config, Guard, Resource
from deviceplugin.core.state.devicenotes import NO_NOTES
from deviceplugin.core.state.usage import Usage

BROKEN_CAUSES = (
    Cause.FAULT,
    Cause.GONE,
    Cause.NOT_BOUND,
    Cause.NO_NODE,
    Cause.UNREADABLE,
    Cause.UNRESPONSIVE,
)


class State(StrEnum):
    FREE = "free"
    OWNED = "owned"
    HELD = "held"
    WITHHELD = "withheld"


class DeviceStatus(Struct, frozen=True):
    """All that there is to say about one device."""

    device: Device
    resource: Resource | None
    """The one that advertises it."""
    reason: Reason | None
    owner: Owner | None
    processes: tuple[Process, ...]
    holds: tuple[Hold, ...] = ()
    granted_to: str | None = None
    """A pod that kubelet has given it to, and that has yet to pass the gate."""
    standing: Standing | None = None
    """Which namespace's data the device holds. None for a device that keeps no data."""

    @property
    def is_broken(self) -> bool:
        return bool(self.reason and self.reason.cause in BROKEN_CAUSES)

    @property
    def retained_for(self) -> str | None:
        return next((hold.reason for hold in self.holds if hold.kind is HoldKind.RETENTION), None)

    @property
    def state(self) -> State:
        if self.reason and self.reason.cause is Cause.HELD:
            return State.HELD
        if self.owner:
            return State.OWNED
        if self.processes and not (self.reason and self.reason.cause is Cause.ERASING):
            return State.HELD
        return State.WITHHELD if self.reason else State.OWNED if self.granted_to else State.FREE


class NodeState(Struct, frozen=True, dict=True):
    inventory: Inventory
    config: Config
    pools: Pools
    usage: Usage
    withheld: Mapping[str, Reason]
    """Advertised or granted devices that could be opened, but must not be handed out now."""
    rules: Rules = {}

    @cached_property
    def _offered_by(self) -> Mapping[str, Pool]:
        return _offered_by(self.pools)

    @cached_property
    def guarded_for_data(self) -> frozenset[str]:
        """The devices that not just any pod may have, or for which we note who has had them."""
        standings = ((i, record.standing) for i, record in self.usage.records.items())
        return frozenset(i for i, each in standings if each and not each.is_open)

    @cached_property
    def by_namespace(self) -> frozenset[str]:
        """The devices at whose gate the namespace counts, for their own sake or their unit's."""
        members = [m for i in self.guarded_for_data for m in self.inventory.member_ids(i)]
        return frozenset(
            [*members, *(d.id for i in members for d in self.inventory.descendants(i))]
        )

    def is_gated(self, resource: str) -> bool:
        """Whatever its `handoffGuard`, no pod may skip the gate to somebody's data."""
        pool = self.pools.get(resource)
        if pool and pool.resource.extended:
            # Kubelet would call the gate for each pod that gets this name by DRA, and fail it.
            return any(grant.resource == resource for grant in self.usage.grants.values())
        if not pool or pool.resource.guard is not Guard.OFF or pool.resource.retain_for:
            return True
        return not self.by_namespace.isdisjoint(pool.offers)

    def reason(self, offer: Offer) -> Reason | None:
        return offer.reason or self.withheld.get(offer.device.id)

    def registrations(self) -> set[str]:
        """Those of the device plugin API. Kubelet restarts no container whose plugin has left, so
        a resource that is out of the configuration stays, with no devices, for its last pods."""
        kept = [name for o in self.usage.owners if not o.claim for name in o.settings]
        kept += (grant.resource for grant in self.usage.grants.values())
        served = (pool.resource for pool in self.pools.values() if pool.resource.api is not Api.DRA)
        return {*kept, *(each.name for each in served)}

    def offers_of(self, resource: str) -> Mapping[str, Offer]:
        """Through the device plugin API."""
        pool = self.pools.get(resource)
        return pool.offers if pool and pool.resource.api is not Api.DRA else {}

    def aliases_of(self, resource: str) -> dict[str, list[str]]:
        """The earlier plugin's IDs that pods still have, each with our devices behind it.

        They stay listed in place of those devices. The scheduler counts the pod against the
        resource, so without its ID the node would seem to have one device fewer.
        """
        offers, given = self.offers_of(resource), self.usage.given
        found = (each for owner in self.usage.owners for each in owner.aliases.items())
        return by_value({i: a for i, a in found if i in offers and given.get(a) == resource})

    def devices_behind(self, resource: str, their_ids: Sequence[str]) -> Sequence[str]:
        """Our IDs for those that kubelet uses, of which some may be aliases."""
        if all(map(self.offers_of(resource).__contains__, their_ids)):
            return their_ids
        aliases = self.aliases_of(resource)
        return [i for each in their_ids for i in aliases.get(each, [each])]

    def pool_of(self, device_id: str) -> Pool | None:
        return self._offered_by.get(device_id)

    def shortfall(self, pool: Pool) -> int:
        """How many fewer than expected it has. One that is owned or withheld is still there."""
        lost = (Cause.GONE, Cause.NOT_BOUND)
        there = sum(not (o.reason and o.reason.cause in lost) for o in pool.offers.values())
        return max((pool.resource.expect or 0) - there, 0)

    def vanished(self) -> dict[str, str]:
        """The advertised devices that are gone from the host, each with its resource."""
        devices = self.inventory.devices
        return {
            i: name for name, pool in self.pools.items() for i in pool.offers if i not in devices
        }

    def busy(self) -> set[str]:
        """Devices for which a new pod would have to wait, or that would split a group."""
        usage, members = self.usage, self.inventory.member_ids
        companions = (member for i in usage.given for member in members(i) if member != i)
        return {*usage.owners_by_device, *usage.processes, *self.withheld, *companions}

    def concerns(self, device: Device) -> bool:
        """Whether somebody has meant it for passthrough."""
        if device.vfio or "vfio" in f"{device.override} {device.driver}":
            return True
        if device.unresponsive:  # there may be no telling, and the operator has to know
            return True
        config = self.config
        return not device.is_bridge and bool(
            config.resource_for(device) or config.doubt_about(device)
        )

    def offered(self) -> Iterator[DeviceStatus]:
        for pool in self.pools.values():
            for offer in pool.offers.values():
                yield self._status(offer.device, pool.resource, self.reason(offer))

    def why_broken(self, device_id: str, owner: Owner) -> Reason | None:
        """What has gone wrong with it under that owner."""
        if not (device := self.inventory.devices.get(device_id)):
            return devicereasons.gone(device_id)
        had, now = owner.instances.get(device_id), self.inventory.instance(device)
        if had and had != now and had.startswith(self.inventory.boot_id) and device.inode:
            return devicereasons.replugged(device_id)
        faults = (
            h for h in _holds(device_id, self.inventory, self.usage) if h.kind is HoldKind.FAULT
        )
        return next(map(reasons.on_hold, faults), None)

    def left_with_pods(self) -> Iterator[tuple[str, DeviceStatus]]:
        """The devices that pods still have and nothing offers, each with its resource."""
        for i, owner in {i: o for o in self.usage.owners for i in o.given}.items():
            if not self.pool_of(i):
                device = self.inventory.devices.get(i) or Device(i)
                yield owner.given[i], self._status(device, None, self.why_broken(i, owner))

    def status(self, device: Device) -> DeviceStatus:
        if pool := self.pool_of(device.id):
            return self._status(device, pool.resource, self.reason(pool.offers[device.id]))
        return self._status(device, None, self._why_not_advertised(device))

    def _status(self, device: Device, by: Resource | None, reason: Reason | None) -> DeviceStatus:
        held = holders.of(device.id, self.usage, self.inventory)
        owner, holds = next(iter(held.owners), None), _holds(device.id, self.inventory, self.usage)
        processes = tuple(each for each in held.processes if each.pid or not owner)
        granted_to = self.usage.granted_to.get(device.id)
        standing = self.usage.records.get(device.id, NO_NOTES).standing
        return DeviceStatus(device, by, reason, owner, processes, holds, granted_to, standing)

    def _why_not_advertised(self, device: Device) -> Reason:
        reason = KINDS[device.kind].why_not_passable(device, self.inventory)
        if not reason or reason.cause is Cause.NOT_BOUND:
            reason = why_unidentified(device, self.inventory, self.config) or reason
        if reason:
            return reason
        for member in self.inventory.member_ids(device.id):
            if self.pool_of(member):
                return devicereasons.companion(device, member)
        return devicereasons.not_selected(device)


def compose(
    inventory: Inventory,
    config: Config,
    pools: Pools,
    usage: Usage,
    unserved: Mapping[str, Reason],
    rules: Rules,
) -> NodeState:
    """`unserved` has the devices that we could not serve, with the reason."""
    # Only what is out of the ordinary is looked at, so this costs little on a large or full host.
    touched = {
        *_unknown_to_kubernetes(usage, inventory, pools),
        *(i for i, found in usage.processes.items() if any(each.pod is None for each in found)),
        *(
            h.device
            for holds in usage.holds.values()
            for h in holds
            if h.kind is not HoldKind.RETENTION
        ),
        *(*usage.rival_offers, *usage.rival_grants, *usage.rival_claims),
    }
    touched |= inventory.behind(touched)
    touched = {member for each in touched for member in inventory.member_ids(each)}
    touched.update([made.id for i in touched for made in inventory.descendants(i)])

    withheld, offered_by = {}, _offered_by(pools) if touched else {}
    for device_id in touched:
        pool = offered_by.get(device_id)
        if (pool or device_id in usage.grants) and (
            reason := _why_withheld(device_id, pool, inventory, usage)
        ):
            withheld[device_id] = reason
    return NodeState(inventory, config, pools, usage, {**withheld, **unserved}, rules)


def _unknown_to_kubernetes(usage: Usage, inventory: Inventory, pools: Pools) -> Iterator[str]:
    """What owners reach, unless all there is to know is that this pod has this device."""
    by_api = {
        by_claim: {n: p.offers for n, p in pools.items() if (p.resource.api is Api.DRA) == by_claim}
        for by_claim in (False, True)
    }
    entangled = inventory.grouped.union(inventory.with_children) if usage.owners else frozenset()
    for owner in usage.owners:
        counted, given = by_api[owner.claim is not None], owner.given
        for i in owner.members:
            if owner.aliases or i in entangled or i not in counted.get(given.get(i, ""), ()):
                yield i


def _is_counted(device_id: str, owner: Owner, resource: Resource) -> bool:
    return _same_api(owner, resource) and owner.given.get(device_id) == resource.name


def _same_api(owner: Owner, resource: Resource) -> bool:
    return (owner.claim is not None) == (resource.api is Api.DRA)


def _offered_by(pools: Pools) -> dict[str, Pool]:
    found: dict[str, Pool] = {}
    for pool in reversed(list(pools.values())):
        found |= dict.fromkeys(pool.offers, pool)
    return found


def _family(device_id: str, inventory: Inventory) -> list[str]:
    """What is wrong with one member of a unit, or with the card above, is wrong with them all."""
    made_of = (*reversed(inventory.parents(device_id)), device_id)
    return [member for each in made_of for member in inventory.member_ids(each)]


def _holds(device_id: str, inventory: Inventory, usage: Usage) -> tuple[Hold, ...]:
    family = _family(device_id, inventory) if usage.holds else ()
    return tuple(hold for member in family for hold in usage.holds.get(member, ()))


def _why_withheld(
    device_id: str, pool: Pool | None, inventory: Inventory, usage: Usage
) -> Reason | None:
    """A change comes last, since it only waits for what the others name."""
    holds = _holds(device_id, inventory, usage)
    for kind in HoldKind.FAULT, HoldKind.QUARANTINE:  # a quarantine does not mend a fault
        if lasting := [hold for hold in holds if hold.kind is kind]:
            return reasons.on_hold(lasting[0])
    for member in _family(device_id, inventory):
        if member in usage.rival_offers:
            return holderreasons.other_plugin(member, usage.rival_offers[member])
    changes = [hold for hold in holds if hold.kind is HoldKind.CHANGE]
    # A retained device stays Healthy, since its own VM must be able to come back.
    if data := [h for h in holds if h.kind not in (HoldKind.CHANGE, HoldKind.RETENTION)]:
        return retentionreasons.on_hold(data[0])
    taken = _why_taken(device_id, pool.resource, inventory, usage) if pool else None
    return taken or next(map(reasons.on_hold, changes), None)


def _why_taken(
    device_id: str, resource: Resource, inventory: Inventory, usage: Usage
) -> Reason | None:
    """Unhealthy only where Kubernetes would not know of the holder by itself.

    A pod's own device stays Healthy: the pod must survive a kubelet restart, and its successor
    should wait at the gate, not fail.
    """
    held = holders.of(device_id, usage, inventory)
    # Only `enable` points at an unreadable process, and an owner is explanation enough for that.
    # Our own commands are done in a moment, or have a hold of their own. The gate waits for them.
    outsiders = [
        process
        for process in held.processes
        if process.pod is None
        and process.command not in names.OWN_COMMANDS
        and not (held.owners and process.evidence in (Evidence.UNREADABLE, Evidence.ENABLED))
    ]
    if outsiders and resource.guard is not Guard.OFF:
        return holderreasons.held_by_processes(device_id, outsiders)
    given = usage.given.get(device_id) == resource.name and resource.api is Api.DEVICE_PLUGIN
    for owner in held.owners:
        counted = _is_counted(device_id, owner, resource)
        outlives_pod = owner.claim and owner.claim.consumers and not _same_api(owner, resource)
        if outlives_pod or device_id in owner.aliases or not (counted or given):
            return holderreasons.owned(device_id, owner)
    for member in sorted(holders.scope(device_id, inventory)):
        if member in usage.rival_claims:
            return holderreasons.claimed_elsewhere(device_id, usage.rival_claims[member])
        if member in usage.rival_grants:
            return holderreasons.granted_elsewhere(member, usage.rival_grants[member])
    return None
