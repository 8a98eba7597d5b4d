"""Starts the erases for which there is consent. `attempt.py` carries each one out.

There are two callers. `release` erases one drive on an admin's order, with `on_order`.
`prepare --watch` erases every drive that is due, with `Erasers`. Both have the unit's lock for the
whole erase, and read the consent again once they have that lock.

The drive stays on VFIO throughout. On the host's nvme driver, the host might mount or activate
what a tenant has left on it.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import Device, IsolationUnit
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import erasing, policies, retentionreasons
from deviceplugin.core.retention.erasing import Consent
from deviceplugin.core.retention.orders import Order
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings
from deviceplugin.plans.steps import Step
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.erase.attempt import EraseAttempt
from deviceplugin.provision.vfio import serials
from deviceplugin.provision.writes import INTERRUPTS

log = logging.getLogger(__name__)

_MAX_AT_ONCE = 32
"""Each erase keeps a look at the whole host in memory, and the container has a limit."""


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


def on_order(settings: Settings, address: str, order: Order, tell: Callable[[str], None]) -> Entry:
    """Stores an admin's order to erase a drive, erases it, and returns the entry with the receipt.

    Raises `attempt.EraseFailed`, which has the receipt too, or before the drive is open, Refused.
    """
    units = kinds.units_of([address], facts.look(settings).state.inventory)
    with change(settings, units, by="release", takes={}) as now:
        orders.carry_out(settings, now, address, order)
        return _erase(settings, facts.look(settings), address, tell)


def _erase(settings: Settings, now: HostFacts, address: str, tell: Callable[[str], None]) -> Entry:
    """Erases a drive if it is still due. The caller has the unit's lock."""
    if not (consent := due(now).get(address)):
        raise Refused(CHANGED)
    if obstacles := _obstacles(now, address):
        raise Refused(*obstacles)
    return EraseAttempt(settings, now, address, consent, tell).run()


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
        self._turns = threading.Semaphore(_MAX_AT_ONCE)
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
            with self._turns, change(self._settings, units, by=BY_PREPARE, takes={}) as now:
                if address in due(now):
                    done = _erase(self._settings, now, address, tell)
                    log.info("%s has been erased %s, and is free", address, done.detail)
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
