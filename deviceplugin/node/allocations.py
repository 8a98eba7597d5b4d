"""What this process has answered in Allocate. It steers and guards, but never enters a grant."""

import time
from collections.abc import Collection, Iterable

from deviceplugin.core import hints
from deviceplugin.core.usage import Assignment

_PENDING_SECONDS = 60
"""By then kubelet's checkpoint speaks for an allocation, or its pod has failed."""


class Allocations:
    def __init__(self) -> None:
        self._latest: dict[str, hints.Allocation] = {}
        self._times: dict[str, float] = {}
        self._pending: dict[str, str] = {}
        self._gated: dict[str, set[str]] = {}

    def record(self, resource: str, device_ids: Collection[str], *, gated: bool) -> None:
        now = time.monotonic()
        self._latest[resource] = hints.Allocation(now, frozenset(device_ids))
        self._times.update(dict.fromkeys(device_ids, now))
        self._pending.update(dict.fromkeys(device_ids, resource))
        if gated:
            self._gated.setdefault(resource, set()).update(device_ids)

    def passed(self, device_ids: Collection[str]) -> None:
        """Their pod is through the gate, so it will ask for nothing more."""
        for device_id in device_ids:
            self._pending.pop(device_id, None)
        for resource, allocation in self._latest.items():
            self._latest[resource] = hints.Allocation(
                allocation.time, allocation.ids.difference(device_ids)
            )

    def registered(self, resource: str) -> None:
        """Kubelet skips the gate while we are not registered, so anybody may have started."""
        self._gated.pop(resource, None)

    def ungated(self, assignments: Iterable[Assignment]) -> list[Assignment]:
        return [a for a in assignments if a.ids.isdisjoint(self._gated.get(a.resource, ()))]

    def since(self, moment: float, device_ids: Iterable[str]) -> list[str]:
        return [i for i in device_ids if self._times.get(i, 0) > moment]

    def pending(self) -> dict[str, str]:
        recent = self.since(time.monotonic() - _PENDING_SECONDS, self._pending)
        return {device_id: self._pending[device_id] for device_id in recent}

    def just_given(self, resource: str) -> set[str]:
        return hints.just_given(resource, self._latest, time.monotonic())
