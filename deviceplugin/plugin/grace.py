"""Which drives kubelet is to see as Healthy, though they are being erased.

An erase begins as a pod ends, which is just when the scheduler sends the next one. It learns of an
Unhealthy device seconds late, and kubelet fails the pod that it has sent meanwhile. So the drive
stays Healthy at first, and while a pod has its grant. That pod waits at the gate.
"""

from collections.abc import Iterable, Set

from deviceplugin.core.state.nodestate import NodeState

_SECONDS = 60
"""After that, new pods had better go to another node: an erase can take an hour."""


class GracePeriods:
    def __init__(self) -> None:
        self._ends: dict[str, float] = {}

    def covered(self, state: NodeState, were_healthy: Iterable[str], now: float) -> Set[str]:
        erasing = {i for i, why in state.withheld.items() if why.has_grace_period}
        begun = erasing.intersection(were_healthy) if erasing else ()
        self._ends = {i: self._ends.get(i, now + _SECONDS if i in begun else now) for i in erasing}
        return {i for i, end in self._ends.items() if now < end or i in state.usage.grants}

    def next_end_in(self, now: float) -> float | None:
        return min((end - now for end in self._ends.values() if now < end), default=None)
