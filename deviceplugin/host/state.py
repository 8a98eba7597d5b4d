"""The state directory: versioned JSON files, replaced atomically, never overwritten unread.

Each has a copy, which is written first and stands in for it while it is damaged. So a file that is
cut short loses no owner, and stops no pod.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import ClassVar, TypeVar

import msgspec
from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.records import Binding, Note, VfCount
from deviceplugin.core.usage import Fault, GateWait, Owner, PendingChange
from deviceplugin.host import files
from deviceplugin.host.paths import Paths

VERSION = 1
_COPY = ".copy"
UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)


class _Versioned(Struct, frozen=True, kw_only=True, rename="camel"):
    FILE: ClassVar[str]
    version: int = VERSION


class Header(Struct):
    version: int


class Ledger(_Versioned, frozen=True):
    """Who has what, for both APIs. Only `serve` writes it."""

    FILE = "state.json"
    owners: tuple[Owner, ...] = ()
    faults: Mapping[str, Fault] = {}
    waiting: tuple[str, ...] = ()
    """Pods that have a grant of ours, and have yet to pass the gate."""


class Quarantine(_Versioned, frozen=True):
    FILE = "quarantine.json"
    devices: Mapping[str, str] = {}
    """The operator's reason for each."""
    cleared: Mapping[str, float] = {}
    """When each was last put back. That also ends the faults seen before."""


class LastConfig(_Versioned, frozen=True):
    """The last content that `serve` accepted from that file."""

    FILE = "last-config.json"
    path: str = ""
    content: bytes = b""


class Served(_Versioned, frozen=True):
    """What only a running `serve` can know, for the commands."""

    FILE = "served.json"
    vanished: Mapping[str, str] = {}
    """The advertised devices that are gone from the host, each with its resource."""
    waits: tuple[GateWait, ...] = ()
    vgpu_names: Mapping[int, str] = {}
    not_extended: tuple[str, ...] = ()
    drained: tuple[str, ...] = ()
    """Those that `prepare` wants withheld, and that we will grant to no further pod."""


class FromCluster(_Versioned, frozen=True):
    """What `serve --cluster` last had from the API server."""

    FILE = "cluster.json"
    labels: Mapping[str, str] | None = None
    applied: tuple[str, ...] = ()
    """The latest requests to set or clear a quarantine, so that none is applied twice."""


class Prepared(_Versioned, frozen=True):
    """Only `prepare` writes it. The last two fields count only while that runs."""

    FILE = "prepared.json"
    vf_counts: Mapping[str, VfCount] = {}
    profiles: Mapping[str, Note] = {}
    vgpu_names: Mapping[int, str] = {}
    draining: Mapping[str, str] = {}
    """The devices that are to be withheld, each with the change that needs it."""
    pending: tuple[PendingChange, ...] = ()


class Bindings(_Versioned, frozen=True):
    FILE = "bindings.json"
    devices: Mapping[str, Binding] = {}


_S = TypeVar("_S", bound=_Versioned)
_T = TypeVar("_T", bound=Struct)


class _OtherFormatError(ValueError):
    pass


def load(paths: Paths, kind: type[_S]) -> _S:
    return recover(paths, kind)[0]


def exists(paths: Paths, kind: type[_Versioned]) -> bool:
    return os.path.exists(f"{paths.state_dir}/{kind.FILE}")


def recover(paths: Paths, kind: type[_S]) -> tuple[_S, Reason | None]:
    """What is stored, and if that had to come from the copy, why."""
    path = f"{paths.state_dir}/{kind.FILE}"
    try:
        return _read(path, kind), None
    except (FileNotFoundError, NotADirectoryError):
        return kind(), None
    except _OtherFormatError as error:  # that release may not have kept the copy in step
        raise Refused(reasons.unreadable_state(path, error)) from error
    except UNREADABLE as error:
        with suppress(*UNREADABLE):
            return _read(path + _COPY, kind), reasons.damaged_state(path, path + _COPY, error)
        raise Refused(reasons.unreadable_state(path, error)) from error


def _read(path: str, kind: type[_S]) -> _S:
    return decode(files.read_all(path), kind)


def decode(data: bytes, kind: type[_T]) -> _T:
    if (version := msgspec.json.decode(data, type=Header).version) != VERSION:
        raise _OtherFormatError(f"it has format {version}, and this release reads {VERSION}")
    return msgspec.json.decode(data, type=kind)


def save(paths: Paths, state: _Versioned) -> None:
    _, damage = recover(paths, type(state))  # refuses if that would overwrite all that is left
    path = f"{paths.state_dir}/{state.FILE}"
    data = msgspec.json.format(msgspec.json.encode(state)) + b"\n"
    try:
        files.replace(path + _COPY, data, durable=True)
        if not damage:
            files.replace(path, data, durable=True)
    except OSError as error:
        raise Refused(reasons.unwritable(path, error.strerror)) from error


def why_unwritable(paths: Paths) -> Reason | None:
    """Tried, so that it is known before a pod has to wait for it."""
    probe = f"{paths.state_dir}/.probe"
    try:
        files.replace(probe, b"\n")
        files.remove(probe)
    except OSError as error:
        return reasons.unwritable(paths.state_dir, error.strerror)
    return None


@contextmanager
def editing(paths: Paths, kind: type[_S]) -> Iterator[_S]:
    """Load under a lock, so that two commands cannot lose each other's change."""
    path = f"{paths.state_dir}/{kind.FILE}.lock"
    try:
        os.makedirs(paths.state_dir, exist_ok=True)
        lock = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise Refused(reasons.unwritable(paths.state_dir, error.strerror)) from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stored, damage = recover(paths, kind)
        if damage:
            raise Refused(damage)  # `serve` has to go on; a person can mend it first
        yield stored
    finally:
        os.close(lock)
