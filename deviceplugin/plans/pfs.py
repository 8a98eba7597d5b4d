"""Finds the PFs that `prepare.vfs` names: by address, by path, or by network interface."""

import difflib

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cards


def declared(now: HostFacts) -> tuple[dict[str, int], list[str]]:
    """The declared count of VFs for each PF's address, and the names that lead to no PF.

    If several resources name one PF, the largest count serves them all.
    """
    counts: dict[str, int] = {}
    unknown = []
    for resource in now.state.config.resources:
        if not resource.prepare:
            continue
        for name, count in resource.prepare.vfs.items():
            if pf := _find(name, now):
                counts[pf.id] = max(count, counts.get(pf.id, 0))
            else:
                unknown.append(name)
    return counts, unknown


def _find(name: str, now: HostFacts) -> Device | None:
    inventory = now.state.inventory
    return (
        inventory.devices.get(name) or inventory.by_place.get(name) or _by_interface(now).get(name)
    )


def is_parent(device: Device, now: HostFacts) -> bool:
    """Whether the device has VFs or vGPUs, or may be meant to have them.

    Such a device must stay on its driver. A selector may pick it all the same, since a PF can have
    the same IDs as its VFs.
    """
    if device.has_vfs or cards.makers(device, now.state.config):
        return True
    if device.parent or not now.details(device).total_vfs:
        return False
    counts, unknown = declared(now)
    return bool(counts.get(device.id) or unknown)  # an unknown name might mean this device


def why_unknown(name: str, now: HostFacts) -> Reason:
    """The reason for a name that leads to no PF. It suggests the most similar interface."""
    if ":" in name:  # an address or a path, and so no interface
        return devicereasons.no_such_device(name)
    with_sriov = {
        interface: pf for interface, pf in _by_interface(now).items() if now.details(pf).total_vfs
    }
    if matches := difflib.get_close_matches(name, with_sriov, n=1, cutoff=0):
        nearest = matches[0]
        path = with_sriov[nearest].path
        remedy = f"if it is now {nearest}, write that; or its path, {path}, which outlasts a rename"
    else:
        remedy = "no card with SR-IOV shows an interface; check that its driver is loaded"
    return Reason(Cause.GONE, f"this host has no interface {name}", remedy)


def _by_interface(now: HostFacts) -> dict[str, Device]:
    """The devices that could be PFs, by the lower-case names of their network interfaces."""
    found = {}
    for device in now.state.inventory.devices.values():
        if device.driver and not (device.vfio or device.parent or device.is_bridge):
            for interface in now.details(device).interfaces:
                found[interface.lower()] = device
    return found
