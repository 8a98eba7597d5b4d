"""From the `prepare` keys to plans."""

from collections.abc import Sequence

from msgspec import Struct

from deviceplugin.core import reasons, viability
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.plans import Move, plan_bind
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.resources import Config


class VfChange(Struct, frozen=True):
    parent: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.parent}: {self.before} VFs -> {self.after} VFs"


def vf_counts(config: Config) -> dict[str, int]:
    """Where resources share a PF, the largest count serves them all."""
    counts: dict[str, int] = {}
    for resource in config.resources:
        for parent, count in resource.prepare.vfs.items() if resource.prepare else ():
            counts[parent] = max(count, counts.get(parent, 0))
    return counts


def plan_vfs(parent: str, count: int, now: HostFacts) -> VfChange | None:
    devices = now.state.inventory.devices
    by_interface = (
        d for d in devices.values() if parent in map(str.lower, now.details(d).interfaces)
    )
    if not (pf := devices.get(parent) or next(by_interface, None)):
        raise Refused(reasons.no_such_device(parent))
    vfs = [device for device in devices.values() if device.parent == pf.id and not device.mdev]
    if len(vfs) == count:
        return None
    if pf.vfio:
        problem = f"{pf.id} is itself bound to VFIO, so it gets no VFs"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, reasons.run(f"unbind {pf.id}")))
    # The count can only change by way of 0, which destroys every VF.
    checks = (now.why_held, now.why_host_needs)
    if problems := [reason for vf in vfs for check in checks for reason in check(vf)]:
        raise Refused(*problems)
    return VfChange(pf.id, len(vfs), count)


def groups_to_bind(state: NodeState) -> list[list[str]]:
    """Each IOMMU group is bound, or refused, by itself."""
    groups: dict[int | None, list[str]] = {}
    for device in state.inventory.devices.values():
        resource = state.config.resource_for(device)
        if resource and resource.prepare and resource.prepare.bind:
            # A PF can share its VFs' IDs, and a vGPU has to stay on its vendor's driver.
            makes_vfs = device.has_vfs and resource.prepare.vfs
            if not (device.is_bridge or device.mdev or makes_vfs) and not device.makes_vgpus:
                groups.setdefault(device.group, []).append(device.id)
    return list(groups.values())


def plan_binding(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    inventory = now.state.inventory
    members = inventory.members(inventory.devices[addresses[0]])
    if all(inventory.devices[a].vfio for a in addresses) and not any(
        map(viability.blocks_group, members)
    ):
        return []
    declared = (resource.prepare for resource in now.state.config.resources if resource.prepare)
    allowed = {address for preparation in declared for address in preparation.allow_boot_display}
    return plan_bind(addresses, now, allowed_displays=allowed)
