"""Remedies that have been tried against this host: a `bind` is advised only if it would be done.

`core/` words a reason from the device alone, so it advises `bind` for any unbound device, even for
the host's root disk. This module plans that `bind`, without doing it. If the plan is refused, or
would take something that the host needs, the remedy says so instead.

Many nodes have no shell. So where a resource selects the device, the remedy is first of all that
resource's `prepare`. If it has that already, the remedy is whatever `prepare` is waiting for.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons, providers
from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state import absentdevices, bootdisplay
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.plans import cards, driverphases, drivers, pfs
from deviceplugin.plans.steps import Move, Step

_USUAL_CLASSES = ("03", "12", "02", "0108")
"""Displays, accelerators, NICs and NVMe drives, in the order in which people look for them."""
_CHIPSET_CLASSES = ("05", "06", "08", "0c05", "0c80")
"""The host cannot run without these, though nothing shows that it uses them.

They are memory controllers, bridges, system peripherals, SMBus and other serial bus controllers.
"""
_OTHER_BRIDGE_CLASS = "0680"
"""NVIDIA's NVSwitches call themselves bridges of the class "other", and are not the chipset's."""
_WITH_WATCH = "with `prepare.watch: true` in the chart"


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


def with_absent(host: HostFacts, *, everything: bool = False) -> list[DeviceStatus]:
    """The `statuses`, and then those of the absent devices that still matter."""
    return [*statuses(host, everything=everything), *absentdevices.statuses(host)]


def _usual_devices(host: HostFacts) -> list[Device]:
    """The devices off VFIO, of the kinds that are usually passed through."""
    unbound = [device for device in host.state.inventory.devices.values() if not device.vfio]
    usual: list[Device] = []
    for pci_class in _USUAL_CLASSES:
        usual += (device for device in unbound if device.pci_class.startswith(pci_class))
    return [device for device in usual if not pfs.is_parent(device, host)]


def why_empty(host: HostFacts) -> Reason:
    """Why the node has no device to show, and how to get a first one."""
    if missed := host.state.missed_usb_devices():
        return next(iter(missed.values()))
    if not host.state.inventory.groups:
        return why_no_groups(host)
    problem = "no device is bound to vfio-pci"
    if not host.state.config.serve_all:
        problem += ", and no resource on this node selects one"
    return Reason(Cause.NOT_BOUND, problem, _remedy_for_first_device(host))


def why_no_groups(host: HostFacts) -> Reason:
    """Why the node shows no IOMMU group."""
    if host.state.inventory.devices:
        return devicereasons.iommu_off(host.state.inventory)
    problem = "sysfs shows no PCI device"
    return Reason(Cause.GONE, problem, "check that --host-root is where the host's sys/ is")


def _remedy_for_first_device(host: HostFacts) -> str:
    if not host.state.config.serve_all:
        return f"{run('init')}, uncomment the devices that you want, and apply that file"
    usual = _usual_devices(host)
    for device in usual:
        if not _bind_obstacles([device.id], host):
            choose = f"{run('list --all --tree')} to choose one"
            return f"{choose}, then {run(f'bind {device.id}')} ({device.pci_id})"
    for device in usual:
        if console := _why_only_console_is_kept([device.id], host):
            spare = "of its GPUs, NICs and NVMe drives, the host could spare only its display"
            return f"{spare}: {console.remedy}"
    return f"the host needs each of its GPUs, NICs and drives: {run('list --all')}, and free one"


def why_shared(device: Device, other: Device, host: HostFacts) -> Reason:
    """Says that two cards share an IOMMU group. It advises to bind both only if that would work."""
    members = host.state.inventory.members(device)
    unbound = [member.id for member in members if not (member.vfio or member.is_bridge)]
    return devicereasons.shared(device, other, [] if _bind_obstacles(unbound, host) else unbound)


def _better_remedy(status: DeviceStatus, reason: Reason, host: HostFacts) -> str | None:
    """A remedy that suits this host better than the reason's own. None if that one will do."""
    device = status.device
    if reason.cause is Cause.NOT_SELECTED:
        return _remedy_for_unselected(device, reason, host)
    if reason.cause is Cause.BLOCKED:
        return _remedy_for_blocked_group(device, host)
    if reason.cause is Cause.NOT_BOUND:
        if device.vgpu_type is not None:  # a VF for vGPUs lacks a profile, and is not to be bound
            return _remedy_from_card_plan(device, host)
        return _remedy_for_binding(device, [device.id], reason.remedy, host)
    if device.has_vfs:
        return _remedy_for_pf(device, host)
    return None


def _remedy_for_unselected(device: Device, reason: Reason, host: HostFacts) -> str | None:
    """The remedy for a device that no resource has, which may well be on purpose."""
    for resource in host.state.config.resources:
        is_picked = any(picks(selector, device) for selector in resource.selectors)
        if is_picked and resource.excludes(device):
            return f"if it is to be offered, take it out of `exclude` in {resource.name}"
    is_left_over = device.vfio and not (device.mdev or device.parent)
    if is_left_over and not any(host.why_held(device)):
        return f"{reason.remedy}; or to give it back to the host, {run(f'unbind {device.id}')}"
    return None


def _remedy_for_pf(pf: Device, host: HostFacts) -> str | None:
    """The remedy for a PF whose VFs cannot be removed. None if they can."""
    if held := next(host.why_held(pf), None):
        return f"use the VFs: {held.problem}"
    counts, _ = pfs.declared(host)
    if counts.get(pf.id) or pfs.makers(pf, host.state.config):
        return "use the VFs, since `prepare` is set to make them"
    return None


def _remedy_from_card_plan(vf: Device, host: HostFacts) -> str | None:
    """The remedy for a VF without a profile, on a card that `prepare.create` names already."""
    card = host.state.inventory.devices.get(vf.parent or "")
    if not card or not (declared := pfs.makers(card, host.state.config)):
        return None
    if not (step := cards.creation_on(card, host)):
        maker = declared[0].name
        return f"it is spare, unless the card has room and you raise `perCard` in {maker}"
    return _remedy_for_step(step, host)


def _remedy_for_blocked_group(device: Device, host: HostFacts) -> str | None:
    """How to get the group's other members off their host drivers, if `bind` is the tool for it."""
    blockers = list(filter(vfio.blocks_group, host.state.inventory.members(device)))
    if any(not blocker.pci_id or providers.provides(blocker, device) for blocker in blockers):
        return None
    # A `bind` of any device in the group also unbinds a bridge that is in the way.
    addresses = [blocker.id for blocker in blockers if not blocker.is_bridge] or [device.id]
    return _remedy_for_binding(device, addresses, run(f"bind {' '.join(addresses)}"), host)


def _remedy_for_binding(
    device: Device, addresses: Sequence[str], by_hand: str, host: HostFacts
) -> str:
    """How to bind the `addresses` that keep the device from pods. `by_hand` is the command."""
    if console := _why_only_console_is_kept(addresses, host):
        return str(console)
    if step := driverphases.binding_of(device, host):
        return _remedy_for_step(step, host)
    if obstacles := _bind_obstacles(addresses, host):
        return _remedy_for_obstacle(device, obstacles[0], host)
    resource = host.state.config.resource_for(device)
    # `prepare` takes along no other card, and leaves a parent of VFs alone.
    would_prepare = not (_bind_obstacles([device.id], host) or pfs.is_parent(device, host))
    if not resource or host.state.config.serve_all or resource.prepare or not would_prepare:
        return by_hand
    return f"write `prepare: true` in the resource {resource.name}, {_WITH_WATCH}; or {by_hand}"


def _remedy_for_obstacle(device: Device, obstacle: Reason, host: HostFacts) -> str:
    """What to do about something that keeps `bind` from mending the device."""
    inventory = host.state.inventory
    for member in inventory.present(inventory.member_ids(device.id)):
        # `bind` itself mentions --force for what the host uses, but that may be its root disk.
        if not member.has_vfs and obstacle in host.why_host_needs(member, spare_display=True):
            return f"{obstacle.problem}; end that first, or do without {device.id}"
        if not (member.is_bridge or device.same_card(member)) and is_chipset(member):
            return str(why_shared(device, member, host))
    return str(obstacle)


def _remedy_for_step(step: Step, host: HostFacts) -> str:
    """The remedy for a device that `prepare` is set to mend by this step."""
    if step.obstacles:
        return str(step.obstacles[0])
    for failed in host.state.usage.pending:
        if failed.subject == step.subject:
            return f"{failed.problem}; {failed.remedy}"
    if host.scan.preparing:
        return "wait for `prepare`, which is at work"
    return f"{run('prepare')}, or set `prepare.watch: true` in the chart"


def _why_only_console_is_kept(addresses: Sequence[str], host: HostFacts) -> Reason | None:
    """The reason for the boot display, if nothing else speaks against binding these addresses."""
    inventory = host.state.inventory
    members = (
        member for named in inventory.present(addresses) for member in inventory.members(named)
    )
    for member in members:
        if member.vfio or not member.pci_id or not host.details(member).boot_display:
            continue
        if not _bind_obstacles(addresses, host, allowed_displays=[member.id]):
            return bootdisplay.why_kept(member, host.state)
    return None


def _bind_obstacles(
    addresses: Sequence[str], host: HostFacts, allowed_displays: Collection[str] = ()
) -> list[Reason]:
    """What speaks against advising `bind` for these addresses. Empty if nothing does."""
    try:
        moves = drivers.plan_bind(addresses, host, allowed_displays=allowed_displays)
    except Refused as refusal:
        return list(refusal.reasons)
    # `bind` would obey a person in these cases, but we should not be the ones to suggest it.
    return drivers.why_host_keeps(moves, host) or _why_chipset_stays(moves)


def _why_chipset_stays(moves: Sequence[Move]) -> list[Reason]:
    to_vfio = [move.device for move in moves if move.driver]  # a bridge only loses its driver
    remedy = "leave it to the host, and move any card that shares its IOMMU group to another slot"
    return [
        Reason(Cause.IN_USE, f"{device.id} is part of the chipset", remedy)
        for device in to_vfio
        if is_chipset(device)
    ]


def is_chipset(device: Device) -> bool:
    """Whether the device is of a class that the host cannot run without."""
    if device.pci_class.startswith(_OTHER_BRIDGE_CLASS):
        return False
    return device.pci_class.startswith(_CHIPSET_CLASSES)
