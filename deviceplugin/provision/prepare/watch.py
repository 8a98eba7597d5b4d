"""`prepare --watch`: a round after each edit and each hardware event.

The rounds run on the main thread, where a signal can roll one back. A second thread waits for
events, and only wakes the first. Each erase has a thread of its own.

Between rounds, the devices that a change waits to take stay on hold, and what is left undone is
announced, so that `serve` and the other commands can show it.
"""

import asyncio
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from msgspec import Struct

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.holds import BY_PREPARE, PendingChange
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.host.devices import uevents
from deviceplugin.host.io import driverreads, watch
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.logs import ProblemLog
from deviceplugin.look.settings import Settings
from deviceplugin.plans.steps import Change, Step
from deviceplugin.provision import writes
from deviceplugin.provision.change import StandingHolds
from deviceplugin.provision.erase.eraser import Erasers
from deviceplugin.provision.prepare import drivers, rounds
from deviceplugin.store import locks, notes, retention
from deviceplugin.store.documents import Assignments, FromCluster
from deviceplugin.tasks import first_of

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.2
"""How long to wait after an event, so that a burst of events causes one round."""
_POLL_SECONDS = 2
"""The pause between rounds while a change waits for a holder. No event tells that a pod ends."""
_FIRST_DELAY_SECONDS = 5
_DELAY_GROWTH = 4
_LONGEST_DELAY_SECONDS = 3600


class _RoundOutcome(Struct, frozen=True):
    """What a round has left undone."""

    takes: Mapping[str, str] = {}
    """The devices that a change waits to take, each with what will happen to it."""
    pending: tuple[PendingChange, ...] = ()


class _LastAttempt(Struct, frozen=True):
    """The latest try at one change."""

    delay: float
    """The seconds by which the next try was put off."""
    retry_at: float
    """When that delay ends, by the monotonic clock."""
    failure: tuple[Reason, ...]
    """Why the try failed. Empty if it worked."""


class SpacedAttempts(rounds.Attempts):
    """Puts off each further try at a change for longer and longer.

    That goes for a change that has worked too: if it is needed again, something is undoing it.
    A change for a card's new assignment is another change, and is tried at once.
    """

    def __init__(self) -> None:
        self._resources: tuple[Resource, ...] = ()
        self._tried: dict[str, _LastAttempt] = {}

    def forget_if_edited(self, config: Config) -> None:
        """An edit of the configuration is a reason to try everything at once."""
        if config.resources != self._resources:
            self._resources = config.resources
            self._tried = {}

    def seconds_to_next_retry(self, round_began: float) -> float:
        """How long it is until the next delay ends. Infinite if no change is being put off.

        A delay that has ended during the last round gives 0, since that round may have missed it.
        """
        ends = [last.retry_at for last in self._tried.values() if last.retry_at > round_began]
        return max(min(ends, default=math.inf) - time.monotonic(), 0)

    def why_not_yet(self, key: str, step: Step) -> tuple[Reason, ...]:
        last = self._tried.get(key)
        if not last or time.monotonic() >= last.retry_at:
            return ()
        if last.failure:
            return last.failure
        problem = f"something undoes what `prepare` does to {step.subject}"
        return (Reason(Cause.OTHER_PLUGIN, problem, "stop the other tool that manages it"),)

    def made(self, key: str, failure: tuple[Reason, ...]) -> None:
        now = time.monotonic()
        long_ago = now - _LONGEST_DELAY_SECONDS
        self._tried = {k: last for k, last in self._tried.items() if last.retry_at > long_ago}
        if last := self._tried.get(key):
            delay = min(last.delay * _DELAY_GROWTH, _LONGEST_DELAY_SECONDS)
        else:  # the first try, or the first for a long time
            delay = _FIRST_DELAY_SECONDS
        self._tried[key] = _LastAttempt(delay, now + delay, failure)
        if failure:
            log.warning("%s; trying again in %d s", Refused(*failure), delay)


def run(settings: Settings, *, restore: bool) -> None:
    """Keeps the host as declared, until it is interrupted."""
    changed = threading.Event()
    attempts = SpacedAttempts()
    problems = ProblemLog("the host is as declared")
    outcome = _RoundOutcome()
    erasers = Erasers(settings, changed.set)
    prepare_lock = locks.Lock(settings.store, [locks.PREPARE])
    writes.interruptible()
    with (
        prepare_lock.take(rounds.BUSY, rounds.BUSY_SECONDS),
        StandingHolds(settings.store, BY_PREPARE, restore) as standing,
        _event_thread(settings, changed) as events,
    ):
        log.info("keeping the host as %s declares it", settings.config_file)
        while events.is_alive():
            changed.clear()
            round_began = time.monotonic()
            with suppress(CannotLook):  # the round will say so
                prepare_lock.take(rounds.BUSY, rounds.BUSY_SECONDS)
            outcome = _one_round(
                settings,
                restore=restore,
                attempts=attempts,
                prepare_lock=prepare_lock,
                erasers=erasers,
                last=outcome,
            )
            with suppress(Refused, CannotLook):  # a change that needs its hold will say so
                standing.keep(outcome.takes, outcome.pending)
            problems.report(_summary(outcome.pending))
            driverreads.end_idle_children()
            to_retry = attempts.seconds_to_next_retry(round_began)
            if changed.wait(_pause(settings, outcome.pending, to_retry)):
                time.sleep(_SETTLE_SECONDS)
    raise Refused(Reason(Cause.UNREADABLE, "the watch for events has ended", "start it again"))


def _one_round(
    settings: Settings,
    *,
    restore: bool,
    attempts: SpacedAttempts,
    prepare_lock: locks.Lock,
    erasers: Erasers,
    last: _RoundOutcome,
) -> _RoundOutcome:
    """Runs a round, and starts the erases that are due. If it fails, the earlier holds stay."""
    try:
        this_round = rounds.Round(
            settings,
            restore=restore,
            tell=_log_change,
            attempts=attempts,
            prepare_lock=prepare_lock,
        )
        attempts.forget_if_edited(this_round.now.state.config)
        this_round.run()
        left = [*this_round.left, *erasers.start_due(this_round.now)]
        takes = rounds.taken_by(step for step in left if step.only_waits)
        return _RoundOutcome(takes, tuple(_as_pending(step) for step in left if step.obstacles))
    except drivers.Interrupted:
        raise
    except (ConfigError, Refused, OSError, CannotLook) as error:
        failure = PendingChange(
            subject="",
            problem="nothing is changed: " + str(error).replace("\n", "; "),
            remedy="correct that, which needs no restart",
            waiting=False,
            failed=True,
        )
        return _RoundOutcome(last.takes, (failure,))


def _as_pending(step: Step) -> PendingChange:
    """A step that is left undone, as it is announced: with the first of its obstacles."""
    why = step.obstacles[0]
    return PendingChange(
        subject=step.subject,
        problem=why.problem,
        remedy=why.remedy,
        waiting=step.only_waits,
        failed=step.failed and not step.only_waits,
    )


def _summary(pending: Sequence[PendingChange]) -> str | None:
    """The line for the log, with each distinct problem once. None if there is no problem."""
    distinct = dict.fromkeys(f"{change.problem}; {change.remedy}" for change in pending)
    return "; also, ".join(distinct) or None


def _pause(settings: Settings, pending: Sequence[PendingChange], to_retry: float) -> float:
    """The seconds until the next round, if no event comes first."""
    is_waiting = any(change.waiting for change in pending)
    pause = _POLL_SECONDS if is_waiting else settings.rescan_interval
    # Only a change that is left undone has a retry to wake for.
    return min(pause, to_retry) if pending else pause


def _log_change(change: Change) -> None:
    for line in str(change).split("\n"):
        log.info("%s", line)


@contextmanager
def _event_thread(settings: Settings, changed: threading.Event) -> Iterator[threading.Thread]:
    """Runs a thread that sets `changed` at each event.

    The thread has to end before Python does, whose exit would close inotify under it.
    """
    stop = Future[None]()
    thread = threading.Thread(target=_follow_events, args=(settings, changed, stop), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        if stop.set_running_or_notify_cancel():  # a thread that ended by itself has cancelled it
            stop.set_result(None)
        thread.join()


def _follow_events(settings: Settings, changed: threading.Event, stop: Future[None]) -> None:
    """Sets `changed` at each event, until `stop` has a result or a watch ends.

    The events are changes of the hardware, of the configuration, of what `serve` has stored from
    the cluster, of the assignments, and of the records of retention. Other state files count only
    when deleted.
    """

    async def stopped() -> None:
        await asyncio.wrap_future(stop)

    async def follow() -> None:
        paths = settings.machine
        directories = (paths.group_nodes, paths.cdev_nodes, *paths.buses_without_uevents())
        watches = [watch.Watch(directory, watch.ENTRIES, changed.set) for directory in directories]
        documents = FromCluster, Assignments, *retention.DOCUMENTS
        watches += notes.watches(settings.store, changed.set, documents)
        watcher = watch.Watcher(watches + settings.config_watches(changed.set))
        changed.set()  # for what happened before the watches stood
        await first_of(watcher.run(), uevents.follow(lambda _: changed.set()), stopped())

    signal.pthread_sigmask(signal.SIG_BLOCK, writes.INTERRUPTS)  # they are for the main thread
    asyncio.run(follow())
