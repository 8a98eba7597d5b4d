"""From the `prepare` keys, and from what we did before, to steps for VFs and drivers."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from deviceplugin.core import plans, reasons, viability
from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.resources import Config, Resource
from deviceplugin.provision import creation
from deviceplugin.provision.steps import Rebinding, Step, VfChange, VfProbe

_STORAGE_CLASS = "01"


def bindings(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Each IOMMU group is bound, or refused, by itself."""
    inventory, config = now.state.inventory, now.state.config
    declared = (resource.prepare for resource in config.resources if resource.prepare)
    displays = {address for preparation in declared for address in preparation.allow_boot_display}
    for wanted in _groups_to_bind(now):
        members = inventory.members(wanted[0])
        is_whole = all(d.vfio for d in wanted) and not any(map(viability.blocks_group, members))
        notes = filter(None, (now.notes.bindings.get(member.id) for member in members))
        if is_whole and not any(note.unfinished for note in notes):
            continue
        try:
            moves = plans.plan_bind([d.id for d in wanted], now, allowed_displays=displays)
            if moves:
                yield Step(wanted[0].id, Rebinding(tuple(moves)))
        except Refused as refusal:
            yield Step(wanted[0].id, None, refusal.reasons)


def _groups_to_bind(now: HostFacts) -> list[list[Device]]:
    config, groups = now.state.config, dict[int | None, list[Device]]()
    for device in now.state.inventory.devices.values():
        resource = _wanted_by(device, now)
        if resource and resource.prepare and resource.prepare.bind and not resource.types:
            # A PF can share its VFs' IDs, and a vGPU has to stay on its vendor's driver.
            is_parent = (device.has_vfs and resource.prepare.vfs) or creation.makers(device, config)
            if not (device.is_bridge or device.mdev or device.makes_vgpus or is_parent):
                groups.setdefault(device.group, []).append(device)
    return list(groups.values())


def _wanted_by(device: Device, now: HostFacts) -> Resource | None:
    """Also as it was before we took it, or a selector by `driver` would have it flap."""
    config, note = now.state.config, now.notes.bindings.get(device.id)
    return config.resource_for(device) or (
        config.resource_for(replace(device, driver=note.driver)) if note else None
    )


def returns(now: HostFacts, restore: bool) -> Iterator[Step]:
    """What a killed run left half way goes back even without `restore`."""
    inventory, done = now.state.inventory, set[str]()
    to_bind = {wanted[0].group for wanted in _groups_to_bind(now)}
    for address, note in sorted(now.notes.bindings.items()):
        device = inventory.devices.get(address)
        if not device or address in done or device.group in to_bind:
            continue
        members = inventory.members(device)
        wanted = any(m.problem or _wanted_by(m, now) for m in members) or now.state.config.undecided
        half_way = note.unfinished and not all(m.vfio for m in members if device.same_card(m))
        may_go = note.unfinished or (restore and note.by_prepare)
        if not (half_way or (device.vfio and may_go and not wanted)):
            continue
        ours = {
            i
            for i, n in now.notes.bindings.items()
            if n.unfinished or (n.by_prepare and not half_way)
        }
        moves = [move for move in plans.ways_back([address], now) if move.device.id in ours]
        done.update(move.device.id for move in moves)
        leaving = [move.device for move in moves if move.device.vfio]
        if drives := [d.id for d in leaving if d.pci_class.startswith(_STORAGE_CLASS)]:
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


def vf_counts(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Where resources share a PF, under whichever name, the largest count serves them all."""
    inventory, config = now.state.inventory, now.state.config
    counts: dict[str, int] = {}
    complete = True
    for name, count in _declared_counts(config):
        if pf := _pf_named(name, now):
            counts[pf.id] = max(count, counts.get(pf.id, 0))
        else:
            complete = False  # it may be one of ours, whose interface has been renamed
            yield Step(name, None, (reasons.no_such_device(name),))
    for card in inventory.devices.values():
        if card.driver == "nvidia" and creation.makers(card, config) and not card.has_mdev_types:
            counts.setdefault(card.id, now.details(card).total_vfs)
    for address, count in counts.items():
        if step := plan_vfs(inventory.devices[address], count, now):
            yield step
    for address, note in now.notes.vf_counts.items() if restore and complete else ():
        made = inventory.descendants(address)
        if address in counts or config.undecided or any(_wanted_by(d, now) for d in made):
            continue
        pf = inventory.devices[address]
        # VFs that are made anew go to the host's drivers.
        exposes_drives = note.before and pf.pci_class.startswith(_STORAGE_CLASS)
        if not exposes_drives and (step := plan_vfs(pf, note.before, now, giving_back=True)):
            yield step


def _declared_counts(config: Config) -> Sequence[tuple[str, int]]:
    return [each for r in config.resources if r.prepare for each in r.prepare.vfs.items()]


def _pf_named(name: str, now: HostFacts) -> Device | None:
    devices = now.state.inventory.devices
    pfs = (d for d in devices.values() if d.driver and not (d.vfio or d.parent or d.is_bridge))
    named = (pf for pf in pfs if name in map(str.lower, now.details(pf).interfaces))
    return devices.get(name) or next(named, None)


def plan_vfs(pf: Device, count: int, now: HostFacts, *, giving_back: bool = False) -> Step | None:
    inventory, by_script = now.state.inventory, pf.driver == "nvidia"
    vfs = [device for device in inventory.children(pf.id) if not device.mdev]
    if len(vfs) == count or (by_script and vfs and count):
        return None
    total = now.details(pf).total_vfs
    if pf.vfio:
        problem = f"{pf.id} is itself bound to VFIO, so it gets no VFs"
        obstacles = [Reason(Cause.UNSUPPORTED, problem, reasons.run(f"unbind {pf.id}"))]
    elif count > total:
        problem = f"{pf.id} can have at most {total} VFs, not {count}"
        remedy = "lower the count, or enable SR-IOV in the firmware"
        obstacles = [Reason(Cause.UNSUPPORTED, problem, remedy)]
    elif by_script:  # it takes the card off its driver
        count, obstacles = count and total, list(now.why_held(pf))
    else:  # the count can only change by way of 0, which destroys every VF
        checks = (now.why_held, now.why_host_needs)
        obstacles = [reason for vf in vfs for check in checks for reason in check(vf)]
    takes = tuple(device.id for device in inventory.descendants(pf.id) if device.vfio)
    change = VfChange(pf.id, len(vfs), count, by_script, giving_back)
    return Step(pf.id, change, tuple(dict.fromkeys(obstacles)), takes)


def probes(now: HostFacts, restore: bool) -> Iterator[Step]:
    return (Step(pf, VfProbe(pf)) for pf, note in now.notes.vf_counts.items() if note.unprobed)
