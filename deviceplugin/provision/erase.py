"""Erases a drive for which there is consent. It never goes to the host's nvme driver for that."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import units
from deviceplugin.core.devices import IsolationUnit
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Refused
from deviceplugin.core.records import Erasure, Tenancy
from deviceplugin.core.retention import Order
from deviceplugin.host.files import Shortage
from deviceplugin.node import facts, orders
from deviceplugin.node.settings import Settings
from deviceplugin.plans.steps import Step
from deviceplugin.provision import serials
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.nvme import Controller
from deviceplugin.provision.opening import OpenDevice
from deviceplugin.provision.wipe import wipe
from deviceplugin.provision.writes import INTERRUPTS
from deviceplugin.store import history
from deviceplugin.store.documents import Tenancies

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
    with change(settings, units.of_all([address], now.state.inventory), "release", {}) as now:
        if held := list(now.why_in_use(device)):
            raise Refused(*held)
        serials.identify(settings, device, now)
    return facts.look(settings)


def on_order(settings: Settings, address: str, order: Order, tell: Callable[[str], None]) -> str:
    touched = units.of_all([address], facts.look(settings).state.inventory)
    with change(settings, touched, "release", {}) as now:
        orders.record(settings, now, address, order)
        return _erase(settings, facts.look(settings), address, tell)


def due(now: HostFacts) -> dict[str, Erasure]:
    records = now.state.usage.records.items()
    found = {i: record.tenancy.erasure for i, record in records if record.tenancy}
    return {i: each for i, each in found.items() if each and each.due and not each.failure}


class Erasers:
    """For `prepare --watch`. Each drive has a thread, since one can take an hour."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads: dict[str, threading.Thread] = {}

    def follow(self, now: HostFacts) -> Iterator[Step]:
        """Starts those that are due, and yields those that have to wait."""
        self._threads = {i: thread for i, thread in self._threads.items() if thread.is_alive()}
        for address in due(now).keys() - self._threads.keys():
            if held := tuple(now.why_in_use(now.state.inventory.devices[address])):
                yield Step(address, None, held)
            else:
                arguments = address, units.of_all([address], now.state.inventory)
                self._threads[address] = threading.Thread(
                    target=self._run, args=arguments, daemon=True
                )
                self._threads[address].start()

    def _run(self, address: str, touched: set[IsolationUnit]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
        try:
            with change(self._settings, touched, "prepare", {}) as now:
                if address in due(now):
                    method = _erase(
                        self._settings, now, address, partial(log.info, "erasing %s: %s", address)
                    )
                    log.info("%s has been erased by %s, and is free", address, method)
        except (Refused, ConfigError, OSError, Shortage) as error:
            log.warning("%s is not erased: %s", address, error)


def _erase(settings: Settings, now: HostFacts, address: str, tell: Callable[[str], None]) -> str:
    device, consent = now.state.inventory.devices[address], due(now).get(address)
    if not consent:
        raise Refused(CHANGED)
    if held := list(now.why_in_use(device)):
        raise Refused(*held)
    told: tuple[str | None, float] = None, 0

    def update(changed: Callable[[Tenancy, Erasure], Tenancy]) -> None:
        def one(record: Tenancy) -> Tenancy:
            given = record.erasure
            is_it = given and (given.serial, given.binding) == (consent.serial, consent.binding)
            return changed(record, given) if given and is_it else record

        settings.store.edit(Tenancies, lambda stored: Tenancies(tuple(map(one, stored.records))))

    def note(event: str, detail: str) -> None:
        whose, by = now.record(address).tenancy, consent.by or "reclaimPolicy"
        namespace = whose.namespace if whose else None
        history.note(settings.store, now.state.inventory, event, [address], by, detail, namespace)

    def progress(text: str) -> None:
        """The first has to be on disk, or the data would pass for whole."""
        nonlocal told
        if text != told[0] and time.monotonic() > told[1] + _PROGRESS_SECONDS:
            with suppress(*[Refused] * bool(told[0])):
                update(lambda record, given: replace(record, erasure=replace(given, progress=text)))
            told = text, time.monotonic()
            tell(text)

    with OpenDevice(settings.machine, device, now) as opened:
        opened.open()
        try:
            with Controller(opened) as drive:
                method = wipe(drive, consent.serial, progress)
        except (Refused, OSError) as error:
            why = error.reasons[0].problem if isinstance(error, Refused) else str(error)
            update(lambda record, given: replace(record, erasure=replace(given, failure=why)))
            note("failed-erase", why)
            raise
    moment = time.time()
    update(lambda record, given: _freed(record, given.by or "reclaimPolicy", moment))
    note("erase", f"by {method}")
    return method


def _freed(record: Tenancy, by: str, now: float) -> Tenancy:
    blank = Tenancy(
        record.identity, record.instance, accounted=record.accounted, served=record.served
    )
    return replace(blank, by=by, since=now, changed=max(now, record.changed + 1e-3))
