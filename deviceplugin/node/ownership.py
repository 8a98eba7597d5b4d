"""The ledger in memory, kept in step with the state file and with the pods' cgroups."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from deviceplugin.core.reasons import Refused
from deviceplugin.core.usage import Fault, Owner
from deviceplugin.host import cgroups, state
from deviceplugin.host.paths import Paths
from deviceplugin.node.tasks import Notice, in_thread

log = logging.getLogger(__name__)


class Ownership:
    """Hold `lock` from a look to the change that rests on it, but never while waiting."""

    def __init__(self, paths: Paths, on_change: Callable[[], None]) -> None:
        self._paths = paths
        self._on_change = on_change
        self._loaded = False
        self.lock = asyncio.Lock()
        self.ledger = state.Ledger()
        self.gone: frozenset[str] = frozenset()
        self.notice = Notice("the state file is in order again")

    @property
    def owners(self) -> tuple[Owner, ...]:
        return self.ledger.owners

    async def look(self, pods: Iterable[str]) -> None:
        """See which of these pods are gone."""
        asked = set(pods)
        found = await in_thread(cgroups.gone, self._paths, asked) if asked else frozenset()
        recorded = {owner.pod for owner in self.owners}
        gone = (self.gone & recorded) - asked | found
        if (gone ^ self.gone) & recorded:
            self._on_change()
        self.gone = gone

    async def load(self) -> None:
        """Raises Refused for as long as the stored owners are unknown."""
        if not self._loaded:
            stored = await in_thread(state.load, self._paths, state.Ledger)
            self._set(replace(stored, faults={**stored.faults, **self.ledger.faults}))
            self._loaded = True

    async def commit(self, owners: tuple[Owner, ...]) -> None:
        """A promise: it counts only once it is on disk. Raises Refused otherwise."""
        await self.load()
        if owners != self.owners:
            ledger = replace(self.ledger, owners=owners)
            # Finish even if the caller is cancelled, so that memory and disk cannot part.
            saving = asyncio.ensure_future(self._save(ledger))
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await asyncio.wait([saving])
                raise

    async def note(
        self, owners: tuple[Owner, ...] | None = None, faults: Mapping[str, Fault] | None = None
    ) -> None:
        """An observation: it counts even if it cannot be stored yet."""
        ledger = state.Ledger(
            self.owners if owners is None else owners,
            self.ledger.faults if faults is None else faults,
        )
        if self._loaded and ledger != self.ledger:
            try:
                await self._save(ledger)  # first, so that a crash cannot undo what kubelet was told
            except Refused as refusal:
                self.notice.report(refusal)
        self._set(ledger)

    async def sync(self) -> None:
        """Bring back a state file that was lost, and report one that is in trouble."""
        try:
            await self.load()
            stored, damage = await in_thread(state.recover, self._paths, state.Ledger)
            if stored != self.ledger:
                await self._save(self.ledger)
                log.warning("the state file was missing or behind, and has been written again")
            self.notice.report(damage)
        except Refused as refusal:
            self.notice.report(refusal)

    async def _save(self, ledger: state.Ledger) -> None:
        await in_thread(state.save, self._paths, ledger)
        self._set(ledger)

    def _set(self, ledger: state.Ledger) -> None:
        if ledger != self.ledger:
            self.ledger = ledger
            self._on_change()
