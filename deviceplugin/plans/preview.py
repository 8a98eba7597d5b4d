"""What a node would do under another configuration, in words."""

from collections.abc import Iterator

from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.uses import Use, use_of
from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.plans import assignedcards, phases
from deviceplugin.plans.steps import CreationPlan, Move, Rebinding, Removal, Step, with_type

_CONFIG_KEYS = {
    "api": "api",
    "guard": "handoffGuard",
    "unit": "unit",
    "interface": "interface",
    "cdi": "cdi",
    "allow_no_iommu": "allowNoIommu",
    "extended": "extendedResource",
    "reclaim_policy": "reclaimPolicy",
    "retain_for": "retainFor",
    "erase_method": "eraseMethod",
    "single_port": "singlePort",
    "expect": "expect",
    "partitions": "partitions",
}
"""The fields of a resource whose change is reported, each with its key in the configuration."""


def differences(
    before: NodeState, after: HostFacts, *, prepares: bool, restores: bool
) -> Iterator[str]:
    """Yields a line for each thing that would change between the two states of the node.

    `prepares` and `restores` say whether `prepare --watch` runs there, and with `--restore`.
    """
    yield from _describe_cards(before, after)
    offered_before = _offers(before)
    offered_after = _offers(after.state)
    for device_id, name in sorted(offered_before - offered_after):
        line = f"withdraw {device_id} from {name}"
        if owners := before.usage.holders.owners_by_device.get(device_id):
            line += f"; {owners[0]} keeps it"
        yield line
    for device_id, name in sorted(offered_after - offered_before):
        line = f"offer {device_id} as {name}"
        if why := after.state.reason(after.state.pools[name].offers[device_id]):
            line += f", but withhold it: {why.problem}"
        yield line
    for name, pool in after.state.pools.items():
        if name in before.pools and pool.offers:
            yield from _describe_settings(before.pools[name].resource, pool.resource)
    if prepares:
        for step in phases.outlook(after, restores):
            yield from _describe_step(step, after.state)


def _describe_cards(before: NodeState, after: HostFacts) -> Iterator[str]:
    """Yields the lines for the cards on demand: what each would serve, and what it could."""
    old, new = before.config, after.state.config
    for card_id in dict.fromkeys(card.id for card in (*old.card_goals, *new.card_goals)):
        was, will_be = old.cards.get(card_id), new.cards.get(card_id)
        if not will_be:
            yield f"no longer change {card_id} on demand"
        elif not was or was.goal != will_be.goal:
            yield f"have {card_id} assigned to {assignmentreasons.in_words(will_be.goal)}"
        card = assignedcards.card_named(card_id, after)
        if card and will_be:
            uses_before, uses_after = _uses(card, old), _uses(card, new)
            for name in sorted(uses_before.keys() - uses_after.keys()):
                yield f"no longer let {card_id} serve {name}"
            for name, use in uses_after.items():
                if use != uses_before.get(name):
                    yield f"let {card_id} serve {name} on demand, as {use}"


def _uses(card: Device, config: Config) -> dict[str, Use | None]:
    """The use of the card by each resource with `onDemand` that names it."""
    names = config.cards[card.id].resources if card.id in config.cards else ()
    return {each.name: use_of(each, card) for each in config.resources if each.name in names}


def _offers(state: NodeState) -> set[tuple[str, str]]:
    """Each offered device with its resource's name, less the lost ones that only stay listed."""
    offers = set()
    for name, pool in state.pools.items():
        for device_id in pool.offers:
            device = state.inventory.devices.get(device_id)
            if device and device.can_be_opened:
                offers.add((device_id, name))
    return offers


def _describe_settings(before: Resource, after: Resource) -> Iterator[str]:
    changed = [
        key
        for field, key in _CONFIG_KEYS.items()
        if getattr(before, field) != getattr(after, field)
    ]
    if changed:
        yield f"change {', '.join(changed)} of {after.name}"


def _describe_step(step: Step, state: NodeState) -> Iterator[str]:
    """Yields the lines for a step of `prepare`. A step that is left to a person has none."""
    if step.obstacles and not step.only_waits:
        if step.failed:
            yield f"refuse to prepare {step.subject}: {step.obstacles[0].problem}"
        return
    when = f", once it may: {step.obstacles[0].problem}" if step.obstacles else ""
    match step.change:
        case Rebinding(moves):
            for move in moves:
                yield _describe_move(move, state) + when
        case Removal(devices):
            for device in devices:
                yield f"remove {with_type(device)}{when}"
        case CreationPlan():
            yield f"create on {step.change}{when}"
        case None:  # if it takes devices, it is a move between VFIO drivers that has to wait
            verb = "change the driver of" if step.takes else "prepare"
            yield f"{verb} {step.subject}{when}"
        case _:
            yield f"change {step.change}{when}"


def _describe_move(move: Move, state: NodeState) -> str:
    if move.giving_back:
        return f"give back {move}"
    if resource := state.config.resource_for(move.device):
        return f"bind {move}, for {resource.name}"
    return f"bind {move}"
