"""Finds out which pod is asking at the gate.

PreStartContainer names only devices. Kubelet's checkpoint gives the pod's UID, and its listing the
pod's name. Either may be unreadable, or be behind the other, so a front end asks here how far to
trust them.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.reasons import Refused
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.pods import cgroups
from deviceplugin.look.kubeletfacts import KubeletFacts
from deviceplugin.node.granting import Allocations
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.ledger import LiveLedger

_T = TypeVar("_T")


class Askers:
    """What is known of the pods that come to the gate. A look raises Refused at its deadline."""

    def __init__(
        self, paths: Paths, pods: PodWatch, ledger: LiveLedger, allocations: Allocations
    ) -> None:
        self._paths = paths
        self._pods = pods
        self._ledger = ledger
        self._allocations = allocations

    async def read_kubelet(self, deadline: float) -> KubeletFacts:
        """Reads kubelet afresh. Call it before the gate, which then knows other drivers' claims."""
        return await _by(deadline, self._pods.read_kubelet())

    async def with_candidates(self, unnamed: Request, deadline: float) -> Request:
        """The request of a pod that the checkpoint does not name, with who that pod could be."""
        their_ids, candidates = unnamed.their_ids, frozenset[str]()
        earlier = self._allocations.earlier_pods(their_ids[0])
        if earlier is not None:
            # Kubelet makes a pod's cgroup after its allocation, so it is one of the newer pods.
            existing = await _by(deadline, in_thread(cgroups.pods, self._paths))
            candidates = (existing or frozenset()) - earlier
        is_restart = self._allocations.have_all_passed(their_ids)
        return replace(unnamed, candidates=candidates, is_unnamed_restart=is_restart)

    def is_disputed(self, pod: str, name: str | None, their_ids: Sequence[str]) -> bool:
        """Whether the checkpoint's pod does not fit the listing's name, or our last Allocate."""
        stored_name = self._stored_name(pod)
        if stored_name and name:
            return stored_name != name
        return self._allocations.predates(pod, their_ids)

    def late_name(self, request: Request) -> str | None:
        """The name of a pod that came to the gate while kubelet did not tell it, if known now."""
        if request.name or request.is_disputed or not request.pod:
            return None
        name = self._pods.kubelet.pod_names.get(request.pod) or self._stored_name(request.pod)
        return None if self.is_disputed(request.pod, name, request.their_ids) else name

    def _stored_name(self, pod: str) -> str | None:
        for owner in self._ledger.current.owners:
            if owner.pod == pod and owner.name:
                return owner.name
        return None


async def _by(deadline: float, look: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout_at(deadline):
            return await look
    except TimeoutError:
        raise Refused(holderreasons.unfinished_look(["the device"])) from None
