"""The manifests of an example workload: a VM, or a plain pod.

Each function that the workload asks for has a name in it: `device0`, `device1`, and so on. Those
that come through DRA share one claim, whose template is printed first.
"""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from deviceplugin.core.names import DOMAIN, device_class
from deviceplugin.kubevirt.examples import Example
from deviceplugin.kubevirt.supply import Function

Manifest = dict[str, Any]
_NamedCard = dict[str, Function]
"""A card's functions, by their names in the workload."""

DEFAULT_NAME = "vfio-example"
NO_DISK = "YOUR-CONTAINER-DISK"
_CLAIM = "devices"
_SHOW_PCI = "env | grep PCI_RESOURCE; ls /dev/vfio"
_SHOW_USB = "env | grep USB; ls /dev/bus/usb/*"


def virtual_machine(example: Example, name: str, disk: str) -> list[Manifest]:
    """A VirtualMachine that boots the container disk, after its claim template if it needs one."""
    cards = _named(example)
    host_devices = []
    for card in cards:
        for key, function in card.items():
            if _needs_claim(card):
                host_devices.append({"name": key, "claimName": _CLAIM, "requestName": key})
            else:
                host_devices.append({"name": key, "deviceName": function.resource.name})
    instance: Manifest = {
        "domain": {
            "memory": {"guest": "2Gi"},
            "devices": {
                "disks": [{"name": "root", "disk": {"bus": "virtio"}}],
                "hostDevices": host_devices,
            },
        },
        "volumes": [{"name": "root", "containerDisk": {"image": disk}}],
    }
    templates = _claim_templates(example, cards, name)
    if templates:
        instance["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": name}]
    spec = {"runStrategy": "Always", "template": {"spec": instance}}
    return [*templates, _manifest("kubevirt.io/v1", "VirtualMachine", example, name, spec)]


def pod(example: Example, name: str) -> list[Manifest]:
    """A pod that prints what it was granted, after its claim template if it needs one."""
    cards = _named(example)
    commands = (_SHOW_USB if f.resource.is_usb else _SHOW_PCI for f in example.functions())
    resources: Manifest = {}
    container = {
        "name": "main",
        "image": "busybox",
        "command": ["sh", "-c", "; ".join(dict.fromkeys(commands))],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},  # to map memory for DMA
        "resources": resources,
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    by_limit = [function for card in cards if not _needs_claim(card) for function in card.values()]
    if by_limit:
        resources["limits"] = dict(Counter(function.resource.name for function in by_limit))
    templates = _claim_templates(example, cards, name)
    if templates:
        resources["claims"] = [{"name": _CLAIM}]
        spec["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": name}]
    return [*templates, _manifest("v1", "Pod", example, name, spec)]


def _named(example: Example) -> list[_NamedCard]:
    numbers = itertools.count()
    return [{f"device{next(numbers)}": function for function in card} for card in example.cards]


def _needs_claim(card: _NamedCard) -> bool:
    return any(function.resource.needs_claim for function in card.values())


def _claim_templates(example: Example, cards: Sequence[_NamedCard], name: str) -> list[Manifest]:
    """The one ResourceClaimTemplate for the cards that need a claim, or none if none does."""
    claimed = list(filter(_needs_claim, cards))
    if not claimed:
        return []
    requests, constraints = [], []
    for card in claimed:
        # Each function gets a request of its own, since KubeVirt takes one device from a request.
        for key, function in card.items():
            exactly: Manifest = {"deviceClassName": device_class(function.resource.name)}
            if function.device.id in example.pinned:
                exactly["selectors"] = [_by_serial(function.device.serial)]
            requests.append({"name": key, "exactly": exactly})
        if len(card) > 1:  # its functions have to come from one card
            constraint: Manifest = {"matchAttribute": f"{DOMAIN}/iommuGroup"}
            if len(claimed) > 1:  # without this, a constraint is on all requests
                constraint["requests"] = list(card)
            constraints.append(constraint)
    if constraint := _one_partition(claimed):
        constraints.append(constraint)
    devices: Manifest = {"requests": requests}
    if constraints:
        devices["constraints"] = constraints
    spec = {"spec": {"devices": devices}}
    return [_manifest("resource.k8s.io/v1", "ResourceClaimTemplate", example, name, spec)]


def _one_partition(claimed: Sequence[_NamedCard]) -> Manifest:
    """The constraint that the claim's GPUs are an NVLink partition. Empty without `fabric`."""
    gpus = [key for card in claimed for key, function in card.items() if function.resource.fabric]
    if not gpus:
        return {}
    return {"matchAttribute": f"{DOMAIN}/partition{len(gpus)}", "requests": gpus}


def _by_serial(serial: str | None) -> Manifest:
    attributes = f'device.attributes["{DOMAIN}"]'
    expression = f'"serial" in {attributes} && {attributes}.serial == {json.dumps(serial)}'
    return {"cel": {"expression": expression}}


def _manifest(api_version: str, kind: str, example: Example, name: str, spec: Manifest) -> Manifest:
    metadata = {"name": name}
    if namespaces := example.namespaces():
        metadata["namespace"] = namespaces[0]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
