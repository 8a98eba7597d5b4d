"""Keeps the records of retention current while `serve` runs.

Three loops bring news: one follows the files, which commands write too; one asks whether the pods
that have borrowed drives have ended; one looks whether the host uses a drive.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention import assessment, evidence, loans
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.retention.loans import PodListing
from deviceplugin.core.retention.older import Predecessor
from deviceplugin.core.retention.records import Loan, NodeRecords
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.pods import kubelet
from deviceplugin.node import accounts, retention
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.retention import Change, OutdatedLook, Unstored
from deviceplugin.node.tasks import Latest, ProblemLog, Wakeup, first_of, in_thread
from deviceplugin.store import retention as files
from deviceplugin.store.retention import StoredRetention

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 2
"""No event tells that kubelet has let go of a pod. It usually does within a second."""
_HOST_POLL_SECONDS = 1
_HOST_POLL_SHARE = 0.002
"""The part of a core that the looks at the host's use may take."""


class RetentionTracker:
    def __init__(
        self, hardware: Hardware, states: Latest[NodeState], on_change: Callable[[], None]
    ) -> None:
        self._settings = hardware.settings
        self._hardware, self._states, self._on_change = hardware, states, on_change
        self._reading = asyncio.Lock()
        self._stored: StoredRetention | None = None
        self._predecessor = Predecessor()
        self._situation = Situation(states.value.inventory, states.value.config, {})
        self._assessment = Assessment()
        self._assessed: tuple[StoredRetention | None, Situation] | None = None
        """All that went into that assessment, once nothing of it is left to store."""
        self._unwritable: Reason | None = None
        """Why the last write failed. A read that works does not end that trouble."""
        self._unstored: Unstored | None = None
        self.changed = Wakeup()
        self.problems = ProblemLog("the record of retained devices is in order again")

    @property
    def records(self) -> NodeRecords:
        return self._with_unstored(self._stored).ours if self._stored else NodeRecords()

    def _with_unstored(self, stored: StoredRetention) -> StoredRetention:
        return self._unstored.added_to(stored) if self._unstored else stored

    def _remember(self, learnt: NodeRecords) -> None:
        if self._stored and self._unwritable:
            self._unstored = Unstored(self._stored.ours, learnt)

    @property
    def outdated(self) -> Reason | None:
        """Why the records are only as they were last read, if so."""
        return self._settings.store.why_outdated(*files.DOCUMENTS)

    async def start(self) -> None:
        """Before `serve` writes anything, and before the hardware is first read."""
        await self.read()
        self._predecessor = await in_thread(
            retention.read_predecessor, self._settings, self._stored
        )

    async def run(self) -> None:
        await first_of(self._follow_files(), self._follow_borrowers(), self._follow_host())

    async def read(self) -> None:
        async with self._reading:
            stored, problem = await in_thread(files.follow, self._settings.store)
            self.problems.report(problem or self._unwritable)
            if stored != self._stored:
                self._stored = stored
                self._hardware.keep_reading_usb(bool(stored and stored.has_usb))
                self._on_change()

    def look(self, situation: Situation) -> tuple[Assessment, bool]:
        """What holds in that situation, and whether all of that is stored."""
        if self._stored is None:
            return assessment.assess(None, situation), True
        node = self._followed(self._stored, situation)
        found = assessment.assess(node, situation)
        return found, self._stored.has(assessment.ready_to_store(node, situation, found.standings))

    def _followed(self, stored: StoredRetention, situation: Situation) -> NodeRecords:
        now = time.time()
        node = retention.opened(self._with_unstored(stored), situation, self._predecessor, now)
        return assessment.followed(node, situation, now)

    async def assess(self, situation: Situation) -> Assessment:
        """As `look`, and stores what has been learnt, such as that a drive has left."""
        self._situation = situation
        if self._assessed != (self._stored, situation):
            self._assessment, is_stored = self.look(situation)
            if not is_stored:
                with suppress(Refused):  # what it says holds all the same
                    await self.write(lambda node: node)
                    self._assessment, is_stored = self.look(situation)
            if self._stored and not is_stored:
                self._remember(self._followed(self._stored, situation))
            self._assessed = (self._stored, situation) if is_stored else None
            if is_stored and self._stored:
                self._predecessor = Predecessor()
        return self._assessment

    async def write(self, change: Change, situation: Situation | None = None) -> None:
        """Raises Refused unless the change is on disk."""
        seen = situation or self._situation

        def changed(node: NodeRecords) -> NodeRecords:
            return change(assessment.followed(node, seen, time.time()))

        await self.read()  # which brings a lost file back
        try:
            await in_thread(
                retention.edit, self._settings, seen, changed, self._predecessor, self._unstored
            )
        except OutdatedLook:
            self._hardware.changed.set()
            raise
        except Refused as refusal:
            self._unwritable = refusal.reasons[0]
            self.problems.report(self._unwritable)
            raise
        self._unwritable = None
        await self.read()
        self._unstored = None

    async def end_loans(self, borrowers: set[str]) -> None:
        """Ends the loans of pods that have ended for good, or of claims that are being released."""
        if loans.with_ended(self.records, borrowers, 0) != self.records:
            await self.write(lambda node: loans.with_ended(node, borrowers, time.time()))

    async def _follow_files(self) -> None:
        while True:
            await self.changed.wait(self._settings.rescan_interval)
            await self.read()
            if self._unwritable:
                with suppress(Refused):
                    await self.write(lambda node: node)

    async def _follow_borrowers(self) -> None:
        pause = _FIRST_POLL_SECONDS
        while True:
            state, by_pod = self._states.value, loans.pod_loans(self.records)
            running = {owner.pod for owner in state.usage.owners} if by_pod else set()
            gone = {pod: loan for pod, loan in by_pod.items() if pod not in running}
            if not gone:
                pause = _FIRST_POLL_SECONDS
                await self._states.replaced(state)
                continue
            with suppress(Refused):
                await self.end_loans(await in_thread(self._ended, gone))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _ended(self, by_pod: Mapping[str, Loan]) -> set[str]:
        machine, listing = self._settings.machine, None
        with suppress(ReadFailed):
            if listed := kubelet.list_pod_resources(machine):
                with_devices = listed.contested.union(listed.pods.values())
                listing = PodListing(listed.names, with_devices, self._settings.node_name)
        seen = accounts.scan_pods(machine, by_pod, ())
        return {pod for pod, loan in by_pod.items() if loans.has_ended(pod, loan, seen, listing)}

    async def _follow_host(self) -> None:
        thorough_at = 0.0
        while True:
            state, node, situation = self._states.value, self.records, self._situation
            if not evidence.at_risk_from_the_host(node, situation.host):
                await self._states.replaced(state)
                continue
            began = time.monotonic()
            is_quick = began < thorough_at
            seen = await in_thread(
                retention.with_host_use,
                self._settings,
                node,
                situation,
                time.time(),
                quick=is_quick,
            )
            cost = time.monotonic() - began if is_quick else 0
            if not is_quick:
                thorough_at = began + self._settings.rescan_interval
            if seen != node:
                with suppress(Refused):
                    await self.write(lambda node: node)  # which looks again, under the lock
                if self._unwritable and self.records == node:
                    self._remember(seen)
                    self._assessed = None
                    self._on_change()
            await asyncio.sleep(max(_HOST_POLL_SECONDS, cost / _HOST_POLL_SHARE))
