"""The file of assignments, which `assign`, `serve` and `prepare` all edit."""

import time
from collections.abc import Callable
from contextlib import suppress

from deviceplugin.core.assignments import goals, progress
from deviceplugin.core.assignments.goals import Records
from deviceplugin.core.assignments.records import Stage
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_PREPARE, Hold, HoldKind
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Config
from deviceplugin.host.devices import mdevs
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Assignments


def followed(stored: Assignments, host: Inventory) -> Records:
    """The stored records, as they stand on this host and in this boot."""
    now = time.time()
    records = goals.followed(stored.cards, host)
    return {i: progress.after_reboot(record, host.boot_id, now) for i, record in records.items()}


def in_force(store: Store, stored: Assignments, config: Config, host: Inventory) -> Config:
    """The configuration, with the goal of each card that has one."""
    if not (stored.cards or config.has_on_demand):
        return config
    records = _with_found(store, stored, config, host)
    return goals.with_assignments(config, records, host, mdevs.parents_off_pci(store.host))


def holds(records: Records) -> list[Hold]:
    """A hold for each card that is being tried, or has failed to go back."""
    found = []
    for card, record in records.items():
        if record.trial:
            found.append(Hold(HoldKind.CHANGE, card, "trying each of its uses", BY_PREPARE))
        elif record.stage is Stage.STUCK:
            since = record.failure.at if record.failure else None
            found.append(Hold(HoldKind.FAILED_CHANGE, card, record.goal, BY_PREPARE, since))
    return found


def keep_up(store: Store, stored: Assignments, config: Config, host: Inventory) -> None:
    """Stores each card's present address, and the use in which an unassigned one was found.

    `stored` must have been read before `host`. If the file has changed since, `host` may show a use
    that has ended, and nothing is stored.
    """
    if config.undecided or not (stored.cards or config.has_on_demand):
        return
    current = Assignments(tuple(_with_found(store, stored, config, host).values()))
    if current != stored:
        with suppress(Refused):  # all of it is found anew at each look
            store.edit(Assignments, lambda latest: current if latest == stored else latest)


def edit(store: Store, host: Inventory, change: Callable[[Records], Records]) -> None:
    """Stores the records that `change` returns, beside the others. Raises Refused."""

    def changed(stored: Assignments) -> Assignments:
        records = followed(stored, host)
        return Assignments(tuple({**records, **change(records)}.values()))

    store.edit(Assignments, changed)


def _with_found(store: Store, stored: Assignments, config: Config, host: Inventory) -> Records:
    others = mdevs.parents_off_pci(store.host)
    return goals.with_found(followed(stored, host), config, host, others)
