"""`prepare --watch`: a pass after each edit and each hardware event."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.resources import Config
from deviceplugin.core.usage import PendingChange
from deviceplugin.host import state, watch
from deviceplugin.host.files import Shortage
from deviceplugin.node import changes
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import ProblemLog, first_of
from deviceplugin.provision import makers, prepare, rebind, writes
from deviceplugin.provision.steps import Change, Step

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 2
"""No event tells that a pod has ended."""
_FIRST_DELAY, _GROWTH, _LONGEST_DELAY = 5, 4, 3600


class SpacedAttempts(prepare.Attempts):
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
    """Until it is interrupted. The passes stay on this thread, where a signal rolls one back."""
    changed, attempts = threading.Event(), SpacedAttempts()
    problems = ProblemLog("the host is as declared")
    with prepare.alone(settings.paths):
        events = threading.Thread(target=_follow, args=(settings, changed), daemon=True)
        events.start()
        log.info("keeping the host as %s declares it", settings.config_file)
        try:
            while events.is_alive():
                changed.clear()
                pending = _one_pass(settings, restore, attempts)
                problems.report(
                    "; also, ".join(f"{p.problem}; {p.remedy}" for p in pending) or None
                )
                pause = (
                    _POLL_SECONDS if any(p.waiting for p in pending) else settings.rescan_interval
                )
                if changed.wait(min(pause, attempts.next_retry() or pause)):
                    time.sleep(_SETTLE_SECONDS)
        finally:
            prepare.end_drain(settings.paths)
    raise Refused(Reason(Cause.UNREADABLE, "the watch for events has ended", "start it again"))


def _one_pass(
    settings: Settings, restore: bool, attempts: SpacedAttempts
) -> tuple[PendingChange, ...]:
    try:
        each = prepare.Round(settings, restore=restore, tell=_log, attempts=attempts)
        attempts.follow(each.now.state.config)
        each.run()
        waiting, pending = [step for step in each.left if step.only_waits], _pending(each.left)
        makers.record(settings.paths, draining=prepare.draining(waiting), pending=pending)
    except rebind.Interrupted:
        raise
    except (ConfigError, Refused, OSError, Shortage) as error:
        problem = "nothing is changed: " + "; ".join(str(error).split("\n"))
        pending = (PendingChange("", problem, "correct that, which needs no restart", False, True),)
        with suppress(Refused, Shortage):
            makers.record(settings.paths, pending=pending)
    return pending


def _pending(left: Sequence[Step]) -> tuple[PendingChange, ...]:
    return tuple(
        PendingChange(
            step.subject,
            why.problem,
            why.remedy,
            step.only_waits,
            why.cause is not Cause.NOT_SELECTED and not step.only_waits,
        )
        for step in left
        for why in step.obstacles[:1]
    )


def _log(change: Change) -> None:
    for line in str(change).split("\n"):
        log.info("%s", line)


def _follow(settings: Settings, changed: threading.Event) -> None:
    async def follow() -> None:
        paths = settings.paths
        directories = (*changes.node_directories(paths), *changes.bus_directories(paths))
        watches = [watch.Watch(each, watch.ENTRIES, changed.set) for each in directories]
        labels = state.FromCluster.FILE.__eq__
        watches.append(watch.Watch(paths.state_dir, watch.WRITES, changed.set, labels))
        watcher = changes.watcher(watches + changes.config_watches(settings, changed.set))
        changed.set()  # for what happened before the watches stood
        await first_of(watcher.run(), changes.follow_uevents(lambda _: changed.set()))

    signal.pthread_sigmask(signal.SIG_BLOCK, writes.INTERRUPTS)
    asyncio.run(follow())
