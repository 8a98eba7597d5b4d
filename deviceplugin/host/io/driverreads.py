"""Reads, in a child process, the files for which a driver can put the reader to sleep for good.

No signal ends such a sleep, and a process cannot exit while one of its threads is in it. A command
would never return to its shell, and a stopped `serve` would keep its lock. A child can be left
behind. Call these functions under one of the `deadlines`, whose thread then waits for the child.

A child (`readerchild`) does one read at a time, and is kept for the next. While no child is idle,
as when one is stuck, a read starts another.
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
    """The first `size` bytes of a file, read by a child. A size of 0 only opens the file."""
    os.stat(path)  # most devices lack most of these files, and then no child is needed
    child = _idle_child() or _new_child()
    reply = _reply(child, (os.path.abspath(path), flags, size))
    _idle.append(child)
    if isinstance(reply, int):
        error = OSError(reply, os.strerror(reply), path)
        check_shortage(error)
        raise error
    return reply


def attribute(path: str) -> str | None:
    """A sysfs attribute, as `files.attribute` gives it, but read by a child."""
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError as error:
        check_failure(error)
        return None


def end_idle_children() -> None:
    """Ends the idle children to free their memory, when we will not read again soon."""
    while child := _idle_child():
        _end(child)


def _idle_child() -> _Child | None:
    with suppress(IndexError):
        return _idle.pop()
    return None


def _new_child() -> _Child:
    """Starts a child, and waits until it is ready. Raises Shortage if that fails."""
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", readerchild.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must spare the child, which a roll-back may need
        )
    except OSError as error:
        raise Shortage(f"cannot look at the host just now ({error.strerror})") from error
    _children.add(child)
    deadlines.restart_clocks(_START_SECONDS)
    _reply(child, None)  # the child says that it is ready
    deadlines.restart_clocks()
    return child


def _reply(child: _Child, request: tuple[str, int, int] | None) -> bytes | int:
    """Sends the arguments of `readerchild.answer`, if any, and waits for the bytes or the errno."""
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
    """Kills every child, and waits for none. A child that is stuck ends when its read returns."""
    for child in _children.copy():
        child.kill()
