"""Plans the moves of devices between drivers, for `bind` and `unbind`.

The kernel will take a disk from under a mounted file system, or a NIC from under the node's only
link. So whatever protects the host and its pods from a move has to be in these plans.

A VM needs a device's whole IOMMU group, so a plan covers more than the devices that were named.
The other functions of the same card go along, and a bridge that blocks the group loses its driver.
No plan has both a device and its provider (`core/devices/providers.py`), which would remove it.

`plan_bind` and `plan_unbind` return the moves, or raise Refused with the obstacles.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from deviceplugin.core.devices import devicereasons, providers
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import pfs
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
    `allowed_displays` may be taken although it is the boot display, as may one that the
    configuration allows. `chosen` has the VFIO driver for each device that is not to get its usual
    one.
    """
    inventory, config = now.state.inventory, now.state.config
    named = _bindable_devices(addresses, now)
    moves: dict[str, Move] = {}
    problems: list[Reason] = []
    overridable: list[Reason] = []
    for device in named:
        reason = vfio.why_not_passable(device, inventory)
        # Not being bound is what we are about to mend. A PF's VFs are judged below, as overridable.
        if reason and reason.cause is not Cause.NOT_BOUND and not device.has_vfs:
            problems.append(reason)
            continue
        if tied := list(_why_tied(device, named, now)):
            problems += tied
            continue
        for member in inventory.members(device):
            if providers.provides(device, member) or providers.provides(member, device):
                continue  # it goes with the device, or it is a PF that is not in the way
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
                overridable.append(devicereasons.shared(device, member, _whole_group(device, now)))

    for move in moves.values():
        device = move.device
        if device.vfio and not move.takes:
            continue  # it stays on its driver, so nobody loses it
        for lost in _lost_to_host(move, now):
            problems += now.why_held(lost)
            overridable += now.why_host_needs(lost, spare_display=lost.id in allowed_displays)
    if not force:
        problems += overridable
    refuse_if_any(problems)
    return list(moves.values())


def _why_tied(device: Device, named: Sequence[Device], now: HostFacts) -> Iterator[Reason]:
    """Why a device cannot be bound because of its provider, or of a device that it provides."""
    inventory, config = now.state.inventory, now.state.config
    for member in inventory.members(device):
        if providers.provides(member, device) and (member in named or vfio.blocks_group(member)):
            yield devicereasons.tied_to_provider(device, member)
    for drive in providers.behind_vmd(device, inventory):
        if drive in named or config.resource_for(drive):
            yield devicereasons.tied_to_provider(drive, device)
        elif by := _excluded_by(drive, device, config):
            yield devicereasons.excluded(device, drive, by)


def _whole_group(device: Device, now: HostFacts) -> list[str]:
    """What a `bind` of the device's whole group would name. Empty if that would be refused."""
    members = now.state.inventory.members(device)
    unbound = [member for member in members if not (member.vfio or member.is_bridge)]
    for member in unbound:
        if not member.pci_id or any(now.why_held(member)) or any(now.why_host_needs(member)):
            return []
    return [member.id for member in unbound]


def _lost_to_host(move: Move, now: HostFacts) -> list[Device]:
    """The device that is moved, and if that is a VMD controller, the drives that go with it."""
    return [move.device, *providers.behind_vmd(move.device, now.state.inventory)]


def why_host_keeps(moves: Sequence[Move], now: HostFacts) -> list[Reason]:
    """Why only a person may make these moves: the host has used a device that they take."""
    lost = (device for move in moves for device in _lost_to_host(move, now))
    return [reason for device in lost for reason in now.why_host_keeps(device)]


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
    planned = {move.device.id for move in moves}
    for card in now.state.inventory.present(addresses):
        if card.id not in planned and pfs.is_parked(card, now.state.config):
            moves.append(Move(card, driver=None, kernel_chooses=True, giving_back=True))
            leaving.append(card)  # a pod may have one of its VFs
    refuse_if_any([reason for device in leaving for reason in now.why_held(device)])
    return moves


def ways_back(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    """The moves that give these devices' cards back, whether or not somebody has them."""
    inventory = now.state.inventory
    leaving: dict[str, Device] = {}
    for device in _bindable_devices(addresses, now):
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


def _bindable_devices(addresses: Sequence[str], now: HostFacts) -> list[Device]:
    """The devices at these addresses. Raises Refused unless they are all PCI devices."""
    inventory = now.state.inventory
    missing = [address for address in addresses if address not in inventory.devices]
    refuse_if_any([now.why_missing(address) for address in missing])
    devices = [inventory.devices[address] for address in addresses]

    mdevs = [f"{device.id} is a mediated device" for device in devices if device.mdev]
    remedy = "it needs no binding: select it by its `mdevType`"
    refuse_if_any([Reason(Cause.UNSUPPORTED, problem, remedy) for problem in mdevs])

    usb = [f"{device.id} is a USB device" for device in devices if device.usb]
    remedy = "it needs no binding: select it by its `usbId` or `usbPort`"
    refuse_if_any([Reason(Cause.UNSUPPORTED, problem, remedy) for problem in usb])
    return devices


def refuse_if_any(problems: Sequence[Reason]) -> None:
    if problems:
        raise Refused(*dict.fromkeys(problems))
