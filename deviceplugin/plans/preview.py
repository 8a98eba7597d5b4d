"""What a node would do under another configuration, in words."""

from collections.abc import Iterator

from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.plans import phases
from deviceplugin.plans.steps import CreationPlan, Move, Rebinding, Removal, Step

_KEYS = {
    "api": "api",
    "guard": "handoffGuard",
    "unit": "unit",
    "interface": "interface",
    "cdi": "cdi",
    "allow_no_iommu": "allowNoIommu",
    "extended": "extendedResource",
    "reclaim_policy": "reclaimPolicy",
    "retain_for": "retainFor",
    "expect": "expect",
    "partitions": "partitions",
}


def differences(
    before: NodeState, after: HostFacts, *, prepares: bool, restores: bool
) -> Iterator[str]:
    was, will = _offers(before), _offers(after.state)
    for i, name in sorted(was - will):
        owner = next(iter(before.usage.holders.owners_by_device.get(i, ())), None)
        yield f"withdraw {i} from {name}" + (f"; {owner} keeps it" if owner else "")
    for i, name in sorted(will - was):
        why = after.state.reason(after.state.pools[name].offers[i])
        yield f"offer {i} as {name}" + (f", but withhold it: {why.problem}" if why else "")
    for name, pool in after.state.pools.items():
        if name in before.pools and pool.offers:
            yield from _settings(before.pools[name].resource, pool.resource)
    for step in phases.outlook(after, restores) if prepares else ():
        yield from _step(step, after.state)


def _offers(state: NodeState) -> set[tuple[str, str]]:
    """Less those that are lost, and only stay listed."""
    offers = ((i, name) for name, pool in state.pools.items() for i in pool.offers)
    return {
        (i, name) for i, name in offers if (d := state.inventory.devices.get(i)) and d.is_passed
    }


def _settings(before: Resource, after: Resource) -> Iterator[str]:
    if keys := [
        key for field, key in _KEYS.items() if getattr(before, field) != getattr(after, field)
    ]:
        yield f"change {', '.join(keys)} of {after.name}"


def _step(step: Step, state: NodeState) -> Iterator[str]:
    if step.obstacles and not step.only_waits:
        if step.failed:
            yield f"refuse to prepare {step.subject}: {step.obstacles[0].problem}"
        return
    when = f", once it may: {step.obstacles[0].problem}" if step.obstacles else ""
    match step.change:
        case Rebinding(moves):
            yield from (_move(move, state) + when for move in moves)
        case Removal():
            yield from (
                f"remove {line.rpartition(':')[0]}{when}" for line in str(step.change).split("\n")
            )
        case None:
            yield f"{'give back' if step.takes else 'prepare'} {step.subject}{when}"
        case change:
            yield f"{'create on' if isinstance(change, CreationPlan) else 'change'} {change}{when}"


def _move(move: Move, state: NodeState) -> str:
    if move.giving_back:
        return f"give back {move}"
    resource = state.config.resource_for(move.device)
    return f"bind {move}" + (f", for {resource.name}" if resource else "")
