"""Carries other plugins' resources over under the same names, so that no VM spec has to change."""

import re
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.importers import nvidia
from deviceplugin.importers.drafts import Draft
from deviceplugin.importers.sriov import from_sriov
from deviceplugin.importers.sriovconfig import SriovResource
from deviceplugin.importers.today import NVIDIA_DOMAIN, NamesToday
from deviceplugin.kubevirt import permits

_PLUGINS_BY_DOMAIN = {
    "nvidia.com": "NVIDIA's kubevirt-gpu-device-plugin",
    "intel.com": "the SR-IOV device plugin",
    "openshift.io": "the SR-IOV device plugin",
}
"""The plugin that usually serves the resources whose names are in each domain."""


class ExternalEntry(Struct, frozen=True):
    """An entry of KubeVirt's lists whose devices some other plugin serves."""

    name: str
    key: str
    """The key of our selector that takes the entry's `selector`."""
    selector: str


class Sources(Struct, frozen=True):
    """The plugins to import from."""

    kubevirt: permits.KubeVirtSettings | None = None
    sriov: Sequence[SriovResource] = ()
    nvidia_names: bool = False
    pci_ids: str | None = None
    """The path of the pci.ids file from which NVIDIA's plugin makes its names."""


def draft(
    sources: Sources, seen: HostFacts, today: NamesToday, configured: Collection[str]
) -> Draft:
    """The draft from each of the sources. `configured` has the names that the file has already.

    KubeVirt's external entries come last. The selector of one is only a hint of what another plugin
    serves, and would take more devices than that plugin's own selectors do.
    """
    host = seen.state.inventory
    result = Draft(today)
    external = from_kubevirt(result, sources.kubevirt) if sources.kubevirt else []
    by_sriov_file = {
        device_id: name
        for device_id, name in from_sriov(result, sources.sriov, host).items()
        if not today.of(host.devices[device_id])  # what kubelet has is surer than a file
    }
    result.today = replace(today, by_device={**by_sriov_file, **today.by_device})
    if sources.nvidia_names:
        nvidia.from_nvidia(result, seen, sources.pci_ids)
    add_external(result, external, configured)
    if sources.kubevirt:
        _note_merged_profiles(result, host.devices.values())
    return result


def from_kubevirt(draft: Draft, cluster: permits.KubeVirtSettings) -> list[ExternalEntry]:
    """Adds the entries of `permittedHostDevices` that KubeVirt serves, and returns the others."""
    permitted = cluster.permitted or {}
    external: list[ExternalEntry] = []
    for kind, entries in permitted.items():
        if kind == cluster.usb:
            external += _from_usb(draft, entries)
        else:
            external += _from_list(draft, kind, cluster)
    if not any(permitted.values()):
        draft.notes.append("that resource permits no device")
    return external


def _from_list(draft: Draft, kind: str, cluster: permits.KubeVirtSettings) -> list[ExternalEntry]:
    """Adds the entries of one list that KubeVirt serves itself, and returns the external ones."""
    # Of several entries with one selector, KubeVirt gives the devices to the last.
    winners = {}
    for entry in filter(permits.is_built_in, cluster.entries(kind)):
        winners[permits.as_compared(kind, cluster.selector(kind, entry))] = entry["resourceName"]

    external = []
    for entry in cluster.entries(kind):
        name, selector = entry["resourceName"], cluster.selector(kind, entry)
        winner = winners.get(permits.as_compared(kind, selector))
        if _is_our_own(draft, entry):
            draft.note_configured(name)
        elif why := _why_unused(kind, entry, selector):
            draft.left_out(name, why)
        elif permits.is_external(entry):
            external.append(ExternalEntry(name, _selector_key(kind), selector))
        elif winner != name:
            draft.left_out(name, f"it has no device today: KubeVirt gives {selector} to {winner}")
        else:
            draft.add(name, {_selector_key(kind): selector})
    return external


def add_external(
    draft: Draft, entries: Iterable[ExternalEntry], configured: Collection[str]
) -> None:
    """Adds the external entries whose names nothing surer has selectors for."""
    for entry in entries:
        name = entry.name
        if name in draft.judged:
            continue
        plugin = _PLUGINS_BY_DOMAIN.get(name.partition("/")[0], "another plugin")
        if name in configured:
            draft.note_configured(name)
        elif draft.add(name, {entry.key: entry.selector}):
            draft.notes.append(
                f"{name} is served by {plugin}, not by KubeVirt, and may have other devices there "
                f"than {entry.selector}; stop that plugin first, or take the resource out of this "
                "file"
            )
        else:
            continue
        if name.startswith(NVIDIA_DOMAIN):
            draft.to_stop += nvidia.STEPS_TO_STOP
        else:
            draft.to_stop.append(f"stop {plugin} from serving {name}")


def _from_usb(draft: Draft, entries: Iterable[permits.Entry]) -> list[ExternalEntry]:
    """Adds the USB entries that KubeVirt serves itself, and returns the external ones."""
    external = []
    for entry in entries:
        name, ids = entry["resourceName"], permits.usb_ids(entry)
        if _is_our_own(draft, entry):
            draft.note_configured(name)
        elif permits.is_disabled(entry):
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
            external.append(ExternalEntry(name, "usbId", ids[0]))
        else:
            draft.add(name, {"usbId": ids[0]})
    return external


def _is_our_own(draft: Draft, entry: permits.Entry) -> bool:
    """Whether the entry permits a resource of this plugin's, so that there is nothing to import."""
    return permits.is_external(entry) and entry["resourceName"] in draft.today.ours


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
            if "vgpuType" in selector:
                continue
            profiles = profiles_by_pci_id.get(selector.get("id", "").lower(), ())
            if len(profiles) > 1:
                draft.notes.append(
                    f"{name} mixes the vGPU profiles {', '.join(map(str, sorted(profiles)))}, as "
                    "KubeVirt does; give each a resource of its own with `vgpuType`"
                )
