"""Gives NVIDIA's VFs their vGPU profiles.

Nothing shows who has set a profile, so each of ours is noted before it is set.
"""

import time

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Refused
from deviceplugin.host.devices import nvidia
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.look.settings import Settings
from deviceplugin.provision.writes import Hung, ask_card, expect, read_attribute, write
from deviceplugin.store import notes

_NO_PROFILE = 0
_RELEASE_SECONDS = 10
"""For how long after its VM has ended the driver may refuse to clear a profile."""
_RETRY_SECONDS = 1


def make(settings: Settings, vf: Device, number: int) -> bool:
    """Gives the VF the profile with that number. Returns False if the card has no room for it."""
    listed = ask_card(vf.parent or vf.id, lambda: nvidia.creatable(settings.machine, vf.id))
    if number not in listed:
        return False
    notes.note_profile(settings.store, vf, number, listed)
    _set_profile(settings.machine, vf, number)
    return True


def remove(settings: Settings, vf: Device) -> None:
    """Takes the VF's profile away. The VF itself stays."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            _set_profile(settings.machine, vf, _NO_PROFILE)
            break
        except Refused as refusal:
            if isinstance(refusal, Hung) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)
    notes.note_profile(settings.store, vf, _NO_PROFILE, {})


def _set_profile(machine: Machine, vf: Device, number: int) -> None:
    file = machine.host(f"{PCI_DEVICES}/{vf.id}/nvidia/current_vgpu_type")
    write(file, str(number))
    problem = f"{vf.id} did not take the vGPU type {number}"
    expect(lambda: read_attribute(vf.parent or vf.id, file) == str(number), problem)
