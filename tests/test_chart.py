import json
import subprocess

import pytest
import yaml

import deviceplugin
from deviceplugin.config import scalars, schema
from tests.support import CHART, TOP, helm, render, resource

GPU = resource("a.io/gpu", {"class": "0300", "vendor": "1e04"})


def by_kind(**values):
    return {manifest["kind"]: manifest for manifest in render({"resources": [GPU], **values})}


def pod(**values):
    return by_kind(**values)["DaemonSet"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "set `resources`"),
        ({"resources": [GPU], "serveAll": True}, "not both"),
        ("resources: [{name: a.io/x, selectors: [{class: 0300}]}]", "class"),
        ("resources: [{name: a.io/x, selectors: [{vendor: [1e04]}]}]", "vendor"),
        (
            {"resources": [{**GPU, "handoffGuard": True}], "handoffGuard": "pods"},
            "drops the rights",
        ),
    ],
)
def test_the_install_stops_and_says_why(values, cause):
    result = helm(values)
    assert result.returncode and cause in result.stderr


def test_the_pod_has_just_the_rights_that_the_guard_needs():
    least = {
        "runAsUser": 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "seccompProfile": {"type": "RuntimeDefault"},
        "capabilities": {"drop": ["ALL"]},
    }
    full, light = pod(), pod(handoffGuard="pods")
    assert light["containers"][0]["securityContext"] == least and "hostPID" not in light
    assert full["hostPID"] and full["containers"][0]["securityContext"] == {
        **least,
        "capabilities": {"drop": ["ALL"], "add": ["SYS_PTRACE", "DAC_READ_SEARCH"]},
        "appArmorProfile": {"type": "Unconfined"},
    }
    assert (
        not {"hostNetwork", "initContainers"} & full.keys()
        and not full["automountServiceAccountToken"]
    )
    mounts = full["containers"][0]["volumeMounts"]
    assert {m["mountPath"]: m["readOnly"] for m in mounts if m["mountPath"].startswith("/sys")} == {
        "/sys/devices": True,
        "/sys/fs/cgroup": True,
    }


def test_an_edit_of_resources_changes_the_config_map_alone():
    one, other = (
        by_kind(),
        by_kind(resources=[resource("a.io/nic", {"address": "0000:01:00.0"}, cdi=True)]),
    )
    assert one.keys() == {"ConfigMap", "DaemonSet"} and one["DaemonSet"] == other["DaemonSet"]
    loaded = schema.parse(one["ConfigMap"]["data"]["config.yaml"].encode(), "config.yaml")
    assert loaded.resources[0].selectors == ({"class": {"0300"}, "vendor": {"1e04"}},)


def test_the_device_plugin_directory_does_not_follow_kubelets_root():
    paths = {
        volume.get("hostPath", {}).get("path") for volume in pod(kubeletDir="/data/k")["volumes"]
    }
    assert {"/var/lib/kubelet/device-plugins", "/data/k/pod-resources"} <= paths


def test_dra_brings_its_token_classes_and_policies():
    manifests = by_kind(resources=[{**GPU, "api": "dra"}])
    assert {"ClusterRole", "DeviceClass", "ValidatingAdmissionPolicyBinding"} <= manifests.keys()
    assert manifests["DaemonSet"]["spec"]["template"]["spec"]["automountServiceAccountToken"]


def test_the_optional_parts_render():
    optional = {"enabled": True, "labels": {"release": "x"}}
    manifests = by_kind(
        metrics={"podMonitor": optional, "rules": optional}, openshift={"scc": "privileged"}
    )
    assert manifests["PodMonitor"]["metadata"]["labels"]["release"] == "x"
    assert manifests["PrometheusRule"]["spec"] == yaml.safe_load(
        (CHART / "files/alerts.yaml").read_text()
    )
    assert [rule["verbs"] for rule in manifests["ClusterRole"]["rules"]] == [["use"]]
    assert pod(seLinuxOptions={"type": "spc_t"})["containers"][0]["securityContext"][
        "seLinuxOptions"
    ] == {"type": "spc_t"}


def test_the_chart_knows_the_same_keys_and_version_as_the_code():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    assert definitions["selector"]["properties"].keys() == scalars.SELECTOR_VALUES.keys()
    assert definitions["resource"]["properties"].keys() == set(schema.RESOURCE_KEYS)
    assert (
        yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == deviceplugin.__version__
    )


@pytest.mark.parametrize(
    "path", sorted(TOP.glob("examples/config-*.yaml")), ids=lambda path: path.name
)
def test_each_example_configuration_serves_as_values_too(path):
    (text,) = [
        m["data"]["config.yaml"] for m in render(path.read_text()) if m["kind"] == "ConfigMap"
    ]
    assert schema.parse(text.encode(), "chart") == schema.load(str(path))


def test_the_alerts_pass_promtools_tests():
    result = subprocess.run(
        ["promtool", "test", "rules", TOP / "tests/data/alerts-test.yaml"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_prepare_is_the_only_privileged_part_whether_it_runs_once_or_watches():
    once, watching = pod(prepare={"enabled": True}), pod(prepare={"watch": True, "restore": True})
    assert once["initContainers"][0]["args"] == ["prepare", "--exit-zero"]
    serve, sidecar = watching["containers"]
    assert {"--watch", "--restore"} <= set(sidecar["args"]) and "initContainers" not in watching
    assert sidecar["securityContext"]["privileged"] and serve == pod()["containers"][0]
    assert pod(prepare={"watch": True, "restore": True}, resources=[]) == watching
