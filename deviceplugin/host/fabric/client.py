"""Asks Fabric Manager for its partitions, and has it activate or deactivate one.

Each call runs `child.py` anew, with a time limit. So a library that crashes or hangs costs one
call, and a Fabric Manager that has restarted needs no reconnecting.
"""

import signal
import subprocess
import sys
from contextlib import suppress
from enum import IntEnum, StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.fabric import fabricreasons
from deviceplugin.core.fabric.board import ListedPartition
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.selection.resources import Fabric
from deviceplugin.host.io.failures import Shortage

LIST_SECONDS = 4
CHANGE_SECONDS = 20
"""Links take seconds to train. The gate has 25 seconds in all."""
_CHILD = Path(__file__).with_name("child.py")


class Verb(StrEnum):
    ACTIVATE = "activate"
    DEACTIVATE = "deactivate"


class _FmReturn(IntEnum):
    """The values of `fmReturn_t` that mean something to us."""

    SUCCESS = 0
    NOT_SUPPORTED = -3
    UNINITIALIZED = -4
    IN_USE = -7
    NOT_CONFIGURED = -8
    CONNECTION_NOT_VALID = -9
    NVLINK_ERROR = -10


class _Outcome(Struct, frozen=True, rename="camel"):
    """What the child prints."""

    load_error: str | None = None
    result: int = _FmReturn.SUCCESS
    """The result of connecting, or if that has worked, of listing."""
    change_result: int = _FmReturn.SUCCESS
    partitions: tuple[ListedPartition, ...] = ()


class Answer(Struct, frozen=True):
    """Fabric Manager's list, from after the change if there was one."""

    listed: tuple[ListedPartition, ...]
    why_unchanged: str | None = None
    """Why the partition is not as it was to be. None if it is."""


def list_partitions(fabric: Fabric, root: str) -> Answer:
    """Raises Refused if there is no list. `root` is where the node's paths begin, from here."""
    return Answer(_call(fabric, root, LIST_SECONDS).partitions)


def change(fabric: Fabric, root: str, verb: Verb, partition: int) -> Answer:
    """Raises Refused if there is no list afterwards. The change may then have been made or not."""
    outcome = _call(fabric, root, CHANGE_SECONDS, verb, str(partition))
    return Answer(outcome.partitions, _why_unchanged(outcome, verb, partition))


def _why_unchanged(outcome: _Outcome, verb: Verb, partition: int) -> str | None:
    """A change counts only if both its result and the list afterwards say so."""
    result = outcome.change_result
    was_inactive = verb is Verb.DEACTIVATE and result == _FmReturn.UNINITIALIZED
    if result == _FmReturn.IN_USE:
        return "it says that the partition, or one of its GPUs, is in use"
    if result == _FmReturn.NVLINK_ERROR:
        return "a link has failed to train"
    if result != _FmReturn.SUCCESS and not was_inactive:
        return f"it has answered with the error {result}"
    is_active = any(each.id == partition and each.is_active for each in outcome.partitions)
    if is_active != (verb is Verb.ACTIVATE):
        return "it has reported success, but its list says otherwise"
    return None


def _call(fabric: Fabric, root: str, seconds: int, *change: str) -> _Outcome:
    paths = (root.rstrip("/") + path for path in (fabric.library, fabric.socket))
    command = [sys.executable, "-I", "-S", str(_CHILD), str(seconds), *paths, *change]
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise Shortage(f"cannot ask Fabric Manager just now ({error.strerror})") from error
    if ended.returncode == -signal.SIGALRM:
        raise Refused(fabricreasons.misbehaves(f"has not answered in {seconds} s"))
    try:
        outcome = msgspec.json.decode(ended.stdout, type=_Outcome)
    except msgspec.DecodeError:
        crashed = f"has crashed (status {ended.returncode})"
        raise Refused(fabricreasons.misbehaves(crashed)) from None
    if reason := _why_no_list(outcome, fabric):
        raise Refused(reason)
    return replace(outcome, partitions=tuple(map(_with_our_spelling, outcome.partitions)))


def _why_no_list(outcome: _Outcome, fabric: Fabric) -> Reason | None:
    if outcome.load_error is not None:
        return fabricreasons.no_library(fabric, outcome.load_error)
    match outcome.result:
        case _FmReturn.SUCCESS:
            return None
        case _FmReturn.CONNECTION_NOT_VALID:
            return fabricreasons.not_listening(fabric)
        case _FmReturn.NOT_SUPPORTED:
            return fabricreasons.wrong_mode()
        case _FmReturn.NOT_CONFIGURED:
            return fabricreasons.still_starting()
    return fabricreasons.misbehaves(f"has answered with the error {outcome.result}")


def _with_our_spelling(partition: ListedPartition) -> ListedPartition:
    return replace(partition, addresses=tuple(map(_address, partition.addresses)))


def _address(as_listed: str | None) -> str | None:
    """An address such as `00000000:1B:00.0` as sysfs spells it. Newer boards give none."""
    with suppress(ValueError):
        return names.parse_address(as_listed or "")
    return None
