"""The guest's one-node cluster, with the plugin installed from the chart and the built image."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.lab.guest import Guest, eventually
from tests.support import TOP, path_of, render

PODS = "/api/v1/namespaces/default/pods"
PLUGIN_PODS = "/api/v1/namespaces/kube-system/pods"
DAEMONSET = "/apis/apps/v1/namespaces/kube-system/daemonsets/vfio-vfio-device-plugin"
CONTROLLER = "/apis/apps/v1/namespaces/kube-system/deployments/vfio-vfio-device-plugin-controller"
RETAIN_FOR_POLICY = "vfio-vfio-device-plugin-retain-for"
LAB_VALUES = {"image": {"tag": "lab", "pullPolicy": "Never"}}

# A workload's first act is to look for a live process of any earlier holder of its group.
WORKLOAD = """
trap '' TERM
exec >> /shared/$POD_UID.out 2>&1
for node in /dev/vfio/[0-9]*; do
    for file in /shared/${node##*/}.*.pid; do
        [ -f $file ] && read other < $file && [ -d /proc/$other ] && echo OVERLAP
    done
    echo $$ > /shared/${node##*/}.$POD_UID.pid
    [ -n "$NEVER_OPEN" ] || { command exec 3<> $node && echo opened; }
done
env | grep "PCI\\|USB"
echo $$ > /shared/any.$POD_UID.pid
echo nodes: /dev/vfio/*
eval "$THEN"
echo started $$
exec sleep inf
"""
QEMU = """exec 3>&-; printf 'info pci\\nquit\\n' | /usr/bin/qemu-system-x86_64 -accel tcg -m 32 -S \
-nodefaults -display none -monitor stdio {} | grep 'PCI device'"""


def qemu(*variables):
    return QEMU.format(" ".join(f"-device vfio-pci,host=${name}" for name in variables))


def pod_spec(limits=None, *, claim=None, user=0, opens=True, then="", grace=300, shares=False):
    volumes = {"/shared": "/run/shared"}
    if "/usr/bin/" in then:
        volumes |= {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
    if shares:  # this checkout, and the Python that runs it
        volumes |= {
            str(path): str(path) for path in (TOP, sys.prefix, sys.base_prefix) if path != "/usr"
        }
    container = {
        "name": "main",
        "image": "lab/busybox:1",
        "command": ["sh", "-c", WORKLOAD.replace("$$", "$$$$")],  # Kubernetes halves them
        "env": [
            {"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            {"name": "NEVER_OPEN", "value": "" if opens else "1"},
            {"name": "THEN", "value": then},
        ],
        "resources": {"claims": [{"name": "device"}]} if claim else {"limits": limits},
        "securityContext": {"runAsUser": user, "capabilities": {"add": ["IPC_LOCK"]}},
        "volumeMounts": [{"name": f"v{i}", "mountPath": path} for i, path in enumerate(volumes)],
    }
    return {
        "hostPID": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": grace,
        "containers": [container],
        "volumes": [
            {"name": f"v{i}", "hostPath": {"path": p}} for i, p in enumerate(volumes.values())
        ],
        **({"resourceClaims": [{"name": "device", **claim}]} if claim else {}),
    }


class Pod:
    def __init__(self, cluster, body):
        self._cluster = cluster
        self.name, self.uid = body["metadata"]["name"], body["metadata"]["uid"]
        self.namespace = body["metadata"]["namespace"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    @property
    def output(self):
        return self._cluster.read(f"/run/shared/{self.uid}.out")

    @property
    def status(self):
        return self._cluster.api("GET", self.path)["status"]

    @property
    def pid(self):
        return int(re.findall(r"started (\d+)", self.output)[-1])

    @property
    def events(self):
        path = f"/api/v1/events?fieldSelector=involvedObject.uid={self.uid}"
        return "\n".join(event["message"] for event in self._cluster.api("GET", path)["items"])

    def started(self):
        def done():
            status = self.status
            assert status["phase"] != "Failed", status
            return "started" in self.output

        eventually(done)
        return self

    def has_it_alone(self):
        output = self.started().output
        return "opened" in output and "OVERLAP" not in output

    def waits(self):
        """Until the plugin has it at the gate, behind a holder."""
        eventually(
            lambda: re.search(
                f"pod ({self.namespace}/{self.name}|{self.uid}) waits", self._cluster.log
            )
        )
        assert (self.output, self.status["phase"]) == ("", "Pending")
        return self

    def delete(self, *, force=False):
        self._cluster.api("DELETE", self.path + "?gracePeriodSeconds=0" * force)

    def force_while_terminating(self):
        """Kubelet then frees its device at once, and lets it live out its grace period."""
        self.delete()
        eventually(lambda: f'podUID="{self.uid}" containerName="main"' in self._kills())
        self.delete(force=True)

    def _kills(self):
        return self._cluster.sh(
            "grep 'Killing container with a grace' /var/log/kubelet.log || true"
        )

    def end(self):
        self._cluster.end(self.pid)


class Cluster(Guest):
    GATES = ""

    def __init__(self, *options):
        images = self.images()
        super().__init__(*(f"--share={image.parent}" for image in images), *options)
        self._made, self._namespaces = [], {"default"}
        try:
            up = f"GATES={self.GATES} lab-cluster up {' '.join(map(str, images))}"
            self.sh(f"mkdir -m 777 /run/shared; {up}", 900)
        except BaseException:
            self.close()
            raise

    def images(self):
        return [Path(subprocess.check_output([TOP / "lab/plugin-image"], text=True).strip())]

    def reboot(self):
        super().reboot()
        self.sh("mkdir -pm 777 /run/shared; lab-cluster up", 900)

    def api(self, method, path, body=None, kind="application/json", also=()):
        status, text = self.ask("api", method, path, body, kind)
        assert status < 300 or status in also, f"{method} {path}: {text}"
        return json.loads(text)

    def apply(self, manifest, manager="tests", subresource=""):
        path = f"{path_of(manifest)}{subresource}?fieldManager={manager}&force=true"
        return self.api("PATCH", path, manifest, "application/apply-patch+yaml")

    def make(self, api_version, kind, name, spec, **metadata):
        """Until the end of the test."""
        manifest = {
            "apiVersion": api_version,
            "kind": kind,
            "metadata": {"name": name, **metadata},
            "spec": spec,
        }
        self._made.append(path_of(manifest))
        return self.apply(manifest)

    def pod(self, name, *arguments, restart="Never", namespace="default", **keywords):
        spec = {**pod_spec(*arguments, **keywords), "restartPolicy": restart}
        body = {"metadata": {"generateName": f"{name}-"}, "spec": spec}
        return Pod(self, self.api("POST", PODS.replace("default", namespace), body))

    def hand_over(self, old, *arguments, **keywords):
        """Returns the pod that has waited for the force-deleted one."""
        old.force_while_terminating()
        new = self.pod("new", *arguments, **keywords).waits()
        old.end()
        assert new.has_it_alone()
        return new

    def namespace(self, name):
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name}}, also=[409])
        self._namespaces.add(name)
        account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
        eventually(lambda: self.ask("api", "GET", account, None, "application/json")[0] == 200)

    def exists(self, pod):
        return self.ask("api", "GET", pod.path, None, "application/json")[0] == 200

    def pods(self):
        return [Pod(self, body) for body in self.api("GET", PODS)["items"]]

    def tidy(self):
        while self._made:
            self.api("DELETE", self._made.pop(), also=[404])
        for kind in "validatingadmissionpolicybindings", "validatingadmissionpolicies":
            policy = f"/apis/admissionregistration.k8s.io/v1/{kind}/{RETAIN_FOR_POLICY}"
            self.api("DELETE", policy, also=[404])  # `install` removes nothing
        paths = [
            f"{PODS.replace('default', each)}?gracePeriodSeconds=1" for each in self._namespaces
        ]

        def are_gone():
            return not [pod for path in paths for pod in self.api("DELETE", path)["items"]]

        are_gone()
        self.run("kill -9 $(cat /run/shared/*.pid)")
        eventually(are_gone)
        self.sh("rm -f /run/shared/*")

    def install(self, values, *, edit=None, ready=True):
        """Apply the chart, and wait for a pod that runs what it now says."""
        manifests = {
            each["kind"] + each["metadata"]["name"]: each
            for each in render({**LAB_VALUES, **values})
        }
        for manifest in sorted(manifests.values(), key=lambda each: each["kind"] == "DaemonSet"):
            if edit and manifest["kind"] == "DaemonSet":
                edit(manifest["spec"]["template"]["spec"])
            self.apply(manifest)
        eventually(lambda: self._rolled_out(ready), 400)
        mounted = (
            f"/var/lib/kubelet/pods/{self.plugin['metadata']['uid']}/volumes/*/config/config.yaml"
        )

        def is_mounted():
            return yaml.safe_load(self.read(mounted)) == {"resources": values["resources"]}

        if ready and "resources" in values and not is_mounted():
            # Kubelet refreshes a pod's ConfigMaps about once a minute, or when the pod changes.
            note = {"metadata": {"annotations": {"refresh": str(next(self._serials))}}}
            self.api(
                "PATCH",
                f"{PLUGIN_PODS}/{self.plugin['metadata']['name']}",
                note,
                "application/merge-patch+json",
            )
            eventually(is_mounted)

    def stop_plugin(self):
        """Until the next `install`. The rest of the chart stays."""
        self.api("DELETE", DAEMONSET, also=[404])
        self.api("DELETE", CONTROLLER, also=[404])
        eventually(lambda: not self.api("GET", PLUGIN_PODS)["items"])

    def _rolled_out(self, ready):
        body = self.api("GET", DAEMONSET)
        status = body["status"]
        current = status.get("observedGeneration") == body["metadata"]["generation"]
        updated = current and status.get("updatedNumberScheduled") == 1
        return updated and (not ready or status["numberReady"] == 1) and self.plugin

    def runs(self, version):
        pod = self._rolled_out(ready=True)
        return pod and pod["spec"]["containers"][0]["image"].endswith(f":{version}")

    @property
    def plugin(self):
        ours = "labelSelector=app.kubernetes.io/name=vfio-device-plugin"
        pods = self.api("GET", f"{PLUGIN_PODS}?{ours}")["items"]
        return (
            pods[0] if len(pods) == 1 and "deletionTimestamp" not in pods[0]["metadata"] else None
        )

    @property
    def plugin_pid(self):
        return int(self.sh("pgrep -f '^/opt/venv/bin/python.* serve'"))

    @property
    def log(self):
        return self.read("/var/log/pods/kube-system_vfio*/*/*.log")

    def in_plugin(self, command):
        return self.sh(
            f"kubectl -n kube-system exec {self.plugin['metadata']['name']} -c plugin -- {command}"
        )

    def metrics(self):
        return self.sh(f"busybox wget -qO- http://{self.plugin['status']['podIP']}:9400/metrics")

    def allocatable(self, resource, count):
        def counted():
            return self.api("GET", "/api/v1/nodes/lab")["status"]["allocatable"].get(resource, "0")

        eventually(lambda: counted() == str(count))

    def restart_kubelet(self, resource, flags=""):
        registered = f"{resource} is registered with kubelet"
        before = self.log.count(registered)
        self.sh(f"lab-cluster stop-kubelet; KUBELET_ARGS={flags} lab-cluster start-kubelet")
        eventually(lambda: self.log.count(registered) > before)
