"""Keeps track of the processes that hold groups, with as few scans of /proc as will do."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host.devices import enabled
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import processes
from deviceplugin.node.tasks import SETTLE_SECONDS, Latest, Wakeup, in_thread

_URGENT_POLL_SECONDS = 0.1
_NOTHING = Inventory({}, {})
_IDLE_POLL_SECONDS = 0.5
_IDLE_SHARE = 0.003
"""The part of a core that unprompted looks may take."""
SCAN_SECONDS = 5
"""A scan of /proc can hang on a process whose file system does. After this, new pods go on waiting
for it, but nothing else does."""


class HolderWatch:
    def __init__(self, machine: Machine, interval: float, on_change: Callable[[], None]) -> None:
        self._machine = machine
        self._interval = interval
        self._on_change = on_change
        self._inventory: Inventory | None = None
        self._sees_processes = True
        self._wake = Wakeup()
        self._wanted_after = 0.0
        self._due = 0.0
        self._waiters = 0
        self._first_scan: asyncio.Future[None] | None = None
        self.latest = Latest(HolderScan(0, _NOTHING, {}))

    def watch(self, host: Inventory, guards: Set[Guard]) -> None:
        inventory, is_full = host if guards - {Guard.OFF} else None, Guard.FULL in guards
        if inventory is not self._inventory or is_full != self._sees_processes:
            self._inventory, self._sees_processes = inventory, is_full
            self.prompt()

    def prompt(self, after: float | None = None) -> None:
        """Ask for a scan that begins after that time, or now. One scan answers all who asked."""
        self._wanted_after = max(self._wanted_after, after or time.monotonic())
        if self._wanted_after > self.latest.value.began:
            self._wake.set()

    @asynccontextmanager
    async def awaited(self) -> AsyncIterator[None]:
        """While somebody waits at the gate, a release has to be seen at once."""
        self._waiters += 1
        self._wake.set()
        try:
            yield
        finally:
            self._waiters -= 1

    async def start(self) -> None:
        self._first_scan = asyncio.ensure_future(self.scan())
        await asyncio.wait([self._first_scan], timeout=SCAN_SECONDS)

    async def scan(self) -> None:
        began, known = time.monotonic(), self.latest.value.processes
        found: Processes = {}
        if inventory := self._inventory:
            if self._sees_processes:
                found = await in_thread(processes.scan, self._machine, inventory, known)
            else:
                found = await in_thread(enabled.scan, self._machine, inventory, inventory.devices)
        ended = time.monotonic()
        # The safety net, for opens through a node that is not the host's.
        self._due = ended + max(self._interval, (ended - began) / _IDLE_SHARE)
        self.latest.set(HolderScan(began, inventory or _NOTHING, found))
        if found != known:
            self._on_change()

    async def run(self) -> None:
        if self._first_scan:
            await self._first_scan
        poll_cost = 0.0
        while True:
            pause = self._due - time.monotonic()
            if known := self.latest.value.processes:
                idle = max(_IDLE_POLL_SECONDS, poll_cost / _IDLE_SHARE)
                pause = min(pause, _URGENT_POLL_SECONDS if self._waiters else idle)
            await self._wake.wait(pause, settle=0 if self._waiters else SETTLE_SECONDS)

            began = time.monotonic()
            if self._wanted_after > self.latest.value.began or began >= self._due:
                await self.scan()
            elif known and self._inventory:
                # No event tells of a close in a container, or of a dying holder's last moment.
                same = await in_thread(self._still_holding, self._inventory, known)
                poll_cost = time.monotonic() - began
                if not same:
                    await self.scan()  # never free on a partial look: the holder may have forked

    def _still_holding(self, inventory: Inventory, known: Processes) -> bool:
        if self._sees_processes:
            return processes.still_holding(self._machine, inventory, known)
        return enabled.scan(self._machine, inventory, known) == known
