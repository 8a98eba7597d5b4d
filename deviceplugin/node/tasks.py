"""The few concurrency pieces that the loops share."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, ParamSpec, TypeVar

from deviceplugin.core.reasons import Reason
from deviceplugin.host.io.failures import CannotLook, Shortage, check_shortage

log = logging.getLogger(__name__)
_T = TypeVar("_T")
_P = ParamSpec("_P")

_SHORTAGE_SECONDS = 0.5
SETTLE_SECONDS = 0.05
"""A burst of events has ended after this much quiet."""


class Latest(Generic[_T]):
    """A value that readers follow. A slow reader skips to the newest, and holds nobody up."""

    def __init__(self, value: _T) -> None:
        self.value = value
        self._changed = asyncio.Event()

    def set(self, value: _T) -> None:
        self.value = value
        self._changed.set()
        self._changed = asyncio.Event()

    def changed(self, within: float | None = None) -> Coroutine[Any, Any, bool]:
        """Any change after this call counts, also one before the wait begins."""
        return _wait(self._changed, within)

    async def replaced(self, seen: _T, within: float | None = None) -> None:
        """Returns at once if the value is no longer `seen`."""
        if self.value is seen:
            await self.changed(within)

    async def follow(self) -> AsyncIterator[_T]:
        while True:
            changed = self._changed
            yield self.value
            await changed.wait()


class Wakeup:
    """However often it is set, it wakes its waiter once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, within: float | None = None, settle: float = 0) -> bool:
        """Whether it was set. `settle` lets a burst end first, but not for long."""
        was_set = await _wait(self._event, within)
        self._event.clear()
        for _ in range(6 if was_set and settle else 0):
            await asyncio.sleep(settle)
            if not self._event.is_set():
                break
            self._event.clear()
        return was_set


class ProblemLog:
    """A lasting problem: logged when it begins, changes or ends, and not in between."""

    def __init__(self, recovery: str) -> None:
        self._recovery = recovery
        self.problem: Reason | str | None = None

    def report(self, problem: Reason | str | None) -> None:
        if problem != self.problem:
            log.log(logging.WARNING if problem else logging.INFO, "%s", problem or self._recovery)
            self.problem = problem

    @property
    def reason(self) -> Reason | None:
        return self.problem if isinstance(self.problem, Reason) else None


async def in_thread(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Unlike `asyncio.to_thread`: a read that hangs neither fills a pool nor delays the exit.

    While the host cannot be read, as for want of descriptors, it tries again.
    """
    warned = False
    while True:
        try:
            return await in_thread_once(function, *args, **kwargs)
        except (CannotLook, MemoryError) as error:
            if not warned:
                log.warning(
                    "%s; the last known state stands until that works again",
                    str(error) or "out of memory",
                )
            warned = True
            await asyncio.sleep(_SHORTAGE_SECONDS)


async def in_thread_once(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """As `in_thread`, for a caller that cannot wait. It raises CannotLook."""
    result: Future[_T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)

    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError as error:
        raise Shortage(f"cannot look at the host just now ({error})") from error
    try:
        return await asyncio.wrap_future(result)
    except OSError as error:
        check_shortage(error)
        raise


async def first_of(*coroutines: Coroutine[Any, Any, _T]) -> _T:
    """Run them until one ends; the others are cancelled, and have cleaned up on return."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def _wait(event: asyncio.Event, within: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    return event.is_set()
