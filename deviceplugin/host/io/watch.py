"""Tells of changes in directories, also in those that do not exist yet.

inotify can only watch a directory that exists. So a watch is *armed* on its own directory, or else
on the nearest ancestor, where it awaits the name that leads on. When a directory comes or goes, all
watches are armed again, and those concerned are told, since they may have missed events. While
inotify fails, every watch is told each second.
"""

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

_DIRECTORY_GONE = Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.IGNORED
_ENTRY_GONE = Mask.DELETE | Mask.MOVED_FROM
_POLL_SECONDS = 1


class Watch(Struct, frozen=True):
    """A directory, the events in it that matter, and whom to tell of them."""

    directory: str
    events: Mask
    tell: Callable[[], None]
    names: Callable[[str], bool] = lambda name: True
    """Whether events about the entry of this name matter."""
    tell_name: Callable[[str, bool], None] | None = None
    """Replaces `tell` for an event about one entry. It gets the name, and whether that has gone."""


class _ArmedWatch(Struct, frozen=True):
    """A watch that inotify has been given."""

    watch: Watch
    handle: Handle
    awaited: str | None
    """The name that leads on, if `handle` is an ancestor's. None if it is the directory's own."""


class Watcher:
    """Serves some watches through one inotify instance.

    Watching begins at construction, so nothing is missed between that and a first look.
    """

    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        self._problems = ProblemLog("inotify works again")
        self._inotify: Inotify | None = None
        self._armed: dict[Handle, list[_ArmedWatch]] = {}
        self._failing = False
        self._arm()

    async def run(self) -> None:
        """Tells the watches of their events, until it is cancelled."""
        while True:
            if self._failing or not self._inotify:
                await asyncio.sleep(_POLL_SECONDS)
                outdated = self._watches
            else:
                outdated = self._dispatch(await self._inotify.get())
            if outdated:
                await in_thread(self._arm)  # a directory may be on a disk that hangs
                for watch in outdated:
                    watch.tell()

    def _dispatch(self, event: Event) -> Sequence[Watch]:
        """Tells the watches of an event. Returns the watches that have to be armed again first."""
        if event.mask & Mask.Q_OVERFLOW:
            return self._watches  # events were lost, which may have concerned any of them
        if not event.watch:
            return []
        if event.mask & Mask.ISDIR and event.mask & OPENS:
            return []  # somebody has listed a directory, as we do ourselves
        name = str(event.name or "")
        outdated = []
        for armed in self._armed.get(event.watch, []):
            watch = armed.watch
            is_about_awaited = name == armed.awaited and event.mask & ENTRIES
            if event.mask & _DIRECTORY_GONE or is_about_awaited:
                outdated.append(watch)
            elif armed.awaited is None and event.mask & watch.events and watch.names(name):
                if watch.tell_name:
                    watch.tell_name(name, bool(event.mask & _ENTRY_GONE))
                else:
                    watch.tell()
        return outdated

    def _arm(self) -> None:
        """Gives inotify each watch as the directories are now, and takes back what is left over."""
        try:
            inotify = self._inotify or Inotify()
            self._inotify = inotify
            armed: dict[Handle, list[_ArmedWatch]] = {}
            for watch in self._watches:
                added = _add_nearest(inotify, watch)
                armed.setdefault(added.handle, []).append(added)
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
        self._armed = armed
        self._failing = False
        self._problems.report(None)


def _add_nearest(inotify: Inotify, watch: Watch) -> _ArmedWatch:
    """Watches the directory, or else its nearest ancestor for the name that leads on to it."""
    path = Path(watch.directory)
    awaited = None
    while True:
        events = ENTRIES if awaited else watch.events
        try:
            # MASK_ADD keeps the events that another watch wants of the same directory.
            handle = inotify.add_watch(path, events | Mask.MASK_ADD | Mask.ONLYDIR)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES) or not path.name:
                raise
            awaited = path.name
            path = path.parent
            continue
        if not awaited or not os.access(f"{path}/{awaited}/.", os.R_OK):
            return _ArmedWatch(watch, handle, awaited)
        # The awaited directory was made while we climbed, so no event will tell of it. Start over.
        path = Path(watch.directory)
        awaited = None
