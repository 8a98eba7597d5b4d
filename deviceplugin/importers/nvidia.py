"""Carries over the names of NVIDIA's kubevirt-gpu-device-plugin, which has no configuration.

That plugin offers every NVIDIA device that is bound to VFIO, under a name from its own pci.ids. The
GPU Operator runs it too, and calls it the sandbox device plugin.
"""

import re
from collections.abc import Sequence

from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.resources import Config, default_name
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import pciids
from deviceplugin.importers import entrylist
from deviceplugin.importers.drafts import Draft, profiles_first
from deviceplugin.importers.today import NVIDIA_DOMAIN, is_bound_nvidia
from deviceplugin.kubevirt import mdevtypes

_OPERATORS_LABEL = "nvidia.com/gpu.deploy.sandbox-device-plugin"
"""The operator runs the plugin on the nodes where this is true. It leaves a `false` alone."""

# vfio-manager runs `vfio-manage unbind --all` in its preStop hook, and again in its init container.
# So the imported resources get no `prepare`: after a reboot, that would give a VM its GPU just
# before vfio-manager takes it away.
STEPS_TO_STOP = (
    "stop NVIDIA's kubevirt-gpu-device-plugin, which running VMs do not need. If the GPU Operator "
    f"runs it, use `kubectl label nodes -l {_OPERATORS_LABEL} {_OPERATORS_LABEL}=false "
    "--overwrite`. Otherwise delete its DaemonSet",
    "keep whatever binds the GPUs at boot. Under the GPU Operator, leave the operator and its "
    "other pods running: its vfio-manager binds the GPUs, and unbinds them all, even under running "
    "VMs, whenever its pod stops or starts. Add no `prepare` key for GPUs while that pod runs",
)


def from_nvidia(draft: Draft, seen: HostFacts, pci_ids: str | None) -> None:
    """Adds NVIDIA's devices that are bound to VFIO, under the names that its plugin gives them.

    `pci_ids` is the path of that plugin's own pci.ids, if the user has given it. Models that get
    one name are merged, where NVIDIA's plugin would collide with itself.
    """
    bound = list(filter(is_bound_nvidia, seen.state.inventory.devices.values()))
    their_models = pciids.read(pci_ids, [device.pci_id for device in bound]) if pci_ids else None
    of_other_imports = entrylist.parse(draft.resources.values())
    from_kubelet = _names_from_kubelet(draft, bound)
    by_model = {default_name(device): name for device, name in from_kubelet.items()}

    for device in profiles_first(bound):
        model = seen.models[device.id] if their_models is None else their_models.get(device.pci_id)
        # The name under which kubelet has the device now is surer than any rule.
        name = from_kubelet.get(device)
        if not name:
            if _is_in(of_other_imports, device) or _is_in(seen.state.config, device):
                continue
            if names := draft.today.of(device):
                if names.isdisjoint([*from_kubelet.values(), *draft.resources]):
                    offered_as = " or ".join(sorted(names))
                    draft.left_out(device.id, f"another plugin offers it as {offered_as}")
                continue
            name = by_model.get(default_name(device))
        if not name:
            name = nvidia_name(device, model)
            _note_doubt(draft, name, device, has_their_file=their_models is not None)
        draft.add_model(name, device, device.vgpu_name or model)
        draft.judged.add(name)

    draft.to_stop += STEPS_TO_STOP
    if not bound:
        draft.notes.append("no NVIDIA device is bound to VFIO on this host")


def _names_from_kubelet(draft: Draft, bound: Sequence[Device]) -> dict[Device, str]:
    """The names in NVIDIA's domain that kubelet has for these devices, and no other import has."""
    found = {}
    groups_seen = set()
    for device in bound:
        # A group's number stands for its first NVIDIA function. A GPU's audio only goes along.
        goes_along = device.id not in draft.today.by_device and device.group in groups_seen
        groups_seen.add(device.group)
        names = [
            name
            for name in draft.today.of(device)
            if name.startswith(NVIDIA_DOMAIN) and name not in draft.resources
        ]
        if len(names) == 1 and not goes_along:
            found[device] = names[0]
    return found


def _is_in(config: Config, device: Device) -> bool:
    """Whether a listed resource is meant for the device. One for whole cards is not for a vGPU."""
    resource = None if config.serve_all else config.resource_for(device)
    return bool(resource and (resource.types or not device.vgpu_type))


def _note_doubt(draft: Draft, name: str, device: Device, *, has_their_file: bool) -> None:
    """Notes why a name that we have made by NVIDIA's rule may not be the one that VMs ask for."""
    if device.vgpu_type and not device.vgpu_name:
        draft.notes.append(
            f"{name} is made up, since the card no longer lists that profile's name; "
            "change it to the name that your VMs use"
        )
    elif not (has_their_file or device.mdev or device.vgpu_type):
        draft.notes.append(
            f"kubelet has no name for {device.pci_id}, so {name} is from this host's pci.ids; "
            "compare it with the name that your VMs use, or give NVIDIA's file with --pci-ids"
        )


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
