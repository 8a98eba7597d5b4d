"""The facts in sysfs that only the commands need."""

import os
from collections.abc import Callable
from functools import cache

from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import DeviceDetails
from deviceplugin.host import bindings, hostuse, modules
from deviceplugin.host.files import attribute, entries
from deviceplugin.host.paths import GROUPS, PCI_DEVICES, Paths


def reader(paths: Paths) -> Callable[[Device], DeviceDetails]:
    notes = bindings.current(paths)

    @cache
    def read(device: Device) -> DeviceDetails:
        directory, note = paths.host(f"{PCI_DEVICES}/{device.id}"), notes.get(device.id)
        regions = attribute(paths.host(f"{GROUPS}/{device.group}/reserved_regions")) or ""
        return DeviceDetails(
            boot_display=attribute(f"{directory}/boot_vga") == "1",
            can_reset=bool(device.mdev) or _can_reset(directory),
            has_rmrr="direct" in regions.split(),  # the kernel gives `direct-relaxable` up for a VM
            interfaces=(interfaces := tuple(sorted(entries(f"{directory}/net")))),
            interfaces_down=tuple(
                n for n in interfaces if not hostuse.is_up(f"{directory}/net/{n}")
            ),
            host_uses=tuple(hostuse.uses(paths, device)),
            vfio_driver=modules.vfio_driver(paths, device),
            before_bind=(note.driver, note.override) if note else None,
        )

    return read


def _can_reset(directory: str) -> bool:
    methods = attribute(f"{directory}/reset_method")
    return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)
