"""Plans for moving devices between drivers. The kernel refuses none of the dangers; these do."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core import handoff, names, reasons, viability
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.picture import Picture
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.survey import Survey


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


class Situation(Struct, frozen=True):
    """The look-ups are functions, since each is costly and only a few devices are asked about."""

    picture: Picture
    survey: Survey
    boot_displays: Collection[str]
    host_uses: Callable[[Device], Sequence[str]]
    vfio_driver: Callable[[Device], str]
    interfaces: Callable[[Device], Collection[str]]
    earlier: Mapping[str, tuple[str | None, str | None]]
    """The driver and the override that each device had before `bind`."""


def same_card(one: Device, other: Device) -> bool:
    """On bus 0, the functions of one slot are the chipset's, and have nothing else in common."""
    slot = names.slot_of(one.id)
    return one.id == other.id or (slot == names.slot_of(other.id) and ":00:" not in slot)


def unrelated(device: Device, inventory: Inventory) -> list[Device]:
    return [m for m in inventory.members(device) if not (m.is_bridge or same_card(device, m))]


def shared(device: Device, other: Device) -> Reason:
    return Reason(
        Cause.IN_USE,
        f"{device.id} shares IOMMU group {device.group} with the unrelated device {other.id} "
        f"({other.pci_id}, driver {other.driver or 'none'}), and a VM can only have both",
        f"move one to another slot, or give up both: {reasons.run(f'bind {device.id} {other.id}')}",
    )


def plan_bind(
    addresses: Sequence[str],
    now: Situation,
    *,
    force: bool = False,
    allowed_displays: Collection[str] = (),
) -> list[Move]:
    inventory = now.picture.inventory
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
            elif any(same_card(each, member) for each in named):
                driver = now.vfio_driver(member)
                moves[member.id] = Move(member, driver, override=driver)
            else:
                overridable.append(shared(device, member))
    for move in moves.values():
        problems += why_held(move.device, now)
        overridable += why_host_needs(move.device, now, allowed_displays)
    _refuse(problems + ([] if force else overridable))
    return list(moves.values())


def plan_unbind(addresses: Sequence[str], now: Situation) -> list[Move]:
    inventory = now.picture.inventory
    leaving = {
        member.id: member
        for device in _devices(addresses, inventory)
        for member in inventory.members(device)
        if same_card(device, member) and member.vfio and not member.vgpu_type
    }
    for device in list(leaving.values()):
        members = inventory.members(device)
        if all(member.id in leaving for member in members if member.vfio):
            bridges = (m for m in members if m.is_bridge and not m.driver and m.id in now.earlier)
            leaving.update({bridge.id: bridge for bridge in bridges})
    _refuse([reason for device in leaving.values() for reason in why_held(device, now)])
    return [
        Move(device, *now.earlier.get(i, (None, None)), i not in now.earlier, giving_back=True)
        for i, device in leaving.items()
    ]


def why_held(device: Device, now: Situation) -> Iterator[Reason]:
    """Also counts its VFs and mediated devices, which go when it loses its driver."""
    inventory, usage, survey = now.picture.inventory, now.picture.usage, now.survey
    for each in (device, *(d for d in inventory.devices.values() if d.parent == device.id)):
        members = inventory.members(each)
        granted = [pod for m in members if (pod := (survey.granted or {}).get(m.id))]
        if owners := handoff.owners_of(each.id, usage.owners, inventory):
            yield reasons.owned(each.id, owners[0])
        elif granted:
            problem = f"kubelet has granted the IOMMU group of {each.id} to pod {granted[0]}"
            yield Reason(Cause.OWNED, problem, "delete that pod first")
        elif processes := usage.processes.get(each.id):
            yield reasons.held(each.id, processes)
        elif any(member.vfio for member in members):
            doubt = f"cannot tell whether {each.id} is in use"
            yield from (
                Reason(Cause.HELD, f"{doubt}: {r.problem}", r.remedy) for r in survey.unseen
            )
            if survey.granted is None:
                yield Reason(
                    Cause.HELD, f"{doubt}: kubelet does not say", "run as root, while kubelet runs"
                )


def why_host_needs(
    device: Device, now: Situation, allowed_displays: Collection[str] = ()
) -> Iterator[Reason]:
    if device.has_vfs:
        yield reasons.has_vfs(device)
    if device.id in now.boot_displays and device.id not in allowed_displays:
        remedy = "if the host can do without a console, use `bind --force` or `allowBootDisplay`"
        yield Reason(Cause.IN_USE, f"{device.id} is the boot display", remedy)
    for use in now.host_uses(device):
        problem = f"the host uses {device.id}: {use}"
        yield Reason(Cause.IN_USE, problem, "end that first, or use `bind --force`")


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
