"""Reads, in a child process, the files for which a driver can put the reader to sleep for good.

No signal ends such a sleep, and a process cannot exit while one of its threads is in it. A command
would never return to its shell, and a stopped `serve` would keep its lock. A child can be left
behind. Call these functions under one of the `deadlines`, whose thread then waits for the child.
"""

import atexit
import marshal
import os
import subprocess
import sys
from contextlib import suppress

from deviceplugin.host.io import deadlines, files, readerchild
from deviceplugin.host.io.failures import Shortage, check_failure, check_shortage

_START_SECONDS = 20
"""A loaded node can be slow to start a child, which is not the card's fault."""

_Child = subprocess.Popen[bytes]
_children: set[_Child] = set()
_idle: list[_Child] = []


def read_bytes(path: str, size: int = 4096, flags: int = files.READ) -> bytes:
    os.stat(path)  # most devices lack most of these files, and then no child is needed
    child = _idle_child() or _new_child()
    reply = _reply(child, (os.path.abspath(path), flags, size))
    _idle.append(child)
    if isinstance(reply, int):
        check_shortage(error := OSError(reply, os.strerror(reply), path))
        raise error
    return reply


def attribute(path: str) -> str | None:
    """As `files.attribute`."""
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError as error:
        check_failure(error)
        return None


def end_idle_children() -> None:
    """Gives their memory back, for a process that will not read again soon."""
    while child := _idle_child():
        _end(child)


def _idle_child() -> _Child | None:
    with suppress(IndexError):
        return _idle.pop()
    return None


def _new_child() -> _Child:
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", readerchild.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for us, and we may still need it for a roll-back
        )
    except OSError as error:
        raise Shortage(f"cannot look at the host just now ({error.strerror})") from error
    _children.add(child)
    deadlines.DRIVERS.restart_clock(_START_SECONDS)
    _reply(child, None)
    deadlines.DRIVERS.restart_clock()
    return child


def _reply(child: _Child, request: tuple[str, int, int] | None) -> bytes | int:
    assert child.stdin and child.stdout
    try:
        if request:
            os.write(child.stdin.fileno(), marshal.dumps(request))
        reply: bytes | int = marshal.load(child.stdout)
    except (OSError, EOFError) as error:
        _end(child)
        raise Shortage("cannot look at the host just now (our reader was killed)") from error
    return reply


def _end(child: _Child) -> None:
    child.kill()
    child.communicate()
    _children.discard(child)


@atexit.register
def kill_children() -> None:
    """Does not wait for them. One that is stuck ends when its read returns."""
    for child in _children.copy():
        child.kill()
