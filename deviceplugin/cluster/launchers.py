"""Finds the VM behind one of KubeVirt's pods, so that the pod's Events can go to the VM too.

KubeVirt shows a VM's owner only "Starting" while its pod waits. `kubectl describe` finds an Event
by its object's UID, which only the API server knows. We ask for the VM's instance and not for the
pod, since KubeVirt's own agent on each node may list those already. So a node gains nothing.
"""

from http import HTTPStatus

from deviceplugin.core import names
from deviceplugin.kube.client import ApiClient, ClusterError, Json, as_cluster_error, segment

_API_VERSION = "kubevirt.io/v1"
_LAUNCHER_PREFIX = "virt-launcher-"


async def vm_references(api: ApiClient, pod: Json) -> list[Json]:
    """References to the instance that this pod runs, and to its VM. Empty for any other pod."""
    if not pod["name"].startswith(_LAUNCHER_PREFIX):
        return []
    try:
        with as_cluster_error():
            instance = await _instance_of(api, pod)
            return _references(instance["metadata"]) if instance else []
    except ClusterError as error:
        # KubeVirt is not installed, or the plugin's role is not the chart's.
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return []
        raise


async def _instance_of(api: ApiClient, pod: Json) -> Json | None:
    """The instance that the pod is named after. Of a long name, the pod has only the beginning."""
    path = f"/apis/{_API_VERSION}/namespaces/{segment(pod['namespace'])}/virtualmachineinstances"
    if name := names.vm_of_launcher(pod["name"]):
        found, _ = await api.items(path, {"fieldSelector": f"metadata.name={name}"})
        return found[0] if found else None
    async for page in api.pages(path):
        instances: list[Json] = page["items"]
        for instance in instances:
            if pod["uid"] in ((instance.get("status") or {}).get("activePods") or ()):
                return instance
    return None


def _references(instance: Json) -> list[Json]:
    """The references to an instance with this metadata, and to the VM that owns it."""
    owners = instance.get("ownerReferences") or ()
    objects = [{**instance, "kind": "VirtualMachineInstance"}]
    objects += (owner for owner in owners if owner["kind"] == "VirtualMachine")
    where = {"apiVersion": _API_VERSION, "namespace": instance["namespace"]}
    return [where | {key: each[key] for key in ("kind", "name", "uid")} for each in objects]
