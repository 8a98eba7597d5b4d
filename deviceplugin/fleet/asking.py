"""Asks nodes for something through their VFIONode, and waits for the answers.

A request is written into the object's spec, and its answer is polled from the status. Other people
may be asking the same node, so each write is a merge patch that names the version it was made for.
In such a patch, None takes a key out. Whoever writes also clears away what is finished or expired.

`cluster/requests.py` is the node's side of this.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.fleet import advice, nodereport
from deviceplugin.fleet.advice import Staleness
from deviceplugin.fleet.reported import Described, Fleet, Reported
from deviceplugin.fleet.requests import KINDS, MAX_REQUESTS, NodeRequest
from deviceplugin.kube.client import MERGE, ApiClient, ClusterError, Json, segment

POLL_SECONDS = 0.2
_PATCH_ATTEMPTS = 10
_SUPERSEDES = {"retention": "erase", "erase": "retention"}
"""An order about a device's data replaces an earlier one, even if that is of the other kind."""


def only_node(fleet: Fleet, node: str) -> Reported:
    """The report in a fleet that was read for this one node. Raises Refused if there is none."""
    if not fleet.nodes:
        raise _no_report(node)
    reported = fleet.nodes[0]
    if reported.stale is Staleness.NO_OBJECT:
        raise unusable_report(reported)
    return reported


def unusable_report(node: Reported) -> Refused:
    """The refusal for a node that is named rightly, but whose report is missing or unreadable."""
    problem = f"there is no report of {node.node} to go by: {node.stale}"
    return Refused(Reason(Cause.UNREADABLE, problem, advice.remedy_for_stale(node)))


def _no_report(node: str) -> Refused:
    problem = f"no node {node} reports its devices"
    return Refused(Reason(Cause.GONE, problem, "name one that `kubectl get vfionodes` lists"))


def request(device: Described, **fields: object) -> NodeRequest:
    """A new request with these fields, which names the device's path and serial as reported."""
    blank = NodeRequest(new_id(), path=device.get("path"), serial=device.get("serial"))
    return replace(blank, **fields)


def new_id() -> str:
    return os.urandom(8).hex()


async def author(api: ApiClient) -> str:
    """The user's name as the API server knows it, which a request has to give as its `by`."""
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    answer = await api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
    return str(answer["status"]["userInfo"]["username"])


async def ask(
    api: ApiClient, node: str, kind: str, requests: Mapping[str, NodeRequest], seconds: float
) -> dict[str, Reason | None]:
    """Sends one node requests of one kind, by device, and waits up to `seconds` for the answers.

    Returns None for each device whose request is done, and for the others the reason why not.
    """
    listed = list(requests.items())
    results: dict[str, Reason | None] = {}
    for start in range(0, len(listed), MAX_REQUESTS):
        batch = dict(listed[start : start + MAX_REQUESTS])
        results |= await _ask_at_once(api, node, kind, batch, seconds)
    return results


async def _ask_at_once(
    api: ApiClient, node: str, kind: str, requests: Mapping[str, NodeRequest], seconds: float
) -> dict[str, Reason | None]:
    await patch_spec(api, node, lambda body: _patch_with_requests(body, kind, requests))
    deadline = time.monotonic() + seconds
    while True:
        status = await read_status(api, node)
        answers = {
            device: _answer_to(status, kind, device, sent.id) for device, sent in requests.items()
        }
        if all(map(_is_final, answers.values())) or time.monotonic() > deadline:
            return {device: _why_not_done(node, a, seconds) for device, a in answers.items()}
        await asyncio.sleep(POLL_SECONDS)


def _patch_with_requests(body: Json, kind: str, requests: Mapping[str, NodeRequest]) -> Json:
    """The patch to a VFIONode's spec that adds the requests, and takes out the finished ones."""
    patch: Json = {any_kind: dict.fromkeys(_finished(body, any_kind)) for any_kind in KINDS}
    for device, new_request in requests.items():
        if kind in _SUPERSEDES:
            patch[_SUPERSEDES[kind]][device] = None
        patch[kind][device] = as_patch(new_request)
    return patch


def as_patch(request: NodeRequest) -> Json:
    """The request for a merge patch, which would otherwise keep an earlier one's other fields."""
    removed: Json = dict.fromkeys(NodeRequest.__struct_encode_fields__)
    return {**removed, **msgspec.to_builtins(request)}


def _finished(body: Json, kind: str) -> Iterator[str]:
    """The devices whose request of this kind has its final answer."""
    spec = body.get("spec") or {}
    status = body.get("status") or {}
    for device, stored in (spec.get(kind) or {}).items():
        if _is_final(_answer_to(status, kind, device, stored["id"])):
            yield device


def _answer_to(status: Json, kind: str, device: str, request_id: str) -> Json:
    """The `Acknowledgement` of that very request, as JSON. Empty if there is none yet."""
    answer: Json = (status.get(kind) or {}).get(device) or {}
    return answer if answer.get("id") == request_id else {}


def _is_final(answer: Json) -> bool:
    return bool(answer) and not answer.get("open")


def _why_not_done(node: str, answer: Json, seconds: float) -> Reason | None:
    if not answer:
        problem = f"{node} has not confirmed within {seconds:g} s, so it may not be in force"
        remedy = (
            "the request stands, and applies once its plugin takes it; "
            "`kubectl vfio doctor` says if that is down"
        )
        return Reason(Cause.UNREADABLE, problem, remedy)
    if "error" not in answer:
        return None
    if answer.get("open"):
        remedy = "the request stands, and is tried again"
    else:
        remedy = "the request is dropped, so ask again after that"
    return Reason(Cause.BAD_REQUEST, f"{node} said: {answer['error']}", remedy)


def path_of(node: str) -> str:
    return f"{nodereport.PATH}/{segment(node)}"


async def read_status(api: ApiClient, node: str) -> Json:
    body = await api.get(path_of(node)) or {}
    return body.get("status") or {}


async def patch_spec(api: ApiClient, node: str, make_patch: Callable[[Json], Json]) -> None:
    """Patches a VFIONode's spec with what `make_patch` makes of the object as it is now.

    If the object changes in between, the server refuses the patch, and it is made anew.
    """
    for attempt in range(1, _PATCH_ATTEMPTS + 1):
        body = await api.get(path_of(node))
        if not body:
            raise _no_report(node)
        patch = {
            "metadata": {"resourceVersion": body["metadata"]["resourceVersion"]},
            "spec": make_patch(body),
        }
        try:
            await api.call("PATCH", path_of(node), patch, media_type=MERGE)
            return
        except ClusterError as error:
            if error.status != HTTPStatus.CONFLICT or attempt == _PATCH_ATTEMPTS:
                raise
