"""Carries other plugins' resources over under the same names, so that no VM spec has to change."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import pciids
from deviceplugin.importers.drafts import Draft, profiles_first
from deviceplugin.importers.sriov import from_sriov
from deviceplugin.importers.sriovconfig import SriovResource
from deviceplugin.kubevirt import mdevtypes, permits

_PLUGINS_BY_DOMAIN = {
    "nvidia.com": "NVIDIA's kubevirt-gpu-device-plugin",
    "intel.com": "the SR-IOV device plugin",
    "openshift.io": "the SR-IOV device plugin",
}
"""The plugin that usually serves the resources whose names are in each domain."""
_NVIDIA_VENDOR = "10de"


class _ExternalEntry(Struct, frozen=True):
    """An entry of KubeVirt's lists whose devices some other plugin serves."""

    name: str
    key: str
    """The key of our selector that takes the entry's `selector`."""
    selector: str


def draft(
    seen: HostFacts,
    kubevirt: permits.KubeVirtSettings | None,
    sriov: Sequence[SriovResource] | None,
    *,
    nvidia_names: bool,
    pci_ids: str | None,
) -> Draft:
    """The draft from each of the given plugins.

    `pci_ids` is the path of the pci.ids file from which NVIDIA's plugin makes its names.
    """
    host = seen.state.inventory
    result = Draft()
    if kubevirt:
        from_kubevirt(result, kubevirt, host)
    names_today = from_sriov(result, sriov or (), host)
    if nvidia_names:
        wanted = [device.pci_id for device in host.devices.values()]
        from_nvidia(result, seen, pciids.read(pci_ids, wanted) if pci_ids else None)
    result.split_shared_groups(host)
    names_today.update(seen.state.usage.rival_offers)  # what kubelet has is surer than a file
    result.note_changed_names(host, names_today)
    return result


def from_kubevirt(draft: Draft, cluster: permits.KubeVirtSettings, host: Inventory) -> None:
    """Adds a resource for each name in KubeVirt's `permittedHostDevices`.

    The entries of KubeVirt's own plugin come first, since that plugin really has the hardware that
    they select. An external entry's selector is only a hint of what another plugin serves.
    """
    permitted = cluster.permitted or {}
    external: list[_ExternalEntry] = []
    for kind, entries in permitted.items():
        if kind == cluster.usb:
            external += _from_usb(draft, entries)
        else:
            external += _from_list(draft, kind, cluster)
    for entry in external:
        _add_external(draft, entry)
    _note_merged_profiles(draft, host.devices.values())
    if not any(permitted.values()):
        draft.notes.append("that resource permits no device")


def _from_list(draft: Draft, kind: str, cluster: permits.KubeVirtSettings) -> list[_ExternalEntry]:
    """Adds the entries of one list that KubeVirt serves itself, and returns the external ones."""
    # Of several entries with one selector, KubeVirt gives the devices to the last.
    winners = {}
    for entry in filter(permits.is_built_in, cluster.entries(kind)):
        winners[permits.as_compared(kind, cluster.selector(kind, entry))] = entry["resourceName"]

    external = []
    for entry in cluster.entries(kind):
        name, selector = entry["resourceName"], cluster.selector(kind, entry)
        winner = winners.get(permits.as_compared(kind, selector))
        if why := _why_unused(kind, entry, selector):
            draft.left_out(name, why)
        elif permits.is_external(entry):
            external.append(_ExternalEntry(name, _selector_key(kind), selector))
        elif winner != name:
            draft.left_out(name, f"it has no device today: KubeVirt gives {selector} to {winner}")
        else:
            draft.add(name, {_selector_key(kind): selector})
    return external


def _add_external(draft: Draft, entry: _ExternalEntry) -> None:
    name = entry.name
    if draft.add(name, {entry.key: entry.selector}):
        plugin = _PLUGINS_BY_DOMAIN.get(name.partition("/")[0], "another plugin")
        draft.notes.append(
            f"{name} is served by {plugin}, not by KubeVirt, and may have other devices there "
            f"than {entry.selector}; stop that plugin first, or take the resource out of this file"
        )
        draft.to_stop.append(f"stop {plugin} from serving {name}")


def _from_usb(draft: Draft, entries: Iterable[permits.Entry]) -> list[_ExternalEntry]:
    """Adds the USB entries that KubeVirt serves itself, and returns the external ones."""
    external = []
    for entry in entries:
        name, ids = entry["resourceName"], permits.usb_ids(entry)
        if permits.is_disabled(entry):
            draft.left_out(name, "it is disabled")
        elif not ids:
            draft.left_out(name, "it has no selector; add the resource by hand")
        elif len(ids) > 1:
            draft.left_out(
                name,
                f"to KubeVirt it is {' and '.join(ids)} together, as one device; give each a "
                "resource of its own with `usbId`, and have the VM ask for them all",
            )
        elif permits.is_external(entry):
            external.append(_ExternalEntry(name, "usbId", ids[0]))
        else:
            draft.add(name, {"usbId": ids[0]})
    return external


def _selector_key(kind: str) -> str:
    """The key of ours that takes the selector of a PCI or mdev entry."""
    return "id" if kind == permits.PCI else "mdevType"


def _why_unused(kind: str, entry: permits.Entry, selector: str) -> str | None:
    """Why an entry gives us nothing to select by, if that is so."""
    if permits.is_disabled(entry):
        return "it is disabled"
    if kind not in (permits.PCI, permits.MDEV):
        return f"we know no list {kind}"
    is_id = re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{4}", selector.lower())
    if kind == permits.PCI and (not is_id or selector.startswith(permits.NO_SUCH_VENDOR)):
        return f"its selector {selector!r} matches no device; add the resource by hand"
    return None


def _note_merged_profiles(draft: Draft, devices: Iterable[Device]) -> None:
    """Notes each resource whose PCI ID takes VFs that have different vGPU profiles."""
    profiles_by_pci_id: dict[str | None, set[int]] = {}
    for device in devices:
        if device.vgpu_type:
            profiles_by_pci_id.setdefault(device.pci_id, set()).add(device.vgpu_type)
    for name, resource in draft.resources.items():
        for selector in resource["selectors"]:
            profiles = profiles_by_pci_id.get(selector.get("id", "").lower(), ())
            if len(profiles) > 1:
                draft.notes.append(
                    f"{name} mixes the vGPU profiles {', '.join(map(str, sorted(profiles)))}, as "
                    "KubeVirt does; give each a resource of its own with `vgpuType`"
                )


def from_nvidia(
    draft: Draft, seen: HostFacts, nvidia_models: Mapping[str | None, str] | None
) -> None:
    """Adds NVIDIA's devices that are bound to VFIO, under the names that its plugin gives them.

    `nvidia_models` has each PCI ID's model in that plugin's own pci.ids, if the user has given it.
    Models that get one name are merged, where NVIDIA's plugin would collide with itself.
    """
    bound = [
        device
        for device in seen.state.inventory.devices.values()
        if device.vfio and (device.pci_id or "").startswith(f"{_NVIDIA_VENDOR}:")
    ]
    for device in profiles_first(bound):
        if nvidia_models is None:
            model = seen.models[device.id]
        else:
            model = nvidia_models.get(device.pci_id)
        # The name under which kubelet has the device now is surer than any rule.
        name = seen.state.usage.rival_offers.get(device.id, "")
        if not name.startswith("nvidia.com/"):
            name = nvidia_name(device, model)
            if device.vgpu_type and not device.vgpu_name:
                draft.notes.append(
                    f"{name} is made up, since the card no longer lists that profile's name; "
                    "change it to the name that your VMs use"
                )
        draft.add_model(name, device, device.vgpu_name or model)
    draft.to_stop.append("delete the DaemonSet of NVIDIA's kubevirt-gpu-device-plugin")
    if nvidia_models is None:
        draft.notes.append(
            "NVIDIA's names depend on its pci.ids: compare these with the node's, or give --pci-ids"
        )
    if not bound:
        draft.notes.append("no NVIDIA device is bound to VFIO on this host")


def nvidia_name(device: Device, model: str | None) -> str:
    """The resource name that NVIDIA's plugin gives a device. `model` is its name in pci.ids.

    A card follows `getDeviceName` of that plugin: `TU104GL [Tesla T4]` gives `TU104GL_TESLA_T4`.
    A vGPU keeps its case and its hyphens: `GRID T4-2Q` gives `GRID_T4-2Q`.
    """
    profile = device.vgpu_name
    if not profile and device.mdev:
        profile = mdevtypes.spellings(device.mdev)[0]
    if profile:
        return "nvidia.com/" + "_".join(profile.split())

    with_underscores = re.sub(r"[/.]|\s+", "_", (model or "").strip().upper())
    _, _, product_id = (device.pci_id or "").partition(":")
    card = re.sub(r"[^A-Z0-9_]", "", with_underscores) or product_id
    if device.vgpu_type:  # the profile's name is unknown, so this name is our own invention
        return f"nvidia.com/{card}_VGPU_{device.vgpu_type}"
    return f"nvidia.com/{card}"
