"""The gate: keeps a container from starting until its pod owns its devices.

Kubelet calls the gate just before it starts a container, through PreStartContainer or DRA's
Prepare. The gate decides nothing itself. It gathers facts for `core/handoff/rule.py`, and does what
the verdict says. One *try* goes like this:

1. Take the ledger's lock, and read the cgroups of the pod and of its devices' owners. So two pods
   never pass at once.
2. Take the units' locks, and read the devices afresh. So no command changes them meanwhile.
3. Ask the rule. If it says Pass, store the pod as the owner.
4. Check that kubelet has not moved on to another pod while that was being written.

If the rule says Wait, the gate lets go of both locks, prompts the look that the pod is waiting for,
and tries again when there is news. At the call's deadline it refuses, and kubelet calls again.

If all that a pod lacks is its NVLink partition, the gate takes the board's lock, has the partition
activated, and makes the next try before it lets go.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.handoff import holderreasons, holders, rule
from deviceplugin.core.handoff.gatefacts import GateFacts, Request
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Awaited, Linking, Pass, Refuse, Verdict, Wait
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Guard
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.threads import in_thread
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.look.settings import Settings
from deviceplugin.node.granting import Allocations
from deviceplugin.node.handoff import freshlook
from deviceplugin.node.handoff.askers import Askers
from deviceplugin.node.handoff.freshlook import FreshLook
from deviceplugin.node.handoff.gateretention import GateRetention
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.handoff.processwatch import SCAN_SECONDS, ProcessWatch
from deviceplugin.node.handoff.waits import GateWaits
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.node.reports.meter import Meter
from deviceplugin.store import locks
from deviceplugin.tasks import Latest, first_of

if TYPE_CHECKING:
    from deviceplugin.node.handoff.fabrickeeper import FabricKeeper

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SLOW_POLL_SECONDS = 1
_SCAN_AHEAD_SECONDS = 0.5
_SAFETY_NET_SECONDS = 3
_WATCHED_BY_THE_LOOPS = Awaited.OWNER, Awaited.PROCESS, Awaited.RETENTION
"""The end of these waits brings a new state or scan, so a try of our own is only a safety net."""
_POLLED_SLOWLY = Awaited.UNKNOWN, Awaited.PARTITION
_BEFORE_THE_HOLDER_SCAN = Awaited.OWNER, Awaited.RETENTION, Awaited.LOCK, *_POLLED_SLOWLY
"""A scan of the processes counts only if it begins after these waits have ended."""


class _Call(Struct):
    """One call from kubelet, for as long as it is at the gate."""

    request: Request
    began: float
    scan_after: float
    """Only a scan of the processes that begins after this moment counts."""
    waited_for: Reason | None = None
    """Why the call has last had to wait, if it has."""
    activated: Linking | None = None
    """What has been activated for the pod. Set only while the call has the board's lock."""


class Gate:
    """The gate of the whole node, for both APIs."""

    def __init__(
        self,
        settings: Settings,
        states: Latest[NodeState],
        *,
        ledger: LiveLedger,
        hardware: HardwareWatch,
        pods: PodWatch,
        processes: ProcessWatch,
        retention: GateRetention,
        askers: Askers,
        allocations: Allocations,
        waits: GateWaits,
        fabric: Callable[[], "FabricKeeper"],
    ) -> None:
        self._settings, self._states = settings, states
        self._ledger, self._hardware, self._retention = ledger, hardware, retention
        self._pods, self._processes = pods, processes
        self._askers, self._allocations, self._waits = askers, allocations, waits
        self._fabric = fabric
        self.meter = Meter()

    async def enter(self, request: Request, began: float, deadline: float) -> None:
        """Returns once the pod owns its devices. `began` is when kubelet made the call.

        Raises Refused by the deadline otherwise, in words that the pod's namespace may read.
        """
        call = _Call(request, began, scan_after=began)
        try:
            async with asyncio.timeout_at(deadline):
                with self._processes.urgently():
                    verdict = await self._try_until_passed(call)
        except TimeoutError:
            reason = call.waited_for or holderreasons.unfinished_look(request.starting)
            raise self._refused(call, Refused(reason)) from None
        except Refused as refusal:
            raise self._refused(call, refusal) from None
        self._report_pass(call, verdict)

    async def _try_until_passed(self, call: _Call) -> Pass:
        call.request = await self._retention.with_namespace_uid(call.request)
        await self._scan_ahead(call)
        while True:
            if name := self._askers.late_name(call.request):
                named = replace(call.request, name=name)
                call.request = await self._retention.with_namespace_uid(named)
            state, scan = self._states.value, self._processes.latest.value
            verdict = await self._try(call)
            if isinstance(verdict, Wait) and verdict.linking:
                verdict = await self._activate_and_try(call)
            if isinstance(verdict, Pass):
                return verdict
            self._report_wait(call, verdict)
            self._prompt(call, verdict.awaited)
            await self._await_news(call, verdict.awaited, state, scan)

    async def _activate_and_try(self, call: _Call) -> Pass | Wait:
        """Has the pod's partitions activated, and tries again while nobody else can change them."""
        keeper = self._fabric()
        if keeper.unreachable:
            return Wait(Awaited.PARTITION, keeper.unreachable)
        async with keeper.lock:
            verdict = await self._try(call)  # another pod may have come first, while we queued
            if isinstance(verdict, Pass) or not verdict.linking:
                return verdict
            if reason := await keeper.activate(verdict.linking):
                return Wait(Awaited.PARTITION, reason)
            call.activated = verdict.linking
            try:
                return await self._try(call)
            finally:
                call.activated = None

    async def _scan_ahead(self, call: _Call) -> None:
        """Spares most pods a first try, which could only find that the processes need a scan.

        A pod with another owner in its way goes without: the scan has to follow that one's end.
        """
        state = self._states.value
        owners = state.usage.holders.owners_by_device
        pods = {owner.pod for i in self._scope(call.request) for owner in owners.get(i, ())}
        if Guard.FULL in state.config.guards and pods <= {call.request.pod}:
            await self._processes.scan_since(call.scan_after, within=_SCAN_AHEAD_SECONDS)

    async def _try(self, call: _Call) -> Pass | Wait:
        """One try, as this module's docstring tells it. Raises Refused if the rule refuses.

        A pod that is refused in step 4 stays in the ledger, like any owner, until it is replaced.
        """
        request, scope = call.request, self._scope(call.request)
        async with self._ledger.locked(scope, request.possible_pods) as known:
            verdict = await self._try_with_units_locked(call, known, scope)
        if isinstance(verdict, Wait):
            return verdict

        # This second look also ends any earlier finding that the pod itself was gone.
        async with self._ledger.locked(scope, request.possible_pods) as known:
            if reason := rule.why_superseded(request, known.seen, self._reallocated(call)):
                raise Refused(reason)
        self._waits.end([request.pod])
        self._allocations.passed({*request.their_ids, *request.devices})
        self._pods.expect_start()
        return verdict

    async def _try_with_units_locked(
        self, call: _Call, known: OwnerFacts, scope: set[str]
    ) -> Pass | Wait:
        request, state, settings = call.request, self._states.value, self._settings
        wanted = locks.of_units(kinds.units_of(scope, state.inventory))
        with locks.Lock(settings.store, wanted) as lock:
            fresh = await in_thread(
                freshlook.under_lock, lock, settings.machine, state, request.starting, scope
            )
            if not fresh:
                return await self._carry_out(self._wait_for_lock(request), request, known)
            if not self._scope(request) <= scope:
                return Wait(Awaited.HARDWARE_SCAN)  # a unit has grown since we read its owners
            try:
                verdict = await self._decide(call, known, fresh)
            except OutdatedLook:
                return Wait(Awaited.HARDWARE_SCAN)
            return await self._carry_out(verdict, request, known)

    def _scope(self, request: Request) -> set[str]:
        return holders.scope(request.devices, self._states.value.inventory)

    def _reallocated(self, call: _Call) -> list[str]:
        """The starting devices that kubelet has allocated again since it made the call."""
        return self._allocations.allocated_since(call.began, call.request.their_ids)

    def _wait_for_lock(self, request: Request) -> Wait:
        """The wait for a command that has a unit's lock. If that is the eraser, it says so."""
        for device_id in request.starting:
            reason = self._states.value.withheld.get(device_id)
            if reason and reason.is_routine_hold:
                return Wait(Awaited.RETENTION, reason)
        return Wait(Awaited.LOCK, holderreasons.being_changed(request.starting))

    async def _decide(self, call: _Call, known: OwnerFacts, fresh: FreshLook) -> Verdict:
        gather = partial(self._facts, call, known, fresh)
        if self._retention.concerns(call.request):
            return await self._retention.decide(call.request, gather)
        return rule.decide(call.request, gather())

    def _facts(self, call: _Call, known: OwnerFacts, fresh: FreshLook) -> GateFacts:
        state, scan, kubelet = self._states.value, self._processes.latest.value, self._pods.kubelet
        linked = self._ledger.current.linked_in(state.inventory.boot_id)
        unknown = fresh.failure or self._hardware.unknown or kubelet.unknown
        return GateFacts(
            ownership=known,
            config=state.config,
            pools=state.pools,
            withheld=state.withheld,
            inventory=state.inventory,
            current=fresh.current,
            scan=scan if scan.began >= call.scan_after else None,
            rival_claims=kubelet.rival_claims(state.inventory),
            reallocated=self._reallocated(call),
            grants={} if call.request.claim else state.usage.grants,
            enabled=fresh.enabled,
            unknown=unknown or self._retention.why_unknown(call.request),
            is_scan_overdue=time.monotonic() > call.scan_after + SCAN_SECONDS,
            linked=linked.gpus if linked else (),
            activated=call.activated,
        )

    async def _carry_out(
        self, verdict: Verdict, request: Request, known: OwnerFacts
    ) -> Pass | Wait:
        """Writes the verdict into the ledger, and raises Refused if it is a refusal."""
        if isinstance(verdict, Pass):
            await self._store_owner(verdict, request, known)
            return verdict
        await self._store_waiting(verdict, request, known)
        if isinstance(verdict, Wait):
            return verdict
        if verdict.reason.cause is not Cause.BAD_REQUEST:
            self._hardware.changed.set()  # so that kubelet soon sees the device as Unhealthy
        raise Refused(verdict.reason)

    async def _store_owner(self, verdict: Pass, request: Request, known: OwnerFacts) -> None:
        """A new owner has to be on disk before it starts. A restart goes on without that."""
        store = self._ledger.update if verdict.is_restart else self._ledger.commit
        taken = set(request.devices)
        await store(
            owners=verdict.owners,
            waiting=tuple(pod for pod in known.waiting if pod not in request.possible_pods),
            grants={i: grant for i, grant in self._pods.open_grants().items() if i not in taken},
        )

    async def _store_waiting(
        self, verdict: Wait | Refuse, request: Request, known: OwnerFacts
    ) -> None:
        """Stores that the pod has not started, so that it is not adopted after our next restart.

        Adoption goes by kubelet's checkpoint, which has no DRA claims, so a claim needs no mark.
        The open grants are stored too. A write that fails raises nothing.
        """
        grants, waiting = self._pods.open_grants(), set(known.waiting)
        if request.pod:
            # Kubelet knows of a named pod's grants, so from now on the ledger's copy will do.
            self._allocations.mark_recorded(request.starting)
            if not request.claim and _has_never_started(request.pod, verdict, known):
                waiting.add(request.pod)
        await self._ledger.update(waiting=tuple(sorted(waiting)), grants=grants)

    def _prompt(self, call: _Call, awaited: Awaited) -> None:
        """Asks for the look that the pod is waiting for."""
        if awaited in _BEFORE_THE_HOLDER_SCAN:
            call.scan_after = time.monotonic()
        if awaited is Awaited.HOLDER_SCAN:
            self._processes.prompt(call.scan_after)
        if awaited in (Awaited.HARDWARE_SCAN, Awaited.UNKNOWN):
            self._hardware.changed.set()
        if awaited is Awaited.UNKNOWN:
            self._pods.changed.set()

    async def _await_news(
        self, call: _Call, awaited: Awaited, state: NodeState, scan: HolderScan
    ) -> None:
        """Returns when another try is worth it. The last one began with this state and scan."""
        if awaited in _POLLED_SLOWLY:
            await asyncio.sleep(_SLOW_POLL_SECONDS)
            return
        if state is not self._states.value or scan is not self._processes.latest.value:
            return
        within = _SAFETY_NET_SECONDS if awaited in _WATCHED_BY_THE_LOOPS else _POLL_SECONDS
        with self._waits.awaiting(self._scope(call.request)):
            await first_of(self._states.changed(within), self._processes.latest.changed())

    def _report_wait(self, call: _Call, wait: Wait) -> None:
        if wait.reason and wait.reason != call.waited_for:
            call.waited_for = wait.reason
            log.info("%s waits: %s", _who(call.request), wait.reason)
            self._waits.note(call.request, wait.reason, refused=False)

    def _report_pass(self, call: _Call, verdict: Pass) -> None:
        request, about = call.request, {"resource": _resource(call.request)}
        if verdict.warning:
            log.warning("%s", verdict.warning, extra=about)
        log.info("%s may start with %s", _who(request), ", ".join(request.starting), extra=about)
        self._count(call, refused=False)

    def _refused(self, call: _Call, refusal: Refused) -> Refused:
        """Reports a refusal in full, and returns it as the pod's namespace may read it."""
        request = call.request
        log.warning(
            "refused %s: %s", _who(request), refusal, extra={"resource": _resource(request)}
        )
        self._waits.note(request, refusal.reasons[0], refused=True)
        self._count(call, refused=True)
        return Refused(*(reason.told_to(request.tenant.namespace) for reason in refusal.reasons))

    def _count(self, call: _Call, *, refused: bool) -> None:
        waited = time.monotonic() - call.began if call.waited_for else None
        self.meter.handoff(_resource(call.request), waited, refused=refused)


def _has_never_started(pod: str, verdict: Wait | Refuse, known: OwnerFacts) -> bool:
    """Whether a pod that may not pass now is certain never to have run with its devices."""
    if known.unreadable:
        return False
    entries = [owner for owner in known.owners if owner.pod == pod]
    if isinstance(verdict, Wait) and verdict.awaited is Awaited.RETENTION:
        # A pod that was only adopted, and may not have the data, was taken for an owner by mistake.
        return all(owner.adopted for owner in entries)
    return not entries


def _who(request: Request) -> str:
    return f"pod {request.name or request.pod}" if request.pod else "a pod"


def _resource(request: Request) -> str:
    """The resource under which a call is logged and counted: that of its first device."""
    return next(iter(request.starting.values()))
