"""Plans the moves of devices between drivers, for `bind` and `unbind`.

The kernel will take a disk from under a mounted file system, or a NIC from under the node's only
link. So whatever protects the host and its pods from a move has to be in these plans.

A VM needs a device's whole IOMMU group, so a plan covers more than the devices that were named.
The other functions of the same card go along, and a bridge that blocks the group loses its driver.

`plan_bind` and `plan_unbind` return the moves, or raise Refused with the obstacles.
"""

from collections.abc import Collection, Mapping, Sequence

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans.steps import Move


def plan_bind(
    addresses: Sequence[str],
    now: HostFacts,
    *,
    force: bool = False,
    allowed_displays: Collection[str] = (),
    chosen: Mapping[str, str] = {},
) -> list[Move]:
    """The moves that put these devices on VFIO, and make their groups usable.

    `force` takes even what the host uses, but never what a pod or a process has. A device in
    `allowed_displays` may be taken although it is the boot display. `chosen` has the VFIO driver
    for each device that is not to get its usual one.
    """
    inventory, config = now.state.inventory, now.state.config
    named = _bindable_devices(addresses, inventory)
    moves: dict[str, Move] = {}
    problems: list[Reason] = []
    overridable: list[Reason] = []
    for device in named:
        reason = vfio.why_not_passable(device, inventory)
        # Not being bound is what we are about to mend. A PF's VFs are judged below, as overridable.
        if reason and reason.cause is not Cause.NOT_BOUND and not device.has_vfs:
            problems.append(reason)
            continue
        for member in inventory.members(device):
            if member.vfio:
                if move := _move_within_vfio(member, chosen, now):
                    moves[member.id] = move
            elif member.is_bridge:
                if vfio.blocks_group(member):
                    moves[member.id] = Move(member, driver=None)
            elif member not in named and (by := _excluded_by(member, device, config)):
                if vfio.blocks_group(member):
                    problems.append(devicereasons.excluded(device, member, by))
            elif any(asked_for.same_card(member) for asked_for in named):
                driver = chosen.get(member.id) or now.details(member).vfio_driver
                moves[member.id] = Move(member, driver, override=driver)
            else:
                overridable.append(devicereasons.shared(device, member))

    for move in moves.values():
        device = move.device
        if device.vfio and not move.takes:
            continue  # it stays on its driver, so nobody loses it
        problems += now.why_held(device)
        overridable += now.why_host_needs(device, spare_display=device.id in allowed_displays)
    if not force:
        problems += overridable
    refuse_if_any(problems)
    return list(moves.values())


def _move_within_vfio(device: Device, chosen: Mapping[str, str], now: HostFacts) -> Move | None:
    """The move, if any, that a device needs although it is on VFIO already."""
    if needs_other_vfio_driver(device, chosen):
        return Move(device, chosen[device.id], override=chosen[device.id])
    if is_unfinished(device, now):  # the move changes no driver, but finishes the note
        return Move(device, device.driver, override=device.driver)
    return None


def plan_unbind(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    """The moves that give these devices back to the host."""
    moves = ways_back(addresses, now)
    leaving = [move.device for move in moves if move.device.vfio]
    refuse_if_any([reason for device in leaving for reason in now.why_held(device)])
    return moves


def ways_back(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    """The moves that give these devices' cards back, whether or not somebody has them."""
    inventory = now.state.inventory
    leaving: dict[str, Device] = {}
    for device in _bindable_devices(addresses, inventory):
        for member in inventory.members(device):
            is_ours_to_move = device.same_card(member) and not member.vgpu_type
            if is_ours_to_move and (member.vfio or is_unfinished(member, now)):
                leaving[member.id] = member
    # Once nothing of a group stays on VFIO, the bridges whose driver we took get it back.
    for device in list(leaving.values()):
        members = inventory.members(device)
        if all(member.id in leaving for member in members if member.vfio):
            for member in members:
                if member.is_bridge and not member.driver and now.notes(member.id).binding:
                    leaving[member.id] = member
    return [_way_back(device, now.notes(device.id).binding) for device in leaving.values()]


def _way_back(device: Device, note: Binding | None) -> Move:
    """The move to where the note says that the device came from."""
    if device.driver and not device.vfio:  # it is back already, or never left
        override = note.override if note else None
        return Move(device, device.driver, override=override, giving_back=True)
    if not note:
        return Move(device, driver=None, kernel_chooses=True, giving_back=True)
    return Move(
        device,
        note.driver,
        override=note.override,
        kernel_chooses=note.kernel_chooses,
        giving_back=True,
    )


def needs_other_vfio_driver(device: Device, chosen: Mapping[str, str]) -> bool:
    """Whether another driver is chosen for the device than the one that it is on."""
    if device.id not in chosen or device.makes_vgpus:
        return False
    # A module's name has underscores where its driver's may have hyphens.
    wanted = chosen[device.id].replace("-", "_")
    current = (device.driver or "").replace("-", "_")
    return wanted != current


def is_unfinished(device: Device, now: HostFacts) -> bool:
    """Whether a run has begun to move the device, and has neither finished nor rolled back."""
    note = now.notes(device.id).binding
    return note is not None and note.unfinished


def _excluded_by(member: Device, named: Device, config: Config) -> str | None:
    """The name of a resource whose `exclude` keeps `member` from being bound along with `named`.

    A match that cannot be told (None) counts as a match. A member that a resource selects is never
    kept out.
    """
    if config.resource_for(member):
        return None
    for resource in config.resources:
        may_pick_member = any(
            picks(selector, member) is not False for selector in resource.selectors
        )
        is_concerned = resource.selects(named) or may_pick_member
        if is_concerned and resource.excludes(member) is not False:
            return resource.name
    return None


def _bindable_devices(addresses: Sequence[str], inventory: Inventory) -> list[Device]:
    """The devices at these addresses. Raises Refused unless they are all PCI devices."""
    missing = [address for address in addresses if address not in inventory.devices]
    refuse_if_any([devicereasons.no_such_device(address) for address in missing])
    devices = [inventory.devices[address] for address in addresses]

    mdevs = [f"{device.id} is a mediated device" for device in devices if device.mdev]
    remedy = "it needs no binding; its card's driver makes and removes it"
    refuse_if_any([Reason(Cause.UNSUPPORTED, problem, remedy) for problem in mdevs])

    usb = [f"{device.id} is a USB device" for device in devices if device.usb]
    refuse_if_any([Reason(Cause.UNSUPPORTED, problem, "it needs no binding") for problem in usb])
    return devices


def refuse_if_any(problems: Sequence[Reason]) -> None:
    if problems:
        raise Refused(*dict.fromkeys(problems))
