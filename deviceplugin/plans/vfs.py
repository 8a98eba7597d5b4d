"""From `prepare.vfs`, and from what we made before, to steps for VFs."""

from collections.abc import Iterator

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.notes import VfCount
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cards, pfs
from deviceplugin.plans.drivers import may_be_wanted
from deviceplugin.plans.steps import Step, VfChange, VfProbe


def vf_counts(now: HostFacts, restore: bool) -> Iterator[Step]:
    inventory, config = now.state.inventory, now.state.config
    counts, unknown = pfs.declared(now)
    yield from (Step(name, None, (pfs.why_unknown(name, now),)) for name in unknown)
    for card in inventory.devices.values():
        if card.driver == "nvidia" and cards.makers(card, config) and not card.has_mdev_types:
            counts.setdefault(card.id, now.details(card).total_vfs)
    for address, count in counts.items():
        if step := plan_vfs(inventory.devices[address], count, now):
            yield step
    # A name that leads nowhere may be that of one of ours, whose interface has been renamed.
    for address, _ in _noted(now) if restore and not unknown else ():
        made, pf = inventory.descendants(address), inventory.devices[address]
        if address in counts or config.undecided or any(may_be_wanted(d, now) for d in made):
            continue
        # VFs that are made anew go to the host's drivers.
        if (note := own_note(pf, now)) and not (note.before and pf.is_storage):
            yield from filter(None, [plan_vfs(pf, note.before, now, giving_back=True)])


def own_note(pf: Device, now: HostFacts) -> VfCount | None:
    """Its note, if its VFs are still the very ones that we left."""
    note = now.notes(pf.id).vf_count
    first = (vf.inode for vf in now.state.inventory.children(pf.id) if vf.vf_index == 0)
    return note if note and (note.unfinished or note.made == next(first, 0)) else None


def _noted(now: HostFacts) -> list[tuple[str, VfCount]]:
    return [(i, r.vf_count) for i, r in now.state.usage.notes.items() if r.vf_count]


def plan_vfs(pf: Device, count: int, now: HostFacts, *, giving_back: bool = False) -> Step | None:
    inventory, by_script = now.state.inventory, pf.driver == "nvidia"
    vfs = [device for device in inventory.children(pf.id) if not device.mdev]
    if len(vfs) == count or (by_script and vfs and count):
        return None
    total, note = now.details(pf).total_vfs, own_note(pf, now)
    if note and note.unreachable and note.unreachable[0] == count:
        return Step(pf.id, None, (Reason(Cause.UNSUPPORTED, *note.unreachable[1:]),))
    if pf.vfio:
        problem = f"{pf.id} is itself bound to VFIO, so it gets no VFs"
        obstacles = [Reason(Cause.UNSUPPORTED, problem, reasons.run(f"unbind {pf.id}"))]
    elif not total:
        obstacles = [devicereasons.no_sriov(pf)]
    elif count > total:
        problem = f"{pf.id} can have at most {total} VFs, not {count}"
        remedy = "lower the count, or raise the card's own limit in its firmware"
        obstacles = [Reason(Cause.UNSUPPORTED, problem, remedy)]
    elif not pf.driver:
        problem = f"{pf.id} has no driver, and only its own driver can make VFs"
        obstacles = [Reason(Cause.NOT_BOUND, problem, "load that driver")]
    elif by_script:  # it takes the card off its driver
        count, obstacles = count and total, list(now.why_held(pf))
    else:  # the count can only change by way of 0, which destroys every VF
        checks = (now.why_held, now.why_host_needs, now.why_host_keeps)
        obstacles = [reason for vf in vfs for check in checks for reason in check(vf)]
    takes = tuple(device.id for device in inventory.descendants(pf.id) if device.vfio)
    guests = (vf.vf_index or 0 for vf in vfs if vf.is_storage and (vf.vfio or not vf.driver))
    change = VfChange(pf.id, len(vfs), count, by_script, giving_back, tuple(guests))
    return Step(pf.id, change, tuple(dict.fromkeys(obstacles)), takes)


def probes(now: HostFacts, restore: bool) -> Iterator[Step]:
    return (Step(pf, VfProbe(pf)) for pf, note in _noted(now) if note.unprobed or note.unfinished)
