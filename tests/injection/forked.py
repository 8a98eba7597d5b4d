"""Starts a command of this checkout as a fork of a process that has done the imports already.

The search starts some ten thousand commands, and their imports would take most of its time.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys

from deviceplugin.__main__ import main

_FORKS = multiprocessing.get_context("forkserver")
_COMMANDS = [f"deviceplugin.cli.{name}" for name in ("serve", "prepare", "quarantine")]
_FORKS.set_forkserver_preload(
    [
        "__main__",
        __name__,
        "deviceplugin.daemon",
        "deviceplugin.config.schema",
        "pyudev",
        *_COMMANDS,
    ]
)


class Forked:
    """As much of `subprocess.Popen` as the story needs."""

    def __init__(self, arguments, environment, log):
        self._process = _FORKS.Process(target=_run, args=(arguments, environment, log))
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    @property
    def returncode(self):
        return self.poll()

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked command", timeout)


def _run(arguments, environment, log):
    os.environ.update(environment)
    with open(log, "ab") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    sys.path.insert(0, environment["PYTHONPATH"].split(os.pathsep)[0])
    import syscalls

    syscalls.intercept(arguments[0])
    sys.argv[1:] = arguments
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # noqa: SLF001
