"""What NVIDIA's driver shows of its cards and their vGPU profiles. Any of it can hang."""

import re
from collections.abc import Collection, Iterable, Mapping

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine

DRIVER = "nvidia"
_PROFILE = re.compile(r"^\s*([0-9]{1,9})\s*:\s*(\S.*?)\s*$", re.MULTILINE)


def gpu_file(machine: Machine, address: str, name: str) -> str:
    return machine.proc(f"driver/nvidia/gpus/{address}/{name}")


def information(machine: Machine, address: str, field: str) -> str | None:
    text = driverreads.attribute(gpu_file(machine, address, "information")) or ""
    found = re.search(rf"^{field}:\s*(\S+)", text, re.MULTILINE)
    return found[1] if found else None


def is_card(machine: Machine, device: Device, their_id: str) -> bool:
    """NVIDIA's plugin for containers goes by UUID. That of a MIG instance hides its card."""
    if device.driver != DRIVER or device.parent or not their_id.startswith(("GPU-", "MIG-")):
        return False
    asked = {} if device.unresponsive else {device.id: device.id}
    answers = deadlines.DRIVERS.each(lambda i: information(machine, i, "GPU UUID"), asked)
    uuid = answers.get(device.id)
    return "GPU-" not in their_id or not uuid or "?" in uuid or uuid in their_id


def creatable(machine: Machine, address: str) -> dict[int, str]:
    """The profiles that still fit on this VF's card, by number."""
    file = machine.host(f"{PCI_DEVICES}/{address}/nvidia/creatable_vgpu_types")
    text = driverreads.attribute(file)
    return {int(number): name for number, name in _PROFILE.findall(text or "")}


def profile_names(
    machine: Machine, devices: Collection[Device], stored: Mapping[int, str]
) -> Mapping[int, str]:
    """Those of the profiles in use. A full card lists none, so they are kept in the state."""
    wanted = {device.vgpu_type for device in devices if device.vgpu_type}
    found = dict(stored)
    if not wanted <= found.keys():
        asked = {vf.id: vf.parent or vf.id for vf in _one_for_each_card(devices) if not vf.problem}
        for listed in deadlines.DRIVERS.each(lambda vf: creatable(machine, vf), asked).values():
            found |= listed
    return {number: found[number] for number in wanted & found.keys()}


def _one_for_each_card(devices: Iterable[Device]) -> Iterable[Device]:
    """A spare one where there is any, since a VF that has a profile may list none."""
    vfs = sorted((d for d in devices if d.vgpu_type is not None), key=lambda d: not d.vgpu_type)
    return {vf.parent: vf for vf in vfs}.values()
