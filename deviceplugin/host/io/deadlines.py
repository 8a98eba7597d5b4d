"""Deadlines for system calls that may never return.

A read of sysfs can wait for ever for a driver's lock, whatever flags it is opened with, and so can
a write to a dying disk. Neither can be interrupted. So such work runs in a thread, and the caller
stops waiting for it at the deadline.

Each piece of work has a *subject*: a card, or a file. One thread at a time works on a subject.
While that thread is past its deadline the subject is *overdue*, and further work on it fails at
once. So a subject has one stuck thread at most, costs its deadline only once, and is in order again
as soon as that thread's call returns.

A stuck thread belongs to the whole process, so an instance of `Deadlines` has to last as long.
Most callers share those at the end of this module: `KERNEL`, `DRIVERS` and `FILES`.
"""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from deviceplugin.host.io import threads
from deviceplugin.host.io.failures import ReadFailed

_K = TypeVar("_K")
_T = TypeVar("_T")

DEVICE_SECONDS = 3
FILE_SECONDS = 5
_PATIENCE_SECONDS = 0.05
"""A subject that takes this long no longer holds up the rest, which go to another thread."""


_instances: list["Deadlines"] = []


class Deadlines:
    """The subjects of one kind that threads are working on, each with the time that it is due."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._due: dict[str, float] = {}
        self._released = threading.Condition()
        self._this_thread = threading.local()
        _instances.append(self)

    def overdue(self) -> set[str]:
        """The subjects whose threads are past their deadlines just now."""
        now = time.monotonic()
        return {subject for subject, due in self._due.copy().items() if due < now}

    def each(self, work: Callable[[_K], _T], subjects: Mapping[_K, str]) -> dict[_K, _T]:
        """Calls `work` for each key of `subjects`, with a deadline for each call.

        `subjects` gives the subject of each key, such as the card of each device ID.
        The result leaves out the keys of overdue subjects, and those that raised ReadFailed.
        """
        return _Batch(self, work, subjects).run() if subjects else {}

    def one(self, subject: str, work: Callable[[], _T]) -> _T:
        """Calls `work` under the subject's deadline, and returns its result.

        Raises TimeoutError, which is an OSError, if the subject is or becomes overdue.
        """
        if self.restart_clock():  # this is one step of some work that has a deadline already
            return work()
        results = _Batch(self, lambda _: work(), {subject: subject}, skips_failures=False).run()
        if subject not in results:
            raise TimeoutError(errno.ETIMEDOUT, f"no answer within {self.seconds} s", subject)
        return results[subject]

    def restart_clock(self, extra_seconds: float = 0) -> bool:
        """Gives this thread's subject its full time again. False if the thread has no subject."""
        subject = getattr(self._this_thread, "subject", None)
        if subject is not None:
            self._due[subject] = time.monotonic() + self.seconds + extra_seconds
        return subject is not None

    def claim(self, subject: str) -> bool:
        """Waits for this thread's turn at the subject. False if it is or becomes overdue."""
        with self._released:
            while (due := self._due.get(subject)) is not None:
                seconds_left = due - time.monotonic()
                if seconds_left < 0:
                    return False
                self._released.wait(min(seconds_left, self.seconds))
            self._this_thread.subject = subject
            return self.restart_clock()

    def release(self) -> None:
        """Ends this thread's turn at its subject."""
        with self._released:
            del self._due[self._this_thread.subject]
            self._this_thread.subject = None
            self._released.notify_all()


class _Batch(Generic[_K, _T]):
    """The work of one call of `Deadlines.each` or `Deadlines.one`.

    The subjects wait in a queue. One thread works through it, while the caller's thread watches.
    Whenever the queue stands still, the caller starts one more thread, so that a slow subject does
    not hold up the rest. The batch is over when each subject is finished or overdue, or when the
    work raises an error. With `skips_failures`, ReadFailed only costs its own key's result.
    """

    def __init__(
        self,
        deadlines: Deadlines,
        work: Callable[[_K], _T],
        subjects: Mapping[_K, str],
        *,
        skips_failures: bool = True,
    ) -> None:
        self._deadlines = deadlines
        self._work = work
        self._skips_failures = skips_failures
        self._unfinished: dict[str, list[_K]] = {}
        """The keys of each subject that is still in the queue, or being worked on."""
        for key, subject in subjects.items():
            self._unfinished.setdefault(subject, []).append(key)
        self._queue = deque(self._unfinished)
        self._results: dict[_K, _T] = {}
        self._error: Exception | None = None
        self._is_over = threading.Event()

    def run(self) -> dict[_K, _T]:
        """Waits until the batch is over, and returns the results of the finished subjects."""
        try:
            threads.start(self._take_from_queue)
            queued_before = len(self._queue)
            while not self._is_over.wait(_PATIENCE_SECONDS):
                if self._unfinished.copy().keys() <= self._deadlines.overdue():
                    break  # only overdue subjects are left
                is_queue_stalled = queued_before > 0 and queued_before == len(self._queue)
                if is_queue_stalled:
                    threads.start(self._take_from_queue)
                queued_before = len(self._queue)
        finally:
            self._is_over.set()
        if self._error:
            raise self._error
        return self._results.copy()

    def _take_from_queue(self) -> None:
        while self._queue and not self._is_over.is_set():
            try:
                subject = self._queue.popleft()
            except IndexError:
                return  # another thread has just taken the last one
            try:
                self._work_on(subject)
            except Exception as error:
                self._error = error
            del self._unfinished[subject]
            if self._error or not self._unfinished:
                self._is_over.set()

    def _work_on(self, subject: str) -> None:
        """Does the work for each key of the subject. No result counts until the last is in."""
        if not self._deadlines.claim(subject):
            return
        results = {}
        try:
            for key in self._unfinished[subject]:
                if self._is_over.is_set():
                    return  # a write must not begin once its caller has given up
                self._deadlines.restart_clock()
                try:
                    results[key] = self._work(key)
                except ReadFailed:
                    if not self._skips_failures:
                        raise
        finally:
            self._deadlines.release()
        self._results.update(results)


KERNEL = Deadlines(DEVICE_SECONDS)
"""The deadline of each card for what the kernel answers from its own memory, such as `vendor`."""
DRIVERS = Deadlines(DEVICE_SECONDS)
"""The deadline of each card for what the kernel has to ask the driver or the hardware. These are
the reads that hang, and those under `KERNEL` still work meanwhile."""
FILES = Deadlines(FILE_SECONDS)
"""The deadline of each path, for our own files, kubelet's files and the cgroups."""


def restart_clocks(extra_seconds: float = 0) -> None:
    """Calls `restart_clock` on whichever deadlines this thread is working under."""
    for deadlines in _instances:
        deadlines.restart_clock(extra_seconds)


def overdue_cards() -> set[str]:
    """The cards on which a read of either kind is stuck just now."""
    return KERNEL.overdue() | DRIVERS.overdue()
