"""Plans for moving devices between drivers. The kernel refuses none of the dangers; these do."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from deviceplugin.core import reasons, viability
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.records import Binding
from deviceplugin.core.resources import Config, picks


class Move(Struct, frozen=True):
    device: Device
    driver: str | None
    """The one to end up on; None for no driver."""
    override: str | None = None
    """What `driver_override` holds afterwards."""
    kernel_chooses: bool = False
    giving_back: bool = False

    def __str__(self) -> str:
        target = "the kernel's choice" if self.kernel_chooses else self.driver or "no driver"
        device = self.device
        return f"{device.id} ({device.pci_id}): {device.driver or 'no driver'} -> {target}"


def plan_bind(
    addresses: Sequence[str],
    now: HostFacts,
    *,
    force: bool = False,
    allowed_displays: Collection[str] = (),
) -> list[Move]:
    inventory = now.state.inventory
    named = _devices(addresses, inventory)
    moves: dict[str, Move] = {}
    problems, overridable = [], []
    for device in named:
        reason = viability.why_not_passable(device, inventory)
        if reason and reason.cause is not Cause.NOT_BOUND and not device.has_vfs:
            problems.append(reason)
            continue
        for member in inventory.members(device):
            if member.vfio:
                if _is_unfinished(member, now):
                    moves[member.id] = Move(member, member.driver, override=member.driver)
            elif member.is_bridge:
                if viability.blocks_group(member):
                    moves[member.id] = Move(member, None)
            elif member not in named and (by := _excluded_by(member, device, now.state.config)):
                if viability.blocks_group(member):
                    problems.append(reasons.excluded(device, member, by))
            elif any(each.same_card(member) for each in named):
                driver = now.details(member).vfio_driver
                moves[member.id] = Move(member, driver, override=driver)
            else:
                overridable.append(reasons.shared(device, member))
    for device in (move.device for move in moves.values() if not move.device.vfio):
        problems += now.why_held(device)
        overridable += now.why_host_needs(device, spare_display=device.id in allowed_displays)
    _refuse(problems + ([] if force else overridable))
    return list(moves.values())


def plan_unbind(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    moves = ways_back(addresses, now)
    _refuse([reason for move in moves if move.device.vfio for reason in now.why_held(move.device)])
    return moves


def ways_back(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    """Whether or not the devices are free."""
    inventory, noted = now.state.inventory, now.notes.bindings
    leaving = {
        member.id: member
        for device in _devices(addresses, inventory)
        for member in inventory.members(device)
        if device.same_card(member) and not member.vgpu_type
        if member.vfio or _is_unfinished(member, now)
    }
    for device in list(leaving.values()):
        members = inventory.members(device)
        if all(member.id in leaving for member in members if member.vfio):
            leaving |= {m.id: m for m in members if m.is_bridge and not m.driver and m.id in noted}
    return [way_back(device, noted.get(device.id)) for device in leaving.values()]


def way_back(device: Device, note: Binding | None) -> Move:
    driver, override = (note.driver, note.override) if note else (None, None)
    if device.driver and not device.vfio:  # it is back already, or never left
        return Move(device, device.driver, override, giving_back=True)
    return Move(device, driver, override, not note or note.kernel_chooses, giving_back=True)


def _is_unfinished(device: Device, now: HostFacts) -> bool:
    return device.id in now.notes.bindings and now.notes.bindings[device.id].unfinished


def _excluded_by(member: Device, named: Device, config: Config) -> str | None:
    """The resource that keeps it out, unless another one wants it."""
    if config.resource_for(member):
        return None
    concerned = (
        r
        for r in config.resources
        if r.selects(named) or any(picks(s, member) for s in r.selectors)
    )
    return next((resource.name for resource in concerned if resource.excludes(member)), None)


def _devices(addresses: Sequence[str], inventory: Inventory) -> list[Device]:
    _refuse([reasons.no_such_device(a) for a in addresses if a not in inventory.devices])
    devices = [inventory.devices[address] for address in addresses]
    remedy = "it needs no binding; its card's driver makes and removes it"
    _refuse(
        [
            Reason(Cause.UNSUPPORTED, f"{d.id} is a mediated device", remedy)
            for d in devices
            if d.mdev
        ]
    )
    return devices


def _refuse(problems: Sequence[Reason]) -> None:
    if problems:
        raise Refused(*dict.fromkeys(problems))
