"""The ledger in memory, kept in step with the state file and with the pods' cgroups.

The ledger has the owners, the open grants and the faults. It changes in two ways:

- `commit` is for a promise, such as that a pod owns a device. It counts only once it is on disk.
- `update` is for an observation, such as a fault. It counts even while the disk is full.

Both are called inside `locked`, so each rests on a look that no other change has overtaken.

Each save also writes the boot copy, which is under /var/run and lasts until the next reboot. It
outlasts the loss of the state directory, and takes an `update` that the state file cannot.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Set
from contextlib import asynccontextmanager

from msgspec.structs import replace

from deviceplugin.core.handoff import adoption, ownership
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import PodScan
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.pods import podscan
from deviceplugin.logs import ProblemLog
from deviceplugin.store import ledger as files
from deviceplugin.store.directory import FollowedFile, Store
from deviceplugin.store.documents import Ledger


class LiveLedger:
    """The one copy of the ledger that `serve` works with."""

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store = store
        self._on_change = on_change
        self._file = FollowedFile(store, Ledger)
        self._lock = asyncio.Lock()
        self.current = Ledger()
        self.gone: frozenset[str] = frozenset()
        """The owners' pods that were gone when each was last looked at."""
        self.problems = ProblemLog("the state file is in order again")

    @property
    def _stored(self) -> Ledger | None:
        """The ledger as it is on disk. None until that could be read."""
        return self._file.known

    @asynccontextmanager
    async def locked(
        self, devices: Set[str] = frozenset(), pods: Iterable[str] = (), claim: str | None = None
    ) -> AsyncIterator[OwnerFacts]:
        """Takes the ledger's lock, and yields the owners. Never wait for a holder in here.

        It first reads the cgroups of these pods, and of the owners of these devices and this claim.
        """
        async with self._lock:
            unreadable = None if self._stored else await self._load()
            asked = {*pods, *self._pods_with(devices, claim)}
            seen = PodScan()
            if asked or devices:
                seen = await self._look_at(asked)
            yield OwnerFacts(
                self.current.owners,
                self.gone,
                seen,
                self.current.waiting,
                unreadable,
                self._unstored(asked),
            )

    async def look_at(self, devices: Set[str] = frozenset(), pods: Iterable[str] = ()) -> None:
        """Brings `gone` up to date for these pods, and for the owners of these devices."""
        async with self.locked(devices, pods):
            pass

    def _pods_with(self, devices: Set[str], claim: str | None) -> list[str]:
        if not (devices or claim):
            return []
        return [
            owner.pod
            for owner in self.current.owners
            if not devices.isdisjoint(owner.members) or (owner.claim and owner.claim.uid == claim)
        ]

    async def _look_at(self, pods: Set[str]) -> PodScan:
        seen = await in_thread(podscan.scan, self._store.host, pods, self.current.owners)
        await self.update(owners=adoption.observe(self.current.owners, seen))
        owners = self.current.owners
        not_looked_at = (self.gone - pods) & {owner.pod for owner in owners}
        gone = not_looked_at | ownership.gone(owners, seen)
        if gone != self.gone:
            self.gone = gone
            self._on_change()
        return seen

    def _unstored(self, pods: Set[str]) -> frozenset[str]:
        """Those of the pods that are owners in memory only. Only an adopted one can be."""
        adopted = frozenset(o.pod for o in self.current.owners if o.adopted and o.pod in pods)
        if adopted and self._stored:
            return adopted - {owner.pod for owner in self._stored.owners}
        return adopted

    async def commit(self, **changes: object) -> None:
        """Changes these fields of the ledger and stores it, or raises Refused and does neither."""
        ledger = replace(self.current, **changes)
        if ledger != self._stored:
            # Finish even if the caller is cancelled, so that memory and disk cannot part.
            saving = asyncio.ensure_future(self._save(ledger))
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await asyncio.wait([saving])
                raise
        self._set(ledger)

    async def update(self, **changes: object) -> None:
        """Changes these fields of the ledger, and stores it if that is possible.

        If it is not, or the state file has never been readable, `sync` stores the change later.
        """
        ledger = replace(self.current, **changes)
        if self._stored and ledger != self.current:
            try:
                await self._save(ledger)  # first, so that a crash cannot undo what kubelet was told
            except Refused:
                await in_thread(files.save_boot_copy, self._store, ledger)
        self._set(ledger)

    async def sync(self) -> None:
        """Writes whatever the disk lacks or has lost, and reports a state file in trouble.

        Only `serve` writes the ledger, so memory wins. A file that cannot be read is left as it is.
        """
        async with self.locked() as known:
            if known.unreadable:
                self.problems.report(known.unreadable)
                return
            reading = await in_thread(self._file.read)  # also undoes a deletion or an edit
            try:
                if reading.outdated:
                    raise Refused(reading.outdated)
                if self.current != self._stored or await self._lacks_boot_copy():
                    await self._save(self.current)
            except Refused as refusal:
                self.problems.report(refusal.reasons[0])
                return
            self.problems.report(reading.problem or await in_thread(self._store.why_unwritable))

    async def _lacks_boot_copy(self) -> bool:
        """Whether owners are stored in the state file alone, as after an upgrade."""
        if not self.current.owners:
            return False
        return await in_thread(files.read_boot_copy, self._store) is None

    async def _load(self) -> Reason | None:
        """Reads the ledger for the first time. Returns why that has failed, if it has."""
        try:
            stored, _ = await in_thread(files.read, self._store)
        except Refused as refusal:
            await self._load_for_restarts()
            return refusal.reasons[0]
        faults = {**stored.faults, **self.current.faults}
        self._set(replace(stored, owners=_restored(stored), faults=faults, heeds_retention=True))
        self._file.known = stored
        return None

    async def _load_for_restarts(self) -> None:
        """While the ledger cannot be read whole, this lets at least the known owners restart."""
        if self.current.owners:
            return
        if partial := await in_thread(files.read_either, self._store):
            self._set(replace(self.current, owners=_restored(partial)).with_warnings_of(partial))

    async def _save(self, ledger: Ledger) -> None:
        assert self._lock.locked()
        try:
            await in_thread(files.save, self._store, ledger)
        except Refused as refusal:
            self.problems.report(refusal.reasons[0])
            raise
        self._file.known = ledger
        self._set(ledger)

    def _set(self, ledger: Ledger) -> None:
        if ledger != self.current:
            self.current = ledger
            self._on_change()


def _restored(stored: Ledger) -> tuple[Owner, ...]:
    return tuple(adoption.restored(owner, podscan.uptime()) for owner in stored.owners)
