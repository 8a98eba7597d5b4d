"""The holds of running commands. Each counts only while its command has its lock."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from deviceplugin.host.io import files
from deviceplugin.store import locks
from deviceplugin.store.directory import UNREADABLE, Store, read_document, writing
from deviceplugin.store.documents import Announcement

FILE = re.compile(r"change-([0-9a-f]{14})\.json")


@contextmanager
def announced(store: Store, announcement: Announcement) -> Iterator[str]:
    """Yields the name under which `serve` will confirm it."""
    token = os.urandom(7).hex()
    path = f"{store.directory}/{(name := f'change-{token}.json')}"
    with locks.Lock(store, [locks.FIRST_CHANGE + int(token, 16)]) as lock:
        lock.attempt()
        with writing(store.directory):
            for left_behind in (each for each, live in _listed(store) if not live):
                files.remove(f"{store.directory}/{left_behind}")
            files.replace(path, msgspec.json.encode(announcement))
            kept_open = os.open(path, os.O_WRONLY)  # so that inotify tells of our death
        try:
            yield name
        finally:
            with suppress(OSError):
                os.unlink(path)
            os.close(kept_open)


def read(store: Store) -> dict[str, Announcement]:
    """Raises ReadFailed if some could not be read just now."""
    found = {}
    for name in (name for name, live in _listed(store) if live):
        with suppress(*UNREADABLE):  # it is then not confirmed, so its command changes nothing
            found[name] = read_document(f"{store.directory}/{name}", Announcement)
    return found


def _listed(store: Store) -> Iterator[tuple[str, bool | None]]:
    for match in filter(None, map(FILE.fullmatch, sorted(files.entries(store.directory)))):
        yield match[0], locks.is_taken(store, locks.FIRST_CHANGE + int(match[1], 16))
