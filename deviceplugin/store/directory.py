"""The state directory: versioned JSON files, replaced atomically, never overwritten unread.

Each has a copy, which is written first and stands in for it while it is damaged or missing. So a
file that is cut short or deleted loses no owner, and stops no pod.

A read that fails or hangs is no damage: the file may be whole, and be read again in a moment. So
nothing counts as stored meanwhile.
"""

import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.io import files
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.machine import Machine
from deviceplugin.store.documents import VERSION, Document, Ledger

log = logging.getLogger(__name__)

DEFAULT = "/var/lib/vfio-device-plugin"
UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)
_LEDGER_OF_THIS_BOOT = f"/var/run/vfio-device-plugin/{Ledger.FILE}"
"""Kubelet forgets a force-deleted pod, so the owners have to outlast the directory itself. This is
on another file system, and so also keeps the faults that a full disk would lose."""
_COPY = ".copy"
_CHANGE_SECONDS = 10
"""A change may look at the host first, and that time is not the disk's."""
_D = TypeVar("_D", bound=Document)
_T = TypeVar("_T", bound=Struct)


class Header(Struct):
    version: int


class _OtherFormatError(ValueError):
    pass


def decode(data: bytes, kind: type[_T]) -> _T:
    if (version := msgspec.json.decode(data, type=Header).version) != VERSION:
        raise _OtherFormatError(f"it has format {version}, and this release reads {VERSION}")
    return msgspec.json.decode(data, type=kind)


def read_document(path: str, kind: type[_D]) -> _D:
    """Raises ReadFailed if the read says nothing about the file, or else one of `UNREADABLE`."""
    try:
        return decode(files.read_all(path), kind)
    except OSError as error:
        check_failure(error)
        raise


class Store:
    def __init__(self, directory: str, host: Machine) -> None:
        self.directory = directory
        self.host = host
        self._last_read: dict[type, Any] = {}
        self._outdated: dict[type, Reason | None] = {}

    def exists(self, kind: type[Document]) -> bool:
        return os.path.exists(f"{self.directory}/{kind.FILE}")

    def is_missing(self, document: Document) -> bool:
        """Whether its file is gone, though there is something to store."""
        return not self.exists(type(document)) and document != type(document)()

    def load(self, kind: type[_D]) -> _D:
        return self.recover(kind)[0]

    def peek(self, kind: type[_D]) -> _D:
        """For what we can do without."""
        with suppress(Refused):
            return self.load(kind)
        return kind()

    def recover(self, kind: type[_D]) -> tuple[_D, Reason | None]:
        """What is stored, and if that had to come from the copy, why."""
        path = f"{self.directory}/{kind.FILE}"
        try:
            return read_document(path, kind), None
        except (FileNotFoundError, NotADirectoryError):
            return self._copy(kind) or kind(), None
        except (*UNREADABLE, ReadFailed) as error:
            # The release that wrote another format may not keep the copy.
            if not isinstance(error, _OtherFormatError) and (copy := self._copy(kind)):
                return copy, reasons.damaged_state(path, path + _COPY, error)
            raise Refused(reasons.unreadable_state(path, error)) from error

    def _copy(self, kind: type[_D]) -> _D | None:
        try:
            return read_document(path := f"{self.directory}/{kind.FILE}{_COPY}", kind)
        except UNREADABLE:
            return None
        except ReadFailed as error:
            raise Refused(reasons.unreadable_state(path, error)) from error

    def _is_damaged(self, kind: type[Document]) -> bool:
        """Whether only the copy may be written. Raises Refused if neither may."""
        try:
            read_document(path := f"{self.directory}/{kind.FILE}", kind)
        except ReadFailed as error:
            raise Refused(reasons.unreadable_state(path, error)) from error
        except UNREADABLE:
            return self.recover(kind)[1] is not None
        return False

    def ledger_of_this_boot(self) -> Ledger | None:
        """Raises Refused if there may be one, which cannot be read just now."""
        try:
            return read_document(path := self.host.host(_LEDGER_OF_THIS_BOOT), Ledger)
        except UNREADABLE:
            return None
        except ReadFailed as error:
            raise Refused(reasons.unreadable_state(path, error)) from error

    def keep_for_this_boot(self, ledger: Ledger) -> None:
        with suppress(OSError):
            files.replace(self.host.host(_LEDGER_OF_THIS_BOOT), _encoded(ledger))

    def ledger(self) -> tuple[Ledger, Reason | None]:
        of_this_boot = self.ledger_of_this_boot()
        if of_this_boot and not self.exists(Ledger):
            return of_this_boot, None
        stored, damage = self.recover(Ledger)
        return stored.with_warnings_of(of_this_boot) if of_this_boot else stored, damage

    def either_ledger(self) -> Ledger | None:
        """The state file or this boot's copy, whichever can be read. It may be behind."""
        with suppress(Refused):
            return self.load(Ledger)
        with suppress(Refused):
            return self.ledger_of_this_boot()
        return None

    def follow(self, kind: type[_D]) -> tuple[_D | None, Reason | None]:
        """Never raises. What we have read before stands, and is written again if it was lost."""
        earlier: _D | None = self._last_read.get(kind)

        def completed(stored: _D) -> _D:
            if earlier is None:
                return stored
            return stored.with_lost(earlier) if self.exists(kind) or stored != kind() else earlier

        try:
            stored, problem = self.recover(kind)
        except Refused as refusal:
            self._outdated[kind] = refusal.reasons[0]
            return earlier, refusal.reasons[0]
        self._outdated[kind] = None
        try:
            whole = completed(stored)
            if whole != stored or (earlier is not None and self.is_missing(whole)):
                self.edit(kind, completed)
                name = kind.FILE.removesuffix(".json")
                log.warning("the %s file was missing or behind, and has been written again", name)
        except Refused as refusal:
            problem = refusal.reasons[0]
        self._last_read[kind] = whole
        return whole, problem

    def why_outdated(self, *kinds: type[Document]) -> Reason | None:
        """Why `follow` could give only what it had read earlier of one of these, if so."""
        return next(filter(None, map(self._outdated.get, kinds)), None)

    def save(self, document: Document) -> None:
        is_damaged = self._is_damaged(type(document))
        path, data = f"{self.directory}/{document.FILE}", _encoded(document)
        with writing(path):
            files.replace(path + _COPY, data, durable=True)
            if not is_damaged:
                files.replace(path, data, durable=True)
        if isinstance(document, Ledger):
            self.keep_for_this_boot(document)

    def offer(self, document: Document) -> None:
        """Saves what can be had again, if it is new. Trouble is reported with the ledger."""
        with suppress(Refused):
            if not self.exists(type(document)) or self.load(type(document)) != document:
                self.save(document)

    def edit(self, kind: type[_D], change: Callable[[_D], _D], *, by_serve: bool = False) -> None:
        """Under a lock, so that two processes cannot lose each other's change.

        The deadline is for all of it, since a write that hangs has to keep that lock.
        """
        path = f"{self.directory}/{kind.FILE}"
        try:
            FILES.one(path, lambda: self._edit(kind, change, by_serve))
        except TimeoutError as error:
            raise Refused(reasons.unwritable(path, error.strerror)) from error

    def _edit(self, kind: type[_D], change: Callable[[_D], _D], by_serve: bool) -> None:
        with writing(self.directory):
            os.makedirs(self.directory, exist_ok=True)
            lock = os.open(f"{self.directory}/{kind.FILE}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored, damage = self.recover(kind)
            if damage and not by_serve:
                raise Refused(damage)  # `serve` has to go on; a person can mend it first
            FILES.restart_clock(_CHANGE_SECONDS)
            if (changed := change(stored)) != stored or self.is_missing(changed):
                self.save(changed)
        finally:
            os.close(lock)

    def why_unwritable(self) -> Reason | None:
        """Tried, so that it is known before a pod has to wait for it."""
        try:
            files.replace(probe := f"{self.directory}/.probe", b"\n")
            files.remove(probe)
        except OSError as error:
            return reasons.unwritable(self.directory, error.strerror)
        return None

    def why_full(self) -> Reason | None:
        """The same, as far as it shows without a write."""
        with suppress(OSError):
            if (disk := os.statvfs(self.directory)).f_blocks and not disk.f_bfree:
                return reasons.unwritable(self.directory, os.strerror(errno.ENOSPC))
        return None


def _encoded(document: Document) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        check_shortage(error)
        raise Refused(reasons.unwritable(path, error.strerror)) from error
