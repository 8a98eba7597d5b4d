"""One attempt to erase one drive: it keeps the drive's record, and ends with a receipt.

Success is recorded as "free". A failure once the drive is open is recorded as "failed", which ends
the consent, so only a person's order tries again. An earlier failure leaves the record as it is.

The receipt is written before the record. So whoever sees the drive free finds its receipt, and an
erase that has happened is in the history even if the record can no longer take it.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.retention import erasemethods, erasing, retentionreasons
from deviceplugin.core.retention.erasemethods import EraseObstacle, Technique
from deviceplugin.core.retention.erasing import Consent
from deviceplugin.core.retention.receipts import Receipt
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.state.history import ERASE, FAILED_ERASE, Entry
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look import retention
from deviceplugin.look.settings import Settings
from deviceplugin.provision.change import CHANGED
from deviceplugin.provision.erase.wipe import wipe
from deviceplugin.provision.vfio import inspection
from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.opening import OpenDevice, as_own_command
from deviceplugin.store import history, sightings
from deviceplugin.store import retention as files
from deviceplugin.store.retention import StoredRetention

_PROGRESS_SECONDS = 2
"""The least time between two reports of progress."""


class EraseFailed(Refused):
    """The drive has not been erased. `entry` has the receipt that says so."""

    def __init__(self, reason: Reason, entry: Entry) -> None:
        super().__init__(reason)
        self.entry = entry


class _NotBegun(Refused):
    """The record has changed or cannot be written. That is no failure of the drive."""


class EraseAttempt:
    """Erases a drive that is due. Whoever calls `run` has the unit's lock."""

    def __init__(
        self,
        settings: Settings,
        now: HostFacts,
        address: str,
        consent: Consent,
        tell: Callable[[str], None],
    ) -> None:
        """`tell` is called with the progress."""
        standing = now.notes(address).standing
        assert standing  # which is where the consent comes from
        self._settings = settings
        self._now = now
        self._device = now.state.inventory.devices[address]
        self._consent = consent
        self._tell = tell
        self._due = standing.retention
        self._receipt = Receipt(
            asked=self._due.since,
            began=time.time(),
            data_of=self._due.namespaces,
            request=self._due.request or "",
        )
        """Filled in as the erase goes on, so that a failure's receipt has all that is known."""
        self._last_told: str | None = None
        self._quiet_until = 0.0

    def run(self) -> Entry:
        """Returns the history's entry of the erase. Raises EraseFailed, or any other Refused."""
        machine = self._settings.machine
        with as_own_command(), OpenDevice(machine, self._device, self._now) as opened:
            opened.open()
            try:
                with Controller(opened) as drive:
                    self._erase(drive)
            except _NotBegun:
                raise
            except Refused as refusal:
                raise self._failed(refusal.reasons[0]) from refusal
            except OSError as error:
                raise self._failed(Reason(Cause.FAULT, str(error), "")) from error
        entry = self._write_receipt(ERASE, f"by {self._receipt.method}")
        self._update(lambda node: erasing.with_success(node, self._consent, time.time()))
        return entry

    def _erase(self, drive: Controller) -> None:
        self._check_serial(drive)
        self._receipt = replace(self._receipt, model=drive.about.mn)
        technique = self._choose(inspection.traits(drive))
        self._receipt = replace(self._receipt, method=technique.value)
        self._receipt = replace(self._receipt, marks=wipe(drive, technique, self._report_progress))

    def _check_serial(self, drive: Controller) -> None:
        if drive.about.sn != self._device.serial:
            problem = "it is another drive than the one that was to be erased"
            read_again = run(f"selftest {self._device.id}")
            remedy = (
                f"{read_again}, which shows its serial, and ask anew only if you mean that drive"
            )
            raise Refused(Reason(Cause.GONE, problem, remedy))

    def _choose(self, traits: DriveTraits) -> Technique:
        state = self._now.state
        if traits != self._now.notes(self._device.id).traits:
            with suppress(Refused):  # only `doctor` reads that note
                sightings.note_traits(self._settings.store, state.inventory, self._device, traits)
        terms = erasemethods.terms_for(
            self._device, state.inventory, state.config, self._due.method
        )
        chosen = erasemethods.choose(traits, terms)
        if isinstance(chosen, EraseObstacle):
            raise Refused(chosen.as_reason(self._device.id))
        return chosen

    def _report_progress(self, text: str) -> None:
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
        self._tell(text)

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

    def _failed(self, why: Reason) -> EraseFailed:
        """Records a failure, and returns the exception to raise for it."""
        address = self._device.id
        if why.cause is Cause.FAULT:
            why = replace(why, remedy=retentionreasons.remedy_to_erase_again(address))
        entry = self._write_receipt(FAILED_ERASE, why.problem)
        remedy = why.remedy.replace(address, retentionreasons.THIS_DRIVE)

        def failed(node: NodeRecords) -> NodeRecords | None:
            return erasing.with_failure(node, self._consent, why.problem, time.time(), remedy)

        # The drive stays withheld if this cannot be stored, and the failure is the greater news.
        with suppress(Refused):
            self._update(failed)
        return EraseFailed(why, entry)

    def _update(self, edit: Callable[[NodeRecords], NodeRecords | None]) -> None:
        """Edits the stored records as they are, without matching them to the host's devices.

        An erase takes so long that its look at the host is too old for that.
        """

        def edited(stored: StoredRetention) -> NodeRecords:
            if stored.to_import is not None:
                raise Refused(CHANGED)
            return _or_refuse(edit(stored.ours))

        files.edit(self._settings.store, edited)

    def _write_receipt(self, event: str, detail: str) -> Entry:
        host, by = self._now.state.inventory, self._due.by or "reclaimPolicy"
        entry = history.entry(host, event, self._device.id, by, detail, self._due.namespace)
        # Other entries leave out a serial that two drives share. A receipt has to have it.
        entry = replace(entry, identity=identity.as_shown(self._device), receipt=self._receipt)
        history.note_entries(self._settings.store, [entry])
        return entry


def _or_refuse(node: NodeRecords | None) -> NodeRecords:
    """The functions of `erasing` return None if the record is no longer the one consented to."""
    if node is None:
        raise Refused(CHANGED)
    return node
