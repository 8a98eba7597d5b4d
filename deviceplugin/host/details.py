"""The facts in sysfs that only the commands need."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import DeviceDetails, HostUse
from deviceplugin.host import hostuse, modules, nvidia
from deviceplugin.host.clients import Clients
from deviceplugin.host.files import attribute, entries, integer
from deviceplugin.host.paths import GROUPS, PCI_DEVICES, Paths


def reader(
    paths: Paths, saved: Mapping[str, HostUse] | None = None
) -> Callable[[Device], DeviceDetails]:
    clients = Clients(paths)

    def use_of(device: Device) -> HostUse:
        if saved is not None:
            return saved.get(device.id, HostUse())
        return HostUse(tuple(hostuse.uses(paths, device)), clients.of(device))

    @cache
    def read(device: Device) -> DeviceDetails:
        directory = paths.host(f"{PCI_DEVICES}/{device.id}")
        regions = attribute(paths.host(f"{GROUPS}/{device.group}/reserved_regions")) or ""
        return DeviceDetails(
            boot_display=attribute(f"{directory}/boot_vga") == "1",
            can_reset=bool(device.mdev) or _can_reset(directory),
            has_rmrr="direct" in regions.split(),  # the kernel gives `direct-relaxable` up for a VM
            interfaces=(interfaces := tuple(sorted(entries(f"{directory}/net")))),
            interfaces_down=tuple(
                n for n in interfaces if not hostuse.is_up(f"{directory}/net/{n}")
            ),
            host_uses=(use := use_of(device)).uses,
            vfio_driver=modules.vfio_driver(paths, device),
            clients=use.clients,
            total_vfs=integer(attribute(f"{directory}/sriov_totalvfs")) or 0,
            creatable_profiles=tuple(nvidia.creatable(paths, device.id).items()),
        )

    return read


def _can_reset(directory: str) -> bool:
    methods = attribute(f"{directory}/reset_method")
    return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)
