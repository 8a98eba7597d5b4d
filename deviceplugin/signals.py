"""Turns a signal into an exception, so that a command stops in good order.

Python runs a signal's handler wherever the main thread happens to be. If that is in a finalizer,
such as the one of each child process that has ended, it drops the exception and goes on. So a
signal whose exception has been dropped is sent once more.
"""

import signal
import sys
from collections.abc import Callable, Iterable
from functools import partial

_REPEAT_AFTER_SECONDS = 0.05


def raise_on(numbers: Iterable[int], error_of: Callable[[int], BaseException]) -> None:
    """Makes each of these signals raise the error that `error_of` gives for its number."""

    def handle(number: int, _frame: object) -> None:
        error = error_of(number)
        sys.unraisablehook = partial(_repeat_if_dropped, number, type(error))
        raise error

    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # under `nohup` we are meant to go on
            signal.signal(number, handle)


def _repeat_if_dropped(
    number: int, error_type: type[BaseException], dropped: "sys.UnraisableHookArgs"
) -> None:
    """Sends the signal again if the exception that Python has dropped was that signal's."""
    if dropped.exc_type is not error_type:
        sys.__unraisablehook__(dropped)
        return
    # A timer, since an exception that is raised in this hook would be dropped too.
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(number))
    signal.setitimer(signal.ITIMER_REAL, _REPEAT_AFTER_SECONDS)
