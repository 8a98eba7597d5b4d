"""Reads every node's report from the API server, and asks a node for a quarantine."""

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from urllib.parse import quote

import msgspec

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet import checks, nodereport
from deviceplugin.fleet.nodereport import NodeReport, Reported
from deviceplugin.kube.client import MERGE, TABLE, ApiClient, ClusterError, Json, Query, translated
from deviceplugin.kubevirt import reader
from deviceplugin.kubevirt.permits import KubeVirtSettings

_POLL_SECONDS = 0.2
_CONFLICTS = 5


async def read(api: ApiClient, node: str | None = None) -> list[Reported]:
    only = {"fieldSelector": f"metadata.name={node}"} if node else {}
    reports, nodes = await asyncio.gather(_reports(api, only), _table(api, "/api/v1/nodes", only))
    namespaces = {report.pod.partition("/")[0] for report in reports.values()} - {""}
    labelled, pods = {"labelSelector": nodereport.POD_LABEL}, dict[str, str]()
    for namespace in namespaces:
        listed = await _table(api, f"/api/v1/namespaces/{quote(namespace, safe='')}/pods", labelled)
        pods |= {f"{namespace}/{name}": ready for name, ready in (listed or {}).items()}
    return [
        Reported(
            name,
            report,
            _why_stale(name, report, nodes, pods),
            "SchedulingDisabled" in (nodes or {}).get(name, ""),
        )
        for name, report in reports.items()
    ]


def devices(
    nodes: Iterable[Reported], resource: str | None, state: str | None, pod: str | None
) -> list[Json]:
    return [
        {**describe.EMPTY, **device, "node": each.node, "stale": bool(each.stale)}
        for each in nodes
        for device in each.report.devices
        if resource in (None, device.get("resource")) and state in (None, device["state"])
        if not pod or f"/{(device.get('pod') or {}).get('name')}".endswith(f"/{pod}")
    ]


async def findings(api: ApiClient, nodes: Sequence[Reported]) -> list[checks.FleetFinding]:
    try:
        return checks.examine(nodes, await kubevirt(api))
    except ClusterError as error:
        problem = f"KubeVirt's settings were not checked: {error}"
        unchecked = Finding(Severity.WARNING, "kubevirt", problem, "ask for that right")
        return [*checks.examine(nodes, None), checks.FleetFinding(unchecked)]


def _why_stale(
    name: str, report: NodeReport, nodes: dict[str, str] | None, pods: dict[str, str]
) -> str | None:
    if nodes is None:
        return "you may not list Nodes, to see whether it is ready"
    if "Ready" not in nodes.get(name, "").split(","):
        return "the node is not ready"
    ready, _, containers = pods.get(report.pod, "0/1").partition("/")
    return None if ready == containers else "its plugin is not known to be ready"


async def _reports(api: ApiClient, query: Query) -> dict[str, NodeReport]:
    found = {}
    try:
        async for page in api.pages(nodereport.PATH, query):
            with translated():
                for body in page["items"]:
                    found[body["metadata"]["name"]] = _report(body)
    except ClusterError as error:
        if error.status != 404:
            raise
        problem = "this cluster has no VFIONode resource"
        raise Refused(
            Reason(Cause.GONE, problem, "set `cluster.enabled: true` in the chart")
        ) from error
    return found


def _report(body: Json) -> NodeReport:
    return msgspec.convert(body.get("status") or {}, NodeReport)


async def _table(api: ApiClient, path: str, query: Query) -> dict[str, str] | None:
    """The column after the name, which is all that we need of them. None without the right."""
    try:
        pages = api.pages(path, {**query, "includeObject": "None"}, TABLE)
        return {
            row["cells"][0]: row["cells"][1] async for page in pages for row in page["rows"] or ()
        }
    except ClusterError as error:
        if error.status == 403:
            return None
        raise


async def nodes_labelled(api: ApiClient, labels: Json) -> Iterable[str] | None:
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    return await _table(api, "/api/v1/nodes", {"labelSelector": selector})


async def kubevirt(api: ApiClient) -> KubeVirtSettings | None:
    """None where it is not installed."""
    found: list[Json] = []
    for path in (
        "kubevirt.io/v1/kubevirts",
        "hco.kubevirt.io/v1/hyperconvergeds",
        "hco.kubevirt.io/v1beta1/hyperconvergeds",
    ):
        if len(found) < 2 and (page := await api.get(f"/apis/{path}")):
            found += page["items"][:1]
        if not found:
            return None
    return reader.parse(found, "KubeVirt's resource")


async def quarantine(
    api: ApiClient, node: str, device: str, reason: str | None, seconds: float
) -> None:
    """None clears it. Returns once the node has confirmed."""
    path, token = f"{nodereport.PATH}/{quote(node, safe='')}", os.urandom(8).hex()
    for tries_left in reversed(range(_CONFLICTS)):
        if not (body := await api.get(path)):
            await _reports(api, {"fieldSelector": "metadata.name=none"})  # to tell if it is the CRD
            raise Refused(
                Reason(
                    Cause.GONE, f"no node {node} reports its devices", "see `kubectl get vfionodes`"
                )
            )
        answered, asked = _report(body).quarantine, (body.get("spec") or {}).get("quarantine") or {}
        done = dict.fromkeys(i for i in asked if i in answered and answered[i].id == asked[i]["id"])
        request = {"id": token, "reason": reason, "clear": None if reason else True}
        patch = {
            "metadata": {"resourceVersion": body["metadata"]["resourceVersion"]},
            "spec": {"quarantine": {**done, device: request}},
        }
        try:
            await api.call("PATCH", path, patch, kind=MERGE)
            break
        except ClusterError as error:
            if error.status != 409 or not tries_left:
                raise
    await _confirmation(api, path, node, device, token, seconds)


async def _confirmation(
    api: ApiClient, path: str, node: str, device: str, token: str, seconds: float
) -> None:
    deadline = time.monotonic() + seconds
    while True:
        answer = _report(await api.get(path) or {}).quarantine.get(device)
        if answer and answer.id == token:
            if answer.error:
                raise Refused(
                    Reason(Cause.BAD_REQUEST, f"{node} said: {answer.error}", "nothing has changed")
                )
            return
        if time.monotonic() > deadline:
            problem = f"{node} has not confirmed within {seconds:g} s, so it may not be in force"
            raise Refused(
                Reason(
                    Cause.UNREADABLE,
                    problem,
                    "the request stands, and applies when its plugin is back",
                )
            )
        await asyncio.sleep(_POLL_SECONDS)
