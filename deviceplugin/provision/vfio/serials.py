"""Reads the serial of a device that is on VFIO, and notes it down with a drive's traits."""

from deviceplugin.core.devices.device import Device
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import serials
from deviceplugin.look.settings import Settings
from deviceplugin.provision import retention
from deviceplugin.provision.vfio import inspection
from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.opening import OpenDevice, as_own_command
from deviceplugin.provision.vfio.uapi import VFIO_PCI_CONFIG_REGION_INDEX
from deviceplugin.store import sightings


def identify(settings: Settings, device: Device, now: HostFacts) -> None:
    """Opens the device, which resets it, to read and note its serial."""
    with as_own_command(), OpenDevice(settings.machine, device, now) as opened:
        opened.open()
        read_and_note(settings, device, now, opened)


def read_and_note(settings: Settings, device: Device, now: HostFacts, opened: OpenDevice) -> str:
    """Notes and returns the serial of a device that is open. It is empty if the device has none."""
    with opened.step(f"read the serial of {device.id}", quiet=True):
        if device.is_nvme:
            with Controller(opened) as controller:
                serial = controller.about.sn
                traits = inspection.traits_or_problem(controller)
            sightings.note_traits(settings.store, now.state.inventory, device, traits)
        else:
            size = min(opened.region(VFIO_PCI_CONFIG_REGION_INDEX).size, serials.CONFIG_BYTES)
            config_space = opened.read(VFIO_PCI_CONFIG_REGION_INDEX, 0, size)
            serial = serials.in_config(config_space) or ""
    sightings.note_serial(settings.store, now.state.inventory, device, serial)
    retention.note_serial(settings, now, device, serial)
    return serial
