"""Plans how many VFs each PF gets, from `prepare.vfs` and from the notes of what we made before."""

from collections.abc import Iterator, Mapping, Sequence

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.notes import VfCount
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import pfs
from deviceplugin.plans.driverphases import may_be_wanted
from deviceplugin.plans.steps import Step, VfChange, VfProbe


def vf_counts(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that gives each PF its declared count of VFs, or with `restore`, its former one."""
    inventory, config = now.state.inventory, now.state.config
    counts, unknown = pfs.declared(now)
    for name in unknown:
        yield Step(name, obstacles=(pfs.why_unknown(name, now),))
    for card in inventory.devices.values():
        if pfs.needs_vfs_for_vgpus(card, config):
            counts.setdefault(card.id, now.details(card).total_vfs)
    for address, count in counts.items():
        if step := plan_vfs(inventory.devices[address], count, now):
            yield step
    # A name that leads nowhere may be that of one of our PFs, whose interface has been renamed.
    yield from _former_counts(counts, now, restore and not unknown)


def _former_counts(declared: Mapping[str, int], now: HostFacts, restore: bool) -> Iterator[Step]:
    """Steps that undo our change on each PF whose VFs nothing wants any more."""
    inventory = now.state.inventory
    for address in _vf_notes(now):
        pf = inventory.devices.get(address)
        if not pf or pf.vfio or address in declared or not now.state.config.restores(pf, restore):
            continue
        if any(may_be_wanted(device, now) for device in inventory.descendants(address)):
            continue
        note = own_note(pf, now)
        if not note:
            continue
        if note.before and pf.is_storage:
            continue  # VFs that are made anew would go to the host's drivers, with their data
        if step := plan_vfs(pf, note.before, now, giving_back=True):
            yield step


def own_note(pf: Device, now: HostFacts) -> VfCount | None:
    """The PF's note, if the VFs that it has now are still the very ones that we left."""
    note = now.notes(pf.id).vf_count
    children = now.state.inventory.children(pf.id)
    first_vf_inode = next((vf.inode for vf in children if vf.vf_index == 0), 0)
    if note and (note.unfinished or note.made == first_vf_inode):
        return note
    return None


def _vf_notes(now: HostFacts) -> dict[str, VfCount]:
    """The note of each PF whose count we have changed, by its address."""
    notes = now.state.usage.notes
    return {address: noted.vf_count for address, noted in notes.items() if noted.vf_count}


def plan_vfs(pf: Device, count: int, now: HostFacts, *, giving_back: bool = False) -> Step | None:
    """The step that gives a PF that many VFs. None if it has them."""
    inventory = now.state.inventory
    by_script = pf.driver == pfs.NVIDIA
    vfs = [device for device in inventory.children(pf.id) if not device.mdev]
    if len(vfs) == count:
        return None
    if by_script and vfs and count:
        return None  # the script knows only all VFs or none
    note = own_note(pf, now)
    if note and note.unreachable:
        tried_count, problem, remedy = note.unreachable
        if tried_count == count:
            return Step(pf.id, obstacles=(Reason(Cause.UNSUPPORTED, problem, remedy),))

    if reason := _why_impossible(pf, count, now):
        obstacles = [reason]
    elif by_script:
        obstacles = list(now.why_held(pf))  # the script takes the card off its driver
        if count:
            count = now.details(pf).total_vfs
    else:  # the count can only change by way of 0, which destroys every VF
        obstacles = list(_why_vfs_must_stay(vfs, now))

    guest_drives = [vf for vf in vfs if vf.is_storage and (vf.vfio or not vf.driver)]
    change = VfChange(
        pf.id,
        before=len(vfs),
        after=count,
        by_script=by_script,
        giving_back=giving_back,
        kept_off=tuple(vf.vf_index or 0 for vf in guest_drives),
    )
    takes = tuple(device.id for device in inventory.descendants(pf.id) if device.vfio)
    return Step(pf.id, change, obstacles=tuple(dict.fromkeys(obstacles)), takes=takes)


def _why_impossible(pf: Device, count: int, now: HostFacts) -> Reason | None:
    """Why the PF cannot have that many VFs, whoever uses it."""
    if pf.vfio:
        problem = f"{pf.id} is itself bound to VFIO, so it gets no VFs"
        return Reason(Cause.UNSUPPORTED, problem, reasons.run(f"unbind {pf.id}"))
    return why_beyond_card(pf, count, now)


def why_beyond_card(pf: Device, count: int, now: HostFacts) -> Reason | None:
    """Why the card cannot have that many VFs, even once it has left VFIO."""
    total = now.details(pf).total_vfs
    if not total:
        return devicereasons.no_sriov(pf)
    if count > total:
        problem = f"{pf.id} can have at most {total} VFs, not {count}"
        remedy = "lower the count, or raise the card's own limit in its firmware"
        return Reason(Cause.UNSUPPORTED, problem, remedy)
    if not pf.driver:
        problem = f"{pf.id} has no driver, and only its own driver can make VFs"
        return Reason(Cause.NOT_BOUND, problem, "load that driver")
    return None


def _why_vfs_must_stay(vfs: Sequence[Device], now: HostFacts) -> Iterator[Reason]:
    for vf in vfs:
        yield from now.why_held(vf)
        is_spare = vf.makes_vgpus and not (vf.vgpu_type or now.state.inventory.children(vf.id))
        if not is_spare:
            yield from now.why_host_needs(vf)
        yield from now.why_host_keeps(vf)


def probes(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that ends each change of a count, by offering VFs to the host's drivers."""
    for address, note in _vf_notes(now).items():
        if note.unprobed or note.unfinished:
            yield Step(address, VfProbe(address))
