"""Remedies that have been tried against this host: a `bind` is advised only if it would be done.

`core/` words a reason from the device alone, so it advises `bind` for any unbound device, even for
the host's root disk. This module plans that `bind`, without doing it. If the plan is refused, or
would take something that the host needs, the remedy says so instead.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.plans import drivers, pfs

_USUAL_CLASSES = ("03", "12", "02", "0108")
"""Displays, accelerators, NICs and NVMe drives, in the order in which people look for them."""
_CHIPSET_CLASSES = ("05", "06", "08", "0c05", "0c80")
"""The host cannot run without these, though nothing shows that it uses them.

They are memory controllers, bridges, system peripherals, SMBus and other serial bus controllers.
"""
_OTHER_BRIDGE_CLASS = "0680"
"""NVIDIA's NVSwitches call themselves bridges of the class "other", and are not the chipset's."""


def statuses(host: HostFacts, *, everything: bool = False) -> list[DeviceStatus]:
    """The status of each device that is meant for passthrough, or of all, with tried remedies."""
    state = host.state
    found = []
    for device in state.inventory.devices.values():
        if everything or state.concerns(device):
            status = state.status(device)
            if status.reason and (remedy := _better_remedy(status, status.reason, host)):
                status = replace(status, reason=replace(status.reason, remedy=remedy))
            found.append(status)
    return found


def candidates(host: HostFacts) -> list[Device]:
    """The devices off VFIO, of the kinds that are usually passed through, that the host can spare.

    `init` suggests resources for them, and `why_empty` advises to bind the first.
    """
    unbound = [device for device in host.state.inventory.devices.values() if not device.vfio]
    usual: list[Device] = []
    for pci_class in _USUAL_CLASSES:
        usual += (device for device in unbound if device.pci_class.startswith(pci_class))
    return [
        device
        for device in usual
        if not pfs.is_parent(device, host) and not _bind_obstacles([device.id], host)
    ]


def why_empty(host: HostFacts) -> Reason:
    """Why the node has no device to show, and how to get a first one."""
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


def why_shared(device: Device, other: Device, host: HostFacts) -> Reason:
    """Says that two cards share an IOMMU group. It advises to bind both only if that would work."""
    reason = devicereasons.shared(device, other)
    members = host.state.inventory.members(device)
    unbound = [member.id for member in members if not (member.vfio or member.is_bridge)]
    if not unbound or _bind_obstacles(unbound, host):
        return replace(reason, remedy="move one of the two to another slot")
    command = run(f"bind {' '.join(unbound)}")
    return replace(reason, remedy=f"move one to another slot, or give up both: {command}")


def _better_remedy(status: DeviceStatus, reason: Reason, host: HostFacts) -> str | None:
    """A remedy that suits this host better than the reason's own. None if that one will do."""
    device = status.device
    if reason.hold is HoldKind.UNKNOWN_DATA and status.standing and status.standing.is_named_singly:
        hold = next(each for each in status.holds if each.kind is HoldKind.UNKNOWN_DATA)
        return retentionreasons.on_hold(hold, suggests_retain_for=True).remedy
    if reason.cause is Cause.BLOCKED:
        return _remedy_for_blocked_group(device, host)
    # A VF for vGPUs has the same cause while it lacks a profile, but it is not to be bound.
    if reason.cause is Cause.NOT_BOUND and device.vgpu_type is None:
        obstacles = _bind_obstacles([device.id], host)
        return _instead_of_bind(device, obstacles) if obstacles else None
    if device.has_vfs and (held := next(host.why_held(device), None)):
        return f"use the VFs: {held.problem}"
    return None


def _remedy_for_blocked_group(device: Device, host: HostFacts) -> str | None:
    """How to get the group's other members off their host drivers, if `bind` is the tool for it."""
    members = host.state.inventory.members(device)
    blockers = [member for member in members if vfio.blocks_group(member) and not member.is_bridge]
    if not blockers or not all(blocker.pci_id for blocker in blockers):
        return None  # only bridges block it, or a member that is no PCI device
    addresses = [blocker.id for blocker in blockers]
    if obstacles := _bind_obstacles(addresses, host):
        return _instead_of_bind(device, obstacles)
    return run(f"bind {' '.join(addresses)}")  # which also unbinds a bridge that is in the way


def _instead_of_bind(device: Device, obstacles: Sequence[str]) -> str:
    return (
        f"that cannot be mended by a bind, since {obstacles[0]}: "
        f"end that first, move the card to another slot, or do without {device.id}"
    )


def _bind_obstacles(addresses: Sequence[str], host: HostFacts) -> list[str]:
    """What speaks against advising `bind` for these addresses. Empty if nothing does."""
    try:
        moves = drivers.plan_bind(addresses, host)
    except Refused as refusal:
        return [reason.problem for reason in refusal.reasons]

    # `bind` would obey a person in the cases below, but we should not be the ones to suggest it.
    past_uses = [reason.problem for move in moves for reason in host.why_host_keeps(move.device)]
    if past_uses:
        return past_uses
    to_vfio = [move.device for move in moves if move.driver]  # a bridge only loses its driver
    return [f"{device.id} is part of the chipset" for device in to_vfio if is_chipset(device)]


def is_chipset(device: Device) -> bool:
    """Whether the device is of a class that the host cannot run without."""
    if device.pci_class.startswith(_OTHER_BRIDGE_CLASS):
        return False
    return device.pci_class.startswith(_CHIPSET_CLASSES)
