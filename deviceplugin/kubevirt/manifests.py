"""Example workloads that ask for one of our resources: a whole card, where it comes in parts."""

from typing import Any

from deviceplugin.core.names import DOMAIN, device_class
from deviceplugin.core.nodestate import NodeState

Manifest = dict[str, Any]
_NAME = "vfio-example"
_CLAIM = {"name": "devices", "resourceClaimTemplateName": _NAME}


def virtual_machine(state: NodeState, resource: str) -> list[Manifest]:
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts)
    host_devices = [
        {"name": name, "claimName": _CLAIM["name"], "requestName": name}
        if templates
        else {"name": name, "deviceName": part}
        for name, part in parts.items()
    ]
    instance = {
        "domain": {
            "memory": {"guest": "2Gi"},
            "devices": {
                "disks": [{"name": "root", "disk": {"bus": "virtio"}}],
                "hostDevices": host_devices,
            },
        },
        "volumes": [{"name": "root", "containerDisk": {"image": "YOUR-CONTAINER-DISK"}}],
        **({"resourceClaims": [_CLAIM]} if templates else {}),
    }
    spec = {"runStrategy": "Always", "template": {"spec": instance}}
    return [*templates, _manifest("kubevirt.io/v1", "VirtualMachine", spec)]


def pod(state: NodeState, resource: str) -> list[Manifest]:
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts)
    wanted = list(parts.values())
    limits = {"limits": {part: wanted.count(part) for part in wanted}}
    container = {
        "name": "main",
        "image": "busybox",
        "command": ["sh", "-c", "env | grep PCI_RESOURCE; ls /dev/vfio"],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},  # to map memory for DMA
        "resources": {"claims": [{"name": _CLAIM["name"]}]} if templates else limits,
    }
    claims = {"resourceClaims": [_CLAIM]} if templates else {}
    spec = {"restartPolicy": "Never", "containers": [container], **claims}
    return [*templates, _manifest("v1", "Pod", spec)]


def _parts(state: NodeState, resource: str) -> dict[str, str]:
    """The resource of each advertised function of one group, under a name for that entry."""
    first = next(iter(state.pools[resource].offers), None)
    pools = map(state.pool_of, state.inventory.member_ids(first)) if first else ()
    parts = [pool.resource.name for pool in pools if pool] or [resource]
    return {f"device{index}": part for index, part in enumerate(parts)}


def _claim_templates(state: NodeState, parts: dict[str, str]) -> list[Manifest]:
    if not state.pools[parts["device0"]].resource.needs_claim:
        return []
    # KubeVirt takes exactly one device from each request.
    devices: Manifest = {
        "requests": [
            {"name": name, "exactly": {"deviceClassName": device_class(part)}}
            for name, part in parts.items()
        ]
    }
    if len(parts) > 1:
        devices["constraints"] = [{"matchAttribute": f"{DOMAIN}/iommuGroup"}]
    return [
        _manifest("resource.k8s.io/v1", "ResourceClaimTemplate", {"spec": {"devices": devices}})
    ]


def _manifest(api_version: str, kind: str, spec: Manifest) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": _NAME}, "spec": spec}
