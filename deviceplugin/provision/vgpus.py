"""Gives NVIDIA's VFs their vGPU profiles. A profile shows no maker, so ours are noted first."""

from deviceplugin.host import nvidia
from deviceplugin.host.files import attribute
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import PCI_DEVICES
from deviceplugin.node.settings import Settings
from deviceplugin.provision.writes import expect, write
from deviceplugin.store import records


def make(settings: Settings, vf: str, profile: tuple[int, str]) -> bool:
    """Whether it still fitted on the card."""
    if fits := profile[0] in nvidia.creatable(settings.machine, vf):
        records.note_profile(settings.store, vf, profile)
        _set(settings.machine, vf, profile[0])
    return fits


def remove(settings: Settings, vf: str) -> None:
    _set(settings.machine, vf, 0)
    records.note_profile(settings.store, vf, None)


def _set(machine: Machine, vf: str, number: int) -> None:
    file = machine.host(f"{PCI_DEVICES}/{vf}/nvidia/current_vgpu_type")
    write(file, str(number))
    expect(lambda: attribute(file) == str(number), f"{vf} did not take the vGPU type {number}")
