"""Stands between a process and the files of the simulated node, as a sick kernel would."""

import builtins
import errno
import io
import os
import sys

from steps import FAIL, KILL, Injector

_SIGKILL = 9
_readlink, _access = os.readlink, os.access


def intercept(command):
    """`command` is the one that this process runs, or None in a child of such a process."""
    if command:
        os.environ["INJECTED_PROGRAM"] = command
    node = _Node(os.environ["INJECTED_PROGRAM"], os.getpid() if command else os.getppid())

    def os_open(path, flags, mode=0, *, dir_fd=None):
        path = node.own_path(path, dir_fd)
        if flags & (os.O_PATH | os.O_DIRECTORY):
            return None, None
        return "write" if flags & os.O_WRONLY else "read", path

    def builtin_open(file, mode="r", *arguments, **options):
        return "read" if "r" in mode else "write", node.own_path(file)

    os.open = node.as_a_step(os.open, os_open)
    builtins.open = io.open = node.as_a_step(open, builtin_open)
    os.rename = node.as_a_step(os.rename, lambda old, new: ("write", node.own_path(new)))
    os.listdir = node.as_a_step(os.listdir, lambda path=".": ("list", node.own_path(path)))
    if command == "serve":
        for name in "stat", "lstat", "access", "readlink", "scandir", "unlink", "mkdir":
            setattr(os, name, node.watched(getattr(os, name)))


def _is_on_the_loop():
    asyncio = sys.modules.get("asyncio.events")
    return bool(asyncio and asyncio._get_running_loop())  # noqa: SLF001


class _Node:
    def __init__(self, program, pid):
        self._program, self._pid = program, pid
        self._injector = Injector(os.environ["INJECTOR"])
        self._top = os.path.dirname(self._injector.directory) + "/"

    def own_path(self, path, dir_fd=None):
        """The path from the simulated node's top, or None if it is elsewhere."""
        if isinstance(path, int):
            return None
        path = os.fsdecode(path)
        if dir_fd is not None:
            path = os.path.join(_readlink(f"/proc/self/fd/{dir_fd}"), path)
        if not path.startswith(self._top) or path.startswith(self._injector.directory):
            return None
        if _is_on_the_loop():
            self._injector.note_on_the_loop(self._program, path)
        return path.removeprefix(self._top)

    def _is_a_step(self, kind, path):
        """A temporary file is part of its rename, and to ask for an absent file is no read."""
        if not path or path.endswith(".tmp"):
            return False
        return kind == "write" or _access(self._top + path, os.F_OK)

    def as_a_step(self, real, kind_and_path):
        def call(*arguments, **options):
            kind, path = kind_and_path(*arguments, **options)
            outcome = self._is_a_step(kind, path) and self._injector.step(self._program, kind, path)
            if outcome == FAIL:
                number = errno.ENOSPC if kind == "write" else errno.EIO
                raise OSError(number, os.strerror(number), self._top + path)
            result = real(*arguments, **options)
            if outcome == KILL:
                os.kill(self._pid, _SIGKILL)
            return result

        return call

    def watched(self, real):
        """For a call that is no step, but must not be made on the event loop either."""

        def call(path, *arguments, **options):
            if _is_on_the_loop():
                self.own_path(path, options.get("dir_fd"))
            return real(path, *arguments, **options)

        return call
