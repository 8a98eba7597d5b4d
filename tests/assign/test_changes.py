"""`assign` and `prepare.onDemand`: a card serves the resource that it is assigned to."""

import itertools
import json
import signal

import pytest

from deviceplugin.sim.rig import until
from tests import ondemand
from tests.ondemand import (
    DEVICES,
    GPU,
    L40S,
    LARGE,
    NIC,
    OTHER_NIC,
    PAIR,
    Q12,
    Q24,
    SMALL,
    VF,
    WHOLE,
    add_nic,
    advertised,
    cards,
    change,
    declare,
    healthy,
    nic_resources,
    offers,
    on_demand,
    refusal,
)
from tests.remedies.pci import MDEV, SRIOV, add_drive, succeed
from tests.support import (
    findings,
    flat,
    logged,
    report,
    resource,
    run_pod,
    start,
)


def end_pod(rig, uid):
    rig.host.end_pod(uid)
    rig.kubelet.delete(uid)


def every_change(names):
    """A walk that goes from each of these to each other."""
    return [name for pair in itertools.permutations(names, 2) for name in pair]


def test_a_card_with_no_assignment_is_left_as_it_is_and_is_no_fault(rig, stepped, nic):
    assert succeed(rig, "prepare", "--restore").stdout == "Nothing to do.\n"
    assert (offers(rig), stepped.writes) == ({}, [])
    assert cards(rig)[NIC]["state"] == "unassigned"
    assert f"assign {NIC} {WHOLE}`" in report(rig)[NIC]["reason"]
    start(rig, WHOLE)
    assert findings(rig) == []


@pytest.mark.parametrize(
    ("fixture", "card", "names"),
    [("nic", NIC, [WHOLE, VF, PAIR, SMALL, LARGE]), ("l40s", L40S, [GPU, Q12, Q24])],
)
def test_every_change_works_in_both_directions(rig, request, fixture, card, names):
    request.getfixturevalue(fixture)
    for name, _ in itertools.groupby(every_change(names)):
        change(rig, card, name)
        shown = json.loads(succeed(rig, "status", "-o", "json").stdout)
        given = [device["resource"] for device in shown["devices"] if device["resource"]]
        assert given == [name] * DEVICES[name]
        assert (shown["cards"][0]["state"], shown["cards"][0]["resource"]) == ("ready", name)
    assert succeed(rig, "prepare", "--restore").stdout == "Nothing to do.\n"


def test_vgpus_on_vfs_change_places_with_mdevs_and_with_plain_vfs(rig, host, stepped, nic):
    stepped.has_vgpu_vfs = True
    create = {"vfs": {NIC: 4}, "create": {"cards": [{"address": NIC}]}}
    declare(rig, *nic_resources(), on_demand(Q24, {"vgpuType": 1150}, create))
    for name in Q24, SMALL, Q24, VF, Q24, WHOLE:
        change(rig, NIC, name)
        assert offers(rig) == {name: DEVICES[name]}


def test_a_busy_card_keeps_its_use_and_what_we_remove_is_no_fault(rig, host, stepped, nic, watch):
    start(rig, VF)
    watch()
    succeed(rig, "assign", NIC, VF)
    first, *_ = until(lambda: len(healthy(rig, VF)) == 4 and healthy(rig, VF))
    run_pod(rig, "vm", {VF: [first]})
    # The last write of that change may come after its VFs are offered.
    until(lambda: ("sriov_drivers_autoprobe", "1") in stepped.writes)
    stepped.writes.clear()

    assigned = rig.run("assign", NIC, WHOLE)
    assert assigned.returncode == 0 and "name-of-vm" in assigned.stdout
    until(lambda: advertised(rig) == {})
    until(lambda: "name-of-vm" in str(ondemand.status(rig)["pending"]))
    assert (cards(rig)[NIC]["state"], stepped.writes) == ("waiting", [])
    rig.plugin(VF).pre_start([first])  # its container can still restart

    end_pod(rig, "vm")
    until(lambda: healthy(rig, WHOLE) == [NIC])
    until(lambda: not findings(rig))
    assert advertised(rig) == {WHOLE: 1}
    events = {e["event"] for e in json.loads(rig.run("history", "-o", "json").stdout)["history"]}
    assert events == {"assign", "change", "owner"}


def test_quick_new_assignments_are_not_taken_for_sabotage(rig, nic, watch):
    start(rig, VF)
    watch()
    for name in [VF, WHOLE] * 4:  # the sixth try at one change would wait for 85 minutes
        succeed(rig, "assign", NIC, name)
        until(lambda n=name: advertised(rig) == {n: DEVICES[n]} and cards(rig)[NIC]["idle"])
    assert "undoes" not in rig.log and "trying again" not in rig.log


def test_drift_is_still_met_with_longer_and_longer_pauses(rig, host, nic, watch):
    watch("--rescan-interval=0.1")
    succeed(rig, "assign", NIC, WHOLE)
    until(lambda: cards(rig)[NIC]["state"] == "ready")
    host.bind(NIC, "ice")
    logged(rig, f"something undoes what `prepare` does to {NIC}")
    until(lambda: host.driver(NIC) == "vfio-pci")
    assert cards(rig)[NIC]["resource"] == WHOLE


@pytest.mark.parametrize("name", [WHOLE, VF, PAIR, LARGE])
def test_a_card_keeps_what_it_served_when_on_demand_is_first_set(rig, stepped, nic, name):
    (declared,) = (each for each in nic_resources() if each["name"] == name)
    fixed = {**declared["prepare"], "onDemand": False}
    if "vfs" in fixed:
        fixed["vfs"] = {NIC: DEVICES[name]}
    declare(rig, declared | {"prepare": fixed})
    succeed(rig, "prepare")
    plugin = start(rig, name)
    stepped.writes.clear()

    declare(rig, *nic_resources())
    until(lambda: (rig.state_dir / "assignments.json").exists())
    succeed(rig, "prepare", "--restore")
    assert (cards(rig)[NIC]["resource"], cards(rig)[NIC]["assignedBy"]) == (name, "nobody")
    assert (len(plugin.lists), stepped.writes) == (1, [])


def test_an_old_assignment_does_not_come_back_after_the_card_has_had_a_fixed_use(rig, nic):
    change(rig, NIC, WHOLE)
    declare(rig, resource(PAIR, {"parent": NIC}, prepare={"vfs": {NIC: 2}}))
    succeed(rig, "unbind", "--yes", NIC)
    succeed(rig, "prepare")
    declare(rig, *nic_resources())
    assert offers(rig) == {PAIR: 2}


def test_a_renamed_resource_keeps_its_cards(rig, nic):
    change(rig, NIC, WHOLE)
    whole, *others = nic_resources()
    declare(rig, whole | {"name": "a.io/renamed"}, *others)
    assert offers(rig) == {"a.io/renamed": 1}


def test_a_card_that_fits_two_resources_goes_to_neither(rig, host, nic):
    host.bind(NIC, "vfio-pci")
    declare(rig, *nic_resources(), on_demand("a.io/second", {"address": NIC}))
    assert offers(rig) == {}


def test_the_first_resource_to_name_a_card_says_whether_it_is_on_demand(rig, stepped, nic):
    add_nic(rig, stepped, OTHER_NIC)
    first = resource("a.io/fixed", {"address": OTHER_NIC}, prepare=True)
    rest = resource("a.io/rest", {"vendor": "8086"}, prepare=True)
    declare(rig, first, *nic_resources(), rest)
    succeed(rig, "prepare")
    assert (offers(rig), list(cards(rig))) == ({"a.io/fixed": 1}, [NIC])
    assert "one without it names the card first" in refusal(rig, OTHER_NIC, VF)
    change(rig, NIC, VF)
    assert offers(rig) == {"a.io/fixed": 1, VF: 4}


def test_an_assignment_follows_its_card_to_a_new_address_after_a_reboot(rig, host, stepped):
    add_nic(rig, stepped, under=["00:01.0"])
    declare(rig, *nic_resources())
    change(rig, NIC, WHOLE)
    host.remove(NIC)
    host.reboot()
    add_nic(rig, stepped, OTHER_NIC, under=["00:01.0"])
    add_nic(rig, stepped, NIC, under=["00:02.0"])
    succeed(rig, "prepare")
    assert (host.driver(OTHER_NIC), host.driver(NIC)) == ("vfio-pci", "ice")


def test_an_assigned_card_that_vanishes_stays_listed_as_unhealthy(rig, host, nic):
    change(rig, NIC, WHOLE)
    start(rig, WHOLE)
    host.remove(NIC)
    until(lambda: rig.kubelet.health(WHOLE) == {NIC: False})


def test_exclude_wins_and_expect_counts_cards(rig, stepped, nic):
    add_nic(rig, stepped, OTHER_NIC)
    declare(rig, *nic_resources(expect=2))
    change(rig, NIC, VF)
    assert findings(rig, "expect") == []
    declare(rig, *nic_resources(expect=2, exclude=[{"address": NIC}]))
    assert offers(rig) == {}
    assert "only 1 of the 2 cards" in findings(rig, "expect")[0]
    declare(rig, *nic_resources())
    assert offers(rig) == {VF: 4}


@pytest.mark.parametrize("name", [WHOLE, VF, SMALL])
def test_a_card_for_the_host_is_given_back_without_restore(rig, host, stepped, nic, name):
    change(rig, NIC, name)
    change(rig, NIC, "--host")
    assert (host.driver(NIC), stepped.vfs(NIC), list(report(rig))) == ("ice", [], [NIC])
    assert cards(rig)[NIC]["state"] == "host"
    change(rig, NIC, "--clear")
    assert cards(rig)[NIC]["state"] == "unassigned"


def test_any_one_card_can_go_to_the_host_and_back(rig, host, stepped):
    for address in NIC, OTHER_NIC:
        add_nic(rig, stepped, address)
    declare(rig, resource(WHOLE, {"vendor": "8086"}, prepare=True))
    succeed(rig, "prepare")
    change(rig, NIC, "--host")
    assert (host.driver(NIC), offers(rig)) == ("ice", {WHOLE: 1})
    change(rig, NIC, "--clear")
    assert (offers(rig), cards(rig)) == ({WHOLE: 2}, {})


def test_a_card_that_prepare_did_not_take_is_only_kept_from_passthrough(rig, host):
    host.add(NIC, group=1)
    host.add("0000:03:00.1", "10de:1aef", group=1)
    plugin = start(rig)
    succeed(rig, "assign", "03:00.1", "--host")
    until(lambda: plugin.health == {})
    assert host.driver(NIC) == "vfio-pci" and list(cards(rig)) == [NIC]


def test_clear_leaves_the_card_in_its_use_as_nobodys_choice(rig, nic):
    change(rig, NIC, VF)
    assert cards(rig)[NIC]["assignedBy"] == "person"
    change(rig, NIC, "--clear")
    assert (cards(rig)[NIC]["assignedBy"], offers(rig)) == ("nobody", {VF: 4})


@pytest.mark.parametrize(
    ("goal", "said"),
    [
        (on_demand("a.io/x", {"parent": NIC}, {"vfs": {NIC: 9}}), "at most 4 VFs"),
        (
            on_demand("a.io/x", {"mdevType": "mtty-3"}, {"create": {"cards": [{"address": NIC}]}}),
            "choose one of MTTY-1, MTTY-2",
        ),
    ],
    ids=["too many VFs", "a misspelt type"],
)
@pytest.mark.parametrize("name", [WHOLE, VF, SMALL])
def test_nothing_is_removed_for_a_goal_that_is_known_to_fail(rig, stepped, nic, name, goal, said):
    declare(rig, *nic_resources(), goal)
    change(rig, NIC, name)
    stepped.writes.clear()
    assert said in refusal(rig, NIC, "a.io/x")

    # The same holds if it is an edit that gives the card this goal.
    declare(rig, goal | {"name": name})
    assert said in flat(rig.run("prepare").stderr)
    assert stepped.writes == []


def test_vfs_stay_if_the_whole_card_cannot_be_bound(rig, host, stepped, nic):
    change(rig, NIC, VF)
    host.add("0000:07:00.0", "1b21:0612", group=3, driver="ahci")
    assert "shares IOMMU group 3" in refusal(rig, NIC, WHOLE)


@pytest.mark.parametrize("name", [VF, SMALL])
def test_a_card_with_no_driver_is_known_to_make_nothing(rig, host, nic, name):
    host.bind(NIC, None)
    assert "no driver" in refusal(rig, NIC, name)


def test_what_another_tool_has_made_is_never_removed(rig, host, stepped, nic):
    host.add_mdev(MDEV, NIC, "mtty-1", "MTTY-1", group=9)
    assert offers(rig) == {SMALL: 1}
    assert "something else makes devices" in refusal(rig, NIC, WHOLE)


def test_a_failed_change_goes_back_says_why_and_holds_up_no_other_card(rig, stepped, nic):
    add_nic(rig, stepped, OTHER_NIC)
    change(rig, NIC, VF)
    stepped.refuses.add(NIC)
    for card in NIC, OTHER_NIC:
        succeed(rig, "assign", card, WHOLE)
    result = rig.run("prepare")
    said = f"{NIC} could not be changed to {WHOLE}: vfio-pci did not take {NIC}"
    assert result.returncode == 1 and said in flat(result.stderr)
    assert offers(rig) == {VF: 4, WHOLE: 1}
    assert any(said in finding for finding in findings(rig, "prepare"))
    assert cards(rig)[NIC]["failure"]["resource"] == WHOLE

    stepped.refuses.clear()
    change(rig, NIC, WHOLE)
    assert (offers(rig), findings(rig, "prepare")) == ({WHOLE: 2}, [])


def test_a_card_is_withheld_only_if_the_way_back_fails_too(rig, host, stepped, nic):
    change(rig, NIC, VF)
    stepped.refuses.update([NIC, stepped.vfs(NIC)[0]])
    succeed(rig, "assign", NIC, WHOLE)
    assert rig.run("prepare").returncode == 1
    assert (offers(rig), cards(rig)[NIC]["state"]) == ({}, "failed")
    assert {d["cause"] for d in report(rig).values() if d["resource"]} == {"failed-change"}
    stepped.refuses.clear()
    rig.run("prepare")
    assert offers(rig) == {VF: 4}


def test_a_use_that_gives_no_device_is_a_failure(rig, nic):
    declare(rig, *nic_resources(), on_demand("a.io/x", {"id": "8086:ffff"}, {"vfs": {NIC: 3}}))
    change(rig, NIC, WHOLE)
    succeed(rig, "assign", NIC, "a.io/x")
    assert "pick nothing" in flat(rig.run("prepare").stderr)
    assert offers(rig) == {WHOLE: 1}


def test_a_change_that_may_have_crashed_the_node_is_not_made_again(rig, host, stepped, nic):
    change(rig, NIC, VF)
    succeed(rig, "assign", NIC, WHOLE)
    stepped.end_at = 1, True, signal.SIGKILL
    rig.run("prepare")
    host.remove(NIC)
    host.reboot()
    add_nic(rig, stepped)
    assert "the node went down" in flat(rig.run("prepare").stderr)
    assert offers(rig) == {VF: 4} and cards(rig)[NIC]["failure"]["byReboot"]


@pytest.mark.parametrize(("before", "after"), [(VF, WHOLE), (WHOLE, PAIR), (LARGE, WHOLE)])
def test_a_change_is_finished_after_a_kill_at_any_write(rig, stepped, nic, before, after):
    for writes in itertools.count():
        change(rig, NIC, before)
        succeed(rig, "assign", NIC, after)
        stepped.end_at = writes, True, signal.SIGKILL
        was_killed = rig.run("prepare").returncode != 0
        stepped.end_at = None
        succeed(rig, "prepare")
        assert offers(rig) == {after: DEVICES[after]}
        if not was_killed:
            break
    assert writes > 3


def test_a_card_with_retained_data_goes_on_serving_its_owner(rig, host, stepped):
    add_drive(host, NIC, group=3, attributes=SRIOV | {"nvme/nvme0/serial": "S1"})
    stepped.defaults[NIC] = "nvme"
    vfs = on_demand(VF, {"parent": NIC}, {"vfs": {NIC: 1}})
    declare(rig, vfs, on_demand(PAIR, {"parent": NIC}, {"vfs": {NIC: 2}}))
    change(rig, NIC, VF)
    (vf,) = stepped.vfs(NIC)
    succeed(rig, "retain", vf, "--for", "tenant")
    stepped.writes.clear()

    change(rig, NIC, PAIR)
    assert (stepped.writes, offers(rig), cards(rig)[NIC]["state"]) == ([], {VF: 1}, "waiting")
    assert "holds data that is not released" in refusal(rig, NIC, "--try")
    succeed(rig, "release", vf, "--keep-data", "--yes")
    succeed(rig, "prepare")
    assert len(stepped.vfs(NIC)) == 2


def test_a_card_that_a_container_uses_waits(rig, host, stepped, l40s, holders):
    host.write("dev/nvidia0", "")
    container = holders.hold(host.root / "dev/nvidia0")
    succeed(rig, "assign", L40S, Q12)
    rig.run("prepare")
    assert (stepped.writes, cards(rig)[L40S]["state"]) == ([], "waiting")
    holders.release(container)
    succeed(rig, "prepare")
    assert offers(rig) == {Q12: 4}


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ([NIC], 2, "give either a resource, --host, --clear or --try"),
        ([NIC, VF, "--host"], 2, "give either"),
        ([NIC, "vf"], 2, "needs a domain"),
        (["../x", VF], 2, "expected a card's PCI address"),
        ([NIC, "a.io/none"], 1, f"choose one of {WHOLE}, {VF}"),
        (["0000:09:00.0", VF], 1, "0000:09:00.0"),
        (["0000:03:01.0", WHOLE], 1, f"is made of {NIC}"),
    ],
)
def test_a_wrong_order_changes_nothing(rig, nic, arguments, code, said):
    change(rig, NIC, PAIR)
    result = rig.run("assign", *arguments)
    assert result.returncode == code and said in flat(result.stderr)
    assert offers(rig) == {PAIR: 2}


def test_nothing_is_offered_while_the_assignments_have_never_been_readable(rig, host):
    host.add(NIC, group=1)
    rig.state_dir.mkdir()
    (rig.state_dir / "assignments.json").write_text("{")
    assert start(rig).health == {NIC: False}
