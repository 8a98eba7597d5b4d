"""Which pods the gate is keeping from starting, and which devices they are waiting for."""

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager

from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.pods.owners import GateWait
from deviceplugin.core.reasons import Reason
from deviceplugin.tasks import Wakeup


class GateWaits:
    """What the gate tells the rest of the node about its waiting pods."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._by_pod: dict[str, GateWait] = {}
        self._awaited: list[Set[str]] = []
        self.began = Wakeup()
        """Set whenever a call to the gate begins to wait for some devices."""

    def all(self) -> tuple[GateWait, ...]:
        return tuple(self._by_pod.values())

    def pods(self) -> set[str]:
        return set(self._by_pod)

    def note(self, request: Request, why: Reason, *, refused: bool) -> None:
        """Notes why a pod may not start. That outlasts the call, since kubelet calls again."""
        if not request.pod:
            return
        before = self._by_pod.get(request.pod)
        wait = GateWait(
            request.pod,
            request.name,
            tuple(request.starting),
            why.problem,
            why.remedy,
            refused=refused or bool(before and before.refused),
            granted={**request.others, **request.starting},
            told=str(why.told_to(request.tenant.namespace)),
        )
        if wait != before:
            self._by_pod[request.pod] = wait
            self._on_change()

    def end(self, pods: Iterable[str | None]) -> None:
        """Forgets the waits of pods that have passed, or are gone."""
        for pod in self._by_pod.keys() & pods:
            del self._by_pod[pod]
            self._on_change()

    @contextmanager
    def awaiting(self, device_ids: Set[str]) -> Iterator[None]:
        """Marks these devices as awaited, so that the end of their owners is seen at once."""
        self._awaited.append(device_ids)
        self.began.set()
        try:
            yield
        finally:
            self._awaited.remove(device_ids)

    def awaited_devices(self) -> set[str]:
        return {device_id for device_ids in self._awaited for device_id in device_ids}
