"""The few pieces of concurrency that the loops of `serve` and `prepare --watch` share."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

SETTLE_SECONDS = 0.05
"""A burst of events has ended after this much quiet."""
_MAX_SETTLE_PAUSES = 6
"""A burst that never ends delays a look by no more than this many pauses."""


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
        """Waits for the next `set`, for `within` seconds at most, and says whether one has come.

        Any `set` after this call counts, also one before the result is awaited.
        """
        return _wait(self._changed, within)

    async def replaced(self, seen: _T, within: float | None = None) -> None:
        """Waits until the value is no longer `seen`, for `within` seconds at most."""
        if self.value is seen:
            await self.changed(within)

    async def follow(self) -> AsyncIterator[_T]:
        """Yields the value now, and again after each change."""
        while True:
            changed = self._changed
            yield self.value
            await changed.wait()


class Wakeup:
    """A call to one loop to look again. However often it is set, the loop wakes once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    def clear(self) -> None:
        """Takes back the calls so far, for a loop that is about to look anyway."""
        self._event.clear()

    async def wait(self, within: float | None = None, settle: float = 0) -> bool:
        """Waits to be woken, for `within` seconds at most, and says whether it was.

        With `settle`, it then waits for that many seconds of quiet, so that a burst can end.
        """
        was_set = await _wait(self._event, within)
        self._event.clear()
        if was_set and settle:
            await self._settle(settle)
        return was_set

    async def _settle(self, seconds: float) -> None:
        for _ in range(_MAX_SETTLE_PAUSES):
            await asyncio.sleep(seconds)
            if not self._event.is_set():
                return
            self._event.clear()


async def first_of(*coroutines: Coroutine[Any, Any, _T]) -> _T:
    """Runs the coroutines until one ends. It cancels the others, and waits for their end."""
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
