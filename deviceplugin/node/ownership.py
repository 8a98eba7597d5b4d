"""The ledger in memory, kept in step with the state file and with the pods' cgroups."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Set
from contextlib import asynccontextmanager

from msgspec.structs import replace

from deviceplugin.core.handoff import Records
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.usage import Owner
from deviceplugin.host import cgroups, state
from deviceplugin.host.paths import Paths
from deviceplugin.node.tasks import ProblemLog, in_thread

log = logging.getLogger(__name__)


class Ownership:
    """Every change is made inside `checked`, so it rests on a look that nothing has overtaken."""

    def __init__(self, paths: Paths, on_change: Callable[[], None]) -> None:
        self._paths = paths
        self._on_change = on_change
        self._loaded = False
        self._lock = asyncio.Lock()
        self.ledger = state.Ledger()
        self.gone: frozenset[str] = frozenset()
        self.problems = ProblemLog("the state file is in order again")

    @asynccontextmanager
    async def checked(
        self, devices: Set[str] = frozenset(), pods: Iterable[str] = ()
    ) -> AsyncIterator[Records]:
        """Reads the cgroups of these pods, and of these devices' owners. Never wait inside."""
        async with self._lock:
            unreadable = None if self._loaded else await self._load()
            owners = self.ledger.owners
            asked = {*pods, *(owner.pod for owner in owners if not devices.isdisjoint(owner.reach))}
            found = await in_thread(cgroups.gone, self._paths, asked) if asked else frozenset()
            recorded = {owner.pod for owner in owners}
            gone = (self.gone & recorded) - asked | found
            if (gone ^ self.gone) & recorded:
                self._on_change()
            self.gone = gone
            yield Records(owners, gone, unreadable)

    async def commit(self, owners: tuple[Owner, ...]) -> None:
        """A promise: it counts only once it is on disk. Raises Refused otherwise."""
        if owners != self.ledger.owners:
            # Finish even if the caller is cancelled, so that memory and disk cannot part.
            saving = asyncio.ensure_future(self._save(replace(self.ledger, owners=owners)))
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await asyncio.wait([saving])
                raise

    async def note(self, **changes: object) -> None:
        """An observation: it counts even if it cannot be stored yet."""
        ledger = replace(self.ledger, **changes)
        if self._loaded and ledger != self.ledger:
            try:
                await self._save(ledger)  # first, so that a crash cannot undo what kubelet was told
            except Refused as refusal:
                self.problems.report(refusal)
        self._set(ledger)

    async def sync(self) -> None:
        """Bring back a state file that was lost, and report one that is in trouble."""
        try:
            stored, damage = await in_thread(state.recover, self._paths, state.Ledger)
            if self._loaded and stored != self.ledger:
                await self._save(self.ledger)
                log.warning("the state file was missing or behind, and has been written again")
            self.problems.report(damage)
        except Refused as refusal:
            self.problems.report(refusal)

    async def _load(self) -> Reason | None:
        try:
            stored = await in_thread(state.load, self._paths, state.Ledger)
        except Refused as refusal:
            return refusal.reasons[0]
        self._set(replace(stored, faults={**stored.faults, **self.ledger.faults}))
        self._loaded = True
        return None

    async def _save(self, ledger: state.Ledger) -> None:
        assert self._lock.locked()
        await in_thread(state.save, self._paths, ledger)
        self._set(ledger)

    def _set(self, ledger: state.Ledger) -> None:
        if ledger != self.ledger:
            self.ledger = ledger
            self._on_change()
