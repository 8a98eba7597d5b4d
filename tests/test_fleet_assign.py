"""`kubectl vfio assign` and `fit`, and what the other commands show of cards on demand."""

import time

import pytest

from tests import ondemand
from tests.fleet import VFIONODES
from tests.kubectl import as_json, invoke, said, succeeds
from tests.ondemand import GPU, L40S, NIC, OTHER_L40S, OTHER_NIC, PAIR, Q12, Q24, VF, WHOLE
from tests.support import config, resource


def assign(demand, node, card, *to):
    succeeds(demand.fleet, "assign", node.name, card, *to)
    demand.until(lambda: node.cards()[card]["state"] in ("ready", "host", "unassigned"))


def test_a_card_is_tried_assigned_shown_and_given_to_the_host(fleet, demand):
    node = demand.node("node-1", NIC, L40S)
    untried = [each for each in as_json(fleet, "doctor")["findings"] if each["check"] == "trial"]
    assert [each["severity"] for each in untried] == ["warning"] * 2
    assert f"`kubectl vfio assign node-1 {NIC} --try`" in untried[0]["remedy"]

    shown = demand.try_card(node, L40S)
    assert "vGPUs of nvidia_l40s-12q 4" in shown and "the whole card 1" in shown
    assert node.serves() == [None, None]

    assert f"is assigned to {Q24}" in succeeds(fleet, "assign", "node-1", L40S[5:], Q24)
    demand.until(lambda: node.cards()[L40S]["devices"] == 2)
    assign(demand, node, NIC, "--host")
    listed = as_json(fleet, "list")["cards"]
    assert [(c["node"], c["state"], c["resource"], c["by"]) for c in listed] == [
        ("node-1", "host", None, "admin"),
        ("node-1", "ready", Q24, "admin"),
    ]
    assert [card["id"] for card in as_json(fleet, "list", f"--resource={Q12}")["cards"]] == [L40S]
    assert f"{L40S} ready yes person {Q24}" in said(fleet, "list")
    entries = as_json(fleet, "history", "node-1", L40S)["history"]
    assert [(e["by"], e["detail"]) for e in entries if e["event"] == "assign"] == [
        ("admin", "to try each of its uses"),
        ("admin", f"to {Q24}"),
    ]
    assert "nobody's choice now. It serves " + Q24 in said(
        fleet, "assign", "node-1", L40S, "--clear"
    )


def test_a_refusal_and_a_failed_trial_come_back_with_their_reasons(fleet, demand):
    node = demand.node("node-1", NIC)
    assert f"choose one of {WHOLE}" in said(fleet, "assign", "node-1", NIC, Q12)
    node.kernel.vf_answers[4] = "Cannot allocate memory"
    result = invoke(fleet, "assign", "node-1", NIC, "--try")
    assert result.exit_code == 1 and "Failed: 4 VFs:" in result.output
    assert "the last trial of 4 VFs on a 8086:1592 has failed" in said(fleet, "doctor")
    node.kill_preparer()
    assert "is not running" in said(fleet, "assign", "node-1", NIC, "--try")


@pytest.mark.parametrize(
    ("role", "may"), [("operator", False), ("eraser", False), ("assigner", True)]
)
def test_to_assign_takes_a_right_of_its_own(fleet, demand, role, may):
    demand.node("node-1", NIC)
    fleet.grant(f"as-{role}", role)
    answer = said(fleet, "assign", "node-1", NIC, VF, f"--as=as-{role}")
    assert ("is assigned to" if may else "takes the verb `assign`") in answer


def test_a_node_takes_from_the_controller_only_what_it_may_ask(demand, holders):
    node = demand.node("node-1", NIC, OTHER_NIC)

    def ask(card=NIC, **fields):
        version = str(node.cards()[card]["version"])
        usual = {"resource": VF, "pod": "a-pod", "version": version, "expires": time.time() + 60}
        return demand.request(node, card, **usual | fields)

    assert "has changed since" in ask(version="7")
    assert "expired" in ask(expires=1)
    assert "has to name a `resource`" in ask(resource=None, host=True)
    assign(demand, node, NIC, WHOLE)
    assert "was assigned by admin" in ask()
    assign(demand, node, NIC, "--clear")
    process = holders.hold(node.rig.host.node(3))
    assert "PID" in ask()
    holders.release(process)
    succeeds(demand.fleet, "quarantine", "node-1", NIC, "--reason=fan")
    assert "is quarantined" in ask()

    both = {"id": "both", "by": "admin", "resource": VF, "pod": "a-pod"}
    requests = {i: both | {"version": str(card["version"])} for i, card in node.cards().items()}
    demand.plane.merge(f"{VFIONODES}/node-1", {"spec": {"assign": None}})
    demand.plane.merge(f"{VFIONODES}/node-1", {"spec": {"assign": requests}})
    demand.until(lambda: "error" in node.report()["assign"].get(OTHER_NIC, ()))
    assert node.serves() == [WHOLE, None]
    assert ask(OTHER_NIC) is None and node.serves() == [WHOLE, VF]


def test_fit_counts_free_devices_and_the_cards_that_could_be_assigned(fleet, demand):
    def fit(*needs):
        return as_json(fleet, "fit", *needs)

    one = demand.node("node-1", NIC, L40S, OTHER_L40S)
    two = demand.node("node-2", L40S, labels={"rack": "b"})
    assert fit(f"{GPU}=1") == {"fit": 3, "nodes": {"node-1": 2, "node-2": 1}}
    assert fit(f"{GPU}=2", f"{VF}=1") == {"fit": 1, "nodes": {"node-1": 1}}
    assert fit(Q12) == {"fit": 0, "nodes": {}}
    assert "Such cards are not counted: nobody has tried" in said(fleet, "fit", Q12)

    demand.try_card(two, L40S)
    assert fit(Q12)["fit"] == 12 and fit(Q12, "-l", "rack=b")["fit"] == 4
    assert fit(f"{Q12}=1", f"{Q24}=1")["nodes"] == {"node-1": 2}
    assign(demand, one, L40S, Q24)  # a person's choice is not changed
    assert (fit(Q12)["nodes"]["node-1"], fit(Q24)["nodes"]["node-1"]) == (4, 4)
    assert "node-1 4 2" in said(fleet, "fit", Q24)
    fleet.plane.merge("/api/v1/nodes/node-2", {"spec": {"unschedulable": True}})
    assert list(fit(Q12)["nodes"]) == ["node-1"]


@pytest.mark.parametrize(
    ("typed", "code", "words"),
    [
        ("vfio.local/10de_2236=2", 0, "VMs that fit: 2."),
        ("vfio.local/10de_2236 = 6", 0, "VMs that fit: 0."),
        ("vfio.local/10de_2236=0", 2, "expected NAME=COUNT"),
        ("vfio.local/10de_2237=1", 1, "did you mean vfio.local/10de_2236?"),
    ],
)
def test_fit_needs_no_card_on_demand(fleet, typed, code, words):
    fleet.node("node-1", 5)
    fleet.shows("node-1", free=5)
    assert invoke(fleet, "fit", typed).exit_code == code
    assert words in said(fleet, "fit", typed)


def test_diff_says_what_would_become_of_each_card(fleet, demand, tmp_path):
    whole, vf, pair, *_ = ondemand.nic_resources()
    node = demand.node("node-1", NIC, resources=[whole, vf])
    assign(demand, node, NIC, VF)

    def diff(*resources):
        (file := tmp_path / "config.yaml").write_text(config(*resources))
        changes = as_json(fleet, "diff", file)["changes"].get("node-1", ())
        return [line for line in changes if not line.startswith("withdraw")]

    assert diff(whole, vf) == []
    assert diff(vf, pair) == [
        f"no longer let {NIC} serve {WHOLE}",
        f"let {NIC} serve {PAIR} on demand, as 2 VFs",
    ]
    assert diff(whole)[0] == f"have {NIC} assigned to no resource"
    assert diff(resource(VF, {"parent": NIC}))[0] == f"no longer change {NIC} on demand"
