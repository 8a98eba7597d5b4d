"""Adds to a node's state the facts in sysfs that only reports and changes need."""

import os
from collections.abc import Callable, Container, Mapping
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
from deviceplugin.host.io.files import attribute, entries, integer, valid_unicode
from deviceplugin.host.io.paths import GROUPS, PCI_DEVICES
from deviceplugin.host.machine import Machine

_UNKNOWN = DeviceDetails(is_known=False)


def add_to(machine: Machine, state: NodeState, scan: UsageScan) -> HostFacts:
    """The node's state with the further facts. A device's details are read when first asked for."""
    devices = dict(state.inventory.devices)
    unpassed = [
        device
        for device in devices.values()
        if not (device.can_be_opened or device.is_bridge or device.unresponsive)
    ]
    devices |= overrides.add_to(machine, unpassed)
    mdev_room = mdevs.room(machine, state.inventory)
    # A card may have begun to hang since the inventory was read, as in the reads just above.
    if hung := deadlines.overdue_cards():
        for device_id, device in devices.items():
            card = state.inventory.card_of(device_id)
            if card in hung:
                devices[device_id] = cards.unresponsive(device, card)
    host = replace(state.inventory, devices=devices)
    names = pciids.names(machine, (device.pci_id for device in devices.values()))
    return HostFacts(
        state=replace(state, inventory=host),
        scan=scan,
        details=_reader(machine, host, scan.host_uses),
        models={device.id: pciids.model(device, names) for device in devices.values()},
        platform=platform.read(machine),
        mdev_room=mdev_room,
    )


def _reader(
    machine: Machine, host: Inventory, saved: Mapping[str, HostUse] | None
) -> Callable[[Device], DeviceDetails]:
    """A function that reads a device's details, once for each device.

    A snapshot has no /proc to tell the host's use of a device from, so it comes with that `saved`.
    """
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
    interfaces = sysfs.interfaces(directory)
    return DeviceDetails(
        boot_display=attribute(f"{directory}/boot_vga") == "1",
        can_reset=bool(device.mdev) or _can_reset(directory),
        has_rmrr="direct" in regions.split(),  # the kernel gives `direct-relaxable` up for a VM
        interfaces=interfaces,
        interfaces_down=_interfaces_down(directory, interfaces),
        host_uses=use.uses,
        volumes=use.volumes,
        host_doubts=use.doubts,
        clients=use.clients,
        total_vfs=integer(attribute(f"{directory}/sriov_totalvfs")) or 0,
        creatable_profiles=tuple(nvidia.creatable(machine, device.id).items()),
    )


def _interfaces_down(directory: str, interfaces: Container[str]) -> tuple[str, ...]:
    """The `interfaces` that are down. They are listed again, as decoding may change a name."""
    return tuple(
        valid_unicode(name)
        for name in sorted(entries(f"{directory}/net"))
        if valid_unicode(name) in interfaces and not hostuse.is_up(f"{directory}/net/{name}")
    )


def _can_reset(directory: str) -> bool:
    """Whether the kernel has any way to reset the function, be it with its whole bus."""
    methods = attribute(f"{directory}/reset_method")
    return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)
