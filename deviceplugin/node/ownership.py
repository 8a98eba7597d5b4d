"""The ledger in memory, kept in step with the state file and with the pods' cgroups."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Set
from contextlib import asynccontextmanager

from msgspec.structs import replace

from deviceplugin.core.handoff import adoption, ownership
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import PodScan
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.node import accounts
from deviceplugin.node.tasks import ProblemLog, in_thread
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Ledger

log = logging.getLogger(__name__)


class Ownership:
    """Every change is made inside `checked`, so it rests on a look that nothing has overtaken.

    Nobody waits for a holder in there.
    """

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store = store
        self._on_change = on_change
        self._stored: Ledger | None = None
        self._lock = asyncio.Lock()
        self.ledger = Ledger()
        self.gone: frozenset[str] = frozenset()
        self.problems = ProblemLog("the state file is in order again")

    @asynccontextmanager
    async def checked(
        self, devices: Set[str] = frozenset(), pods: Iterable[str] = (), claim: str | None = None
    ) -> AsyncIterator[OwnerFacts]:
        """Reads the cgroups of these pods, and of the owners of these devices and this claim."""
        async with self._lock:
            unreadable = None if self._stored else await self._load()
            owners, seen = self.ledger.owners, PodScan()
            asked = {
                *pods,
                *(owner.pod for owner in owners if not devices.isdisjoint(owner.members)),
            }
            asked.update(o.pod for o in owners if o.claim and o.claim.uid == claim)
            if asked or devices:
                seen = await in_thread(accounts.scan_pods, self._store.host, asked, owners)
                await self.note(owners=(owners := adoption.observe(owners, seen)))
            gone = (self.gone & {o.pod for o in owners}) - asked | ownership.gone(owners, seen)
            if gone != self.gone:
                self.gone = gone
                self._on_change()
            unstored = self._unstored(asked)
            yield OwnerFacts(owners, gone, seen, self.ledger.waiting, unreadable, unstored)

    def _unstored(self, pods: Set[str]) -> frozenset[str]:
        """An owner that has passed the gate was stored before that. An adopted one may not be."""
        adopted = frozenset(o.pod for o in self.ledger.owners if o.adopted and o.pod in pods)
        if adopted and self._stored:
            return adopted - {owner.pod for owner in self._stored.owners}
        return adopted

    async def commit(self, **changes: object) -> None:
        """A promise: it counts only once it is on disk. Raises Refused otherwise."""
        if (ledger := replace(self.ledger, **changes)) != self._stored:
            # Finish even if the caller is cancelled, so that memory and disk cannot part.
            saving = asyncio.ensure_future(self._save(ledger))
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await asyncio.wait([saving])
                raise
        self._set(ledger)

    async def note(self, **changes: object) -> None:
        """An observation: it counts even if it cannot be stored yet."""
        ledger = replace(self.ledger, **changes)
        if self._stored and ledger != self.ledger:
            try:
                await self._save(ledger)  # first, so that a crash cannot undo what kubelet was told
            except Refused:
                await in_thread(self._store.keep_for_this_boot, ledger)
        self._set(ledger)

    async def sync(self) -> None:
        """Bring back a state file that was lost, and report one that is in trouble."""
        try:
            stored, damage = await in_thread(self._store.recover, Ledger)
            is_missing = await in_thread(self._store.is_missing, stored)
            if self._stored and (stored != self.ledger or is_missing):
                lost = stored != self._stored or is_missing
                await self._save(self.ledger)
                if lost:
                    log.warning("the state file was missing or behind, and has been written again")
            elif self._stored and stored.owners and await self._lacks_copy_of_this_boot():
                await self._save(self.ledger)  # as after an upgrade
            self.problems.report(damage or await in_thread(self._store.why_unwritable))
        except Refused as refusal:
            self.problems.report(refusal.reasons[0])

    async def _lacks_copy_of_this_boot(self) -> bool:
        return await in_thread(self._store.ledger_of_this_boot) is None

    async def _load(self) -> Reason | None:
        try:
            stored, _ = await in_thread(self._store.ledger)
        except Refused as refusal:
            await self._load_for_restarts()
            return refusal.reasons[0]
        owners, faults = _restored(stored), {**stored.faults, **self.ledger.faults}
        self._set(replace(stored, owners=owners, faults=faults, heeds_retention=True))
        self._stored = stored
        return None

    async def _load_for_restarts(self) -> None:
        """While the ledger cannot be read whole, this lets at least the known owners restart."""
        if not self.ledger.owners and (kept := await in_thread(self._store.either_ledger)):
            self._set(replace(self.ledger, owners=_restored(kept)).with_warnings_of(kept))

    async def _save(self, ledger: Ledger) -> None:
        assert self._lock.locked()
        try:
            await in_thread(self._store.save, ledger)
        except Refused as refusal:
            self.problems.report(refusal.reasons[0])
            raise
        self._stored = ledger
        self._set(ledger)

    def _set(self, ledger: Ledger) -> None:
        if ledger != self.ledger:
            self.ledger = ledger
            self._on_change()


def _restored(stored: Ledger) -> tuple[Owner, ...]:
    return tuple(adoption.restored(owner, accounts.uptime()) for owner in stored.owners)
