"""Gives NVIDIA's VFs their vGPU profiles. A profile shows no maker, so ours are noted first."""

from deviceplugin.core.devices.device import Device
from deviceplugin.host.devices import nvidia
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.look.settings import Settings
from deviceplugin.provision.writes import asking, expect, shown, write
from deviceplugin.store import notes


def make(settings: Settings, vf: Device, number: int) -> bool:
    """Whether it still fitted on the card."""
    listed = asking(vf.parent or vf.id, lambda: nvidia.creatable(settings.machine, vf.id))
    if fits := number in listed:
        notes.note_profile(settings.store, vf, number, listed)
        _set(settings.machine, vf, number)
    return fits


def remove(settings: Settings, vf: Device) -> None:
    _set(settings.machine, vf, 0)
    notes.note_profile(settings.store, vf, 0, {})


def _set(machine: Machine, vf: Device, number: int) -> None:
    file = machine.host(f"{PCI_DEVICES}/{vf.id}/nvidia/current_vgpu_type")
    write(file, str(number))
    problem = f"{vf.id} did not take the vGPU type {number}"
    expect(lambda: shown(vf.parent or vf.id, file) == str(number), problem)
