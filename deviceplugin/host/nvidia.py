"""What NVIDIA's driver shows of its cards and their vGPU profiles."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from deviceplugin.core.devices import Device
from deviceplugin.core.reasons import Refused
from deviceplugin.host import bindings, files, state
from deviceplugin.host.paths import PCI_DEVICES, Paths

DRIVER = "nvidia"
_PROFILE = re.compile(r"^\s*([0-9]{1,9})\s*:\s*(\S.*?)\s*$", re.MULTILINE)


def gpu_file(paths: Paths, address: str, name: str) -> str:
    return paths.proc(f"driver/nvidia/gpus/{address}/{name}")


def information(paths: Paths, address: str, field: str) -> str | None:
    text = files.attribute(gpu_file(paths, address, "information")) or ""
    found = re.search(rf"^{field}:\s*(\S+)", text, re.MULTILINE)
    return found[1] if found else None


def is_card(paths: Paths, device: Device, their_id: str) -> bool:
    """NVIDIA's plugin for containers goes by UUID. That of a MIG instance hides its card."""
    if device.driver != DRIVER or device.parent or not their_id.startswith(("GPU-", "MIG-")):
        return False
    uuid = information(paths, device.id, "GPU UUID")
    return "GPU-" not in their_id or not uuid or "?" in uuid or uuid in their_id


def creatable(paths: Paths, address: str) -> dict[int, str]:
    """The profiles that still fit on this VF's card, by number."""
    text = files.attribute(paths.host(f"{PCI_DEVICES}/{address}/nvidia/creatable_vgpu_types"))
    return {int(number): name for number, name in _PROFILE.findall(text or "")}


def profile_names(paths: Paths, devices: Collection[Device]) -> Mapping[int, str]:
    """Those of the profiles in use. A full card lists none, so they are kept in the state."""
    wanted = {device.vgpu_type for device in devices if device.vgpu_type}
    found: dict[int, str] = {}
    if wanted:
        with suppress(Refused):
            found |= state.load(paths, state.Served).vgpu_names
        found |= bindings.prepared(paths).vgpu_names
    for vf in _one_for_each_card(devices):
        if not wanted <= found.keys():
            found |= creatable(paths, vf.id)
    return {number: found[number] for number in wanted & found.keys()}


def _one_for_each_card(devices: Iterable[Device]) -> Iterable[Device]:
    """A spare one where there is any, since a VF that has a profile may list none."""
    vfs = sorted((d for d in devices if d.vgpu_type is not None), key=lambda d: not d.vgpu_type)
    return {vf.parent: vf for vf in vfs}.values()
