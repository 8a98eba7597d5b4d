"""Every record that orders, rounds and reboots can bring about, and what has to hold of each."""

import itertools

import pytest
from msgspec.structs import replace

from deviceplugin.core.assignments import progress
from deviceplugin.core.assignments.progress import CardProgress
from deviceplugin.core.assignments.records import (
    AssignedBy,
    CardAssignment,
    CardChoice,
    ChangeFailure,
    RecentChoice,
    Stage,
    TrialUse,
    Tried,
)
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import EMPTY, HOST, UNASSIGNED

A, B = "a.io/a", "a.io/b"
NEW = CardAssignment("card", Identity("card"))
BROKEN = Reason(Cause.NOT_BOUND, "it broke", "mend it")
REACHED = CardProgress(is_reached=True, devices=3)
FAILED = CardProgress(failure=BROKEN)
HELD = CardProgress(is_held=True)
WITH_DATA = CardProgress(has_retained_data=True)
FINDINGS = REACHED, FAILED, HELD, WITH_DATA, CardProgress(is_undeclared=True), CardProgress()
USES = [TrialUse(name, Tried("model", name)) for name in (A, B)]


def assign(record, resource, assigned_by=AssignedBy.PERSON, has_data=False):
    return progress.assigned(record, CardChoice(resource, assigned_by), has_data)


def after(record, *findings):
    for found in findings:
        record = progress.advanced(record, found, now=0)
    return record


def crashed(record):
    return progress.after_reboot(replace(record, writing_in="old boot"), "new boot", now=0)


def successors(record):
    for resource, assigned_by, has_data in itertools.product(
        (A, B, HOST), AssignedBy, (False, True)
    ):
        yield assign(record, resource, assigned_by, has_data)
    yield progress.cleared(record)
    if not record.is_on_its_way:
        yield progress.with_trial(record, USES, now=0)
    yield crashed(record)
    yield from (after(record, found) for found in FINDINGS)


@pytest.fixture(scope="module")
def records():
    """All that can be reached, less what only counts or keeps the past."""
    found, waiting = {NEW}, [NEW]
    while waiting:
        for record in successors(waiting.pop()):
            record = replace(record, version=0, recent=(), tried=())
            if record not in found:
                found.add(record)
                waiting.append(record)
    assert {record.stage for record in found} == set(Stage)
    return found


def test_a_new_goal_always_has_a_new_version(records):
    for record in records:
        for successor in successors(record):
            assert successor.goal == record.goal or successor.version > record.version


@pytest.mark.parametrize("findings", [*itertools.product(FINDINGS, repeat=2)])
def test_no_card_changes_for_ever_whatever_its_hardware_does(records, findings):
    """Only data that comes and goes by turns could do that, and it takes a person to release it."""
    if WITH_DATA in findings and len(set(findings)) > 1:
        findings = [replace(found, has_retained_data=True) for found in findings]
    for record in records:
        settled = after(record, *findings * 7)
        assert after(settled, *findings).version == settled.version


def test_a_sound_card_ends_as_its_last_choice_says(records):
    for record in records:
        settled = after(record, *[REACHED] * 7)
        assert (settled.stage, settled.goal) == (Stage.DONE, record.choice.resource)


def test_only_an_order_takes_a_card_from_the_host(records):
    for record in records:
        if record.choice.resource == HOST:
            later = [crashed(record), *(after(record, found) for found in FINDINGS)]
            assert {each.choice for each in later} == {record.choice}
            assert record.trial or record.goal == HOST


def test_a_change_that_was_under_way_in_a_crash_is_never_taken_up_again(records):
    for record in records:
        if record.stage in (Stage.CHANGING, Stage.TRYING) and record.goal != HOST:
            later = crashed(record)
            assert (later.stage, later.trial, later.failure.by_reboot) == (
                Stage.RETURNING,
                None,
                True,
            )
        assert progress.after_reboot(record, "new boot", now=0) == record


def test_a_failed_change_goes_back_to_the_last_use_that_the_card_had_reached():
    serving = after(assign(NEW, A, AssignedBy.CONTROLLER), REACHED)
    returning = after(assign(after(assign(serving, HOST), HELD), B), FAILED)
    assert (returning.choice, returning.failure.resource) == (serving.choice, B)
    assert after(returning, FAILED).is_stuck and not after(returning, HELD).is_stuck
    back = after(returning, FAILED, REACHED)
    assert (back.stage, back.open_failure.problem) == (Stage.DONE, "it broke")
    assert not assign(back, B).open_failure and assign(back, B).failure


def test_a_pod_that_gets_in_calls_off_the_controllers_choice_and_not_a_persons():
    serving = after(assign(NEW, A), REACHED)
    called_off = after(assign(serving, B, AssignedBy.CONTROLLER), HELD)
    assert (called_off.choice, called_off.failure) == (serving.choice, None)
    assert called_off.stage is Stage.RETURNING
    assert after(assign(serving, B), HELD).goal == B


def test_an_unassigned_card_goes_back_by_way_of_the_host():
    returning = after(assign(NEW, A), FAILED)
    assert (returning.goal, after(returning, REACHED).goal) == (HOST, UNASSIGNED)


def test_data_that_appears_under_a_change_gives_the_card_back_to_its_owner_until_released():
    deferred = after(assign(after(assign(NEW, A), REACHED), B), HELD, WITH_DATA)
    assert [deferred.goal, after(deferred, WITH_DATA).goal, after(deferred, HELD).goal] == [A, A, B]
    assert progress.cleared(deferred).choice == CardChoice(A)


def test_a_trial_empties_the_card_around_each_use_and_stores_only_what_it_has_finished():
    record, goals = progress.with_trial(after(assign(NEW, B), REACHED), USES, 0), []
    while record.is_on_its_way:
        goals.append((record.goal, len(record.tried)))
        record = after(record, REACHED)
    assert goals == [(EMPTY, 0), (A, 0), (EMPTY, 0), (B, 1), (EMPTY, 1), (B, 2)]
    assert record.tried == (Tried("model", A, devices=3), Tried("model", B, devices=3))


@pytest.mark.parametrize(
    ("findings", "results"),
    [
        ([REACHED, FAILED, *[REACHED] * 4], {A: "it broke", B: ""}),
        ([REACHED, REACHED, FAILED, REACHED], {A: "it broke"}),
        ([FAILED, REACHED], {}),
        ([REACHED, REACHED, HELD, REACHED], {}),
        ([REACHED, REACHED, WITH_DATA, REACHED], {}),
    ],
    ids=["on the way in", "on the way out", "before the first use", "a pod gets in", "data"],
)
def test_a_use_counts_as_tried_only_if_the_card_has_also_left_it(findings, results):
    record = after(progress.with_trial(NEW, USES, 0), *findings)
    assert {each.use: each.problem for each in record.tried} == results
    assert (record.stage, record.goal) == (Stage.DONE, UNASSIGNED)


def test_a_use_that_one_trial_has_to_skip_keeps_its_earlier_result():
    tried = after(progress.with_trial(NEW, USES, 0), *[REACHED] * 6)
    skipped = TrialUse(A, Tried("model", A, problem="it is in use", skipped=True))
    again = progress.with_trial(tried, [skipped, USES[1]], 0)
    assert set(again.tried) == {*tried.tried, skipped.result}
    assert after(progress.with_trial(again, USES, 0), *[REACHED] * 6).tried == tried.tried


def test_a_card_keeps_only_the_controllers_latest_choices():
    record = NEW
    for moment in range(progress.MAX_RECENT + 1):
        choice = CardChoice(A, AssignedBy.CONTROLLER, since=moment, pod="pod", request="id")
        record = assign(progress.assigned(record, choice, False), B)
    latest = range(1, progress.MAX_RECENT + 1)
    assert record.recent == tuple(RecentChoice(moment, "pod", "id") for moment in latest)


def test_an_order_ends_any_trial_and_has_the_next_version(records):
    for record in records:
        for ordered in assign(record, A), progress.cleared(record):
            assert (ordered.trial, ordered.version) == (None, record.version + 1)


def test_the_mark_of_a_write_lasts_only_until_the_round_or_the_boot_has_ended(records):
    for record in records:
        marked = replace(record, writing_in="old boot")
        later = [crashed(record), *(after(marked, found) for found in FINDINGS)]
        assert {each.writing_in for each in later} == {""}


@pytest.mark.parametrize(("earlier", "chosen"), [*itertools.product((A, B, HOST), repeat=2)])
def test_data_puts_off_only_a_change_from_one_resource_to_another(earlier, chosen):
    record = assign(after(assign(NEW, earlier), REACHED), chosen, has_data=True)
    assert record.stage is (Stage.DEFERRED if {earlier, chosen} == {A, B} else Stage.CHANGING)
    assert after(record, HELD).stage is Stage.CHANGING


def test_a_card_that_is_cleared_goes_on_to_where_it_was_going():
    chosen = progress.assigned(NEW, CardChoice(A, AssignedBy.PERSON, "somebody", since=5), False)
    serving = after(chosen, REACHED)
    for record, stage in (
        (chosen, Stage.CHANGING),
        (serving, Stage.DONE),
        (assign(serving, B, has_data=True), Stage.DONE),
        (progress.with_trial(serving, USES, 0), Stage.RETURNING),
    ):
        cleared = progress.cleared(record)
        assert (cleared.choice, cleared.stage) == (CardChoice(A, since=5), stage)
    assert progress.cleared(assign(serving, HOST)).goal == UNASSIGNED


def test_a_card_whose_resource_is_gone_is_no_longer_on_its_way(records):
    for record in records:
        if record.is_on_its_way and not record.trial:
            assert after(record, CardProgress(is_undeclared=True)).stage is Stage.DONE


def test_a_failure_has_its_time_and_its_reason():
    """The controller weighs a failure against the trials by those times."""
    failed = progress.advanced(assign(NEW, A), FAILED, now=7)
    assert failed.failure == ChangeFailure(7, A, "it broke", "mend it")

    trying = progress.with_trial(NEW, USES, now=0)
    entering, leaving = after(trying, REACHED), after(trying, REACHED, REACHED)
    result = Tried("model", A, at=7, problem="it broke", remedy="mend it")
    assert progress.advanced(entering, FAILED, now=7).tried == (result,)
    stuck_inside = progress.advanced(leaving, FAILED, now=7)
    assert (stuck_inside.tried, stuck_inside.failure.at) == ((replace(result, devices=3),), 7)

    rebooted = progress.after_reboot(replace(entering, writing_in="old boot"), "new boot", now=7)
    assert (rebooted.failure.at, rebooted.tried[0].at) == (7, 7)
    assert "while card was being changed" in rebooted.failure.problem


def test_a_trial_times_each_way_and_waits_through_a_round_that_finds_nothing():
    record = progress.with_trial(NEW, USES[:1], now=100)
    for moment, found in (101, REACHED), (102, CardProgress()), (103.26, REACHED), (110, REACHED):
        record = progress.advanced(record, found, moment)
    assert record.tried == (Tried("model", A, at=110, devices=3, seconds_in=2.3, seconds_out=6.7),)
