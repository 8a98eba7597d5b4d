"""What comes in from the cluster: the node's labels, and people's requests.

`kubectl vfio` writes a request into the spec of the node's VFIONode, and reads the answer from its
status. The node's own files stay the one authority. A request is applied once, and its absence
means nothing. One that cannot be applied just now stays *open*, and is tried again.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from deviceplugin.cluster import applying
from deviceplugin.core import names
from deviceplugin.fleet.nodereport import Acknowledgement, AsOf, Progress
from deviceplugin.fleet.requests import KINDS, NodeRequest, NodeSpec
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import Json, as_cluster_error
from deviceplugin.node.node import Node
from deviceplugin.store.documents import FromCluster

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_REFUSED = " refused"
"""The suffix of a refused request's key in `FromCluster.applied`. It is on disk, so must stay."""


class Requests:
    """Answers the requests in this node's VFIONode. `progress` has the answers, for its status."""

    def __init__(self, node: Node) -> None:
        self._node, self._store = node, node.settings.store
        self._lock = asyncio.Lock()
        self._known = self._store.load_or_empty(FromCluster)
        self.progress = Progress()

    @property
    def is_open(self) -> bool:
        """Whether some request has to be tried again."""
        return any(each.open for kind in KINDS for each in getattr(self.progress, kind).values())

    async def relabel(self, labels: Mapping[str, str]) -> None:
        self._node.relabel(labels)
        await self._remember(labels=labels)

    async def apply(self, body: Json) -> None:
        """Applies each request of this VFIONode that has no final answer yet, and sets `progress`.

        A request's failure goes into its answer. A malformed spec raises ClusterError.
        """
        with as_cluster_error():
            spec = msgspec.convert(body.get("spec") or {}, NodeSpec)
            status = body.get("status") or {}
        reported, as_of = Progress(), AsOf()
        with suppress(msgspec.ValidationError):  # it is another release's, and will be replaced
            reported = msgspec.convert(status, Progress)
            as_of = msgspec.convert(status.get("asOf", {}), AsOf)

        applied_before = self._known.applied
        answers = {}
        for kind in KINDS:
            earlier = {**getattr(reported, kind), **getattr(self.progress, kind)}
            answers[kind] = await self._answer(kind, getattr(spec, kind), earlier, as_of)
        if self._known.applied is not applied_before:
            await self._node.refresh()  # so that the report which confirms a request also shows it
        self.progress = Progress(**answers)

    async def _answer(
        self,
        kind: str,
        requests: Mapping[str, NodeRequest],
        earlier: Mapping[str, Acknowledgement],
        as_of: AsOf,
    ) -> dict[str, Acknowledgement]:
        """The answer to each request of one kind, by the device that it names."""
        answers, due = {}, {}
        remembered = set(self._known.applied)
        for device, request in requests.items():
            answer = earlier.get(device)
            if not answer or answer.id != request.id:
                # A request to clear may lack `seen`, the time of the latest quarantine or fault
                # that its author saw. The author is then taken to have seen the stored report.
                answer = Acknowledgement(request.id, open=True, seen=as_of.holds)
            key = _key(device, request)
            if not answer.open:
                answers[device] = answer
            elif key + _REFUSED in remembered:
                answers[device] = Acknowledgement(request.id, "it was refused when it first came")
            elif key in remembered:
                answers[device] = Acknowledgement(request.id)
            elif request.seen is None:
                due[device] = replace(request, seen=answer.seen)
            else:
                due[device] = request
        if due:
            answers |= await self._try(kind, due)
        return answers

    async def _try(self, kind: str, due: Mapping[str, NodeRequest]) -> dict[str, Acknowledgement]:
        errors = await in_thread(applying.apply, self._node.settings, self._node.state, kind, due)
        answers, ended = {}, []
        for device, request in due.items():
            error = errors.get(device)
            said = names.printable(str(error)) if error else ""
            if error and applying.is_transient(error, request):
                answers[device] = Acknowledgement(
                    request.id, said, open=True, seen=request.seen or 0
                )
                continue
            author = applying.author(request)
            log.info("%s of %s, asked for by %s: %s", kind, device, author, said or "done")
            answers[device] = Acknowledgement(request.id, said)
            ended.append(_key(device, request) + (_REFUSED if error else ""))
        if ended:
            await self._remember(applied=(*self._known.applied, *ended)[-_REMEMBERED:])
        return answers

    async def _remember(self, **changes: object) -> None:
        async with self._lock:
            self._known = replace(self._known, **changes)
            await in_thread(self._store.save_if_changed, self._known)


def _key(device: str, request: NodeRequest) -> str:
    return f"{device} {request.id}"
