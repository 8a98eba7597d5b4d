"""`kubectl vfio why`, behind a real scheduler: each way in which a device keeps a pod Pending."""

import json

import pytest

from deviceplugin.sim.rig import until
from tests import kubectl
from tests.fleet import GPU, PODS, VFIONODES, address, pod_manifest
from tests.support import GPUS, admit, background, config, flat, logged, refusal, resource, run_pod

A, B = address(1), address(2)
CLASS = "vfio-local-10de-2236.vfio.local"


@pytest.fixture
def scheduled(fleet, scheduler):
    """Makes a pod, and returns it once the scheduler has had its say."""

    def make(name, **spec):
        fleet.plane.apply(pod_manifest(name, **spec))

        def judged():
            pod = fleet.plane.api("GET", f"{PODS}/{name}")
            return pod["status"].get("conditions") and pod

        return until(judged, 120, 0.1)

    return make


def answer(fleet, name, *flags):
    found = json.loads(fleet.kubectl("why", name, "-o", "json", *flags).stdout)
    return found["verdict"], " ".join(found["causes"] + found["devices"] + found["unchecked"])


def is_named(fleet, name, cause, *flags):
    verdict, said = answer(fleet, name, *flags)
    assert verdict == "cause" and cause in said, said


def test_the_only_device_is_granted_to_a_pod_that_cannot_pull_its_image(fleet, scheduled):
    rig = fleet.node("one", 1)
    fleet.allocatable("one", {GPUS: 1})
    rig.plugin(GPUS)
    uid = scheduled("pulling", limits={GPUS: 1})["metadata"]["uid"]
    admit(rig, uid, {GPUS: [A]})
    fleet.shows("one", owned=1)
    scheduled("next", limits={GPUS: 1})
    is_named(fleet, "next", f"granted to pod default/name-of-{uid}, which has yet to start")
    assert answer(fleet, "pulling") == ("not-the-cause", "")


def test_the_scheduler_is_believed_over_a_report(fleet, scheduled):
    fleet.node("one", 1)
    fleet.allocatable("one", {GPUS: 0})
    fleet.shows("one", free=1)
    scheduled("a", limits={GPUS: 1})
    is_named(fleet, "a", f"Insufficient {GPUS}")


def test_devices_are_cleared_where_a_node_has_them_and_lacks_something_else(fleet, scheduled):
    fleet.node("one", 1)
    fleet.register("plain")
    fleet.plane.api(
        "DELETE", "/api/v1/namespaces/kube-system/pods/plugin-plain?gracePeriodSeconds=0"
    )
    fleet.allocatable("one", {GPUS: 1})
    fleet.allocatable("plain", {"cpu": 64})
    fleet.shows("one", free=1)
    scheduled("a", limits={GPUS: 1, "cpu": 32})
    assert answer(fleet, "a") == ("not-the-cause", "")


def test_a_resource_that_has_left_and_one_of_ours_in_kubevirts_domain(fleet, scheduled):
    hba = "devices.kubevirt.io/hba"
    rig = fleet.node("one", 1, [resource(hba, {"address": B}), GPU])
    fleet.allocatable("one", {GPUS: 1, hba: 0, "devices.kubevirt.io/kvm": 9})
    scheduled("bound", limits={GPUS: 1})
    rig.configure(config(resource(hba, {"address": B})))
    until(lambda: len(fleet.shows("one")["resources"]) == 1)
    fleet.allocatable("one", {GPUS: 0})
    is_named(fleet, "bound", f"{GPUS} is no longer served on one")
    scheduled("late", limits={GPUS: 1})
    is_named(fleet, "late", f"no node has {GPUS}")
    scheduled("vm", limits={hba: 1, "devices.kubevirt.io/kvm": 1})
    is_named(fleet, "vm", f"it needs 1 of {hba}")


def test_claims_and_a_limit_that_names_a_class(fleet, scheduled):
    fleet.node("one", 1, [{**GPU, "api": "dra"}])
    fleet.allocatable("one", {})
    fleet.shows("one", free=1)
    until(lambda: fleet.plane.api("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"])
    for name in "first", "second":
        request = {"name": "r", "exactly": {"deviceClassName": CLASS}}
        header = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
        fleet.plane.apply(
            {**header, "metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
        )
        uses = {"resourceClaims": [{"name": "c", "resourceClaimName": name}]}
        scheduled(name, **uses)
        until(lambda: fleet.plane.api("GET", f"{PODS}/first")["spec"].get("nodeName"), 120, 0.1)
    is_named(fleet, "second", "cannot allocate all claims")
    scheduled("by-class", limits={f"deviceclass.resource.kubernetes.io/{CLASS}": 2})
    is_named(fleet, "by-class", f"it needs 2 of {CLASS}")


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"reason": "TopologyAffinityError"}, "no NUMA node"),
        ({"reason": f"OutOf{GPUS}", "message": "lacks it"}, "could not give it a device"),
        ({"reason": "UnexpectedAdmissionError", "message": "Allocate failed"}, "made anew"),
    ],
)
def test_kubelet_has_failed_it(fleet, status, cause):
    fleet.node("one", 1)
    fleet.shows("one", free=1)
    fleet.plane.apply(pod_manifest("a", limits={GPUS: 1}, nodeName="one"))
    fleet.plane.merge(f"{PODS}/a/status", {"status": {"phase": "Failed", **status}})
    is_named(fleet, "a", cause)


def test_the_last_of_many_that_wait_at_the_gate(fleet):
    rig = fleet.node("one", 34)
    plugin, devices = rig.plugin(GPUS), [address(number) for number in range(1, 35)]
    run_pod(rig, "old", {GPUS: devices})
    rig.kubelet.delete("old")
    uid = fleet.plane.apply(pod_manifest("last", limits={GPUS: 1}, nodeName="one"))["metadata"][
        "uid"
    ]
    for pod, device in zip([*range(33), uid], devices, strict=True):
        admit(rig, str(pod), {GPUS: [device]})
        background(plugin.pre_start, [device], 2)
        logged(rig, f"name-of-{pod} waits")
    until(lambda: uid in fleet.shows("one")["moreWaits"])
    is_named(fleet, "last", "it waits at the gate on one")


def test_a_tenant_can_ask_with_rights_in_their_own_namespace(fleet, scheduled):
    rig = fleet.node("one", 1)
    fleet.allocatable("one", {GPUS: 1})
    fleet.plane.kubectl("create", "role", "own", "--verb=get,list", "--resource=pods,events")
    fleet.plane.kubectl("create", "rolebinding", "own", "--role=own", "--user=tenant")
    rig.plugin(GPUS)
    rig.kubelet.admit("old", "secret-team/secret-vm", {GPUS: [A]})
    rig.host.start_pod("old")
    rig.plugin(GPUS).pre_start([A])
    rig.kubelet.delete("old")
    uid = scheduled("waiting", limits={GPUS: 1})["metadata"]["uid"]
    rig.kubelet.admit(uid, "waiting", {GPUS: [A]})
    rig.host.start_pod(uid)
    assert answer(fleet, "waiting", "--as=tenant")[0] == "unchecked"
    refusal(rig.plugin(GPUS).pre_start, [A], 2)
    until(lambda: answer(fleet, "waiting", "--as=tenant")[0] == "cause")
    said = flat(fleet.kubectl("why", "waiting", "--as=tenant").stdout)
    assert "belongs to another pod" in said and "secret" not in said
    scheduled("unscheduled", limits={GPUS: 1})
    is_named(fleet, "unscheduled", f"Insufficient {GPUS}", "--as=tenant")


@pytest.mark.parametrize("gap", ["missing", "stale", "unreadable", "cut short"])
def test_no_command_gives_an_all_clear_without_a_whole_report(fleet, gap):
    rig = fleet.node("one", 1)
    fleet.shows("one", free=1)
    rig.kill()
    edits = {
        "unreadable": {"resources": "of a later release"},
        "cut short": {
            "moreFindings": 3,
            "faults": 3,
            "omitted": "9 sound free devices and 2 others",
        },
    }
    if gap == "missing":
        fleet.plane.api("DELETE", f"{VFIONODES}/one")
    elif gap == "stale":
        fleet.set_ready("one", False)
    else:
        fleet.plane.merge(f"{VFIONODES}/one/status", {"status": edits[gap]})
    fleet.plane.apply(pod_manifest("running", limits={GPUS: 1}, nodeName="one"))
    fleet.plane.merge(f"{PODS}/running/status", {"status": {"phase": "Running"}})
    assert answer(fleet, "running")[0] == "unchecked"
    if gap != "cut short":
        fleet.plane.apply(pod_manifest("pending", limits={GPUS: 1}))
        assert answer(fleet, "pending")[0] == "unchecked"
    assert fleet.kubectl("doctor").returncode == 1
    assert json.loads(fleet.kubectl("list", "-o", "json").stdout)["unchecked"]
    assert fleet.kubectl("release", "--retained-for=a", "--keep-data", "-y").returncode == 1


def test_a_quarantine_shows_behind_an_owner_with_a_command_that_runs_anywhere(fleet, scheduled):
    rig = fleet.node("one", 1)
    rig.plugin(GPUS)
    run_pod(rig, "vm", {GPUS: [A]})
    fleet.shows("one", owned=1)
    kubectl.succeeds(fleet, "quarantine", "one", A, "--reason=fan")
    scheduled("next", limits={GPUS: 1})
    until(lambda: "quarantined" in kubectl.said(fleet, "list"))

    for looking in ["why", "next"], ["list"], ["doctor"]:
        said = kubectl.said(fleet, *looking)
        assert "is quarantined: fan" in said and "kubectl exec" not in said
        (clear,) = [each for each in kubectl.quoted(said, "kubectl vfio") if "--clear" in each]
    kubectl.succeeds(fleet, *clear)
    until(lambda: "quarantined" not in kubectl.said(fleet, "list"))
