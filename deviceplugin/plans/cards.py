"""Plans the mediated devices and vGPU profiles that `prepare.create` declares.

A card is shared out in one of two ways. Either its driver makes mediated devices, on the card or on
its VFs. Or, on NVIDIA's newer cards, each VF is given a vGPU profile. "Made on a card" means both.

A card has one maker, the resource whose `prepare.create` names it, and one type. For a new type,
`removals` first empties the card, and `creations` then fills it. What we did not make is never
removed: our mediated devices are known by their UUIDs, and our profiles by our notes.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.assignments.uses import use_of
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import mdev_spelling, mdev_spellings, wants_mdev
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cardreasons, pfs
from deviceplugin.plans.steps import CreationPlan, Removal, Step, VgpuProfile, with_type

_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_DNS, names.DOMAIN)
_INDEX_DIGITS = 4
"""How many hexadecimal digits at the end of our UUIDs are the device's index."""


class _MdevRoom(Struct, frozen=True):
    """How many more mediated devices of one type fit on a card or a VF."""

    parent: str
    type_directory: str
    available: int


def mdev_uuid(parent: str, kind: str, index: int) -> str:
    """The UUID that we give a mediated device. It is the same after a reboot.

    It ends in the index, so it can be computed again to tell whether a device is ours.
    """
    stem = str(uuid.uuid5(_NAMESPACE, f"{parent}/{kind}/{index}"))[:-_INDEX_DIGITS]
    return f"{stem}{index:0{_INDEX_DIGITS}x}"


def removals(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that removes our devices that are of the wrong type, too many, or undeclared.

    Undeclared ones go only with `restore`, and not while the configuration is `undecided`: until
    the node's labels are known, a resource with a `nodeSelector` may turn out to declare them.
    """
    config = now.state.config
    for card in _cards(now):
        if any(resource.creates_on(card) is None for resource in config.resources):
            continue  # there is no telling yet whether that resource means this card
        if declared := pfs.makers(card, config):
            if _why_cannot_make(card, declared, now):
                continue
            if misfits := _misfits(card, declared[0], now):
                yield removal(card.id, misfits, now)
        elif config.restores(card, restore):
            for device in made_on(card, now):
                if not is_ours(device, now):
                    continue
                if not (config.resource_for(device) or config.doubt_about(device)):
                    yield removal(device.id, [device], now)


def _misfits(card: Device, resource: Resource, now: HostFacts) -> list[Device]:
    """The card's devices of another type than the resource's, and ours beyond its `perCard`."""
    made = made_on(card, now)
    right = [device for device in made if _is_of_type(device, resource)]
    wrong = [device for device in made if device not in right]
    limit = _per_card(resource)
    if limit is None:
        return wrong
    surplus = [device for device in right[limit:] if is_ours(device, now)]
    return wrong + surplus


def removal(subject: str, devices: Sequence[Device], now: HostFacts) -> Step:
    """The step that removes all of these devices, once nobody has any of them."""
    held = tuple(dict.fromkeys(reason for device in devices for reason in now.why_held(device)))
    takes = tuple(device.id for device in devices)
    return Step(subject, Removal(tuple(devices)), obstacles=held, takes=takes)


def creations(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that makes the devices that are missing on each card."""
    for card in _cards(now):
        if step := creation_on(card, now):
            yield step


def creation_on(card: Device, now: HostFacts) -> Step | None:
    """The step that `creations` has for this card, if it has one."""
    if not (declared := pfs.makers(card, now.state.config)):
        return None
    if _awaits_vfs(card, now):
        return None  # the phase that makes them has its own step, with its own obstacles
    if reason := _why_cannot_make(card, declared, now):
        return Step(card.id, obstacles=(reason,))
    return _filling(card, declared[0], now)


def _awaits_vfs(card: Device, now: HostFacts) -> bool:
    """Whether the card has no VFs, and `prepare` is to make some before it can list any type."""
    if vfs_of(card, now) or card.has_mdev_types or not now.details(card).total_vfs:
        return False
    if pfs.is_parked(card, now.state.config):
        return False  # VFs would not help it
    counts, _ = pfs.declared(now)
    return bool(counts.get(card.id)) or pfs.needs_vfs_for_vgpus(card, now.state.config)


def _filling(card: Device, resource: Resource, now: HostFacts) -> Step | None:
    """The step that brings a card up to the resource's `perCard`, if one is needed."""
    made = made_on(card, now)
    if not all(_is_of_type(device, resource) for device in made):
        return None  # `removals` has yet to empty it
    limit = _per_card(resource)
    if limit is not None and len(made) >= limit:
        return None
    missing = None if limit is None else limit - len(made)
    plan_creation = _plan_mdevs if _wants_mdevs(resource) else _plan_vgpus
    if plan := plan_creation(card, resource, missing, now):
        return Step(card.id, plan)
    if limit is None and made:
        return None  # it is full, as it is meant to be
    kind = min(resource.types)
    if made:
        return Step(card.id, obstacles=(cardreasons.no_room(card.id, kind, len(made)),))
    return Step(card.id, obstacles=(cardreasons.no_room_while_empty(card, kind),))


def _plan_mdevs(
    card: Device, resource: Resource, count: int | None, now: HostFacts
) -> CreationPlan | None:
    """The plan to make that many mediated devices. None if there is no room for any."""
    rooms = [room for room in _mdev_rooms(card, resource, now) if room.available]
    if not rooms:
        return None
    parents = tuple(room.parent for room in rooms)
    return CreationPlan(
        card.id, parents, mdev_type=rooms[0].type_directory, profile=None, count=count
    )


def _plan_vgpus(
    card: Device, resource: Resource, count: int | None, now: HostFacts
) -> CreationPlan | None:
    """The plan to give that many VFs a profile. None if there is no room for any."""
    # A VF whose type is None can have no profile.
    spare_vfs = [vf for vf in vfs_of(card, now) if vf.vgpu_type == 0]
    if not spare_vfs:
        return None
    for number, name in now.details(spare_vfs[0]).creatable_profiles:
        if _names_profile(resource, number, name):
            parents = tuple(vf.id for vf in spare_vfs)
            profile = VgpuProfile(number, name)
            return CreationPlan(card.id, parents, mdev_type=None, profile=profile, count=count)
    return None


def _cards(now: HostFacts) -> list[Device]:
    """Whatever devices could be made on. A parent of mediated devices need not be a PCI device."""
    devices = now.state.inventory.devices
    readable = [device for device in devices.values() if not (device.parent or device.problem)]
    not_pci = [Device(parent) for parent in now.mdev_room if parent not in devices]
    return readable + not_pci


def _per_card(resource: Resource) -> int | None:
    """How many devices the resource wants on each card. None for as many as fit."""
    assert resource.prepare and resource.prepare.create
    return resource.prepare.create.per_card


def _wants_mdevs(resource: Resource) -> bool:
    return any(map(wants_mdev, resource.selectors))


def vfs_of(card: Device, now: HostFacts) -> list[Device]:
    """The card's VFs, in the order of their indexes."""
    vfs = [child for child in now.state.inventory.children(card.id) if not child.mdev]
    return sorted(vfs, key=lambda vf: vf.vf_index or 0)


def made_on(card: Device, now: HostFacts) -> list[Device]:
    """The card's vGPUs and mediated devices, whoever made them, in the order in which we would."""
    vfs = vfs_of(card, now)
    made = [vf for vf in vfs if vf.vgpu_type]
    for parent in card, *vfs:
        mdevs = [child for child in now.state.inventory.children(parent.id) if child.mdev]
        made += sorted(mdevs, key=_index_in_uuid)
    return made


def _index_in_uuid(mdev: Device) -> int:
    return int(mdev.id[-_INDEX_DIGITS:], 16)


def is_ours(device: Device, now: HostFacts) -> bool:
    """Whether we have made this mediated device, or given this VF its profile."""
    if device.mdev:
        ours = mdev_uuid(device.parent or "", device.mdev.directory, _index_in_uuid(device))
        return device.id == ours
    note = now.notes(device.id).profile
    return note is not None and note.number in (None, device.vgpu_type)


def _is_of_type(device: Device, resource: Resource) -> bool:
    """Whether a mediated device or a vGPU is of a type that the resource selects."""
    if spellings := mdev_spellings(device.mdev):
        return not resource.types.isdisjoint(spellings)
    return _names_profile(resource, device.vgpu_type, device.vgpu_name or "")


def _names_profile(resource: Resource, number: int | None, name: str) -> bool:
    """Whether the resource selects that vGPU profile, by its number or by its name."""
    return not resource.types.isdisjoint([str(number), mdev_spelling(name)])


def _profiles(card: Device, now: HostFacts) -> dict[int, str]:
    """The name of each vGPU profile that the card supports, by its number.

    A full card lists none, so this adds the ones that `prepare` has stored for the card's model.
    """
    vfs = vfs_of(card, now)
    if not vfs:
        return {}
    # One VF speaks for all, and preferably one that has no profile yet.
    vf = next((vf for vf in vfs if not vf.vgpu_type), vfs[0])
    listed_earlier = now.scan.vgpu_types.get(vf.pci_id or "", {})
    return {**listed_earlier, **dict(now.details(vf).creatable_profiles)}


def _mdev_rooms(card: Device, resource: Resource, now: HostFacts) -> list[_MdevRoom]:
    """Wherever the card or one of its VFs supports the resource's type, even if that is full."""
    return [
        _MdevRoom(parent.id, kind.directory, available)
        for parent in (card, *vfs_of(card, now))
        for kind, available in now.mdev_room.get(parent.id, {}).items()
        if not resource.types.isdisjoint(mdev_spellings(kind))
    ]


def _why_cannot_make(card: Device, declared: Sequence[Resource], now: HostFacts) -> Reason | None:
    """Why the card is to be left alone, although these resources declare devices on it.

    `removals` asks this too, so that a misspelt type does not empty a card.
    """
    resource = declared[0]
    if len(declared) > 1:
        problem = f"{resource.name} and {declared[1].name} both make devices on {card.id}"
        return Reason(Cause.OTHER_PLUGIN, problem, "give each card to one of them, under `cards`")
    for device in made_on(card, now):
        # A profile does not show who has set it, so only one of another type gives a rival away.
        if not is_ours(device, now) and (device.mdev or not _is_of_type(device, resource)):
            return why_foreign(card, device)
    if _supports_type(card, resource, now) or _hides_its_profiles(card, resource, now):
        return None
    return _why_type_is_missing(card, resource, now)


def why_foreign(card: Device, device: Device) -> Reason:
    """Why a card is left alone that has a mediated device or a vGPU which we did not make."""
    problem = f"something else makes devices on {card.id} too, such as {with_type(device)}"
    remedy = (
        "stop that tool from managing the card (KubeVirt's mediatedDevicesConfiguration, "
        "mdevctl or NVIDIA's vgpu-device-manager), and remove what it has made"
    )
    return Reason(Cause.OTHER_PLUGIN, problem, remedy)


def listed_mdev_types(card: Device, now: HostFacts) -> tuple[MdevType, ...]:
    """The types of mediated device that the card or its VFs list just now."""
    parents = card, *vfs_of(card, now)[:1]  # one VF speaks for all
    return tuple(kind for parent in parents for kind in now.mdev_room.get(parent.id, {}))


def why_known_to_lack(card: Device, resource: Resource, now: HostFacts) -> Iterator[Reason]:
    """Why the card cannot make the resource's type, going by what its model has ever listed.

    A card on VFIO lists nothing, and a full one only what fits. So this may well know nothing.
    """
    if card.pci_id and not card.driver:
        yield cardreasons.lists_no_types(card, resource, (), now)
    model = card.pci_id or ""
    mdev_types = listed_mdev_types(card, now) or now.scan.mdev_types.get(model, ())
    profiles = {**now.scan.vgpu_types.get(model, {}), **_profiles(card, now)}
    if _wants_mdevs(resource):
        has_it = any(resource.types.intersection(mdev_spellings(kind)) for kind in mdev_types)
    else:
        has_it = any(_names_profile(resource, *profile) for profile in profiles.items())
    has_it = has_it or any(_is_of_type(device, resource) for device in made_on(card, now))
    # A card that lists only the other kind of device may still have this kind on its declared VFs.
    use = use_of(resource, card)
    of_this_kind = mdev_types if _wants_mdevs(resource) else profiles
    is_known = of_this_kind if use and use.vfs else mdev_types or profiles
    if is_known and not (has_it or _hides_its_profiles(card, resource, now)):
        yield _lists_other_types(card, resource, mdev_types, profiles.values())


def _lists_other_types(
    card: Device, resource: Resource, mdev_types: Iterable[MdevType], profiles: Iterable[str]
) -> Reason:
    listed = {
        "mdevType": [kind.name or kind.directory for kind in mdev_types],
        "vgpuType": list(profiles),
    }
    key = "mdevType" if _wants_mdevs(resource) else "vgpuType"
    return cardreasons.lists_other_types(card, resource, key, listed)


def _hides_its_profiles(card: Device, resource: Resource, now: HostFacts) -> bool:
    """Whether only emptying the card can show if it has the resource's profile.

    A card with vGPUs lists only what fits beside them. We store the whole list when we first fill
    a card, but the stored state may be older than that habit. The vGPUs are then ours and no longer
    declared, and none goes while a pod has it, so a misspelt type costs no more than an edit.
    """
    vgpus = [vf for vf in vfs_of(card, now) if vf.vgpu_type]
    if not vgpus or _wants_mdevs(resource):
        return False
    return not now.scan.vgpu_types.get(vgpus[0].pci_id or "")


def _supports_type(card: Device, resource: Resource, now: HostFacts) -> bool:
    if _wants_mdevs(resource):
        return bool(_mdev_rooms(card, resource, now))
    profiles = _profiles(card, now)
    if any(_names_profile(resource, number, name) for number, name in profiles.items()):
        return True
    return any(_is_of_type(device, resource) for device in made_on(card, now))


def _why_type_is_missing(card: Device, resource: Resource, now: HostFacts) -> Reason:
    """The likeliest reason why the card does not list the resource's type."""
    vfs = vfs_of(card, now)
    mdev_types = listed_mdev_types(card, now)
    in_use = {vf.vgpu_type: vf.vgpu_name or str(vf.vgpu_type) for vf in vfs if vf.vgpu_type}
    profiles = list((in_use | _profiles(card, now)).values())
    if mdev_types or profiles:
        return _lists_other_types(card, resource, mdev_types, profiles)
    return cardreasons.lists_no_types(card, resource, vfs, now)
