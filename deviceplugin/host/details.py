"""The facts in sysfs that only reports and changes need."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from msgspec.structs import replace

from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import DeviceDetails, HostFacts, HostUse, UsageScan
from deviceplugin.core.nodestate import NodeState
from deviceplugin.host import hostuse, mdevs, modules, nvidia, overrides, pciids, platform, sysfs
from deviceplugin.host.clients import Clients
from deviceplugin.host.files import attribute, entries, integer, readable
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import GROUPS, PCI_DEVICES


def add_to(machine: Machine, state: NodeState, scan: UsageScan) -> HostFacts:
    devices = state.inventory.devices
    unbound = [d.id for d in devices.values() if not d.is_passed and not d.is_bridge]
    noted = {
        i: replace(devices[i], override=o) for i, o in overrides.read(machine, unbound).items()
    }
    names = pciids.names(machine, (device.pci_id for device in devices.values()))
    return HostFacts(
        replace(state, inventory=replace(state.inventory, devices={**devices, **noted})),
        scan,
        _reader(machine, scan.host_uses),
        {device.id: pciids.model(device, names) for device in devices.values()},
        platform.read(machine),
        mdev_room=mdevs.room(machine, devices.values()),
    )


def _reader(
    machine: Machine, saved: Mapping[str, HostUse] | None
) -> Callable[[Device], DeviceDetails]:
    clients = Clients(machine)

    def use_of(device: Device) -> HostUse:
        if saved is not None:
            return saved.get(device.id, HostUse())
        return replace(hostuse.uses(machine, device), clients=clients.of(device))

    @cache
    def read(device: Device) -> DeviceDetails:
        directory = machine.host(f"{PCI_DEVICES}/{device.id}")
        regions = attribute(machine.host(f"{GROUPS}/{device.group}/reserved_regions")) or ""
        return DeviceDetails(
            boot_display=attribute(f"{directory}/boot_vga") == "1",
            can_reset=bool(device.mdev) or _can_reset(directory),
            has_rmrr="direct" in regions.split(),  # the kernel gives `direct-relaxable` up for a VM
            interfaces=(interfaces := sysfs.interfaces(directory)),
            interfaces_down=tuple(
                readable(name)
                for name in sorted(entries(f"{directory}/net"))
                if readable(name) in interfaces and not hostuse.is_up(f"{directory}/net/{name}")
            ),
            host_uses=(use := use_of(device)).uses,
            host_doubts=use.doubts,
            vfio_driver=modules.vfio_driver(machine, device),
            clients=use.clients,
            total_vfs=integer(attribute(f"{directory}/sriov_totalvfs")) or 0,
            creatable_profiles=tuple(nvidia.creatable(machine, device.id).items()),
        )

    return read


def _can_reset(directory: str) -> bool:
    methods = attribute(f"{directory}/reset_method")
    return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)
