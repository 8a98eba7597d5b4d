"""The history's files, with one line of JSON for each entry. No decision rests on them.

The entries about drives have files of their own, so that busy GPUs cannot push an erase out. When a
file is full it replaces the older one of its name, and a new one is begun.
`core/state/history.py` says what an entry is.
"""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention.records import DeviceKind
from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry, Horizons, Past
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import CannotLook, ReadFailed, check_failure
from deviceplugin.store.directory import UNREADABLE, Store, why_unread, writing
from deviceplugin.store.documents import HistoryPosition, RetentionRecords

log = logging.getLogger(__name__)

_MAX_DETAIL_LENGTH = 500
_DECODER = msgspec.json.Decoder(Entry)


class HistoryFile(Struct, frozen=True):
    """A file of the history: that of the drives, or that of all other devices."""

    name: str
    max_bytes: int
    """A file of this size is full."""

    def path(self, store: Store) -> str:
        return f"{store.directory}/{self.name}"

    def older_path(self, store: Store) -> str:
        return f"{self.path(store)}.1"


OF_OTHERS = HistoryFile("history.jsonl", 2 * 1024 * 1024)
OF_DRIVES = HistoryFile("drive-history.jsonl", 12 * 1024 * 1024)
"""A full one has 10,000 changes even if each takes two lines of 600 bytes. Most take far less."""


def file_of(entry: Entry) -> HistoryFile:
    return OF_DRIVES if entry.is_drive else OF_OTHERS


def append(store: Store, file: HistoryFile, entries: Sequence[Entry]) -> bool:
    """Appends the entries, or raises Refused. Returns whether the next ones go into a new file."""
    path = file.path(store)
    with writing(path):
        return FILES.one(path, partial(_append, store, file, entries))


def _append(store: Store, file: HistoryFile, entries: Sequence[Entry]) -> bool:
    # The line break comes first, so that a line which was cut short spoils no other.
    data = b"".join(b"\n" + msgspec.json.encode(entry) for entry in entries)
    path = file.path(store)
    os.makedirs(store.directory, exist_ok=True)
    with open(path, "ab") as opened:
        opened.write(data)
        if any(entry.receipt for entry in entries):  # a receipt has to outlast a loss of power
            opened.flush()
            os.fsync(opened.fileno())
        if opened.tell() < file.max_bytes:
            return False
        # Another process may find the file full too. Only the first may move it, or the second
        # would put a new, nearly empty file in the older one's place.
        fcntl.flock(opened, fcntl.LOCK_EX)
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(opened.fileno())):
            os.replace(path, file.older_path(store))
    return True


def note(
    store: Store,
    host: Inventory,
    event: str,
    device_ids: Iterable[str],
    by: str,
    detail: str = "",
    namespace: str | None = None,
    absent: Mapping[str, Identity] = {},
) -> None:
    """Writes down what a command has done to these devices. See `note_entries`.

    `absent` has the identities of the devices that the host lacks.
    """
    entries = []
    for device_id in device_ids:
        made = entry(host, event, device_id, by, detail, namespace)
        if known := absent.get(device_id):
            made = replace(made, identity=known, is_drive=_has_record_of_drive(store, known))
        entries.append(made)
    note_entries(store, entries)


def _has_record_of_drive(store: Store, known: Identity) -> bool:
    """Whether an absent device is a drive, which only its record of retention still tells."""
    records = store.load_or_empty(RetentionRecords).node.records
    return any(
        record.kind is not DeviceKind.CARD and identity.passes_for(record.identity, known)
        for record in records
    )


def entry(
    host: Inventory, event: str, device_id: str, by: str, detail: str, namespace: str | None
) -> Entry:
    """The entry for something that has been done to a device just now."""
    fields = {"by": by, "detail": detail[:_MAX_DETAIL_LENGTH], "namespace": namespace or ""}
    return history.entry_about(event, device_id, host, time.time(), **fields)


def note_entries(store: Store, entries: Sequence[Entry]) -> None:
    """Appends the entries, and only logs a failure: what they tell of has been done already."""
    for file in set(map(file_of, entries)):
        try:
            append(store, file, [each for each in entries if file_of(each) is file])
        except (Refused, CannotLook) as error:
            log.warning("this is missing from the history: %s", error)


def read(
    store: Store, keeps: Callable[[Entry], bool] | None = None, last_bytes: int | None = None
) -> Past:
    """The history, or what the `last_bytes` of each file have of it. Raises Refused.

    `keeps` saves memory by leaving entries out early. It has to judge all lines of a span alike.
    """
    lines = filter(keeps, every_line(store, last_bytes))
    return Past(history.assembled(lines), horizons(store, last_bytes))


def every_line(store: Store, last_bytes: int | None = None) -> Iterator[Entry]:
    """Each entry as it was written, without keeping any in memory. Raises Refused."""
    for file in OF_OTHERS, OF_DRIVES:
        yield from _FileLines(store, file, last_bytes)


def horizons(store: Store, last_bytes: int | None = None) -> Horizons:
    """How far back `every_line` is whole. Raises Refused."""
    return Horizons(
        drives=_FileLines(store, OF_DRIVES, last_bytes).horizon(),
        others=_FileLines(store, OF_OTHERS, last_bytes).horizon(),
    )


class _FileLines:
    """The entries in the `last_bytes` of a file and of its older one, oldest first."""

    def __init__(self, store: Store, file: HistoryFile, last_bytes: int | None) -> None:
        self._paths = file.older_path(store), file.path(store)
        older_size, newer_size = map(_size, self._paths)
        excess = max(older_size + newer_size - last_bytes, 0) if last_bytes else 0
        self._starts = excess, max(excess - older_size, 0)
        # An older file may have replaced one that was older still.
        self._are_all = not (excess or older_size)

    def horizon(self) -> float:
        """The time before which entries are missing, or 0 if none are."""
        if self._are_all:
            return 0
        # Spans that go on are written again, so if there is nothing else, their start will do.
        dates = filter(None, (entry.dated for entry in self))
        return next(dates, None) or max((entry.since for entry in self), default=0)

    def __iter__(self) -> Iterator[Entry]:
        for path, start in zip(self._paths, self._starts, strict=True):
            with _reading(path), open(path, "rb") as opened:
                opened.seek(start)
                yield from _entries(opened)


def receipts_after(store: Store, position: HistoryPosition) -> tuple[list[Entry], HistoryPosition]:
    """The erases that were written after a position, and the position after them.

    It costs only what is new. Raises Refused.
    """
    receipts: list[Entry] = []
    for path in OF_DRIVES.older_path(store), OF_DRIVES.path(store):
        with _reading(path), open(path, "rb") as opened:
            stat = os.fstat(opened.fileno())
            is_begun = stat.st_ino == position.inode and stat.st_size >= position.offset
            if is_begun:
                opened.seek(position.offset)
            elif path != OF_DRIVES.path(store):
                continue  # the position is in the newer file already
            position = HistoryPosition(stat.st_ino, opened.tell())
            for each in _entries(opened):
                # A line that is still being written does not decode, and so is read again.
                position = HistoryPosition(stat.st_ino, opened.tell())
                if each.receipt:
                    receipts.append(each)
    return receipts, position


def _entries(opened: BinaryIO) -> Iterator[Entry]:
    for line in opened:
        try:
            yield _DECODER.decode(line)
        except UNREADABLE:  # such as a line that was cut short
            continue


def _size(path: str) -> int:
    with suppress(OSError):  # the read that follows will say what is wrong
        return os.path.getsize(path)
    return 0


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """Takes a missing file for an empty one, and turns any other failure into a refusal."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise Refused(_why_unread(path, error)) from error


def _why_unread(path: str, error: OSError) -> Reason:
    """The reason for a failed read of the history. Raises Shortage if we lack descriptors."""
    try:
        check_failure(error)
    except ReadFailed as failure:
        return why_unread(path, failure)
    return why_unread(path, error)
