"""Keeps track of the devices, their faults, and what the operator has said about them."""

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
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.settings import LiveConfig, Settings
from deviceplugin.node.tasks import SETTLE_SECONDS, ProblemLog, Wakeup, first_of, in_thread
from deviceplugin.store import locks, records

_WHOLE_SHARE = 0.0005
"""The part of a core for reading everything unasked. In between, only what sends no event is."""
_CATCH_UP_SECONDS = 1
_RETURN_POLL_SECONDS, _OVERDUE_POLL_SECONDS = 0.25, 2


class HardwareScan(Struct, frozen=True):
    """What has not changed since the last scan is the same object as in that."""

    began: float
    inventory: Inventory
    config: Config
    resources: Mapping[str, Resource] = {}
    stored: records.StoredFacts = records.StoredFacts()
    delta: tuple[Inventory, frozenset[str]] | None = None
    """An earlier inventory, and the only devices in which this one differs from that."""


class Hardware:
    def __init__(
        self, settings: Settings, ownership: Ownership, on_read: Callable[[bool], None]
    ) -> None:
        """`on_read` is told whether the devices or the configuration have changed."""
        self.settings = settings
        self._ownership = ownership
        self._on_read = on_read
        self._record_problems = ProblemLog("the devices' records are in order again")
        self.live_config = LiveConfig(settings)
        problem = "another instance is already running with the state directory"
        self._rival = Reason(Cause.IN_USE, f"{problem} {settings.store.directory}", "stop it first")
        self._instance = locks.Lock(settings.store, [locks.SERVE])
        self._failure: Reason | None = None
        self._has_read = False
        self.changed = Wakeup()
        self._lost, self._touched = Wakeup(), Wakeup()
        self._whole_due = self._last_event = 0.0
        self._has_usb_records = False
        self._outdated: set[str] = set()
        self._reading = asyncio.Lock()
        self.recoveries: dict[str, bool] = {}
        """How the kernel's attempts to recover devices have ended since the last scan."""
        self.latest = HardwareScan(time.monotonic(), Inventory({}, {}), Config())

    def claim(self) -> None:
        """Takes the state directory for this instance, or raises Refused."""
        with suppress(ReadFailed):  # nothing can be written there either
            self._instance.take(self._rival)

    @property
    def unknown(self) -> Reason | None:
        """Why `latest` may lack a fault or a hold, if so."""
        return self._failure or self.latest.stored.outdated

    @property
    def may_be_behind(self) -> bool:
        """Whether a device has just changed, so that the node's state may not show that yet."""
        return time.monotonic() < self._last_event + _CATCH_UP_SECONDS

    @property
    def reads_usb(self) -> bool:
        """Only where it is configured, a pod still has some, or some has a record of retention."""
        if self._has_usb_records:
            return True
        ledger = self._ownership.ledger
        given = (*ledger.grants, *(i for owner in ledger.owners for i in owner.given))
        is_configured = any(resource.is_usb for resource in self.live_config.config.resources)
        return is_configured or any(":" not in i and names.USB_PORT.fullmatch(i) for i in given)

    def keep_reading_usb(self, has_records: bool) -> None:
        if has_records and not self.reads_usb:
            self.changed.set()
        self._has_usb_records = has_records

    def reread(self, device_ids: Set[str] = frozenset(), *, urgent: bool = False) -> None:
        """Look at these devices' groups alone; with none, at everything.

        A pod that is given a device which has just died fails for good, so a loss is urgent.
        """
        self._last_event = time.monotonic()
        if not device_ids:
            self.changed.set()
            return
        self._outdated |= device_ids
        (self._lost if urgent else self._touched).set()

    async def run(self) -> None:
        await first_of(
            self._rescans(), self._follow_losses(), self._follow_others(), self._follow_hung_cards()
        )

    async def _follow_hung_cards(self) -> None:
        """No event tells that a stuck read has returned, or that a report's read is stuck."""
        before = set[str]()
        while True:
            await asyncio.sleep(_RETURN_POLL_SECONDS if before else _OVERDUE_POLL_SECONDS)
            overdue = deadlines.overdue_cards()
            if overdue != before or self.latest.inventory.unresponsive - overdue:
                self.changed.set()
            before = overdue

    async def _rescans(self) -> None:
        while True:
            pause = self.live_config.whole_in or self.settings.rescan_interval
            prompted = await self.changed.wait(
                min(pause, self.settings.rescan_interval), SETTLE_SECONDS
            )
            await self.read(is_routine=not prompted)

    async def _follow_losses(self) -> None:
        """The first at once. What follows on its heels is a burst, and is left to settle."""
        while True:
            await self._lost.wait()
            await self._read_outdated()
            while await self._lost.wait(SETTLE_SECONDS, SETTLE_SECONDS):
                await self._read_outdated()

    async def _follow_others(self) -> None:
        while True:
            await self._touched.wait(settle=SETTLE_SECONDS)
            await self._read_outdated()

    async def read(self, *, is_routine: bool = False) -> None:
        async with self._reading:
            recoveries, self.recoveries = self.recoveries, {}
            async with self._ownership.checked():
                await self._ownership.sync()
            now = await in_thread(self._try_to_read, self.latest, is_routine)
            await self._accept(now, recoveries)
            self._failure = None

    async def _read_outdated(self) -> None:
        async with self._reading:
            before, outdated, self._outdated = self.latest, self._outdated, set()
            if not outdated:
                return
            subsystems = self.settings.cluster or before.config.selects_by("subsystem")
            host, is_whole = await in_thread(self._refresh, before.inventory, outdated, subsystems)
            if not is_whole:
                self.changed.set()
            if host is not before.inventory:
                members = {
                    m
                    for i in outdated
                    for each in (host, before.inventory)
                    for m in each.member_ids(i)
                }
                resources = {
                    **before.resources,
                    **before.config.by_name(filter(None, map(host.devices.get, members))),
                }
                delta = before.inventory, frozenset(members)
                await self._accept(
                    replace(before, inventory=host, resources=resources, delta=delta), {}
                )

    def _refresh(self, known: Inventory, ids: Set[str], subsystems: bool) -> tuple[Inventory, bool]:
        try:
            return inventory.refresh(self.settings.machine, known, ids, subsystems)
        except ReadFailed:
            return known, False

    async def _accept(self, now: HardwareScan, recoveries: Mapping[str, bool]) -> None:
        before, ownership = self.latest, self._ownership
        async with ownership.checked():
            seen = faults.HardwareChange(
                before.inventory if self._has_read else None,
                now.inventory,
                recoveries,
                now.stored.cleared_at,
                now.inventory.boot_id,
                time.time(),
                ownership.ledger.error_counts,
            )
            revised = faults.revise(ownership.ledger.faults, seen)
            await ownership.note(faults=revised, error_counts=faults.counts(seen))
        self._has_read = True
        self.latest = now
        self._on_read(now.inventory is not before.inventory or now.config is not before.config)

    def _try_to_read(self, before: HardwareScan, is_routine: bool) -> HardwareScan:
        try:
            return self._read_host(before, is_routine)
        except CannotLook as error:
            self._failure = reasons.not_known(
                "what has become of the devices", error, "see `dmesg`"
            )
            raise
        finally:
            driverreads.end_idle_children()

    def _read_host(self, before: HardwareScan, is_routine: bool) -> HardwareScan:
        began, settings = time.monotonic(), self.settings
        self.claim()  # before the holds are read: see `provision.change`
        config_before = self.live_config.config
        self.live_config.reload()
        may_spare = (
            is_routine and began < self._whole_due and self.live_config.config is config_before
        )
        if may_spare and inventory.is_quiet(settings.machine, before.inventory):
            stored = records.read(settings.store, config_before, known=before.inventory)[2]
            if stored == before.stored:
                return replace(before, began=began, delta=None)
        spent = time.process_time()
        host, config, stored = records.read(
            settings.store,
            self.live_config.config,
            lean=not settings.cluster,
            with_usb=self.reads_usb,
            keep_up=True,
            last=before.inventory,
        )
        self._whole_due = began + (time.process_time() - spent) / _WHOLE_SHARE
        self._record_problems.report(next(iter(stored.problems), None))
        return HardwareScan(
            began,
            before.inventory if host == before.inventory else host,
            before.config if config == before.config else config,
            config.by_name(host.devices.values()),
            stored,
        )
