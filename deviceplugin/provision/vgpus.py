"""Gives NVIDIA's VFs their vGPU profiles. A profile shows no maker, so ours are noted first."""

from deviceplugin.core.devices import Device
from deviceplugin.host import nvidia
from deviceplugin.host.files import attribute
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import PCI_DEVICES
from deviceplugin.node.settings import Settings
from deviceplugin.provision.writes import expect, write
from deviceplugin.store import records


def make(settings: Settings, vf: Device, number: int) -> bool:
    """Whether it still fitted on the card."""
    if fits := number in (listed := nvidia.creatable(settings.machine, vf.id)):
        records.note_profile(settings.store, vf, number, listed)
        _set(settings.machine, vf.id, number)
    return fits


def remove(settings: Settings, vf: Device) -> None:
    _set(settings.machine, vf.id, 0)
    records.note_profile(settings.store, vf, 0, {})


def _set(machine: Machine, vf: str, number: int) -> None:
    file = machine.host(f"{PCI_DEVICES}/{vf}/nvidia/current_vgpu_type")
    write(file, str(number))
    expect(lambda: attribute(file) == str(number), f"{vf} did not take the vGPU type {number}")
