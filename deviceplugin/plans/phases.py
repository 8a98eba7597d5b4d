"""The order of `prepare`'s work. Each phase is planned on the host that the one before has left."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import cards, drivers, serials, vfs
from deviceplugin.plans.steps import Step

Phase = Callable[[HostFacts, bool], Iterator[Step]]


def _unread(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Names each card that cannot be read, since there is no telling whether it is as declared."""
    host = now.state.inventory
    if not (restore or any(resource.prepare for resource in now.state.config.resources)):
        return
    unread = {host.card_of(d.id): d for d in reversed([*host.devices.values()]) if d.problem}
    for card, device in sorted(unread.items()):
        yield Step(card, None, (devicereasons.unreadable(device, device),))


def _sparing_unread(phase: Phase) -> Phase:
    def steps(now: HostFacts, restore: bool) -> Iterator[Step]:
        devices = now.state.inventory.devices
        for step in phase(now, restore):
            concerned = list(filter(None, map(devices.get, sorted(step.touches))))
            reason = next(filter(None, map(now.why_unread, concerned)), None)
            yield replace(step, obstacles=(reason,)) if reason else step

    return steps


_CHANGES: Sequence[Phase] = (
    *(serials.identifications, cards.removals, drivers.returns, vfs.vf_counts),
    *(drivers.bindings, vfs.probes, cards.creations),
)
PHASES: Sequence[Phase] = (*map(_sparing_unread, _CHANGES), _unread)


def outlook(now: HostFacts, restore: bool) -> list[Step]:
    """Every phase on the host as it is. What a step would only make possible is not among them."""
    return [step for phase in PHASES for step in phase(now, restore)]
