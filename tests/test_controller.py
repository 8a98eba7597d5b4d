"""The controller, between a real scheduler and real plugins."""

import pytest

from deviceplugin.sim.rig import until
from tests import ondemand
from tests.demand import CONTROLLER
from tests.fleet import PODS, VFIONODES, pod_manifest
from tests.kubectl import allow, said, succeeds
from tests.ondemand import GPU, L40S, NIC, OTHER_L40S, OTHER_NIC, Q12, Q24, VF, WHOLE
from tests.support import get


def metrics(controller):
    return get(controller.address, "/metrics")[1]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_card_follows_its_pods_there_and_back(fleet, demand, scheduler, api):
    def add_pod(name, resource):
        demand.add_pod(name, resource, by_claim=api == "dra")

    node = demand.node("node-1", NIC, resources=ondemand.nic_resources(api=api))
    controller = demand.controller()
    add_pod("first", VF)
    demand.is_told("first", "has not passed a trial")
    assert f"`kubectl vfio assign node-1 {NIC} --try`" in said(fleet, "why", "first")
    assert node.kernel.writes == []

    demand.try_card(node, NIC)
    demand.runs("first")
    add_pod("second", WHOLE)
    demand.is_told("second", "every card that could serve it is in use")
    assert "every card that could serve" in said(fleet, "why", "second")
    assert 'waiting_pods{state="in-use"} 1.0' in metrics(controller)

    demand.delete_pod("first")
    demand.runs("second")
    assert demand.told("second")[-1] == "a card on node-1 is being prepared for it"
    add_pod("third", VF)
    demand.delete_pod("second")
    demand.runs("third")
    assert f'assignments_total{{resource="{VF}"}} 2.0' in metrics(controller)
    assert [get(controller.address, path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
    controller.terminate()
    assert controller.wait() == 0


def test_two_controllers_open_one_card_for_the_vgpus_that_fit_on_one(demand, scheduler):
    nodes = [demand.node(name, L40S, OTHER_L40S) for name in ("node-1", "node-2")]
    demand.try_card(nodes[1], L40S)
    demand.controller(), demand.controller()
    for number in range(4):
        demand.add_pod(f"vm-{number}", Q12)
    demand.runs(*(f"vm-{number}" for number in range(4)))
    assert [node.serves() for node in nodes] == [[Q12, None], [None, None]]

    # The node that is begun is filled, so that the other stays free for a large VM.
    demand.add_pod("medium", Q24)
    demand.runs("medium")
    demand.add_pod("large", GPU, 2)
    demand.runs("large")
    assert [node.serves() for node in nodes] == [[Q12, Q24], [GPU, GPU]]


def test_kubelet_is_steered_to_fill_one_card_before_the_next(demand, scheduler):
    node = demand.node("node-1", L40S, OTHER_L40S)
    for card in L40S, OTHER_L40S:
        succeeds(demand.fleet, "assign", "node-1", card, Q12)
    demand.until(lambda: len(ondemand.healthy(node.rig, Q12)) == 8)
    for number in range(4):
        demand.add_pod(f"vm-{number}", Q12)
        demand.runs(f"vm-{number}")
    demand.until(lambda: sorted(card["idle"] for card in node.cards().values()) == [False, True])


def test_two_failures_stop_a_model_until_it_is_tried_again(fleet, demand, scheduler):
    nodes = [demand.node(name, NIC, OTHER_NIC) for name in ("node-1", "node-2")]
    demand.try_card(nodes[0], NIC)
    for node in nodes:
        node.kernel.vf_answers[4] = "Cannot allocate memory"
    controller = demand.controller()
    demand.add_pod("vm", VF)
    demand.is_told("vm", "since a change has failed")
    assert 'model_stopped{pci_id="8086:1592"} 1.0' in metrics(controller)
    assert "changes no more cards of the model 8086:1592" in said(fleet, "doctor")
    assert sum(bool(card["failure"]) for node in nodes for card in node.cards().values()) == 2

    for node in nodes:
        node.kernel.vf_answers.clear()
    demand.try_card(nodes[1], OTHER_NIC)
    demand.runs("vm")
    assert "model_stopped{" not in metrics(controller)


def test_a_tenant_and_its_vm_are_told_with_no_right_to_the_reports(fleet, demand, scheduler):
    demand.node("node-1", NIC)
    demand.controller()
    owner = {
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "name": "db",
        "uid": "1",
    }
    manifest = pod_manifest("launcher", limits={VF: 1})
    manifest["metadata"]["ownerReferences"] = [owner]
    fleet.plane.apply(manifest)
    demand.is_told("db", "has not passed a trial")
    allow(fleet, "card-tenant", ("", "pods"), ("", "events"))
    assert "the controller says: an idle card" in said(fleet, "why", "launcher", "--as=card-tenant")


def test_it_is_not_ready_without_its_api_server_and_goes_on_afterwards(fleet, demand, scheduler):
    node = demand.node("node-1", NIC)
    demand.try_card(node, NIC)
    controller = demand.controller()
    demand.add_pod("first", VF)
    demand.runs("first")
    fleet.plane.stop()
    try:
        until(lambda: get(controller.address, "/readyz")[0] == 503)
        assert get(controller.address, "/healthz")[0] == 200
    finally:
        fleet.plane.start()
    demand.delete_pod("first")
    demand.add_pod("second", WHOLE)
    demand.until(lambda: demand.phase("second") == "Running", 120)


REQUEST = {
    "id": "1",
    "by": f"system:serviceaccount:kube-system:{CONTROLLER}",
    "resource": VF,
    "pod": "uid",
    "version": "0",
    "expires": 1,
}


def without(key, **more):
    return {NIC: {name: value for name, value in REQUEST.items() if name != key} | more}


def test_its_account_can_write_only_assignments_and_events(fleet, demand):
    def answer(method, path, body):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Impersonate-User": REQUEST["by"], "Content-Type": kind}
        response = fleet.plane.http.request(
            method, f"{path}?dryRun=All", json=body, headers=headers
        )
        return "allowed" if response.is_success else response.json()["message"]

    def patch(**body):
        return answer("PATCH", f"{VFIONODES}/silent", body)

    def event(kind="Pod", reason="WaitingForCard"):
        about = {"kind": kind, "name": "x", "namespace": "default"}
        body = {"metadata": {"name": "x"}, "involvedObject": about, "reason": reason}
        return answer("POST", "/api/v1/namespaces/default/events", body)

    persons = {"id": "2", "by": "admin", "host": True}
    silent = {"metadata": {"name": "silent"}, "spec": {"assign": {L40S: persons}}}
    fleet.plane.apply({"apiVersion": "vfio.local/v1alpha1", "kind": "VFIONode", **silent})
    until(lambda: "may only tell" in event(reason="Evicted"))

    assert (patch(spec={"assign": {NIC: REQUEST}}), event()) == ("allowed", "allowed")
    assert "may only tell" in event(kind="Node")
    for wrong in (
        {"spec": {"quarantine": {"all": {"id": "1", "reason": "x"}}}},
        {"spec": {"init": {"1": {"expires": 1}}}},
        {"spec": {"assign": {L40S: None}}},
        {"metadata": {"finalizers": ["a.io/x"]}},
    ):
        assert "may change nothing" in patch(**wrong)
    for wrong in without("pod"), without("version"), without("resource", trial=True):
        assert "may only assign" in patch(spec={"assign": wrong})
    assert "has to name whoever" in patch(spec={"assign": without("by", by="admin")})

    replacement = {"assign": {L40S: REQUEST | {"host": None}}}
    assert "a person's request that is still open" in patch(spec=replacement)
    fleet.plane.merge(f"{VFIONODES}/silent/status", {"status": {"assign": {L40S: {"id": "2"}}}})
    assert patch(spec=replacement) == "allowed"
    for method, path in (
        ("PATCH", f"{VFIONODES}/silent/status"),
        ("POST", PODS),
        ("POST", VFIONODES),
    ):
        assert "forbidden" in answer(method, path, {})
