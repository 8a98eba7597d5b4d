"""Asks nodes for something through their VFIONode, and waits for the answers."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import asdict, replace

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.fleet import nodereport
from deviceplugin.fleet.nodereport import Preview
from deviceplugin.fleet.reported import Described, Fleet, Reported
from deviceplugin.fleet.requests import KINDS, NodeRequest, Proposal
from deviceplugin.kube.client import MERGE, ApiClient, ClusterError, Json, segment

_POLL_SECONDS = 0.2
_CONFLICTS = 10
_AT_ONCE = 32
_ABSENT = dict.fromkeys(NodeRequest.__struct_encode_fields__)
"""A merge patch keeps the fields of an earlier request, unless it takes them out."""


def only(fleet: Fleet, node: str) -> Reported:
    if not fleet.nodes:
        raise _silent(node)
    return fleet.nodes[0]


def _silent(node: str) -> Refused:
    problem = f"no node {node} reports its devices"
    return Refused(Reason(Cause.GONE, problem, "see `kubectl get vfionodes`"))


def request(device: Described, **fields: object) -> NodeRequest:
    """A request about the device that a report shows so."""
    blank = NodeRequest(os.urandom(8).hex(), path=device.get("path"), serial=device.get("serial"))
    return replace(blank, **fields)


async def author(api: ApiClient) -> str:
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    answer = await api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
    return str(answer["status"]["userInfo"]["username"])


async def ask(
    api: ApiClient, node: str, kind: str, asked: Mapping[str, NodeRequest], seconds: float
) -> dict[str, Reason | None]:
    """For each device, why it has not been done."""

    def patch(body: Json) -> Json:
        spec: Json = {k: dict.fromkeys(_done(body, k)) for k in KINDS}
        if kind != "quarantine":  # an earlier order about that device's data gives way
            spec["erase" if kind == "retention" else "retention"] |= dict.fromkeys(asked)
        spec[kind] |= {i: _ABSENT | msgspec.to_builtins(each) for i, each in asked.items()}
        return spec

    await _patch(api, node, patch)
    deadline = time.monotonic() + seconds
    while True:
        status = (await api.get(_path(node)) or {}).get("status") or {}
        answers = {i: _answer(status, kind, i, each.id) for i, each in asked.items()}
        if all(a and not a.get("open") for a in answers.values()) or time.monotonic() > deadline:
            return {i: _outcome(node, answer, seconds) for i, answer in answers.items()}
        await asyncio.sleep(_POLL_SECONDS)


def _done(body: Json, kind: str) -> Iterator[str]:
    for device, each in ((body.get("spec") or {}).get(kind) or {}).items():
        answer = _answer(body.get("status") or {}, kind, device, each["id"])
        if answer and not answer.get("open"):
            yield device


def _answer(status: Json, kind: str, device: str, request_id: str) -> Json:
    answer: Json = (status.get(kind) or {}).get(device) or {}
    return answer if answer.get("id") == request_id else {}


def _outcome(node: str, answer: Json, seconds: float) -> Reason | None:
    if not answer:
        problem = f"{node} has not confirmed within {seconds:g} s, so it may not be in force"
        return Reason(
            Cause.UNREADABLE, problem, "the request stands, and applies when its plugin is back"
        )
    remedy = (
        "the request stands, and is tried again" if answer.get("open") else "nothing has changed"
    )
    return (
        Reason(Cause.BAD_REQUEST, f"{node} said: {answer['error']}", remedy)
        if "error" in answer
        else None
    )


async def previews(
    api: ApiClient, nodes: Sequence[Reported], proposal: Proposal, seconds: float
) -> dict[str, Preview]:
    token, room = os.urandom(8).hex(), asyncio.Semaphore(_AT_ONCE)

    def patch(body: Json) -> Json:
        others = ((body.get("spec") or {}).get("diff") or {}).items()
        left_behind = dict.fromkeys(i for i, each in others if each["expires"] < time.time())
        return {
            "diff": {**left_behind, token: asdict(replace(proposal, expires=time.time() + seconds))}
        }

    async def of(node: Reported) -> Preview:
        if node.stale or not node.report.as_of:
            return Preview(error=node.stale or "its plugin is of an older release")
        async with room:
            await _patch(api, node.node, patch)
            try:
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)
                    status = (await api.get(_path(node.node)) or {}).get("status") or {}
                    if token in (answers := status.get("diff") or {}):
                        return msgspec.convert(answers[token], Preview)
                return Preview(error=f"it has not answered within {seconds:g} s")
            finally:
                with suppress(ClusterError):
                    await api.call(
                        "PATCH",
                        _path(node.node),
                        {"spec": {"diff": {token: None}}},
                        media_type=MERGE,
                    )

    return dict(zip((n.node for n in nodes), await asyncio.gather(*map(of, nodes)), strict=True))


def _path(node: str) -> str:
    return f"{nodereport.PATH}/{segment(node)}"


async def _patch(api: ApiClient, node: str, spec: Callable[[Json], Json]) -> None:
    for tries_left in reversed(range(_CONFLICTS)):
        if not (body := await api.get(_path(node))):
            raise _silent(node)
        unchanged = {"resourceVersion": body["metadata"]["resourceVersion"]}
        try:
            await api.call(
                "PATCH", _path(node), {"metadata": unchanged, "spec": spec(body)}, media_type=MERGE
            )
            return
        except ClusterError as error:
            if error.status != 409 or not tries_left:
                raise
