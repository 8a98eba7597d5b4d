"""The records of retention as `serve` knows them, kept in step with their files.

Commands write those files too, so the tracker follows them. It also stores what only `serve` may
conclude, since only `serve` is sure to have the configuration in force: a changed policy, an owner
that never met the gate, and the end of a loan.

While the disk cannot be written, what has been learnt stays in memory, and counts all the same.
"""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention import assessment, loans
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.retention.older import Predecessor
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.selection.resources import Config
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.look import retention
from deviceplugin.look.retention import Change, OutdatedLook, Unstored
from deviceplugin.look.settings import Settings
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.store import retention as files
from deviceplugin.store.retention import StoredRetention
from deviceplugin.tasks import SETTLE_SECONDS, Wakeup


class RetentionTracker:
    """Reads, judges and writes the records of retention for `serve`."""

    def __init__(
        self, settings: Settings, hardware: HardwareWatch, on_change: Callable[[], None]
    ) -> None:
        self._settings, self._hardware, self._on_change = settings, hardware, on_change
        self.changed = Wakeup()
        """Set this to have the files read again."""
        self.problems = ProblemLog("the record of retained devices is in order again")
        self.outdated: Reason | None = None
        """Why the records are only as they were last read, if they are."""
        self.situation = Situation(Inventory({}, {}), Config(), {})
        """The situation of the node's latest state."""

        self._reading = asyncio.Lock()
        self._stored: StoredRetention | None = None
        """None for as long as the files have never been readable."""
        self._predecessor = Predecessor()
        """What an older release has left, until our first write has taken that in."""
        self._unwritable: Reason | None = None
        """Why the last write failed. A read that works does not end that trouble."""
        self._unstored: Unstored | None = None
        self._assessment = Assessment()
        self._assessed: tuple[StoredRetention | None, Situation] | None = None
        """All that went into that assessment, once nothing of it is left to store."""

    @property
    def records(self) -> NodeRecords:
        """The records as they are stored, or as they would be if the disk could be written."""
        return self._with_unstored(self._stored).ours if self._stored else NodeRecords()

    def _with_unstored(self, stored: StoredRetention) -> StoredRetention:
        return self._unstored.added_to(stored) if self._unstored else stored

    async def start(self) -> None:
        """Reads what an earlier run has left. It has to come before `serve` writes anything."""
        await self.read()
        self._predecessor = await in_thread(
            retention.read_predecessor, self._settings, self._stored
        )

    async def run(self) -> None:
        """Follows the files, and tries again to store what could not be stored.

        It lets their events settle. A read between the writes of the two files would find them at
        odds, and have them written once more.
        """
        while True:
            await self.changed.wait(self._settings.rescan_interval, SETTLE_SECONDS)
            await self.read()
            if self._unwritable:
                await self.store_findings()

    async def read(self) -> None:
        """Reads the files, and brings back one that has been lost."""
        async with self._reading:
            reading = await in_thread(files.follow, self._settings.store)
            self.outdated = reading.outdated
            self.problems.report(reading.problem or self._unwritable)
            if reading.document != self._stored:
                self._stored = reading.document
                self._hardware.keep_reading_usb(bool(self._stored and self._stored.has_usb))
                self._on_change()

    def look(self, situation: Situation) -> tuple[Assessment, bool]:
        """What the records say in that situation, and whether all of that is on disk."""
        if self._assessed == (self._stored, self._narrowed(situation)):
            return self._assessment, True
        if self._stored is None:
            return assessment.assess(None, situation), True
        node = self._followed(self._stored, situation)
        found = assessment.assess(node, situation)
        return found, self._stored.has(assessment.ready_to_store(node, situation, found.standings))

    async def assess(self, situation: Situation) -> Assessment:
        """What the records say in the node's new situation. It stores what follows from that."""
        self.situation = situation = self._narrowed(situation)
        found, is_stored = self.look(situation)
        if not is_stored:
            await self.store_findings()  # what was found holds even if this fails
            found, is_stored = self.look(situation)
        if self._stored and is_stored:
            self._predecessor = Predecessor()
        elif self._stored:
            self._keep_in_memory(self._followed(self._stored, situation))
        self._assessment = found
        self._assessed = (self._stored, situation) if is_stored else None
        return found

    def _narrowed(self, situation: Situation) -> Situation:
        """The situation without the pods that bear on no record, so that they cost nothing here."""
        concerned = {device.id for device in situation.host.storage}
        concerned.update(situation.rules, self.records.by_address, self._assessment.standings)
        return replace(situation, users=situation.users.of(concerned))

    def _followed(self, stored: StoredRetention, situation: Situation) -> NodeRecords:
        """The records with all that follows from the situation."""
        now = time.time()
        node = retention.opened(self._with_unstored(stored), situation, self._predecessor, now)
        return assessment.with_policies_and_users(node, situation, now)

    async def write(self, change: Change) -> None:
        """Stores the records after that change. Raises Refused unless they are on disk."""
        await self.read()  # or a file that has just been lost would be begun anew
        await self.write_after_read(change, self.situation)

    async def write_after_read(self, change: Change, situation: Situation) -> None:
        """As `write`, for a caller that has just read the files, and has a situation of its own."""

        def changed(node: NodeRecords) -> NodeRecords:
            return change(assessment.with_policies_and_users(node, situation, time.time()))

        try:
            await in_thread(
                retention.edit,
                self._settings,
                situation,
                changed,
                self._predecessor,
                self._unstored,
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

    async def store_findings(self) -> None:
        """Tries to store what follows from the situation, and from the host's present use."""
        with suppress(Refused):
            await self.write(lambda node: node)

    async def note_host_use(self, before: NodeRecords, after: NodeRecords) -> None:
        """Stores a use by the host, which has made `after` of `before`."""
        await self.store_findings()  # which looks again, under the files' lock
        if self._unwritable and self.records == before:
            self._keep_in_memory(after)
            self._assessed = None
            self._on_change()

    def _keep_in_memory(self, learnt: NodeRecords) -> None:
        if self._stored and self._unwritable:
            self._unstored = Unstored(self._stored.ours, learnt)

    async def end_loans(self, borrowers: Set[str]) -> None:
        """Ends the loans of pods that have ended for good, or of claims that are being released."""
        if loans.with_ended(self.records, borrowers, 0) != self.records:
            await self.write(lambda node: loans.with_ended(node, borrowers, time.time()))
