"""Finds the cards of which `prepare` is to make VFs, vGPUs or mediated devices.

`prepare.vfs` names a PF by its address, its path or its network interface. `prepare.create` has
selectors for its cards.
"""

import difflib

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.core.state.hostfacts import HostFacts

NVIDIA = "nvidia"
_STUB_DRIVERS = ("pci-pf-stub", "pci-stub")


def makers(card: Device, config: Config) -> list[Resource]:
    """The resources that declare devices on this card. More than one is a mistake."""
    if card.parent or card.is_bridge:
        return []
    return [resource for resource in config.declaring(card) if resource.creates_on(card)]


def is_parked(card: Device, config: Config) -> bool:
    """Whether a card that is to make vGPUs is on a driver that only keeps other drivers off.

    NVIDIA's `sriov-manage` puts a card on pci-pf-stub for a moment, and can fail to take it back.
    """
    return card.driver in _STUB_DRIVERS and bool(makers(card, config))


def needs_vfs_for_vgpus(card: Device, config: Config) -> bool:
    """Whether the card is NVIDIA's, is to make vGPUs, and has no mdev types of its own for that."""
    return card.driver == NVIDIA and not card.has_mdev_types and bool(makers(card, config))


def declared(now: HostFacts) -> tuple[dict[str, int], list[str]]:
    """The declared count of VFs for each PF's address, and the names that lead to no PF.

    If several resources name one PF, the largest count serves them all.
    """
    counts: dict[str, int] = {}
    unknown = []
    config = now.state.config
    for resource in config.resources:
        if not resource.prepare:
            continue
        for name, count in resource.prepare.vfs.items():
            pf = _find(name, now)
            if pf and resource in config.declaring(pf):
                counts[pf.id] = max(count, counts.get(pf.id, 0))
            elif not pf and not resource.is_on_demand:  # which only names the cards it could use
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
    if device.has_vfs or makers(device, now.state.config):
        return True
    if device.parent or not now.details(device).total_vfs:
        return False
    counts, unknown = declared(now)
    may_be_meant = unknown and not now.state.config.card_goal(device)
    return bool(counts.get(device.id) or may_be_meant)


def why_unknown(name: str, now: HostFacts) -> Reason:
    """The reason for a name that leads to no PF. It suggests the most similar interface."""
    if ":" in name:  # an address or a path, and so no interface
        return now.why_missing(name)
    with_sriov = {
        interface: pf for interface, pf in _by_interface(now).items() if now.details(pf).total_vfs
    }
    if matches := difflib.get_close_matches(name, with_sriov, n=1, cutoff=0):
        nearest = matches[0]
        path = with_sriov[nearest].path
        remedy = f"if it is now {nearest}, write that; or its path, {path}, which outlasts a rename"
    else:
        remedy = "no card with SR-IOV shows an interface, so load the driver of its card"
    return Reason(Cause.GONE, f"this host has no interface {name}", remedy)


def _by_interface(now: HostFacts) -> dict[str, Device]:
    """The devices that could be PFs, by the lower-case names of their network interfaces."""
    found = {}
    for device in now.state.inventory.devices.values():
        if device.driver and not (device.vfio or device.parent or device.is_bridge):
            for interface in now.details(device).interfaces:
                found[interface.lower()] = device
    return found
