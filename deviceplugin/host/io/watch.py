"""Tells of changes in directories, also in those that do not exist yet."""

import asyncio
import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from asyncinotify import Event, Inotify, Mask
from asyncinotify import Watch as Handle
from msgspec import Struct

from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog

ENTRIES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.DELETE_SELF | Mask.MOVE_SELF
WRITES = ENTRIES | Mask.CLOSE_WRITE | Mask.ATTRIB
DELETIONS = Mask.DELETE
OPENS = Mask.OPEN | Mask.CLOSE

_RESHAPED = Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.IGNORED | Mask.Q_OVERFLOW
_POLL_SECONDS = 1


class Watch(Struct, frozen=True):
    directory: str
    events: Mask
    tell: Callable[[], None]
    names: Callable[[str], bool] = lambda name: True
    tell_name: Callable[[str, bool], None] | None = None
    """In place of `tell` for an event about one entry: its name, and whether it has gone."""


class Watcher:
    """Watching begins at construction, so nothing is missed between that and a first look."""

    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        self._problems = ProblemLog("inotify works again")
        self._inotify: Inotify | None = None
        self._armed: dict[Handle, list[tuple[Watch, str | None]]] = {}
        self._failing = False
        self._arm()

    async def run(self) -> None:
        while True:
            if self._failing or not self._inotify:
                await asyncio.sleep(_POLL_SECONDS)
                reshaped = self._watches
            else:
                reshaped = self._dispatch(await self._inotify.get())
            if reshaped:
                await in_thread(self._arm)  # a directory may be on a disk that hangs
                for watch in reshaped:
                    watch.tell()

    def _dispatch(self, event: Event) -> Sequence[Watch]:
        """Returns the watches whose directories have come or gone, and so need arming again."""
        name = str(event.name or "")
        concerned = self._armed.get(event.watch, []) if event.watch else []
        if event.mask & Mask.Q_OVERFLOW:
            concerned = [(watch, None) for watch in self._watches]
        if event.mask & Mask.ISDIR and event.mask & OPENS:
            return []  # somebody has listed a directory, as we do ourselves
        reshaped = []
        for watch, awaited in concerned:
            if event.mask & _RESHAPED or (name == awaited and event.mask & ENTRIES):
                reshaped.append(watch)
            elif awaited is None and event.mask & watch.events and watch.names(name):
                if watch.tell_name:
                    watch.tell_name(name, bool(event.mask & (Mask.DELETE | Mask.MOVED_FROM)))
                else:
                    watch.tell()
        return reshaped

    def _arm(self) -> None:
        try:
            self._inotify = inotify = self._inotify or Inotify()
            armed: dict[Handle, list[tuple[Watch, str | None]]] = {}
            for watch in self._watches:
                handle, awaited = _add_nearest(inotify, watch)
                armed.setdefault(handle, []).append((watch, awaited))
        except OSError as error:
            self._failing = True
            self._problems.report(
                f"inotify fails ({error.strerror}), so changes are looked for each second; "
                "raise the sysctls fs.inotify.max_user_watches and fs.inotify.max_user_instances"
            )
            return
        for handle in self._armed.keys() - armed.keys():
            with suppress(OSError):  # the kernel has dropped it with its directory
                inotify.rm_watch(handle)
        self._armed, self._failing = armed, False
        self._problems.report(None)


def _add_nearest(inotify: Inotify, watch: Watch) -> tuple[Handle, str | None]:
    """Watch the directory, or else its nearest ancestor for the name that leads on to it."""
    path, awaited = Path(watch.directory), None
    while True:
        try:
            events = (ENTRIES if awaited else watch.events) | Mask.MASK_ADD | Mask.ONLYDIR
            handle = inotify.add_watch(path, events)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES) or not path.name:
                raise
            path, awaited = path.parent, path.name
            continue
        if awaited and os.access(f"{path}/{awaited}/.", os.R_OK):
            path, awaited = Path(watch.directory), None  # it was made while we climbed
        else:
            return handle, awaited
