"""Plans how a card is cleared of its last use, before the other phases make its new one.

Those phases know one use each: they bind, or make VFs, or fill a card. Between two uses something
has to go first, in the order in which it was made of the card:

1. its mediated devices or vGPUs,
2. its VFs, or else its own binding to VFIO.

A change of type, or of the number of VFs, needs none of this, since `cards` and `vfs` plan that.
Nothing is removed for a goal that the card is known not to reach, as `why_unreachable` tells.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.core.assignments import assignmentreasons, goals
from deviceplugin.core.assignments.uses import Use, UseKind, use_of
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.selection.resources import HOST, UNASSIGNED, Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cards, driverphases, drivers, pfs, vfs
from deviceplugin.plans.steps import Step


def next_step(card: Device, now: HostFacts) -> Step | None:
    """The step that goes on clearing a card. None once nothing of another use is left."""
    config = now.state.config
    goal = config.cards[card.id].goal
    if goal in (UNASSIGNED, HOST):
        return None  # a card for the host loses only what `prepare` has done, as under --restore
    resource = config.named(goal)  # None for a card that is to be empty
    for function, use in _uses_of_functions(card, resource, now):
        if step := _next_step_of_function(function, use, now):
            return replace(step, subject=card.id)
    return None


def _uses_of_functions(
    card: Device, resource: Resource | None, now: HostFacts
) -> Iterator[tuple[Device, Use | None]]:
    """Each function of the card, with what the resource makes of it. A whole card has them all."""
    of_card = use_of(resource, card) if resource else None
    for function in goals.functions_of(card, now.state.inventory):
        if of_card and of_card.kind is UseKind.WHOLE:
            yield function, of_card
        else:
            yield function, use_of(resource, function) if resource else None


def _next_step_of_function(function: Device, use: Use | None, now: HostFacts) -> Step | None:
    if made := _devices_to_remove(function, use, now):
        return cards.removal(function.id, made, now)
    if _vfs_to_remove(function, use, now):
        return vfs.plan_vfs(function, 0, now)
    if _must_leave_vfio(function, use):
        moves = drivers.ways_back([function.id], now)
        # A card that had no driver when it was bound needs one now, to make anything.
        moves = [move if move.driver else replace(move, kernel_chooses=True) for move in moves]
        return driverphases.return_step(function.id, moves, now)
    return None


def _devices_to_remove(function: Device, use: Use | None, now: HostFacts) -> list[Device]:
    """The function's mediated devices and vGPUs, unless the use has such devices too."""
    return [] if use and use.type_name else cards.made_on(function, now)


def _vfs_to_remove(function: Device, use: Use | None, now: HostFacts) -> list[Device]:
    """The function's VFs, unless they can stay for this use."""
    present = cards.vfs_of(function, now)
    if not use or use.kind is UseKind.WHOLE:
        return present
    if use.kind is UseKind.VFS:
        # VFs that are the driver's, for vGPUs, have to be made anew. NVIDIA's are never others.
        are_wrong = function.driver != pfs.NVIDIA and all(vf.makes_vgpus for vf in present)
    else:
        are_wrong = any(vf.vfio and not vf.makes_vgpus for vf in present)
    return present if are_wrong else []


def _must_leave_vfio(function: Device, use: Use | None) -> bool:
    return function.vfio and not (use and use.kind is UseKind.WHOLE)


def why_unreachable(card: Device, resource: Resource | None, now: HostFacts) -> list[Reason]:
    """What is known to keep the card from this resource's use, or with None, from being emptied.

    The holders of its present devices do not count. A reason may still be one that passes, such as
    a program that has the card's own driver open.
    """
    found: list[Reason] = []
    for function, use in _uses_of_functions(card, resource, now):
        found += _why_not_cleared(function, use, now)
        if resource and use and use.vfs and (reason := vfs.why_beyond_card(function, use.vfs, now)):
            found.append(reason)
        if resource and use and use.type_name:
            found += cards.why_known_to_lack(function, resource, now)
    use = use_of(resource, card) if resource else None
    if resource and use and use.kind is UseKind.WHOLE and not card.vfio:
        found += _why_not_bound(card, resource, now)
    return list(dict.fromkeys(found))


def _why_not_cleared(function: Device, use: Use | None, now: HostFacts) -> Iterator[Reason]:
    for device in _devices_to_remove(function, use, now):
        if not cards.is_ours(device, now):
            yield cards.why_foreign(function, device)
            break
    for vf in _vfs_to_remove(function, use, now):
        if not vf.makes_vgpus:
            yield from now.why_host_needs(vf)
            yield from now.why_host_keeps(vf)
    if _must_leave_vfio(function, use) and function.is_storage:
        yield assignmentreasons.drive_stays_bound(function.id)


def _why_not_bound(card: Device, resource: Resource, now: HostFacts) -> list[Reason]:
    """What would keep the card from VFIO once it has been cleared, and assigned to the resource."""
    host = now.state.inventory
    functions = goals.functions_of(card, host)
    bare = host.without([made.id for each in functions for made in host.descendants(each.id)])
    without_vfs = {each.id: replace(each, has_vfs=False) for each in functions}
    bare = replace(bare, devices={**bare.devices, **without_vfs})
    config = goals.with_goal(now.state.config, card, resource.name, bare)
    cleared = replace(now, state=replace(now.state, inventory=bare, config=config))
    try:
        return drivers.why_host_keeps(drivers.plan_bind([card.id], cleared), cleared)
    except Refused as refusal:
        return list(refusal.reasons)
