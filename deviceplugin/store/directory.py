"""The state directory: versioned JSON files, replaced atomically, never overwritten unread.

Each has a copy, which is written first and stands in for it while it is damaged or missing. So a
file that is cut short or deleted loses no owner, and stops no pod.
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
from deviceplugin.host import files
from deviceplugin.host.machine import Machine
from deviceplugin.store.documents import VERSION, Document, Ledger

log = logging.getLogger(__name__)

DEFAULT = "/var/lib/vfio-device-plugin"
UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)
_LEDGER_OF_THIS_BOOT = f"/var/run/vfio-device-plugin/{Ledger.FILE}"
"""Kubelet forgets a force-deleted pod, so the owners have to outlast the directory itself."""
_COPY = ".copy"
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


class Store:
    def __init__(self, directory: str, host: Machine) -> None:
        self.directory = directory
        self.host = host
        self._last_read: dict[type, Any] = {}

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
            return decode(files.read_all(path), kind), None
        except (FileNotFoundError, NotADirectoryError):
            return self._copy(kind) or kind(), None
        except UNREADABLE as error:
            # The release that wrote another format may not keep the copy.
            if not isinstance(error, _OtherFormatError) and (copy := self._copy(kind)):
                return copy, reasons.damaged_state(path, path + _COPY, error)
            raise Refused(reasons.unreadable_state(path, error)) from error

    def _copy(self, kind: type[_D]) -> _D | None:
        with suppress(*UNREADABLE):
            return decode(files.read_all(f"{self.directory}/{kind.FILE}{_COPY}"), kind)
        return None

    @property
    def has_ledger_of_this_boot(self) -> bool:
        return os.path.exists(self.host.host(_LEDGER_OF_THIS_BOOT))

    def ledger(self) -> tuple[Ledger, Reason | None]:
        if not self.exists(Ledger):
            with suppress(*UNREADABLE):
                return decode(files.read_all(self.host.host(_LEDGER_OF_THIS_BOOT)), Ledger), None
        return self.recover(Ledger)

    def follow(self, kind: type[_D]) -> tuple[_D | None, Reason | None]:
        """Never raises. What we have read before stands, and is written again if it was lost."""
        earlier: _D | None = self._last_read.get(kind)
        whole = earlier

        def completed(stored: _D) -> _D:
            if earlier is None:
                return stored
            return stored.with_lost(earlier) if self.exists(kind) or stored != kind() else earlier

        try:
            stored, problem = self.recover(kind)
            whole = completed(stored)
            if whole != stored or (earlier is not None and self.is_missing(whole)):
                self.edit(kind, completed)
                name = kind.FILE.removesuffix(".json")
                log.warning("the %s file was missing or behind, and has been written again", name)
        except Refused as refusal:
            problem = refusal.reasons[0]
        self._last_read[kind] = whole
        return whole, problem

    def save(self, document: Document) -> None:
        _, damage = self.recover(type(document))  # refuses to overwrite all that is left
        path = f"{self.directory}/{document.FILE}"
        data = msgspec.json.format(msgspec.json.encode(document)) + b"\n"
        with writing(path):
            files.replace(path + _COPY, data, durable=True)
            if not damage:
                files.replace(path, data, durable=True)
        if isinstance(document, Ledger):
            with suppress(OSError):
                files.replace(self.host.host(_LEDGER_OF_THIS_BOOT), data)

    def offer(self, document: Document) -> None:
        """Saves what can be had again, if it is new. Trouble is reported with the ledger."""
        with suppress(Refused):
            if not self.exists(type(document)) or self.load(type(document)) != document:
                self.save(document)

    def edit(self, kind: type[_D], change: Callable[[_D], _D], *, by_serve: bool = False) -> None:
        """Under a lock, so that two processes cannot lose each other's change."""
        with writing(self.directory):
            os.makedirs(self.directory, exist_ok=True)
            lock = os.open(f"{self.directory}/{kind.FILE}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored, damage = self.recover(kind)
            if damage and not by_serve:
                raise Refused(damage)  # `serve` has to go on; a person can mend it first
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


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(reasons.unwritable(path, error.strerror)) from error
