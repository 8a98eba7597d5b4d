"""Keeps track of the processes that hold units, with as few scans of /proc as will do.

A whole scan reads every process's descriptors, and is costly on a busy host. So it runs when a
device node is opened or closed, when the gate asks, and now and then as a safety net. In between,
only the known holders are polled. If one of those has let go, a whole scan follows, since it may
have forked: no unit is called free on a partial look.

Under `handoffGuard: pods` there is no right to read /proc, and sysfs is read in its place.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host.devices import enabled
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import processes
from deviceplugin.tasks import SETTLE_SECONDS, Latest, Wakeup

SCAN_SECONDS = 5
"""A scan of /proc can hang on a process whose file system does. After this long, new pods go on
waiting for it, but nothing else does."""
_URGENT_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 0.5
_IDLE_SHARE = 0.003
"""The part of a core that unprompted looks may take."""
_NOTHING = Inventory({}, {})


class ProcessWatch:
    """The loop that looks for processes with a device open. `latest` has the last whole scan."""

    def __init__(self, machine: Machine, interval: float, on_change: Callable[[], None]) -> None:
        self._machine = machine
        self._interval = interval
        self._on_change = on_change
        self.latest = Latest(HolderScan(0, _NOTHING, {}))

        self._inventory: Inventory | None = None
        """The devices to look for. None while every resource has `handoffGuard: false`."""
        self._reads_proc = True
        self._wake = Wakeup()
        self._wanted_after = 0.0
        self._safety_net_due = 0.0
        self._calls_at_gate = 0
        self._first_scan: asyncio.Future[None] | None = None

    def watch(self, host: Inventory, guards: Set[Guard]) -> None:
        """Says which devices to look for, and how the resources want them guarded."""
        inventory = host if guards - {Guard.OFF} else None
        reads_proc = Guard.FULL in guards
        if inventory is not self._inventory or reads_proc != self._reads_proc:
            self._inventory, self._reads_proc = inventory, reads_proc
            self.prompt()

    def prompt(self, after: float | None = None) -> None:
        """Asks for a scan that begins after that time, or now. One scan answers all who ask."""
        self._wanted_after = max(self._wanted_after, after or time.monotonic())
        if self._is_scan_wanted:
            self._wake.set()

    async def scan_since(self, moment: float, within: float) -> None:
        """Returns once `latest` has a scan that began after that moment, or the time is up."""
        self.prompt(moment)
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                while self.latest.value.began < moment:
                    await self.latest.changed()

    @property
    def _is_scan_wanted(self) -> bool:
        return self._wanted_after > self.latest.value.began

    @contextmanager
    def urgently(self) -> Iterator[None]:
        """Polls quickly for as long as a call is at the gate, which has to see a close at once."""
        self._calls_at_gate += 1
        self._wake.set()
        try:
            yield
        finally:
            self._calls_at_gate -= 1

    async def start(self) -> None:
        """Makes the first scan, but does not wait for one that hangs."""
        self._first_scan = asyncio.ensure_future(self._scan())
        await asyncio.wait([self._first_scan], timeout=SCAN_SECONDS)

    async def run(self) -> None:
        if self._first_scan:
            await self._first_scan
        poll_cost = 0.0
        while True:
            settle = 0 if self._calls_at_gate else SETTLE_SECONDS
            await self._wake.wait(self._pause(poll_cost), settle)

            began, known = time.monotonic(), self.latest.value.processes
            if self._is_scan_wanted or began >= self._safety_net_due:
                await self._scan()
            elif known and self._inventory:
                # No event tells of a close in a container, or of a dying holder's last moment.
                are_same = await in_thread(self._still_holding, self._inventory, known)
                poll_cost = time.monotonic() - began
                if not are_same:
                    await self._scan()

    def _pause(self, poll_cost: float) -> float:
        """The time until the next look, if nobody asks for one."""
        until_safety_net = self._safety_net_due - time.monotonic()
        if not self.latest.value.processes:
            return until_safety_net
        if self._calls_at_gate:
            return min(until_safety_net, _URGENT_POLL_SECONDS)
        return min(until_safety_net, max(_IDLE_POLL_SECONDS, poll_cost / _IDLE_SHARE))

    async def _scan(self) -> None:
        began, known = time.monotonic(), self.latest.value.processes
        inventory = self._inventory
        found: Processes = {}
        if inventory and self._reads_proc:
            found = await in_thread(processes.scan, self._machine, inventory, known)
        elif inventory:
            found = await in_thread(enabled.scan, self._machine, inventory, inventory.devices)
        ended = time.monotonic()
        # An open through a node that is not the host's sends no event.
        self._safety_net_due = ended + max(self._interval, (ended - began) / _IDLE_SHARE)
        self.latest.set(HolderScan(began, inventory or _NOTHING, found))
        if found != known:
            self._on_change()

    def _still_holding(self, inventory: Inventory, known: Processes) -> bool:
        if self._reads_proc:
            return processes.still_holding(self._machine, inventory, known)
        return enabled.scan(self._machine, inventory, known) == known
