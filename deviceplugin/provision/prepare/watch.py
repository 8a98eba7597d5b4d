"""`prepare --watch`: a round after each edit and each hardware event."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.holds import BY_PREPARE, PendingChange
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Config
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
from deviceplugin.store.documents import FromCluster
from deviceplugin.tasks import first_of

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 2
"""No event tells that a pod has ended."""
_FIRST_DELAY, _GROWTH, _LONGEST_DELAY = 5, 4, 3600
_Outcome = tuple[Mapping[str, str], tuple[PendingChange, ...]]
"""The devices that it waits to take, and all that is left to do."""


class SpacedAttempts(rounds.Attempts):
    """A change that is needed again is put off, even if it worked: something is undoing it."""

    def __init__(self) -> None:
        self._config = Config()
        self._tried: dict[str, tuple[float, float, tuple[Reason, ...]]] = {}
        """For each change: when it was last tried, the delay since, and why it failed."""

    def follow(self, config: Config) -> None:
        """An edit is a reason to try at once."""
        if config != self._config:
            self._config, self._tried = config, {}

    def next_retry(self) -> float | None:
        left = (at + delay - time.monotonic() for at, delay, _ in self._tried.values())
        return min((each for each in left if each > 0), default=None)

    def why_not_yet(self, step: Step) -> tuple[Reason, ...]:
        at, delay, failure = self._tried.get(_key(step), (0, 0, ()))
        if time.monotonic() >= at + delay:
            return ()
        problem = f"something undoes what `prepare` does to {step.subject}"
        return failure or (
            Reason(Cause.OTHER_PLUGIN, problem, "stop the other tool that manages it"),
        )

    def made(self, step: Step, failure: tuple[Reason, ...]) -> None:
        now = time.monotonic()
        at, delay, _ = self._tried.get(_key(step), (0, 0, ()))
        recurs = delay and now < at + delay + _LONGEST_DELAY
        delay = min(delay * _GROWTH, _LONGEST_DELAY) if recurs else _FIRST_DELAY
        self._tried[_key(step)] = now, delay, failure
        if failure:
            log.warning("%s; trying again in %d s", Refused(*failure), delay)


def _key(step: Step) -> str:
    return f"{type(step.change).__name__} {step.subject} {bool(step.takes)}"


def run(settings: Settings, *, restore: bool) -> None:
    """Until it is interrupted. The rounds stay on this thread, where a signal rolls one back."""
    changed, attempts = threading.Event(), SpacedAttempts()
    problems = ProblemLog("the host is as declared")
    outcome: _Outcome = {}, ()
    erasers = Erasers(settings)
    writes.interruptible()
    with (
        locks.Lock(settings.store, [locks.PREPARE]).take(rounds.BUSY, 2) as alone,
        StandingHolds(settings.store, BY_PREPARE, restore) as standing,
        _events(settings, changed) as events,
    ):
        log.info("keeping the host as %s declares it", settings.config_file)
        while events.is_alive():
            changed.clear()
            with suppress(CannotLook):  # the round will say so
                alone.take(rounds.BUSY, 2)
            takes, pending = outcome = _one_round(
                settings, restore, attempts, alone, erasers, outcome
            )
            with suppress(Refused, CannotLook):  # a change that needs its hold will say so
                standing.keep(takes, pending)
            said = dict.fromkeys(f"{p.problem}; {p.remedy}" for p in pending)
            problems.report("; also, ".join(said) or None)
            driverreads.end_idle_children()
            pause = _POLL_SECONDS if any(p.waiting for p in pending) else settings.rescan_interval
            if pending:  # only a change that is left undone has a retry to wake for
                pause = min(pause, attempts.next_retry() or pause)
            if changed.wait(pause):
                time.sleep(_SETTLE_SECONDS)
    raise Refused(Reason(Cause.UNREADABLE, "the watch for events has ended", "start it again"))


def _one_round(
    settings: Settings,
    restore: bool,
    attempts: SpacedAttempts,
    alone: locks.Lock,
    erasers: Erasers,
    last: _Outcome,
) -> _Outcome:
    try:
        each = rounds.Round(settings, restore, _log, attempts, alone)
        attempts.follow(each.now.state.config)
        each.run()
        each.left += erasers.start_due(each.now)
        return rounds.taken_by(step for step in each.left if step.only_waits), _pending(each.left)
    except drivers.Interrupted:
        raise
    except (ConfigError, Refused, OSError, CannotLook) as error:
        problem = "nothing is changed: " + "; ".join(str(error).split("\n"))
        return last[0], (
            PendingChange("", problem, "correct that, which needs no restart", False, True),
        )


def _pending(left: Sequence[Step]) -> tuple[PendingChange, ...]:
    return tuple(
        PendingChange(
            s.subject, why.problem, why.remedy, s.only_waits, s.failed and not s.only_waits
        )
        for s in left
        for why in s.obstacles[:1]
    )


def _log(change: Change) -> None:
    for line in str(change).split("\n"):
        log.info("%s", line)


@contextmanager
def _events(settings: Settings, changed: threading.Event) -> Iterator[threading.Thread]:
    """The thread ends before Python does, whose exit would close inotify under it."""
    stop = Future[None]()
    thread = threading.Thread(target=_follow, args=(settings, changed, stop), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        if stop.set_running_or_notify_cancel():
            stop.set_result(None)
        thread.join()


def _follow(settings: Settings, changed: threading.Event, stop: Future[None]) -> None:
    async def stopped() -> None:
        await asyncio.wrap_future(stop)

    async def follow() -> None:
        paths = settings.machine
        directories = (paths.group_nodes, paths.cdev_nodes, *paths.buses_without_uevents())
        watches = [watch.Watch(each, watch.ENTRIES, changed.set) for each in directories]
        watches += notes.watches(settings.store, changed.set, [FromCluster, *retention.DOCUMENTS])
        watcher = watch.Watcher(watches + settings.config_watches(changed.set))
        changed.set()  # for what happened before the watches stood
        await first_of(watcher.run(), uevents.follow(lambda _: changed.set()), stopped())

    signal.pthread_sigmask(signal.SIG_BLOCK, writes.INTERRUPTS)
    asyncio.run(follow())
