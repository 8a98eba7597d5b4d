"""From `prepare.create` to steps for mediated devices and vGPU profiles.

A card has one maker and one type. What we did not make is never removed.
"""

import uuid
from collections.abc import Iterator, Sequence
from itertools import chain

from deviceplugin.core import names, reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.core.selection.selectors import mdev_spelling, mdev_spellings, wants_mdev
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans.steps import CreationPlan, Removal, Step, type_of

_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_DNS, names.DOMAIN)
_INDEX_DIGITS = 4


def mdev_uuid(parent: str, kind: str, index: int) -> str:
    """The same after a reboot. It ends in the index, so a UUID alone tells whether it is ours."""
    stem = str(uuid.uuid5(_NAMESPACE, f"{parent}/{kind}/{index}"))[:-_INDEX_DIGITS]
    return f"{stem}{index:0{_INDEX_DIGITS}x}"


def makers(card: Device, config: Config) -> list[Resource]:
    if card.parent or card.is_bridge:
        return []
    return [r for r in config.resources if r.creates_on(card)]


def removals(now: HostFacts, restore: bool) -> Iterator[Step]:
    config = now.state.config
    for card in _cards(now):
        made, declared = _made_of(card, now), makers(card, config)
        if any(resource.creates_on(card) is None for resource in config.resources):
            continue
        if not declared and restore and not config.undecided:
            ours = (d for d in made if _is_ours(d, now))
            unwanted = (d for d in ours if not (config.resource_for(d) or config.doubt_about(d)))
            yield from (_removal(device.id, [device], now) for device in unwanted)
        elif declared and not _why_not(card, declared, now):
            right = [device for device in made if _is_of_type(device, declared[0])]
            wrong, limit = [d for d in made if d not in right], _per_card(declared[0])
            surplus = [d for d in right[limit:] if _is_ours(d, now)] if limit is not None else []
            if wrong or surplus:
                yield _removal(card.id, wrong + surplus, now)


def creations(now: HostFacts, restore: bool) -> Iterator[Step]:
    for card in _cards(now):
        if not (declared := makers(card, now.state.config)):
            continue
        resource, made = declared[0], _made_of(card, now)
        if reason := _why_not(card, declared, now):
            yield Step(card.id, None, (reason,))
        elif all(_is_of_type(device, resource) for device in made):  # or it has yet to be drained
            limit = _per_card(resource)
            missing = None if limit is None else limit - len(made)
            if missing is not None and missing <= 0:
                continue
            if plan := _creation(card, resource, missing, now):
                yield Step(card.id, plan)
            elif missing or not made:
                yield Step(card.id, None, (no_room(card.id, min(resource.types), len(made)),))


def _cards(now: HostFacts) -> list[Device]:
    devices = now.state.inventory.devices
    elsewhere = [Device(parent) for parent in now.mdev_room if parent not in devices]
    return [*(d for d in devices.values() if not (d.parent or d.problem)), *elsewhere]


def _per_card(resource: Resource) -> int | None:
    assert resource.prepare and resource.prepare.create
    return resource.prepare.create.per_card


def _vfs(card: Device, now: HostFacts) -> list[Device]:
    children = now.state.inventory.children(card.id)
    return sorted((d for d in children if not d.mdev), key=lambda vf: vf.vf_index or 0)


def _made_of(card: Device, now: HostFacts) -> list[Device]:
    """In the order in which we make them."""
    children = now.state.inventory.children
    made = [vf for vf in _vfs(card, now) if vf.vgpu_type]
    for parent in card, *_vfs(card, now):
        made += sorted((d for d in children(parent.id) if d.mdev), key=_index)
    return made


def _index(mdev: Device) -> int:
    return int(mdev.id[-_INDEX_DIGITS:], 16)


def _is_ours(device: Device, now: HostFacts) -> bool:
    if device.mdev:
        return device.id == mdev_uuid(device.parent or "", device.mdev.directory, _index(device))
    note = now.notes(device.id).profile
    return note is not None and note.number in (None, device.vgpu_type)


def _is_of_type(device: Device, resource: Resource) -> bool:
    profile = (str(device.vgpu_type), mdev_spelling(device.vgpu_name or ""))
    return not resource.types.isdisjoint(mdev_spellings(device.mdev) or profile)


def _why_not(card: Device, declared: Sequence[Resource], now: HostFacts) -> Reason | None:
    resource = declared[0]
    if len(declared) > 1:
        problem = f"{resource.name} and {declared[1].name} both make devices on {card.id}"
        return Reason(Cause.OTHER_PLUGIN, problem, "give each card to one of them, under `cards`")
    # A profile leaves no mark of who has set it, so only one of another type gives a maker away.
    others = [d for d in _made_of(card, now) if not _is_ours(d, now)]
    if other := next((d for d in others if d.mdev or not _is_of_type(d, resource)), None):
        return Reason(
            Cause.OTHER_PLUGIN,
            f"something else makes devices on {card.id} too, such as {other.id} ({type_of(other)})",
            "stop that tool from managing the card (KubeVirt's "
            "mediatedDevicesConfiguration, mdevctl or "
            "NVIDIA's vgpu-device-manager), and remove what it has made",
        )
    return None if _has_type(card, resource, now) else _why_not_made(card, resource, now)


def _has_type(card: Device, resource: Resource, now: HostFacts) -> bool:
    """Asked before anything is removed, so that a misspelt type costs nothing."""
    if _wants_mdevs(resource):
        return bool(_parents_for_mdevs(card, resource, now))
    spellings = {
        s for n, name in _profiles(card, now).items() for s in (str(n), mdev_spelling(name))
    }
    made = _made_of(card, now)
    return not resource.types.isdisjoint(spellings) or any(_is_of_type(d, resource) for d in made)


def _profiles(card: Device, now: HostFacts) -> dict[int, str]:
    """Those that it lists now, and those that it listed before it was full."""
    vfs = sorted(_vfs(card, now), key=lambda vf: bool(vf.vgpu_type))[:1]
    earlier = (now.scan.vgpu_types.get(vf.pci_id or "", {}).items() for vf in vfs)
    return dict(chain(*earlier, *(now.details(vf).creatable_profiles for vf in vfs)))


def _wants_mdevs(resource: Resource) -> bool:
    return any(map(wants_mdev, resource.selectors))


def _parents_for_mdevs(
    card: Device, resource: Resource, now: HostFacts
) -> list[tuple[str, str, int]]:
    """Each with the type's directory, and its room."""
    return [
        (parent.id, kind.directory, room)
        for parent in (card, *_vfs(card, now))
        for kind, room in now.mdev_room.get(parent.id, {}).items()
        if not resource.types.isdisjoint(mdev_spellings(kind))
    ]


def _creation(
    card: Device, resource: Resource, count: int | None, now: HostFacts
) -> CreationPlan | None:
    if _wants_mdevs(resource):
        roomy = [each for each in _parents_for_mdevs(card, resource, now) if each[2]]
        parents = tuple(parent for parent, _, _ in roomy)
        return CreationPlan(card.id, parents, roomy[0][1], None, count) if roomy else None
    spare = [vf for vf in _vfs(card, now) if vf.vgpu_type == 0]
    for number, name in now.details(spare[0]).creatable_profiles if spare else ():
        if not resource.types.isdisjoint([str(number), mdev_spelling(name)]):
            return CreationPlan(card.id, tuple(vf.id for vf in spare), None, (number, name), count)
    return None


def no_room(card: str, kind: str, made: int, *, more: bool = False) -> Reason:
    remedy = "lower `perCard`, or set it to `max`" if made else "see what else takes up the card"
    problem = f"{card} has room for only {made}{' more' * more} of {kind}"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def _why_not_made(card: Device, resource: Resource, now: HostFacts) -> Reason:
    wanted, vfs = min(resource.types), _vfs(card, now)
    kinds = [k for parent in (card, *vfs[:1]) for k in now.mdev_room.get(parent.id, {})]
    listed = {"mdevType": [k.name or k.directory for k in kinds]}
    listed["vgpuType"] = list(_profiles(card, now).values())
    key, other = ("mdevType", "vgpuType")[:: 1 if _wants_mdevs(resource) else -1]
    problem = f"{card.id} cannot make the type {wanted} for {resource.name}"
    if listed[key]:
        remedy = f"choose one of {', '.join(listed[key])}"
    elif listed[other]:
        remedy = f"this card has {', '.join(listed[other])} as `{other}`, so write that key"
    elif _made_of(card, now):
        problem = f"cannot tell whether {card.id} has the type {wanted}: a full card lists none"
        remedy = "set `perCard: 0` under the old type first, which empties it"
    elif card.vfio:
        problem += f", since it is on {card.driver}"
        remedy = f"give it back to its vGPU driver: {reasons.run(f'unbind {card.id}')}"
    elif not card.driver:
        problem, remedy = f"{problem}, since it has no driver", "load its vGPU driver"
    elif not (vfs or now.details(card).total_vfs):
        problem += f", since it shows no SR-IOV, and {card.driver} offers no types on it"
        remedy = "enable SR-IOV in the firmware; or if the card needs none, load its vGPU driver"
    elif not vfs:
        problem, remedy = f"{problem}, since it has no VFs yet", reasons.run("prepare")
    else:
        problem += f", since {card.driver} lists no types on its VFs"
        remedy = "check that this is the vGPU driver, and that its services run"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def _removal(subject: str, devices: Sequence[Device], now: HostFacts) -> Step:
    held = tuple(dict.fromkeys(reason for device in devices for reason in now.why_held(device)))
    return Step(subject, Removal(tuple(devices)), held, tuple(device.id for device in devices))
