"""Carries other plugins' resources over under the same names, so that no VM spec has to change."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.report import kubevirt
from deviceplugin.report.drafts import Draft
from deviceplugin.report.foreign import SriovResource

_SRIOV_KEYS = {
    "vendors": "vendor",
    "devices": "device",
    "drivers": "driver",
    "pciaddresses": "address",
}
_SRIOV_PARENT_KEYS = ("pfnames", "rootdevices")
_SRIOV_UNSUPPORTED = (
    "linkTypes",
    "acpiIndexes",
    "isRdma",
    "needVhostNet",
    "ddpProfiles",
    "pKeys",
    "auxTypes",
)


def from_kubevirt(draft: Draft, cluster: kubevirt.Cluster) -> None:
    for kind, entries in (cluster.permitted or {}).items():
        for entry in entries:
            name = str(entry.get("resourceName"))
            if kind not in (kubevirt.PCI, kubevirt.MDEV) or entry.get("disabled"):
                draft.left_out(
                    name,
                    "it is disabled" if entry.get("disabled") else f"{kind} devices are not VFIO",
                )
            else:
                key = "id" if kind == kubevirt.PCI else "mdevType"
                draft.add(name, {key: str(entry.get(cluster.selector_key(kind), ""))})
    if not draft.resources:
        draft.notes.append("that resource permits no PCI or mediated device")


def from_sriov(draft: Draft, resources: Iterable[SriovResource]) -> None:
    for resource in resources:
        name = f"{resource.resourceprefix or 'intel.com'}/{resource.resourcename}"
        if resource.devicetype == "auxNetDevice":
            draft.left_out(name, "an auxNetDevice is not a VFIO device")
            continue
        for key, value in (
            ("excludeTopology", resource.excludetopology),
            ("additionalInfo", resource.additionalinfo),
        ):
            if value:
                draft.left_out(f"{key} of {name}", "we have nothing like it")
        listed = (
            resource.selectors
            if isinstance(resource.selectors, list)
            else [resource.selectors or {}]
        )
        for theirs in listed or [{}]:
            for selector in _sriov_selectors(draft, name, theirs):
                is_network = resource.devicetype in (None, "", "netDevice")
                draft.add(name, {**selector, "class": "02"} if is_network else selector)


def _sriov_selectors(draft: Draft, name: str, theirs: Mapping[str, Any]) -> list[dict[str, Any]]:
    def texts(key: str) -> list[str]:
        value = theirs.get(key) or []
        return list(map(str, value if isinstance(value, list) else [value]))

    selector = {ours: texts(key) for key, ours in _SRIOV_KEYS.items() if texts(key)}
    parents = [texts(key) for key in _SRIOV_PARENT_KEYS if texts(key)]
    if theirs.get("vdpatype") or (
        "driver" in selector and "vfio" not in "".join(selector["driver"])
    ):
        draft.left_out(f"a selector of {name}", "its devices are not on a VFIO driver")
        return []
    if len(parents) > 1 or not (selector or parents):
        draft.left_out(
            f"a selector of {name}", "it needs both pfNames and rootDevices, or has no key of ours"
        )
        return []
    for key in _SRIOV_UNSUPPORTED:
        if theirs.get(key.lower()):
            draft.left_out(f"{key} of {name}", "we have nothing like it, so check what is selected")
    split = (parent.partition("#") for parent in (parents[0] if parents else ()))
    return [
        {**selector, "parent": parent, **({"vfIndex": indexes} if indexes else {})}
        for parent, _, indexes in split
    ] or [selector]


def from_nvidia(draft: Draft, host: HostFacts, their_ids: Mapping[str | None, str] | None) -> None:
    """Models that get one name are merged, where NVIDIA's plugin would collide with itself."""
    for device in host.state.inventory.devices.values():
        if device.vfio and device.pci_id and device.pci_id.startswith("10de:"):
            model = host.models[device.id] if their_ids is None else their_ids.get(device.pci_id)
            draft.add_model(nvidia_name(device, model), device, model)
    if their_ids is None:
        draft.notes.append(
            "NVIDIA's names depend on its pci.ids: compare these with the node's, or give --pci-ids"
        )
    if not draft.resources:
        draft.notes.append("no NVIDIA device is bound to VFIO on this host")


def nvidia_name(device: Device, model: str | None) -> str:
    if device.mdev:
        return "nvidia.com/" + "_".join((device.mdev.name or device.mdev.directory).split())
    spelled = re.sub(r"[/.]|\s+", "_", (model or "").strip().upper())
    return "nvidia.com/" + (re.sub(r"[^A-Z0-9_]", "", spelled) or (device.pci_id or "")[5:])
