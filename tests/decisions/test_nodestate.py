import pytest

from deviceplugin.core.devices.faults import Fault, FaultKind
from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Evidence, Process, holders_among
from deviceplugin.core.selection.resources import Api, Guard
from deviceplugin.core.state.devicenotes import with_holds
from deviceplugin.core.state.usage import Usage
from deviceplugin.look.facts import state_with
from tests.decisions.hosts import (
    AUDIO,
    GPU,
    HOST,
    NAME,
    PF,
    SOLO,
    VF,
    claim,
    config,
    owner,
    process,
)

FAULT = Fault(FaultKind.FATAL_ERROR, "boot", 1.0)
UNREADABLE = process(evidence=Evidence.UNREADABLE)
BY_CLAIM = owner("pod", SOLO, claim=claim("c", SOLO))
CARD = GPU, AUDIO


def on_hold(*holds, **usage):
    return Usage(notes=with_holds({}, holds), **usage)


WITHHELD = {
    "nothing": (Usage(), {}, {}),
    "a quarantined companion": (
        on_hold(Hold(HoldKind.QUARANTINE, AUDIO, "hum")),
        {},
        dict.fromkeys(CARD, "quarantined"),
    ),
    "a companion's fault": (on_hold(FAULT.hold(AUDIO)), {}, dict.fromkeys(CARD, "fault")),
    "another plugin's offer": (
        Usage(rival_offers={GPU: "b.io/y"}),
        {},
        dict.fromkeys(CARD, "other-plugin"),
    ),
    "another plugin's grant": (
        Usage(rival_grants={GPU: "b.io/y"}),
        {},
        dict.fromkeys(CARD, "owned"),
    ),
    "a quarantined PF": (on_hold(Hold(HoldKind.QUARANTINE, PF, "hot")), {}, {VF: "quarantined"}),
    "a PF's fault": (on_hold(FAULT.hold(PF)), {}, {VF: "fault"}),
    "a PF's host process": (Usage(processes={PF: (process(),)}), {}, {VF: "held"}),
    "an earlier plugin's ID": (
        Usage((owner("pod", SOLO, aliases={SOLO: "2"}),)),
        {},
        {SOLO: "owned"},
    ),
    "its own pod": (Usage((owner("pod", SOLO),)), {}, {}),
    "the rest of a pod's card": (Usage((owner("pod", GPU),)), {}, {AUDIO: "owned"}),
    "a function that has joined its group since": (
        Usage((Owner("pod", {GPU: NAME}, (GPU,)),)),
        {},
        {AUDIO: "owned"},
    ),
    "unless kubelet has given that away": (
        Usage((owner("pod", GPU),), given={AUDIO: NAME}),
        {},
        {},
    ),
    "a pod under another name": (
        Usage((owner("pod", SOLO, under="a.io/old"),)),
        {},
        {SOLO: "owned"},
    ),
    "the owner of the PF": (Usage((owner("pod", PF),)), {}, {VF: "owned"}),
    "a claim, on its own API": (Usage((BY_CLAIM,)), {"api": Api.DRA}, {}),
    "a claim, on the other": (Usage((BY_CLAIM,)), {}, {SOLO: "owned"}),
    "a plain pod, under DRA": (Usage((owner("pod", SOLO),)), {"api": Api.DRA}, {SOLO: "owned"}),
    "a host process": (Usage(processes={SOLO: (process(),)}), {}, {SOLO: "held"}),
    "our eraser, just done": (Usage(processes={SOLO: (Process(7, 1, "vfio-device-plu"),)}), {}, {}),
    "not without a guard": (
        Usage(processes={SOLO: (process(),)}),
        {"guard": Guard.OFF},
        {},
    ),
    "a pod's process": (Usage(processes={SOLO: (process("pod"),)}), {}, {}),
    "an unreadable process": (Usage(processes={SOLO: (UNREADABLE,)}), {}, {SOLO: "held"}),
    "not beside an owner": (Usage((owner("pod", SOLO),), {SOLO: (UNREADABLE,)}), {}, {}),
}


@pytest.mark.parametrize("case", WITHHELD)
def test_what_withholds_a_device(case):
    usage, settings, causes = WITHHELD[case]
    withheld = state_with(HOST, config(**settings), usage).withheld
    assert {i: reason.cause for i, reason in withheld.items()} == causes


def test_each_member_of_a_group_shows_its_owner():
    state = state_with(HOST, config(), Usage((owner("pod", GPU),), {SOLO: (process("other"),)}))
    assert {i: state.status(device).state for i, device in HOST.devices.items()} == {
        GPU: "owned",
        AUDIO: "owned",
        SOLO: "held",
        PF: "withheld",
        VF: "free",
    }


OPENER, CANDIDATE = process(), process(evidence=Evidence.DEVICE)


@pytest.mark.parametrize(
    ("openers", "candidates", "enabled", "held"),
    [
        ([OPENER], [], False, [OPENER]),
        ([OPENER], [CANDIDATE], True, [OPENER]),
        ([], [CANDIDATE], True, [CANDIDATE]),
        ([], [UNREADABLE, CANDIDATE], True, [CANDIDATE, UNREADABLE]),
        ([], [CANDIDATE], False, []),
        ([], [], True, []),
    ],
)
def test_a_device_descriptor_holds_where_the_device_is_enabled(openers, candidates, enabled, held):
    assert holders_among(openers, candidates, enabled) == tuple(held)
