"""`assign --try`: a card goes through each of its uses, and ends as it began."""

import re
import signal

import pytest

from tests import ondemand
from tests.ondemand import (
    GPU,
    L40S,
    NIC,
    PAIR,
    SMALL,
    VF,
    WHOLE,
    cards,
    change,
    declare,
    nic_resources,
    offers,
    refusal,
)
from tests.remedies.pci import succeed
from tests.support import (
    flat,
    resource,
    start,
)


@pytest.mark.parametrize("before", [None, VF, WHOLE])
@pytest.mark.parametrize("is_watching", [False, True], ids=["alone", "beside prepare --watch"])
def test_a_trial_counts_each_use_and_leaves_the_card_as_it_was(
    rig, host, stepped, nic, watch, before, is_watching
):
    if before:
        change(rig, NIC, before)
    start(rig, SMALL)
    if is_watching:
        watch()
    was = host.driver(NIC), stepped.vfs(NIC), offers(rig), cards(rig)[NIC]["assignedBy"]

    result = rig.run("assign", NIC, "--try")
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^ *(.+?) +(\d+) +[\d.]+ s +[\d.]+ s$", result.stdout, re.MULTILINE)
    assert rows == [
        ("the whole card", "1"),
        ("4 VFs", "4"),
        ("2 VFs", "2"),
        ("mdevs of mtty-1", "4"),
        ("mdevs of mtty-2", "2"),
    ]
    assert (host.driver(NIC), stepped.vfs(NIC), offers(rig), cards(rig)[NIC]["assignedBy"]) == was
    assert [each["devices"] for each in ondemand.status(rig)["trials"]] == [1, 4, 2, 4, 2]
    ever_listed = [device for each in rig.plugin(SMALL).lists for device in each.devices]
    assert {device.health for device in ever_listed} <= {"Unhealthy"}


def test_a_trial_changes_no_other_card(rig, host, stepped, nic):
    host.add(L40S, group=5, driver="nouveau")
    declare(rig, *nic_resources(), resource(GPU, {"address": L40S}, prepare=True))
    succeed(rig, "assign", NIC, "--try")
    assert host.driver(L40S) == "nouveau"


def test_a_trial_goes_on_past_a_use_that_fails(rig, stepped, nic):
    stepped.vf_answers[4] = "Cannot allocate memory"
    result = rig.run("assign", NIC, "--try")
    assert result.returncode == 1 and "Failed: 4 VFs:" in flat(result.stderr)
    failed = [each["use"] for each in ondemand.status(rig)["trials"] if "problem" in each]
    assert (failed, len(ondemand.status(rig)["trials"])) == (["4 VFs"], 5)


def test_prepare_finishes_a_trial_that_was_killed(rig, host, stepped, nic):
    change(rig, NIC, PAIR)
    stepped.end_at = 12, True, signal.SIGKILL
    assert rig.run("assign", NIC, "--try").returncode != 0
    assert (cards(rig)[NIC]["state"], offers(rig)) == ("trying", {})
    succeed(rig, "prepare")
    assert (offers(rig), len(ondemand.status(rig)["trials"])) == ({PAIR: 2}, 5)


def test_a_trial_takes_only_an_idle_card(rig, host, stepped, nic, holders):
    change(rig, NIC, WHOLE)
    holders.hold(host.node(3))
    assert "PID" in refusal(rig, NIC, "--try")
    assert offers(rig) == {} and cards(rig)[NIC]["state"] == "ready"
