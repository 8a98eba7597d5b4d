"""Example workloads that ask for one of our resources: a whole card, where it comes in parts."""

import json
from typing import Any

from deviceplugin.core.names import DOMAIN, device_class
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.state.nodestate import NodeState

Manifest = dict[str, Any]
_NAME = "vfio-example"
_SHOW_PCI, _SHOW_USB = "env | grep PCI_RESOURCE; ls /dev/vfio", "env | grep USB; ls /dev/bus/usb/*"
_CLAIM = {"name": "devices", "resourceClaimTemplateName": _NAME}


def pinned_serial(state: NodeState, resource: str, asked: str | None) -> str | None:
    """The drive that a workload is to come back to: the one asked for, or else the first."""
    pool = state.pools[resource]
    devices = [offer.device for offer in pool.offers.values()]
    serials = {d.serial.lower(): d.serial for d in devices if d.serial and (asked or d.is_storage)}
    if asked is None:
        return next(iter(serials.values()), None)
    if not (serial := serials.get(asked.strip().lower())):
        problem = f"{resource} has no device with the serial {asked} on this node"
        raise Refused(Reason(Cause.GONE, problem, run("list")))
    if len(devices) > 1 and not pool.resource.needs_claim:
        problem = f"only a claim can choose among the {len(devices)} devices of {resource}"
        raise Refused(
            Reason(Cause.UNSUPPORTED, problem, "give each a name, as `doctor` prints them")
        )
    return serial


def virtual_machine(state: NodeState, resource: str, serial: str | None) -> list[Manifest]:
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts, serial)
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


def pod(state: NodeState, resource: str, serial: str | None) -> list[Manifest]:
    parts = _parts(state, resource)
    templates = _claim_templates(state, parts, serial)
    wanted = list(parts.values())
    limits = {"limits": {part: wanted.count(part) for part in wanted}}
    container = {
        "name": "main",
        "image": "busybox",
        "command": ["sh", "-c", _SHOW_USB if state.pools[resource].resource.is_usb else _SHOW_PCI],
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


def _claim_templates(state: NodeState, parts: dict[str, str], serial: str | None) -> list[Manifest]:
    if not state.pools[parts["device0"]].resource.needs_claim:
        return []
    # KubeVirt takes exactly one device from each request.
    devices: Manifest = {
        "requests": [
            {"name": name, "exactly": {"deviceClassName": device_class(part)}}
            for name, part in parts.items()
        ]
    }
    if serial:
        attributes = f'device.attributes["{DOMAIN}"]'
        pinned = f'"serial" in {attributes} && {attributes}.serial == {json.dumps(serial)}'
        devices["requests"][0]["exactly"]["selectors"] = [{"cel": {"expression": pinned}}]
    if len(parts) > 1:
        devices["constraints"] = [{"matchAttribute": f"{DOMAIN}/iommuGroup"}]
    return [
        _manifest("resource.k8s.io/v1", "ResourceClaimTemplate", {"spec": {"devices": devices}})
    ]


def _manifest(api_version: str, kind: str, spec: Manifest) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": _NAME}, "spec": spec}
