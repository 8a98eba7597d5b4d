"""The gate: gathers the facts for `core.handoff`, and does what its verdict says."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.handoff import gatefacts, holderreasons, holders, rule
from deviceplugin.core.handoff.gatefacts import ClaimStatus, Request
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Awaited, Pass, Refuse, Wait
from deviceplugin.core.offers import kinds
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import Presence
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import assessment, policies, updates
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.policies import ReclaimRule, ReclaimRules
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.node import accounts, freshlook
from deviceplugin.node.freshlook import FreshLook
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.holders import SCAN_SECONDS, HolderWatch
from deviceplugin.node.meter import Meter
from deviceplugin.node.namespaces import Namespaces
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.pods import Pods
from deviceplugin.node.retention import OutdatedLook
from deviceplugin.node.retentiontracker import RetentionTracker
from deviceplugin.node.tasks import Latest, first_of, in_thread
from deviceplugin.store import locks

log = logging.getLogger(__name__)
_T = TypeVar("_T")
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 3
_UNKNOWN_POLL_SECONDS = 1
_BEFORE_THE_HOLDER_SCAN = Awaited.OWNER, Awaited.RETENTION, Awaited.LOCK, Awaited.UNKNOWN
"""A scan of the processes counts only if it begins after these have ended."""


class Gate:
    def __init__(
        self,
        states: Latest[NodeState],
        ownership: Ownership,
        hardware: Hardware,
        holders: HolderWatch,
        pods: Pods,
        retention: RetentionTracker,
        namespaces: Namespaces,
    ) -> None:
        self._paths, self._store = hardware.settings.machine, hardware.settings.store
        self._states = states
        self._ownership = ownership
        self._hardware = hardware
        self._rescan = hardware.changed
        self._holders = holders
        self._pods = pods
        self._retention = retention
        self._namespaces = namespaces
        self.meter = Meter()

    @property
    def claims(self) -> Mapping[str, Owner]:
        """The record of each claim, by its UID. Unlike the node's state, this never lags."""
        return {owner.claim.uid: owner for owner in self._ownership.ledger.owners if owner.claim}

    async def enter(self, request: Request, called: float, deadline: float) -> None:
        """Return once the pod owns its units, or raise Refused, worded for it, by the deadline."""
        who = f"pod {request.name or request.pod}" if request.pod else "a pod"
        about = {"resource": (resource := next(iter(request.starting.values())))}
        holder, scan_after = None, called
        try:
            async with asyncio.timeout_at(deadline), self._holders.awaited():
                request = await self._with_namespace_uid(request)
                while True:
                    if name := self._late_name(request):
                        request = await self._with_namespace_uid(replace(request, name=name))
                    before = self._states.value, self._holders.latest.value
                    if not isinstance(
                        verdict := await self._try(request, called, scan_after), Wait
                    ):
                        break
                    if verdict.awaited in _BEFORE_THE_HOLDER_SCAN:
                        scan_after = time.monotonic()
                    self._prompt(verdict.awaited, scan_after)
                    if verdict.reason and verdict.reason != holder:
                        log.info("%s waits: %s", who, holder := verdict.reason)
                        self._pods.kept_waiting(request, holder, refused=False)
                    await self._news(verdict.awaited, request, *before)
        except (TimeoutError, Refused) as error:
            unsure = holderreasons.unfinished_look(request.starting)
            refusal = error if isinstance(error, Refused) else Refused(holder or unsure)
            log.warning("refused %s: %s", who, refusal, extra=about)
            self._pods.kept_waiting(request, refusal.reasons[0], refused=True)
            self.meter.handoff(
                resource, time.monotonic() - called if holder else None, refused=True
            )
            raise Refused(*(r.told_to(request.tenant.namespace) for r in refusal.reasons)) from None
        if verdict.warning:
            log.warning("%s", verdict.warning, extra=about)
        log.info("%s may start with %s", who, ", ".join(request.starting), extra=about)
        self.meter.handoff(resource, time.monotonic() - called if holder else None, refused=False)

    async def _with_namespace_uid(self, request: Request) -> Request:
        if (namespace := request.tenant.namespace) and self._goes_by_namespace(request):
            return replace(request, namespace_uid=await self._namespaces.uid(namespace))
        return request

    def _late_name(self, request: Request) -> str | None:
        """The name of a pod that came to the gate while kubelet did not answer."""
        if request.name or request.is_disputed or not request.pod:
            return None
        name = self._pods.account.pod_names.get(request.pod) or self._stored_name(request.pod)
        return None if self.is_disputed(request.pod, name, _their_ids(request)) else name

    def _prompt(self, awaited: Awaited, scan_after: float) -> None:
        """Asks for the look that a pod is waiting for."""
        if awaited is Awaited.HOLDER_SCAN:
            self._holders.prompt(scan_after)
        if awaited in (Awaited.HARDWARE_SCAN, Awaited.UNKNOWN):
            self._rescan.set()
        if awaited is Awaited.UNKNOWN:
            self._pods.changed.set()

    async def _news(
        self, awaited: Awaited, request: Request, state: NodeState, scan: HolderScan
    ) -> None:
        """The loops watch the holders for all who wait. A try of our own is only the safety net."""
        if awaited is Awaited.UNKNOWN:
            await asyncio.sleep(_UNKNOWN_POLL_SECONDS)
        elif state is self._states.value and scan is self._holders.latest.value:
            is_watched = awaited in (Awaited.OWNER, Awaited.PROCESS, Awaited.RETENTION)
            within = _RETRY_SECONDS if is_watched else _POLL_SECONDS
            with self._pods.awaited(self._scope(request)):
                await first_of(self._states.changed(within), self._holders.latest.changed())

    async def _try(self, request: Request, called: float, scan_after: float) -> Pass | Wait:
        ownership, around, asking = self._ownership, self._scope(request), _asking(request)
        async with ownership.checked(around, asking) as records:
            state = self._states.value
            wanted = locks.of_units(kinds.units_of(around, state.inventory))
            with locks.Lock(self._store, wanted) as lock:
                fresh = await in_thread(
                    freshlook.under_lock, lock, self._paths, state, request.starting, around
                )
                if not fresh:
                    return await self._carry_out(self._locked_out(request), request, records)
                if not self._scope(request) <= around:
                    return Wait(Awaited.HARDWARE_SCAN)  # a unit has grown since we read its owners
                try:
                    decided = await self._decide(request, records, fresh, called, scan_after)
                except OutdatedLook:
                    return Wait(Awaited.HARDWARE_SCAN)
                verdict = await self._carry_out(decided, request, records)
            if isinstance(verdict, Wait):
                return verdict
        # The write has taken time, in which kubelet may have moved on. This look also ends the
        # verdict of any earlier one that the pod was gone.
        async with ownership.checked(around, asking) as records:
            again = self._pods.allocations.since(called, _their_ids(request))
            if reason := rule.why_superseded(request, records.seen, again):
                raise Refused(reason)
        self._pods.passed(request.pod, {*_their_ids(request), *request.others})
        return verdict

    async def _carry_out(
        self, verdict: Pass | Wait | Refuse, request: Request, records: OwnerFacts
    ) -> Pass | Wait:
        ownership, grants = self._ownership, self._pods.open_grants()
        if isinstance(verdict, Pass):
            store = ownership.note if verdict.is_restart else ownership.commit
            waiting = tuple(pod for pod in records.waiting if pod not in _asking(request))
            others = {
                i: g for i, g in grants.items() if i not in (*request.starting, *request.others)
            }
            await store(owners=verdict.owners, waiting=waiting, grants=others)
            return verdict
        waiting = tuple(records.waiting)
        is_barred = isinstance(verdict, Wait) and verdict.awaited is Awaited.RETENTION
        if request.pod and not request.claim and not _is_on_record(request.pod, records, is_barred):
            waiting = tuple(sorted({*waiting, request.pod}))
        self._pods.allocations.handed_over(request.starting if request.pod else ())
        await ownership.note(waiting=waiting, grants=grants)
        if isinstance(verdict, Wait):
            return verdict
        if verdict.reason.cause is not Cause.BAD_REQUEST:
            self._rescan.set()
        raise Refused(verdict.reason)

    def _locked_out(self, request: Request) -> Wait:
        withheld = filter(None, map(self._states.value.withheld.get, request.starting))
        if erasing := next((why for why in withheld if why.is_routine_hold), None):
            return Wait(Awaited.RETENTION, erasing)
        return Wait(Awaited.LOCK, holderreasons.being_changed(request.starting))

    def _goes_by_namespace(self, request: Request) -> bool:
        state = self._states.value
        return not state.by_namespace.isdisjoint(self._scope(request)) or bool(self._rules(request))

    def _rules(self, request: Request) -> ReclaimRules:
        """Those of the devices that the configuration has let go of since they were granted."""
        state, found = self._states.value, dict[str, ReclaimRule]()
        for i in (*request.starting, *request.others):
            grant, device = state.usage.grants.get(i), state.inventory.devices.get(i)
            if grant and device and not state.pool_of(i):
                by = Resource(grant.resource, reclaim_policy=grant.reclaim_policy)
                found |= policies.rules_for(device, by, state.inventory, state.config)
        return found

    def _scope(self, request: Request) -> set[str]:
        return holders.scope([*request.starting, *request.others], self._states.value.inventory)

    async def _decide(
        self,
        request: Request,
        records: OwnerFacts,
        fresh: FreshLook,
        called: float,
        scan_after: float,
    ) -> Pass | Wait | Refuse:
        """The verdict. A pass is given only once what it means for retention is on disk."""
        if not self._goes_by_namespace(request):
            return rule.decide(request, self._facts(request, records, fresh, called, scan_after))
        await self._retention.read()  # a command may have just written
        facts = self._facts(request, records, fresh, called, scan_after)
        situation = self._situation(request, records)
        found, is_stored = self._retention.look(situation)
        facts = replace(facts, standings=found.standings, rules=situation.rules, now=time.time())
        verdict = rule.decide(request, facts)
        if isinstance(verdict, Pass) and (
            verdict.retentions or not (is_stored or verdict.is_restart)
        ):
            await self._store_entry(verdict, facts, situation)
        return verdict

    def _situation(self, request: Request, records: OwnerFacts) -> Situation:
        state = self._states.value
        host, processes = state.inventory, self._holders.latest.value.processes
        users = Users(records.owners, records.waiting, processes, self._pods.account.pod_names)
        is_preparing = self._hardware.latest.stored.is_preparing
        unread = assessment.to_be_read(host, is_preparing, state.usage.pending)
        return Situation(host, state.config, {**state.rules, **self._rules(request)}, users, unread)

    async def _store_entry(
        self, verdict: Pass, facts: gatefacts.GateFacts, situation: Situation
    ) -> None:
        """Raises OutdatedLook if a record has changed since the verdict, as by the host's use."""
        host, changed = situation.host, list[str]()

        def entered(node: NodeRecords) -> NodeRecords:
            reader = StandingReader(node, host, situation.rules)
            for i in verdict.retentions:
                if reader.of(host.devices[i]).version != facts.standings[i].version:
                    changed.append(i)
            for i, retention in () if changed else verdict.retentions.items():
                node = updates.with_retention(node, host.devices[i], host, retention)
            return node

        await self._retention.write(entered, situation)
        if changed:
            raise OutdatedLook(reasons.changed_since(changed[0]))

    def _facts(
        self,
        request: Request,
        records: OwnerFacts,
        fresh: FreshLook,
        called: float,
        scan_after: float,
    ) -> gatefacts.GateFacts:
        state, scan = self._states.value, self._holders.latest.value
        return gatefacts.GateFacts(
            records,
            state.config,
            state.pools,
            state.withheld,
            state.inventory,
            fresh.current,
            scan if scan.began >= scan_after else None,
            accounts.rival_claims(self._pods.account, state.inventory),
            self._pods.allocations.since(called, _their_ids(request)),
            {} if request.claim else state.usage.grants,
            enabled=fresh.enabled,
            unknown=fresh.failure or self._unknown(request),
            is_scan_overdue=time.monotonic() > scan_after + SCAN_SECONDS,
        )

    def _unknown(self, request: Request) -> Reason | None:
        """Why the loops' facts are only as last read, if so."""
        if reason := self._hardware.unknown or self._pods.account.unknown:
            return reason
        if reason := self._retention.outdated:
            keeping_data = {device.id for device in self._states.value.inventory.keeping_data}
            return reason if keeping_data & self._scope(request) else None
        return None

    async def read_kubelet(self, deadline: float) -> accounts.KubeletAccount:
        """Before `enter`, so that other drivers' claims are known too."""
        return await _by(deadline, self._pods.read_account())

    async def unnamed(self, request: Request, deadline: float) -> Request:
        """Adds what is known of who asks, where kubelet's checkpoint does not say."""
        ids = _their_ids(request)
        candidates = await _by(deadline, self._pods.candidates(ids[0]))
        return replace(
            request,
            candidates=candidates,
            is_unnamed_restart=self._pods.allocations.is_restart(ids),
        )

    def is_disputed(self, pod: str, name: str | None, their_ids: Sequence[str]) -> bool:
        """Kubelet names a pod by its UID in one place, and by its name in another."""
        known = self._stored_name(pod)
        return known != name if known and name else self._pods.allocations.predates(pod, their_ids)

    def _stored_name(self, pod: str) -> str | None:
        owners = (owner for owner in self._ownership.ledger.owners if owner.pod == pod)
        return next((owner.name for owner in owners if owner.name), None)

    async def is_gone(self, pod: str) -> bool:
        async with self._ownership.checked(pods=[pod]) as records:
            return pod in records.gone

    async def await_last_process(self, pod: str, within: float) -> None:
        deadline = time.monotonic() + within
        while time.monotonic() < deadline:
            async with self._ownership.checked(pods=[pod]) as records:
                if records.seen.cgroups[pod].presence is not Presence.POPULATED:
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def release(
        self, claim: ClaimStatus, *undo: Callable[[], Awaitable[None]], unprepared: bool
    ) -> Wait | None:
        """The verdict is renewed after each step of `undo`, and the record outlasts them all."""
        for step in (*undo, None):
            async with self._ownership.checked(claim=claim.uid) as records:
                match rule.release(claim, records, unprepared=unprepared):
                    case Refuse(reason):
                        raise Refused(reason)
                    case Wait() as wait:
                        return wait
                    case Pass(owners) if not step:
                        if not (claim.devices and claim.consumers):
                            await self._retention.end_loans({claim.uid})
                        if owners != records.owners:
                            await self._ownership.commit(owners=owners)
            if step:
                await step()
        return None


async def _by(deadline: float, look: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout_at(deadline):
            return await look
    except TimeoutError:
        raise Refused(holderreasons.unfinished_look(["the device"])) from None


def _asking(request: Request) -> frozenset[str]:
    return frozenset([request.pod]) if request.pod else request.candidates


def _their_ids(request: Request) -> list[str]:
    return [request.aliases.get(device_id, device_id) for device_id in request.starting]


def _is_on_record(pod: str, records: OwnerFacts, is_barred: bool) -> bool:
    """One that was only adopted, and may not have the data, is known not to have started."""
    own = (owner for owner in records.owners if owner.pod == pod)
    return bool(records.unreadable) or any(not (is_barred and owner.adopted) for owner in own)
