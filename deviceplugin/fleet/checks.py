"""`kubectl vfio doctor`: every node's findings, and those that only the whole fleet shows.

A node has examined itself, and its report has the findings. To those this adds what a node cannot
know: that its report is stale, that its configuration lags, that KubeVirt's settings do not fit, or
that no node at all has a device that is named by its serial, or has tried some model of card.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.reasons import Reason, run
from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.doctor import findings
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet import advice, demand
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import KubeVirtSettings

FAULT = Severity.FAULT
WARNING = Severity.WARNING


class FleetFinding(Struct, frozen=True):
    """A finding, with all the nodes that have one like it."""

    finding: Finding
    """The finding as the first of the nodes words it."""
    nodes: tuple[str, ...] = ()
    """Empty for a finding about the fleet as a whole."""


def examine(
    fleet: Fleet,
    config_digests: Mapping[str, str | None],
    kubevirt: KubeVirtSettings | Reason | None,
) -> list[FleetFinding]:
    """All findings, faults first.

    `config_digests` has the digest of each ConfigMap that nodes follow and that exists, or None if
    it is unread. `kubevirt` is KubeVirt's settings, or why they could not be read.
    """
    of_fleet = list(_gaps_of_fleet(fleet))
    if isinstance(kubevirt, Reason):
        problem = f"KubeVirt's settings were not checked: {kubevirt.problem}"
        of_fleet.append(Finding(WARNING, "kubevirt", problem, kubevirt.remedy))
    elif kubevirt:
        of_fleet += _against_kubevirt(fleet.nodes, kubevirt)
    of_fleet += _unmatched_serials(fleet.nodes)
    of_fleet += demand.findings(fleet.nodes)

    found = _of_nodes(fleet.nodes, config_digests)
    found += [FleetFinding(finding) for finding in findings.merged(of_fleet)]
    return sorted(found, key=lambda entry: entry.finding.severity is not FAULT)


def _of_nodes(
    nodes: Sequence[Reported], config_digests: Mapping[str, str | None]
) -> list[FleetFinding]:
    """The findings about single nodes. Alike ones become one."""
    usual_config = _most_common_config(nodes)
    first_of_gist: dict[tuple[str, ...], Finding] = {}
    nodes_of_gist: dict[tuple[str, ...], list[str]] = {}
    for node in nodes:
        lag = _config_lag(node, config_digests, usual_config)
        for finding in *_gaps_of_node(node), *lag, *node.report.findings:
            gist = findings.gist(finding)
            first_of_gist.setdefault(gist, finding)
            nodes_of_gist.setdefault(gist, []).append(node.node)
    return [
        FleetFinding(finding, nodes=tuple(dict.fromkeys(nodes_of_gist[gist])))
        for gist, finding in first_of_gist.items()
    ]


def _gaps_of_node(node: Reported) -> Iterator[Finding]:
    """The ways in which a report is not the whole and current truth."""
    if node.stale:
        problem = f"it could not be checked, and its report is stale: {node.stale}"
        yield Finding(FAULT, "stale", problem, advice.remedy_for_stale(node))
    if more := node.report.more_findings:
        hides_faults = node.report.faults > len(node.report.findings)  # since faults come first
        problem = f"its report leaves {more} findings out"
        remedy = (
            f"mend those that it shows, to make room; to see them all now, {run('doctor')} there"
        )
        yield Finding(FAULT if hides_faults else WARNING, "omitted", problem, remedy)
    for problem in node.open_requests():
        yield Finding(
            WARNING, "request", problem, "mend what holds it up, and it applies by itself"
        )


def _most_common_config(nodes: Sequence[Reported]) -> str | None:
    """The digest of the configuration that the most nodes have from one source."""
    counts = Counter((n.config_source, n.report.config) for n in nodes if n.report.config)
    if not counts:
        return None
    _source, digest = max(counts, key=lambda config: counts[config])
    return digest


def _config_lag(
    node: Reported, config_digests: Mapping[str, str | None], usual_config: str | None
) -> Iterator[Finding]:
    """Compares a node's configuration with its ConfigMap, or if it has none, with other nodes'."""
    source = node.config_source
    running = node.report.config
    if node.stale or not running:
        return
    if not source:
        if running != usual_config:
            problem = f"it runs the configuration {running}, and most run {usual_config}"
            yield Finding(WARNING, "config", problem, "give it the same file as the others")
        return
    if source not in config_digests:
        problem = f"its configuration comes from the ConfigMap {source}, which does not exist"
        yield Finding(WARNING, "config", problem, "run `helm upgrade`, which makes it anew")
    elif not (declared := config_digests[source]):
        problem = f"whether its configuration is current could not be checked: cannot read {source}"
        yield Finding(WARNING, "config", problem, advice.remedy_for_rights())
    elif declared != running:
        problem = f"it runs the configuration {running}, but the ConfigMap {source} has {declared}"
        remedy = (
            "kubelet passes an edit on within a minute or two; "
            "if the plugin then refuses it, another finding says why"
        )
        yield Finding(WARNING, "config", problem, remedy)


def _gaps_of_fleet(fleet: Fleet) -> Iterator[Finding]:
    """What could not be checked about the fleet as a whole."""
    if fleet.unchecked:
        yield Finding(WARNING, "stale", fleet.unchecked, advice.remedy_for_rights())
    if not fleet.nodes:
        # A node on which the plugin has a pod is among the nodes, even before it has reported.
        remedy = (
            "let the chart's `nodeSelector` and `tolerations` include some node; "
            "if they do, `kubectl describe` of its DaemonSet says why that has no pod"
        )
        if fleet.unchecked:
            remedy = advice.remedy_for_rights()
        yield Finding(FAULT, "stale", "no node reports its devices", remedy)


def _unmatched_serials(nodes: Sequence[Reported]) -> Iterator[Finding]:
    """The selectors by serial whose device no node has. One node cannot tell: another may."""
    answers: dict[tuple[str, str], set[bool | None]] = {}
    for node in nodes:
        for resource in node.report.resources:
            for selector, has_device in resource.serials.items():
                answer = None if node.stale else has_device
                answers.setdefault((resource.name, selector), set()).add(answer)
    for (name, selector), said in answers.items():
        if True in said:
            continue
        if None in said:
            problem = f"no node is known to have the device of {name} ({selector})"
            remedy = (
                "it may be on a node whose report is stale, or that has yet to read a serial, "
                "so mend those findings first"
            )
        else:
            problem = f"no node has the device of {name} ({selector})"
            remedy = (
                f"plug it in, or correct the serial; on its node, {run('list --all -o json')} "
                "to see every device's"
            )
        yield Finding(WARNING, "no-match", problem, remedy)


def _against_kubevirt(nodes: Sequence[Reported], settings: KubeVirtSettings) -> Iterator[Finding]:
    """The ways in which KubeVirt's settings do not fit the resources that the nodes serve."""
    resources = {
        Resource(r.name, api=Api(r.api), extended=r.extended, mdev_types=r.mdev_types)
        for node in nodes
        for r in node.report.resources
        if r.api in list(Api)  # a later release may know another
    }
    mdev_types = _mdev_types_present(nodes)
    for resource in sorted(resources, key=lambda resource: resource.name):
        yield from checks.for_vm(resource, settings)
        yield from checks.mdev_deletions(resource, mdev_types.get(resource.name, ()), settings)


def _mdev_types_present(nodes: Sequence[Reported]) -> dict[str, set[tuple[str, str]]]:
    """The types of each resource's mediated devices, each as its name and its directory."""
    present: dict[str, set[tuple[str, str]]] = {}
    for node in nodes:
        if b'"mdevType"' not in bytes(node.report.devices):
            continue  # which saves decoding the devices of a node that has no mdev
        for device in node.devices():
            if device["mdevType"] and device["resource"]:
                spellings = device["name"], device["mdevType"]
                present.setdefault(device["resource"], set()).add(spellings)
    return present
