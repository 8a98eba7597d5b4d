"""Plans for moving devices between drivers. The kernel refuses none of the dangers; these do."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.offers import vfio
from deviceplugin.core.offers.pools import why_unidentified
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import pfs
from deviceplugin.plans.steps import Move, Rebinding, Step


def plan_bind(
    addresses: Sequence[str],
    now: HostFacts,
    *,
    force: bool = False,
    allowed_displays: Collection[str] = (),
    chosen: Mapping[str, str] = {},
) -> list[Move]:
    """`chosen` has the VFIO driver for those devices that are not to get their usual one."""
    inventory = now.state.inventory
    named = _devices(addresses, inventory)
    moves: dict[str, Move] = {}
    problems, overridable = [], []
    for device in named:
        reason = vfio.why_not_passable(device, inventory)
        if reason and reason.cause is not Cause.NOT_BOUND and not device.has_vfs:
            problems.append(reason)
            continue
        for member in inventory.members(device):
            if member.vfio and _is_on_another(member, chosen):
                moves[member.id] = Move(member, chosen[member.id], override=chosen[member.id])
            elif member.vfio:
                if _is_unfinished(member, now):
                    moves[member.id] = Move(member, member.driver, override=member.driver)
            elif member.is_bridge:
                if vfio.blocks_group(member):
                    moves[member.id] = Move(member, None)
            elif member not in named and (by := _excluded_by(member, device, now.state.config)):
                if vfio.blocks_group(member):
                    problems.append(devicereasons.excluded(device, member, by))
            elif any(each.same_card(member) for each in named):
                driver = chosen.get(member.id) or now.details(member).vfio_driver
                moves[member.id] = Move(member, driver, override=driver)
            else:
                overridable.append(devicereasons.shared(device, member))
    for device in (move.device for move in moves.values() if move.takes or not move.device.vfio):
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
    inventory = now.state.inventory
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
            bridges = (m for m in members if m.is_bridge and not m.driver)
            leaving |= {m.id: m for m in bridges if now.notes(m.id).binding}
    return [way_back(device, now.notes(device.id).binding) for device in leaving.values()]


def way_back(device: Device, note: Binding | None) -> Move:
    driver, override = (note.driver, note.override) if note else (None, None)
    if device.driver and not device.vfio:  # it is back already, or never left
        return Move(device, device.driver, override, giving_back=True)
    return Move(device, driver, override, not note or note.kernel_chooses, giving_back=True)


def _is_on_another(device: Device, chosen: Mapping[str, str]) -> bool:
    names = (chosen.get(device.id, device.driver) or "", device.driver or "")
    return len({name.replace("-", "_") for name in names}) > 1 and not device.makes_vgpus


def _is_unfinished(device: Device, now: HostFacts) -> bool:
    return bool((note := now.notes(device.id).binding) and note.unfinished)


def _excluded_by(member: Device, named: Device, config: Config) -> str | None:
    """The resource that keeps it out, unless another one wants it."""
    if config.resource_for(member):
        return None
    concerned = (
        r
        for r in config.resources
        if r.selects(named) or any(picks(s, member) is not False for s in r.selectors)
    )
    return next((r.name for r in concerned if r.excludes(member) is not False), None)


def _devices(addresses: Sequence[str], inventory: Inventory) -> list[Device]:
    _refuse([devicereasons.no_such_device(a) for a in addresses if a not in inventory.devices])
    devices = [inventory.devices[address] for address in addresses]
    remedy = "it needs no binding; its card's driver makes and removes it"
    mdevs = (device.id for device in devices if device.mdev)
    _refuse([Reason(Cause.UNSUPPORTED, f"{i} is a mediated device", remedy) for i in mdevs])
    usb = (device.id for device in devices if device.usb)
    _refuse([Reason(Cause.UNSUPPORTED, f"{i} is a USB device", "it needs no binding") for i in usb])
    return devices


def _refuse(problems: Sequence[Reason]) -> None:
    if problems:
        raise Refused(*dict.fromkeys(problems))


def bindings(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Each IOMMU group is bound, or refused, by itself."""
    inventory, config = now.state.inventory, now.state.config
    declared = (resource.prepare for resource in config.resources if resource.prepare)
    displays = {address for preparation in declared for address in preparation.allow_boot_display}
    for wanted in _groups_to_bind(now):
        members = inventory.members(wanted[0])
        chosen = {d.id: driver for d in wanted if (driver := _declared_driver(d, now))}
        is_whole = not any(map(vfio.blocks_group, members)) and all(
            d.vfio and not _is_on_another(d, chosen) for d in wanted
        )
        if is_whole and not any(_is_unfinished(member, now) for member in members):
            continue
        takes = tuple(d.id for d in wanted if d.vfio and _is_on_another(d, chosen))
        try:
            _refuse(list(filter(None, [why_unidentified(wanted[0], inventory, config)])))
            moves = plan_bind([d.id for d in wanted], now, allowed_displays=displays, chosen=chosen)
            _refuse([reason for move in moves for reason in now.why_host_keeps(move.device)])
            if moves:
                yield Step(wanted[0].id, Rebinding(tuple(moves)), (), takes)
        except Refused as refusal:
            yield Step(wanted[0].id, None, refusal.reasons, takes)
    for device in (d for d in inventory.devices.values() if not (d.vfio or d.is_bridge)):
        if (doubt := config.doubt_about(device)) and doubt[0].prepare:
            yield Step(
                device.id, None, (devicereasons.unidentified(device, doubt[0].name, doubt[1]),)
            )


def _declared_driver(device: Device, now: HostFacts) -> str | None:
    resource = wanted_by(device, now)
    return resource.prepare.driver if resource and resource.prepare else None


def _groups_to_bind(now: HostFacts) -> list[list[Device]]:
    groups: dict[int | None, list[Device]] = {}
    for device in now.state.inventory.devices.values():
        resource = wanted_by(device, now)
        if resource and resource.prepare and resource.prepare.bind and not resource.types:
            stays = device.is_bridge or device.mdev or device.makes_vgpus
            if not (stays or (not device.vfio and pfs.is_parent(device, now))):
                groups.setdefault(device.group, []).append(device)
    return list(groups.values())


def wanted_by(device: Device, now: HostFacts) -> Resource | None:
    """Also as it was before we took it, or a selector by `driver` would have it flap."""
    config, note = now.state.config, now.notes(device.id).binding
    return config.resource_for(device) or (
        config.resource_for(replace(device, driver=note.driver)) if note else None
    )


def may_be_wanted(device: Device, now: HostFacts) -> bool:
    return bool(device.problem or wanted_by(device, now) or now.state.config.doubt_about(device))


def returns(now: HostFacts, restore: bool) -> Iterator[Step]:
    """What a killed run left half way goes back even without `restore`."""
    inventory, done = now.state.inventory, set[str]()
    to_bind = {wanted[0].group for wanted in _groups_to_bind(now)}
    noted = {i: r.binding for i, r in now.state.usage.notes.items() if r.binding}
    for address, note in sorted(noted.items()):
        device = inventory.devices.get(address)
        if not device or address in done or device.group in to_bind:
            continue
        members = inventory.members(device)
        wanted = any(may_be_wanted(m, now) for m in members) or now.state.config.undecided
        half_way = note.unfinished and not all(m.vfio for m in members if device.same_card(m))
        may_go = note.unfinished or (restore and note.by_prepare)
        if not (half_way or (device.vfio and may_go and not wanted)):
            continue
        ours = {i for i, n in noted.items() if n.unfinished or (n.by_prepare and not half_way)}
        moves = [move for move in ways_back([address], now) if move.device.id in ours]
        done.update(move.device.id for move in moves)
        leaving = [move.device for move in moves if move.device.vfio]
        if drives := [d.id for d in leaving if d.is_storage]:
            yield Step(address, None, (_stays_bound(drives[0]),))
        else:
            held = tuple(dict.fromkeys(reason for d in leaving for reason in now.why_held(d)))
            yield Step(address, Rebinding(tuple(moves)), held, tuple(d.id for d in leaving))


def _stays_bound(address: str) -> Reason:
    problem = (
        f"{address} is a storage controller, and the host might mount or activate what a VM "
        "has left on it"
    )
    remedy = f"it stays on VFIO until you {reasons.run(f'unbind {address}')}"
    return Reason(Cause.NOT_SELECTED, problem, remedy)
