"""Opens and edits the records of retention, in one way for `serve` and for the commands.

Several processes write these records, each with its own look at the host. A look that is out of
date would take a drive for one that has left or arrived. So `edit` checks, under the files' lock,
that every such change is true at that moment.
"""

import time
from collections.abc import Callable, Set
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import reasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import assessment, evidence, matching, older
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.older import Predecessor
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.selection.resources import Config
from deviceplugin.host.devices import diskuse, inventory
from deviceplugin.look.settings import Settings
from deviceplugin.store import ledger as ledger_files
from deviceplugin.store import retention as files
from deviceplugin.store.documents import Ledger
from deviceplugin.store.retention import StoredRetention

Change = Callable[[NodeRecords], NodeRecords]


class OutdatedLook(Refused):
    """A device has come or gone since the host was read."""


class Unstored(Struct, frozen=True):
    """What `serve` has learnt, and could not store. Its evidence, such as a mount, may not last."""

    stored: NodeRecords
    """The records on disk at that time."""
    learnt: NodeRecords
    """The records as they should have been stored."""

    def added_to(self, now: StoredRetention) -> StoredRetention:
        """The records with what was learnt, unless somebody has stored a later look since."""
        is_current = now.ours == self.stored and now.to_import is None
        return replace(now, ours=self.learnt) if is_current else now


def read_predecessor(
    settings: Settings, stored: StoredRetention | None, ledger: Ledger | None = None
) -> Predecessor:
    """What an older release has left beside its records: its owners and its configuration.

    `serve` reads this before its first write, which replaces both. A caller that has just read
    the stored `ledger` passes it in.
    """
    store = settings.store
    if ledger is None:
        ledger = Ledger(heeds_retention=True)  # nothing is concluded from one that cannot be read
        with suppress(Refused):
            ledger, _ = ledger_files.read(store)
    knew_no_retention = store.exists(Ledger) and not ledger.heeds_retention
    if not (knew_no_retention or stored is None or stored.to_import):
        return Predecessor()
    config = Config()
    with suppress(ConfigError):
        config = settings.last_accepted_config() or config
    return Predecessor(ledger.owners, config, knew_no_retention)


def opened(
    stored: StoredRetention, situation: Situation, predecessor: Predecessor, now: float
) -> NodeRecords:
    """The records, matched to the host. This is the one place where older state is migrated."""
    node, host = stored.ours, situation.host
    if stored.to_import is not None:
        node = older.imported(node, stored.to_import, host, predecessor)
    node = matching.match(node, host, now)
    return older.after_release_without_retention(node, host, situation.config, predecessor, now)


def with_host_use(
    settings: Settings, node: NodeRecords, situation: Situation, now: float, *, quick: bool = False
) -> NodeRecords:
    """The records after a look at whether the host uses, or has written to, the drives.

    Such use makes a drive that is free or being erased unknown, and a lent one retained. Other
    drives are not read. `quick` is for polling: it neither opens a disk nor reads the processes.
    """
    drives = evidence.at_risk_from_the_host(node, situation.host)
    for drive, use in diskuse.of(settings.machine, drives, quick=quick).items():
        node = evidence.with_host_use(node, drive, use, now)
    return node


def edit(
    settings: Settings,
    situation: Situation,
    change: Change,
    predecessor_of_serve: Predecessor | None = None,
    unstored: Unstored | None = None,
) -> None:
    """Stores the records after that change. Raises Refused unless they are on disk.

    Only `serve` gives the last two arguments, which are what it knows beyond the files.
    """

    def changed(stored: StoredRetention) -> NodeRecords:
        stored = unstored.added_to(stored) if unstored else stored
        now, predecessor = time.time(), predecessor_of_serve or read_predecessor(settings, stored)
        node = with_host_use(settings, opened(stored, situation, predecessor, now), situation, now)
        _check_comings_and_goings(settings, stored.ours, node)
        return assessment.ready_to_store(change(node), situation)

    files.edit(settings.store, changed, by_serve=predecessor_of_serve is not None)


def _check_comings_and_goings(settings: Settings, before: NodeRecords, after: NodeRecords) -> None:
    """Raises OutdatedLook unless each device that seems to have come or gone really has."""
    were_here, are_here = _instances(before), _instances(after)
    for address, instance in sorted(were_here ^ are_here):
        is_here = inventory.has_instance(settings.machine, address, instance)
        if is_here != ((address, instance) in are_here):
            raise OutdatedLook(reasons.changed_since(address))


def _instances(node: NodeRecords) -> Set[tuple[str, str]]:
    """The address and the instance of each device that the records take to be present."""
    return {(address, record.instance) for address, record in node.by_address.items()}
