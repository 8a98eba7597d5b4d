"""The facts in sysfs that only reports and changes need."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.state.hostfacts import DeviceDetails, HostFacts, HostUse, UsageScan
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.devices import (
    cards,
    hostuse,
    mdevs,
    modules,
    nvidia,
    overrides,
    pciids,
    platform,
    sysfs,
)
from deviceplugin.host.devices.clients import Clients
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.files import attribute, entries, integer, readable
from deviceplugin.host.io.paths import GROUPS, PCI_DEVICES
from deviceplugin.host.machine import Machine

_UNKNOWN = DeviceDetails(is_known=False)


def add_to(machine: Machine, state: NodeState, scan: UsageScan) -> HostFacts:
    devices = dict(state.inventory.devices)
    unbound = (d for d in devices.values() if not (d.is_passed or d.is_bridge or d.unresponsive))
    devices |= overrides.add_to(machine, unbound)
    room, hung = mdevs.room(machine, state.inventory), deadlines.overdue_cards()
    for device_id in devices if hung else ():
        if (card := state.inventory.card_of(device_id)) in hung:
            devices[device_id] = cards.unresponsive(devices[device_id], card)
    host = replace(state.inventory, devices=devices)
    names = pciids.names(machine, (device.pci_id for device in devices.values()))
    return HostFacts(
        replace(state, inventory=host),
        scan,
        _reader(machine, host, scan.host_uses),
        {device.id: pciids.model(device, names) for device in devices.values()},
        platform.read(machine),
        mdev_room=room,
    )


def _reader(
    machine: Machine, host: Inventory, saved: Mapping[str, HostUse] | None
) -> Callable[[Device], DeviceDetails]:
    clients = Clients(machine)

    def from_sysfs(device: Device) -> DeviceDetails:
        use = hostuse.uses(machine, device) if saved is None else saved.get(device.id, HostUse())
        return _read(machine, device, use)

    @cache
    def read(device: Device) -> DeviceDetails:
        if device.unresponsive:
            return _UNKNOWN
        try:
            found = deadlines.DRIVERS.one(host.card_of(device.id), lambda: from_sysfs(device))
            if saved is None:
                found = replace(found, clients=clients.of(device))
        except (TimeoutError, ReadFailed):
            return _UNKNOWN
        return replace(found, vfio_driver=modules.vfio_driver(machine, device))

    return read


def _read(machine: Machine, device: Device, use: HostUse) -> DeviceDetails:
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
        host_uses=use.uses,
        host_doubts=use.doubts,
        clients=use.clients,
        total_vfs=integer(attribute(f"{directory}/sriov_totalvfs")) or 0,
        creatable_profiles=tuple(nvidia.creatable(machine, device.id).items()),
    )


def _can_reset(directory: str) -> bool:
    methods = attribute(f"{directory}/reset_method")
    return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)
