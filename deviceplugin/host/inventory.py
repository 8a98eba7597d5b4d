"""The inventory, with what sysfs stops showing once a device is bound."""

import os
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices import Inventory
from deviceplugin.core.reasons import Refused
from deviceplugin.core.resources import Config
from deviceplugin.host import files, state, sysfs
from deviceplugin.host.paths import Paths


def read(paths: Paths, config: Config, *, lean: bool = False) -> Inventory:
    """`lean` leaves out what only people want to see."""
    if not config.selects_by("serial"):
        return sysfs.scan(paths, subsystems=not lean or config.selects_by("subsystem"))
    inventory = sysfs.scan(paths, serials=True)
    devices = dict(inventory.devices)
    # A drive shows its serial number only on the nvme driver, so `bind` notes it down.
    for address, binding in bindings(paths).items():
        if address in devices and binding.serial:
            devices[address] = replace(devices[address], serial=binding.serial)
    return replace(inventory, devices=devices)


def bindings(paths: Paths) -> dict[str, state.Binding]:
    """The notes of `bind` that are still about the same piece of hardware."""
    with suppress(Refused):  # `bind` and `doctor` report an unreadable file
        noted = state.load(paths, state.Bindings).devices
        return {
            a: binding for a, binding in noted.items() if binding.instance == instance(paths, a)
        }
    return {}


def instance(paths: Paths, address: str) -> str:
    """Changes with a reboot or a hot-swap, as sysfs does not reuse inode numbers."""
    try:
        return f"{files.boot_id()}/{os.stat(paths.host(f'{sysfs.PCI_DEVICES}/{address}')).st_ino}"
    except (OSError, ValueError):
        return ""
