"""Remedies that have been tried against this host: a `bind` is advised only if it would be done."""

from collections.abc import Sequence

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.plans import drivers, pfs

_USUAL_CLASSES = ("03", "12", "02", "0108")
"""Displays, accelerators, NICs and NVMe drives, in the order in which people look for them."""
_CHIPSET_CLASSES = ("05", "06", "08", "0c05", "0c80")
"""The host cannot run without these, though nothing shows that it uses them."""


def statuses(host: HostFacts, *, everything: bool = False) -> list[DeviceStatus]:
    state = host.state
    devices = (d for d in state.inventory.devices.values() if everything or state.concerns(d))
    return [_with_tried_remedy(state.status(device), host) for device in devices]


def candidates(host: HostFacts) -> list[Device]:
    """Unbound devices of the kinds that are usually passed through, which the host can spare."""
    unbound = [d for d in host.state.inventory.devices.values() if not d.vfio]
    usual = (d for prefix in _USUAL_CLASSES for d in unbound if d.pci_class.startswith(prefix))
    return [d for d in usual if not (pfs.is_parent(d, host) or _obstacles([d.id], host))]


def why_empty(host: HostFacts) -> Reason:
    inventory = host.state.inventory
    if not inventory.devices:
        problem = "sysfs shows no PCI device"
        return Reason(Cause.GONE, problem, "check that --host-root is where the host's sys/ is")
    if not inventory.groups:
        return devicereasons.iommu_off(inventory)
    problem = "no device is bound to vfio-pci"
    if not host.state.config.serve_all:
        problem += ", and no resource on this node selects one"
    remedy = f"{run('list --all --tree')} to choose one"
    if spare := candidates(host):
        remedy += f", then {run(f'bind {spare[0].id}')} ({spare[0].pci_id})"
    else:
        remedy += "; the host needs each of its GPUs, NICs and drives as things stand"
    return Reason(Cause.NOT_BOUND, problem, remedy)


def shared(device: Device, other: Device, host: HostFacts) -> Reason:
    reason = devicereasons.shared(device, other)
    members = host.state.inventory.members(device)
    unbound = [member.id for member in members if not (member.vfio or member.is_bridge)]
    if not unbound or _obstacles(unbound, host):
        return replace(reason, remedy="move one of the two to another slot")
    command = run(f"bind {' '.join(unbound)}")
    return replace(reason, remedy=f"move one to another slot, or give up both: {command}")


def _with_tried_remedy(status: DeviceStatus, host: HostFacts) -> DeviceStatus:
    device, reason = status.device, status.reason
    if not reason:
        return status
    if reason.cause is Cause.UNKNOWN_DATA and status.standing and status.standing.is_named_singly:
        line = ", or add `retainFor: NAMESPACE` to its resource"
        return replace(
            status, reason=replace(reason, remedy=reason.remedy.replace(";", f"{line};", 1))
        )
    if reason.cause is Cause.BLOCKED:
        blockers = filter(vfio.blocks_group, host.state.inventory.members(device))
        if not (endpoints := [each for each in blockers if not each.is_bridge]):
            return status
        wanted = [each.id for each in endpoints]
        obstacles = _obstacles(wanted, host) if all(each.pci_id for each in endpoints) else []
    elif reason.cause is Cause.NOT_BOUND and device.vgpu_type is None:
        obstacles = _obstacles(wanted := [device.id], host)
    elif device.has_vfs and (held := next(host.why_held(device), None)):
        return replace(status, reason=replace(reason, remedy=f"use the VFs: {held.problem}"))
    else:
        return status
    if not obstacles:
        remedy = run(f"bind {' '.join(wanted)}")
        keep = reason.cause is Cause.NOT_BOUND or not all(each.pci_id for each in endpoints)
        return status if keep else replace(status, reason=replace(reason, remedy=remedy))
    remedy = (
        f"that cannot be mended by a bind, since {obstacles[0]}: "
        f"end that first, move the card to another slot, or do without {device.id}"
    )
    return replace(status, reason=replace(reason, remedy=remedy))


def _obstacles(addresses: Sequence[str], host: HostFacts) -> list[str]:
    try:
        moves = drivers.plan_bind(addresses, host)
    except Refused as refusal:
        return [reason.problem for reason in refusal.reasons]
    if kept := [reason.problem for move in moves for reason in host.why_host_keeps(move.device)]:
        return kept
    chipset = (
        m.device for m in moves if m.driver and m.device.pci_class.startswith(_CHIPSET_CLASSES)
    )
    # NVIDIA's NVSwitches call themselves bridges of the class "other".
    return [f"{d.id} is part of the chipset" for d in chipset if not d.pci_class.startswith("0680")]
