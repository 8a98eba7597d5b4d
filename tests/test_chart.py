import json
import re
import shutil
import subprocess

import pytest
import yaml

import deviceplugin
from deviceplugin.config import scalars, schema, wrappers
from tests.support import CHART, TOP, helm, render, resource

GPU = resource("a.io/gpu", {"class": "0300", "vendor": "1e04"})
ON_DEMAND = {**GPU, "prepare": {"onDemand": True}}
ON = {"enabled": True}
EVERYTHING = {
    "resources": [{**GPU, "api": "dra"}],
    "prepare": {"watch": True},
    "cluster": ON,
    "networkPolicy": ON,
    "metrics": {"podMonitor": ON, "rules": ON, "dashboard": ON},
}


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
        ({"serveAll": True, "updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}, "must be 0"),
        ({"serveAll": True, "updateStrategy": {"rollingUpdate": {"maxSurge": "5%"}}}, "must be 0"),
        ({"resources": [ON_DEMAND], "prepare": {"watch": True}}, "`onDemand` needs"),
        ({"resources": [ON_DEMAND], "prepare": ON, "cluster": ON}, "`onDemand` needs"),
        ({"serveAll": True, "image": {"digest": "abc"}}, "digest"),
        ({"serveAll": True, "podLabels": {"a": True}}, "podLabels"),
    ],
)
def test_the_install_stops_and_says_why(values, cause):
    result = helm(values)
    assert result.returncode and cause in result.stderr


def test_the_controller_comes_with_on_demand_runs_unprivileged_and_gives_nodes_no_right():
    values = {**EVERYTHING, "resources": [ON_DEMAND], "podLabels": {"team": "a"}}
    without = render(values | {"controller": {"enabled": False}})
    assert [
        each for each in render(EVERYTHING) + without if "controller" in each["metadata"]["name"]
    ] == []
    added = {each["kind"]: each for each in render(values) if each not in without}
    assert {each["metadata"]["name"] for each in added.values()} == {
        "vfio-vfio-device-plugin-controller"
    }
    assert {"PodMonitor", "NetworkPolicy", "ValidatingAdmissionPolicyBinding"} < added.keys()

    template = added["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert container["securityContext"]["runAsNonRoot"] and "volumes" not in template["spec"]
    assert {"livenessProbe", "readinessProbe"} < container.keys()
    labels = template["metadata"]["labels"].items()
    (plugin,) = [each for each in without if each["kind"] == "DaemonSet"]
    assert not plugin["spec"]["selector"]["matchLabels"].items() <= labels
    assert added["PodMonitor"]["spec"]["selector"]["matchLabels"].items() <= labels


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


def test_dra_brings_its_classes_and_policies():
    manifests = by_kind(resources=[{**GPU, "api": "dra"}])
    assert {"ClusterRole", "DeviceClass", "ValidatingAdmissionPolicyBinding"} <= manifests.keys()


def test_only_serve_gets_the_token():
    spec = pod(cluster={"enabled": True}, prepare={"watch": True})
    mounts = [[each["name"] for each in c["volumeMounts"]] for c in spec["containers"]]
    assert ["kube-api-access" in each for each in mounts] == [True, False]
    assert not spec["automountServiceAccountToken"]


def test_alerts_can_be_left_out_and_labelled():
    rules = {"enabled": True, "disabled": ["VfioPluginDown"], "alertLabels": {"team": "gpu"}}
    made = by_kind(metrics={"rules": rules, "podMonitor": {"enabled": True, "interval": "15s"}})
    alerts = made["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert alerts[0]["labels"] == {"severity": "critical", "team": "gpu"}
    assert made["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["interval"] == "15s"
    names = [each["alert"] for each in alerts]
    assert "VfioPluginDown" not in names
    assert not helm({"serveAll": True, "metrics": {"rules": {"disabled": names}}}).returncode
    assert helm({"serveAll": True, "metrics": {"rules": {"disabled": ["VfioTypo"]}}}).returncode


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
    known = json.loads((CHART / "values.schema.json").read_text())
    definitions = known["definitions"]
    assert known["properties"].keys() == {"resources", *wrappers.CHART_KEYS}
    assert definitions["selector"]["properties"].keys() == scalars.SELECTOR_VALUES.keys()
    assert definitions["resource"]["properties"].keys() == set(schema.RESOURCE_KEYS)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == deviceplugin.__version__


@pytest.mark.parametrize(
    "path", sorted(TOP.glob("examples/config-*.yaml")), ids=lambda path: path.name
)
def test_each_example_configuration_serves_as_values_too(path):
    (text,) = [
        m["data"]["config.yaml"] for m in render(path.read_text()) if m["kind"] == "ConfigMap"
    ]
    assert schema.parse(text.encode(), "chart") == schema.load(str(path))


def test_the_alerts_and_the_manuals_query_pass_promtools_tests():
    (query,) = re.findall("^sum by .*", (TOP / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert query in (TOP / "tests/data/alerts-test.yaml").read_text()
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


@pytest.mark.parametrize(
    ("given", "rolling"),
    [
        ({}, {"maxSurge": 0, "maxUnavailable": "10%"}),
        ({"rollingUpdate": {"maxUnavailable": 3}}, {"maxSurge": 0, "maxUnavailable": 3}),
        ({"type": "OnDelete"}, None),
    ],
)
def test_an_update_takes_a_share_of_the_nodes_and_never_surges(given, rolling):
    strategy = by_kind(updateStrategy=given)["DaemonSet"]["spec"]["updateStrategy"]
    assert strategy.get("rollingUpdate") == rolling


def test_labels_reach_every_object_but_never_the_selector():
    selector = {
        "app.kubernetes.io/name": "vfio-device-plugin",
        "app.kubernetes.io/instance": "vfio",
    }
    common = {"team": "no", "app.kubernetes.io/name": "other"}
    manifests = render({**EVERYTHING, "commonLabels": common, "podLabels": {"tier": "1"}})
    for manifest in manifests:
        assert manifest["metadata"]["labels"].items() >= {**selector, "team": "no"}.items()
    (spec,) = [manifest["spec"] for manifest in manifests if manifest["kind"] == "DaemonSet"]
    assert spec["selector"] == {"matchLabels": selector}
    added = {"team": "no", "tier": "1", "vfio.local/reports": "true"}
    assert spec["template"]["metadata"]["labels"] == selector | added


@pytest.mark.parametrize(
    ("override", "name"), [("nameOverride", "vfio-gpus"), ("fullnameOverride", "gpus")]
)
def test_a_name_override_reaches_every_reference(override, name):
    result = helm({**EVERYTHING, override: "gpus"})
    assert f"system:serviceaccount:kube-system:{name}'" in result.stdout
    assert "vfio-vfio-device-plugin" not in result.stdout


def test_a_digest_and_the_extras_reach_the_containers():
    digest, mount = "sha256:" + "a" * 64, {"name": "ids", "mountPath": "/usr/share/hwdata"}
    spec = pod(
        image={"tag": "1", "digest": digest},
        prepare={"watch": True},
        extraArgs=["--node-label=a=b: c"],
        extraVolumes=[volume := {"name": "ids", "emptyDir": {}}],
        extraVolumeMounts=[mount],
    )
    assert volume in spec["volumes"] and spec["containers"][0]["args"][-1] == "--node-label=a=b: c"
    for container in spec["containers"]:
        assert container["image"] == f"localhost/vfio-device-plugin:1@{digest}"
        assert mount in container["volumeMounts"]


def test_the_network_policy_admits_only_scrapes():
    peers = [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]
    policy = by_kind(networkPolicy={**ON, "from": peers})["NetworkPolicy"]["spec"]
    assert policy["ingress"] == [{"from": peers, "ports": [{"port": "metrics", "protocol": "TCP"}]}]


def test_an_old_kubernetes_is_refused_and_a_vendors_version_is_not():
    assert "1.30" in helm({"serveAll": True}, "--kube-version=1.29.9").stderr
    assert helm({"serveAll": True}, "--kube-version=1.30.4-eks-1").returncode == 0


@pytest.mark.parametrize("values", [{"resources": [GPU]}, EVERYTHING])
def test_the_released_defaults_do_for_the_new_ones_as_under_reuse_values(values, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(TOP / "tests/data/format-1/values.yaml", chart)
    assert helm(values, chart=chart).stdout == helm(values).stdout != ""


def test_the_api_server_accepts_all_of_it(control_plane, tmp_path):
    values = {**EVERYTHING, "metrics": {"dashboard": ON}, "commonLabels": {"team": "no"}}
    (file := tmp_path / "all.yaml").write_text(helm(values).stdout)
    applied = control_plane.kubectl("apply", "--dry-run=server", "-f", str(file))
    assert len(applied.splitlines()) == len(render(values))


@pytest.mark.parametrize("how", ["--server-side=true", "--server-side=false"])
@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_service_account_that_is_no_longer_needed_leaves_the_pod(
    control_plane, tmp_path, how, rolled_back
):
    """Helm deletes the account, and a DaemonSet that still named it could make no pod."""
    with_account, without = (by_kind(cluster={"enabled": on})["DaemonSet"] for on in (True, False))
    if rolled_back:  # the chart of 0.1.0 names none
        for key in "serviceAccount", "serviceAccountName":
            without["spec"]["template"]["spec"].pop(key, None)
    for manifest in with_account, without:
        manifest["metadata"]["name"] = "changing"
        (file := tmp_path / "manifest").write_text(json.dumps(manifest))
        stored = json.loads(control_plane.kubectl("apply", how, "-ojson", "-f", str(file)))
    control_plane.kubectl("delete", "-f", str(file))
    assert stored["spec"]["template"]["spec"].get("serviceAccountName", "default") == "default"
