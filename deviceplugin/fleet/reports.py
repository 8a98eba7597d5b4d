"""Reads every node's report from the API server, with whether it can be believed."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor.findings import Severity
from deviceplugin.fleet import nodereport
from deviceplugin.fleet.nodereport import NOTHING, NodeReport
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.fleet.requests import NodeSpec
from deviceplugin.kube.client import (
    TABLE,
    ApiClient,
    ClusterError,
    Json,
    Query,
    segment,
    translated,
)
from deviceplugin.kubevirt import reader
from deviceplugin.kubevirt.permits import KubeVirtSettings

_PAGE = "100"
_Table = dict[str, dict[str, str]]


class _Meta(Struct):
    name: str = ""
    token: str = msgspec.field(default="", name="continue")


class _VfioNode(Struct):
    metadata: _Meta
    spec: Raw = Raw(b"{}")
    status: Raw = Raw(b"{}")


class _Page(Struct):
    metadata: _Meta
    items: list[_VfioNode]


async def read(
    api: ApiClient, node: str | None = None, selector: str | None = None, *, history: bool = False
) -> Fleet:
    """`selector` is for the Nodes' labels. Only either the devices or the history are kept."""
    only = {"fieldSelector": f"metadata.name={node}"} if node else {}
    labelled = {**only, **({"labelSelector": selector} if selector else {})}
    reports, nodes, plugins = await asyncio.gather(
        _reports(api, only, history),
        _table(api, "/api/v1/nodes", labelled),
        _plugins(api, "/api/v1"),
    )
    if selector and nodes is None:
        raise ClusterError("you may not list Nodes, to see their labels", 403)
    for namespace in (
        {r.report.pod.partition("/")[0] for r in reports} - {""} if plugins is None else ()
    ):
        plugins = (plugins or {}) | (
            await _plugins(api, f"/api/v1/namespaces/{segment(namespace)}") or {}
        )
    running = {each["Node"] for each in (plugins or {}).values()} - {"<none>"}
    found = {each.node: _judged(each, nodes, plugins) for each in reports}
    for name in running - found.keys():
        found[name] = Reported(name, NodeReport(), "it runs the plugin, but has never reported")
    wanted = (
        n for n in sorted(found) if node in (None, n) and (not selector or n in (nodes or ()))
    )
    unchecked = "you may not list the plugin's pods, to see whether each node reports"
    return Fleet([found[name] for name in wanted], unchecked if plugins is None else None)


def _judged(each: Reported, nodes: _Table | None, plugins: _Table | None) -> Reported:
    conditions = (nodes or {}).get(each.node, {}).get("Status", "").split(",")
    pod = (plugins or {}).get(each.report.pod.partition("/")[2], {})
    ready, _, containers = pod.get("Ready", "0/1").partition("/")
    stale = None
    if not each.report.version:
        stale = "it has never reported"
    elif nodes is None:
        stale = "you may not list Nodes, to see whether it is ready"
    elif "Ready" not in conditions:
        stale = "the node is not ready"
    elif ready != containers:
        stale = "its plugin is not known to be ready"
    return replace(each, stale=each.stale or stale, cordoned="SchedulingDisabled" in conditions)


async def _reports(api: ApiClient, query: Query, history: bool) -> list[Reported]:
    try:
        return [_reported(body, history) async for body in _objects(api, query)]
    except ClusterError as error:
        if error.status != 404:
            raise
        problem = "this cluster has no VFIONode resource"
        remedy = "set `cluster.enabled: true` in the chart"
        raise Refused(Reason(Cause.GONE, problem, remedy)) from error


async def _objects(api: ApiClient, query: Query) -> AsyncIterator[_VfioNode]:
    token = None
    while token != "":
        asked = {**query, "limit": _PAGE, **({"continue": token} if token else {})}
        with translated():
            page = msgspec.json.decode(
                await api.raw("GET", nodereport.PATH, query=asked), type=_Page
            )
        for body in page.items:
            yield body
        token = page.metadata.token


def _reported(body: _VfioNode, history: bool) -> Reported:
    """A report of a later release must not keep the others from being shown."""
    try:
        try:
            report = msgspec.json.decode(body.status, type=NodeReport)
        except msgspec.ValidationError:
            status = msgspec.json.decode(body.status)
            for finding in (f for f in status["findings"] if f["severity"] not in list(Severity)):
                finding["severity"] = Severity.FAULT
            report = msgspec.json.decode(msgspec.json.encode(status), type=NodeReport)
        spec = msgspec.json.decode(body.spec, type=NodeSpec)
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        return Reported(body.metadata.name, NodeReport(), f"this release cannot read it ({error})")
    # A copy, so that the page can be freed.
    devices, past = (
        (NOTHING, report.history.copy()) if history else (report.devices.copy(), NOTHING)
    )
    return Reported(
        body.metadata.name,
        replace(report, devices=devices, history=past),
        spec=replace(spec, diff={}),
    )


async def _plugins(api: ApiClient, root: str) -> _Table | None:
    return await _table(api, f"{root}/pods", {"labelSelector": nodereport.POD_LABEL})


async def _table(api: ApiClient, path: str, query: Query) -> _Table | None:
    """As `kubectl get -o wide` shows them, which is all that we need. None without the right."""
    found = {}
    try:
        async for page in api.pages(path, {**query, "includeObject": "None"}, TABLE):
            with translated():
                headers = [column["name"] for column in page["columnDefinitions"]]
                for row in page["rows"] or ():
                    found[row["cells"][0]] = dict(zip(headers, row["cells"], strict=False))
    except ClusterError as error:
        if error.status == 403:
            return None
        raise
    return found


async def nodes_labelled(api: ApiClient, labels: Json) -> Iterable[str] | None:
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    return await _table(api, "/api/v1/nodes", {"labelSelector": selector})


async def declared(api: ApiClient, nodes: Sequence[Reported]) -> dict[str, str | None]:
    """The digest of each ConfigMap that nodes follow, or None if it cannot be read."""
    found: dict[str, str | None] = {}
    for source in {each.config_source for each in nodes} - {""}:
        namespace, name = map(segment, source.split("/", 1))
        try:
            body = await api.call("GET", f"/api/v1/namespaces/{namespace}/configmaps/{name}")
            found[source] = names.digest((body.get("data") or {}).get("config.yaml", "").encode())
        except ClusterError:
            found[source] = None
    return found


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
