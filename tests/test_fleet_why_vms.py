"""`kubectl vfio why` of a VM that has no pod: KubeVirt's refusals, instancetypes and retention."""

from contextlib import contextmanager

import pytest

from deviceplugin.sim.rig import until
from tests import usb
from tests.fleet import PODS, address, pod_manifest
from tests.kubectl import allow, as_json, quoted, said, succeeds
from tests.nvme import plug
from tests.support import GPUS, health_becomes, path_of, resource
from tests.tenants import DRIVES, Tenants
from tests.virtcontroller import REVISIONS, VirtController, devices, instance_spec

A, B = address(1), address(2)
DRIVE = resource(DRIVES, {"id": "144d:a808"})
OWN_OBJECTS = [
    ("", "pods"),
    ("", "events"),
    ("kubevirt.io", "virtualmachines"),
    ("kubevirt.io", "virtualmachineinstances"),
]


@pytest.fixture
def kubevirt(fleet):
    return VirtController(fleet)


@pytest.fixture
def one_gpu(fleet):
    fleet.node("one", 1)
    fleet.shows("one", free=1)


def why(fleet, *flags, target="vm/it"):
    return said(fleet, "why", target, *flags)


def annotate_as_advised(fleet, answer):
    (arguments,) = quoted(answer, "kubectl annotate")
    fleet.plane.kubectl("annotate", *arguments)


@contextmanager
def pods_denied(fleet, name, message):
    """An admission policy of this name denies every pod of a VM."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    policy = {
        "matchConstraints": {"resourceRules": [{**rule, "resources": ["pods"]}]},
        "validations": [{"expression": "object.metadata.name != 'launcher'", "message": message}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    manifests = [
        {**header, "kind": "ValidatingAdmissionPolicy", "spec": policy},
        {**header, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]

    def is_denied():
        trial = fleet.plane.api("POST", f"{PODS}?dryRun=All", pod_manifest("launcher"), also=[422])
        return trial["kind"] == "Status"

    try:
        for manifest in manifests:
            fleet.plane.apply(manifest)
        until(is_denied, 60, 0.1)
        yield
    finally:
        for manifest in manifests:
            path = path_of(manifest)
            fleet.plane.api("DELETE", path, also=[404])
        until(lambda: not is_denied(), 60, 0.1)


class TestRefusals:
    def test_a_tenant_is_told_of_a_name_that_is_not_permitted(self, fleet, kubevirt):
        allow(fleet, "tessa", *OWN_OBJECTS, ("kubevirt.io", "kubevirts"))
        allow(fleet, "tom", *OWN_OBJECTS)
        kubevirt.stopped_vm(GPUS)
        answer = why(fleet, "--as=tessa")
        assert f"Cause: KubeVirt does not permit {GPUS}" in answer
        assert "ask the cluster's operator" in answer and "hyperconverged" not in answer

        # Without KubeVirt's own resource, the instance's condition still tells.
        kubevirt.start(GPUS)
        assert "Cause: KubeVirt could not make its pod" in why(fleet, "--as=tom")

    def test_doctor_needs_no_right_to_a_hyperconverged(self, fleet, one_gpu, kubevirt):
        rights = ("vfio.local", "vfionodes"), ("", "nodes"), ("kubevirt.io", "kubevirts")
        allow(fleet, "dora", *OWN_OBJECTS, *rights)
        answer = said(fleet, "doctor", "--as=dora")
        assert f"{GPUS} is not in KubeVirt's permitted" in answer and "not checked" not in answer

    @pytest.mark.parametrize("target", ["vm/it", "vmi/it"])
    def test_a_name_that_has_been_permitted_since(self, fleet, one_gpu, kubevirt, target):
        kubevirt.start(GPUS)
        kubevirt.permit(GPUS)
        assert not kubevirt.sync()
        answer = why(fleet, target=target)
        assert "Cause: KubeVirt refused it before its devices were permitted" in answer
        annotate_as_advised(fleet, answer)
        assert kubevirt.sync()
        assert "Devices are not the cause" in why(fleet, target=target)

    def test_a_policy_denies_the_pod_once_the_name_is_permitted(self, fleet, one_gpu, kubevirt):
        kubevirt.start(GPUS)
        with pods_denied(fleet, "tenants", f"this namespace may not use {GPUS}"):
            kubevirt.permit(GPUS)
            annotate_as_advised(fleet, why(fleet))
            assert not kubevirt.sync()
            answer = why(fleet)
        assert "Cause: KubeVirt could not make its pod" in answer and "may not use" in answer
        annotate_as_advised(fleet, answer)
        assert kubevirt.sync()

    @pytest.mark.parametrize(
        ("policy", "verdict"), [("vfio-vfio-device-plugin-pods", "cause"), ("other", "unchecked")]
    )
    def test_a_denial_that_names_no_device(self, fleet, one_gpu, kubevirt, policy, verdict):
        kubevirt.permit(GPUS)
        with pods_denied(fleet, policy, "not today"):
            kubevirt.start(GPUS)
        assert as_json(fleet, "why", "vm/it")["verdict"] == verdict

    def test_a_tenant_who_may_not_read_a_claim_still_gets_an_answer(self, fleet):
        allow(fleet, "tom", *OWN_OBJECTS)
        uses = [{"name": "c", "resourceClaimName": "c"}]
        fleet.plane.apply(pod_manifest("a", resourceClaims=uses))
        answer = succeeds(fleet, "why", "pod/a", "--as=tom")
        assert "you may not read resourceclaims/c" in answer and "no device of ours" not in answer


class TestInstancetypes:
    def asks(self, fleet):
        return as_json(fleet, "why", "vm/it", "--as=vera")["asks"]

    def revision(self, fleet, name, copied_from, spec):
        labels = {"instancetype.kubevirt.io/object-name": copied_from}
        body = {"metadata": {"name": name, "labels": labels}, "revision": 0, "data": {"spec": spec}}
        fleet.plane.api("POST", REVISIONS, body)

    def test_a_viewer_sees_the_devices_of_either_kind_and_of_a_revision(self, fleet, kubevirt):
        fleet.grant("vera", "viewer")
        kubevirt.make("VirtualMachineClusterInstancetype", devices(GPUS, GPUS, key="gpus"), "big")
        kubevirt.make("VirtualMachineInstancetype", devices("a.io/own"), "big")
        self.revision(fleet, "copy", "big", devices("a.io/copied"))
        noted = {"instancetypeRef": {"name": "big", "controllerRevisionRef": {"name": "copy"}}}

        kubevirt.stopped_vm(DRIVES, instancetype={"name": "big"}, preference={"name": "linux"})
        assert self.asks(fleet) == {GPUS: 2, DRIVES: 1}
        kubevirt.stopped_vm(instancetype={"name": "big", "kind": "virtualMachineInstancetype"})
        assert self.asks(fleet) == {"a.io/own": 1}
        kubevirt.stopped_vm(instancetype={"name": "big", "revisionName": "copy"})
        assert self.asks(fleet) == {"a.io/copied": 1}
        for matcher in {"name": "big"}, {"inferFromVolume": "disk"}:
            kubevirt.stopped_vm(instancetype=matcher, status=noted)
            assert self.asks(fleet) == {"a.io/copied": 1}

        kubevirt.make("VirtualMachineClusterInstancetype", devices("a.io/next"), "next")
        kubevirt.stopped_vm(instancetype={"name": "next"}, status=noted)
        assert self.asks(fleet) == {"a.io/next": 1}

    def test_its_names_and_its_node_selector_are_checked(self, fleet, one_gpu, kubevirt):
        elsewhere = {**devices(GPUS, key="gpus"), "nodeSelector": {"pool": "other"}}
        kubevirt.make("VirtualMachineClusterInstancetype", elsewhere, "big")
        kubevirt.stopped_vm(instancetype={"name": "big"})
        answer = why(fleet)
        assert f"does not permit {GPUS}" in answer and "on the nodes that can take it 0" in answer

    def test_one_that_cannot_be_read_is_no_all_clear(self, fleet, kubevirt):
        allow(fleet, "tessa", *OWN_OBJECTS, ("kubevirt.io", "kubevirts"))
        kubevirt.stopped_vm(instancetype={"name": "big"})
        for flags, words in ((), "does not exist"), (["--as=tessa"], "cannot be read"):
            answer = why(fleet, *flags)
            assert f"Could not check: its instancetype, which may have devices, {words}" in answer
            assert "no device of ours" not in answer

    def test_a_vm_whose_instance_has_ended_goes_by_its_template(self, fleet, kubevirt):
        kubevirt.stopped_vm(GPUS)
        kubevirt.make("VirtualMachineInstance", instance_spec(), status={"phase": "Succeeded"})
        assert f"vm/it is not started. It asks for 1 of {GPUS}" in why(fleet)
        assert "vmi/it is Succeeded" in why(fleet, target="vmi/it")


def retained_drive(fleet, drives, **settings):
    """A node whose one drive is retained for team-a."""
    fleet.namespace("team-a")
    rig = fleet.node("one", 0, [{**DRIVE, **settings}])
    plug(rig.host, A, drives("S1"), group=1, port="00:01.0")
    fleet.shows("one", devices=1)
    succeeds(fleet, "retain", "one", A, "--for=team-a")
    fleet.shows("one", retained=1)
    return rig


class TestRetained:
    def test_a_drive_of_another_namespace(self, fleet, kubevirt, drives):
        rig = retained_drive(fleet, drives)
        kubevirt.permit(DRIVES)
        kubevirt.stopped_vm(DRIVES)
        answer = why(fleet)
        assert "Cause: it would never start" in answer and "is retained for team-a" in answer
        assert "enough is free" not in answer

        fleet.plane.apply(pod_manifest("own", "team-a", limits={DRIVES: 1}))
        fleet.callback(fleet.plane.api, "DELETE", "/api/v1/namespaces/team-a/pods/own")
        assert "enough is free on one" in why(fleet, "-n", "team-a", target="pod/own")

        # With a free drive beside it, the VM may start, and may as well be given the wrong one.
        plug(rig.host, B, drives("S2"), group=2, port="00:02.0")
        fleet.shows("one", devices=2)
        succeeds(fleet, "retain", "one", B, "--for=default")
        answer = why(fleet)
        assert "enough is free" in answer and "Kubernetes may pick one of those" in answer

    def test_a_claim_for_it(self, fleet, kubevirt, drives):
        retained_drive(fleet, drives, name=GPUS, api="dra")
        request = {"name": "r", "exactly": {"deviceClassName": "vfio-local-10de-2236.vfio.local"}}
        header = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
        claim = {"metadata": {"name": "c"}, "spec": {"devices": {"requests": [request]}}}
        fleet.plane.apply({**header, **claim})
        spec = {"domain": {}, "resourceClaims": [{"name": "c", "resourceClaimName": "c"}]}
        kubevirt.make("VirtualMachine", {"template": {"spec": spec}})
        assert "Cause: it would never start" in why(fleet)

    def test_a_usb_stick_is_not_advised_to_be_erased(self, fleet, kubevirt):
        fleet.namespace("team-a")
        rig = fleet.node("one", 0, [resource(DRIVES, {"usbId": usb.STICK})])
        usb.plug(rig.host, "1-2", 8, usb.STICK, serial="S", kind=8)
        fleet.shows("one", devices=1)
        succeeds(fleet, "retain", "one", "1-2", "--for=team-a")
        kubevirt.permit(DRIVES)
        kubevirt.stopped_vm(DRIVES)
        (advised,) = quoted(why(fleet), "kubectl vfio")
        succeeds(fleet, *advised)
        assert "Devices are not the cause" in why(fleet)
        health_becomes(rig, DRIVES, {"1-2": True})
        Tenants(rig, DRIVES, "1-2").run("default")
