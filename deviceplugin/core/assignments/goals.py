"""Puts the stored assignments and the configuration together, as `Config.cards`.

A card is *on demand* if the first resource that names it has `onDemand`. It then serves only the
resource that it is assigned to, and with no assignment it is left as it is. Any card at all can be
assigned to the host.

An assignment to a resource that no longer names the card counts as none, so `exclude` wins over
an assignment. It counts again if the edit is undone, unless another resource has had the card.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core.assignments.records import CardAssignment, CardChoice, Stage, is_resource
from deviceplugin.core.assignments.uses import Use, UseKind, use_of
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.resources import HOST, UNASSIGNED, CardGoal, Config, Resource

Records = Mapping[str, CardAssignment]
"""The records by their cards' present IDs. That of an absent card keeps its last, if it is free."""


def followed(stored: Iterable[CardAssignment], host: Inventory) -> dict[str, CardAssignment]:
    """The records under their cards' present IDs. A record follows its card as a quarantine does.

    That is by serial, or else by place, so a card that replaces another takes over its assignment.
    """
    found: dict[str, CardAssignment] = {}
    # A card that has brought its own record along does not take over that of its new place.
    for record in sorted(stored, key=lambda each: not identity.find_itself(each.identity, host)):
        device = identity.find(record.identity, host)
        if device and device.id not in found:
            known = identity.renewed(record.identity, device, host)
            found[device.id] = replace(record, card=device.id, identity=known)
        elif record.card in host.devices or record.card in found:
            found[f"{record.card}@{record.identity.place}@{record.identity.serial or ''}"] = record
        else:
            found[record.card] = record
    return dict(sorted(found.items()))


def functions_of(card: Device, host: Inventory) -> list[Device]:
    """The card's own functions in its IOMMU group, such as a GPU and its audio."""
    return [member for member in host.members(card) if card.same_card(member) and not member.parent]


def parts_of(card: Device, host: Inventory) -> list[Device]:
    """The card's whole IOMMU group, less any bridge, and all that is made of that."""
    members = [member for member in host.members(card) if not (member.is_bridge or member.parent)]
    return [*members, *(made for member in members for made in host.descendants(member.id))]


def with_found(
    records: Records, config: Config, host: Inventory, others: Collection[str] = ()
) -> Records:
    """The records, with one for each unassigned card that is in the use of exactly one resource.

    So nothing that works is withdrawn when `onDemand` is first set, or a resource is renamed.
    `others` names the parents of mdevs that are not PCI devices.
    """
    found = dict(records)
    on_demand = dict(_on_demand(config, host, others, records))
    for card in host.present(records.keys() - {card.id for card in on_demand}):
        # Its assignment must not come back under running VMs, should `onDemand` be set again.
        if is_resource(records[card.id].goal) and _is_anothers(card, config, host):
            unassigned = replace(records[card.id], choice=CardChoice(), stage=Stage.DONE)
            found[card.id] = replace(unassigned, trial=None)
    for card, resources in on_demand.items():
        record = records.get(card.id) or CardAssignment(card.id, identity.of(card, host))
        if record.trial or _goal(card, resources, record.goal, host).goal != UNASSIGNED:
            continue
        fitting = [resource for resource in resources if _is_in_use_of(resource, card, host)]
        if len(fitting) == 1:
            found[card.id] = replace(record, choice=CardChoice(fitting[0].name), stage=Stage.DONE)
    return found


def _is_anothers(card: Device, config: Config, host: Inventory) -> bool:
    """Whether a resource without `onDemand` has some device of the card."""
    return any(map(config.resource_for, parts_of(card, host)))


def with_assignments(
    config: Config, records: Records, host: Inventory, others: Collection[str] = ()
) -> Config:
    """The configuration, with a goal for each card that is on demand or is the host's."""
    cards: dict[str, CardGoal] = {}
    for card, resources in _on_demand(config, host, others, records):
        goal = records[card.id].goal if card.id in records else UNASSIGNED
        cards |= dict.fromkeys(_keys_of(card, host), _goal(card, resources, goal, host))
    for card_id, record in records.items():
        device = host.devices.get(card_id)
        if card_id in cards:
            continue
        if record.goal == HOST:
            keys = _keys_of(device, host) if device else [card_id]
            cards |= dict.fromkeys(keys, CardGoal(card_id, HOST))
        elif not device and card_id not in others and _is_on_demand(config.named(record.goal)):
            # The card has gone, and what it offered has to stay listed as Unhealthy.
            cards[card_id] = CardGoal(card_id, record.goal, offers_itself=True, offers_parts=True)
    return replace(config, cards=cards) if cards else config


def _is_on_demand(resource: Resource | None) -> bool:
    return resource is not None and resource.is_on_demand


def with_goal(config: Config, card: Device, goal: str, host: Inventory) -> Config:
    """The configuration as it would be if a card that is on demand had this goal."""
    names = config.cards[card.id].resources
    resources = [resource for resource in config.resources if resource.name in names]
    changed = dict.fromkeys(_keys_of(card, host), _goal(card, resources, goal, host))
    return replace(config, cards={**config.cards, **changed})


def _keys_of(card: Device, host: Inventory) -> list[str]:
    """The IDs under which `Config.cards` has the card's goal. An mdev is found by its parent."""
    return [card.id, *(part.id for part in parts_of(card, host) if not part.mdev)]


def _on_demand(
    config: Config, host: Inventory, others: Collection[str], records: Records
) -> Iterator[tuple[Device, list[Resource]]]:
    """Each card that is on demand, with the resources that could use it."""
    if not config.has_on_demand:
        return
    taken: set[str] = set()
    # A function that has a record goes on standing for its group, whatever joins that.
    functions = sorted(host.devices.values(), key=lambda device: device.id not in records)
    for card in (*functions, *map(Device, others)):
        if card.parent or card.is_bridge or card.usb or card.id in taken:
            continue
        is_assigned = card.id in records and records[card.id].goal != UNASSIGNED
        if resources := _users_of(card, config, host, is_assigned):
            taken.update(host.member_ids(card.id))
            yield card, resources


def _users_of(card: Device, config: Config, host: Inventory, is_assigned: bool) -> list[Resource]:
    """The resources with `onDemand` that name the card. None do if another names it first."""
    # What we have made for an assignment must not hand the card to a resource with a wide selector.
    devices = functions_of(card, host) if is_assigned else parts_of(card, host)
    found = []
    for resource in config.resources:
        if resource.is_on_demand:
            if use_of(resource, card):
                found.append(resource)
        elif not found:
            may_select = any(resource.selects(device) is not False for device in devices)
            if may_select or use_of(resource, card):
                return []
    return found


def _goal(card: Device, resources: Sequence[Resource], goal: str, host: Inventory) -> CardGoal:
    names = tuple(resource.name for resource in resources)
    if not is_resource(goal):
        return CardGoal(card.id, goal, names)
    if goal not in names:
        return CardGoal(card.id, UNASSIGNED, names)
    use = use_of(resources[names.index(goal)], card)
    assert use
    # A PF can have the same IDs as its VFs, so the selectors alone would offer what is to go.
    return CardGoal(
        card.id,
        goal,
        names,
        offers_itself=use.kind is UseKind.WHOLE,
        offers_parts=use.kind is not UseKind.WHOLE and not _has_other_vfs(use, card, host),
    )


def _has_other_vfs(use: Use, card: Device, host: Inventory) -> bool:
    """Whether the use is for VFs, and the card has some that are still those of another use."""
    made = host.descendants(card.id)
    if use.kind is not UseKind.VFS or not made:
        return False
    return len(made) != use.vfs or any(device.mdev or device.vgpu_type for device in made)


def _is_in_use_of(resource: Resource, card: Device, host: Inventory) -> bool:
    """Whether the card already has devices that the resource would offer as they are."""
    use = use_of(resource, card)
    assert use
    if use.kind is UseKind.WHOLE:
        return card.vfio and not card.has_vfs
    if _has_other_vfs(use, card, host):
        return False
    return any(made.vfio and resource.selects(made) for made in host.descendants(card.id))
