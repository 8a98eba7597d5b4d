"""The gate: gathers the facts for `core.handoff`, and does what its verdict says."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from deviceplugin.core import handoff, reasons
from deviceplugin.core.handoff import Awaited, ClaimStatus, Pass, Refuse, Request, Wait
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import Cause, Refused
from deviceplugin.core.usage import Assignment, Owner
from deviceplugin.host import inventory, kubelet
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.holders import Holders
from deviceplugin.node.meter import Meter
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.pods import Pods
from deviceplugin.node.tasks import Latest, in_thread

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class Gate:
    def __init__(
        self,
        states: Latest[NodeState],
        ownership: Ownership,
        hardware: Hardware,
        holders: Holders,
        pods: Pods,
    ) -> None:
        self._paths = hardware.settings.paths
        self._states = states
        self._ownership = ownership
        self._rescan = hardware.changed
        self._holders = holders
        self._pods = pods
        self.meter = Meter()

    @property
    def claims(self) -> Mapping[str, Owner]:
        """The record of each claim, by its UID. Unlike the node's state, this never lags."""
        return {owner.claim.uid: owner for owner in self._ownership.ledger.owners if owner.claim}

    async def enter(self, request: Request, called: float, deadline: float) -> None:
        """Return once the pod owns its groups, or raise Refused by the deadline."""
        who = f"pod {request.name or request.pod}" if request.pod else "a pod"
        about = {"resource": (resource := next(iter(request.starting.values())))}
        holder, scan_after, host = None, time.monotonic(), self._states.value.inventory
        try:
            async with asyncio.timeout_at(deadline), self._holders.awaited():
                while True:
                    if host is not (host := self._states.value.inventory):
                        scan_after = time.monotonic()
                    if not (wait := await self._try(request, called, scan_after)):
                        break
                    if wait.awaited is Awaited.OWNER:
                        scan_after = time.monotonic()
                    elif wait.awaited is Awaited.HOLDER_SCAN:
                        self._holders.prompt(scan_after)
                    elif wait.awaited is Awaited.HARDWARE_SCAN:
                        self._rescan.set()
                    if wait.reason not in (None, holder):
                        log.info("%s waits: %s", who, holder := wait.reason)
                    await self._holders.latest.changed(within=_POLL_SECONDS)
        except (TimeoutError, Refused) as error:
            unsure = reasons.could_not_tell(request.starting, "the look at the host has not ended")
            refusal = error if isinstance(error, Refused) else Refused(holder or unsure)
            log.warning("refused %s: %s", who, refusal, extra=about)
            self.meter.handoff(
                resource, time.monotonic() - called if holder else None, refused=True
            )
            raise refusal from None
        log.info("%s may start with %s", who, ", ".join(request.starting), extra=about)
        self.meter.handoff(resource, time.monotonic() - called if holder else None, refused=False)

    async def _try(self, request: Request, called: float, scan_after: float) -> Wait | None:
        assignments = await self._assignments(request)
        state, scan = self._states.value, self._holders.latest.value
        wanted = (*request.starting, *request.others)
        around = {each for i in wanted for each in handoff.scope(i, state.inventory)}
        async with self._ownership.checked(around, filter(None, [request.pod])) as records:
            if self._states.value.inventory is not state.inventory:
                return Wait(Awaited.HOLDER_SCAN)
            state = self._states.value
            facts = handoff.Facts(
                records,
                state.config,
                state.pools,
                state.withheld,
                state.inventory,
                inventory.look_again(self._paths, state.inventory, request.starting),
                scan.processes if scan.began >= scan_after else None,
                assignments,
                self._pods.allocations.since(called, request.starting),
            )
            verdict = handoff.decide(request, facts)
            if isinstance(verdict, Refuse):
                if verdict.reason.cause is not Cause.BAD_REQUEST:
                    self._rescan.set()
                raise Refused(verdict.reason)
            if isinstance(verdict, Wait):
                return verdict
            await self._ownership.commit(verdict.owners)
            self._pods.passed(wanted)
        # The write has taken time, in which kubelet may have moved on.
        assignments = await self._assignments(request)
        again = self._pods.allocations.since(called, request.starting)
        if reason := handoff.why_superseded(request, assignments, again):
            raise Refused(reason)
        return None

    async def _assignments(self, request: Request) -> Sequence[Assignment] | None:
        with suppress(kubelet.CheckpointError):
            if not request.claim:
                return (await in_thread(kubelet.read_checkpoint, self._paths)).assignments
        return None

    async def is_gone(self, pod: str, within: float = 0) -> bool:
        """Whether the pod is gone, by then."""
        deadline = time.monotonic() + within
        while True:
            async with self._ownership.checked(pods=[pod]) as records:
                if pod in records.gone or time.monotonic() >= deadline:
                    return pod in records.gone
            await asyncio.sleep(_POLL_SECONDS)

    async def release(
        self, claim: ClaimStatus, *undo: Callable[[], Awaitable[None]], unprepared: bool
    ) -> Wait | None:
        """The verdict is renewed after each step of `undo`, and the record outlasts them all."""
        for step in (*undo, None):
            pods = [owner.pod] if (owner := self.claims.get(claim.uid)) else []
            async with self._ownership.checked(pods=pods) as records:
                match handoff.release(claim, records, unprepared=unprepared):
                    case Refuse(reason):
                        raise Refused(reason)
                    case Wait() as wait:
                        return wait
                    case Pass(owners) if not step:
                        await self._ownership.commit(owners)
            if step:
                await step()
        return None
