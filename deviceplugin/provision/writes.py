"""Every write to sysfs, and every program that we run on the host."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.failures import ReadFailed, check_shortage
from deviceplugin.provision import errnos

_T = TypeVar("_T")

WRITE_SECONDS = 15
INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_PROBE_SECONDS = 3


class Hung(Refused):
    pass


def interruptible() -> None:
    """So that any polite way of stopping us rolls back, as Ctrl-C does."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # under `nohup` we are meant to go on
            signal.signal(number, signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """Holds signals back, so that a roll-back runs to its end. Yields those that arrive."""
    received: list[int] = []
    heeded = (number for number in INTERRUPTS if signal.getsignal(number) != signal.SIG_IGN)
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in heeded}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def asking(card: str, read: Callable[[], _T]) -> _T:
    """Reads from a card in the middle of a change, with a deadline."""
    try:
        return deadlines.DRIVERS.one(card, read)
    except TimeoutError as error:
        problem = f"{card} gives {error.strerror}"
        raise Hung(Reason(Cause.UNRESPONSIVE, problem, "see `dmesg`")) from None
    except ReadFailed as error:
        problem = f"{card} cannot be read ({error})"
        raise Refused(Reason(Cause.UNREADABLE, problem, "see `dmesg`")) from None


def shown(card: str, path: str) -> str | None:
    return asking(card, lambda: driverreads.attribute(path))


def expect(condition: Callable[[], bool], problem: str) -> None:
    """A write that succeeds does not mean that the driver did."""
    deadline = time.monotonic() + _PROBE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Refused(Reason(Cause.NOT_BOUND, problem, "see `dmesg`"))
        time.sleep(0.02)


def write(path: str, text: str, seconds: float = WRITE_SECONDS) -> None:
    command = ["dd", f"of={path}", "conv=nocreat", "status=none"]
    if said := _failure(command, text + "\n", f"writing {path}", seconds):
        error = said.rpartition(": ")[2]
        raise Refused(errnos.why_write_failed(path, error, as_root=os.geteuid() == 0))


def assign(card: str, path: str, text: str) -> None:
    """For an attribute that shows what was written to it."""
    write(path, text)
    expect(lambda: shown(card, path) in (text, text or "(null)"), f"{path} did not take {text!r}")


def run(command: Sequence[str], what: str, seconds: float) -> None:
    if said := _failure(command, "", what, seconds):
        remedy = "mend what it says" if os.geteuid() == 0 else "run as root"
        raise Refused(Reason(Cause.UNWRITABLE, f"{what} failed ({said[-500:]})", remedy))


def _failure(command: Sequence[str], text: str, what: str, seconds: float) -> str | None:
    """In a child: a write that hangs in the kernel cannot be killed, only left behind."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C"},
            start_new_session=True,
        )
    except OSError as error:
        check_shortage(error)
        raise Refused(
            Reason(Cause.UNWRITABLE, f"{what} failed ({error})", f"install {command[0]}")
        ) from error
    try:
        try:
            said = child.communicate(text.encode(), seconds)[0]
        except KeyboardInterrupt:
            child.wait(seconds)  # the roll-back must start from what the kernel has really done
            raise
    except subprocess.TimeoutExpired:
        child.kill()
        problem = f"{what} has hung in the kernel for {seconds:.0f} s (PID {child.pid})"
        raise Hung(Reason(Cause.IN_USE, problem, "end whatever uses the device")) from None
    words = " ".join(said.decode(errors="replace").split())
    return words or f"it ended with status {child.returncode}" if child.returncode else None
