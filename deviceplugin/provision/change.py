"""The one way to change hardware: hold, have `serve` confirm that, lock, and look again.

So a pod either has its grant before that look, and is seen there, or gets none. The lock keeps the
gate and other commands off until the change is done.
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

_CONFIRM_SECONDS, _LOCK_SECONDS = 20, 30
CHANGED = Reason(Cause.HELD, "the host has changed meanwhile", "run it again")
_UNCONFIRMED = Reason(
    Cause.HELD,
    "`serve` runs, but has not confirmed that it keeps new pods off, so nothing is changed",
    "see its log, check that it is of this release, and run this again",
)


@contextmanager
def change(
    settings: Settings, touched: Set[IsolationUnit], by: str, takes: Mapping[str, str]
) -> Iterator[HostFacts]:
    """`takes` has the devices that no new pod must get, each with what will happen to it.

    A pod that is granted one of the others meanwhile only waits at the gate.
    """
    store, members = settings.store, sorted(i for unit in touched for i in unit.members)
    with announcements.announced(store, Announcement(_holds(by, takes))) as name:
        just_granted = _confirmation(store, name)
        lock = locks.Lock(store, locks.of_units(touched))
        with lock.take(holderreasons.being_changed(members), _LOCK_SECONDS):
            now = facts.look(settings)
            if locks.of_units(kinds.units_of(members, now.state.inventory)) - locks.of_units(
                touched
            ):
                raise Refused(CHANGED)
            if (granted := now.scan.granted) is not None:
                granted = {**dict.fromkeys(just_granted, "(just being admitted)"), **granted}
            yield replace(now, scan=replace(now.scan, granted=granted))


class StandingHolds(ExitStack):
    """For changes that wait for a pod to end. Without them, the next pod would get the device."""

    def __init__(self, store: Store, by: str, restores: bool) -> None:
        super().__init__()
        self._store, self._by, self._restores = store, by, restores
        self._announced: dict[str, object] = {}
        """What was last announced, by the name of its file."""

    def keep(self, takes: Mapping[str, str], pending: Sequence[PendingChange]) -> None:
        if (takes, pending) not in map(self._announced.get, announcements.read(self._store)):
            with ExitStack() as new:  # first, so that there is no gap
                what = Announcement(_holds(self._by, takes), tuple(pending), self._restores)
                name = new.enter_context(announcements.announced(self._store, what))
                self.close()
                self.push(new.pop_all())
            self._announced = {name: (takes, pending)}


def _holds(by: str, takes: Mapping[str, str]) -> tuple[Hold, ...]:
    return tuple(Hold(HoldKind.CHANGE, i, what, by, time.time()) for i, what in takes.items())


def _confirmation(store: Store, name: str) -> Sequence[str]:
    """A `serve` that starts later takes its lock first, and then reads the holds."""
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while locks.is_taken(store, locks.SERVE):
        if name in (served := store.load(Served)).confirmed:
            return served.just_granted
        if time.monotonic() > deadline:  # pragma: no mutate
            raise Refused(_UNCONFIRMED)
        time.sleep(0.02)  # pragma: no mutate
    return ()
