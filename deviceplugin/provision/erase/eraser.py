"""Erases a drive for which there is consent. It never goes to the host's nvme driver for that."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import IsolationUnit
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention import erasing, policies, retentionreasons
from deviceplugin.core.retention.erasing import Consent
from deviceplugin.core.retention.orders import Order
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.look import facts, orders, retention
from deviceplugin.look.settings import Settings
from deviceplugin.plans.steps import Step
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.erase.wipe import wipe
from deviceplugin.provision.vfio import serials
from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.opening import OpenDevice, briefly
from deviceplugin.provision.writes import INTERRUPTS
from deviceplugin.store import history
from deviceplugin.store import retention as files
from deviceplugin.store.retention import StoredRetention

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 2


def with_serial(settings: Settings, address: str) -> HostFacts:
    """A look at the host, after the drive's serial has been read if it can be."""
    now = facts.look(settings)
    device = now.state.inventory.devices.get(address)
    if not (
        device and device.vfio and device.is_nvme and device.serial is None and not device.parent
    ):
        return now
    with change(settings, kinds.units_of([address], now.state.inventory), "release", {}) as now:
        if held := list(now.why_in_use(device)):
            raise Refused(*held)
        serials.identify(settings, device, now)
    return facts.look(settings)


def on_order(settings: Settings, address: str, order: Order, tell: Callable[[str], None]) -> str:
    touched = kinds.units_of([address], facts.look(settings).state.inventory)
    with change(settings, touched, "release", {}) as now:
        orders.carry_out(settings, now, address, order)
        return _erase(settings, facts.look(settings), address, tell)


def due(now: HostFacts) -> dict[str, Consent]:
    """The drives that are to be erased."""
    found = {}
    for drive in now.state.inventory.storage:
        policy = policies.declared_policy(drive, now.state.config)
        if consent := erasing.consent(now.notes(drive.id).standing, policy):
            found[drive.id] = consent
    return found


def _obstacles(now: HostFacts, address: str) -> tuple[Reason, ...]:
    """Consent outlasts a reboot, so a drive that is due may be on the host's driver."""
    drive = now.state.inventory.devices[address]
    unfit = retentionreasons.why_not_erasable(drive)
    return (unfit,) if unfit else tuple(now.why_in_use(drive))


class Erasers:
    """For `prepare --watch`. Each drive has a thread, since one can take an hour."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads: dict[str, threading.Thread] = {}

    def follow(self, now: HostFacts) -> Iterator[Step]:
        """Starts those that are due, and yields those that have to wait."""
        self._threads = {i: thread for i, thread in self._threads.items() if thread.is_alive()}
        for address in due(now).keys() - self._threads.keys():
            if obstacles := _obstacles(now, address):
                yield Step(address, None, obstacles)
            else:
                arguments = address, kinds.units_of([address], now.state.inventory)
                self._threads[address] = threading.Thread(
                    target=self._run, args=arguments, daemon=True
                )
                self._threads[address].start()

    def _run(self, address: str, touched: set[IsolationUnit]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
        try:
            with change(self._settings, touched, BY_PREPARE, {}) as now:
                if address in due(now):
                    method = _erase(
                        self._settings, now, address, partial(log.info, "erasing %s: %s", address)
                    )
                    log.info("%s has been erased by %s, and is free", address, method)
        except (Refused, ConfigError, OSError, CannotLook) as error:
            log.warning("%s is not erased: %s", address, error)


def _erase(settings: Settings, now: HostFacts, address: str, tell: Callable[[str], None]) -> str:
    """Returns the method. The caller has the unit's lock."""
    if not (consent := due(now).get(address)):
        raise Refused(CHANGED)
    if obstacles := _obstacles(now, address):
        raise Refused(*obstacles)
    device, account = (
        now.state.inventory.devices[address],
        _Account(settings, now, address, consent),
    )
    with briefly(), OpenDevice(settings.machine, device, now) as opened:
        opened.open()
        try:
            with Controller(opened) as drive:
                method = wipe(drive, device.serial or "", partial(account.progress, tell))
        except _NotBegun:
            raise
        except (Refused, OSError) as error:
            account.failed(error.reasons[0].problem if isinstance(error, Refused) else str(error))
            raise
    account.succeeded(method)
    return method


class _NotBegun(Refused):
    """The record has changed or cannot be written. That is no failure of the drive."""


class _Account:
    """Keeps one erase's record, and writes its end into the history."""

    def __init__(self, settings: Settings, now: HostFacts, address: str, consent: Consent) -> None:
        self._settings, self._now, self._address, self._consent = settings, now, address, consent
        self._last_told: str | None = None
        self._next_telling = 0.0

    def progress(self, tell: Callable[[str], None], text: str) -> None:
        if text == self._last_told or time.monotonic() < self._next_telling:
            return
        if self._last_told is None:
            self._mark_begun(text)
        else:
            with suppress(Refused):  # the erase goes on whether or not its progress shows
                self._update(lambda node: erasing.with_progress(node, self._consent, text))
        self._last_told, self._next_telling = text, time.monotonic() + _PROGRESS_SECONDS
        tell(text)

    def _mark_begun(self, text: str) -> None:
        """This has to be on disk before the first write, or the data would pass for whole."""

        def begun(node: NodeRecords) -> NodeRecords:
            return _or_refuse(erasing.with_progress(node, self._consent, text))

        try:
            retention.edit(self._settings, self._now.situation, begun)
        except Refused as refusal:
            raise _NotBegun(*refusal.reasons) from refusal

    def failed(self, why: str) -> None:
        self._update(lambda node: erasing.with_failure(node, self._consent, why, time.time()))
        self._note("failed-erase", why)

    def succeeded(self, method: str) -> None:
        self._update(lambda node: erasing.with_success(node, self._consent, time.time()))
        self._note("erase", f"by {method}")

    def _update(self, change: Callable[[NodeRecords], NodeRecords | None]) -> None:
        """An erase outlasts its look at the host, so this matches no record to a device."""

        def changed(stored: StoredRetention) -> NodeRecords:
            return _or_refuse(change(stored.ours) if stored.to_import is None else None)

        files.edit(self._settings.store, changed)

    def _note(self, event: str, detail: str) -> None:
        standing, host = self._now.notes(self._address).standing, self._now.state.inventory
        assert standing
        by, namespace = standing.retention.by or "reclaimPolicy", standing.data_of
        history.note(self._settings.store, host, event, [self._address], by, detail, namespace)


def _or_refuse(node: NodeRecords | None) -> NodeRecords:
    if node is None:
        raise Refused(CHANGED)
    return node
