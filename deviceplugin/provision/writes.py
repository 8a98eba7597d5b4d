"""Every write to sysfs, and every program that we run on the host.

A write to sysfs runs a driver's code, and can hang in the kernel, where not even SIGKILL ends it.
So each write is made by a child process, `dd`, which can be left behind. And a write can succeed
although the driver has not done what was asked, so callers check the result with `expect`.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from deviceplugin import signals
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.failures import ReadFailed, check_shortage
from deviceplugin.provision import errnos

_T = TypeVar("_T")

WRITE_SECONDS = 15
INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
"""The signals that stop a command in good order, with a roll-back."""
PROBE_SECONDS = 3
"""How long a driver may take, after a write, to show the result."""
_QUOTED_CHARACTERS = 500
"""How much of the end of a failed program's output goes into the message."""


class Hung(Refused):
    """A read or a write has not come back from the kernel. Another one would hang too."""


def interruptible() -> None:
    """Makes each of `INTERRUPTS` raise KeyboardInterrupt, which rolls a change back."""
    signals.raise_on(INTERRUPTS, lambda _: KeyboardInterrupt())


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """Holds signals back, so that a roll-back runs to its end. Yields the ones that arrive."""
    received: list[int] = []
    earlier_handlers = {}
    for number in INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:
            earlier_handlers[number] = signal.signal(number, lambda got, _: received.append(got))
    try:
        yield received
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def ask_card(card: str, read: Callable[[], _T]) -> _T:
    """Reads from a card in the middle of a change, with a deadline."""
    try:
        return deadlines.DRIVERS.one(card, read)
    except TimeoutError as error:
        problem = f"{card} gives {error.strerror}"
        remedy = "try again once it answers; if `dmesg` shows a hung driver, reboot"
        raise Hung(Reason(Cause.UNRESPONSIVE, problem, remedy)) from None
    except ReadFailed as error:
        problem = f"{card} cannot be read ({error})"
        raise Refused(Reason(Cause.UNREADABLE, problem, errnos.MEND_WHAT_DMESG_SAYS)) from None


def read_attribute(card: str, path: str) -> str | None:
    """Reads one of the card's files in sysfs, with a deadline."""
    return ask_card(card, lambda: driverreads.attribute(path))


def expect(condition: Callable[[], bool], problem: str) -> None:
    """Waits briefly for a write to show its effect, and raises Refused with `problem` if none."""
    deadline = time.monotonic() + PROBE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Refused(Reason(Cause.NOT_BOUND, problem, errnos.MEND_WHAT_DMESG_SAYS))
        time.sleep(0.02)


def write(path: str, text: str, seconds: float = WRITE_SECONDS) -> None:
    """Writes one line to a file that exists. Raises Refused, or Hung after that many seconds."""
    command = ["dd", f"of={path}", "conv=nocreat", "status=none"]
    if complaint := _run_child(command, text + "\n", f"writing {path}", seconds):
        raise Refused(errnos.why_write_failed(path, complaint, as_root=os.geteuid() == 0))


def assign(card: str, path: str, text: str) -> None:
    """Writes to an attribute that shows what was written to it, and checks that it does."""
    write(path, text)
    accepted = [text] if text else ["", "(null)"]  # as an empty `driver_override` reads
    expect(lambda: read_attribute(card, path) in accepted, f"{path} did not take {text!r}")


def run(command: Sequence[str], what: str, seconds: float) -> None:
    """Runs a program, and raises Refused if it fails. `what` names the deed in that message."""
    if complaint := _run_child(command, "", what, seconds):
        problem = f"{what} failed ({complaint[-_QUOTED_CHARACTERS:]})"
        remedy = "mend what it says" if os.geteuid() == 0 else "run as root"
        raise Refused(Reason(Cause.UNWRITABLE, problem, remedy))


def _run_child(command: Sequence[str], stdin: str, what: str, seconds: float) -> str | None:
    """Runs a program. Returns None if it succeeds, and otherwise its output as one line."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C"},  # `errnos` reads the text of an error
            start_new_session=True,  # so that Ctrl-C reaches only us
        )
    except OSError as error:
        check_shortage(error)
        problem = f"{what} failed ({error})"
        raise Refused(Reason(Cause.UNWRITABLE, problem, f"install {command[0]}")) from error
    try:
        try:
            output, _ = child.communicate(stdin.encode(), seconds)
        except KeyboardInterrupt:
            child.wait(seconds)  # the roll-back must start from what the kernel has really done
            raise
    except subprocess.TimeoutExpired:
        child.kill()
        problem = f"{what} has hung in the kernel for {seconds:.0f} s (PID {child.pid})"
        raise Hung(Reason(Cause.IN_USE, problem, "end whatever uses the device")) from None
    if child.returncode == 0:
        return None
    one_line = " ".join(output.decode(errors="replace").split())
    return one_line or f"it ended with status {child.returncode}"
