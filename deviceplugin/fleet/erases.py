"""Waits for the erases that `kubectl vfio release --erase --wait` has ordered on one node."""

import asyncio
import shlex
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.state.history import Entry
from deviceplugin.fleet import asking, questions
from deviceplugin.fleet.questions import NodeHistory
from deviceplugin.fleet.reported import Described
from deviceplugin.fleet.requests import HistoryQuestion
from deviceplugin.fleet.targets import Target
from deviceplugin.kube.client import ApiClient, ClusterError, Json

_POLL_SECONDS = 0.5
_FIRST_NEWS_SECONDS = 3
_NEWS_SECONDS = 60
_ANSWER_SECONDS = 60
"""How long a node may take over the receipts."""


async def outcomes(
    api: ApiClient,
    targets: Sequence[Target],
    request: str,
    deadline: float,
    tell: Callable[[str, str], None],
) -> list[Entry | Reason]:
    """Waits for one node's erases, and returns each drive's entry with its receipt, or why not.

    `request` is the ID under which they were ordered. `deadline` is a time of the monotonic clock.
    `tell` is called now and then with the node's name, and with how its erases stand.
    """
    node = targets[0].node
    tell_at = time.monotonic() + _FIRST_NEWS_SECONDS
    while True:
        status = await _status_while_reachable(api, node, deadline)
        at_work = _at_work(status, targets)
        if at_work and time.monotonic() > tell_at:
            first = next(iter(at_work.values()))
            tell(node, f"{len(at_work)} of {len(targets)} erases have yet to end. {first}")
            tell_at = time.monotonic() + _NEWS_SECONDS

        is_late = time.monotonic() >= deadline
        if is_late or not at_work:
            question = HistoryQuestion(expires=0, request=request)
            answer = await questions.history_of(api, node, question, _ANSWER_SECONDS)
            found = [_receipt_of(target, answer) for target in targets]
            # A report that is cut to size may leave out a drive that is still being erased.
            unseen = [t for t, entry in zip(targets, found, strict=True) if not entry]
            if is_late or not _may_omit(status, unseen):
                return [
                    entry or _why_no_receipt(target, at_work.get(target.key), answer)
                    for target, entry in zip(targets, found, strict=True)
                ]
        await asyncio.sleep(_POLL_SECONDS)


async def _status_while_reachable(api: ApiClient, node: str, deadline: float) -> Json:
    """The node's report. An erase can take hours, so an API server that restarts is waited for."""
    while time.monotonic() < deadline:
        try:
            return await asking.read_status(api, node)
        except ClusterError as error:
            if error.status and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
        await asyncio.sleep(_POLL_SECONDS)
    return await asking.read_status(api, node)


def _shown(status: Json, target: Target) -> Described | None:
    """The target as the report has it now. A reboot may have given it another address."""
    reported: list[Described] = [*(status.get("devices") or ()), *(status.get("records") or ())]
    serial = target.described["serial"]
    with_serial = [each for each in reported if each.get("id") and each.get("serial") == serial]
    in_place = [each for each in reported if each.get("id") == target.key]
    return next(iter(with_serial if len(with_serial) == 1 else in_place), None)


def _at_work(status: Json, targets: Sequence[Target]) -> dict[str, str]:
    """How each erase stands that has yet to end, by its target's key."""
    found = {}
    for target in targets:
        shown = _shown(status, target) or {}
        # After a reboot the erase goes on, but only once the drive's serial has been read.
        if shown.get("dataState") == DataState.ERASING or shown.get("cause") == Cause.UNIDENTIFIED:
            said = [shown.get("reason", "it is being erased"), *shown.get("otherReasons", ())]
            found[target.key] = "; also, ".join(said)
    return found


def _may_omit(status: Json, targets: Sequence[Target]) -> bool:
    return bool(status.get("omitted")) and not all(_shown(status, each) for each in targets)


def _receipt_of(target: Target, answer: NodeHistory) -> Entry | None:
    """The latest entry of the target's erase.

    Two drives can have one serial, and a reboot can change an address. A drive's place in the node
    tells in both cases.
    """
    serial, place = target.described["serial"], target.described["path"] or target.key
    for entry in reversed(answer.past.entries):
        if (entry.identity.serial, entry.identity.place) == (serial, place):
            return entry
    return None


def _why_no_receipt(target: Target, progress: str | None, answer: NodeHistory) -> Reason:
    serial = target.described["serial"]
    name = f"{target.key} ({serial}) on {target.node}"
    look_later = f"`kubectl vfio history --serial {shlex.quote(serial)}`"
    if progress:
        problem = f"the erase of {name} has not ended in time"
        remedy = f"it goes on, and {look_later} will have its receipt"
    else:
        problem = f"there is no receipt for {name}: {answer.error or 'its erase was called off'}"
        remedy = f"take its data to be still there, unless {look_later} shows an erase"
    return Reason(Cause.FAILED_ERASE, problem, remedy)
