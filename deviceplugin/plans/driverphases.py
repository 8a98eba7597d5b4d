"""The two phases of `prepare` that change drivers: `bindings` to VFIO, and `returns` from it.

This module decides which devices the configuration wants moved. `drivers` then plans the moves, as
it does for `bind` and `unbind`, and a refusal from there becomes a step with obstacles.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.offers import vfio
from deviceplugin.core.offers.pools import why_unidentified
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import drivers, pfs
from deviceplugin.plans.steps import Move, Rebinding, Step


def bindings(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that binds the selected devices. Each IOMMU group has a step of its own."""
    for wanted in _groups_to_bind(now):
        if step := _binding_of_group(wanted, now):
            yield step
    yield from _unidentified_devices(now)


def binding_of(device: Device, now: HostFacts) -> Step | None:
    """The step that `bindings` has for the device's IOMMU group, if it has one."""
    members = now.state.inventory.members(device)
    wanted = [member for member in members if _is_to_be_bound(member, now)]
    return _binding_of_group(wanted, now) if wanted else None


def _binding_of_group(wanted: Sequence[Device], now: HostFacts) -> Step | None:
    """The step that binds the wanted devices of one IOMMU group, if one is needed."""
    inventory, config = now.state.inventory, now.state.config
    first = wanted[0]
    chosen = {device.id: driver for device in wanted if (driver := _declared_driver(device, now))}
    if _is_bound_as_declared(wanted, chosen, now):
        return None
    takes = tuple(
        device.id
        for device in wanted
        if device.vfio and drivers.needs_other_vfio_driver(device, chosen)
    )
    if reason := why_unidentified(first, inventory, config):
        return Step(first.id, obstacles=(reason,), takes=takes)
    addresses = [device.id for device in wanted]
    try:
        moves = drivers.plan_bind(addresses, now, chosen=chosen)
        drivers.refuse_if_any(drivers.why_host_keeps(moves, now))
    except Refused as refusal:
        return Step(first.id, obstacles=refusal.reasons, takes=takes)
    return Step(first.id, Rebinding(tuple(moves)), takes=takes) if moves else None


def _is_bound_as_declared(
    wanted: Sequence[Device], chosen: Mapping[str, str], now: HostFacts
) -> bool:
    members = now.state.inventory.members(wanted[0])
    if any(vfio.blocks_group(member) or drivers.is_unfinished(member, now) for member in members):
        return False
    return all(
        device.vfio and not drivers.needs_other_vfio_driver(device, chosen) for device in wanted
    )


def _unidentified_devices(now: HostFacts) -> Iterator[Step]:
    """Reports each device that `prepare` might have to bind, if only a selector could be judged."""
    for device in now.state.inventory.devices.values():
        if device.vfio or device.is_bridge:
            continue
        if doubt := now.state.config.doubt_about(device):
            resource, unknown_key = doubt
            if resource.prepare:
                reason = devicereasons.unidentified(device, resource.name, unknown_key)
                yield Step(device.id, obstacles=(reason,))


def _declared_driver(device: Device, now: HostFacts) -> str | None:
    resource = _wanted_by(device, now)
    return resource.prepare.driver if resource and resource.prepare else None


def binds_devices(resource: Resource) -> bool:
    """Whether `prepare` binds what the resource selects. Mdevs and vGPUs need no binding."""
    return bool(resource.prepare and resource.prepare.bind and not resource.types)


def _groups_to_bind(now: HostFacts) -> list[list[Device]]:
    """The devices that are declared to be on VFIO, in one list for each IOMMU group."""
    groups: dict[int | None, list[Device]] = {}
    for device in now.state.inventory.devices.values():
        if _is_to_be_bound(device, now):
            groups.setdefault(device.group, []).append(device)
    return list(groups.values())


def _is_to_be_bound(device: Device, now: HostFacts) -> bool:
    resource = _wanted_by(device, now)
    return bool(resource and binds_devices(resource) and not _keeps_its_driver(device, now))


def _keeps_its_driver(device: Device, now: HostFacts) -> bool:
    """Whether the device is not for VFIO, even if a selector picks it."""
    if device.is_bridge or device.mdev or device.makes_vgpus:
        return True
    return not device.vfio and pfs.is_parent(device, now)


def _wanted_by(device: Device, now: HostFacts) -> Resource | None:
    """The resource that selects the device, as it is now or as it was before we bound it.

    Otherwise a selector by `driver` would have the device bound and given back over and over.
    """
    config = now.state.config
    if resource := config.resource_for(device):
        return resource
    if note := now.notes(device.id).binding:
        return config.resource_for(replace(device, driver=note.driver))
    return None


def may_be_wanted(device: Device, now: HostFacts) -> bool:
    """Whether a resource selects the device, or we cannot tell that none does."""
    return bool(device.problem or _wanted_by(device, now) or now.state.config.doubt_about(device))


def returns(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that gives back to the host what `prepare` has bound, and nothing wants any more.

    That needs `restore`, or `assign --host`. But what a killed run has left unfinished goes back
    even without them.
    """
    groups_to_bind = {wanted[0].group for wanted in _groups_to_bind(now)}
    planned: set[str] = set()
    for address, note in sorted(_binding_notes(now).items()):
        device = now.state.inventory.devices.get(address)
        if not device or address in planned or device.group in groups_to_bind:
            continue
        half_way = _is_half_way(device, note, now)
        if not (half_way or _is_to_be_restored(device, note, now, restore)):
            continue
        moves = _own_ways_back(address, now, only_unfinished=half_way)
        planned.update(move.device.id for move in moves)
        yield return_step(address, moves, now)


def _binding_notes(now: HostFacts) -> dict[str, Binding]:
    notes = now.state.usage.notes
    return {address: noted.binding for address, noted in notes.items() if noted.binding}


def _is_half_way(device: Device, note: Binding, now: HostFacts) -> bool:
    """Whether an unfinished run has left some function of the device's card off VFIO."""
    members = now.state.inventory.members(device)
    return note.unfinished and not all(
        member.vfio for member in members if device.same_card(member)
    )


def _is_to_be_restored(device: Device, note: Binding, now: HostFacts, restore: bool) -> bool:
    """Whether the device is on VFIO, is ours to give back, and no resource may want its group."""
    is_ours = note.unfinished or (now.state.config.restores(device, restore) and note.by_prepare)
    if not (device.vfio and is_ours) or now.state.config.undecided:
        return False
    return not any(may_be_wanted(member, now) for member in now.state.inventory.members(device))


def _own_ways_back(address: str, now: HostFacts, *, only_unfinished: bool) -> list[Move]:
    """The moves that give a card back, for the devices that `prepare` has bound.

    A device whose move is unfinished goes back too, whoever began that move.
    """
    moves = []
    for move in drivers.ways_back([address], now):
        note = now.notes(move.device.id).binding
        if note and (note.unfinished or (note.by_prepare and not only_unfinished)):
            moves.append(move)
    return moves


def return_step(address: str, moves: Sequence[Move], now: HostFacts) -> Step:
    """The step that makes these moves back to the host, once nobody has the devices."""
    leaving = [move.device for move in moves if move.device.vfio]
    if drives := [device.id for device in leaving if device.is_storage]:
        return Step(address, obstacles=(_why_drive_stays_bound(drives[0]),))
    held = tuple(dict.fromkeys(reason for device in leaving for reason in now.why_held(device)))
    takes = tuple(device.id for device in leaving)
    return Step(address, Rebinding(tuple(moves)), obstacles=held, takes=takes)


def _why_drive_stays_bound(address: str) -> Reason:
    problem = (
        f"{address} is a storage controller, and the host might mount or activate what a VM "
        "has left on it"
    )
    remedy = f"it stays on VFIO until you {reasons.run(f'unbind {address}')}"
    return Reason(Cause.NOT_SELECTED, problem, remedy)
