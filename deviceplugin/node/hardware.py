"""Keeps the devices, their faults, their notes and the configuration current.

There are three kinds of read, from the cheapest:

- After an event about one IOMMU group, only that group is read: a loss at once, and anything else
  once its burst has settled. If a device has come, gone or become another, a whole read follows.
- The timed rescan checks only what can change with no event, such as error counts.
- A whole read takes in everything. It follows any other event, and any difference that the timed
  rescan finds. Unasked, it runs as often as `_WHOLE_SHARE` allows.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Set
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names, reasons
from deviceplugin.core.devices import faults
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.host.devices import inventory
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.failures import CannotLook, ReadFailed
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.look.settings import Settings
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.node.liveconfig import LiveConfig
from deviceplugin.store import locks
from deviceplugin.store.documents import Served
from deviceplugin.store.notes import NoteFiles, StoredFacts
from deviceplugin.tasks import SETTLE_SECONDS, Wakeup, first_of

_WHOLE_SHARE = 0.0005
"""The part of a core that whole reads may take when no event has asked for them."""
_CATCH_UP_SECONDS = 1
"""How long after an event the node's state may still lack what the event was about."""
_OVERDUE_POLL_SECONDS = 2
_RETURN_POLL_SECONDS = 0.25
"""The pause between two checks for hung cards while there is one, which may answer any moment."""


class Delta(Struct, frozen=True):
    """How an inventory differs from an earlier one, so that the rest needs no second look."""

    since: Inventory
    changed: frozenset[str]
    """The only devices that differ. They make up whole units."""


class HardwareScan(Struct, frozen=True):
    """The result of one read. A part that has not changed is the same object as in the last one."""

    began: float
    inventory: Inventory
    config: Config
    resources: Mapping[str, Resource] = {}
    """Our resources, by name. With no configuration, they follow from the devices."""
    stored: StoredFacts = StoredFacts()
    delta: Delta | None = None
    """Set if only some groups were read."""
    edits: int = 0
    """How many edits of the configuration have gone into `config`."""


class HardwareWatch:
    """The loops that read the hardware. `latest` has what they have last found."""

    def __init__(
        self, settings: Settings, ledger: LiveLedger, on_read: Callable[[bool], None]
    ) -> None:
        """`on_read` is told after each read whether the devices or the configuration differ."""
        self._settings = settings
        self._ledger = ledger
        self._on_read = on_read
        self.live_config = LiveConfig(settings)
        self.latest = HardwareScan(time.monotonic(), Inventory({}, {}), Config())
        self.changed = Wakeup()
        """Set this to ask for a whole read."""
        self.recoveries: dict[str, bool] = {}
        """For each device with an error since the last read, whether the kernel recovered it."""

        self._instance_lock = locks.Lock(settings.store, [locks.SERVE])
        self._note_problems = ProblemLog("the devices' records are in order again")
        self._reading = asyncio.Lock()
        self._has_read = False
        self._failure: Reason | None = None
        self._whole_read_due = 0.0
        self._last_event = 0.0
        self._has_usb_records = False

        self._outdated: set[str] = set()
        """The devices whose groups are to be read again. `_lost` or `_touched` wakes a loop."""
        self._lost = Wakeup()
        self._touched = Wakeup()

    def lock_instance(self) -> None:
        """Takes the state directory for this `serve`, or raises Refused if another one has it."""
        directory = self._settings.store.directory
        problem = f"another instance is already running with the state directory {directory}"
        with suppress(ReadFailed):  # nothing can be written there either
            self._instance_lock.take(Reason(Cause.IN_USE, problem, "stop it first"))

    @property
    def unknown(self) -> Reason | None:
        """Why `latest` may lack a fault or a hold, if it may."""
        return self._failure or self.latest.stored.holds_outdated

    @property
    def may_be_behind(self) -> bool:
        """Whether a device has just changed, so that the node's state may not show that yet."""
        return time.monotonic() < self._last_event + _CATCH_UP_SECONDS

    @property
    def reads_usb(self) -> bool:
        """Whether USB devices matter: one is configured, is still with a pod, or has a record."""
        if self._has_usb_records or any(r.is_usb for r in self.live_config.config.resources):
            return True
        ledger = self._ledger.current
        with_pods = (*ledger.grants, *(i for owner in ledger.owners for i in owner.given))
        return any(map(names.is_usb_port, with_pods))

    def keep_reading_usb(self, has_records: bool) -> None:
        """Says whether a USB disk has a record of retention. Unread, it would seem to have left."""
        if has_records and not self.reads_usb:
            self.changed.set()
        self._has_usb_records = has_records

    def reread(self, device_ids: Set[str] = frozenset(), *, urgent: bool = False) -> None:
        """Asks for a read of these devices' groups after an event, or with none, of everything.

        A pod that is given a device which has just died fails for good, so a loss is `urgent`.
        """
        self._last_event = time.monotonic()
        self._outdated |= device_ids
        if not device_ids:
            self.changed.set()
        elif urgent:
            self._lost.set()
        else:
            self._touched.set()

    async def run(self) -> None:
        await first_of(
            self._rescan(), self._follow_losses(), self._follow_others(), self._follow_hung_cards()
        )

    async def _rescan(self) -> None:
        interval = self._settings.rescan_interval
        while True:
            pause = min(self.live_config.seconds_until_whole or interval, interval)
            was_prompted = await self.changed.wait(pause, SETTLE_SECONDS)
            await self.read(is_timed=not was_prompted)

    async def _follow_losses(self) -> None:
        """Reads the first loss at once. What follows on its heels is a burst, and has to settle."""
        while True:
            await self._lost.wait()
            await self._read_groups()
            while await self._lost.wait(SETTLE_SECONDS, SETTLE_SECONDS):
                await self._read_groups()

    async def _follow_others(self) -> None:
        while True:
            await self._touched.wait(settle=SETTLE_SECONDS)
            await self._read_groups()

    async def _follow_hung_cards(self) -> None:
        """Polls, since no event tells that a read has got stuck elsewhere, or has returned."""
        before = set[str]()
        while True:
            await asyncio.sleep(_RETURN_POLL_SECONDS if before else _OVERDUE_POLL_SECONDS)
            overdue = deadlines.overdue_cards()
            if overdue != before or self.latest.inventory.unresponsive - overdue:
                self.changed.set()
            before = overdue

    async def read(self, *, is_timed: bool = False) -> None:
        """Reads everything. A timed read may find that nothing has changed, and stop at that."""
        async with self._reading:
            recoveries, self.recoveries = self.recoveries, {}
            await self._ledger.sync()
            scan = await in_thread(self._read_or_fail, self.latest, is_timed)
            await self._accept(scan, recoveries)
            self._failure = None

    def _read_or_fail(self, before: HardwareScan, is_timed: bool) -> HardwareScan:
        """Reads the host. A failure shows in `unknown`, for the gate, while `in_thread` retries."""
        try:
            return self._read_host(before, is_timed)
        except CannotLook as error:
            what = "what has become of the devices"
            remedy = (
                "free some memory or open files if those are short, or mend what `dmesg` names; "
                "no restart is needed"
            )
            self._failure = reasons.not_known(what, error, remedy)
            raise
        finally:
            driverreads.end_idle_children()  # the helper processes for reads that can hang

    def _read_host(self, before: HardwareScan, is_timed: bool) -> HardwareScan:
        began, settings = time.monotonic(), self._settings
        self.lock_instance()  # before the holds are read: see `provision/change.py`
        self.live_config.reload()
        config, edits = self.live_config.config, self.live_config.edits

        may_stop_early = is_timed and began < self._whole_read_due and edits == before.edits
        if may_stop_early and self._is_as_before(before):
            return replace(before, began=began, delta=None)

        cpu_before = time.process_time()
        note_files = NoteFiles(settings.store)
        host = note_files.read_host(
            config,
            settings.store.load_or_empty(Served),
            lean=not settings.cluster,
            with_usb=self.reads_usb,
            last=before.inventory.devices,
        )
        note_files.keep_up(config, host)
        stored = note_files.facts(host)
        config = note_files.in_force(config, host)
        self._whole_read_due = began + (time.process_time() - cpu_before) / _WHOLE_SHARE

        self._note_problems.report(stored.problems[0] if stored.problems else None)
        return HardwareScan(
            began,
            before.inventory if host == before.inventory else host,
            before.config if config == before.config else config,
            config.by_name(host.devices.values()),
            stored,
            edits=edits,
        )

    def _is_as_before(self, before: HardwareScan) -> bool:
        """Whether nothing has changed of what sends no event, nor in the state files."""
        if not inventory.is_quiet(self._settings.machine, before.inventory):
            return False
        return NoteFiles(self._settings.store).facts(before.inventory) == before.stored

    async def _read_groups(self) -> None:
        """Reads the groups of the outdated devices, and nothing else."""
        async with self._reading:
            before = self.latest
            outdated, self._outdated = self._outdated, set()
            if not outdated:
                return
            host, is_all = await in_thread(self._refreshed, before, outdated)
            if not is_all:
                self.changed.set()
            if host is before.inventory:
                return
            changed = {m for i in outdated for m in host.member_ids(i)}
            changed.update(m for i in outdated for m in before.inventory.member_ids(i))
            resources = {**before.resources, **before.config.by_name(host.present(changed))}
            delta = Delta(before.inventory, frozenset(changed))
            await self._accept(
                replace(before, inventory=host, resources=resources, delta=delta), {}
            )

    def _refreshed(self, before: HardwareScan, outdated: Set[str]) -> tuple[Inventory, bool]:
        """The host with those groups read again, and whether that is all that has changed."""
        subsystems = self._settings.cluster or before.config.selects_by("subsystem")
        try:
            return inventory.refresh(self._settings.machine, before.inventory, outdated, subsystems)
        except ReadFailed:
            return before.inventory, False

    async def _accept(self, scan: HardwareScan, recoveries: Mapping[str, bool]) -> None:
        """Makes the scan the latest one, once the faults that it shows are in the ledger."""
        before, ledger = self.latest, self._ledger
        async with ledger.locked():
            change = faults.HardwareChange(
                before.inventory if self._has_read else None,
                scan.inventory,
                recoveries,
                scan.stored.cleared_at,
                scan.inventory.boot_id,
                time.time(),
                ledger.current.error_counts,
            )
            revised = faults.revise(ledger.current.faults, change)
            await ledger.update(faults=revised, error_counts=faults.counts(change))
        self._has_read = True
        self.latest = scan
        self._on_read(scan.inventory is not before.inventory or scan.config is not before.config)
