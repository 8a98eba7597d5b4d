"""`serve --cluster`: follows the Node and its VFIONode, and publishes the node's state.

`Publisher` runs six loops against the API server. Each is restarted on its own when it fails.

    _follow_node     watches the Node, for its labels and its UID
    _follow_object   watches the VFIONode, and wakes _answer
    _answer          applies the requests in the spec, and answers its questions
    _publish         writes the report into the status, and first makes the object if there is none
    Events.run       sends the Events about health and about pods
    erases           sends an Event for each erase

Whatever may change the report wakes `_publish`, which makes the report anew and writes it only if
it differs. So there is no heartbeat. Readers instead take a report for stale while the plugin's pod
is not ready, and `_keep_trying` makes it so while the report is held up.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from deviceplugin.cluster import erases, previews, recalling, suggesting
from deviceplugin.cluster.cards import IdleTimes
from deviceplugin.cluster.events import Events
from deviceplugin.cluster.requests import Requests
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor import cardstatus
from deviceplugin.fleet import nodereport
from deviceplugin.fleet.historypages import HistoryPage
from deviceplugin.fleet.nodereport import NodeReport, Preview
from deviceplugin.fleet.requests import NodeSpec
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import (
    JSON_PATCH,
    METADATA,
    METADATA_LIST,
    PLAIN_JSON,
    Backoff,
    ClusterError,
    Json,
    as_cluster_error,
    in_cluster,
)
from deviceplugin.logs import ProblemLog
from deviceplugin.look.observations import Observations
from deviceplugin.look.servedfacts import ServedFacts
from deviceplugin.node.node import Node
from deviceplugin.store import history
from deviceplugin.suggestions.entries import NodeSuggestions
from deviceplugin.tasks import Wakeup, first_of

_SETTLE_SECONDS = 0.1
_WRITE_SECONDS = 1
"""The least time between two writes."""
_STEADY_SECONDS = 60
"""A loop that fails after it has run for this long starts again from the shortest pause."""
_CATCH_UP_SECONDS = 3
"""The longest that the plugin's start waits for the API server."""
_RETRY_SECONDS = 2
"""The time between two tries of a request that is still open."""

_Worked = Callable[[], None]
"""What a loop calls whenever it has succeeded, to withdraw its last failure."""

_Question = TypeVar("_Question")
_Answer = TypeVar("_Answer")


class Publisher:
    """Keeps this node's VFIONode current, and does what its spec asks."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._name = node.settings.node_name
        self._by_name = {"fieldSelector": f"metadata.name={self._name}"}
        self._api = in_cluster(node.settings.kubeconfig)
        self._requests = Requests(node)
        self._previews: dict[str, Preview] = {}
        self._suggestions: dict[str, NodeSuggestions] = {}
        self._recalled: dict[str, HistoryPage] = {}
        self._facts = ServedFacts(node.settings)
        self._idle_times = IdleTimes()

        self._report_due = Wakeup()
        self._object_changed = Wakeup()
        self._has_answered = asyncio.Event()
        """Set once the first round of `_answer` is over."""

        self._node_uid: str | None = None
        """None until the Node has been read, and while there is none."""
        self._object: Json | None = None
        """The VFIONode as we last saw it. None until it has been read, and while there is none."""
        self._has_read_object = False
        self._last_sent: object = None
        """The status that we last wrote."""
        self._last_stored: object = None
        """What the server made of that status, which need not be the same."""

    async def catch_up(self) -> None:
        """Applies what was asked while the plugin was away, if the API server answers soon.

        Call it before any device is offered, since one may have been quarantined meanwhile.
        """
        with suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                found, _ = await self._api.items(nodereport.PATH, self._by_name)
            await self._requests.apply(found[0] if found else {})

    async def run(self) -> None:
        events = Events(self._node, self._api)
        tell_erases = partial(erases.send_events, self._node, self._api)
        await first_of(
            self._keep_trying("read this Node", self._follow_node, _is_denied),
            self._keep_trying("read this node's VFIONode", self._follow_object, _is_denied),
            self._keep_trying("answer this node's requests", self._answer, _is_denied),
            self._keep_trying("write this node's VFIONode", self._publish, lambda _: True),
            self._keep_trying("write Events", events.run, lambda _: False),
            self._keep_trying("write the Events of erases", tell_erases, lambda _: False),
            self._report_after(self._node.states.follow()),
            self._report_after(self._node.config_status.follow()),
            self._report_after(self._node.kubelets_listing.follow()),
            self._report_after(self._node.events.history.follow()),
        )

    async def _report_after(self, changes: AsyncIterator[object]) -> None:
        async for _ in changes:
            self._report_due.set()

    async def _watch_ours(self, path: str, *, metadata_only: bool) -> AsyncIterator[Json | None]:
        """The object that has this node's name, now and after each change. None if there is none.

        The iteration ends when the object has to be listed again.
        """
        list_type = METADATA_LIST if metadata_only else PLAIN_JSON
        event_type = METADATA if metadata_only else PLAIN_JSON
        found, version = await self._api.items(path, self._by_name, list_type)
        yield found[0] if found else None
        async with aclosing(self._api.watch(path, self._by_name, version, event_type)) as events:
            async for event in events:
                yield None if event["type"] == "DELETED" else event["object"]

    async def _follow_node(self, worked: _Worked) -> None:
        async for body in self._watch_ours("/api/v1/nodes", metadata_only=True):
            worked()
            uid = body["metadata"]["uid"] if body else None
            if body:  # a Node that is gone keeps its labels here
                await self._requests.relabel(body["metadata"].get("labels") or {})
            if uid != self._node_uid:
                self._node_uid = uid
                self._report_due.set()

    async def _follow_object(self, worked: _Worked) -> None:
        async for body in self._watch_ours(nodereport.PATH, metadata_only=False):
            worked()
            self._object = body
            self._has_read_object = True
            self._object_changed.set()

    async def _answer(self, worked: _Worked) -> None:
        while True:
            if self._has_read_object:
                await self._answer_spec(self._object or {})
                self._has_answered.set()
                worked()
            await self._object_changed.wait(_RETRY_SECONDS if self._requests.is_open else None)

    async def _answer_spec(self, body: Json) -> None:
        """Answers all that this VFIONode asks, and has the report written if that is needed."""
        answers_before = self._answers()
        await self._requests.apply(body)
        with as_cluster_error():
            spec = msgspec.convert(body.get("spec") or {}, NodeSpec)
        preview = partial(previews.answer, self._node)
        suggest = partial(suggesting.answer, self._node)
        recall = partial(recalling.answer, self._node.settings.store)
        self._previews = await _answer_each(spec.diff, preview, known=self._previews)
        self._suggestions = await _answer_each(spec.init, suggest, known=self._suggestions)
        self._recalled = await _answer_each(spec.history, recall, known=self._recalled)

        # Our own write comes back through the watch, and is no cause for another.
        has_our_status = bool(body) and body.get("status") == self._last_stored
        if not has_our_status or self._answers() != answers_before:
            self._report_due.set()

    def _answers(self) -> NodeReport:
        """A report that has only the answers to the requests and the questions."""
        progress = asdict(self._requests.progress)
        return NodeReport(
            **progress, diff=self._previews, init=self._suggestions, history_pages=self._recalled
        )

    async def _publish(self, worked: _Worked) -> None:
        # The stored report says what a request's author has seen, so it must be read before we
        # replace it.
        await self._has_answered.wait()
        while True:
            if self._node_uid:  # which the object needs, for its owner
                await self._write_if_changed()
                worked()
            await self._report_due.wait(self._node.settings.rescan_interval, _SETTLE_SECONDS)

    async def _write_if_changed(self) -> None:
        answers = self._answers()
        status = await in_thread(self._make_status, self._node.observe(), self._node.state, answers)
        if self._object is None:
            await self._create_object()
        stored = (self._object or {}).get("status")
        # If the server altered this very status when it stored it, to send it again is no use.
        is_repeat = status == self._last_sent and stored == self._last_stored
        if status == stored or is_repeat:
            return
        patch = [{"op": "add", "path": "/status", "value": status}]  # "add" also replaces
        path = f"{nodereport.PATH}/{self._name}/status"
        self._object = await self._api.call("PATCH", path, patch, media_type=JSON_PATCH)
        self._last_sent = status
        self._last_stored = self._object.get("status")
        await asyncio.sleep(_WRITE_SECONDS)

    async def _create_object(self) -> None:
        """Makes an empty VFIONode. The Node owns it, so that it is deleted with the Node."""
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": self._node_uid}
        body = {
            "apiVersion": nodereport.API_VERSION,
            "kind": "VFIONode",
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {},
        }
        self._object = await self._api.call("POST", nodereport.PATH, body)

    def _make_status(self, seen: Observations, state: NodeState, answers: NodeReport) -> object:
        """The node's report as plain JSON, which can be compared with the stored one."""
        node = self._node
        try:
            # Read more than fits, since the file repeats some entries. `make` cuts it to size.
            past = history.read(node.settings.store, last_bytes=2 * nodereport.HISTORY_BYTES)
        except Refused:
            past = None
        host = replace(self._facts.of(seen, state), broken_config=node.live_config.problems.reason)
        about = replace(
            answers,
            cards=self._idle_times.stamped(cardstatus.of_all(host)),
            pod=_own_pod(),
            config=node.live_config.digest,
            config_map=os.environ.get("CONFIG_MAP", ""),
        )
        report = nodereport.make(host, about, past)
        return msgspec.json.decode(msgspec.json.encode(report))

    async def _keep_trying(
        self,
        what: str,
        loop: Callable[[_Worked], Awaitable[None]],
        holds_up_report: Callable[[ClusterError], bool],
    ) -> None:
        """Runs a loop again whenever it ends, and after a pause if it has failed.

        `what` names its work in the log. After an error that `holds_up_report`, the plugin is not
        ready until the loop has worked again.
        """
        problems = ProblemLog(f"the plugin can {what} again")
        backoff = Backoff()
        failures = self._node.report_failures

        def worked() -> None:
            problems.report(None)
            failures.pop(what, None)

        while True:
            began = time.monotonic()
            try:
                await loop(worked)
            except ClusterError as error:
                problem = f"cannot {what}: {error}"
                problems.report(problem)
                if holds_up_report(error):
                    failures[what] = problem
                # `worked` must not reset the pauses, since a list can work while every watch fails.
                if time.monotonic() - began > _STEADY_SECONDS:
                    backoff.reset()
                await backoff.pause(error)


def _is_denied(error: ClusterError) -> bool:
    """Whether the server refuses us, which is the only failure of a read that holds up the report.

    A server that is away is away for every node, and must not make them all unready at once.
    """
    return error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def _own_pod() -> str:
    """`namespace/name` of the plugin's pod, from the variables that the chart sets."""
    parts = os.environ.get("POD_NAMESPACE"), os.environ.get("POD_NAME")
    return "/".join(part for part in parts if part)


async def _answer_each(
    questions: Mapping[str, _Question],
    answer: Callable[[_Question], _Answer],
    known: Mapping[str, _Answer],
) -> dict[str, _Answer]:
    """The answer to each question, under its key. A `known` one is not worked out again."""
    return {
        key: known[key] if key in known else await in_thread(answer, question)
        for key, question in questions.items()
    }
