"""The one way to change hardware, so that no pod gets a device while a command works on it.

1. Announce a hold on each device that the change takes away.
2. Wait until `serve`, if it runs, confirms that it has seen those holds.
3. Take the locks of the units. They keep the gate and other commands off until the change is done.
4. Look at the host again. The command plans from that look.

So a pod either has its grant before that look, and is seen there, or gets none.
"""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from deviceplugin.core.devices.device import IsolationUnit
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.holds import Hold, HoldKind, PendingChange
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.store import announcements, locks
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Announcement, Served

_CONFIRM_SECONDS = 20
_LOCK_SECONDS = 30
CHANGED = Reason(Cause.HELD, "the host has changed meanwhile", "run it again")
_UNCONFIRMED = Reason(
    Cause.HELD,
    "`serve` runs, but has not confirmed that it keeps new pods off, so nothing is changed",
    "see its log, check that it is of this release, and run this again",
)


@contextmanager
def change(
    settings: Settings,
    touched: Set[IsolationUnit],
    by: str,
    takes: Mapping[str, str],
    *,
    as_served: bool = False,
) -> Iterator[HostFacts]:
    """Keeps pods off the `touched` units during the block, and yields a new look at the host.

    `by` names the command. `takes` has the devices that no new pod must get, each with what will
    happen to it. A pod that is granted another device of these units only waits at the gate.
    `as_served` lets a broken configuration give way to the last good one, as it does in `serve`.
    """
    store = settings.store
    members = sorted(member for unit in touched for member in unit.members)
    with announcements.announced(store, Announcement(_holds(by, takes))) as name:
        just_granted = _confirmation(store, name)
        lock = locks.Lock(store, locks.of_units(touched))
        with lock.take(holderreasons.being_changed(members), _LOCK_SECONDS):
            now = facts.look(settings, as_served=as_served)
            needed_locks = locks.of_units(kinds.units_of(members, now.state.inventory))
            if needed_locks - locks.of_units(touched):
                raise Refused(CHANGED)
            if (granted := now.scan.granted) is not None:
                granted = {**dict.fromkeys(just_granted, "(just being admitted)"), **granted}
            yield replace(now, scan=replace(now.scan, granted=granted))


class StandingHolds(ExitStack):
    """The holds for changes that wait for a pod to end, lest the next pod get the device."""

    def __init__(self, store: Store, by: str, restores: bool) -> None:
        super().__init__()
        self._store = store
        self._by = by
        self._restores = restores
        self._announced: dict[str, object] = {}
        """What was last announced, by the name of its file."""

    def keep(self, takes: Mapping[str, str], pending: Sequence[PendingChange]) -> None:
        """Announces these holds and pending changes, unless just that is still on disk."""
        on_disk = [self._announced.get(name) for name in announcements.read(self._store)]
        if (takes, pending) not in on_disk:
            with ExitStack() as new:  # before the old one ends, so that there is no gap
                what = Announcement(_holds(self._by, takes), tuple(pending), self._restores)
                name = new.enter_context(announcements.announced(self._store, what))
                self.close()
                self.push(new.pop_all())
            self._announced = {name: (takes, pending)}


def _holds(by: str, takes: Mapping[str, str]) -> tuple[Hold, ...]:
    return tuple(
        Hold(HoldKind.CHANGE, device_id, what, by, time.time()) for device_id, what in takes.items()
    )


def _confirmation(store: Store, name: str) -> Sequence[str]:
    """Waits until `serve` confirms the announcement, and returns the devices it has just granted.

    If no `serve` runs, there is nothing to wait for: one that starts later takes its lock first,
    and then reads the holds.
    """
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while locks.is_taken(store, locks.SERVE):
        served = store.load(Served)
        if name in served.confirmed:
            return served.just_granted
        if time.monotonic() > deadline:  # pragma: no mutate
            raise Refused(_UNCONFIRMED)
        time.sleep(0.02)  # pragma: no mutate
    return ()
