"""`serve --cluster`: follows the Node and its VFIONode, and publishes the node's state."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec
from msgspec.structs import replace

from deviceplugin.cluster import previews
from deviceplugin.cluster.events import Events
from deviceplugin.cluster.requests import Requests
from deviceplugin.cluster.servedfacts import ServedFacts
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.fleet import nodereport
from deviceplugin.fleet.nodereport import Preview
from deviceplugin.fleet.requests import NodeSpec
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import (
    JSON_PATCH,
    METADATA,
    METADATA_LIST,
    Backoff,
    ClusterError,
    Json,
    in_cluster,
    translated,
)
from deviceplugin.logs import ProblemLog
from deviceplugin.look.observations import Observations
from deviceplugin.node.node import Node
from deviceplugin.store import history
from deviceplugin.tasks import Wakeup, first_of

_SETTLE_SECONDS = 0.1
_WRITE_SECONDS = 1
"""The least time between two writes."""
_STEADY_SECONDS = 60
_CATCH_UP_SECONDS, _RETRY_SECONDS = 3, 2


class Publisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._name = node.settings.node_name
        self._ours = {"fieldSelector": f"metadata.name={self._name}"}
        self._api = in_cluster(node.settings.kubeconfig)
        self._requests = Requests(node)
        self._previews: dict[str, Preview] = {}
        self._stale, self._asked = Wakeup(), Wakeup()
        self._node_uid: str | None = None
        self._object: Json | None = None
        self._is_listed = False
        self._is_answered = asyncio.Event()
        self._written: tuple[object, object] = None, None
        """What we last sent, and what the server made of it."""
        self._facts = ServedFacts(node.settings)

    async def catch_up(self) -> None:
        """Before any device is offered: one may have been quarantined while we were away."""
        with suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                found, _ = await self._api.items(nodereport.PATH, self._ours)
            await self._requests.apply(next(iter(found), {}))

    async def run(self) -> None:
        await first_of(
            self._keep_trying("read this Node", self._follow_node),
            self._keep_trying("read this node's VFIONode", self._follow_object),
            self._keep_trying("answer this node's requests", self._answer),
            self._keep_trying("write this node's VFIONode", self._publish),
            self._keep_trying("write Events", Events(self._node, self._api).run, reports=False),
            self._follow(self._node.states.follow()),
            self._follow(self._node.events.history.follow()),
        )

    async def _follow(self, changes: AsyncIterator[object]) -> None:
        async for _ in changes:
            self._stale.set()

    async def _versions(self, path: str, *, whole: bool) -> AsyncIterator[Json | None]:
        """Our object of that kind after each change, until it has to be listed again."""
        kinds = ["application/json"] * 2 if whole else [METADATA_LIST, METADATA]
        found, version = await self._api.items(path, self._ours, kinds[0])
        yield found[0] if found else None
        async with aclosing(self._api.watch(path, self._ours, version, kinds[1])) as events:
            async for event in events:
                yield None if event["type"] == "DELETED" else event["object"]

    async def _follow_node(self, worked: Callable[[], None]) -> None:
        async for body in self._versions("/api/v1/nodes", whole=False):
            worked()
            uid = body["metadata"]["uid"] if body else None
            if body:  # a Node that is gone keeps its labels here
                await self._requests.relabel(body["metadata"].get("labels") or {})
            if uid != self._node_uid:
                self._node_uid = uid
                self._stale.set()

    async def _follow_object(self, worked: Callable[[], None]) -> None:
        async for body in self._versions(nodereport.PATH, whole=True):
            worked()
            self._object, self._is_listed = body, True
            self._asked.set()

    async def _answer(self, worked: Callable[[], None]) -> None:
        while True:
            if self._is_listed:
                body, before = self._object or {}, (self._requests.progress, self._previews)
                await self._requests.apply(body)
                with translated():
                    asked = msgspec.convert(body.get("spec") or {}, NodeSpec).diff
                self._previews = await previews.answer(self._node, asked, self._previews)
                is_ours = body and body.get("status") == self._written[1]
                if not is_ours or before != (self._requests.progress, self._previews):
                    self._stale.set()
                self._is_answered.set()
                worked()
            await self._asked.wait(_RETRY_SECONDS if self._requests.is_open else None)

    async def _publish(self, worked: Callable[[], None]) -> None:
        await self._is_answered.wait()  # the stored report says what a request's author has seen
        while True:
            if self._node_uid:
                answers = {
                    **msgspec.structs.asdict(self._requests.progress),
                    "diff": self._previews,
                }
                status = await in_thread(
                    self._status, self._node.observe(), self._node.state, answers
                )
                if self._object is None:
                    await self._create()
                stored = (self._object or {}).get("status")
                if status != stored and (status, stored) != self._written:
                    patch = [{"op": "add", "path": "/status", "value": status}]
                    path = f"{nodereport.PATH}/{self._name}/status"
                    self._object = await self._api.call("PATCH", path, patch, media_type=JSON_PATCH)
                    self._written = status, self._object.get("status")
                    await asyncio.sleep(_WRITE_SECONDS)
                worked()
            await self._stale.wait(self._node.settings.rescan_interval, _SETTLE_SECONDS)

    async def _create(self) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": self._node_uid}
        body = {
            "apiVersion": nodereport.API_VERSION,
            "kind": "VFIONode",
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {},
        }
        self._object = await self._api.call("POST", nodereport.PATH, body)

    def _status(self, seen: Observations, state: NodeState, answers: Json) -> object:
        node, environment = self._node, os.environ.get
        try:
            entries, is_whole = history.read(node.settings.store, 2 * nodereport.HISTORY_BYTES)
        except Refused:
            entries, is_whole = [], False
        host = replace(self._facts.of(seen, state), broken_config=node.live_config.problems.reason)
        about = replace(
            nodereport.NodeReport(**answers),
            pod="/".join(filter(None, map(environment, ("POD_NAMESPACE", "POD_NAME")))),
            config=node.live_config.digest,
            config_map=environment("CONFIG_MAP", ""),
        )
        return msgspec.json.decode(
            msgspec.json.encode(nodereport.make(host, about, entries, is_whole))
        )

    async def _keep_trying(
        self, what: str, work: Callable[[Callable[[], None]], Awaitable[None]], reports: bool = True
    ) -> None:
        """`work` gets a function to call whenever the server has answered.

        While the report is held up we are not ready, by which its readers know that it is stale.
        """
        problems, backoff = ProblemLog(f"the plugin can {what} again"), Backoff()
        failures = self._node.report_failures

        def worked() -> None:
            problems.report(None)
            failures.pop(what, None)

        while True:
            began = time.monotonic()
            try:
                await work(worked)
            except ClusterError as error:
                problems.report(problem := f"cannot {what}: {error}")
                # Of a server that is away, only a write that is due counts: all nodes share that.
                if reports and (error.status in (401, 403) or work == self._publish):
                    failures[what] = problem
                if time.monotonic() - began > _STEADY_SECONDS:  # a list can work while watches fail
                    backoff.reset()
                await backoff.pause(error)
