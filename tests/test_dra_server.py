"""DRA's resources against the chart and a real API server."""

import json

import pytest
import yaml

from deviceplugin.sim.rig import until
from tests.fleet import GPU, address
from tests.support import (
    GPUS,
    config,
    flat,
    helm,
    logged,
    path_of,
    render,
    resource,
    run_pod,
    start,
)

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
DRA = {**GPU, "api": "dra"}
EXTENDED = {**DRA, "extendedResource": True}


def test_names_that_would_share_a_selector_are_refused(rig):
    pair = [resource(f"{'a' * 40}.io/{'b' * 30}{n}", {"numaNode": n}, api="dra") for n in (0, 1)]
    for result in helm({"resources": pair}), rig.run("validate", typed=config(*pair)):
        assert result.returncode and "share the first 64 characters" in flat(result.stderr)


def test_a_name_that_is_repeated_for_other_nodes_has_one_class():
    repeated = [{**DRA, "nodes": "a"}, {**EXTENDED, "nodes": "b"}]
    found, _ = [each for each in render({"resources": repeated}) if each["kind"] == "DeviceClass"]
    assert found["spec"]["extendedResourceName"] == GPUS


def test_an_extended_resource_is_to_kubevirt_an_ordinary_name(rig, host):
    host.add(address(1), group=1)
    rig.configure(config(EXTENDED))
    patch = yaml.safe_load(rig.run("kubevirt").stdout)["spec"]["configuration"]
    assert patch["permittedHostDevices"]["pciHostDevices"][0]["resourceName"] == GPUS
    by_dra = rig.run("kubevirt", "--vm", GPUS).stdout
    rig.configure(config(GPU))
    assert by_dra == rig.run("kubevirt", "--vm", GPUS).stdout


def test_doctor_says_when_the_server_has_dropped_the_extended_name(fleet):
    wanted, _ = [
        each for each in render({"resources": [EXTENDED]}) if each["kind"] == "DeviceClass"
    ]
    fleet.plane.api("DELETE", path_of(wanted))
    assert "extendedResourceName" not in fleet.plane.apply(wanted)["spec"]
    rig = fleet.node("one", resources=[EXTENDED])
    until(lambda: "DRAExtendedResource" in rig.run("doctor").stdout)
    until(lambda: "DRAExtendedResource" in fleet.kubectl("doctor").stdout)


@pytest.fixture
def altering(fleet):
    """The server adds an attribute to the first device of each slice."""
    added = "JSONPatch{op: 'add', path: '/spec/devices/0/attributes/added', value: {'int': 1}}"
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["resourceslices"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{added}]"}}],
    }
    header = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "alter"}}
    manifests = [
        {**header, "kind": "MutatingAdmissionPolicy", "spec": policy},
        {**header, "kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "alter"}},
    ]
    for manifest in manifests:
        fleet.plane.apply(manifest)
    pool = {"name": "p", "resourceSliceCount": 1}
    devices = [{"name": "d", "attributes": {"a": {"int": 0}}}]
    probe = {
        "metadata": {"name": "p"},
        "spec": {"driver": "b.io", "allNodes": True, "pool": pool, "devices": devices},
    }
    until(
        lambda: "added" in json.dumps(fleet.plane.api("POST", f"{SLICES}?dryRun=All", probe)),
        60,
        0.2,
    )
    yield
    for manifest in manifests:
        fleet.plane.api("DELETE", path_of(manifest))


def test_a_slice_that_the_server_alters_is_written_once_for_each_change(fleet, altering):
    def generations():
        return [
            each["spec"]["pool"]["generation"] for each in fleet.plane.api("GET", SLICES)["items"]
        ]

    rig = fleet.node("one", resources=[DRA])
    logged(rig, "has altered our ResourceSlices")
    assert fleet.kubectl("doctor").returncode == 0 and generations() == [1]
    rig.host.add(address(3), group=3)
    logged(rig, "published 3 devices")
    assert fleet.kubectl("doctor").returncode == 0 and generations() == [2]


def test_a_name_that_moves_to_dra_under_a_pod_no_longer_asks_for_the_gate(rig, host, api):
    host.add(address(1), group=1)
    rig.configure(config(GPU))
    start(rig, GPUS, f"--kubeconfig={api.kubeconfig}")
    run_pod(rig, "old", {GPUS: [address(1)]})
    rig.configure(config(EXTENDED))
    until(lambda: not rig.plugin(GPUS).options.pre_start_required)
    assert rig.plugin(GPUS).health == {}
