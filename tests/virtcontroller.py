"""A stand-in for KubeVirt on the real API server: its kinds, and how its controller makes a pod."""

from collections import Counter

from tests.fleet import PODS, pod_manifest

OWN, INSTANCETYPES = "kubevirt.io/v1", "instancetype.kubevirt.io/v1beta1"
REVISIONS = "/apis/apps/v1/namespaces/default/controllerrevisions"
_KINDS = {
    "KubeVirt": (OWN, "Namespaced", []),
    "VirtualMachine": (OWN, "Namespaced", ["vm"]),
    "VirtualMachineInstance": (OWN, "Namespaced", ["vmi"]),
    "VirtualMachineInstancetype": (INSTANCETYPES, "Namespaced", []),
    "VirtualMachineClusterInstancetype": (INSTANCETYPES, "Cluster", []),
}
_ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


def devices(*names, key="hostDevices"):
    """The part of an instancetype, or of a domain's `devices`, that asks for these resources."""
    return {key: [{"name": f"d{n}", "deviceName": name} for n, name in enumerate(names)]}


def instance_spec(*names, key="hostDevices"):
    return {"domain": {"devices": devices(*names, key=key)}}


def _collection(kind):
    version, scope, _ = _KINDS[kind]
    namespace = "/namespaces/default" if scope == "Namespaced" else ""
    return f"/apis/{version}{namespace}/{kind.lower()}s"


class VirtController:
    """KubeVirt with no name permitted, and with one VM at most, which is called `it`."""

    def __init__(self, fleet):
        self._plane = fleet.plane
        self._tried_version = None
        for kind, (api_version, scope, short_names) in _KINDS.items():
            group, version = api_version.split("/")
            served = {"name": version, "served": True, "storage": True, "schema": _ANY_FIELDS}
            names = {"kind": kind, "plural": f"{kind.lower()}s", "shortNames": short_names}
            definition = {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{kind.lower()}s.{group}"},
                "spec": {"group": group, "scope": scope, "names": names, "versions": [served]},
            }
            self._plane.define(definition)
            fleet.callback(self._plane.api, "DELETE", _collection(kind))
        fleet.callback(self._plane.api, "DELETE", REVISIONS)
        self.permit()

    def make(self, kind, spec, name="it", **more):
        """Makes an object, in the place of any earlier one."""
        self._plane.api("DELETE", f"{_collection(kind)}/{name}", also=[404])
        body = {"apiVersion": _KINDS[kind][0], "kind": kind, "metadata": {"name": name}}
        return self._plane.api("POST", _collection(kind), {**body, "spec": spec, **more})

    def get(self, kind):
        return self._plane.api("GET", f"{_collection(kind)}/it")

    def permit(self, *names, gates=("HostDevices",)):
        entries = [{"resourceName": name, "externalResourceProvider": True} for name in names]
        settings = {
            "permittedHostDevices": {"pciHostDevices": entries},
            "developerConfiguration": {"featureGates": list(gates)},
        }
        self.make("KubeVirt", {"configuration": settings})

    def stopped_vm(self, *names, status=None, **spec):
        template = {"spec": instance_spec(*names)}
        self.make("VirtualMachine", {"template": template, **spec}, status=status or {})

    def start(self, *names, **pod_spec):
        """Makes a VM and its instance, and tries once to make the pod. Returns any pod's UID."""
        self.stopped_vm(*names)
        self._plane.api("DELETE", f"{PODS}/launcher?gracePeriodSeconds=0", also=[404])
        self.make("VirtualMachineInstance", instance_spec(*names))
        return self.sync(**pod_spec)

    def sync(self, **pod_spec):
        """Tries to make the pod, but as KubeVirt does between its waits: if the instance changed.

        Returns the UID of the pod, if it has made one.
        """
        instance = self.get("VirtualMachineInstance")
        if instance["metadata"]["resourceVersion"] == self._tried_version:
            return None
        wanted = Counter(
            d["deviceName"] for d in instance["spec"]["domain"]["devices"]["hostDevices"]
        )
        lists = self.get("KubeVirt")["spec"]["configuration"]["permittedHostDevices"].values()
        if refused := wanted.keys() - {entry["resourceName"] for each in lists for entry in each}:
            problem = f"HostDevice {min(refused)} is not permitted in permittedHostDevices"
            return self._fail(
                instance, f"failed to render launch manifest: {problem} configuration"
            )

        labels = {"kubevirt.io/created-by": instance["metadata"]["uid"]}
        pod = pod_manifest("launcher", labels=labels, limits=wanted, **pod_spec)
        answer = self._plane.api("POST", PODS, pod, also=[403, 422])
        if answer["kind"] == "Pod":
            return answer["metadata"]["uid"]
        event = {
            "metadata": {"generateName": "it-"},
            "involvedObject": {"namespace": "default", "uid": instance["metadata"]["uid"]},
            "reason": "FailedCreate",
            "message": f"Error creating pod: {answer['message']}",
        }
        self._plane.api("POST", "/api/v1/namespaces/default/events", event)
        return self._fail(instance, f"failed to create virtual machine pod: {answer['message']}")

    def _fail(self, instance, message):
        """Sets the condition, which keeps the words of the first failure."""
        if "status" not in instance:
            failed = {"type": "Synchronized", "status": "False", "reason": "FailedCreate"}
            status = {"phase": "Pending", "conditions": [{**failed, "message": message}]}
            path = f"{_collection('VirtualMachineInstance')}/it"
            instance = self._plane.merge(path, {"status": status})
        self._tried_version = instance["metadata"]["resourceVersion"]
