"""`serve --cluster`: follows the Node and its VFIONode, and publishes the node's state."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing

import msgspec

from deviceplugin.cluster.events import Events
from deviceplugin.cluster.requests import Requests
from deviceplugin.fleet import nodereport
from deviceplugin.kube.client import JSON_PATCH, METADATA, Backoff, ClusterError, Json, in_cluster
from deviceplugin.node import facts
from deviceplugin.node.accounts import Observation
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import ProblemLog, Wakeup, first_of, in_thread

_SETTLE_SECONDS = 0.1
_WRITE_SECONDS = 1
"""The least time between two writes."""
_STEADY_SECONDS = 60


async def run(node: Node) -> None:
    await _Publisher(node).run()


class _Publisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._name = node.settings.node_name
        self._api = in_cluster(node.settings.kubeconfig)
        self._requests = Requests(node)
        self._stale = Wakeup()
        self._node_uid: str | None = None
        self._object: Json | None = None
        self._is_listed = False
        self._written: tuple[object, object] = None, None
        """What we last sent, and what the server made of it."""
        self._facts = facts.Builder(node.settings)

    async def run(self) -> None:
        await first_of(
            _keep_trying("read this Node", self._follow_node),
            _keep_trying("read this node's VFIONode", self._follow_object),
            _keep_trying("write this node's VFIONode", self._publish),
            _keep_trying("write Events", Events(self._node, self._api).run),
            self._follow_states(),
        )

    async def _follow_states(self) -> None:
        async for _ in self._node.states.follow():
            self._stale.set()

    async def _versions(self, path: str, *, whole: bool) -> AsyncIterator[Json | None]:
        """Our object of that kind after each change, until it has to be listed again."""
        query = {"fieldSelector": f"metadata.name={self._name}"}
        kinds = ["application/json"] * 2 if whole else [METADATA.format(s) for s in ("List", "")]
        found, version = await self._api.items(path, query, kinds[0])
        yield found[0] if found else None
        async with aclosing(self._api.events(path, query, version, kinds[1])) as events:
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
            acknowledged = self._requests.acknowledged
            await self._requests.apply(body or {})
            is_ours = body and body.get("status") == self._written[1]
            if not is_ours or self._requests.acknowledged != acknowledged:
                self._stale.set()

    async def _publish(self, worked: Callable[[], None]) -> None:
        while True:
            if self._is_listed and self._node_uid:
                status = await in_thread(self._status, self._node.observation())
                if self._object is None:
                    await self._create()
                stored = (self._object or {}).get("status")
                if status != stored and (status, stored) != self._written:
                    patch = [{"op": "add", "path": "/status", "value": status}]
                    path = f"{nodereport.PATH}/{self._name}/status"
                    self._object = await self._api.call("PATCH", path, patch, kind=JSON_PATCH)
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

    def _status(self, seen: Observation) -> object:
        pod = "/".join(filter(None, map(os.environ.get, ("POD_NAMESPACE", "POD_NAME"))))
        host = self._facts.build(seen, self._node.broken_config)
        report = nodereport.make(host, pod, self._requests.acknowledged)
        return msgspec.json.decode(msgspec.json.encode(report))


async def _keep_trying(what: str, work: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
    """`work` gets a function to call whenever the server has answered."""
    problems, backoff = ProblemLog(f"the plugin can {what} again"), Backoff()

    while True:
        began = time.monotonic()
        try:
            await work(lambda: problems.report(None))
        except ClusterError as error:
            problems.report(f"cannot {what}: {error}")
            if time.monotonic() - began > _STEADY_SECONDS:  # a list can work while each watch fails
                backoff.reset()
            await backoff.pause(error)
