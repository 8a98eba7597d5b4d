"""The order of `prepare`'s work. Each phase is planned on the host that the one before has left."""

from collections.abc import Callable, Iterator, Sequence

from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.plans import cards, drivers, serials, vfs
from deviceplugin.plans.steps import Step

Phase = Callable[[HostFacts, bool], Iterator[Step]]
PHASES: Sequence[Phase] = (
    *(serials.identifications, cards.removals, drivers.returns, vfs.vf_counts),
    *(drivers.bindings, vfs.probes, cards.creations),
)


def outlook(now: HostFacts, restore: bool) -> list[Step]:
    """Every phase on the host as it is. What a step would only make possible is not among them."""
    return [step for phase in PHASES for step in phase(now, restore)]
