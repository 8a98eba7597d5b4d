"""Erases a drive for which there is consent, and keeps the drive's record while it does.

There are two callers. `release` erases one drive on an admin's order, with `on_order`.
`prepare --watch` erases every drive that is due, with `Erasers`. Both have the unit's lock for the
whole erase, and read the consent again once they have that lock.

The drive stays on VFIO throughout. On the host's nvme driver, the host might mount or activate
what a tenant has left on it.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import Device, IsolationUnit
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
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
from deviceplugin.provision.vfio.opening import OpenDevice, as_own_command
from deviceplugin.provision.writes import INTERRUPTS
from deviceplugin.store import history
from deviceplugin.store import retention as files
from deviceplugin.store.retention import StoredRetention

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
"""The least time between two reports of progress."""


def look_after_reading_serial(settings: Settings, address: str) -> HostFacts:
    """A look at the host, after the drive's serial has been read if it can be."""
    now = facts.look(settings)
    device = now.state.inventory.devices.get(address)
    if not (device and _has_serial_to_read(device)):
        return now
    units = kinds.units_of([address], now.state.inventory)
    with change(settings, units, by="release", takes={}) as now:
        if obstacles := list(now.why_held_past_gate(device)):
            raise Refused(*obstacles)
        serials.identify(settings, device, now)
    return facts.look(settings)


def _has_serial_to_read(device: Device) -> bool:
    """Whether this is a whole NVMe drive on VFIO whose serial is not known yet."""
    return device.vfio and device.is_nvme and device.serial is None and not device.parent


def on_order(settings: Settings, address: str, order: Order, tell: Callable[[str], None]) -> str:
    """Stores an admin's order to erase a drive, erases it, and returns the name of the method."""
    units = kinds.units_of([address], facts.look(settings).state.inventory)
    with change(settings, units, by="release", takes={}) as now:
        orders.carry_out(settings, now, address, order)
        return _erase(settings, facts.look(settings), address, tell)


def due(now: HostFacts) -> dict[str, Consent]:
    """The drives that are to be erased, each with the consent to that."""
    found = {}
    for drive in now.state.inventory.storage:
        policy = policies.declared_policy(drive, now.state.config)
        if consent := erasing.consent(now.notes(drive.id).standing, policy):
            found[drive.id] = consent
    return found


def _obstacles(now: HostFacts, address: str) -> tuple[Reason, ...]:
    """Why a drive that is due cannot be erased now.

    Consent outlasts a reboot, so the drive may even be on the host's driver. A pod that has yet to
    pass the gate, our check before its containers start, is no obstacle: it cannot start while
    the erase has the unit's lock.
    """
    drive = now.state.inventory.devices[address]
    if unfit := retentionreasons.why_not_erasable(drive):
        return (unfit,)
    return tuple(now.why_held_past_gate(drive))


class Erasers:
    """The erases of `prepare --watch`. Each drive has a thread, since one can take an hour."""

    def __init__(self, settings: Settings, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` asks for a new round, in which a failure is reported."""
        self._settings = settings
        self._threads: dict[str, threading.Thread] = {}
        self._wake = wake
        self._failures: dict[Consent, tuple[Reason, ...]] = {}
        """Why the last try at an erase has failed. It stands until a later try gets further."""

    def start_due(self, now: HostFacts) -> Iterator[Step]:
        """Starts to erase the drives that are due, and yields a step for each that has to wait.

        `prepare --watch` calls this after each round, and reports those steps as pending.
        """
        self._threads = {
            address: thread for address, thread in self._threads.items() if thread.is_alive()
        }
        consents = due(now)
        for consent in self._failures.copy().keys() - consents.values():
            self._failures.pop(consent, None)
        for address, consent in consents.items():
            failure = self._failures.get(consent, ())
            is_running = address in self._threads
            obstacles = () if is_running else _obstacles(now, address)
            if not (is_running or obstacles):
                self._start(now, address, consent)
            if obstacles or failure:
                yield Step(address, obstacles=obstacles or failure)

    def _start(self, now: HostFacts, address: str, consent: Consent) -> None:
        units = kinds.units_of([address], now.state.inventory)
        thread = threading.Thread(target=self._run, args=(address, consent, units), daemon=True)
        self._threads[address] = thread
        thread.start()

    def _run(self, address: str, consent: Consent, units: set[IsolationUnit]) -> None:
        """Erases one drive in its thread. If the drive stays due, a later round tries again."""
        signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)  # they are for the main thread

        def tell(progress: str) -> None:
            log.info("erasing %s: %s", address, progress)
            self._note_failure(consent, ())

        try:
            with change(self._settings, units, by=BY_PREPARE, takes={}) as now:
                if address in due(now):
                    method = _erase(self._settings, now, address, tell)
                    log.info("%s has been erased by %s, and is free", address, method)
        except (Refused, ConfigError, OSError, CannotLook) as error:
            if self._note_failure(consent, _as_reasons(error)):
                log.warning("%s is not erased: %s", address, error)

    def _note_failure(self, consent: Consent, failure: tuple[Reason, ...]) -> bool:
        """Notes why an erase does not go on, or with no reasons that it does. True if that is news.

        Only news asks for a round, since each round tries again.
        """
        if self._failures.get(consent, ()) == failure:
            return False
        self._failures[consent] = failure
        self._wake()
        return True


def _as_reasons(error: Exception) -> tuple[Reason, ...]:
    if isinstance(error, Refused):
        return error.reasons
    problem = "the erase cannot begin: " + str(error).replace("\n", "; ")
    return (Reason(Cause.UNREADABLE, problem, "correct that, and it is tried again by itself"),)


def _erase(settings: Settings, now: HostFacts, address: str, tell: Callable[[str], None]) -> str:
    """Erases a drive that is due, and returns the name of the method.

    The caller has the unit's lock. Success is recorded as "free". A failure once the drive is open
    is recorded as "failed", which ends the consent, so only an admin's order tries again. An
    earlier failure, or `_NotBegun`, leaves the record as it is.
    """
    if not (consent := due(now).get(address)):
        raise Refused(CHANGED)
    if obstacles := _obstacles(now, address):
        raise Refused(*obstacles)
    device = now.state.inventory.devices[address]
    recorder = _EraseRecorder(settings, now, address, consent)
    with as_own_command(), OpenDevice(settings.machine, device, now) as opened:
        opened.open()
        try:
            with Controller(opened) as drive:
                method = wipe(drive, device.serial or "", partial(recorder.progress, tell))
        except _NotBegun:
            raise
        except Refused as refusal:
            recorder.failed(refusal.reasons[0].problem)
            raise
        except OSError as error:
            recorder.failed(str(error))
            raise
    recorder.succeeded(method)
    return method


class _NotBegun(Refused):
    """The record has changed or cannot be written. That is no failure of the drive."""


class _EraseRecorder:
    """Keeps the drive's record during one erase, and writes the outcome into the history."""

    def __init__(self, settings: Settings, now: HostFacts, address: str, consent: Consent) -> None:
        self._settings = settings
        self._now = now
        self._address = address
        self._consent = consent
        self._last_told: str | None = None
        self._quiet_until = 0.0

    def progress(self, tell: Callable[[str], None], text: str) -> None:
        """Stores and tells how far the erase is. The first call marks the erase as begun."""
        if text == self._last_told or time.monotonic() < self._quiet_until:
            return
        if self._last_told is None:
            self._mark_begun(text)
        else:
            with suppress(Refused):  # the erase goes on whether or not its progress shows
                self._update(lambda node: erasing.with_progress(node, self._consent, text))
        self._last_told = text
        self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
        tell(text)

    def _mark_begun(self, text: str) -> None:
        """Stores that the erase has begun, or raises `_NotBegun`, which stops the erase.

        That has to be on disk before the first write, or the data would pass for whole. Unlike
        `_update`, this first matches the records to the host, and migrates an older release's.
        """

        def begun(node: NodeRecords) -> NodeRecords:
            return _or_refuse(erasing.with_progress(node, self._consent, text))

        try:
            retention.edit(self._settings, self._now.situation, begun)
        except Refused as refusal:
            raise _NotBegun(*refusal.reasons) from refusal

    def failed(self, why: str) -> None:
        self._update(lambda node: erasing.with_failure(node, self._consent, why, time.time()))
        self._note_in_history("failed-erase", why)

    def succeeded(self, method: str) -> None:
        self._update(lambda node: erasing.with_success(node, self._consent, time.time()))
        self._note_in_history("erase", f"by {method}")

    def _update(self, edit: Callable[[NodeRecords], NodeRecords | None]) -> None:
        """Edits the stored records as they are, without matching them to the host's devices.

        An erase takes so long that its look at the host is too old for that.
        """

        def edited(stored: StoredRetention) -> NodeRecords:
            if stored.to_import is not None:
                raise Refused(CHANGED)
            return _or_refuse(edit(stored.ours))

        files.edit(self._settings.store, edited)

    def _note_in_history(self, event: str, detail: str) -> None:
        standing = self._now.notes(self._address).standing
        assert standing
        by = standing.retention.by or "reclaimPolicy"
        namespace = standing.data_of
        host = self._now.state.inventory
        history.note(self._settings.store, host, event, [self._address], by, detail, namespace)


def _or_refuse(node: NodeRecords | None) -> NodeRecords:
    """The functions of `erasing` return None if the record is no longer the one consented to."""
    if node is None:
        raise Refused(CHANGED)
    return node
