"""Nodes of a cluster: each a real `serve` on a simulated host, with the chart's own rights."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

from deviceplugin.sim.rig import COMMAND, until
from tests.sim.rig import Rig
from tests.support import GPUS, config, flat, path_of, render, resource

NODES, VFIONODES = "/api/v1/nodes", "/apis/vfio.local/v1alpha1/vfionodes"
PODS, PLUGIN_PODS = "/api/v1/namespaces/default/pods", "/api/v1/namespaces/kube-system/pods"
ACCOUNT = "/api/v1/namespaces/kube-system/serviceaccounts/vfio-vfio-device-plugin"
KUBECTL_VFIO = (sys.executable, "-m", "deviceplugin.cli.kubectl")
GPU = resource(GPUS, {"id": "10de:2236"})


def address(number):
    return f"{number >> 8:04x}:{number & 255:02x}:00.0"


def install(plane):
    """All of the chart but its DaemonSet."""
    values = {"resources": [{**GPU, "api": "dra"}], "cluster": {"enabled": True}}
    for manifest in render(values):
        if manifest["kind"] == "CustomResourceDefinition":
            plane.define(manifest)
        elif manifest["kind"] != "DaemonSet":
            plane.apply(manifest)


def pod_manifest(name, namespace="default", labels=None, limits=None, **spec):
    container = {"name": "main", "image": "none", "resources": {"limits": limits or {}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {"containers": [container], **spec},
    }


class Fleet(ExitStack):
    def __init__(self, plane):
        super().__init__()
        self.plane, self.rigs = plane, []
        self.callback(self._tidy)

    def _tidy(self):
        for path in PODS, PLUGIN_PODS, NODES, VFIONODES, "/api/v1/namespaces/default/events":
            self.plane.api("DELETE", f"{path}?gracePeriodSeconds=0")
        self.plane.api("DELETE", "/apis/resource.k8s.io/v1/resourceslices")
        claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
        for claim in self.plane.api("GET", claims)["items"]:
            self.plane.merge(
                f"{claims}/{claim['metadata']['name']}", {"metadata": {"finalizers": None}}
            )
        self.plane.api("DELETE", claims)

    def register(self, name, labels=None):
        """A ready Node with a ready pod of the plugin. Returns that pod's token."""
        plane = self.plane
        plane.apply(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels or {}}}
        )
        self.set_ready(name, True)
        pod = pod_manifest(
            f"plugin-{name}",
            "kube-system",
            {"vfio.local/reports": "true"},
            nodeName=name,
            serviceAccountName=ACCOUNT.rpartition("/")[2],
        )
        plane.apply(pod)
        running = {"name": "main", "ready": True, "state": {"running": {}}, "image": "none"}
        plane.merge(f"{path_of(pod)}/status", {"status": {"containerStatuses": [running]}})
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": f"plugin-{name}"}}
        return plane.api("POST", f"{ACCOUNT}/token", {"spec": bound})["status"]["token"]

    def set_ready(self, name, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        self.plane.merge(f"{NODES}/{name}/status", {"status": {"conditions": conditions}})

    def node(self, name, devices=2, resources=(GPU,), labels=None, config_map=False):
        rig = self.enter_context(Rig(name))
        self.rigs.append(rig)
        for number in range(1, devices + 1):
            rig.host.add(address(number), group=number)
        rig.configure(config(*resources))
        rig.kubelet.start()
        rig.kubeconfig = self.plane.kubeconfig_for(self.register(name, labels))
        rig.config_map = "vfio-vfio-device-plugin" * config_map
        self.serve(rig)
        return rig

    def serve(self, rig, *options):
        named = ["env", "POD_NAMESPACE=kube-system", f"POD_NAME=plugin-{rig.node_name}"]
        named += [f"CONFIG_MAP={rig.config_map}", *COMMAND]
        rig.serve("--cluster", f"--kubeconfig={rig.kubeconfig}", *options, command=named)

    def allocatable(self, name, resources):
        """As kubelet and the node controller would leave it."""
        has = {key: str(count) for key, count in {"pods": 110, "cpu": 4, **resources}.items()}
        self.plane.merge(
            f"{NODES}/{name}/status", {"status": {"capacity": has, "allocatable": has}}
        )
        self.plane.merge(f"{NODES}/{name}", {"spec": {"taints": None}})

    def namespace(self, name):
        self.plane.api("POST", "/api/v1/namespaces", {"metadata": {"name": name}}, also=[409])

    def grant(self, user, role):
        binding = {
            "metadata": {"name": f"{user}-{role}"},
            "roleRef": {"kind": "ClusterRole", "name": f"vfio-vfio-device-plugin-{role}"},
            "subjects": [{"kind": "User", "name": user}],
        }
        path = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
        self.plane.api("POST", path, binding, also=[409])

    def refusal(self, path, patch):
        answer = self.plane.api(
            "PATCH", f"{path}?dryRun=All", patch, "application/merge-patch+json", [403]
        )
        return answer.get("message", "")

    def events(self):
        listed = self.plane.api("GET", "/api/v1/namespaces/default/events")["items"]
        return {(e["involvedObject"]["name"], e["reason"]): e["message"] for e in listed}

    def status(self, name):
        return self.plane.api("GET", f"{VFIONODES}/{name}", also=[404]).get("status")

    def shows(self, name, **totals):
        def agrees():
            status = self.status(name)
            return (
                isinstance(status, dict) and totals.items() <= status["totals"].items() and status
            )

        return until(agrees, 60, 0.05)

    def writes(self):
        """Of any VFIONode's status, as the API server counts them."""
        pattern = r'apiserver_request_total{.*resource="vfionodes".*verb="PATCH".*} (\d+)'
        return sum(map(int, re.findall(pattern, self.plane.http.get("/metrics").text)))

    def kubectl(self, *arguments, kubeconfig=None, typed=""):
        command = [*KUBECTL_VFIO, *arguments, f"--kubeconfig={kubeconfig or self.plane.kubeconfig}"]
        result = subprocess.run(command, input=typed, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def devices(self, *filters):
        return json.loads(self.kubectl("list", "-o", "json", *filters).stdout)["devices"]

    def why(self, target, **spec):
        if spec:
            self.plane.apply(pod_manifest(target.partition("/")[2], **spec))
        result = self.kubectl("why", target)
        assert result.returncode == 0, result.stderr
        return flat(result.stdout)
