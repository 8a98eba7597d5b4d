"""Which PFs the configuration's `prepare.vfs` means."""

import difflib

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cards


def declared(now: HostFacts) -> tuple[dict[str, int], list[str]]:
    """Each PF's count, and the names that lead to none. The largest count serves them all."""
    counts: dict[str, int] = {}
    unknown = []
    for prepare in filter(None, (r.prepare for r in now.state.config.resources)):
        for name, count in prepare.vfs.items():
            inventory = now.state.inventory
            pf = inventory.devices.get(name) or inventory.by_place.get(name)
            if pf := pf or _by_interface(now).get(name):
                counts[pf.id] = max(count, counts.get(pf.id, 0))
            else:
                unknown.append(name)
    return counts, unknown


def is_parent(device: Device, now: HostFacts) -> bool:
    """It has VFs or vGPUs, or may be meant to have them. A PF can share its VFs' IDs."""
    if device.has_vfs or cards.makers(device, now.state.config):
        return True
    if device.parent or not now.details(device).total_vfs:
        return False
    counts, unknown = declared(now)
    return bool(counts.get(device.id) or unknown)


def why_unknown(name: str, now: HostFacts) -> Reason:
    if ":" in name:
        return devicereasons.no_such_device(name)
    present = {n: pf for n, pf in _by_interface(now).items() if now.details(pf).total_vfs}
    remedy = "no card with SR-IOV shows an interface; check that its driver is loaded"
    if near := difflib.get_close_matches(name, present, n=1, cutoff=0):
        pf = present[near[0]]
        remedy = (
            f"if it is now {near[0]}, write that; or its path, {pf.path}, which outlasts a rename"
        )
    return Reason(Cause.GONE, f"this host has no interface {name}", remedy)


def _by_interface(now: HostFacts) -> dict[str, Device]:
    devices = now.state.inventory.devices.values()
    pfs = (d for d in devices if d.driver and not (d.vfio or d.parent or d.is_bridge))
    return {name.lower(): pf for pf in pfs for name in now.details(pf).interfaces}
