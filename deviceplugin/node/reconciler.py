"""Look again, compare, publish.

Three loops look: `Hardware`, `Pods` and `HolderWatch`. None waits for another. Whatever one of them
finds, the loop here composes a new state. An event only says "look now", so a lost event costs
delay and nothing else.
"""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_PREPARE, HoldKind
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.offers import grantreasons, grants, pools
from deviceplugin.core.offers.grants import Grant
from deviceplugin.core.pods.owners import OpenGrant
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import assessment, policies
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Api, Config, Resource
from deviceplugin.core.state.nodestate import NodeState, compose
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.devices import inventory
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.node import accounts, artifacts, history, journal, served
from deviceplugin.node.events import EventRouter
from deviceplugin.node.gate import Gate
from deviceplugin.node.hardware import Hardware, HardwareScan
from deviceplugin.node.holders import HolderWatch
from deviceplugin.node.meter import Meter
from deviceplugin.node.namespaces import Namespaces
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.pods import Pods
from deviceplugin.node.registrations import Registrations
from deviceplugin.node.retentiontracker import RetentionTracker
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, Wakeup, first_of, in_thread, in_thread_once


class Node:
    """All that a front end may use. The loops, the ledger and its lock stay inside `node/`."""

    def __init__(self, settings: Settings) -> None:
        self._stale = Wakeup()
        self.settings = settings
        self.machine = settings.machine
        self.states = Latest(NodeState(Inventory({}, {}), Config(), {}, Usage(), {}))
        self._ownership = Ownership(settings.store, self._stale.set)
        self._hardware = Hardware(settings, self._ownership, self._hardware_was_read)
        self._holders = HolderWatch(self.machine, settings.rescan_interval, self._stale.set)
        self._pods = Pods(self._hardware, self._ownership, self.states, self._stale.set)
        self._retention = RetentionTracker(self._hardware, self.states, self._stale.set)
        self._namespaces = Namespaces(settings, self.states, self._retention)
        self.gate = Gate(
            self.states,
            self._ownership,
            self._hardware,
            self._holders,
            self._pods,
            self._retention,
            self._namespaces,
        )
        self._events = EventRouter(self._hardware, self._pods, self._holders, self._retention)
        self.sockets, self.history = self._events.sockets, self._events.history
        self.scanned_at = self._hardware.latest.began
        """When the hardware in the current state was read."""
        self.started = False
        self.registrations = Registrations()
        self.report_failures: dict[str, str] = {}
        """What keeps the node's VFIONode from being current."""
        self._publishing = asyncio.Lock()

        self._pinned: frozenset[str] = frozenset()
        self._lost_mdevs: frozenset[str] = frozenset()
        self._artifacts = artifacts.Artifacts(self.machine)
        self._not_extended: tuple[str, ...] = ()
        self._kept: artifacts.Kept = {}
        self._unserved: Mapping[str, Reason] = {}

    def claim(self) -> None:
        """Takes the state directory for this instance, or raises Refused."""
        self._hardware.claim()

    @property
    def state(self) -> NodeState:
        return self.states.value

    @property
    def meter(self) -> Meter:
        return self.gate.meter

    @property
    def broken_config(self) -> Reason | None:
        return self._hardware.live_config.problems.reason

    @property
    def started_with_broken_config(self) -> bool:
        return self._hardware.live_config.never_accepted

    @property
    def config_digest(self) -> str:
        return self._hardware.live_config.digest

    @property
    def labels(self) -> Mapping[str, str] | None:
        return self._hardware.live_config.labels

    @property
    def ledger_problem(self) -> Reason | None:
        return self._ownership.problems.reason or self._retention.problems.reason

    def observation(self) -> accounts.Observation:
        state, stored = self.state, self._hardware.latest.stored
        problems = tuple(filter(None, (self.ledger_problem, *stored.problems)))
        return accounts.Observation(state, self._pods.account, state.vanished(), problems, stored)

    def is_registered(self, resource: Resource) -> bool:
        name = DOMAIN if resource.api is Api.DRA else resource.name
        return name in self.registrations.accepted

    async def start(self) -> None:
        """The first state is complete: kubelet fails pods on a list that is not."""
        await self._retention.start()
        await self._hardware.read()
        await asyncio.gather(self._pods.read(), self._holders.start())
        await self._publish()
        self.started = True

    async def refresh(self) -> None:
        """Returns once the state shows what is on disk now."""
        await asyncio.gather(self._hardware.read(), self._retention.read())
        async with self._publishing:
            await self._publish()

    async def run(self) -> None:
        await first_of(
            self._hardware.run(),
            self._pods.run(),
            self._holders.run(),
            self._retention.run(),
            self._namespaces.run(),
            self._events.run(),
            self._publish_loop(),
            history.keep(self.settings.store, self.states),
            served.keep(self.settings, self.states, self._pods.allocations.pending),
        )

    def relabel(self, labels: Mapping[str, str]) -> None:
        live = self._hardware.live_config
        if self.settings.node_labels is None and labels != live.labels:
            live.labels = labels
            self._hardware.changed.set()

    def lacks_extended_names(self, resources: Sequence[str]) -> None:
        self._not_extended = tuple(resources)
        self._stale.set()

    def registering(self, resource: str) -> None:
        self._pods.allocations.registered(resource)

    def just_given(self, resource: str) -> set[str]:
        return self._pods.allocations.just_given(resource)

    async def allocate(self, resource: str, batch: Sequence[Sequence[str]]) -> list[Grant]:
        """Answers from what was last read, and leaves the fresh look to the gate.

        Kubelet admits no other pod meanwhile, and never asks again. So it looks for itself only
        where there is no gate, or where the last read would refuse or is known to be behind.
        """
        now, state, asked = None, self.state, [i for their_ids in batch for i in their_ids]
        is_routine = pools.are_sound(asked, state.offers_of(resource)) and state.is_gated(resource)
        if not is_routine or self._hardware.may_be_behind:
            now = await self._look_again(state.devices_behind(resource, asked))
        granted = [self._grant(resource, their_ids, now) for their_ids in batch]
        state = self.state
        self._pods.allocated(
            resource, self._open_grants(resource, granted), asked, gated=state.is_gated(resource)
        )
        if not state.inventory.grouped.isdisjoint(asked):
            self._stale.set()  # only in a shared group can this change what is advertised
        return granted

    def _open_grants(self, name: str, granted: Sequence[Grant]) -> dict[str, OpenGrant]:
        pools, ids = self.state.pools, (i for each in granted for i in each.ids)
        return {i: pools[name].open_grant(i) for i in ids}

    async def _look_again(self, ids: Sequence[str]) -> Inventory | None:
        """None if the host cannot be read, which is no reason to fail a pod for good."""
        try:
            return await in_thread_once(
                inventory.look_again, self.machine, self.state.inventory, ids
            )
        except CannotLook:
            return None

    def _grant(self, resource: str, their_ids: Sequence[str], fresh: Inventory | None) -> Grant:
        """It sees one container's request and nothing else, so nothing can carry over."""
        state = self.state
        if not (offers := state.offers_of(resource)):
            raise Refused(grantreasons.unknown_id(",".join(their_ids), resource))
        device_ids, now = state.devices_behind(resource, their_ids), fresh or state.inventory
        if fresh or not pools.are_sound(device_ids, offers):
            if state.is_gated(resource):
                now = now.as_last_read()  # the pod waits at the gate until its device can be read
            reason = pools.why_not_grantable(resource, device_ids, state.pools, state.config, now)
            if reason:
                if reason.cause is not Cause.BAD_REQUEST:
                    self._hardware.changed.set()  # or kubelet would go on picking that device
                raise Refused(reason)
        for device_id in sorted(device_ids):
            if (reason := state.withheld.get(device_id)) and reason.refuses_allocate:
                raise Refused(reason)
        return grants.grant(state.pools[resource].resource, device_ids, now)

    def _hardware_was_read(self, changed: bool) -> None:
        if changed:
            now = self._hardware.latest
            self._holders.watch(now.inventory, now.config.guards)
            if self.started:
                self._pods.changed.set()
        self._stale.set()

    async def _publish_loop(self) -> None:
        while True:
            await self._stale.wait()
            async with self._publishing:
                await self._publish()

    async def _publish(self) -> None:
        before, scan = self.state, self._hardware.latest
        host, config, assigned = scan.inventory, scan.config, before.pools
        changed = host is not before.inventory or config is not before.config
        usage = self._usage(scan)
        pinned = usage.pinned(host)
        touches_files = False
        if changed or pinned != self._pinned:
            drained = _taken_by_prepare(before.usage) | _taken_by_prepare(usage)
            previous = pools.without(before.pools, drained) if drained else before.pools
            base, differing = scan.delta or (None, ())
            if base is before.inventory and config is before.config and pinned == self._pinned:
                assigned = pools.reassign(host, config, previous, pinned, differing)
                touches_files = bool(drained) or artifacts.are_touched(assigned, differing, host)
            else:
                touches_files = True
                assigned = await in_thread(pools.assign, host, config, previous, pinned)
            self._pinned, self._lost_mdevs = pinned, pools.lost_mdevs(assigned, host)
        if forgotten := {i for i in self._lost_mdevs if not usage.is_taken(i)}:
            assigned = pools.without(assigned, forgotten)
            self._lost_mdevs -= forgotten
        kept = artifacts.kept_for(usage, assigned)
        awaited = touches_files or scan.began != self.scanned_at or kept != self._kept
        if awaited:
            self._unserved = await in_thread(self._artifacts.write, assigned, kept, host)
            self._kept = kept
        unserved = {i: why for name, why in self._unserved.items() for i in assigned[name].offers}
        if unknown := scan.stored.holds_unknown:
            unserved = dict.fromkeys(host.devices, unknown)

        is_same = assigned is before.pools and host is before.inventory
        rules = before.rules if is_same else policies.rules(host, config, assigned)
        usage = self._usage(scan) if awaited else usage
        found = await self._retention.assess(self._situation(scan, rules, usage))
        usage = usage.with_retention(found)
        state = compose(host, config, assigned, usage, unserved, rules)
        self.scanned_at = scan.began
        if changed or state != before:
            journal.log_changes(before, state)
            self.states.set(state)

    def _situation(self, scan: HardwareScan, rules: ReclaimRules, usage: Usage) -> Situation:
        host, records = scan.inventory, self._retention.records
        # Most pods come and go with no bearing on any record, and must cost nothing here.
        concerned = rules.keys() | records.by_address.keys() | self.state.under_retention
        concerned.update(device.id for device in host.storage)
        users = Users(
            self._ownership.ledger.owners,
            usage.waiting,
            usage.processes,
            self._pods.account.pod_names,
        )
        unread = assessment.to_be_read(host, scan.stored.is_preparing, usage.pending)
        return Situation(host, scan.config, rules, users.of(concerned), unread)

    def _usage(self, scan: HardwareScan) -> Usage:
        usage = accounts.usage(
            scan.inventory,
            self._pods.account,
            self._ownership.ledger,
            self._ownership.gone,
            self._holders.latest.value.processes,
            scan.stored,
        )
        fresh = self._pods.allocations.pending()
        return replace(
            usage,
            given={**usage.given, **{i: grant.resource for i, grant in fresh.items()}},
            grants={**usage.grants, **fresh},
            waits=tuple(self._pods.waits.values()),
            not_extended=self._not_extended,
        )


def _taken_by_prepare(usage: Usage) -> set[str]:
    """The configuration says that these are to go, so they are not to stay listed as lost."""
    holds = (hold for each in usage.holds.values() for hold in each)
    return {hold.device for hold in holds if hold.kind is HoldKind.CHANGE and hold.by == BY_PREPARE}
