"""The log of the commands that keep running.

A write to a pipe that nobody reads blocks for ever. So a thread of its own writes the lines, and
those for which its queue has no room are dropped and counted.

While that thread keeps up, the caller gives it a moment. So a line is out before what it announces
is done, and a kill does not lose it.
"""

import json
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Reason

log = logging.getLogger(__name__)

_MAX_QUEUED = 1024
_MOMENT_SECONDS = 0.05
_FLUSH_SECONDS = 1
_FIELDS = "resource", "device", "receipt"
"""The keys of a call's `extra` that become fields of a line in JSON."""


def start(log_format: str) -> None:
    handler = _Queued()
    handler.setFormatter(_OneLine(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("deviceplugin").setLevel(logging.INFO)


def dropped_lines() -> int:
    return sum(each.dropped for each in logging.root.handlers if isinstance(each, _Queued))


class _Queued(logging.Handler):
    """A handler that leaves the writing to a thread, and so never blocks for long."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._lines: deque[str] = deque()
        """The lines that have yet to be written. The first is being written just now."""
        self._changed = threading.Condition()
        threading.Thread(target=self._write_lines, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        with self._changed:
            if len(self._lines) >= _MAX_QUEUED:
                self.dropped += 1
                return
            self._lines.append(line)
            self._changed.notify_all()
            if len(self._lines) == 1:
                self._changed.wait_for(lambda: not self._lines, _MOMENT_SECONDS)

    def flush(self) -> None:
        """Gives the queued lines a moment to get out. Python calls this at exit."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)

    def _write_lines(self) -> None:
        told = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            _write(self._lines[0])
            with self._changed:
                self._lines.popleft()
                if not self._lines and self.dropped > told:
                    self._lines.append(self._notice(self.dropped - told))
                    told = self.dropped
                self._changed.notify_all()

    def _notice(self, dropped: int) -> str:
        message = f"{dropped} lines of this log were dropped, since nobody was reading it"
        return self.format(logging.makeLogRecord({"msg": message, "levelname": "WARNING"}))


def _write(line: str) -> None:
    """Writes to the descriptor itself, since Python's exit would wait for `sys.stderr`'s lock."""
    data = f"{line}\n".encode(errors="backslashreplace")
    with suppress(OSError):
        while data:
            data = data[os.write(sys.stderr.fileno(), data) :]


class _OneLine(logging.Formatter):
    """Formats each record as one line, whatever its text contains."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        stamp, message = f"{moment}.{int(record.msecs):03}Z", super().format(record)
        about = {key: vars(record)[key] for key in _FIELDS if key in vars(record)}
        if not self._as_json:
            receipt = f": {json.dumps(about['receipt'])}" if "receipt" in about else ""
            return f"{stamp} {record.levelname} {printable(message)}{receipt}"
        return json.dumps(
            {"time": stamp, "level": record.levelname.lower(), "message": message, **about}
        )


class ProblemLog:
    """A lasting problem: logged when it begins, changes or ends, and not in between."""

    def __init__(self, recovery: str) -> None:
        """`recovery` is the line to log when the problem has ended."""
        self._recovery = recovery
        self.problem: Reason | str | None = None

    def report(self, problem: Reason | str | None) -> None:
        """Says what is wrong just now, or with None, that nothing is."""
        if problem == self.problem:
            return
        self.problem = problem
        if problem:
            log.warning("%s", problem)
        else:
            log.info("%s", self._recovery)

    @property
    def reason(self) -> Reason | None:
        return self.problem if isinstance(self.problem, Reason) else None
