"""Reads every node's report from the API server, and judges whether it can be believed.

A node writes only when something changes, so the age of its report says nothing. A report counts as
current while both the Node and the plugin's pod are ready, since a plugin that cannot write its
report is not ready. So `read` lists three things: the VFIONodes, the Nodes and the plugin's pods.

The last functions read what the reports are compared with: labels, ConfigMaps and KubeVirt.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from http import HTTPStatus

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor.findings import Severity
from deviceplugin.fleet import advice, nodereport
from deviceplugin.fleet.advice import Staleness
from deviceplugin.fleet.nodereport import EMPTY_LIST, NodeReport
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.fleet.requests import NodeSpec
from deviceplugin.kube.client import (
    TABLE,
    ApiClient,
    ClusterError,
    Json,
    Query,
    as_cluster_error,
    segment,
)
from deviceplugin.kubevirt import reader
from deviceplugin.kubevirt.permits import KubeVirtSettings

_REPORTS_PER_PAGE = 100
_NO_NODE = "<none>"
"""What a table's Node column has for a pod that is not scheduled."""

_Table = dict[str, dict[str, str]]
"""The cells of each object's row, by the object's name and then by the column's."""


class _Meta(Struct):
    """What we read of the metadata of a VFIONode, or of a list of them."""

    name: str = ""
    continue_token: str = msgspec.field(default="", name="continue")


class _VfioNode(Struct):
    """A VFIONode whose halves are still JSON, so that a bad one does not spoil its page."""

    metadata: _Meta
    spec: Raw = Raw(b"{}")
    status: Raw = Raw(b"{}")


class _Page(Struct):
    """A page of the list of VFIONodes."""

    metadata: _Meta
    items: list[_VfioNode]


async def read(
    api: ApiClient, node: str | None = None, selector: str | None = None, *, history: bool = False
) -> Fleet:
    """The reports of all nodes, or of one `node`, or of the Nodes whose labels meet `selector`.

    The reports keep their devices and drop their history. With `history`, it is the reverse.
    """
    by_name = {"fieldSelector": f"metadata.name={node}"} if node else {}
    by_labels = {"labelSelector": selector} if selector else {}
    reports, nodes, plugins = await asyncio.gather(
        _read_reports(api, by_name, history),
        _table(api, "/api/v1/nodes", by_name | by_labels),
        _plugin_pods(api, "/api/v1"),
    )
    if selector and nodes is None:
        raise ClusterError("you may not list Nodes, to see their labels", HTTPStatus.FORBIDDEN)
    if plugins is None:
        plugins = await _plugin_pods_by_namespace(api, reports)

    running = {pod["Node"] for pod in (plugins or {}).values()} - {_NO_NODE}
    by_node = {
        reported.node: _judged(reported, nodes, plugins, has_plugin=reported.node in running)
        for reported in reports
    }
    for name in running - by_node.keys():
        is_starting = "Ready" in _conditions(name, nodes)
        by_node[name] = Reported(name, NodeReport(), Staleness.NO_OBJECT, is_starting=is_starting)

    wanted = [name for name in sorted(by_node) if node in (None, name)]
    if selector:
        wanted = [name for name in wanted if name in (nodes or ())]
    unchecked = None
    if plugins is None:
        unchecked = "you may not list the plugin's pods, to see whether each node reports"
    return Fleet([by_node[name] for name in wanted], unchecked)


def _judged(
    reported: Reported, nodes: _Table | None, plugins: _Table | None, *, has_plugin: bool
) -> Reported:
    """The report with whether it is stale, and whether its node is cordoned."""
    conditions = _conditions(reported.node, nodes)
    pod_name = reported.report.pod.partition("/")[2]
    pod = (plugins or {}).get(pod_name, {})
    ready_containers, _, all_containers = pod.get("Ready", "0/1").partition("/")  # as in "1/2"
    stale = None
    if reported.stale:
        stale = reported.stale
    elif nodes is None:
        stale = Staleness.MAY_NOT_LIST_NODES
    elif "Ready" not in conditions:
        stale = Staleness.NODE_NOT_READY
    elif plugins is not None and not has_plugin:
        stale = Staleness.NO_PLUGIN
    elif not reported.report.version:
        stale = Staleness.NO_STATUS
    elif plugins is None:
        stale = Staleness.MAY_NOT_LIST_PODS
    elif ready_containers != all_containers:
        stale = Staleness.PLUGIN_NOT_READY
    lacks_only_its_plugin = "Ready" in conditions and plugins is not None and not reported.stale
    return replace(
        reported,
        stale=stale,
        cordoned="SchedulingDisabled" in conditions,
        is_starting=bool(stale) and lacks_only_its_plugin,
    )


def _conditions(node: str, nodes: _Table | None) -> list[str]:
    """The words of a Node's Status column, which reads like "Ready,SchedulingDisabled"."""
    return (nodes or {}).get(node, {}).get("Status", "").split(",")


async def _read_reports(api: ApiClient, query: Query, history: bool) -> list[Reported]:
    try:
        return [_decoded(body, history) async for body in _vfio_nodes(api, query)]
    except ClusterError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        problem = "this cluster has no VFIONode resource"
        remedy = "set `cluster.enabled: true` in the chart"
        raise Refused(Reason(Cause.GONE, problem, remedy)) from error


async def _vfio_nodes(api: ApiClient, query: Query) -> AsyncIterator[_VfioNode]:
    """Lists the VFIONodes. `ApiClient.pages` will not do, since it decodes each page whole."""
    page_query = {**query, "limit": str(_REPORTS_PER_PAGE)}
    while True:
        with as_cluster_error():
            answer = await api.raw("GET", nodereport.PATH, query=page_query)
            page = msgspec.json.decode(answer, type=_Page)
        for body in page.items:
            yield body
        if not page.metadata.continue_token:
            return
        page_query["continue"] = page.metadata.continue_token


def _decoded(body: _VfioNode, history: bool) -> Reported:
    """Decodes a VFIONode. An unreadable one counts as stale, so that the rest are still shown."""
    name = body.metadata.name
    try:
        report = _decode_status(body.status)
        spec = msgspec.json.decode(body.spec, type=NodeSpec)
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        return Reported(name, NodeReport(), stale=f"this release cannot read it ({error})")
    # A `Raw` is a view of the whole page, and keeps that in memory unless it is copied.
    report = replace(report, records=report.records.copy())
    if history:
        report = replace(report, devices=EMPTY_LIST, history=report.history.copy())
    else:
        report = replace(report, devices=report.devices.copy(), history=EMPTY_LIST)
    return Reported(name, report, spec=replace(spec, diff={}, init={}, history={}))


def _decode_status(status: Raw) -> NodeReport:
    """Decodes a report. A finding of a severity that only a later release knows becomes a fault."""
    try:
        return msgspec.json.decode(status, type=NodeReport)
    except msgspec.ValidationError:
        plain = msgspec.json.decode(status)
        for finding in plain["findings"]:
            if finding["severity"] not in list(Severity):
                finding["severity"] = Severity.FAULT
        return msgspec.json.decode(msgspec.json.encode(plain), type=NodeReport)


async def _plugin_pods(api: ApiClient, root: str) -> _Table | None:
    return await _table(api, f"{root}/pods", {"labelSelector": nodereport.POD_LABEL})


async def _plugin_pods_by_namespace(api: ApiClient, reports: Sequence[Reported]) -> _Table | None:
    """The plugin's pods in the namespaces that the reports name.

    This is for a reader who may not list the pods of the whole cluster. Returns None if the reports
    name no namespace, or if we may not list the pods there either.
    """
    namespaces = {reported.plugin_namespace for reported in reports} - {""}
    if not namespaces:
        return None
    pods: _Table = {}
    for namespace in namespaces:
        found = await _plugin_pods(api, f"/api/v1/namespaces/{segment(namespace)}")
        if found is None:
            return None
        pods |= found
    return pods


async def _table(api: ApiClient, path: str, query: Query) -> _Table | None:
    """The objects as `kubectl get -o wide` shows them. None if we may not list them.

    The columns have all that we need, and are far smaller than whole Nodes and pods.
    """
    table = {}
    try:
        async for page in api.pages(path, {**query, "includeObject": "None"}, TABLE):
            with as_cluster_error():
                headers = [column["name"] for column in page["columnDefinitions"]]
                for row in page["rows"] or ():
                    name = row["cells"][0]
                    table[name] = dict(zip(headers, row["cells"], strict=False))
    except ClusterError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            return None
        raise
    return table


async def nodes_labelled(api: ApiClient, labels: Json) -> frozenset[str] | None:
    """The names of the Nodes that have all these labels. None if we may not list Nodes."""
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    table = await _table(api, "/api/v1/nodes", {"labelSelector": selector})
    return None if table is None else frozenset(table)


async def config_digests(api: ApiClient, nodes: Sequence[Reported]) -> dict[str, str | None]:
    """The digest of each ConfigMap that nodes follow, or None if we may not read it.

    A ConfigMap that does not exist is left out.
    """
    digests: dict[str, str | None] = {}
    for source in {node.config_source for node in nodes} - {""}:
        try:
            digests[source] = names.digest((await config_text(api, source)).encode())
        except ClusterError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                digests[source] = None
            elif error.status != HTTPStatus.NOT_FOUND:
                raise
    return digests


async def config_text(api: ApiClient, source: str) -> str:
    """The configuration in the ConfigMap that `source` names as `namespace/name`."""
    namespace, _, name = source.partition("/")
    path = f"/api/v1/namespaces/{segment(namespace)}/configmaps/{segment(name)}"
    body = await api.call("GET", path)
    return str((body.get("data") or {}).get("config.yaml", ""))


async def kubevirt(api: ApiClient) -> KubeVirtSettings | None:
    """KubeVirt's settings, or None where it is not installed.

    They are in the KubeVirt resource, and in the HyperConverged that owns it, if there is one.
    Raises ClusterError if the first cannot be listed, and ConfigError for an unexpected shape.
    """
    own = await _first_object(api, "/apis/kubevirt.io/v1/kubevirts")
    if own is None:
        return None
    documents = [own]
    for version in "v1", "v1beta1":
        path = f"/apis/hco.kubevirt.io/{version}/hyperconvergeds"
        # KubeVirt lets every user read its own resource, which has the settings that are in force.
        # Most users are refused a HyperConverged, even where that kind is not installed.
        with suppress(ClusterError):
            if owner := await _first_object(api, path):
                documents.append(owner)
                break
    return reader.parse(documents, "KubeVirt's resource")


async def kubevirt_or_why_not(api: ApiClient) -> KubeVirtSettings | Reason | None:
    """As `kubevirt`, but it returns the reason if the settings are forbidden or malformed."""
    try:
        return await kubevirt(api)
    except ConfigError as error:
        return Reason(Cause.UNREADABLE, str(error), "correct that with `kubectl edit`")
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return Reason(Cause.UNREADABLE, str(error), advice.remedy_for_rights())


async def _first_object(api: ApiClient, path: str) -> Json | None:
    """The first object of a list. None if it is empty, or the cluster has no such resource."""
    page = await api.get(path)
    objects: list[Json] = page["items"] if page else []
    return objects[0] if objects else None
