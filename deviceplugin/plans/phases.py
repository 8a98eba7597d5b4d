"""The order of `prepare`'s work. Each phase is planned on the host that the one before has left."""

from collections.abc import Callable, Iterator, Sequence

from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.plans import cards, drivers, vfs
from deviceplugin.plans.steps import Step

Phase = Callable[[HostFacts, bool], Iterator[Step]]
PHASES: Sequence[Phase] = (
    *(cards.removals, drivers.returns, vfs.vf_counts),
    *(drivers.bindings, vfs.probes, cards.creations),
)
