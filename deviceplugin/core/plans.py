"""Plans for moving devices between drivers. The kernel refuses none of the dangers; these do."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from deviceplugin.core import reasons, viability
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused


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
                continue
            if member.is_bridge:
                if viability.blocks_group(member):
                    moves[member.id] = Move(member, None)
            elif any(each.same_card(member) for each in named):
                driver = now.details(member).vfio_driver
                moves[member.id] = Move(member, driver, override=driver)
            else:
                overridable.append(reasons.shared(device, member))
    for move in moves.values():
        problems += now.why_held(move.device)
        overridable += now.why_host_needs(
            move.device, spare_display=move.device.id in allowed_displays
        )
    _refuse(problems + ([] if force else overridable))
    return list(moves.values())


def plan_unbind(addresses: Sequence[str], now: HostFacts) -> list[Move]:
    inventory = now.state.inventory
    leaving = {
        member.id: member
        for device in _devices(addresses, inventory)
        for member in inventory.members(device)
        if device.same_card(member) and member.vfio and not member.vgpu_type
    }
    for device in list(leaving.values()):
        members = inventory.members(device)
        if all(member.id in leaving for member in members if member.vfio):
            bridges = (m for m in members if m.is_bridge and not m.driver)
            leaving.update({b.id: b for b in bridges if now.details(b).before_bind})
    _refuse([reason for device in leaving.values() for reason in now.why_held(device)])
    noted = ((device, now.details(device).before_bind) for device in leaving.values())
    return [Move(d, *(was or (None, None)), was is None, giving_back=True) for d, was in noted]


def _devices(addresses: Sequence[str], inventory: Inventory) -> list[Device]:
    _refuse([reasons.no_such_device(a) for a in addresses if a not in inventory.devices])
    devices = [inventory.devices[address] for address in addresses]
    remedy = "its parent's driver decides about it"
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
