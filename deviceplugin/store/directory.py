"""The state directory: versioned JSON files, replaced atomically, never overwritten unread.

Each file has a copy, which is written first and stands in for it while it is damaged or missing. So
a file that is cut short or deleted loses no owner, and stops no pod.

A read that fails or hangs is no damage: the file may be whole, and be read again in a moment. The
copy stands in for it meanwhile, but writes are refused, lest the file fall behind its copy.

`Store` reads and writes a file once. `FollowedFile` is for a file that a process reads again and
again. It remembers the content, and so can bring back what is lost with both copies.
"""

import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.io import files
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.machine import Machine
from deviceplugin.store.documents import VERSION, Document

log = logging.getLogger(__name__)

DEFAULT = "/var/lib/vfio-device-plugin"
UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)
"""What reading a file raises if the file is missing, or its content is not what it should be."""
_COPY = ".copy"
_CHANGE_SECONDS = 10
"""Added to the deadline of an edit, which may have to look at the host first."""
_D = TypeVar("_D", bound=Document)
_T = TypeVar("_T", bound=Struct)


class Header(Struct):
    """The part that every format has."""

    version: int


class _OtherFormatError(ValueError):
    pass


def decode(data: bytes, kind: type[_T]) -> _T:
    version = msgspec.json.decode(data, type=Header).version
    if version != VERSION:
        raise _OtherFormatError(f"it has format {version}, and this release reads {VERSION}")
    return msgspec.json.decode(data, type=kind)


def encode(document: Document) -> bytes:
    """The content of a document's file. It is indented, since people may have to repair it."""
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def read_document(path: str, kind: type[_D]) -> _D:
    """Raises ReadFailed if the read says nothing about the file, or else one of `UNREADABLE`."""
    try:
        return decode(files.read_all(path), kind)
    except OSError as error:
        check_failure(error)
        raise


def read_if_whole(path: str, kind: type[_D]) -> _D | None:
    """The document, or None if its file is missing, damaged, of another format or barred to us.

    Raises Refused if the read gives an I/O error or hangs, since the file may yet be whole. Raises
    Shortage if we are out of descriptors or memory.
    """
    try:
        return read_document(path, kind)
    except UNREADABLE:
        return None
    except ReadFailed as error:
        raise Refused(why_unread(path, error)) from error


def why_unread(path: str, error: Exception) -> Reason:
    """The reason for a failed read of a state file. Only a damaged file is to be moved away."""
    if isinstance(error, ReadFailed):
        return reasons.failed_read_of_state(path, error)
    if isinstance(error, PermissionError):
        return reasons.barred_state(path, error.strerror)
    return reasons.unreadable_state(path, error)


def why_unwritten(path: str, error: OSError) -> Reason:
    """The reason for a failed write. A user who is merely not root needs no room made."""
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return reasons.barred_from_writing(path, error.strerror)
    return reasons.unwritable(path, error.strerror)


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a failed write into a refusal that names the file."""
    try:
        yield
    except OSError as error:
        check_shortage(error)
        raise Refused(why_unwritten(path, error)) from error


class Store:
    """The state directory of one node. A method raises Refused if a file will not serve."""

    def __init__(self, directory: str, host: Machine) -> None:
        self.directory = directory
        self.host = host
        self._followed: dict[type[Document], FollowedFile[Any]] = {}

    def path(self, kind: type[Document]) -> str:
        return f"{self.directory}/{kind.FILE}"

    def exists(self, kind: type[Document]) -> bool:
        return os.path.exists(self.path(kind))

    def is_missing(self, document: Document) -> bool:
        """Whether the document's file is gone, though the document is not empty."""
        kind = type(document)
        return not self.exists(kind) and document != kind()

    def read(self, kind: type[_D]) -> tuple[_D, Reason | None]:
        """The stored document, or an empty one. With it comes the damage, if the copy stood in."""
        path = self.path(kind)
        try:
            return read_document(path, kind), None
        except (FileNotFoundError, NotADirectoryError):
            return read_if_whole(path + _COPY, kind) or kind(), None
        except _OtherFormatError as error:
            # The copy may be stale: the release that wrote another format need not keep it.
            raise Refused(reasons.unreadable_state(path, error)) from error
        except (*UNREADABLE, ReadFailed) as error:
            if copy := read_if_whole(path + _COPY, kind):
                return copy, reasons.damaged_state(path, path + _COPY, error)
            raise Refused(why_unread(path, error)) from error

    def load(self, kind: type[_D]) -> _D:
        """The stored document, for a caller that leaves it to others to report damage."""
        document, _ = self.read(kind)
        return document

    def load_or_empty(self, kind: type[_D]) -> _D:
        """The stored document, or an empty one if it cannot be read. For what we can do without."""
        with suppress(Refused):
            return self.load(kind)
        return kind()

    def follow(self, kind: type[_D]) -> "Reading[_D]":
        """Reads the document through this process's one `FollowedFile` of that kind."""
        file: FollowedFile[_D] = self._followed.setdefault(kind, FollowedFile(self, kind))
        return file.read()

    def save(self, document: Document) -> None:
        """Writes a document that no other process writes."""
        self._write(document, is_damaged=self._is_damaged(type(document)))

    def save_if_changed(self, document: Document) -> None:
        """Saves a document that could be made again. A full disk shows with the ledger."""
        kind = type(document)
        with suppress(Refused):
            if not self.exists(kind) or self.load(kind) != document:
                self.save(document)

    def _is_damaged(self, kind: type[Document]) -> bool:
        """Whether only the copy may be written. Raises Refused if neither may."""
        if read_if_whole(self.path(kind), kind):
            return False
        _, damage = self.read(kind)
        return damage is not None

    def _write(self, document: Document, *, is_damaged: bool) -> None:
        path, data = self.path(type(document)), encode(document)
        with writing(path):
            files.replace(path + _COPY, data, durable=True)
            if not is_damaged:  # a damaged file is left for a person to look at
                files.replace(path, data, durable=True)

    def edit(self, kind: type[_D], change: Callable[[_D], _D], *, by_serve: bool = False) -> None:
        """Reads, changes and writes a document under a lock, so that no process loses a change.

        A damaged file stops a command, since a person can mend it first. `serve` has to go on, and
        edits the copy.
        """
        path = self.path(kind)
        try:
            # The deadline is for all of it, since a write that hangs has to keep the lock.
            FILES.one(path, lambda: self._edit(kind, change, by_serve))
        except TimeoutError as error:
            raise Refused(reasons.unwritable(path, error.strerror)) from error

    def _edit(self, kind: type[_D], change: Callable[[_D], _D], by_serve: bool) -> None:
        with writing(self.directory):
            os.makedirs(self.directory, exist_ok=True)
            lock = os.open(f"{self.path(kind)}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored, damage = self.read(kind)
            if damage and not by_serve:
                raise Refused(damage)
            FILES.restart_clock(_CHANGE_SECONDS)
            changed = change(stored)
            if changed != stored or self.is_missing(changed):
                # With damage, look again: the file may only have failed to read, and be newer.
                self._write(changed, is_damaged=bool(damage) and self._is_damaged(kind))
        finally:
            os.close(lock)

    def why_unwritable(self) -> Reason | None:
        """Tries a write, so that a full or read-only disk is known before a pod has to wait."""
        probe = f"{self.directory}/.probe"
        try:
            files.replace(probe, b"\n")
            files.remove(probe)
        except OSError as error:
            return why_unwritten(self.directory, error)
        return None

    def why_full(self) -> Reason | None:
        """Tells a full disk without a write, for the commands that only look."""
        with suppress(OSError):
            disk = os.statvfs(self.directory)
            if disk.f_blocks and not disk.f_bfree:
                return reasons.unwritable(self.directory, os.strerror(errno.ENOSPC))
        return None


class Reading(Struct, Generic[_T], frozen=True):
    """What one read of a `FollowedFile` has given."""

    document: _T | None
    """None if the file has never been readable."""
    problem: Reason | None = None
    """Whatever is wrong with the file, even if the document is whole."""
    outdated: Reason | None = None
    """Set if this read has failed, so that the document is only as it was known before."""


class FollowedFile(Generic[_D]):
    """A state file that a process keeps reading. What it has known stands until it knows better."""

    def __init__(self, store: Store, kind: type[_D]) -> None:
        self._store, self._kind = store, kind
        self.known: _D | None = None
        """What the file should hold. A process that writes the file itself may set this."""

    def read(self) -> Reading[_D]:
        """Reads the file, and writes back whatever it has lost. It never raises Refused."""
        known = self.known
        try:
            stored, problem = self._store.read(self._kind)
        except Refused as refusal:
            return Reading(known, refusal.reasons[0], refusal.reasons[0])
        whole = stored
        if known is not None:
            whole = self._completed(stored, known)
            if whole != stored or self._store.is_missing(whole):
                problem = self._write_back(known) or problem
        self.known = whole
        return Reading(whole, problem)

    def _completed(self, stored: _D, known: _D) -> _D:
        """The stored document, with what it must have lost since we knew it."""
        is_all_lost = stored == self._kind() and not self._store.exists(self._kind)
        return known if is_all_lost else stored.with_lost(known)

    def _write_back(self, known: _D) -> Reason | None:
        """Returns why the file could not be written, if so."""
        try:
            self._store.edit(self._kind, lambda now: self._completed(now, known), by_serve=True)
        except Refused as refusal:
            return refusal.reasons[0]
        name = self._kind.FILE.removesuffix(".json")
        log.warning("the %s file was missing or behind, and has been written again", name)
        return None
