"""The chart's admission policy for `retainFor`, on a real API server."""

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import pod_manifest
from tests.support import path_of, render, resource

ANY = {"serial": "S1"}
DB, SHARED, MIXED, CLAIMED, BOTH_WAYS = (
    f"a.io/{name}" for name in ("db", "two", "mixed", "c", "x")
)
RESOURCES = [
    resource(DB, ANY, retainFor="team-a"),
    resource(SHARED, ANY, retainFor="team-a", nodes=["one"]),
    resource(SHARED, ANY, retainFor="team-b", nodes=["two"]),
    resource(MIXED, ANY, retainFor="team-a", nodes=["one"]),
    resource(MIXED, ANY, nodes=["two"]),
    resource(CLAIMED, ANY, retainFor="team-a", api="dra"),
    resource(BOTH_WAYS, ANY, retainFor="team-a", api="dra", extendedResource=True),
]
KEPT = "is kept for another namespace"


def policy_of(resources):
    return [m for m in render({"resources": resources}) if "retain-for" in m["metadata"]["name"]]


def refusal(fleet, manifest):
    """Why the API server would not create it. Empty if it would."""
    path = path_of(manifest).rpartition("/")[0]
    return fleet.plane.api("POST", f"{path}?dryRun=All", manifest, also=[403]).get("message", "")


def pod(namespace, name, count=1):
    return pod_manifest("vm", namespace, limits={name: count})


def claim(namespace, request):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": "drive", "namespace": namespace},
        "spec": {"devices": {"requests": [{"name": "drive", **request}]}},
    }


def exactly(device_class):
    return {"exactly": {"deviceClassName": device_class}}


@pytest.fixture
def enforce(fleet):
    """Installs the policy for these resources until the test ends. `name` is one that it keeps."""

    def enforce(resources, name):
        fleet.callback(until, lambda: not refusal(fleet, pod("default", name)))
        for manifest in policy_of(resources):
            fleet.plane.apply(manifest)
            fleet.callback(fleet.plane.api, "DELETE", path_of(manifest))
        until(lambda: refusal(fleet, pod("default", name)))

    fleet.namespace("team-a")
    fleet.namespace("team-b")
    return enforce


def test_a_pod_gets_a_kept_resource_only_in_its_namespaces(fleet, enforce):
    enforce(RESOURCES, DB)
    admitted = {
        DB: ["team-a"],
        SHARED: ["team-a", "team-b"],
        MIXED: ["default", "team-a", "team-b"],
        BOTH_WAYS: ["team-a"],
        "deviceclass.resource.kubernetes.io/a-io-c.vfio.local": ["team-a"],
        "another.io/gpu": ["default", "team-a", "team-b"],
    }
    for name, namespaces in admitted.items():
        said = {ns: refusal(fleet, pod(ns, name)) for ns in ("default", "team-a", "team-b")}
        assert [namespace for namespace in said if not said[namespace]] == namespaces
        assert all(KEPT in text and "team-" not in text for text in said.values() if text)
    assert f"{DB} {KEPT}" in refusal(fleet, pod("team-b", DB))


def test_every_container_counts_but_not_a_limit_of_none(fleet, enforce):
    enforce(RESOURCES, DB)
    plain = {"name": "plain", "image": "none"}
    asking = pod("team-b", DB)["spec"]["containers"]
    for spec in {"containers": [plain, *asking]}, {"containers": [plain], "initContainers": asking}:
        assert KEPT in refusal(fleet, {**pod("team-b", DB), "spec": spec})
    assert not refusal(fleet, {**pod("team-b", DB), "spec": {"containers": [plain]}})
    assert not refusal(fleet, pod("team-b", DB, 0))


def test_a_claim_is_judged_by_each_class_that_it_may_get(fleet, enforce):
    enforce(RESOURCES, DB)
    alternatives = [
        {"name": "first", "deviceClassName": "other.example.com"},
        {"name": "second", "deviceClassName": "a-io-c.vfio.local"},
    ]
    for request in (
        exactly("a-io-c.vfio.local"),
        exactly("a-io-c.unretained.vfio.local"),
        {"firstAvailable": alternatives},
    ):
        assert KEPT in refusal(fleet, claim("team-b", request))
        assert not refusal(fleet, claim("team-a", request))
    assert not refusal(fleet, claim("team-b", exactly("other.example.com")))


def test_a_pod_from_before_can_still_be_changed(fleet, enforce):
    fleet.plane.apply(earlier := pod("default", DB) | {"metadata": {"name": "earlier"}})
    enforce(RESOURCES, DB)
    assert not fleet.refusal(path_of(earlier), {"metadata": {"labels": {"a": "b"}}})


def test_it_takes_a_fleets_worth_of_long_names(fleet, enforce):
    names = [f"drives.example.com/drive-{number:050}" for number in range(2000)]
    enforce([resource(name, ANY, retainFor="team-a") for name in names], names[-1])
    assert KEPT in refusal(fleet, pod("team-b", names[0]))
    assert not refusal(fleet, pod("team-a", names[1000]))


def test_there_is_no_policy_without_retain_for():
    assert not policy_of([resource(DB, ANY)])
