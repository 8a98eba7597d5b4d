"""Reads the serial of a device that is on VFIO, and notes it down."""

from deviceplugin.core.devices.device import Device
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import serials
from deviceplugin.look.settings import Settings
from deviceplugin.provision import retention
from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.opening import CONFIG_REGION, OpenDevice, briefly
from deviceplugin.store import sightings


def identify(settings: Settings, device: Device, now: HostFacts) -> None:
    with briefly(), OpenDevice(settings.machine, device, now) as opened:
        opened.open()
        note(settings, device, now, opened)


def note(settings: Settings, device: Device, now: HostFacts, opened: OpenDevice) -> str:
    """Empty if it has none."""
    with opened.step(f"read the serial of {device.id}", quiet=True):
        if device.is_nvme:
            with Controller(opened) as controller:
                serial = controller.describe().serial
        else:
            size = min(opened.region(CONFIG_REGION)[1], serials.CONFIG_BYTES)
            serial = serials.in_config(opened.read(CONFIG_REGION, 0, size)) or ""
    sightings.note_serial(settings.store, now.state.inventory, device, serial)
    retention.note_serial(settings, now, device, serial)
    return serial
