"""The controller's loops: decide after each change, ask the nodes, and tell the pods."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from http import HTTPStatus

from deviceplugin.cluster import sending
from deviceplugin.cluster.sending import KubernetesEvent
from deviceplugin.controller import objects
from deviceplugin.controller.decision import Decision, PodAssignment, decide
from deviceplugin.controller.meters import ControllerMeters
from deviceplugin.controller.mirror import Mirror
from deviceplugin.controller.objects import ClusterView, PendingPod, VfioNodeSummary
from deviceplugin.controller.verdicts import CardVerdict
from deviceplugin.fleet import asking, nodereport
from deviceplugin.fleet.requests import NodeRequest
from deviceplugin.kube.client import MERGE, ApiClient, Backoff, ClusterError, Json
from deviceplugin.kube.resource import GROUP_VERSION
from deviceplugin.logs import ProblemLog
from deviceplugin.tasks import Latest, Wakeup, first_of

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.03
_LONGEST_PAUSE_SECONDS = 15
"""How often to decide when nothing has changed, since some rules go by the clock."""
_STUCK_SECONDS = 300
_REQUEST_SECONDS = 120
"""The time after which a node refuses one of the controller's requests as expired."""
_RETELL_SECONDS = 1800
"""The API server drops an Event after an hour, so a pod that still waits is told again."""
_TELL_PAUSE_SECONDS = 1
_UNFINISHED_PODS = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
_SMALL_PAGES = {"limit": "25"}
"""A report may have 256 KiB, and takes several times that while it is decoded."""


class CardController:
    """Follows the cluster, and acts on each decision."""

    def __init__(self, api: ApiClient, meters: ControllerMeters) -> None:
        self._api, self._meters = api, meters
        self._changed = Wakeup()
        wake = self._changed.set
        self._pods = Mirror(api, "/api/v1/pods", objects.pod, wake, _UNFINISHED_PODS)
        self._claims = Mirror(api, f"/apis/{GROUP_VERSION}/resourceclaims", objects.claim, wake)
        self._nodes = Mirror(api, "/api/v1/nodes", objects.node, wake)
        self._reports = Mirror(api, nodereport.PATH, objects.vfio_node, wake, _SMALL_PAGES)
        self._mirrors = self._pods, self._claims, self._nodes, self._reports
        self._written: dict[str, VfioNodeSummary] = {}
        """The VFIONodes as our own writes have left them, until the watch has caught up."""
        self._decisions = Latest(Decision())
        self._author = ""
        self._last_turn = time.monotonic()

    async def run(self) -> None:
        mirrors = (mirror.run() for mirror in self._mirrors)
        await first_of(*mirrors, self._keep_deciding(), self._keep_telling())

    def why_not_ready(self) -> str | None:
        """Why no decision is made just now, if none is."""
        return next(filter(None, (mirror.why_behind for mirror in self._mirrors)), None)

    def why_not_alive(self) -> str | None:
        """Why a restart may help. An API server that is away is no such case."""
        age = time.monotonic() - self._last_turn
        return f"the last turn of its loop was {age:.0f} s ago" if age > _STUCK_SECONDS else None

    async def _keep_deciding(self) -> None:
        problems = ProblemLog("the controller can write assignments again")
        backoff = Backoff()
        while True:
            self._last_turn = time.monotonic()
            holds_for = math.inf
            if not self.why_not_ready():
                try:
                    await self._decide_and_ask()
                except ClusterError as error:
                    problems.report(f"cannot write an assignment: {error}")
                    self._meters.failed_writes.inc()
                    await backoff.pause(error)
                    continue
                problems.report(None)
                backoff.reset()
                # That time may have passed already, while the nodes were being asked.
                holds_for = max(self._decisions.value.holds_until - time.time(), 0)
            await self._changed.wait(min(holds_for, _LONGEST_PAUSE_SECONDS), _SETTLE_SECONDS)

    async def _decide_and_ask(self) -> None:
        view, began = self._view(), time.monotonic()
        decision = decide(view, time.time())
        seconds = time.monotonic() - began
        self._meters.decided(decision, seconds)
        for model in decision.stopped.keys() - self._decisions.value.stopped.keys():
            log.warning("%s", decision.stopped[model])

        by_node: dict[str, list[PodAssignment]] = {}
        for assignment in decision.assignments:
            by_node.setdefault(assignment.node, []).append(assignment)
        for node, assignments in by_node.items():
            await self._ask(view.reports[node], assignments)
        self._decisions.set(decision)
        await asyncio.sleep(seconds)  # in a large cluster, this leaves the watches half of the time

    def _view(self) -> ClusterView:
        watched = self._reports.objects
        self._written = {
            name: written
            for name, written in self._written.items()
            if name in watched and watched[name].is_behind(written)
        }
        reports = {**watched, **self._written}
        return ClusterView(self._pods.objects, self._claims.objects, self._nodes.objects, reports)

    async def _ask(self, seen: VfioNodeSummary, assignments: Sequence[PodAssignment]) -> None:
        """Writes one node's requests, unless its VFIONode has changed since the decision saw it."""
        self._author = self._author or await asking.author(self._api)
        node = seen.reported.node
        patch = {
            "metadata": {"resourceVersion": seen.resource_version},
            "spec": {"assign": _requests(assignments, self._author)},
        }
        try:
            body = await self._api.call("PATCH", asking.path_of(node), patch, media_type=MERGE)
        except ClusterError as error:
            if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return  # the watch is about to bring that change, and so another decision
            raise
        self._written[node] = objects.vfio_node(body)
        for assignment in assignments:
            pod = assignment.pod
            for card, resource in assignment.cards:
                self._meters.assignments.labels(resource).inc()
                log.info(
                    "assigning %s on %s to %s, for pod %s/%s",
                    *(card.id, node, resource, pod.namespace, pod.name),
                )

    async def _keep_telling(self) -> None:
        """Sends an Event to each pod whose verdict is new. No assignment waits for that."""
        problems = ProblemLog("the controller can write Events again")
        told: dict[str, tuple[CardVerdict, float]] = {}
        async for decision in self._decisions.follow():
            told = {pod.uid: told[pod.uid] for pod, _ in decision.waiting if pod.uid in told}
            try:
                for pod, verdict in decision.waiting:
                    last_verdict, last_told = told.get(pod.uid, (None, 0))
                    if verdict != last_verdict or time.monotonic() > last_told + _RETELL_SECONDS:
                        await self._tell(pod, verdict)
                        told[pod.uid] = verdict, time.monotonic()
                problems.report(None)
            except ClusterError as error:
                problems.report(f"cannot write Events: {error}")
            await asyncio.sleep(_TELL_PAUSE_SECONDS)

    async def _tell(self, pod: PendingPod, verdict: CardVerdict) -> None:
        """Sends an Event to the pod, and to its VM's instance, where that one's owner looks."""
        about = [sending.pod_reference(f"{pod.namespace}/{pod.name}", pod.uid)]
        if pod.instance:
            about.append(sending.instance_reference(pod.namespace, *pod.instance))
        kind = "Normal" if verdict.state.is_good_news else "Warning"
        for reference in about:
            event = KubernetesEvent(reference, nodereport.CARD_EVENT, verdict.message, kind)
            await sending.send(self._api, "", event)


def _requests(assignments: Sequence[PodAssignment], author: str) -> Json:
    """The merge patch of a VFIONode's `spec.assign`. One pod's cards share the ID of a request."""
    now, patch = time.time(), {}
    for assignment in assignments:
        request_id = asking.new_id()
        for card, resource in assignment.cards:
            request = NodeRequest(
                request_id,
                by=author,
                version=str(card.version),
                path=card.path,
                resource=resource,
                pod=assignment.pod.uid,
                at=now,
                expires=now + _REQUEST_SECONDS,
            )
            patch[card.id] = asking.as_patch(request)
    return patch
