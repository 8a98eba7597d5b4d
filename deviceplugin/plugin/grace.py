"""Which drives kubelet is to see as Healthy, though they are being erased.

An erase begins as a pod ends, which is just when the scheduler sends the next one. It learns of an
Unhealthy device seconds late, and kubelet fails the pod that it has sent meanwhile. So the drive
stays Healthy at first, and while a pod has its grant. That pod waits at the gate.
"""

from collections.abc import Iterable, Set

from deviceplugin.core.state.nodestate import NodeState

_GRACE_SECONDS = 60
"""After this long, new pods had better go to another node: an erase can take an hour."""


class GracePeriods:
    """The grace periods of one ListAndWatch stream."""

    def __init__(self) -> None:
        self._ends: dict[str, float] = {}
        """When the period ends, or has ended, for each drive that is being erased."""

    def covered(self, state: NodeState, were_healthy: Iterable[str], now: float) -> Set[str]:
        """Brings the periods up to date, and returns the drives that are to stay Healthy.

        `were_healthy` has the devices that kubelet last saw as Healthy. Only they get a period.
        """
        erasing = {drive for drive, reason in state.withheld.items() if reason.has_grace_period}
        self._ends = {drive: end for drive, end in self._ends.items() if drive in erasing}
        if just_begun := erasing - self._ends.keys():
            still_healthy = just_begun.intersection(were_healthy)
            for drive in just_begun:
                self._ends[drive] = now + _GRACE_SECONDS if drive in still_healthy else now
        granted = state.usage.grants
        return {drive for drive, end in self._ends.items() if now < end or drive in granted}

    def next_end_in(self, now: float) -> float | None:
        """The seconds until the next period ends, or None if none is running."""
        return min((end - now for end in self._ends.values() if now < end), default=None)
