"""`unit: function`: a card comes in parts, and still has one owner."""

import pytest

from deviceplugin.sim.rig import until
from tests.support import (
    GPUS,
    admit,
    background,
    config,
    health_becomes,
    logged,
    nodes,
    refusal,
    resource,
    run_pod,
    start,
)

AUDIO = "a.io/audio"
CARDS = [f"0000:0{n}:00." for n in range(1, 5)]
GPU, SOUND = [card + "0" for card in CARDS], [card + "1" for card in CARDS]


@pytest.fixture
def cards(rig, host):
    for group, card in enumerate(CARDS):
        host.add(card + "0", group=group)
        host.add(card + "1", "10de:1aef", group=group)
    rig.configure(
        config(
            resource(GPUS, {"id": "10de:2236"}, unit="function"),
            resource(AUDIO, {"id": "10de:1aef"}, unit="function"),
        )
    )
    return start(rig), rig.plugin(AUDIO)


def test_a_pods_functions_are_steered_to_one_card_in_either_order(cards):
    gpus, audio = cards
    gpus.allocate([GPU[2]])
    assert audio.prefer(1, SOUND) == [SOUND[2]]
    audio.allocate([SOUND[2]])
    audio.allocate([SOUND[3]])
    assert gpus.prefer(1, [GPU[0], GPU[1], GPU[3]]) == [GPU[3]]


def test_the_rest_of_a_card_is_unhealthy_only_after_the_gate(rig, host, cards):
    gpus, audio = cards
    admit(rig, "whole", {GPUS: [GPU[0]], AUDIO: [SOUND[0]]})
    admit(rig, "half", {GPUS: [GPU[1]]})
    gpus.pre_start([GPU[0]])
    audio.pre_start([SOUND[0]])
    assert len(audio.lists) == 1
    gpus.pre_start([GPU[1]])
    health_becomes(rig, AUDIO, {function: function != SOUND[1] for function in SOUND})
    host.end_pod("half")
    health_becomes(rig, AUDIO, dict.fromkeys(SOUND, True))
    assert len(gpus.lists) == 1


def test_of_two_pods_that_split_a_card_the_second_never_starts(rig, cards):
    _, audio = cards
    run_pod(rig, "first", {GPUS: [GPU[0]]})
    until(lambda: not audio.health[SOUND[0]])
    admit(rig, "second", {AUDIO: [SOUND[0]]})
    assert "name-of-first" in refusal(audio.pre_start, [SOUND[0]], 2)
    rig.kill()
    rig.serve()
    rig.plugin(GPUS).pre_start([GPU[0]])
    assert "name-of-first" in refusal(rig.plugin(AUDIO).pre_start, [SOUND[0]], 2)


def test_crossed_functions_do_not_deadlock(rig, host, cards):
    gpus, audio = cards
    admit(rig, "one", {GPUS: [GPU[0]], AUDIO: [SOUND[1]]})
    admit(rig, "two", {GPUS: [GPU[1]], AUDIO: [SOUND[0]]})
    gpus.pre_start([GPU[1]])
    call = background(gpus.pre_start, [GPU[0]])
    logged(rig, "name-of-one waits")
    audio.pre_start([SOUND[0]])
    host.end_pod("two")
    call.result()


def test_four_switches_of_one_group_are_four_ids_with_one_node(rig, host):
    switches = [host.add(f"0{n}:00.0", "10de:22a3", group=114) for n in range(1, 5)]
    rig.configure(config(resource("a.io/switch", {"id": "10de:22a3"}, unit="function")))
    plugin = start(rig, "a.io/switch")
    assert plugin.health == dict.fromkeys(switches, True)
    assert nodes(plugin.allocate(switches)[0]) == ["/dev/vfio/vfio", "/dev/vfio/114"]
    run_pod(rig, "first", {"a.io/switch": switches[:2]})
    admit(rig, "second", {"a.io/switch": switches[2:]})
    assert "name-of-first" in refusal(plugin.pre_start, switches[2:], 2)


def test_a_groups_name_does_not_move_while_a_pod_has_it(rig, host):
    host.add(GPU[0], group=1, driver=None)
    host.add(SOUND[0], group=1)
    start(rig)
    run_pod(rig, "pod", {GPUS: [SOUND[0]]})
    host.bind(GPU[0], "vfio-pci")
    host.add(GPU[1], group=2)
    health_becomes(rig, GPUS, {SOUND[0]: True, GPU[1]: True})
    host.end_pod("pod")
    health_becomes(rig, GPUS, {GPU[0]: True, GPU[1]: True})
