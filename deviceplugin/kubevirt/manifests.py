"""Example workloads that ask for one of our resources: a VM, or a plain pod.

Where the functions of a unit are offered one by one, such as a GPU and its audio, the workload asks
for all of them. Each function is then one *part* of what it asks for.
"""

import json
from collections import Counter
from typing import Any

from deviceplugin.core.names import DOMAIN, device_class
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.state.nodestate import NodeState

Manifest = dict[str, Any]
_NAME = "vfio-example"
_SHOW_PCI = "env | grep PCI_RESOURCE; ls /dev/vfio"
_SHOW_USB = "env | grep USB; ls /dev/bus/usb/*"
_CLAIM = {"name": "devices", "resourceClaimTemplateName": _NAME}


def pinned_serial(state: NodeState, resource: str, asked: str | None) -> str | None:
    """The serial of the device that a workload is always to get, spelled as the device has it.

    If the user has `asked` for none, it is that of the resource's first drive, if there is a drive.
    Raises Refused if the serial is unknown, or if the workload has no way to choose by it.
    """
    pool = state.pools[resource]
    devices = [offer.device for offer in pool.offers.values()]
    candidates = devices if asked else [device for device in devices if device.is_storage]
    serials = {device.serial.lower(): device.serial for device in candidates if device.serial}
    if asked is None:
        return next(iter(serials.values()), None)
    serial = serials.get(asked.strip().lower())
    if not serial:
        problem = f"{resource} has no device with the serial {asked} on this node"
        raise Refused(Reason(Cause.GONE, problem, run("list")))
    if len(devices) > 1 and not pool.resource.needs_claim:
        problem = f"only a claim can choose among the {len(devices)} devices of {resource}"
        remedy = "give each a name, as `doctor` prints them"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    return serial


def virtual_machine(state: NodeState, resource: str, serial: str | None) -> list[Manifest]:
    """A VirtualMachine that uses the resource, after its claim template if it needs one."""
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts, serial)
    host_devices = []
    for name, part_resource in parts.items():
        if templates:
            host_devices.append({"name": name, "claimName": _CLAIM["name"], "requestName": name})
        else:
            host_devices.append({"name": name, "deviceName": part_resource})
    instance: Manifest = {
        "domain": {
            "memory": {"guest": "2Gi"},
            "devices": {
                "disks": [{"name": "root", "disk": {"bus": "virtio"}}],
                "hostDevices": host_devices,
            },
        },
        "volumes": [{"name": "root", "containerDisk": {"image": "YOUR-CONTAINER-DISK"}}],
    }
    if templates:
        instance["resourceClaims"] = [_CLAIM]
    spec = {"runStrategy": "Always", "template": {"spec": instance}}
    return [*templates, _manifest("kubevirt.io/v1", "VirtualMachine", spec)]


def pod(state: NodeState, resource: str, serial: str | None) -> list[Manifest]:
    """A pod that prints what it was granted, after its claim template if it needs one."""
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts, serial)
    container: Manifest = {
        "name": "main",
        "image": "busybox",
        "command": ["sh", "-c", _SHOW_USB if state.pools[resource].resource.is_usb else _SHOW_PCI],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},  # to map memory for DMA
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    if templates:
        container["resources"] = {"claims": [{"name": _CLAIM["name"]}]}
        spec["resourceClaims"] = [_CLAIM]
    else:
        container["resources"] = {"limits": dict(Counter(parts.values()))}
    return [*templates, _manifest("v1", "Pod", spec)]


def _parts(state: NodeState, resource: str) -> dict[str, str]:
    """The resource of each part, by the part's name in the workload: `device0`, `device1`, …

    The parts are the offered functions in the unit of the resource's first device.
    """
    resources = []
    if first_device := next(iter(state.pools[resource].offers), None):
        for member in state.inventory.member_ids(first_device):
            if pool := state.pool_of(member):
                resources.append(pool.resource.name)
    return {f"device{index}": name for index, name in enumerate(resources or [resource])}


def _claim_templates(state: NodeState, parts: dict[str, str], serial: str | None) -> list[Manifest]:
    """The one ResourceClaimTemplate for the parts, or none if they need no claim."""
    if not state.pools[parts["device0"]].resource.needs_claim:
        return []
    # Each part gets a request of its own, since KubeVirt takes exactly one device from a request.
    requests: list[Manifest] = [
        {"name": name, "exactly": {"deviceClassName": device_class(resource)}}
        for name, resource in parts.items()
    ]
    if serial:
        attributes = f'device.attributes["{DOMAIN}"]'
        pinned = f'"serial" in {attributes} && {attributes}.serial == {json.dumps(serial)}'
        requests[0]["exactly"]["selectors"] = [{"cel": {"expression": pinned}}]
    devices: Manifest = {"requests": requests}
    if len(parts) > 1:  # they have to come from one unit
        devices["constraints"] = [{"matchAttribute": f"{DOMAIN}/iommuGroup"}]
    spec = {"spec": {"devices": devices}}
    return [_manifest("resource.k8s.io/v1", "ResourceClaimTemplate", spec)]


def _manifest(api_version: str, kind: str, spec: Manifest) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": _NAME}, "spec": spec}
