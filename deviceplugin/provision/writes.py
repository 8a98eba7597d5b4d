"""Every write to sysfs, and every program that we run on the host."""

import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from deviceplugin.core.reasons import Cause, Reason, Refused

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


def expect(condition: Callable[[], bool], problem: str) -> None:
    """A write that succeeds does not mean that the driver did."""
    deadline = time.monotonic() + _PROBE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Refused(Reason(Cause.NOT_BOUND, problem, "see `dmesg`"))
        time.sleep(0.02)


def write(path: str, text: str, seconds: float = WRITE_SECONDS) -> None:
    run(
        ["dd", f"of={path}", "conv=nocreat", "status=none"], text + "\n", f"writing {path}", seconds
    )


def run(command: Sequence[str], text: str, what: str, seconds: float) -> None:
    """In a child: a write that hangs in the kernel cannot be killed, only left behind."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise Refused(
            Reason(Cause.UNWRITABLE, f"{what} failed ({error})", f"install {command[0]}")
        ) from error
    try:
        try:
            said = child.communicate(text.encode(), seconds)[1]
        except KeyboardInterrupt:
            child.wait(seconds)  # the roll-back must start from what the kernel has really done
            raise
    except subprocess.TimeoutExpired:
        child.kill()
        problem = f"{what} has hung in the kernel for {seconds:.0f} s (PID {child.pid})"
        raise Hung(Reason(Cause.IN_USE, problem, "end whatever uses the device")) from None
    if child.returncode:
        cause = said.decode(errors="replace").strip().rpartition(": ")[2]
        raise Refused(
            Reason(Cause.UNWRITABLE, f"{what} failed ({cause})", "run as root, and see `dmesg`")
        )
