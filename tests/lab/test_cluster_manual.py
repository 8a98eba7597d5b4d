"""The manual's commands for a cluster, as they are typed. They get a fresh one."""

import json
import shutil

import pytest

from tests.lab.cluster import DAEMONSET, LAB_VALUES, PLUGIN_PODS, Cluster
from tests.lab.conftest import EDU
from tests.lab.guest import eventually
from tests.support import TOP, resource

pytestmark = pytest.mark.slow


def test_helm_and_kubectl_as_the_manual_has_them(guests, tmp_path):
    cluster = guests.get(Cluster, f"--share={tmp_path}")

    def helm(verb, **values):
        cluster.write("values.yaml", json.dumps({**LAB_VALUES, **values}))
        image = {"registry.example.com": "localhost"}
        cluster.typed("README.md", "helm install", install=verb, **image)
        eventually(lambda: cluster.api("GET", DAEMONSET)["status"]["numberReady"], 400)

    cluster.sh(f"ln -s {shutil.copy(shutil.which('helm'), tmp_path)} /usr/local/bin")
    cluster.sh(f"ln -s {TOP}/deploy deploy; lab-bind vfio-pci {EDU}")
    helm("install", resources=[resource("example.com/first", {"address": EDU})])
    cluster.allocatable("example.com/first", 1)
    pid, pod = cluster.plugin_pid, {"PLUGIN-POD": cluster.plugin["metadata"]["name"]}

    assert "Faults: 0" in cluster.typed("docs/host.md", "kubectl .* doctor", **pod)
    cluster.typed("docs/host.md", "kubectl .* snapshot", **pod)
    assert cluster.report("list --host-root node.tar.gz")[EDU]["healthy"]

    helm("upgrade", resources=[resource("example.com/second", {"address": EDU})])
    cluster.allocatable("example.com/second", 1)
    assert cluster.plugin_pid == pid

    cluster.sh("helm uninstall vfio -n kube-system")
    eventually(lambda: not cluster.api("GET", PLUGIN_PODS)["items"])
    assert cluster.sh("ls /var/lib/kubelet/device-plugins/*.sock").count("\n") == 1

    image = "localhost/vfio-device-plugin:lab"
    cluster.sh(f"kubectl kustomize deploy | sed 's|image: .*|image: {image}|' | kubectl apply -f -")
    eventually(lambda: "nvidia.com/A10 is registered" in cluster.log, 400)
