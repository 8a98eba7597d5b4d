"""Announcements: the files by which running commands put holds on the devices they will change.

Each announcement has a random token, which names both its file and a lock. It counts only while
that lock is taken, so the holds of a command that is killed end with it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from deviceplugin.host.io import files
from deviceplugin.store import locks
from deviceplugin.store.directory import UNREADABLE, Store, read_document, writing
from deviceplugin.store.documents import Announcement

FILE = re.compile(r"change-(?P<token>[0-9a-f]{14})\.json")


@contextmanager
def announced(store: Store, announcement: Announcement) -> Iterator[str]:
    """Announces a change until the block ends. Yields the name by which `serve` will confirm it."""
    token = os.urandom(7).hex()
    name = f"change-{token}.json"
    path = f"{store.directory}/{name}"
    with locks.Lock(store, [_lock_of(token)]) as lock:
        lock.attempt()  # the token is random, so nobody else has this lock
        with writing(store.directory):
            _remove_left_behind(store)
            files.replace(path, msgspec.json.encode(announcement))
            # If we are killed, the kernel closes this, and inotify tells `serve` to look again.
            kept_open = os.open(path, os.O_WRONLY)
        try:
            yield name
        finally:
            with suppress(OSError):
                os.unlink(path)
            os.close(kept_open)


def read(store: Store) -> dict[str, Announcement]:
    """The announcements of running commands, by name. Raises ReadFailed if a read fails for now."""
    found = {}
    for name, is_live in _listed(store):
        if is_live:
            with suppress(*UNREADABLE):  # it is then not confirmed, so its command changes nothing
                found[name] = read_document(f"{store.directory}/{name}", Announcement)
    return found


def _remove_left_behind(store: Store) -> None:
    """Removes the files of the commands that are no longer running."""
    for name, is_live in _listed(store):
        if not is_live:
            files.remove(f"{store.directory}/{name}")


def _listed(store: Store) -> Iterator[tuple[str, bool | None]]:
    """The name of each announcement's file, and whether its command has its lock."""
    for name in sorted(files.entries(store.directory)):
        if match := FILE.fullmatch(name):
            yield name, locks.is_taken(store, _lock_of(match["token"]))


def _lock_of(token: str) -> int:
    return locks.FIRST_CHANGE + int(token, 16)
