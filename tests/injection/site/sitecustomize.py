"""Python loads this into each process that has this folder on its PYTHONPATH.

It stands between the process and the files of the simulated node, as a sick kernel would.
"""

import builtins
import errno
import io
import os
import re
import signal
import sys

from steps import FAIL, KILL, Injector

_injector = Injector(os.environ["INJECTOR"])
_NODE = os.path.dirname(_injector.directory) + "/"
_COMMAND = re.search(r"-m deviceplugin (\w+)", " ".join(sys.orig_argv))
_PROGRAM = os.environ.setdefault("INJECTED_PROGRAM", _COMMAND[1] if _COMMAND else "")
_readlink, _access = os.readlink, os.access


def _on_the_node(path, dir_fd=None):
    """The path from the simulated node's top, or None if it is elsewhere."""
    if isinstance(path, int):
        return None
    path = os.fsdecode(path)
    if dir_fd is not None:
        path = os.path.join(_readlink(f"/proc/self/fd/{dir_fd}"), path)
    if not path.startswith(_NODE) or path.startswith(_injector.directory):
        return None
    if (asyncio := sys.modules.get("asyncio.events")) and asyncio._get_running_loop():  # noqa: SLF001
        _injector.note_on_the_loop(_PROGRAM, path)
    return path.removeprefix(_NODE)


def _as_a_step(real, kind_and_path):
    def call(*arguments, **options):
        kind, path = kind_and_path(*arguments, **options)
        # To ask for a file that is not there is no read, and a temporary file is none of its own.
        if not path or path.endswith(".tmp") or (kind != "write" and not _access(_NODE + path, 0)):
            return real(*arguments, **options)
        outcome = _injector.step(_PROGRAM, kind, path)
        if outcome == FAIL:
            number = errno.ENOSPC if kind == "write" else errno.EIO
            raise OSError(number, os.strerror(number), _NODE + path)
        result = real(*arguments, **options)
        if outcome == KILL:
            os.kill(os.getpid() if _COMMAND else os.getppid(), signal.SIGKILL)
        return result

    return call


def _watched(real):
    """These calls are no steps, but must not be made on the event loop either."""

    def call(path, *arguments, **options):
        _on_the_node(path, options.get("dir_fd"))
        return real(path, *arguments, **options)

    return call


def _os_open(path, flags, mode=0, *, dir_fd=None):
    path = _on_the_node(path, dir_fd)
    if flags & (os.O_PATH | os.O_DIRECTORY):
        return None, None
    return "write" if flags & os.O_WRONLY else "read", path


def _open(file, mode="r", *arguments, **options):
    return "read" if "r" in mode else "write", _on_the_node(file)


os.open = _as_a_step(os.open, _os_open)
builtins.open = io.open = _as_a_step(open, _open)
os.rename = _as_a_step(os.rename, lambda old, new: ("write", _on_the_node(new)))
os.listdir = _as_a_step(os.listdir, lambda path=".": ("list", _on_the_node(path)))
for _name in "stat", "lstat", "access", "readlink", "scandir", "unlink", "mkdir":
    setattr(os, _name, _watched(getattr(os, _name)))
