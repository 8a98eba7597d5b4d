"""The status of the devices that are not there, and that the reports still have to show."""

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device, Usb
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus


def statuses(host: HostFacts) -> list[DeviceStatus]:
    """The absent devices that are still advertised, still with a pod, or in quarantine."""
    state = host.state
    shown = set(host.scan.vanished).union(*(owner.given for owner in state.usage.owners))
    shown.update(filter(names.is_device_id, state.usage.quarantined()))
    absent = shown - state.inventory.devices.keys()
    return [_status(device_id, host) for device_id in sorted(absent, key=names.address_order)]


def _status(device_id: str, host: HostFacts) -> DeviceStatus:
    state = host.state
    known = host.scan.last_seen.get(device_id)
    # Only the pools of `serve` remember a device. A command has to go by what was stored.
    if pool := state.pool_of(device_id):
        device, resource = pool.offers[device_id].device, pool.resource
        status = state.status_with(device, resource, None)
    else:
        status = state.status_with(_as_known(device_id, known), _resource(device_id, host), None)

    reason = devicereasons.gone(device_id)
    for hold in status.holds:
        if hold.kind is HoldKind.QUARANTINE:
            reason = replace(reason, problem=f"{reason.problem}, and is quarantined: {hold.reason}")
    return replace(status, reason=reason, last_path=known.path if known else None)


def _resource(device_id: str, host: HostFacts) -> Resource | None:
    """The resource under which `serve` still advertises the device."""
    if not (name := host.scan.vanished.get(device_id)):
        return None
    pool = host.state.pools.get(name)
    return pool.resource if pool else Resource(name)  # with no configuration, it had only this one


def _as_known(device_id: str, known: Identity | None) -> Device:
    """A device that has only the fields of its identity."""
    if not (known and known.model):
        return Device(device_id)
    if names.is_usb_port(device_id):
        usb = Usb(known.model, bus=0, number=0, place=known.place, plug="")
        return Device(device_id, serial=known.serial, kind="usb", usb=usb)
    return Device(device_id, pci_id=known.model, serial=known.serial)
