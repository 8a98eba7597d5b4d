"""How a card's record moves on: by an order, and by what a round of `prepare` has found.

An order only changes the record. `prepare` then works towards the record's `goal`, and after each
round it calls `advanced`. All is stored, so any process may be killed, and the next goes on.

    assigned ---> CHANGING ---- reached ---------------------------> DONE
                   |    ^  \\                                          ^
       retained data    |   `-- failed ---> RETURNING --- reached ----|
                   v    |                     ^   |                   |
                  DEFERRED                    |   failed              |
                                              |   v                   |
    with_trial --> TRYING --- no use is left -'  STUCK --- reached ---'

- A change that fails gives the card its earlier choice back. A card for the host never goes back,
  since it must stay out of passthrough whatever happens.
- The controller takes only idle cards. If a pod has got in all the same, its choice is called off,
  so that the card's other devices are not kept from pods until that one ends.
- A change during which the node has gone down counts as failed, since it may have crashed the
  node, and would do so after each boot.
- A card that is DONE stays so. If it is later undone, as by a reboot, `prepare` keeps trying to
  make it again, as it does with any declared device.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.records import (
    AssignedBy,
    CardAssignment,
    CardChoice,
    ChangeFailure,
    RecentChoice,
    Stage,
    Trial,
    TrialUse,
    Tried,
    is_resource,
)
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import HOST

MAX_RECENT = 12
"""How many of the controller's choices a card keeps. It also makes no more in an hour."""


class CardProgress(Struct, frozen=True):
    """What a round of `prepare` has found of a card, on its way to the record's goal."""

    is_reached: bool = False
    devices: int = 0
    """How many devices the card now gives to the goal's resource."""
    failure: Reason | None = None
    """What has gone wrong, or stands in the way and will not end by itself."""
    is_held: bool = False
    """Whether a pod or a process has the card, or a device that is made of it."""
    has_retained_data: bool = False
    is_undeclared: bool = False
    """An edit has taken the goal's resource away from the card."""


def assigned(record: CardAssignment, choice: CardChoice, has_retained_data: bool) -> CardAssignment:
    """The record after a person or the controller has chosen. That ends any trial."""
    has_reached_choice = record.stage not in (Stage.CHANGING, Stage.DEFERRED)
    recent = record.recent
    if choice.assigned_by is AssignedBy.CONTROLLER:
        recent += (RecentChoice(choice.since, choice.pod, choice.request),)
    chosen = replace(
        _dismissed(record),
        choice=choice,
        earlier=record.choice if has_reached_choice else record.earlier,
        trial=None,
        recent=recent[-MAX_RECENT:],
    )
    must_wait = has_retained_data and _can_be_deferred(chosen)
    return _with_new_goal(chosen, Stage.DEFERRED if must_wait else Stage.CHANGING)


def cleared(record: CardAssignment) -> CardAssignment:
    """The record after `assign --clear`. The card keeps what it serves, as nobody's choice."""
    choice = record.earlier if record.stage is Stage.DEFERRED else record.choice
    if choice.resource == HOST:
        return _with_new_goal(replace(_dismissed(record), choice=CardChoice(), trial=None))
    if choice.assigned_by is AssignedBy.PERSON:
        choice = CardChoice(choice.resource, since=choice.since)
    stage = {Stage.DEFERRED: Stage.DONE, Stage.TRYING: Stage.RETURNING}.get(record.stage)
    unchosen = replace(_dismissed(record), choice=choice, trial=None)
    return _with_new_goal(unchosen, stage or record.stage)


def with_trial(record: CardAssignment, uses: Sequence[TrialUse], now: float) -> CardAssignment:
    """The record at the start of a trial. A use that is `skipped` has its result at once."""
    for use in uses:
        if use.result.skipped:
            record = _with_result(record, use.result, now)
    to_do = tuple(use for use in uses if not use.result.skipped)
    return _with_new_goal(replace(_dismissed(record), trial=Trial(to_do, now)), Stage.TRYING)


def after_reboot(record: CardAssignment, boot_id: str, now: float) -> CardAssignment:
    """The record, with a change failed if an earlier boot has ended in the middle of it."""
    if record.writing_in in ("", boot_id):
        return record
    if record.stage not in (Stage.CHANGING, Stage.TRYING) or record.goal == HOST:
        return replace(record, writing_in="")
    reason = assignmentreasons.interrupted(record.card)
    if record.trial:
        record = _with_failed_use(record, record.trial, reason, now)
    return _failed(record, reason, now, by_reboot=True)


def advanced(record: CardAssignment, found: CardProgress, now: float) -> CardAssignment:
    """The record after a round. If its `version` has grown, another round has work to do."""
    record = replace(record, writing_in="")
    if record.trial:
        return _trial_advanced(record, record.trial, found, now)
    match record.stage:
        case Stage.DEFERRED if not found.has_retained_data:
            return _with_new_goal(record, Stage.CHANGING)
        case Stage.CHANGING | Stage.RETURNING | Stage.STUCK if found.is_undeclared:
            return _with_new_goal(record)  # it is left as it is, like any unassigned card
        case Stage.CHANGING if found.is_reached:
            return replace(record, stage=Stage.DONE)
        case Stage.CHANGING if record.goal == HOST:
            return record
        case Stage.CHANGING if found.is_held and record.choice.assigned_by is AssignedBy.CONTROLLER:
            return _with_new_goal(replace(record, choice=record.earlier), Stage.RETURNING)
        case Stage.CHANGING if found.has_retained_data and _can_be_deferred(record):
            return _with_new_goal(record, Stage.DEFERRED)
        case Stage.CHANGING if found.failure:
            return _failed(record, found.failure, now)
        case Stage.RETURNING | Stage.STUCK if found.is_reached:
            # Under a new version, since an unassigned card's goal is no longer the host.
            return _with_new_goal(record)
        case Stage.RETURNING if found.failure:
            return replace(record, stage=Stage.STUCK)
    return record


def _can_be_deferred(record: CardAssignment) -> bool:
    """Whether the data's owner could go on using the card under its earlier resource."""
    earlier, chosen = record.earlier.resource, record.choice.resource
    return is_resource(earlier) and is_resource(chosen) and earlier != chosen


def _failed(
    record: CardAssignment, reason: Reason, now: float, *, by_reboot: bool = False
) -> CardAssignment:
    """The record of a card that has to go back to what it served before."""
    failure = ChangeFailure(now, record.goal, reason.problem, reason.remedy, by_reboot)
    choice = record.choice if record.trial else record.earlier
    failed = replace(record, choice=choice, failure=failure, trial=None)
    return _with_new_goal(failed, Stage.RETURNING)


def _trial_advanced(
    record: CardAssignment, trial: Trial, found: CardProgress, now: float
) -> CardAssignment:
    seconds = round(max(now - trial.since, 0), 1)
    if found.failure and trial.is_entering:
        # The card is emptied as after any use, and the other uses are still worth a try.
        record = _with_failed_use(record, trial, found.failure, now)
        return _in_trial(record, Trial(trial.to_do[1:], now))
    if found.failure:
        return _failed(_with_failed_use(record, trial, found.failure, now), found.failure, now)
    if not found.is_reached:
        # Whatever has come between says nothing of the model, so there is no result.
        is_called_off = found.is_held or found.has_retained_data or found.is_undeclared
        return _trial_ended(record) if is_called_off else record

    if trial.is_entering:
        entered = replace(trial.to_do[0].result, devices=found.devices, seconds_in=seconds)
        return _in_trial(record, Trial(trial.to_do[1:], now, leaving=entered))
    if trial.leaving:
        record = _with_result(record, replace(trial.leaving, seconds_out=seconds), now)
    if not trial.to_do:
        return _trial_ended(record)
    return _in_trial(record, Trial(trial.to_do, now, is_entering=True))


def _in_trial(record: CardAssignment, trial: Trial) -> CardAssignment:
    return _with_new_goal(replace(record, trial=trial), Stage.TRYING)


def _trial_ended(record: CardAssignment) -> CardAssignment:
    return _with_new_goal(replace(record, trial=None), Stage.RETURNING)


def _with_failed_use(
    record: CardAssignment, trial: Trial, reason: Reason, now: float
) -> CardAssignment:
    """The record with a failure for the use that the card was entering or leaving, if any."""
    result = trial.to_do[0].result if trial.is_entering else trial.leaving
    if not result:
        return record
    return _with_result(record, replace(result, problem=reason.problem, remedy=reason.remedy), now)


def _with_result(record: CardAssignment, result: Tried, now: float) -> CardAssignment:
    """The record with this result in place of an earlier one, which a skip does not outweigh."""

    def is_replaced(earlier: Tried) -> bool:
        is_same = (earlier.model, earlier.use) == (result.model, result.use)
        return is_same and (earlier.skipped or not result.skipped)

    others = (earlier for earlier in record.tried if not is_replaced(earlier))
    return replace(record, tried=(*others, replace(result, at=now)))


def _dismissed(record: CardAssignment) -> CardAssignment:
    if not record.failure:
        return record
    return replace(record, failure=replace(record.failure, is_dismissed=True))


def _with_new_goal(record: CardAssignment, stage: Stage = Stage.DONE) -> CardAssignment:
    return replace(record, stage=stage, version=record.version + 1, writing_in="")
