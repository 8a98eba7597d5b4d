"""What a hold withholds, and what it is shown with."""

import pytest

from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.state.devicenotes import NO_NOTES, DeviceNotes, with_holds
from deviceplugin.core.state.usage import Usage
from deviceplugin.look.facts import state_with
from tests.decisions.hosts import AUDIO, GPU, HOST, PF, SOLO, VF, config, process

CAUSES = {HoldKind.QUARANTINE: "quarantined", HoldKind.FAULT: "fault", HoldKind.CHANGE: "draining"}


def state(*holds, **usage):
    return state_with(HOST, config(), Usage(notes=with_holds({}, holds), **usage))


def causes(now):
    return {i: reason.cause for i, reason in now.withheld.items()}


@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize(
    ("on", "withheld"), [(SOLO, [SOLO]), (AUDIO, [GPU, AUDIO]), (PF, [VF]), (VF, [VF])]
)
def test_a_hold_covers_the_unit_and_what_is_made_of_it(kind, on, withheld):
    now = state(hold := Hold(kind, on, "why", "someone"))
    assert causes(now) == dict.fromkeys(withheld, CAUSES[kind])
    assert {s.device.id: s.holds for s in now.offered() if s.holds} == dict.fromkeys(
        withheld, (hold,)
    )


def test_a_change_is_named_only_where_nothing_else_stands_in_the_way():
    change, quarantine = (Hold(k, SOLO, "why") for k in (HoldKind.CHANGE, HoldKind.QUARANTINE))
    assert causes(state(change, quarantine)) == {SOLO: "quarantined"}
    assert causes(state(change, processes={SOLO: (process(),)})) == {SOLO: "held"}
    assert causes(state(change, rival_offers={SOLO: "b.io/y"})) == {SOLO: "other-plugin"}


def test_a_hold_is_added_to_what_else_is_known():
    first, second = Hold(HoldKind.FAULT, GPU, "one"), Hold(HoldKind.FAULT, GPU, "two")
    before = {GPU: DeviceNotes((first,), cleared=5), SOLO: NO_NOTES}
    assert with_holds(before, [second]) == {**before, GPU: DeviceNotes((first, second), cleared=5)}
