"""One whole, immutable view of the node, from which every front end and command answers.

`look/observations.py` builds it. `serve` publishes a new one after each change, and a command
builds one for itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric.board import Board
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.offers import kinds
from deviceplugin.core.offers.pools import Offer, Pool, Pools, pool_of, why_unidentified
from deviceplugin.core.pods.owners import Owner, by_value
from deviceplugin.core.pods.processes import Process
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.records import DataState, Standing
from deviceplugin.core.selection.resources import Api, Config, Guard, Policy, Resource
from deviceplugin.core.state import nvlink, withholding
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
"""The causes for which even a pod that has the device already cannot use it."""


class State(StrEnum):
    """A device's state, as `status` shows it. docs/troubleshooting.md explains each."""

    FREE = "free"
    OWNED = "owned"
    HELD = "held"
    WITHHELD = "withheld"


class DeviceStatus(Struct, frozen=True):
    """All that there is to say about one device."""

    device: Device
    resource: Resource | None
    """The resource that offers the device, if any does."""
    reason: Reason | None
    """Why the device is not offered, or is Unhealthy."""
    owner: Owner | None
    processes: tuple[Process, ...]
    holds: tuple[Hold, ...] = ()
    granted_to: str | None = None
    """The name of a pod that has been granted the device, and has yet to pass the gate."""
    standing: Standing | None = None
    """Which namespace's data the device holds. None for a device that keeps no data."""
    lost: Reason | None = None
    """Set if the device has left the bus under its owner. A new pod may still be able to use it."""
    last_path: str | None = None
    """Where the device was, if it is absent."""
    other_reasons: tuple[Reason, ...] = ()
    """The holds that would still withhold the device if `reason` were mended."""
    selected_by: Resource | None = None
    """The resource that selects this drive, even while it is not offered. None if no drive."""

    @property
    def reasons(self) -> tuple[Reason, ...]:
        return (self.reason, *self.other_reasons) if self.reason else ()

    @property
    def is_broken(self) -> bool:
        return bool(self.reason and self.reason.cause in BROKEN_CAUSES)

    @property
    def retained_for(self) -> str | None:
        """The namespace for which the device is kept, if it is."""
        return next((hold.reason for hold in self.holds if hold.kind is HoldKind.RETENTION), None)

    @property
    def state(self) -> State:
        reason = self.reason
        if reason and reason.cause is Cause.HELD:
            return State.HELD
        if self.owner:
            return State.OWNED
        if reason and reason.is_routine_hold:
            return State.WITHHELD  # the process that has the device open is our own eraser
        if self.processes:
            return State.HELD
        if reason:
            return State.WITHHELD
        return State.OWNED if self.granted_to else State.FREE


class NodeState(Struct, frozen=True, dict=True):
    """The hardware, the configuration and who has what, at one moment."""

    inventory: Inventory
    config: Config
    pools: Pools
    usage: Usage
    withheld: Mapping[str, Reason]
    """The offered or granted devices that could be opened, but must not be handed out now."""
    rules: ReclaimRules = {}
    board: Board | None = None
    """The NVLink partitions. None without `fabric`, or until Fabric Manager has listed them."""

    def pool_of(self, device_id: str) -> Pool | None:
        return pool_of(device_id, self.pools)

    def offers_of(self, resource: str) -> Mapping[str, Offer]:
        """What the resource offers through the device plugin API. Nothing, if it is on DRA."""
        pool = self.pools.get(resource)
        return pool.offers if pool and pool.resource.api is not Api.DRA else {}

    def reason(self, offer: Offer) -> Reason | None:
        """Why an offered device is Unhealthy, if it is."""
        return offer.reason or self.withheld.get(offer.device.id)

    @cached_property
    def under_retention(self) -> frozenset[str]:
        """The devices that not just any pod may have, or of which we note who has had them."""
        standings = ((i, notes.standing) for i, notes in self.usage.notes.items())
        return frozenset(i for i, standing in standings if standing and not standing.is_open)

    @cached_property
    def needing_namespace(self) -> frozenset[str]:
        """The devices for which the gate needs a pod's namespace.

        They are the units of the devices `under_retention`, and whatever is made of those.
        """
        members = [m for i in self.under_retention for m in self.inventory.member_ids(i)]
        made = [device.id for member in members for device in self.inventory.descendants(member)]
        return frozenset(members + made)

    def is_gated(self, resource: str) -> bool:
        """Whether kubelet is to call PreStartContainer for this resource."""
        pool = self.pools.get(resource)
        if pool and pool.resource.extended:
            # Kubelet would call the gate for each pod that gets this name by DRA, and fail it.
            return any(grant.resource == resource for grant in self.usage.grants.values())
        if not pool or pool.resource.guard is not Guard.OFF or pool.resource.retain_for:
            return True
        # Even under `handoffGuard: false`, no pod may skip the gate to somebody's data.
        return not self.needing_namespace.isdisjoint(pool.offers)

    def registrations(self) -> set[str]:
        """The resources that are to be registered with kubelet's device plugin API.

        Kubelet restarts no container whose plugin has left. So a resource that is out of the
        configuration stays registered, with no devices, for as long as a pod has it.
        """
        wanted = {name for name, pool in self.pools.items() if pool.resource.api is not Api.DRA}
        wanted.update(grant.resource for grant in self.usage.grants.values())
        for owner in self.usage.owners:
            if not owner.claim:
                wanted.update(owner.settings)
        return wanted

    def aliases_of(self, resource: str) -> dict[str, list[str]]:
        """The earlier plugin's IDs that pods still have, each with our devices behind it.

        They stay listed beside those devices. The scheduler counts the pod against the resource,
        so without its ID the node would seem to have one device fewer.
        """
        offers, given = self.offers_of(resource), self.usage.given
        in_use = {
            device_id: alias
            for owner in self.usage.owners
            for device_id, alias in owner.aliases.items()
            if device_id in offers and given.get(alias) == resource
        }
        return by_value(in_use)

    def devices_behind(self, resource: str, their_ids: Sequence[str]) -> Sequence[str]:
        """Our IDs for those that kubelet uses, of which some may be aliases."""
        offers = self.offers_of(resource)
        if all(their_id in offers for their_id in their_ids):
            return their_ids
        aliases = self.aliases_of(resource)
        return [i for their_id in their_ids for i in aliases.get(their_id, [their_id])]

    def shortfall(self, pool: Pool) -> int:
        """How many devices the pool lacks of its `expect`. Owned or withheld ones count.

        With `onDemand` it is the cards that count, whatever each of them serves just now.
        """
        if pool.resource.is_on_demand:
            there = sum(pool.resource.name in card.resources for card in self.config.card_goals)
        else:
            lost = (Cause.GONE, Cause.NOT_BOUND)
            there = sum(not (o.reason and o.reason.cause in lost) for o in pool.offers.values())
        return max((pool.resource.expect or 0) - there, 0)

    def vanished(self) -> dict[str, str]:
        """The offered devices that are gone from the host, each with its resource."""
        devices = self.inventory.devices
        return {
            i: name
            for name, pool in self.pools.items()
            for i, offer in pool.offers.items()
            if i not in devices and not self._is_in_another_port(offer.device)
        }

    def _is_in_another_port(self, gone: Device) -> bool:
        """Whether a USB device that has left its port shows its serial in another."""
        alike = self.inventory.with_serial(gone.serial) if gone.usb else []
        return any(device.usb_id == gone.usb_id for device in alike)

    def busy(self, usage: Usage) -> set[str]:
        """The devices for which a new pod would have to wait, or that would split a group.

        `usage` says which pods and processes have what, and may be newer than this state.
        """
        members = self.inventory.member_ids
        held = {*usage.holders.owners_by_device, *usage.processes}
        companions = (member for i in usage.given for member in members(i) if member != i)
        # A borrower may have ended already, but the erase of its drive is still to come.
        lent = (member for i in self._with_data_state(DataState.LENT) for member in members(i))
        return held.union(self.withheld, companions, lent)

    def retained_in_shared_pools(self) -> set[str]:
        """The retained devices that their VM is not meant to come back to, as under `erase`.

        Any pod can start on the free devices beside them, so those are handed out first.
        """
        found: set[str] = set()
        for device_id in self._with_data_state(DataState.RETAINED):
            rule = self.rules[device_id]
            if rule.policy is not Policy.RETAIN or rule.until_reboot:
                found.update(self.inventory.member_ids(device_id))
        return found

    def _with_data_state(self, wanted: DataState) -> Iterator[str]:
        """The devices that a pod can reach, and whose data is in that state."""
        for device_id in self.rules:
            standing = self.usage.notes.get(device_id, NO_NOTES).standing
            if standing and standing.retention.state is wanted:
                yield device_id

    def concerns(self, device: Device) -> bool:
        """Whether the device is meant for passthrough, or may be.

        Reports show these devices by default, and a quarantine of the whole node covers them.
        """
        if device.vfio or "vfio" in (device.override or "") or "vfio" in (device.driver or ""):
            return True
        if device.unresponsive:  # there may be no telling, and the operator has to know
            return True
        if device.is_bridge:
            return False
        if (card := self.config.card_goal(device)) and card.id == device.id:
            return True
        if device.usb and device.id in self.usage.holders.owners_by_device:
            return True  # it may have come back under its pod with an ID that nothing selects
        return bool(self.config.resource_for(device) or self.config.doubt_about(device))

    def why_broken(self, device_id: str, owner: Owner) -> Reason | None:
        """What has gone wrong with the device since that owner got it, if anything has."""
        host = self.inventory
        if reason := self._why_lost(device_id, owner):
            return reason
        for hold in withholding.holds_on(device_id, host, self.usage):
            if hold.kind is HoldKind.FAULT:
                return reasons.on_hold(hold)
        return self.link_troubles.get(device_id)

    @cached_property
    def link_troubles(self) -> Mapping[str, Reason]:
        """What is wrong with the NVLink partition of each GPU that a running pod has."""
        return nvlink.troubles(self.inventory, self.pools, self.usage, self.board)

    def losses(self) -> Iterator[tuple[str, Owner, Reason]]:
        """Each device that has left the bus under a pod, back or not, with that pod."""
        for owner in self.usage.owners:
            for device_id in owner.given:
                if reason := self._why_lost(device_id, owner):
                    yield device_id, owner, reason

    def _why_lost(self, device_id: str, owner: Owner) -> Reason | None:
        """How the owner has lost a device that it was given, and what that device has become."""
        device, resource = self.inventory.devices.get(device_id), owner.given[device_id]
        kind = kinds.of_id(device_id)
        if device is None:
            return kind.why_gone_from_owner(device_id, resource, self._free_offers(resource))
        if _was_replugged(device, owner, self.inventory):
            return kind.why_replugged_under_owner(device, resource, self.config)
        return None

    def _free_offers(self, resource: str) -> list[str]:
        """The resource's Healthy devices that no pod has."""
        offers = self.offers_of(resource).items()
        return [i for i, offer in offers if not (self.reason(offer) or self.usage.is_taken(i))]

    def offered(self) -> Iterator[DeviceStatus]:
        """The status of every offered device, pool by pool."""
        for pool in self.pools.values():
            for offer in pool.offers.values():
                yield self.status_with(offer.device, pool.resource, self.reason(offer))

    def left_with_pods(self) -> Iterator[tuple[str, DeviceStatus]]:
        """The devices that pods still have and nothing offers, each with its resource."""
        owners = {device_id: owner for owner in self.usage.owners for device_id in owner.given}
        for device_id, owner in owners.items():
            if not self.pool_of(device_id):
                device = self.inventory.devices.get(device_id) or Device(device_id)
                status = self.status_with(device, None, self.why_broken(device_id, owner))
                yield owner.given[device_id], status

    def status(self, device: Device) -> DeviceStatus:
        """The status of any device, offered or not."""
        if pool := self.pool_of(device.id):
            return self.status_with(device, pool.resource, self.reason(pool.offers[device.id]))
        return self.status_with(device, None, self._why_not_offered(device))

    def status_with(
        self, device: Device, resource: Resource | None, reason: Reason | None
    ) -> DeviceStatus:
        """The status of a device whose resource and reason the caller knows."""
        found = self.usage.holders.of(device.id, self.inventory)
        owner = found.owners[0] if found.owners else None
        was_given = owner is not None and device.id in owner.given
        holds = withholding.holds_on(device.id, self.inventory, self.usage)
        return DeviceStatus(
            device,
            resource,
            reason,
            owner,
            # A process without a PID only says "open", which is no news beside an owner.
            tuple(process for process in found.processes if process.pid or not owner),
            holds,
            self.usage.granted_to.get(device.id),
            self.usage.notes.get(device.id, NO_NOTES).standing,
            self._why_lost(device.id, owner) if owner and was_given else None,
            other_reasons=self._other_reasons(reason, holds),
            selected_by=self._selector_of_drive(device, resource),
        )

    def _other_reasons(self, reason: Reason | None, holds: Sequence[Hold]) -> tuple[Reason, ...]:
        # A companion is never offered, and the device that it goes with shows their holds.
        if not (reason and holds) or reason.cause is Cause.COMPANION:
            return ()
        return tuple(r for r in withholding.reasons_of_holds(holds, self.usage) if r != reason)

    def _selector_of_drive(self, device: Device, offered_as: Resource | None) -> Resource | None:
        if device.id not in self.usage.notes or not device.is_storage:
            return None
        return offered_as or self.config.resource_for(device)

    def is_left_out_by_assignment(self, device: Device) -> bool:
        """Whether the device's card is meant to be something else just now, or nothing."""
        if not self.config.card_goal(device) or device.problem:
            return False
        return not any(map(self.config.resource_for, self.inventory.members(device)))

    def _why_not_offered(self, device: Device) -> Reason:
        card = self.config.card_goal(device)
        if card and self.is_left_out_by_assignment(device):
            return assignmentreasons.not_offered(device.id, card)
        reason = kinds.of(device).why_not_passable(device, self.inventory)
        if not reason or reason.cause is Cause.NOT_BOUND:
            reason = why_unidentified(device, self.inventory, self.config) or reason
        if reason:
            return reason
        for member in self.inventory.member_ids(device.id):
            if self.pool_of(member):
                return devicereasons.companion(device, member)
        for hold in withholding.holds_on(device.id, self.inventory, self.usage):
            if hold.kind is HoldKind.CHANGE:  # it was left out on purpose, and is to go back
                return reasons.on_hold(hold)
        missed = kinds.of(device).why_selector_misses(device, self.inventory, self.config)
        return missed or devicereasons.not_selected(device)

    def missed_usb_devices(self) -> dict[str, Reason]:
        """The USB devices that a selector seems to mean, and does not select."""
        host = self.inventory
        return {
            device.id: reason
            for device in host.devices.values()
            if (reason := kinds.of(device).why_selector_misses(device, host, self.config))
        }


def _was_replugged(device: Device, owner: Owner, host: Inventory) -> bool:
    """Whether the device has been made anew in this boot, since the owner got it."""
    then = owner.instances.get(device.id)
    is_instance_known = host.devices.get(device.parent or "", device).inode != 0
    if not (then and then.startswith(host.boot_id) and is_instance_known):
        return False
    return then != host.instance(device)


def compose(
    inventory: Inventory,
    config: Config,
    pools: Pools,
    usage: Usage,
    unserved: Mapping[str, Reason],
    rules: ReclaimRules,
) -> NodeState:
    """The node's state, with `withheld` worked out from these facts.

    `unserved` has the devices that `serve` withholds because it cannot write their CDI spec, or
    cannot read the holds. Its reason replaces any other in `withheld`.
    """
    board = nvlink.board(inventory, config, pools, usage)
    withheld = nvlink.withheld(pools, usage, board)
    withheld |= withholding.withheld(inventory, pools, usage)
    withheld |= unserved
    return NodeState(inventory, config, pools, usage, withheld, rules, board)
