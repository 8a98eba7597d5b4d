"""Runs a blocking call in a thread, so that its caller never waits for a disk or a device.

The threads are our own, since a pool from the standard library has a size that hung calls would
fill, and waits for them at exit.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

from deviceplugin.host.io.failures import CannotLook, Shortage, check_shortage

log = logging.getLogger(__name__)
_T = TypeVar("_T")
_P = ParamSpec("_P")

_SHORTAGE_SECONDS = 0.5
_MAX_IDLE = 4

_Inbox = SimpleQueue[Callable[[], None]]
_idle: list[_Inbox] = []
"""The inbox of each thread that waits for more work. A new thread costs more than most reads."""


def start(work: Callable[[], None]) -> None:
    """Begins `work` at once, in an idle or a new thread. Raises Shortage if none can be started."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _new_thread()
    inbox.put(work)


def _new_thread() -> _Inbox:
    """Starts a thread that does whatever is put into the returned inbox."""
    inbox = _Inbox()

    def take_work() -> None:
        while True:
            work = inbox.get()
            work()
            del work  # an idle thread must not keep a lock or a whole inventory alive
            if len(_idle) >= _MAX_IDLE:
                return
            _idle.append(inbox)

    try:
        threading.Thread(target=take_work, daemon=True).start()
    except RuntimeError as error:
        raise Shortage(f"cannot look at the host just now ({error})") from error
    return inbox


async def in_thread(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls the function in a thread, and tries again for as long as the host cannot be read."""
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
    """Calls the function in a thread, once. Raises CannotLook if the host cannot be read."""
    result: Future[_T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)

    start(work)
    try:
        return await asyncio.wrap_future(result)
    except OSError as error:
        check_shortage(error)
        raise
