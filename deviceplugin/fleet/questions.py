"""Asks nodes the questions that change nothing: those of `diff`, `init` and `history`.

A question goes into the VFIONode's spec under a random key. The node answers in the status, under
the same key, and the question is taken out again. `previews`, `suggesting` and `recalling`
in `cluster/` are the node's side of this.
"""

import asyncio
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from deviceplugin.core.state.history import Entry, Horizons, Past, assembled
from deviceplugin.fleet import asking
from deviceplugin.fleet.historypages import HistoryPage
from deviceplugin.fleet.nodereport import Preview
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.requests import HistoryQuestion, Inquiry, Proposal
from deviceplugin.kube.client import MERGE, ApiClient, ClusterError, Json
from deviceplugin.suggestions.entries import NodeSuggestions

_NODES_AT_ONCE = 32
_OLDER_RELEASE = "its plugin is of an older release"
_Answer = TypeVar("_Answer", Preview, NodeSuggestions)
_ANSWER_FIELDS = {"diff": "diff", "init": "init", "history": "historyPages"}
"""The field of the status that has the answers to each field of the spec."""


class NodeHistory(Struct, frozen=True):
    """What we have of one node's history."""

    past: Past = Past()
    error: str = ""
    """Why the node has not given all that was asked for."""


async def previews(
    api: ApiClient, nodes: Sequence[Reported], proposal: Proposal, seconds: float
) -> dict[str, Preview]:
    """What each node would do under the proposal, by its name. Each has `seconds` to answer."""
    too_old = {node.node for node in nodes if not node.report.as_of}
    return await _ask_all(api, nodes, too_old, "diff", proposal, Preview, seconds)


async def suggestions(
    api: ApiClient, nodes: Sequence[Reported], namespace: str | None, seconds: float
) -> dict[str, NodeSuggestions]:
    """What each node could pass to a VM, by its name. `namespace` is to get the drives."""
    too_old = {node.node for node in nodes if node.report.init is None}
    inquiry = Inquiry(expires=0, namespace=namespace)
    return await _ask_all(api, nodes, too_old, "init", inquiry, NodeSuggestions, seconds)


async def histories(
    api: ApiClient, nodes: Sequence[Reported], serial: str, seconds: float
) -> dict[str, NodeHistory]:
    """All that each node has about this serial. If it cannot be asked, its report stands in."""
    turns = asyncio.Semaphore(_NODES_AT_ONCE)

    async def answer_of(node: Reported) -> NodeHistory:
        if node.report.history_is_whole or node.stale:
            return NodeHistory(node.history())
        error = _OLDER_RELEASE
        if node.report.history_pages is not None:
            async with turns:
                question = HistoryQuestion(expires=0, serial=serial)
                answer = await history_of(api, node.node, question, seconds)
            if not (error := answer.error):
                return answer
        return NodeHistory(node.history(), error)

    answers = await asyncio.gather(*map(answer_of, nodes))
    return {node.node: answer for node, answer in zip(nodes, answers, strict=True)}


async def history_of(
    api: ApiClient, node: str, question: HistoryQuestion, seconds: float
) -> NodeHistory:
    """Every page of one node's answer. It has `seconds` for each."""
    lines: list[Entry] = []
    horizons: Horizons | None = None
    while True:
        page = await _history_page(api, node, replace(question, skip=len(lines)), seconds)
        if page.error:
            return NodeHistory(error=page.error)
        if lines and page.horizons != horizons:  # it has dropped a file, so the pages have moved
            lines = []
            continue
        try:
            lines += page.lines()
        except (ValueError, zlib.error) as error:
            return NodeHistory(error=f"this release cannot read its answer ({error})")
        horizons = page.horizons
        if not page.more:
            return NodeHistory(Past(assembled(lines), horizons))


async def _history_page(
    api: ApiClient, node: str, question: HistoryQuestion, seconds: float
) -> HistoryPage:
    try:
        answer = await _ask(api, node, "history", question, seconds)
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return HistoryPage(error="to ask it takes the role that ends in -operator")
    if answer is None:
        return HistoryPage(error=f"it has not answered within {seconds:g} s")
    return msgspec.convert(answer, HistoryPage)


async def _ask_all(
    api: ApiClient,
    nodes: Sequence[Reported],
    too_old: set[str],
    field: str,
    question: Proposal | Inquiry,
    answer_type: type[_Answer],
    seconds: float,
) -> dict[str, _Answer]:
    """Each node's answer. One that is stale or `too_old` is not asked, and gets an `error`."""
    turns = asyncio.Semaphore(_NODES_AT_ONCE)

    async def answer_of(node: Reported) -> _Answer:
        if node.stale or node.node in too_old:
            return answer_type(error=node.stale or _OLDER_RELEASE)
        async with turns:
            answer = await _ask(api, node.node, field, question, seconds)
        if answer is None:
            return answer_type(error=f"it has not answered within {seconds:g} s")
        return msgspec.convert(answer, answer_type)

    answers = await asyncio.gather(*map(answer_of, nodes))
    return {node.node: answer for node, answer in zip(nodes, answers, strict=True)}


async def _ask(
    api: ApiClient,
    node: str,
    field: str,
    question: Proposal | Inquiry | HistoryQuestion,
    seconds: float,
) -> Json | None:
    """Puts the question into one node's spec, waits for the answer, and takes it out again."""
    key = asking.new_id()

    def patch_with_question(body: Json) -> Json:
        now = time.time()
        stored = (body.get("spec") or {}).get(field) or {}
        patch: Json = {other: None for other in stored if stored[other]["expires"] < now}
        patch[key] = asdict(replace(question, expires=now + seconds))
        return {field: patch}

    await asking.patch_spec(api, node, patch_with_question)
    try:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(asking.POLL_SECONDS)
            status = await asking.read_status(api, node)
            answers: dict[str, Json] = status.get(_ANSWER_FIELDS[field]) or {}
            if key in answers:
                return answers[key]
        return None
    finally:
        with suppress(ClusterError):  # a later question takes it out, once it has expired
            without = {"spec": {field: {key: None}}}
            await api.call("PATCH", asking.path_of(node), without, media_type=MERGE)
