"""Reads `driver_override`, which hangs in the kernel while the device's unbind is waiting."""

from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io import deadlines, driverreads
from deviceplugin.host.io.paths import PCI_DEVICES, Paths

_READS = deadlines.Deadlines(deadlines.DEVICE_SECONDS)
"""A deadline for each function, apart from its card's, since the rest of the card still works."""
_NO_OVERRIDE = "(null)"
_LOCKED = "the kernel keeps it locked, as while its unbind waits for a process to let go"


def add_to(paths: Paths, devices: Iterable[Device]) -> dict[str, Device]:
    """The devices that have an override, or whose read of it hangs, each with that noted."""

    def read(address: str) -> str | None:
        return driverreads.attribute(paths.host(f"{PCI_DEVICES}/{address}/driver_override"))

    asked = {device.id: device for device in devices}
    found = _READS.each(read, {address: address for address in asked})
    noted = {
        address: replace(asked[address], override=override)
        for address, override in found.items()
        if override and override != _NO_OVERRIDE
    }
    for address in _READS.overdue() & asked.keys():
        noted[address] = replace(asked[address], problem=_LOCKED, unresponsive=address)
    return noted
