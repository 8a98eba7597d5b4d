"""Runs a blocking call in a thread, so that the event loop never waits for a disk or a device."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from deviceplugin.host.io.failures import CannotLook, Shortage, check_shortage

log = logging.getLogger(__name__)
_T = TypeVar("_T")
_P = ParamSpec("_P")

_SHORTAGE_SECONDS = 0.5


async def in_thread(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls the function in a new thread, and tries again for as long as the host cannot be read.

    Unlike with `asyncio.to_thread`, a call that hangs neither fills a pool nor delays the exit.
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
    """Calls the function in a new thread once. Raises CannotLook if the host cannot be read."""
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
