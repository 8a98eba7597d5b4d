"""Carries other plugins' resources over under the same names, so that no VM spec has to change."""

import re
from collections.abc import Iterable, Mapping, Sequence

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import pciids
from deviceplugin.importers.drafts import Draft, profiles_first
from deviceplugin.importers.sriov import from_sriov
from deviceplugin.importers.sriovconfig import SriovResource
from deviceplugin.kubevirt import permits

_PLUGINS = {
    "nvidia.com": "NVIDIA's kubevirt-gpu-device-plugin",
    "intel.com": "the SR-IOV device plugin",
    "openshift.io": "the SR-IOV device plugin",
}


def draft(
    seen: HostFacts,
    kubevirt: permits.KubeVirtSettings | None,
    sriov: Sequence[SriovResource] | None,
    *,
    nvidia_names: bool,
    pci_ids: str | None,
) -> Draft:
    """From those plugins, or with none, from the host."""
    host, made = seen.state.inventory, Draft()
    if not (kubevirt or nvidia_names) and sriov is None:
        made.add_host(seen)
        return made
    if kubevirt:
        from_kubevirt(made, kubevirt, host)
    today = from_sriov(made, sriov or (), host)
    if nvidia_names:
        wanted = [device.pci_id for device in host.devices.values()]
        from_nvidia(made, seen, pciids.read(pci_ids, wanted) if pci_ids else None)
    made.split_shared_groups(host)
    made.compare(host, today | dict(seen.state.usage.rival_offers))
    return made


def from_kubevirt(draft: Draft, cluster: permits.KubeVirtSettings, host: Inventory) -> None:
    """Its own plugin has the hardware that it selects, so those entries come first."""
    external = []
    for kind, entries in (cluster.permitted or {}).items():
        if kind == cluster.usb:
            _from_usb(draft, entries)
            continue
        built_in = [e for e in entries if not (permits.is_external(e) or e.get("disabled"))]
        last = {_as_compared(kind, cluster.selector(kind, e)): e["resourceName"] for e in built_in}
        for entry in entries:
            name, selector = entry["resourceName"], cluster.selector(kind, entry)
            if why := _why_unused(kind, entry, selector):
                draft.left_out(name, why)
            elif permits.is_external(entry):
                external.append((name, kind, selector))
            elif (winner := last[_as_compared(kind, selector)]) != name:
                draft.left_out(
                    name, f"it has no device today: KubeVirt gives {selector} to {winner}"
                )
            else:
                draft.add(name, _selector(kind, selector))
    for name, kind, selector in external:
        if draft.add(name, _selector(kind, selector)):
            plugin = _PLUGINS.get(name.partition("/")[0], "another plugin")
            draft.notes.append(
                f"{name} is served by {plugin}, not by KubeVirt, and may have other devices there "
                f"than {selector}; stop that plugin first, or take the resource out of this file"
            )
            draft.to_stop.append(f"stop {plugin} from serving {name}")
    _note_merged_profiles(draft, host.devices.values())
    if not any((cluster.permitted or {}).values()):
        draft.notes.append("that resource permits no device")


def _from_usb(draft: Draft, entries: Iterable[permits.Entry]) -> None:
    for entry in entries:
        name, ids = entry["resourceName"], permits.usb_ids(entry)
        if entry.get("disabled"):
            draft.left_out(name, "it is disabled")
        elif permits.is_external(entry) or not ids:
            draft.left_out(name, "KubeVirt does not select its USB devices; add it by hand")
        elif len(ids) > 1:
            draft.left_out(
                name,
                f"to KubeVirt it is {' and '.join(ids)} together, as one device; give each a "
                "resource of its own with `usbId`, and have the VM ask for them all",
            )
        else:
            draft.add(name, {"usbId": ids[0]})


def _as_compared(kind: str, selector: str) -> str:
    return selector.lower() if kind == permits.PCI else permits.spelled(selector)


def _selector(kind: str, selector: str) -> dict[str, str]:
    return {"id" if kind == permits.PCI else "mdevType": selector}


def _why_unused(kind: str, entry: permits.Entry, selector: str) -> str | None:
    if entry.get("disabled"):
        return "it is disabled"
    if kind not in (permits.PCI, permits.MDEV):
        return f"we know no list {kind}"
    is_id = re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{4}", selector.lower())
    if kind == permits.PCI and (not is_id or selector.startswith(permits.NO_SUCH_VENDOR)):
        return f"its selector {selector!r} matches no device; add the resource by hand"
    return None


def _note_merged_profiles(draft: Draft, devices: Iterable[Device]) -> None:
    profiles: dict[str | None, set[int]] = {}
    for device in devices:
        if device.vgpu_type:
            profiles.setdefault(device.pci_id, set()).add(device.vgpu_type)
    for name, resource in draft.resources.items():
        for selector in resource["selectors"]:
            if len(found := profiles.get(selector.get("id", "").lower(), ())) > 1:
                draft.notes.append(
                    f"{name} mixes the vGPU profiles {', '.join(map(str, sorted(found)))}, as "
                    "KubeVirt does; give each a resource of its own with `vgpuType`"
                )


def from_nvidia(draft: Draft, host: HostFacts, their_ids: Mapping[str | None, str] | None) -> None:
    """Models that get one name are merged, where NVIDIA's plugin would collide with itself."""
    offered = host.state.usage.rival_offers
    devices = host.state.inventory.devices.values()
    bound = [d for d in devices if d.vfio and (d.pci_id or "").startswith("10de:")]
    for device in profiles_first(bound):
        model = host.models[device.id] if their_ids is None else their_ids.get(device.pci_id)
        name = offered.get(device.id, "")  # what kubelet has of it is surer than any rule
        if not name.startswith("nvidia.com/"):
            name = nvidia_name(device, model)
            if device.vgpu_type and not device.vgpu_name:
                draft.notes.append(
                    f"{name} is made up, since the card no longer lists that profile's name; "
                    "change it to the name that your VMs use"
                )
        draft.add_model(name, device, device.vgpu_name or model)
    draft.to_stop.append("delete the DaemonSet of NVIDIA's kubevirt-gpu-device-plugin")
    if their_ids is None:
        draft.notes.append(
            "NVIDIA's names depend on its pci.ids: compare these with the node's, or give --pci-ids"
        )
    if not bound:
        draft.notes.append("no NVIDIA device is bound to VFIO on this host")


def nvidia_name(device: Device, model: str | None) -> str:
    if profile := device.vgpu_name or (device.mdev and permits.spellings(device.mdev)[0]):
        return "nvidia.com/" + "_".join(profile.split())
    spelled = re.sub(r"[/.]|\s+", "_", (model or "").strip().upper())
    card = re.sub(r"[^A-Z0-9_]", "", spelled) or (device.pci_id or "")[5:]
    return f"nvidia.com/{card}" + (f"_VGPU_{device.vgpu_type}" if device.vgpu_type else "")
