"""The records of whose data is where, in memory and kept in step with their file."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from deviceplugin.core.reasons import Refused
from deviceplugin.core.records import Tenancy
from deviceplugin.node.tasks import ProblemLog, Wakeup, in_thread
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Tenancies

Change = Callable[[Sequence[Tenancy]], tuple[Tenancy, ...]]


class TenancyBook:
    def __init__(self, store: Store, interval: float, on_change: Callable[[], None]) -> None:
        self._store, self._interval, self._on_change = store, interval, on_change
        self._lock = asyncio.Lock()
        self.changed = Wakeup()
        self.problems = ProblemLog("the record of retained devices is in order again")
        self.records: tuple[Tenancy, ...] | None = None
        """None while they have never been read."""
        self.passing: frozenset[str] = frozenset()

    @contextmanager
    def entering(self, pods: frozenset[str]) -> Iterator[None]:
        """A pod is on record here before it is an owner, and must not seem gone in between."""
        self.passing |= pods
        try:
            yield
        finally:
            self.passing -= pods
            self._on_change()

    async def run(self) -> None:
        while True:
            await self.changed.wait(self._interval)
            await self.read()

    async def read(self) -> tuple[Tenancy, ...] | None:
        async with self._lock:
            stored, problem = await in_thread(self._store.follow, Tenancies)
            self.problems.report(problem)
            if stored and stored.records != self.records:
                self.records = stored.records
                self._on_change()
            return self.records

    async def write(self, change: Change) -> None:
        """Raises Refused unless it is on disk. Commands write there too, so it reads first."""

        def changed(stored: Tenancies) -> Tenancies:
            return Tenancies(change(stored.records))

        await self.read()  # which brings a lost file back
        try:
            await in_thread(self._store.edit, Tenancies, changed, by_serve=True)
        except Refused as refusal:
            self.problems.report(refusal.reasons[0])
            raise
        await self.read()
