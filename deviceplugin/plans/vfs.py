"""From `prepare.vfs`, and from what we made before, to steps for VFs."""

from collections.abc import Iterator, Sequence

from deviceplugin.core import reasons
from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.records import VfCount
from deviceplugin.core.resources import Config
from deviceplugin.plans import cards
from deviceplugin.plans.drivers import wanted_by
from deviceplugin.plans.steps import Step, VfChange, VfProbe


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
        if card.driver == "nvidia" and cards.makers(card, config) and not card.has_mdev_types:
            counts.setdefault(card.id, now.details(card).total_vfs)
    for address, count in counts.items():
        if step := plan_vfs(inventory.devices[address], count, now):
            yield step
    for address, note in _noted(now) if restore and complete else ():
        made = inventory.descendants(address)
        if address in counts or config.undecided or any(wanted_by(d, now) for d in made):
            continue
        pf = inventory.devices[address]
        # VFs that are made anew go to the host's drivers.
        exposes_drives = note.before and pf.is_storage
        if not exposes_drives and (step := plan_vfs(pf, note.before, now, giving_back=True)):
            yield step


def _noted(now: HostFacts) -> list[tuple[str, VfCount]]:
    return [(i, r.vf_count) for i, r in now.state.usage.records.items() if r.vf_count]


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
    return (Step(pf, VfProbe(pf)) for pf, note in _noted(now) if note.unprobed)
