"""The owners that have their devices through a DRA claim, and how such a claim ends."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from deviceplugin.core.handoff import rule
from deviceplugin.core.handoff.gatefacts import ClaimStatus
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Pass, Refuse, Wait
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import Presence
from deviceplugin.core.reasons import Refused
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.node.retention.tracker import RetentionTracker

_POLL_SECONDS = 0.1


class ClaimOwners:
    """The DRA front end's way to the ledger. Unlike the node's state, it never lags."""

    def __init__(self, ledger: LiveLedger, retention: RetentionTracker) -> None:
        self._ledger = ledger
        self._retention = retention

    @property
    def by_uid(self) -> Mapping[str, Owner]:
        """The owner that has each claim, by the claim's UID."""
        return {owner.claim.uid: owner for owner in self._ledger.current.owners if owner.claim}

    async def is_gone(self, pod: str) -> bool:
        async with self._ledger.locked(pods=[pod]) as known:
            return pod in known.gone

    async def await_last_process(self, pod: str, within: float) -> None:
        """Returns once the pod has no process left, or after `within` seconds."""
        deadline = time.monotonic() + within
        while time.monotonic() < deadline:
            async with self._ledger.locked(pods=[pod]) as known:
                if known.seen.cgroups[pod].presence is not Presence.POPULATED:
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def release(
        self, claim: ClaimStatus, *undo: Callable[[], Awaitable[None]], unprepared: bool
    ) -> Wait | None:
        """Ends a claim whose pod is gone. Otherwise it returns what that has to wait for.

        `undo` has the steps that take back what Prepare did. The rule is asked before each, since a
        container may start in between. The owner leaves the ledger last, so a crash loses no step.

        `unprepared` says that kubelet has called Unprepare, as against our own review of the claim.
        Raises Refused if the ledger cannot be read, or if the claim's end cannot be stored.
        """
        for step in undo:
            async with self._ledger.locked(claim=claim.uid) as known:
                verdict = _judge(claim, known, unprepared)
            if isinstance(verdict, Wait):
                return verdict
            await step()

        async with self._ledger.locked(claim=claim.uid) as known:
            verdict = _judge(claim, known, unprepared)
            if isinstance(verdict, Wait):
                return verdict
            # A drive stays lent while something that is not a pod has the claim reserved.
            if not (claim.devices and claim.non_pods):
                await self._retention.end_loans({claim.uid})
            if verdict.owners != known.owners:
                await self._ledger.commit(owners=verdict.owners)
        return None


def _judge(claim: ClaimStatus, known: OwnerFacts, unprepared: bool) -> Pass | Wait:
    verdict = rule.release(claim, known, unprepared=unprepared)
    if isinstance(verdict, Refuse):
        raise Refused(verdict.reason)
    return verdict
