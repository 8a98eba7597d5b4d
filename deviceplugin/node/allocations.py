"""What this process has answered in Allocate. It steers and guards, but never enters a grant."""

import time
from collections.abc import Collection, Iterable, Mapping, Set

from deviceplugin.core.pods.owners import OpenGrant
from deviceplugin.core.pods.scans import Assignment

_HINT_SECONDS = 5
_PENDING_SECONDS = 60
"""By then kubelet's checkpoint speaks for an allocation, or its pod has failed."""


class Allocations:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, set[str]]] = {}
        self._times: dict[str, float] = {}
        self._pending: dict[str, OpenGrant] = {}
        self._passed: set[str] = set()
        self._gated: dict[str, set[str]] = {}
        self._pods_before: dict[str, Set[str] | None] = {}

    def record(
        self,
        resource: str,
        grants: Mapping[str, OpenGrant],
        device_ids: Collection[str],
        pods: Set[str] | None,
        *,
        gated: bool,
    ) -> None:
        """`pods` are some that exist already, so that none of them can be getting the devices."""
        self._pods_before.update(dict.fromkeys(device_ids, pods))
        now = time.monotonic()
        self._latest[resource] = now, set(device_ids)
        self._times.update(dict.fromkeys((*device_ids, *grants), now))
        self._pending.update(grants)
        self._passed.difference_update(device_ids)
        if gated:
            self._gated.setdefault(resource, set()).update(device_ids)

    def passed(self, device_ids: Collection[str]) -> None:
        """Their pod is through the gate, so it will ask for nothing more."""
        self.handed_over(device_ids)
        self._passed.update(device_ids)
        for device_id in device_ids:
            self._pods_before.pop(device_id, None)
        for ids in (*self._gated.values(), *(ids for _, ids in self._latest.values())):
            ids.difference_update(device_ids)

    def handed_over(self, device_ids: Iterable[str]) -> None:
        """Kubelet has these on record by now, and so has the ledger."""
        for device_id in device_ids:
            self._pending.pop(device_id, None)

    def is_restart(self, device_ids: Iterable[str]) -> bool:
        """Whether we have let a pod pass with these, and have allocated none of them since."""
        return self._passed.issuperset(device_ids)

    def pods_before(self, device_id: str) -> Set[str] | None:
        """None unless it has been allocated since a pod last passed with it."""
        return self._pods_before.get(device_id)

    def predates(self, pod: str, device_ids: Collection[str]) -> bool:
        """Whether it was there before one of them was last allocated, and so did not get it."""
        if self._pods_before.keys().isdisjoint(device_ids):
            return False
        return any(pod in (self.pods_before(device_id) or ()) for device_id in device_ids)

    def registered(self, resource: str) -> None:
        """Kubelet skips the gate while we are not registered, so anybody may have started."""
        self._gated.pop(resource, None)

    def is_gated(self, assignment: Assignment) -> bool:
        """Whether its pod cannot have started, since it has still to come to the gate."""
        return not assignment.ids.isdisjoint(self._gated.get(assignment.resource, ()))

    def since(self, moment: float, device_ids: Iterable[str]) -> list[str]:
        return [i for i in device_ids if self._times.get(i, 0) > moment]

    def pending(self) -> dict[str, OpenGrant]:
        recent = self.since(time.monotonic() - _PENDING_SECONDS, self._pending)
        return {device_id: self._pending[device_id] for device_id in recent}

    def just_given(self, resource: str) -> set[str]:
        """Kubelet admits one pod at a time, so a resource that comes round again is a new pod's."""
        since = max(time.monotonic() - _HINT_SECONDS, self._latest.get(resource, (0,))[0])
        return {i for moment, ids in self._latest.values() if moment > since for i in ids}
