"""What NVIDIA's driver shows of its cards and their vGPU profiles. Any of it can hang."""

import re
from collections.abc import Collection, Iterable, Mapping

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine

DRIVER = "nvidia"
_PROFILE = re.compile(r"^\s*([0-9]{1,9})\s*:\s*(\S.*?)\s*$", re.MULTILINE)
"""A line of `creatable_vgpu_types`, which reads `number : name`."""


def gpu_file(machine: Machine, address: str, name: str) -> str:
    """The path of one of the files that the driver keeps for each card in /proc."""
    return machine.proc(f"driver/nvidia/gpus/{address}/{name}")


def information(machine: Machine, address: str, field: str) -> str | None:
    """The first word of a field in the card's `information` file, such as `GPU UUID`."""
    text = driverreads.attribute(gpu_file(machine, address, "information")) or ""
    found = re.search(rf"^{field}:\s*(\S+)", text, re.MULTILINE)
    return found[1] if found else None


def may_be_granted_as(machine: Machine, device: Device, granted_id: str) -> bool:
    """Whether an ID that NVIDIA's plugin for containers has granted may mean this device.

    That plugin names devices by UUID. Where the UUIDs cannot be compared, the answer is yes.
    """
    if device.driver != DRIVER or device.parent or not granted_id.startswith(("GPU-", "MIG-")):
        return False
    uuid = _uuid(machine, device)
    if "GPU-" not in granted_id:
        return True  # the UUID of a MIG instance does not tell its card
    return uuid is None or uuid in granted_id


def _uuid(machine: Machine, card: Device) -> str | None:
    """The card's UUID. None if the driver does not answer, or shows question marks for it."""
    if card.unresponsive:
        return None
    answers = deadlines.DRIVERS.each(
        lambda address: information(machine, address, "GPU UUID"), {card.id: card.id}
    )
    uuid = answers.get(card.id)
    return uuid if uuid and "?" not in uuid else None


def creatable(machine: Machine, address: str) -> dict[int, str]:
    """The name of each profile that still fits on this VF's card, by the profile's number."""
    file = machine.host(f"{PCI_DEVICES}/{address}/nvidia/creatable_vgpu_types")
    text = driverreads.attribute(file)
    return {int(number): name for number, name in _PROFILE.findall(text or "")}


def profile_names(
    machine: Machine, devices: Collection[Device], stored: Mapping[int, str]
) -> Mapping[int, str]:
    """The name of each vGPU profile that one of these devices has, by the profile's number.

    A full card lists no profiles, so the names are kept in the state, and come back as `stored`.
    The cards are asked only if a name is missing there.
    """
    wanted = {device.vgpu_type for device in devices if device.vgpu_type}
    found = dict(stored)
    if not wanted <= found.keys():
        asked = {vf.id: vf.parent or vf.id for vf in _one_vf_per_card(devices) if not vf.problem}
        for listed in deadlines.DRIVERS.each(lambda vf: creatable(machine, vf), asked).values():
            found |= listed
    return {number: found[number] for number in wanted & found.keys()}


def _one_vf_per_card(devices: Iterable[Device]) -> Iterable[Device]:
    """The VF to ask on each card: a spare one if possible, as a VF with a profile may list none."""
    vfs = [device for device in devices if device.vgpu_type is not None]
    by_card = {vf.parent: vf for vf in vfs if vf.vgpu_type}
    by_card |= {vf.parent: vf for vf in vfs if not vf.vgpu_type}
    return by_card.values()
